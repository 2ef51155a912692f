"""MC dropout for any method."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from aptune.backbone.hardware import Hardware
from aptune.backbone.outputs import Features
from aptune.inference.model import FittedModel
from aptune.methods.base import Method
from aptune.methods.dropout import DropoutPasses, pool_passes


def test_mutual_information_is_the_disagreement_between_passes():
    confident, uniform = [0.0, -50.0], [0.0, 0.0]
    mean, information = pool_passes(
        torch.tensor([[confident, uniform], [confident[::-1], uniform]])
    )
    torch.testing.assert_close(mean.exp(), torch.full((2, 2), 0.5))
    assert information.tolist() == pytest.approx([math.log(2), 0], abs=1e-6)


def test_any_method_with_a_dropout_layer_is_sampled_from_the_seed():
    class DropoutMethod(Method):
        def __init__(self, rate):
            super().__init__()
            self.dropout = nn.Dropout(rate)

        def forward(self, features):
            return self.dropout(features["cls"])

    def make_model(rate):
        settings = SimpleNamespace(hardware=Hardware.from_preferences(use_cuda=False))
        return FittedModel(settings, None, DropoutMethod(rate).eval(), None, {})

    model, features = make_model(0.5), Features(cls=torch.ones(4, 50))
    state = torch.get_rng_state()
    actual = model.sample_logits(features, DropoutPasses(30, seed=1))
    assert model.supports_mc_dropout and not make_model(0.0).supports_mc_dropout
    assert not model.method.dropout.training
    assert actual[0].eq(1).all() and actual[1:].eq(0).float().mean() == pytest.approx(0.5, abs=0.03)
    assert torch.equal(actual, model.sample_logits(features, DropoutPasses(30, seed=1)))
    assert torch.equal(state, torch.get_rng_state())

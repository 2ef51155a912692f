"""The APA layer against its equations, and the image classifier built on it."""

import math
from itertools import product

import pytest
import torch
import torch.nn.functional as F

from aptune.backbone.outputs import Features
from aptune.errors import AptuneError
from aptune.methods import apa
from aptune.methods.apa import APALayer, APASettings, build_window_mask
from aptune.methods.apa_images import ImageAPA
from aptune.methods.dropout import DropoutPasses
from aptune.runs.directory import RunDirectory

WIDTH, CPU = 8, torch.device("cpu")
COMPONENT_COMBINATIONS = [
    dict(zip(("gate", "prototypes", "multi_scale"), on)) for on in product([False, True], repeat=3)
]


def init_random_parameters(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.6)
    return module.eval()


def compute_reference_output(layer, x, prototypes):
    """Return the layer's output for one sentence, computed per position and head."""
    settings, head_width = layer.settings, WIDTH // layer.settings.heads
    a = torch.tensor([1.0, settings.prototypes, settings.multi_scale])
    a = a * layer.gate(layer.task(prototypes.mean(0))) if settings.gate else a / a.sum()
    g = layer.locality.sigmoid() if settings.multi_scale else 0
    projected = layer.bottleneck(getattr(layer, "learned", prototypes))

    def attend(query, keys, values):
        weights = [torch.exp(query @ key / math.sqrt(head_width)) for key in keys]
        return sum(weight * value for weight, value in zip(weights, values)) / sum(weights)

    rows = []
    for i in range(len(x)):
        heads = []
        for head in (slice(h * head_width, (h + 1) * head_width) for h in range(settings.heads)):
            q, k, v = layer.query(x)[i, head], layer.key(x)[:, head], layer.value(x)[:, head]
            window = [j for j in range(len(x)) if abs(i - j) <= settings.window // 2]
            standard = attend(q, k, v)
            prototype = attend(q, [*k, *projected[:, head]], [*v, *projected[:, head]])
            multi_scale = g * attend(q, k[window], v[window]) + (1 - g) * standard
            heads.append(a[0] * standard + a[1] * prototype + a[2] * multi_scale)
        rows.append(layer.norm(x[i] + torch.cat(heads)))
    return torch.stack(rows)


@pytest.mark.parametrize("implementation", ["compute_fused_attention", "compute_shared_attention"])
@pytest.mark.parametrize(
    "overrides", [*COMPONENT_COMBINATIONS, {"bottleneck": 4, "window": 3}, {"learned": True}]
)
def test_padded_batch_matches_reference_values_and_gradients(
    overrides, implementation, monkeypatch
):
    attend = getattr(apa, implementation)
    for name in ("compute_fused_attention", "compute_shared_attention"):
        monkeypatch.setattr(apa, name, attend)
    layer = init_random_parameters(
        APALayer(WIDTH, APASettings(heads=2, **overrides), class_count=3)
    )
    lengths, x, prototypes = [9, 4, 1], torch.randn(3, 9, WIDTH), torch.randn(3, WIDTH)
    token_mask = torch.arange(9) < torch.tensor(lengths)[:, None]
    window_mask = build_window_mask(9, layer.settings.window, CPU)
    actual = layer(x, prototypes, prototypes.mean(0), window_mask, token_mask)
    assert actual.isfinite().all()
    expected = torch.cat(
        [compute_reference_output(layer, row[:n], prototypes) for row, n in zip(x, lengths)]
    )
    torch.testing.assert_close(actual[token_mask], expected, atol=1e-4, rtol=1e-4)
    parameters, output_grad = list(layer.parameters()), torch.randn_like(expected)
    gradients = (
        torch.autograd.grad(y, parameters, output_grad) for y in (actual[token_mask], expected)
    )
    for a, b in zip(*gradients):
        torch.testing.assert_close(a, b, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"heads": 3}, "must divide"), ({"window": 4}, "odd"), ({"dropout": 1.0}, "dropout")],
)
def test_invalid_settings_raise(overrides, message):
    with pytest.raises(AptuneError, match=message):
        APALayer(WIDTH, APASettings(**overrides))


@pytest.fixture
def model_and_features():
    torch.manual_seed(1)
    tokens = torch.randn(6, 50, WIDTH)
    model = ImageAPA(torch.randn(3, WIDTH), 10.0, tokens, APASettings(heads=2), torch.float32)
    return model, Features(cls=tokens[:, 0], tokens=tokens)


def test_cls_window_is_itself_and_the_central_five_by_five_patches(model_and_features):
    window_mask = model_and_features[0].window_mask[0]
    assert window_mask[0]
    assert window_mask.sum() == 26
    assert window_mask[1:].view(7, 7)[1:6, 1:6].all()


def test_unseen_class_keeps_its_text_feature_as_prototype(model_and_features):
    model, features = model_and_features
    model.set_support_features(features["cls"], torch.tensor([0, 0, 0, 2, 2, 2]))
    assert model.pull.abs().sum(1).bool().tolist() == [True, False, True]
    assert model.bias[1] == 0


@pytest.mark.slow
def test_mc_fast_path_matches_the_distribution_of_repeated_forward_passes(model_and_features):
    model, features = model_and_features
    init_random_parameters(model).set_support_features(features["cls"], torch.arange(6) % 3)
    with torch.no_grad():
        actual = model.sample(features, DropoutPasses(1000, 1))
        expected = super(ImageAPA, model).sample(features, DropoutPasses(1000, 1))
    torch.testing.assert_close(actual[0], expected[0], atol=1e-4, rtol=1e-4)
    std = float(expected[1:].std(0).mean())
    assert (actual[1:].mean(0) - expected[1:].mean(0)).abs().mean() < 0.1 * std
    assert float(actual[1:].std(0).mean()) == pytest.approx(std, rel=0.1)


def test_untrained_model_approximates_zero_shot_clip():
    torch.manual_seed(0)
    text, tokens = torch.randn(5, 512), torch.randn(6, 50, 512)
    model = ImageAPA(text, 100.0, tokens, APASettings(), torch.float32).eval()
    zero_shot = 100 * F.normalize(tokens[:, 0]) @ F.normalize(text).T
    actual = model(Features(cls=tokens[:, 0], tokens=tokens))
    assert (actual - zero_shot).abs().mean() < 0.1 * zero_shot.std()


@pytest.mark.slow
def test_trainer_learns_and_reports_mc_dropout(train):
    opts = ["OPTIM.NAME", "adamw", "OPTIM.LR", 1e-4]
    metrics = RunDirectory(train("out", trainer="APA", opts=opts)).read_metrics()
    assert metrics["accuracy"] >= 50  # of four classes
    assert metrics["mutual_information"] > 0

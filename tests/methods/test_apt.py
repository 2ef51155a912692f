"""APT against its equations, its pruned backward pass, and its MC dropout."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from aptune.backbone.outputs import Features
from aptune.methods import apt, pruning
from aptune.methods.apt import APT, APTSettings
from aptune.methods.dropout import DropoutPasses, pool_passes
from aptune.methods.zeroshot import Zeroshot
from tests.support.gradients import compute_gradient

WIDTH = 32
CPU = torch.device("cpu")


def make_model_and_features(
    norm="pre", class_count=40, dtype=torch.float32, dropout=0.2, trained=True
):
    torch.manual_seed(0)
    model = APT(
        torch.randn(class_count, WIDTH), 100.0, WIDTH, APTSettings(norm, 4, 48, dropout), dtype
    )
    if trained:
        for parameter in model.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model, Features(cls=torch.randn(16, WIDTH), tokens=torch.randn(16, 7, WIDTH))


def compute_reference_logits(model, features):
    """Return the logits from the block's equations, using PyTorch's attention."""

    def attend(text, tokens):
        weights = torch.cat([model.query.weight, model.key.weight, model.value.weight])
        bias = torch.cat([model.query.bias, torch.ones(WIDTH), model.value.bias])
        out, keys = model.attention_out, tokens.transpose(0, 1)
        attended, _ = F.multi_head_attention_forward(
            *(text.transpose(0, 1), keys, keys, WIDTH, 4, weights, bias),
            *(None, None, False, 0.0, out.weight, out.bias),
        )
        return attended.transpose(0, 1)

    feed_forward = nn.Sequential(model.ff_in, nn.ReLU(), model.ff_out)
    x, tokens = model.text.expand(len(features["cls"]), -1, -1), features["tokens"]
    if model.is_pre_norm:
        x = x + attend(model.attention_norm(x), model.token_norm(tokens))
        x = x + feed_forward(model.ff_norm(x))
    else:
        x = model.attention_norm(x + attend(x, tokens))
        x = model.ff_norm(x + feed_forward(x))
    return 100 * F.cosine_similarity(x, features["cls"][:, None], dim=-1)


@pytest.mark.parametrize("norm", ["pre", "post"])
def test_logits_and_gradients_follow_the_equations(norm):
    model, features = make_model_and_features(norm)
    actual, expected = model.eval()(features), compute_reference_logits(model, features)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        compute_gradient(model, actual), compute_gradient(model, expected), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pre_norm_starts_as_zero_shot_even_under_dropout(dtype):
    model, features = make_model_and_features(dtype=dtype, trained=False)
    expected = Zeroshot(model.text, 100.0)(features)
    torch.testing.assert_close(model.train()(features), expected, atol=1e-4, rtol=0)


def test_trained_block_transfers_to_other_classes():
    model, features = make_model_and_features()
    subset_model = APT(model.text[5:8], 100.0, WIDTH, model.settings)
    subset_model.load_state_dict(model.state_dict())
    torch.testing.assert_close(subset_model.eval()(features), model.eval()(features)[:, 5:8])


def test_dropout_zeroes_a_fifth_of_a_sublayers_output_and_scales_the_rest():
    model, features = make_model_and_features(class_count=500, trained=False)
    model.text[:] = features["cls"][:] = F.one_hot(torch.tensor(0), WIDTH)
    model.ff_out.bias.data[1] = 0.8  # the class feature becomes (1, 1) if kept, (1, 0) if dropped
    logits = model.train()(features)
    assert logits.unique().tolist() == pytest.approx([100 / 2**0.5, 100])
    assert (logits > 99).float().mean() == pytest.approx(0.2, abs=0.015)


@pytest.mark.parametrize("norm", ["pre", "post"])
def test_pruning_changes_the_gradient_less_than_bf16_does(norm, monkeypatch):
    def compute_gradient_in(dtype):
        model, features = make_model_and_features(norm, dtype=dtype)
        return compute_gradient(model, model(features))

    sparse = compute_gradient_in(torch.bfloat16)
    monkeypatch.setattr(pruning.PrunedBackward, "apply", lambda score, n, *x: score(x[:n], x[n:]))
    dense, exact = compute_gradient_in(torch.bfloat16), compute_gradient_in(torch.float32)
    assert 0 < (sparse - dense).norm() < (dense - exact).norm() < 0.1 * exact.norm()


@given(st.integers(1, 40), st.integers(1, 50), st.floats(0, 20))
def test_skipped_pairs_hold_a_bounded_fraction_of_the_gradient(image_count, class_count, logit_std):
    grad = (
        logit_std
        * torch.randn(image_count, class_count, generator=torch.Generator().manual_seed(1))
    ).softmax(1)
    skipped = grad.clone()
    skipped[pruning.find_significant_pairs(grad)] = 0
    assert skipped.sum() <= pruning.MAX_SKIPPED_FRACTION * grad.sum()


def test_evidence_is_the_predicted_class_attention():
    model, features = make_model_and_features()
    predicted = model.eval()(features).argmax(1)
    evidence = model.compute_evidence(features, predicted)
    weights, _ = model.compute_attention(features["tokens"])
    torch.testing.assert_close(evidence["attention"][3], weights[3, :, predicted[3]].mean(0))


@pytest.mark.parametrize("norm", ["pre", "post"])
@pytest.mark.parametrize("pass_count", [1, 7])
def test_each_mc_pass_equals_a_forward_pass_with_its_masks(norm, pass_count, monkeypatch):
    model, features = make_model_and_features(norm, class_count=16)
    passes = DropoutPasses(pass_count, seed=3)
    monkeypatch.setattr(apt, "MAX_TAIL_PROBABILITY", -1)
    actual = model.eval().sample(features, passes)
    torch.testing.assert_close(actual[0], model(features))
    for logits, pass_masks in zip(actual[1:], passes.draw_masks((16, 2, WIDTH), 0.2, CPU)):
        masks = list(pass_masks.float().unbind(1))
        monkeypatch.setattr(model, "_draw_mask", lambda x, m=masks: m.pop(0).expand_as(x))
        torch.testing.assert_close(logits, model.train()(features), atol=1e-4, rtol=0)


@pytest.mark.slow
@torch.no_grad()
def test_mc_passes_match_the_distribution_of_repeated_forward_passes():
    model, features = make_model_and_features(class_count=60)
    model.scale = 40  # gives the passes the variance of a trained block's
    naive = torch.stack([model.train()(features) for _ in range(1000)])
    actual = model.eval().sample(features, DropoutPasses(1000, seed=1))[1:]
    mean, information = pool_passes(actual)
    expected_mean, expected_information = pool_passes(naive)
    assert expected_information.mean() > 0.1
    torch.testing.assert_close(mean.exp(), expected_mean.exp(), atol=0.06, rtol=0)
    torch.testing.assert_close(information.mean(), expected_information.mean(), atol=0, rtol=0.05)


def test_mc_passes_attend_once_and_depend_on_the_seed_but_not_on_the_batch(monkeypatch):
    model, features = make_model_and_features()
    calls, attend = [], model.eval().compute_attention
    monkeypatch.setattr(
        model, "compute_attention", lambda tokens: calls.append(1) or attend(tokens)
    )
    batch_logits = model.sample(features, DropoutPasses(20, seed=1))
    assert len(calls) == 1
    single_image = Features({name: value[5:6] for name, value in features.items()})
    torch.testing.assert_close(
        model.sample(single_image, DropoutPasses(20, 1)), batch_logits[:, 5:6], atol=1e-4, rtol=0
    )
    assert not torch.allclose(
        model.sample(features, DropoutPasses(20, seed=2)), batch_logits, atol=0.1
    )


def test_a_subclass_is_sampled_through_its_own_forward():
    class Shifted(APT):
        def forward(self, features):
            return super().forward(features) + 1000

    model, features = make_model_and_features()
    model.__class__ = Shifted
    actual = model.eval().sample(features, DropoutPasses(3, seed=1))
    assert torch.equal(actual[0], model(features)) and actual.min() > 800
    assert not torch.equal(actual[1], actual[2])

"""CoOp, CoCoOp, VPT and LinearProbe against reference implementations on pretrained CLIP."""

import copy

import open_clip
import pytest
import torch
import torch.nn.functional as F

from aptune.backbone import prompts
from aptune.backbone.clip import Backbone
from aptune.backbone.hardware import Hardware
from aptune.backbone.images import ImageSource
from aptune.backbone.outputs import Features
from aptune.errors import AptuneError
from aptune.methods.cocoop import CoCoOp, CoCoOpSettings
from aptune.methods.coop import CoOp, CoOpSettings
from aptune.methods.linear_probe import LinearProbe
from aptune.methods.vpt import VPT, VPTSettings
from aptune.methods.zeroshot import Zeroshot
from tests.support.gradients import compute_gradient

pytestmark = pytest.mark.slow

CLASSNAMES = ["dog", "Boeing 737-800", "great white shark"]
FEATURES = Features(cls=torch.randn(2, 512, generator=torch.Generator().manual_seed(0)))


@pytest.fixture(scope="module")
def clip():
    return open_clip.create_model("ViT-B-32-quickgelu", "openai").eval().requires_grad_(False)


@pytest.fixture(scope="module")
def fp32_backbone(clip):
    return Backbone(
        "ViT-B-32-quickgelu", copy.deepcopy(clip), Hardware.from_preferences(False, "fp32")
    )


def compute_reference_logits(clip, context, image, position="end"):
    """Return logits from all 77 positions of every prompt, for `context` (C, n, w)."""
    size = context.shape[1]
    tokens = open_clip.tokenize([f"{'X ' * size}{name}." for name in CLASSNAMES])
    rows = []
    for name, embeddings, ctx in zip(CLASSNAMES, clip.token_embedding(tokens), context):
        end = 1 + size + int(open_clip.tokenize(name).argmax()) - 1
        split = {"end": size, "middle": size // 2, "front": 0}[position]
        rows.append(
            torch.cat(
                [
                    embeddings[:1],
                    ctx[:split],
                    embeddings[1 + size : end],
                    ctx[split:],
                    embeddings[end:],
                ]
            )
        )
    x = clip.transformer(torch.stack(rows) + clip.positional_embedding, attn_mask=clip.attn_mask)
    text = clip.ln_final(x)[torch.arange(len(x)), tokens.argmax(1)] @ clip.text_projection
    return clip.logit_scale.exp() * F.normalize(image, dim=-1) @ F.normalize(text, dim=-1).T


def assert_logits_and_gradients_close(model, actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    gradient, expected_gradient = compute_gradient(model, actual), compute_gradient(model, expected)
    assert (gradient - expected_gradient).abs().max() < 1e-4 * expected_gradient.abs().max()


@pytest.fixture(params=["unchunked", "chunked"])
def chunking(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "chunked":
        for name, size in (
            ("_PACK_LENGTH", 12),
            ("_CHUNK_POSITIONS", 1),
            ("_MAX_STORED_POSITIONS", 1),
        ):
            monkeypatch.setattr(prompts, name, size)


@pytest.mark.parametrize(
    ("position", "csc"), [("end", False), ("middle", False), ("front", False), ("middle", True)]
)
def test_coop_matches_the_reference(clip, fp32_backbone, chunking, position, csc):
    model = CoOp(fp32_backbone, CLASSNAMES, CoOpSettings(5, csc, "", position))
    expected = compute_reference_logits(
        clip, model.ctx.expand(3, -1, -1), FEATURES["cls"], position
    )
    assert_logits_and_gradients_close(model, model(FEATURES), expected)


def test_cocoop_matches_the_reference(clip, fp32_backbone, chunking):
    model = CoCoOp(fp32_backbone, CLASSNAMES, CoCoOpSettings(4))
    shifted = model.ctx + model.meta_net(F.normalize(FEATURES["cls"], dim=-1))[:, None]
    rows = [
        compute_reference_logits(clip, c.expand(3, -1, -1), z)
        for c, z in zip(shifted, FEATURES["cls"])
    ]
    assert_logits_and_gradients_close(model, model(FEATURES), torch.stack(rows))


def test_ctx_init_sets_the_context_length_and_reproduces_zero_shot(fp32_backbone):
    model = CoOp(fp32_backbone, CLASSNAMES, CoOpSettings(16, True, "a_photo_of_a"))
    zeroshot = Zeroshot(
        fp32_backbone.encode_text([f"a photo of a {n}." for n in CLASSNAMES]), fp32_backbone.scale
    )
    assert model.ctx.shape == (4, 512)
    torch.testing.assert_close(model(FEATURES), zeroshot(FEATURES), atol=1e-3, rtol=0)


def test_default_precision_preserves_the_coop_gradient(fp32_backbone, backbone):
    models = [
        CoOp(b, CLASSNAMES, CoOpSettings(ctx_init="a photo of a"))
        for b in (fp32_backbone, backbone)
    ]
    assert F.cosine_similarity(*(compute_gradient(m, m(FEATURES)) for m in models), dim=0) > 0.99


@torch.no_grad()
def test_text_features_are_not_reused_once_the_context_has_changed(fp32_backbone):
    model = CoOp(fp32_backbone, CLASSNAMES, CoOpSettings()).eval()
    before = model(FEATURES)
    model.ctx.neg_()
    assert not torch.allclose(model.eval()(FEATURES), before)


@pytest.mark.parametrize("depth", [1, 12])
def test_vpt_matches_the_reference(clip, fp32_backbone, depth):
    torch.manual_seed(0)
    model = VPT(
        fp32_backbone.encode_text(CLASSNAMES),
        fp32_backbone.scale,
        fp32_backbone.tower,
        VPTSettings(3, depth),
    )
    pixels, visual = torch.randn(2, 3, 224, 224), clip.visual
    x = torch.cat([visual.class_embedding.expand(2, 1, -1), visual.conv1(pixels).flatten(2).mT], 1)
    x = torch.cat([x + visual.positional_embedding, model.prompts[0].expand(2, -1, -1)], 1)
    x = visual.ln_pre(x)
    for index, block in enumerate(visual.transformer.resblocks):
        if 0 < index < depth:
            x = torch.cat([x[:, :-3], model.prompts[index].expand(2, -1, -1)], 1)
        x = block(x)
    expected = Zeroshot.forward(model, Features(cls=visual.ln_post(x[:, 0]) @ visual.proj))
    assert_logits_and_gradients_close(model, model(Features(pixels=pixels)), expected)


def test_rows_follow_class_names_and_an_unseen_class_stays_zero_shot():
    probe = LinearProbe(torch.randn(4, 8), 100.0)
    state = {"weight": torch.ones(3, 8), "bias": torch.tensor([1.0, 2.0, 3.0])}
    matched = probe.match_classes(state, ["a", "b", "a"], ["b", "new", "a", "a"])
    assert matched["bias"].tolist() == [2, 0, 1, 3]
    assert not matched["weight"][1].any()


def test_class_specific_contexts_reject_an_unseen_class(fp32_backbone):
    model = CoOp(fp32_backbone, CLASSNAMES, CoOpSettings(2, csc=True))
    with pytest.raises(AptuneError, match="not trained on dog"):
        model.match_classes(model.state_dict(), ["cat", *CLASSNAMES[1:]], CLASSNAMES)


def test_default_precision_preserves_the_vpt_gradient(fp32_backbone, backbone, digits):
    transform = open_clip.image_transform(224, is_train=False)
    pixels = torch.stack(
        [transform(ImageSource("", i.content).decode_image()) for i in digits.test[:3]]
    )
    results = []
    for each in (fp32_backbone, backbone):
        torch.manual_seed(0)
        model = VPT(each.encode_text(CLASSNAMES), each.scale, each.tower, VPTSettings(8, 12))
        results.append(compute_gradient(model, model(Features(pixels=pixels))))
    assert F.cosine_similarity(*results, dim=0) > 0.95

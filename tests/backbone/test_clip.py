import copy

import open_clip
import pytest
import torch
import torch.nn.functional as F

from aptune.backbone.clip import Backbone
from aptune.backbone.hardware import Hardware
from aptune.backbone.images import ImageSource
from aptune.errors import AptuneError

pytestmark = pytest.mark.slow

FP32 = Hardware.from_preferences(use_cuda=False, precision="fp32")
PROMPTS = ["a photo of a dog.", "a centered satellite photo of Herbaceous Vegetation Land."]
TINY_TEXT = {"width": 64, "heads": 2, "layers": 1}


@pytest.fixture(scope="module")
def pixels(digits):
    transform = open_clip.image_transform(224, is_train=False)
    return torch.stack(
        [transform(ImageSource(i.impath, i.content).decode_image()) for i in digits.test[:2]]
    )


@pytest.mark.parametrize(
    ("name", "architecture", "shape"),
    [
        ("ViT-B/16", "ViT-B-16-quickgelu", (197, 512)),
        ("ViT-B/32", "ViT-B-32-quickgelu", (50, 512)),
        ("RN50", "RN50-quickgelu", (50, 1024)),
    ],
)
@torch.no_grad()
def test_coop_names_give_openai_features(name, architecture, shape, pixels):
    backbone = Backbone.load(name, FP32)
    reference = open_clip.create_model(architecture, "openai").eval()
    features, expected = backbone.encode_images(pixels), reference.encode_image(pixels)
    tolerance = {"atol": 2e-4, "rtol": 0}
    torch.testing.assert_close(features["cls"], expected, **tolerance)
    torch.testing.assert_close(features["tokens"][:, 0], expected, **tolerance)
    text = reference.encode_text(open_clip.tokenize(PROMPTS))
    torch.testing.assert_close(backbone.encode_text(PROMPTS), text, **tolerance)
    assert features["tokens"].shape[1:] == shape
    assert backbone.scale == pytest.approx(100, abs=0.01)
    if name != "RN50":
        reference.visual.output_tokens = True
        patches = reference.visual(pixels)[1] @ reference.visual.proj
        torch.testing.assert_close(features["tokens"][:, 1:], patches, atol=2e-3, rtol=0)
        reference.visual.output_tokens = False
    automatic = Backbone(architecture, reference, Hardware.from_preferences(use_cuda=False))
    assert F.cosine_similarity(automatic.encode_images(pixels)["cls"], expected).min() > 0.995


@pytest.mark.parametrize(
    ("vision", "text"),
    [
        ({"layers": 2, "width": 64, "patch_size": 32}, {}),
        ({"layers": 2, "width": 64, "patch_size": 32, "ls_init_value": 0.5}, {}),
        (
            {"layers": 1, "width": 64, "pool_type": "avg", "final_ln_after_pool": True},
            {"no_causal_mask": True, "pool_type": "last"},
        ),
        ({"timm_model_name": "convnext_atto", "timm_pool": "", "timm_proj": "linear"}, {}),
        ({"timm_model_name": "vit_tiny_patch16_224", "timm_pool": "avg"}, {"proj_bias": True}),
    ],
)
@torch.no_grad()
def test_other_architectures_match_open_clip(vision, text, pixels, monkeypatch):
    torch.manual_seed(0)
    config = {"embed_dim": 32, "vision_cfg": vision, "text_cfg": {**TINY_TEXT, **text}}
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "tiny", config)
    reference = open_clip.create_model("tiny").eval()
    backbone = Backbone("tiny", copy.deepcopy(reference), FP32)
    features = backbone.encode_images(pixels)
    tolerance = {"atol": 1e-4, "rtol": 0}
    torch.testing.assert_close(features["cls"], reference.encode_image(pixels), **tolerance)
    expected = reference.encode_text(open_clip.tokenize(PROMPTS))
    torch.testing.assert_close(backbone.encode_text(PROMPTS), expected, **tolerance)
    assert features["tokens"].ndim == 3
    assert features["tokens"].shape[1] >= 49


def test_prompt_may_fill_the_context_but_is_never_truncated(backbone):
    assert backbone.encode_text(["dog " * 75]).shape == (1, 512)
    with pytest.raises(AptuneError, match="has 78 tokens"):
        backbone.encode_text(["dog " * 76])


def test_outer_autocast_does_not_change_features(backbone):
    pixels = torch.ones(1, 3, 224, 224)
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = backbone.encode_images(pixels)["cls"]
    assert torch.equal(under_autocast, backbone.encode_images(pixels)["cls"])

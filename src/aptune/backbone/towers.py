"""Named outputs from each kind of image tower that open_clip builds."""

from collections.abc import Callable
from typing import Any

import torch
from open_clip.modified_resnet import ModifiedResNet
from open_clip.timm_model import TimmModel
from open_clip.transformer import VisionTransformer
from torch import Tensor

from aptune.backbone.hardware import Hardware, enable_autocast
from aptune.backbone.outputs import Features
from aptune.backbone.vit import FastViT, is_standard_vit
from aptune.errors import AptuneError

type Tower = Callable[[Tensor], Features]
#: The image feature (B, d), the tokens (B, N, t), and a summary (B, w) of the earlier layers.
type _Outputs = tuple[Tensor, Tensor, Tensor]


def build_tower(visual: Any, config: dict[str, Any], hardware: Hardware) -> Tower:
    """Return a function from normalized pixels (B, 3, H, W) to features. It owns `visual`."""
    match visual:
        case VisionTransformer() if is_standard_vit(config):
            return FastViT(visual, hardware)
        case VisionTransformer():
            run = _run_transformer
        case ModifiedResNet():
            run = _run_resnet
        case TimmModel():
            run = _run_timm
        case _:
            raise AptuneError(f"the image tower {type(visual).__name__} is not supported")
    visual.to(hardware.device)

    def encode_pixels(pixels: Tensor) -> Features:
        with enable_autocast(hardware.device, hardware.dtype):
            cls, tokens, inner = run(visual, pixels)
        top, inner = cls[:, None].half(), inner[:, None].half()
        return Features(cls=cls.float(), tokens=tokens.to(hardware.dtype), top=top, inner=inner)

    return encode_pixels


def _run_resnet(visual: Any, pixels: Tensor) -> _Outputs:
    """Tokens are the attention pool's output, then its inputs after its v and c projections."""
    pixels = pixels.contiguous(memory_format=torch.channels_last)
    outputs = visual.forward_intermediates(pixels, indices=3)  # the last three stages
    cls, maps, pool = outputs["image_features"], outputs["image_intermediates"], visual.attnpool
    spatial = maps[-1].flatten(2).transpose(1, 2) + pool.positional_embedding[1:]
    tokens = torch.cat([cls[:, None], pool.c_proj(pool.v_proj(spatial))], 1)
    return cls, tokens, torch.cat([x.mean((2, 3), dtype=torch.float32) for x in maps], 1)


def _run_transformer(visual: Any, pixels: Tensor) -> _Outputs:
    visual.output_tokens = True
    cls, tokens = visual(pixels)
    if visual.final_ln_after_pool:
        tokens = visual.ln_post(tokens)
    if visual.proj is not None:
        tokens = tokens @ visual.proj
    return cls, torch.cat([cls[:, None], tokens], 1), tokens.mean(1)


def _run_timm(visual: Any, pixels: Tensor) -> _Outputs:
    """Tokens are the trunk's last feature map, in its width: timm projects only after pooling."""
    tokens = visual.trunk.forward_features(pixels)
    cls = visual.head(visual.trunk.forward_head(tokens))
    if tokens.ndim == 4 and getattr(visual.trunk, "output_fmt", "NCHW") != "NHWC":
        tokens = tokens.permute(0, 2, 3, 1)
    tokens = tokens.flatten(1, -2)
    return cls, tokens, tokens.mean(1)

"""A faster forward pass for CLIP's standard vision transformer, on open_clip's weights."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from aptune.backbone.blocks import FrozenBlock, freeze_layer_norm
from aptune.backbone.hardware import Hardware
from aptune.backbone.outputs import Features

_STANDARD_OPTIONS = {"width", "layers", "patch_size", "image_size", "head_width", "mlp_ratio"}


def is_standard_vit(config: dict[str, Any]) -> bool:
    """Return whether `FastViT` implements every option in an open_clip vision `config`."""
    return set(config) <= _STANDARD_OPTIONS and isinstance(config.get("layers"), int)


class FastViT:
    """An image tower whose `tokens` are all positions, CLS first, normalized and projected.

    `top` is the final CLS token and its head outputs in the last two blocks. `inner` is the mean
    patch token at 2/6, 3/6, ..., 6/6 of the depth, then CLS's head outputs at the first four.
    """

    def __init__(self, visual: Any, hardware: Hardware) -> None:
        device, self.dtype = hardware.device, hardware.dtype
        self.length, self.width = visual.positional_embedding.shape
        self.batch_size = hardware.encoder_batch_size
        self.patch_size = tuple(visual.conv1.kernel_size)
        self.patch_embedding = visual.conv1.weight.flatten(1).to(device, self.dtype)
        cls_embedding = F.pad(visual.class_embedding[None], (0, 0, 0, self.length - 1))
        self.embedding_bias = (visual.positional_embedding + cls_embedding).to(device)
        # These norms and the CLS projection are cheap, so they stay in fp32.
        self.input_norm = freeze_layer_norm(visual.ln_pre, device, torch.float32)
        self.final_norm = freeze_layer_norm(visual.ln_post, device, torch.float32)
        self.projection = visual.proj.to(device)
        blocks, row_count = visual.transformer.resblocks, self.batch_size * self.length
        self.blocks = [FrozenBlock(block, device, self.dtype, row_count) for block in blocks]
        self.inner_depths = [max(round(len(blocks) * sixths / 6) - 1, 0) for sixths in range(2, 7)]

    def __call__(self, pixels: Tensor, prompts: Sequence[Tensor] | Tensor = ()) -> Features:
        """Return the outputs. `prompts[i]` (n, width) replaces the extra tokens before block i."""
        height, width = self.patch_size
        patches = pixels.to(self.dtype).unfold(2, height, height).unfold(3, width, width)
        patches = patches.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)
        x = F.pad(F.linear(patches, self.patch_embedding), (0, 0, 1, 0)) + self.embedding_bias
        x = self.input_norm(x).to(self.dtype)
        cls_heads, means = [], {}
        for depth, block in enumerate(self.blocks):
            if depth < len(prompts):
                extra = prompts[depth] if depth else self.input_norm(prompts[0])
                x = torch.cat([x[:, : self.length], extra.to(x).expand(len(x), -1, -1)], 1)
            x, heads = block(x)
            cls_heads.append(heads[:, 0].detach().float().clone())
            del heads  # or it would add to the next block's peak memory
            if depth in self.inner_depths:
                # Normalize first: a few patch tokens have tens of times the norm of the others.
                patches = F.layer_norm(x.detach(), (self.width,))[:, 1 : self.length]
                means[depth] = patches.mean(1, dtype=torch.float32)
        top = [F.layer_norm(x[:, 0].detach().float(), (self.width,)), *cls_heads[-2:]]
        inner = [means[depth] for depth in self.inner_depths]
        inner += [cls_heads[depth] for depth in self.inner_depths[:-1]]
        x = self.final_norm(x[:, : self.length])
        tokens = x.to(self.dtype) @ self.projection.to(self.dtype)
        summaries = {"top": torch.stack(top, 1).half(), "inner": torch.stack(inner, 1).half()}
        return Features(cls=x[:, 0] @ self.projection, tokens=tokens, **summaries)

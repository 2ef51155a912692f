"""VPT (Jia et al., "Visual Prompt Tuning", ECCV 2022) on CLIP's image encoder."""

from dataclasses import dataclass
from typing import Self, override

import torch
from torch import Tensor, nn

from aptune.backbone.outputs import PIXELS, Features
from aptune.backbone.vit import FastViT
from aptune.errors import AptuneError, require
from aptune.methods.context import BuildContext
from aptune.methods.registry import register_method
from aptune.methods.zeroshot import Zeroshot

_INITIAL_STD = 0.02


@dataclass(frozen=True)
class VPTSettings:
    """Named as in MaPLe's code, so that its config files apply. Depth 1 is shallow VPT."""

    n_ctx_vision: int = 8
    prompt_depth_vision: int = 1
    ctx_init: str = ""
    prec: str = "fp16"


@register_method
class VPT(Zeroshot):
    """Learned tokens (depth, n, width) for the first `depth` blocks; the text side is zero-shot.

    They change the image encoder's outputs, so this method reads pixels, not the feature cache.
    """

    Settings = VPTSettings
    structural_settings = ()
    outputs = (PIXELS,)
    configs_by_shots = ((1, "vit_b16_deep"),)

    def __init__(self, text: Tensor, scale: float, tower: FastViT, settings: VPTSettings) -> None:
        super().__init__(text, scale)
        count, depth, limit = settings.n_ctx_vision, settings.prompt_depth_vision, len(tower.blocks)
        require(count >= 1, f"N_CTX_VISION must be at least 1, not {count}")
        require(1 <= depth <= limit, f"PROMPT_DEPTH_VISION must be from 1 to {limit}, not {depth}")
        self.tower = tower
        self.prompts = nn.Parameter(_INITIAL_STD * torch.randn(depth, count, tower.width))

    @classmethod
    @override
    def build(cls, context: BuildContext) -> Self:
        backbone, settings = context.backbone, context.settings
        if not isinstance(backbone.tower, FastViT):
            raise AptuneError(f"VPT needs a standard ViT, which {backbone.architecture} is not")
        prefix = settings.ctx_init.replace("_", " ")
        text = context.encode_prompts(f"{prefix} {{}}." if prefix else context.template)
        return cls(text, backbone.scale, backbone.tower, settings)

    def forward(self, features: Features) -> Tensor:
        chunks = features[PIXELS].split(self.tower.batch_size)
        images = torch.cat([self.tower(chunk, self.prompts)["cls"] for chunk in chunks])
        return super().forward(Features(cls=images))

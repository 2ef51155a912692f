"""CoCoOp (Zhou et al., "Conditional Prompt Learning for Vision-Language Models", CVPR 2022)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from aptune.backbone.outputs import Features
from aptune.methods.base import compute_cosine
from aptune.methods.coop import CoOp, CoOpSettings
from aptune.methods.registry import register_method
lazy from aptune.backbone.clip import Backbone

_REDUCTION_RATIO = 16


@dataclass(frozen=True)
class CoCoOpSettings:
    n_ctx: int = CoOpSettings.n_ctx
    ctx_init: str = ""
    prec: str = "fp16"


@register_method
class CoCoOp(CoOp):
    """CoOp with the context ctx + meta_net(z / |z|), conditioned on the image feature z.

    Every class is encoded again for every image, in chunks of bounded memory.
    """

    Settings = CoCoOpSettings
    structural_settings = ()
    is_pairwise = True
    configs_by_shots = ((1, "vit_b16_c4_ep10_batch1_ctxv1"),)

    def __init__(self, backbone: Backbone, names: Sequence[str], settings: CoCoOpSettings) -> None:
        super().__init__(backbone, names, CoOpSettings(settings.n_ctx, ctx_init=settings.ctx_init))
        text_width, image_width = self.tower.projection.shape
        self.meta_net = nn.Sequential()  # the layers' names are those of CoCoOp's checkpoints
        self.meta_net.linear1 = nn.Linear(image_width, image_width // _REDUCTION_RATIO)
        self.meta_net.relu = nn.ReLU()
        self.meta_net.linear2 = nn.Linear(image_width // _REDUCTION_RATIO, text_width)

    def forward(self, features: Features) -> Tensor:
        image = F.normalize(features["cls"], dim=-1)
        text = self.tower.encode_packs(self.packs, self.ctx + self.meta_net(image)[:, None])
        return self.scale * compute_cosine(text, image[:, None])

"""A linear probe on CLIP's image feature."""

from typing import override

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aptune.backbone.outputs import Features
from aptune.methods.registry import register_method
from aptune.methods.zeroshot import Zeroshot


@register_method
class LinearProbe(Zeroshot):
    """Zero-shot logits plus a linear layer (C, d) on sqrt(d) z / |z|, for the image feature z.

    The layer is initialized to zero, so an unseen class keeps its zero-shot logit. Its inputs have
    about unit variance, which suits CoOp's learning rate for any d.
    """

    per_class = ("weight", "bias")
    takes_unseen_classes = True

    def __init__(self, text: Tensor, scale: float) -> None:
        super().__init__(text, scale)
        self.weight = nn.Parameter(torch.zeros(text.shape))
        self.bias = nn.Parameter(torch.zeros(len(text)))

    @override
    def describe_deviations(self, view_count: int) -> list[str]:
        return ["SGD from the zero-shot classifier (paper: logistic regression by L-BFGS)"]

    def forward(self, features: Features) -> Tensor:
        image = F.normalize(features["cls"], dim=-1) * self.weight.shape[1] ** 0.5
        return super().forward(features) + F.linear(image, self.weight, self.bias)

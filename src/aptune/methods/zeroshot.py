"""Zero-shot CLIP (Radford et al., "Learning Transferable Visual Models From Natural Language
Supervision", 2021)."""

from typing import Any, Self, override

import torch.nn.functional as F
from torch import Tensor

from aptune.backbone.outputs import Features
from aptune.methods.base import Method, NoSettings
from aptune.methods.context import BuildContext
from aptune.methods.registry import register_method

#: The seven that OpenAI selected from its 80 ImageNet templates.
ENSEMBLE_TEMPLATES = (
    "itap of a {}.",
    "a bad photo of the {}.",
    "a origami {}.",
    "a photo of the large {}.",
    "a {} in a video game.",
    "art of the {}.",
    "a photo of the small {}.",
)


class Zeroshot(Method):
    """The zero-shot classifier, as a base for methods that refine it.

    Logit c is `scale` * cos(text[c], z), for text features (C, d) and the image feature z.
    """

    text: Tensor

    def __init__(self, text: Tensor, scale: float, settings: Any = None) -> None:
        super().__init__()
        self.register_buffer("text", F.normalize(text, dim=-1), persistent=False)
        self.scale, self.settings = scale, settings

    @classmethod
    @override
    def build(cls, context: BuildContext) -> Self:
        """Return `cls(text, scale)`, or `cls(text, scale, settings)` if it declares `Settings`."""
        settings = () if cls.Settings is NoSettings else (context.settings,)
        return cls(context.encode_prompts(), context.backbone.scale, *settings)

    def forward(self, features: Features) -> Tensor:
        return self.scale * F.normalize(features["cls"], dim=-1) @ self.text.T


@register_method
class ZeroshotCLIP(Zeroshot):
    learns = False


@register_method
class ZeroshotCLIP2(ZeroshotCLIP):
    """Averages over `ENSEMBLE_TEMPLATES` and, except on ImageNet, the dataset's template."""

    @classmethod
    @override
    def build(cls, context: BuildContext) -> Self:
        templates = list(ENSEMBLE_TEMPLATES)
        if context.config["DATASET.NAME"] != "ImageNet" or context.config["APTUNE.TEMPLATE"]:
            templates.append(context.template)
        return cls(context.average_prompts(templates), context.backbone.scale)

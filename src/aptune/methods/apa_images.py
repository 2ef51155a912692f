"""Adaptive Prototype Attention (APA) as an image classifier."""

import math
from dataclasses import fields
from typing import Self, override

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aptune.backbone.hardware import enable_autocast
from aptune.backbone.outputs import Features
from aptune.errors import require
from aptune.methods.apa import APALayer, APASettings, AttentionInputs, build_window_mask
from aptune.methods.base import Method
from aptune.methods.closed_form import compute_class_means
from aptune.methods.context import BuildContext
from aptune.methods.dropout import DropoutPasses
from aptune.methods.registry import register_method

#: The upper bound of a class mean's weight w, and the shot count at which w is half of it.
MAX_MEAN_WEIGHT, HALF_WEIGHT_SHOTS = 1.5, 6.0


@register_method
class ImageAPA(Method):
    """A prototype classifier on y, the APA layer's output for an image's CLS token.

    With a class's unit text feature t, its mean shot m and the mean s of the class means:

        P_c = t + w (m - s)        logit_c = scale (y/|y| . P_c - w (|m|^2 - |s|^2) / 2)

    A class without shots has w = 0, which is zero-shot CLIP. CLS has no position on the patch
    grid, so its window is itself and the central patches.
    """

    name = "APA"
    Settings = APASettings
    structural_settings = tuple(f.name for f in fields(APASettings) if f.name != "dropout")
    outputs = ("cls", "tokens")
    is_pairwise = True
    epochs_by_shots = ((1, 10),)
    gradient_clip = 1.0
    takes_unseen_classes = True
    per_class: tuple[str, ...] = ("pull", "bias")

    def __init__(
        self, text: Tensor, scale: float, tokens: Tensor, settings: APASettings, dtype: torch.dtype
    ) -> None:
        super().__init__()
        (class_count, width), patch_count = text.shape, tokens.shape[1] - 1
        grid_size = math.isqrt(patch_count)
        is_supported = tokens.shape[2] == width and grid_size**2 == patch_count
        require(is_supported, "APA needs a backbone with a CLS token and a square grid of patches")
        self.scale, self.dtype = scale, dtype
        self.layer = APALayer(width, settings, class_count)
        if hasattr(self.layer, "learned"):
            self.per_class += ("layer.learned",)
        is_central = build_window_mask(grid_size, settings.window, text.device)[grid_size // 2]
        patch_mask = (is_central[:, None] & is_central).flatten()
        self.window_mask = nn.Buffer(F.pad(patch_mask, (1, 0), value=True)[None], persistent=False)
        self.text = nn.Buffer(F.normalize(text, dim=-1), persistent=False)
        self.pull = nn.Buffer(torch.zeros(class_count, width))  # w (m - s)
        self.bias = nn.Buffer(torch.zeros(class_count))
        self.summary = nn.Buffer(torch.zeros(width))  # s, the gate's input

    @classmethod
    @override
    def build(cls, context: BuildContext) -> Self:
        backbone = context.backbone
        tokens, dtype = backbone.blank_features["tokens"], backbone.hardware.training_dtype
        return cls(context.encode_prompts(), backbone.scale, tokens, context.settings, dtype)

    @override
    def describe_deviations(self, view_count: int) -> list[str]:
        return ["images, with class text in the prototypes (paper: text alone)"]

    @override
    def set_support_features(self, features: Tensor, labels: Tensor) -> None:
        classes, labels, counts = labels.unique(return_inverse=True, return_counts=True)
        means = compute_class_means(F.normalize(features, dim=-1), labels)
        center, weight = means.mean(0), MAX_MEAN_WEIGHT * counts / (counts + HALF_WEIGHT_SHOTS)
        self.pull[classes], self.summary[:] = weight[:, None] * (means - center), center
        self.bias[classes] = weight * (center.square().sum() - means.square().sum(1)) / 2

    def forward(self, features: Features) -> Tensor:
        layer, inputs = self.layer, self._project_tokens(features["tokens"])
        weights = layer.compute_branch_weights(_scale_vectors(self.summary))
        update = layer.sum_branches(inputs, weights)
        return self._compute_logits(features["cls"], layer.dropout(update[:, 0].float()))

    @override
    def sample(self, features: Features, passes: DropoutPasses) -> Tensor:
        """Return logits (1 + M, B, C). The branches are computed once, and reweighted per pass."""
        if type(self).forward is not ImageAPA.forward:
            return super().sample(features, passes)  # the fast path would bypass the subclass
        layer, inputs = self.layer, self._project_tokens(features["tokens"])
        rate, one_hot = layer.settings.dropout, torch.eye(3, device=self.text.device)
        branches = torch.stack([layer.sum_branches(inputs, a)[:, 0].float() for a in one_hot])
        masks = passes.draw_masks((2, len(self.summary)), rate, self.text.device) / (1 - rate)
        masks = F.pad(masks, (0, 0, 0, 0, 1, 0), value=1.0)  # prepend the pass without dropout
        support_mean = _scale_vectors(self.summary).expand(len(masks), -1)
        weights = layer.compute_branch_weights(support_mean, masks[:, 0])
        update = torch.einsum("ma,abd->mbd", weights, branches) * masks[:, 1:]
        return self._compute_logits(features["cls"], update)

    def _project_tokens(self, tokens: Tensor) -> AttentionInputs:
        x = _scale_vectors(F.normalize(tokens.to(self.dtype), dim=-1))
        prototypes = getattr(self.layer, "learned", self.text + self.pull)
        with enable_autocast(x.device, self.dtype):
            return self.layer.project_inputs(x, prototypes, self.window_mask)

    def _compute_logits(self, image: Tensor, update: Tensor) -> Tensor:
        y = self.layer.norm(_scale_vectors(F.normalize(image, dim=-1)) + update)
        return self.scale * F.linear(F.normalize(y, dim=-1), self.text + self.pull, self.bias)


def _scale_vectors(x: Tensor) -> Tensor:
    """Return x sqrt(d): a unit vector gets the unit variance that the initial weights assume."""
    return x * x.shape[-1] ** 0.5

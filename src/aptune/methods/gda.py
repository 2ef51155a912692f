"""Gaussian discriminant analysis mixed with zero-shot CLIP (Wang et al., "A Hard-to-Beat Baseline
for Training-free CLIP-based Adaptation", 2024)."""

from collections.abc import Sequence
from typing import override

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aptune.backbone.outputs import Features
from aptune.methods.closed_form import ClosedForm, compute_class_means, iter_fold_masks
from aptune.methods.registry import register_method

#: The candidates for alpha. The first is the default when no class has a second shot.
ALPHAS = (0.01, 0.0025, 0.005, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.28)


@register_method
class GDA(ClosedForm):
    """Zero-shot logits plus the log-likelihood of one Gaussian per class, with a shared covariance.

    For the unit image feature x, the class means m_c and the inverse covariance P:

        logit_c = zero_shot_c + alpha (m_c^T P x - m_c^T P m_c / 2)

    Alpha minimizes the leave-one-out cross-entropy.
    """

    has_leave_one_out = True
    per_class = ("weight", "bias")

    def __init__(self, text: Tensor, scale: float) -> None:
        super().__init__(text, scale)
        self.weight = nn.Buffer(torch.zeros(text.shape))
        self.bias = nn.Buffer(torch.zeros(len(text)))

    @override
    def describe_deviations(self, view_count: int) -> list[str]:
        return [
            "the center crop and its mirror image (paper: ten random crops)",
            "the weight is chosen by leave-one-out on the shots (paper: on the val split)",
        ]

    @override
    def compute_tuned_logits(self, features: Features, zero_shot: Tensor) -> Tensor:
        return zero_shot + F.linear(F.normalize(features["cls"], dim=-1), self.weight, self.bias)

    @torch.no_grad()
    def fit(self, views: Sequence[Features], labels: Tensor) -> str:
        labels = self.mark_seen(labels)
        x = F.normalize(torch.stack([view["cls"] for view in views]), dim=-1)
        zero_shot = self.compute_zero_shot_logits(views[0])[:, self.seen]
        masks, losses = list(iter_fold_masks(labels)), torch.zeros(len(ALPHAS))
        fold_scores = [F.linear(x[0, m], *fit_gaussians(x[:, ~m], labels[~m])) for m in masks]
        for mask, scores in zip(masks, fold_scores):
            for index, alpha in enumerate(ALPHAS):
                logits = zero_shot[mask] + alpha * scores
                losses[index] += float(F.cross_entropy(logits, labels[mask], reduction="sum"))
        alpha, (weight, bias) = ALPHAS[int(losses.argmin())], fit_gaussians(x, labels)
        self.weight[self.seen], self.bias[self.seen] = alpha * weight, alpha * bias
        if masks:
            fold_logits = [zero_shot[m] + alpha * scores for m, scores in zip(masks, fold_scores)]
            self.record_leave_one_out(views[0], masks, torch.cat(fold_logits))
        return f"The Gaussians' weight: {alpha:g}"


def fit_gaussians(views: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the discriminant's weight (C, d) and bias (C,), from V `views` (V, N, d) per shot."""
    x, width = views.double(), views.shape[2]
    center, means = x.mean((0, 1)), compute_class_means(x.mean(0), labels)
    within = (x - means[labels]).flatten(0, 1)
    # An isotropic prior worth d images. It has the total variance: one shot has none in its class.
    prior = ((x - center).square().mean() + 1e-12) * torch.eye(width).to(x)
    covariance = (within.T @ within / len(x) + width * prior) / (len(labels) - len(means) + width)
    weight = torch.linalg.solve(covariance, (means - center).T).T
    return weight.float(), (-(weight * (means + center)).sum(1) / 2).float()

"""MC dropout (Gal and Ghahramani, "Dropout as a Bayesian Approximation", 2016)."""

import math
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from aptune.io.files import derive_seed


@dataclass(frozen=True)
class DropoutPasses:
    """`count` MC passes. All images share their masks, so no result depends on batch or device."""

    count: int
    seed: int

    @lru_cache(maxsize=1)  # noqa: B019 (retains one small instance)
    def draw_masks(self, shape: tuple[int, ...], rate: float, device: torch.device) -> Tensor:
        """Return boolean masks (count, *shape) that are false with probability `rate`."""
        generator = torch.Generator().manual_seed(derive_seed(self.seed, "dropout passes"))
        masks = torch.empty(self.count, *shape, dtype=torch.bool)
        for mask in masks:
            torch.ge(torch.rand(shape, generator=generator), rate, out=mask)
        return masks.to(device)


def pool_passes(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return log mean(p) (B, C) and the mutual information (B,), for M passes' `logits` (M, B, C).

    The information H(mean p) - mean H(p) is computed as mean KL(p, mean p), to avoid cancellation.
    """
    log_p = logits.log_softmax(-1)
    log_mean = log_p.logsumexp(0) - math.log(len(log_p))
    return log_mean, (log_p.exp() * (log_p - log_mean)).sum(-1).mean(0).clamp_min(0)

"""Backpropagation that skips the (image, class) pairs whose gradient is lost in rounding.

Cross-entropy gives the logit of a pair the gradient p - y, and p is tiny for all but a few
classes of an image. Where every pair has its own feed-forward pass, most of the backward pass
therefore adds terms below the precision of bf16.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

#: The fraction of a batch's total |d loss / d logit| that may be skipped: half of bf16's roundoff.
MAX_SKIPPED_FRACTION = 2.0**-9
_PAIR_COUNT_MULTIPLE = 64  # limits the number of shapes, since a CPU compiles a kernel for each

type Tensors = Sequence[Tensor]


def find_significant_pairs(grad: Tensor) -> tuple[Tensor, Tensor]:
    """Return the row and column indices of the entries that hold nearly all of |grad| (B, C)."""
    magnitudes, order = grad.abs().flatten().sort(stable=True)
    cumulative = magnitudes.cumsum(0)
    count = len(order) - int((cumulative <= MAX_SKIPPED_FRACTION * cumulative[-1]).sum())
    indices = order[-(count // _PAIR_COUNT_MULTIPLE + 1) * _PAIR_COUNT_MULTIPLE :]
    return indices // grad.shape[1], indices % grad.shape[1]


class PrunedBackward(torch.autograd.Function):
    """Logits (B, C) = `score(inputs[:split], inputs[split:])`, with a pruned backward pass.

    Inputs before `split` are (B, C, ...), the others shared. `score` treats pairs independently.
    """

    @staticmethod
    def forward(ctx: Any, score: Callable[..., Tensor], split: int, *inputs: Tensor) -> Tensor:
        ctx.score, ctx.split = score, split
        ctx.save_for_backward(*inputs)
        return score(inputs[:split], inputs[split:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        indices, inputs = find_significant_pairs(grad), ctx.saved_tensors
        pairs = [x[indices].requires_grad_(x.requires_grad) for x in inputs[: ctx.split]]
        shared = [x.detach().requires_grad_(x.requires_grad) for x in inputs[ctx.split :]]
        with torch.enable_grad():
            ctx.score(pairs, shared).backward(grad[indices])
        pair_grads = [
            None if pair.grad is None else x.new_zeros(x.shape).index_put_(indices, pair.grad)
            for x, pair in zip(inputs, pairs)
        ]
        return None, None, *pair_grads, *(x.grad for x in shared)

"""The base class of methods that are solved in closed form, and their shared mathematics."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, override

import torch
import torch.nn.functional as F
from torch import Tensor

from aptune import limits
from aptune.backbone.outputs import Features
from aptune.errors import AptuneError
from aptune.methods.zeroshot import Zeroshot

_MAX_FOLDS = 16
# This many leave-one-out predictions determine a few weights; more would only cost time.
_MAX_LEAVE_ONE_OUT = 2000


class ClosedForm(Zeroshot):
    """A correction of zero-shot CLIP on the seen classes, solved once from the shots.

    A subclass defines `fit` and `compute_tuned_logits`. Zero-shot CLIP decides between seen and
    unseen classes, so an unseen class is predicted exactly when zero-shot CLIP predicts it.
    """

    takes_unseen_classes = True
    fallback_configs = "APTPlus"
    #: Limits on classes, shots and their product, since `fit` holds all shots at once.
    max_classes, max_shots, max_pairs = limits.MAX_CLASSES, 500_000, 400_000_000
    #: Whether `fit` also gets each shot's mirror image, where the config allows flips.
    uses_mirror = True
    #: Whether each class had shots, (C,).
    seen: Tensor
    #: Set by `record_leave_one_out`: indices of shots, and each one's logits when it was excluded.
    leave_one_out: tuple[Tensor, Tensor] | None = None

    def __init__(self, text: Tensor, scale: float, settings: Any = None) -> None:
        super().__init__(text, scale, settings)
        self.register_buffer("seen", torch.zeros(len(text), dtype=torch.bool))
        if self.per_class:
            self.per_class = ("seen", *self.per_class)

    def fit(self, views: Sequence[Features], labels: Tensor) -> str | None:
        """Solve on the N shots' center crops `views[0]`, and their mirror images `views[1]` if any.

        Tensors assigned to `self` are stored. The return value, if any, is a line for the log.
        """
        raise AptuneError(f"{type(self).__name__} must define `fit`")

    def compute_tuned_logits(self, features: Features, zero_shot_logits: Tensor) -> Tensor:
        """Return logits (B, C). Those of unseen classes are ignored."""
        raise AptuneError(f"{type(self).__name__} must define `compute_tuned_logits`")

    def compute_zero_shot_logits(self, features: Features) -> Tensor:
        return super().forward(features)

    def forward(self, features: Features) -> Tensor:
        zero_shot_logits = self.compute_zero_shot_logits(features)
        tuned_logits = self.compute_tuned_logits(features, zero_shot_logits)
        return merge_zero_shot_logits(tuned_logits, zero_shot_logits, self.seen)

    def mark_seen(self, labels: Tensor) -> Tensor:
        """Set `seen` from `labels`, and return them renumbered among the seen classes."""
        classes, renumbered = labels.unique(return_inverse=True)
        self.seen.zero_()[classes] = True
        return renumbered

    def record_leave_one_out(
        self, center_crops: Features, masks: Sequence[Tensor], logits: Tensor
    ) -> None:
        """Set `leave_one_out` from `logits` over the seen classes, mask by mask."""
        indices = torch.cat([mask.nonzero()[:, 0] for mask in masks])
        zero_shot = self.compute_zero_shot_logits(Features(cls=center_crops["cls"][indices]))
        tuned = zero_shot.clone()
        tuned[:, self.seen] = logits
        merged = merge_zero_shot_logits(tuned, zero_shot, self.seen)
        self.leave_one_out = indices.cpu(), merged.cpu()

    @classmethod
    @override
    def check_limits(cls, size: limits.JobSize, settings: Any) -> None:
        probe, shots, classes = "use the trainer LinearProbe", size.shot_count, size.class_count
        advice = f"{probe}, or {limits.SPLIT_CLASSES}"
        limits.check_limit("classes", [classes], cls.max_classes, advice, cls.name)
        advice = f"{limits.FEWER_SHOTS}, or {probe}"
        limits.check_limit("shots", [shots], cls.max_shots, advice, cls.name)
        limits.check_limit("shots x classes", [shots, classes], cls.max_pairs, advice, cls.name)

    @override
    def describe_deviations(self, view_count: int) -> list[str]:
        return []

    @property
    @override
    def reads_shots(self) -> bool:
        return True


def mask_unseen_classes(logits: Tensor, seen_mask: Tensor) -> Tensor:
    """Return `logits` with zero probability where `seen_mask` is false."""
    return logits.masked_fill(~seen_mask, torch.finfo(logits.dtype).min)


def merge_zero_shot_logits(tuned: Tensor, zero_shot: Tensor, seen_mask: Tensor) -> Tensor:
    """Return logits (B, C): `tuned` where `seen_mask` is true, `zero_shot` elsewhere.

    Each tuned row is shifted so that both maxima over the seen classes are equal.
    """
    zero_shot_max, tuned_max = (
        mask_unseen_classes(logits, seen_mask).amax(-1, keepdim=True)
        for logits in (zero_shot, tuned)
    )
    return torch.where(seen_mask, tuned - tuned_max + zero_shot_max, zero_shot)


def iter_fold_masks(labels: Tensor) -> Iterator[Tensor]:
    """Yield stratified masks (N,) of shots to exclude. A class's only shot is never excluded."""
    counts, order = labels.bincount(), labels.argsort(stable=True)
    rank = torch.empty_like(labels)
    rank[order] = torch.arange(len(labels)).to(labels) - (counts.cumsum(0) - counts)[labels[order]]
    fold_count, can_exclude = min(int(counts.max()), _MAX_FOLDS), counts[labels] > 1
    needed = math.ceil(fold_count * _MAX_LEAVE_ONE_OUT / max(int(can_exclude.sum()), 1))
    for fold in range(min(fold_count, needed) if fold_count > 1 else 0):
        yield can_exclude & (rank % fold_count == fold)


def compute_class_means(rows: Tensor, labels: Tensor) -> Tensor:
    """Return each class's mean row. Unlike `index_add`, this is deterministic on a GPU."""
    counts = labels.bincount()
    return F.embedding_bag(
        labels.argsort(stable=True), rows, counts.cumsum(0) - counts, mode="mean"
    )

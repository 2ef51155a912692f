"""A model's predictions on one split, and CoOp's metrics of them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from aptune.metrics.scores import Scores, compute_scores

_SAMPLES_PER_GROUP = 4


@dataclass(frozen=True)
class Sample:
    """A test image for the report: its index, a JPEG thumbnail and the method's named evidence."""

    index: int
    thumbnail: bytes
    evidence: dict[str, list[float]]


@dataclass(frozen=True)
class Predictions:
    """Logits (N, C) and true labels (N,), with the results of MC dropout if it was sampled."""

    logits: np.ndarray
    labels: np.ndarray
    mc_logits: np.ndarray | None = None  # (N, C): the log of the mean probabilities
    mutual_information: np.ndarray | None = None  # (N,)

    @cached_property
    def predicted(self) -> np.ndarray:
        return self.logits.argmax(1)

    @cached_property
    def is_correct(self) -> np.ndarray:
        return self.predicted == self.labels

    @cached_property
    def scores(self) -> Scores:
        return compute_scores(self.logits, self.labels)

    @property
    def confidence(self) -> np.ndarray:
        return self.scores.confidence

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """CoOp's metrics, in percent. Macro F1 is over the true labels that occur."""
        total, correct = len(self.labels), int(self.is_correct.sum())
        # scikit-learn's f1_score would take half a second to import.
        support, predicted, true_positives = (
            np.bincount(labels, minlength=self.logits.shape[1])
            for labels in (self.labels, self.predicted, self.labels[self.is_correct])
        )
        f1 = np.mean(2 * true_positives[support > 0] / (support + predicted)[support > 0])
        accuracy = 100 * correct / total
        rates = {"accuracy": accuracy, "error_rate": 100 - accuracy, "macro_f1": 100 * float(f1)}
        return {"total": total, "correct": correct, **rates}

    def count_per_class(self) -> dict[int, tuple[int, int]]:
        """Return the total and correct counts of each true label that occurs."""
        totals, correct = np.bincount(self.labels), np.bincount(self.labels, self.is_correct)
        return {int(c): (int(totals[c]), int(correct[c])) for c in np.flatnonzero(totals)}

    def group_sample_indices(self) -> list[list[int]]:
        """Return indices of the most confident errors and successes, and the least confident."""
        order = np.argsort(-self.confidence, kind="stable")
        groups = order[~self.is_correct[order]], order[self.is_correct[order]], order[::-1]
        return [group[:_SAMPLES_PER_GROUP].tolist() for group in groups]

    def select_sample_indices(self) -> list[int]:
        return list(dict.fromkeys(i for group in self.group_sample_indices() for i in group))

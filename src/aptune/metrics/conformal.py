"""Split conformal prediction: sets of classes that contain the true class at a chosen rate.

A set has the top class and every class whose probability reaches a threshold (Sadinle et al.,
"Least Ambiguous Set-Valued Classifiers With Bounded Error Levels", 2019).
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from aptune.errors import require
from aptune.metrics.scores import iter_log_probability_chunks

_TOLERANCE = 1e-12


@dataclass(frozen=True)
class ConformalWeights:
    """Label-shift `weights` (n,) of the calibration images, and the `total` that normalizes them.

    Removing equal numbers of validation shots from unequal classes shifts the label distribution.
    The weights correct that (Podkopaev and Ramdas, "Distribution-free uncertainty quantification
    for classification under label shift", 2021). `total` adds, as uncovered, the test image at the
    largest weight and the classes without images. Equal weights give rank ceil((n + 1) * coverage).
    """

    weights: np.ndarray
    total: float

    @classmethod
    def from_labels(cls, labels: Sequence[int], population: Sequence[int]) -> Self:
        """Return weights for `labels`, a subset of `population`, which has the test class mix."""
        counts, population_counts = Counter(labels), Counter(population)
        weights = np.array([population_counts[label] / counts[label] for label in labels])
        absent_count = sum(n for label, n in population_counts.items() if label not in counts)
        return cls(weights, weights.sum() + (absent_count + weights.max(initial=1)))

    def check_coverage(self, coverage: float) -> None:
        """Raise if there are too few calibration images to guarantee `coverage`."""
        max_coverage = self.weights.sum() / self.total
        require(
            coverage <= max_coverage + _TOLERANCE,
            f"a coverage of {coverage:g} cannot be guaranteed: {len(self.weights):,} validation "
            f"images are left that nothing else was fitted on, which give at most "
            f"{math.floor(max_coverage * 1e4) / 1e4:g}. It needs "
            f"{math.ceil(coverage / (1 - coverage) - 1e-9):,} or more, from all the classes",
        )

    def compute_threshold(self, log_loss: np.ndarray, coverage: float) -> float:
        """Return the largest -log p in a set: the weighted `coverage` quantile of `log_loss`."""
        self.check_coverage(coverage)
        order = np.argsort(log_loss)
        coverages = self.weights[order].cumsum() / self.total
        rank = min(int(np.searchsorted(coverages, coverage - _TOLERANCE)), len(order) - 1)
        return float(log_loss[order[rank]])


def compute_prediction_sets(logits: np.ndarray, temperature: float, threshold: float) -> np.ndarray:
    """Return the mask (N, C) of the top class and the classes with -log p <= `threshold`."""
    sets = np.empty(logits.shape, bool)
    for rows, log_p in iter_log_probability_chunks(logits, temperature):
        sets[rows] = (-log_p <= threshold) | (log_p == log_p.max(1, keepdims=True))
    return sets

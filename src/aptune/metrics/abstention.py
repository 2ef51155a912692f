"""Abstention: rejecting an image that is ambiguous, or unlike the images of every class."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from aptune.errors import require
from aptune.metrics.scores import Scores

#: The fraction of correct predictions that the probability threshold may reject, and its bounds.
REJECTION_RATE, MIN_THRESHOLD, MAX_THRESHOLD = 0.03, 0.5, 0.8
#: Prior standard deviations of the distances to shots and to class texts; their weight in images.
PRIOR_SHOT_STD, PRIOR_TEXT_STD, PRIOR_COUNT = 0.05, 0.015, 6
#: The assumed ratio of intra-class to nearest inter-class distance, if no class has two shots.
INTRA_CLASS_RATIO = 0.87
_MAX_QUERIES = 2000


@dataclass(frozen=True)
class Thresholds:
    """The minimum top probability and familiarity of an accepted prediction."""

    probability: float = 0.6
    familiarity: float = 0.02

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            is_valid = isinstance(value, (int, float)) and 0 <= value <= 1
            require(is_valid, f"the {name} threshold must be from 0 to 1, not {value!r}")

    @classmethod
    def fit(cls, scores: Scores | None) -> Self:
        """Return thresholds for the `scores` of images outside the training and test sets."""
        if scores is None or not scores.is_correct.any():
            return cls()
        quantile = np.quantile(scores.confidence[scores.is_correct], REJECTION_RATE)
        return cls(round(float(np.clip(quantile, MIN_THRESHOLD, MAX_THRESHOLD)), 2))

    def replace_thresholds(self, probability: float | None, familiarity: float | None) -> Self:
        """Return a copy with each threshold that is not None replaced."""
        values = {"probability": probability, "familiarity": familiarity}
        return replace(self, **{name: value for name, value in values.items() if value is not None})

    def get_abstention_reason(self, probability: float, familiarity: float | None) -> str | None:
        if familiarity is not None and familiarity < self.familiarity:
            return "unfamiliar"
        return "ambiguous" if probability < self.probability else None


class Familiarity(NamedTuple):
    """A p-value: the fraction of a class's images that lie farther from it than a given image.

    A softmax discards the absolute distance to the classes, so this uses the distance
    sqrt(1 - cosine) to `anchors` (A, d): the shots, and the text of each class without shots.
    In distribution it is modeled as normal, with mean `centre` and deviation `spread` (A,).
    """

    anchors: np.ndarray
    centre: np.ndarray
    spread: np.ndarray

    @classmethod
    def fit(cls, shots: np.ndarray, labels: np.ndarray, text: np.ndarray) -> Self | None:
        """Return the model for unit-norm `shots` (N, d) and `text` (C, d), or None if N < 2."""
        if len(shots) < 2:
            return None
        counts = np.bincount(labels, minlength=len(text))
        query_labels, minima = _compute_running_minima(shots, labels, counts)
        # Some classes vary more than others: each gets an offset, shrunk toward 0.
        nearest = np.array([row[-1] for row in minima])
        residuals = np.bincount(query_labels, nearest - nearest.mean(), len(text))
        offsets = residuals / (np.bincount(query_labels, minlength=len(text)) + PRIOR_COUNT)
        # The fewer shots a class has, the farther its images lie from the nearest one.
        normals = {}
        for count in set(counts[labels].tolist()):
            distances = np.array([row[:count][-1] for row in minima]) - offsets[query_labels]
            normals[count] = _fit_normal(distances, PRIOR_SHOT_STD)
        rows = [normals[counts[label]] + np.array([offsets[label], 0]) for label in labels]
        text_normal = _fit_normal(_to_distance((shots * text[labels]).sum(1)), PRIOR_TEXT_STD)
        rows += [text_normal] * int((counts == 0).sum())
        means, stds = np.array(rows, np.float32).T.copy()
        return cls(np.concatenate([shots, text[counts == 0]]), means, stds)

    def __call__(self, features: np.ndarray) -> list[float]:
        """Return the largest p-value over the anchors, for unit-norm `features` (B, d)."""
        z_scores = (_to_distance(features @ self.anchors.T) - self.centre) / self.spread
        return [math.erfc(z / math.sqrt(2)) / 2 for z in z_scores.min(1).tolist()]


def _compute_running_minima(
    shots: np.ndarray, labels: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the queries' labels and distances to the nearest of 1, 2, ... same-class shots."""
    is_one_shot = counts.max() == 1
    queries = np.flatnonzero(is_one_shot | (counts[labels] > 1))
    queries = queries[:: 1 + len(queries) // _MAX_QUERIES]
    rng, rows = np.random.RandomState(0), []
    for query in queries:
        others = (np.arange(len(shots)) != query) & (is_one_shot | (labels == labels[query]))
        minima = np.minimum.accumulate(rng.permutation(_to_distance(shots[others] @ shots[query])))
        rows.append(INTRA_CLASS_RATIO * minima[-1:] if is_one_shot else minima)
    return labels[queries], rows


def _fit_normal(distances: np.ndarray, prior_std: float) -> np.ndarray:
    """Return the predictive mean and standard deviation of a new image's distance."""
    count = len(distances)
    variance = (count * distances.var() + PRIOR_COUNT * prior_std**2) / (count - 1 + PRIOR_COUNT)
    return np.array([distances.mean(), math.sqrt(variance * (1 + 1 / count))])


def _to_distance(cosines: np.ndarray) -> np.ndarray:
    return np.sqrt(np.maximum(1 - cosines, 0))

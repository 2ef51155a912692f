"""Calibration and selective-prediction metrics. Confidence is the top probability."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_CHUNK_ELEMENTS = 2**21


class Scores(NamedTuple):
    """Per-image values (N,). Entropy and log loss are in nats."""

    is_correct: np.ndarray
    confidence: np.ndarray
    entropy: np.ndarray
    log_loss: np.ndarray
    brier: np.ndarray

    @property
    def paper_confidence(self) -> np.ndarray:
        """The APT paper's 1 - entropy / max entropy, which depends on the other images."""
        return 1 - self.entropy / (self.entropy.max() or 1.0)


class Bins(NamedTuple):
    """The `edges` (M + 1,) of M bins; their counts, accuracy and mean confidence, 0 if empty."""

    edges: np.ndarray
    counts: np.ndarray
    accuracy: np.ndarray
    confidence: np.ndarray

    @property
    def error(self) -> float:
        """The ECE: the mean of |accuracy - confidence| over the bins, weighted by `counts`."""
        return float(np.average(np.abs(self.accuracy - self.confidence), weights=self.counts))


def compute_log_probabilities(logits: np.ndarray, temperature: float = 1.0) -> np.ndarray:
    """Return log softmax(`logits` / `temperature`) in fp64, which ranks probabilities near 1."""
    shifted = (logits.astype(np.float64) - logits.max(-1, keepdims=True)) / temperature
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def iter_log_probability_chunks(
    logits: np.ndarray, temperature: float
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield slices of rows with their log probabilities, which bounds the memory of fp64."""
    step = max(1, _CHUNK_ELEMENTS // logits.shape[1])
    for rows in (slice(start, start + step) for start in range(0, len(logits), step)):
        yield rows, compute_log_probabilities(logits[rows], temperature)


def compute_scores(logits: np.ndarray, labels: np.ndarray, temperature: float = 1.0) -> Scores:
    """Return the scores of `logits` (N, C). The Brier score sums over classes: it is in [0, 2]."""
    chunks = []
    for rows, log_p in iter_log_probability_chunks(logits, temperature):
        p, true_log_p = np.exp(log_p), log_p[np.arange(len(log_p)), labels[rows]]
        brier = np.square(p).sum(1) - 2 * np.exp(true_log_p) + 1
        chunks.append((p.max(1), -(p * log_p).sum(1), -true_log_p, brier))
    return Scores(logits.argmax(1) == labels, *map(np.concatenate, zip(*chunks)))


def compute_bins(
    confidence: np.ndarray, is_correct: np.ndarray, bin_count: int, adaptive: bool = False
) -> Bins:
    """Return equal-width bins, or equal-mass ones if `adaptive`. Equal confidences share a bin."""
    # scikit-learn's calibration_curve has the same bins, but does not return their counts.
    fractions = np.linspace(0, 1, bin_count + 1)
    edges = np.quantile(confidence, fractions) if adaptive else fractions
    indices = np.searchsorted(edges[1:-1], confidence)
    counts = np.bincount(indices, minlength=bin_count)
    sums = (np.bincount(indices, values, bin_count) for values in (is_correct, confidence))
    return Bins(edges, counts, *(total / np.maximum(counts, 1) for total in sums))


def compute_risks(confidence: np.ndarray, is_correct: np.ndarray) -> np.ndarray:
    """Return the error rate of the 1, 2, ..., N most confident images. Ties share their errors."""
    _, groups, sizes = np.unique(-confidence, return_inverse=True, return_counts=True)
    errors = np.repeat(np.bincount(groups, ~is_correct) / sizes, sizes)
    return errors.cumsum() / np.arange(1, len(errors) + 1)


def compute_metrics(scores: Scores, bin_count: int) -> dict[str, float]:
    """Return accuracy, ECE, adaptive ECE and AURC in percent, NLL in nats, and the Brier score."""
    is_correct, confidence = scores.is_correct, scores.confidence
    return {
        "accuracy": 100 * int(is_correct.sum()) / len(is_correct),
        "ece": 100 * compute_bins(confidence, is_correct, bin_count).error,
        "adaptive_ece": 100 * compute_bins(confidence, is_correct, bin_count, adaptive=True).error,
        "aurc": 100 * float(compute_risks(confidence, is_correct).mean()),
        "nll": float(scores.log_loss.mean()),
        "brier": float(scores.brier.mean()),
    }

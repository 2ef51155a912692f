import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.calibration import calibration_curve
from sklearn.metrics import log_loss, mean_squared_error
from torchmetrics.functional.classification import multiclass_calibration_error

from aptune.metrics import scores
from tests.support.logits import simulate_logits


def test_metrics_of_a_worked_example():
    probabilities = np.array([[0.9, 0.1], [0.8, 0.2], [0.3, 0.7], [0.6, 0.4]])
    actual = scores.compute_metrics(
        scores.compute_scores(np.log(probabilities), np.array([0, 1, 1, 0])), bin_count=4
    )
    assert actual == pytest.approx(
        {
            "accuracy": 75,
            "ece": 100 * (abs(0.5 - 0.85) + abs(1 - 0.65)) / 2,
            "adaptive_ece": 100 * (0.1 + 0.8 + 0.3 + 0.4) / 4,
            "aurc": 100 * (0 + 1 / 2 + 1 / 3 + 1 / 4) / 4,
            "nll": -math.log(0.9 * 0.2 * 0.7 * 0.6) / 4,
            "brier": 2 * (0.01 + 0.64 + 0.09 + 0.16) / 4,
        }
    )


@pytest.mark.parametrize("bins", [1, 10, 15])
def test_metrics_match_torchmetrics_and_scikit_learn(bins, monkeypatch):
    monkeypatch.setattr(scores, "_CHUNK_ELEMENTS", 700)
    logits, labels = simulate_logits(600, temperature=1.5, logit_std=2)
    actual = scores.compute_metrics(scores.compute_scores(logits, labels), bins)
    p = softmax(logits.astype(float), 1)
    ece = multiclass_calibration_error(torch.tensor(p), torch.tensor(labels), 10, bins)
    curve = calibration_curve(p.argmax(1) == labels, p.max(1), n_bins=bins, strategy="quantile")
    assert actual["ece"] == pytest.approx(100 * float(ece), abs=1e-4)
    assert actual["adaptive_ece"] == pytest.approx(100 * np.abs(np.subtract(*curve)).mean())
    assert actual["nll"] == pytest.approx(log_loss(labels, p))
    assert actual["brier"] == pytest.approx(10 * mean_squared_error(np.eye(10)[labels], p))


@given(
    st.lists(st.tuples(st.sampled_from([0.5, 0.6, 1.0]), st.booleans()), min_size=1), st.randoms()
)
def test_tied_confidences_are_order_invariant(rows, rng):
    def compute_results():
        confidence, is_correct = map(np.array, zip(*rows))
        adaptive = scores.compute_bins(confidence, is_correct, 15, adaptive=True)
        return [
            adaptive.error,
            adaptive.counts.sum(),
            *scores.compute_risks(confidence, is_correct),
        ]

    before = compute_results()
    rng.shuffle(rows)
    assert compute_results() == pytest.approx(before)
    assert before[1] == len(rows)


def test_paper_confidence_is_relative_to_maximum_entropy():
    base = scores.compute_scores(*simulate_logits(3))
    assert base._replace(entropy=np.array([0.0, 0.5, 2.0])).paper_confidence.tolist() == [
        1,
        0.75,
        0,
    ]
    assert base._replace(entropy=np.zeros(3)).paper_confidence.tolist() == [1, 1, 1]

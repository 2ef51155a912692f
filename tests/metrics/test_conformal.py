import math

import numpy as np
import pytest

from aptune.errors import AptuneError
from aptune.metrics.conformal import ConformalWeights, compute_prediction_sets


def test_with_equal_weights_the_threshold_is_the_usual_order_statistic():
    weights = ConformalWeights.from_labels([0] * 19, [0] * 19)
    losses = np.random.default_rng(0).permutation(19) + 1.0
    assert [weights.compute_threshold(losses, c) for c in (0.5, 0.9, 0.91, 0.95)] == [
        10,
        18,
        19,
        19,
    ]


def test_unattainable_coverage_is_rejected():
    ConformalWeights.from_labels([0] * 99, [0] * 99).check_coverage(0.99)
    with pytest.raises(AptuneError, match=r"98 validation images .* at most 0.9898. It needs 99 "):
        ConformalWeights.from_labels([0] * 98, [0] * 98).check_coverage(0.99)
    with pytest.raises(AptuneError, match="from all the classes"):
        ConformalWeights.from_labels([0] * 500, [0] * 500 + [1] * 20).check_coverage(0.99)


def test_coverage_holds_under_label_shift():
    rng, population = np.random.default_rng(0), [0] * 50 + [1] * 50
    remaining = np.array([0] * 48 + [1] * 10)

    def sample_losses(labels):
        return rng.exponential(np.where(labels == 1, 5, 0.5))

    test = sample_losses(np.repeat([0, 1], 5000))
    weighted, unweighted = (
        np.mean(
            [
                (test <= weights.compute_threshold(sample_losses(remaining), 0.9)).mean()
                for _ in range(200)
            ]
        )
        for weights in (
            ConformalWeights.from_labels(remaining, population),
            ConformalWeights.from_labels(remaining, remaining),
        )
    )
    assert unweighted < 0.85 < 0.9 <= weighted < 0.97


def test_set_contains_top_class_and_classes_over_the_threshold():
    logits = np.log([[0.5, 0.3, 0.2], [0.9, 0.05, 0.05]])
    assert compute_prediction_sets(logits, 1, -math.log(0.25)).tolist() == [[1, 1, 0], [1, 0, 0]]
    assert compute_prediction_sets(logits, 1, -math.log(0.95)).sum(1).tolist() == [1, 1]

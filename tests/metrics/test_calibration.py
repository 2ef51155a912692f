import numpy as np
import pytest
from scipy.optimize import minimize_scalar

from aptune.metrics.calibration import fit_temperature
from aptune.metrics.scores import compute_scores
from tests.support.logits import simulate_logits


@pytest.mark.parametrize("temperature", [0.2, 0.7, 2, 6])
def test_temperature_minimizes_log_loss_on_many_images(temperature):
    logits, labels = simulate_logits(3000, temperature)
    best = minimize_scalar(
        lambda t: compute_scores(logits, labels, t).log_loss.sum(),
        bounds=(0.1, 9),
        method="bounded",
    )
    assert fit_temperature(logits, labels) == pytest.approx(best.x, rel=0.02)


@pytest.mark.parametrize("image_count", [1, 10, 1000])
def test_temperature_is_one_without_errors(image_count):
    logits, _ = simulate_logits(image_count)
    assert fit_temperature(logits, logits.argmax(1)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("image_count", [4, 10, 40])
@pytest.mark.parametrize("temperature", [0.5, 1, 2])
def test_fit_on_few_images_does_not_increase_test_loss(image_count, temperature):
    test = simulate_logits(2000, temperature, seed=999)
    fitted = [
        fit_temperature(*simulate_logits(image_count, temperature, seed)) for seed in range(40)
    ]
    raw, *scaled = (compute_scores(*test, t).log_loss.mean() for t in [1, *fitted])
    assert np.mean(scaled) < raw * (1.01 if temperature == 1 else 1)

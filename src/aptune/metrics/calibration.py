"""What calibrates a model's probabilities: the settings, the temperature and the fitted values."""

from dataclasses import dataclass

import numpy as np
lazy from scipy.interpolate import CubicSpline

from aptune.errors import check_range, require
from aptune.metrics.scores import compute_scores

MAX_MC_PASSES = MAX_ECE_BINS = 1000
PRIOR_STD = 0.5  # of log T
_LOG_GRID = np.linspace(-3, 3, 25)
_POINT_COUNT = 2401


@dataclass(frozen=True)
class UncertaintySettings:
    """What a test measures besides accuracy. No field changes the model or its accuracy."""

    mc_passes: int = 100
    ece_bins: int = 15
    val_shots: int = -1  # images per class that fit the temperature; -1: as in CoOp; 0: no fit
    coverage: float = 0.0  # of conformal sets; 0 disables them

    def __post_init__(self) -> None:
        check_range("APTUNE.MC_PASSES", self.mc_passes, 0, MAX_MC_PASSES)
        check_range("APTUNE.ECE_BINS", self.ece_bins, 1, MAX_ECE_BINS)
        require(self.val_shots >= -1, f"APTUNE.VAL_SHOTS must be -1 or more, not {self.val_shots}")
        require(
            0 <= self.coverage < 1,
            f"APTUNE.COVERAGE must be a fraction below 1, such as 0.99, not {self.coverage:g}",
        )


@dataclass(frozen=True)
class Calibration:
    """Temperatures and a conformal threshold, each None if it was not fitted."""

    temperature: float | None = None
    mc_temperature: float | None = None  # for the mean of the MC dropout passes
    images: int = 0  # the number that the temperatures were fitted on
    coverage: float | None = None
    threshold: float | None = None  # the largest scaled -log p in a conformal set at `coverage`
    conformal_images: int = 0  # the number of other images that `threshold` was fitted on


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """Return the temperature T that divides logits, fitted on held-out `logits` (N, C).

    Minimizing the log loss overfits a few images, and drives T to 0 if all are correct. So log T
    is its posterior mean, under a prior with equal mass on T = 1 and on log T ~ N(0, PRIOR_STD^2).
    Weak evidence leaves T near 1, and strong evidence gives the usual fit (Guo et al., "On
    Calibration of Modern Neural Networks", 2017).
    """
    if (logits.argmax(1) == labels).all():  # the likelihood does not bound T from below
        return 1.0
    losses = [compute_scores(logits, labels, float(t)).log_loss.sum() for t in np.exp(_LOG_GRID)]
    points = np.linspace(_LOG_GRID[0], _LOG_GRID[-1], _POINT_COUNT)
    density = np.exp(-0.5 * (points / PRIOR_STD) ** 2)
    prior = density / density.sum()
    prior[_POINT_COUNT // 2] += 1
    log_posterior = np.log(prior) - CubicSpline(_LOG_GRID, losses)(points)
    return float(np.exp(np.average(points, weights=np.exp(log_posterior - log_posterior.max()))))

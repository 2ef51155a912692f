"""Metrics over several seeds, as CoOp summarizes them."""

from collections.abc import Mapping, Sequence
from math import fsum, sqrt

#: Metrics in percent, by name.
type Metrics = Mapping[str, float]

#: The `* name: value%` lines that follow CoOp's, where a run has them.
LOGGED_METRICS = (
    *("ece", "adaptive_ece", "aurc"),
    *("mc_accuracy", "mc_ece", "mc_adaptive_ece", "mc_aurc"),
    *("scaled_ece", "scaled_adaptive_ece", "scaled_aurc", "mc_scaled_ece"),
    *("paper_ece", "conformal_coverage"),
    *("entity_f1", "exact_match", "consistency", "untrained", "chance"),
)


def get_decimal_count(name: str) -> int:
    """Return CoOp's one decimal for accuracies, and two for the finer metrics."""
    return 2 if name.endswith(("ece", "aurc", "coverage", "auroc", "fpr95")) else 1


def compute_mean_and_std(values: Sequence[float]) -> tuple[float, float]:
    """Return the mean and population standard deviation. `pstdev` is exact, but far slower."""
    mean = fsum(values) / len(values)
    return mean, sqrt(fsum((value - mean) ** 2 for value in values) / len(values))


def format_metric_line(name: str, values: Sequence[float], ci95: bool = False) -> str:
    """Return the line that CoOp's parser prints for `values`."""
    mean, deviation = compute_mean_and_std(values)
    spread = 1.96 * deviation / sqrt(len(values)) if ci95 else deviation
    return f"* {name}: {mean:.2f}% +- {spread:.2f}%"


def format_summary_line(name: str, values: Sequence[float]) -> str:
    """Return the line that CoOp's parser would print from logs, which round `values`."""
    return format_metric_line(name, [round(value, get_decimal_count(name)) for value in values])


def format_summary(results: Mapping[int, Metrics]) -> list[str]:
    """Return a line for each seed, then each metric's mean and standard deviation."""
    tested = {seed: metrics for seed, metrics in results.items() if metrics}
    lines = [
        f"seed {seed}: "
        + ", ".join(f"{k} {v:.{get_decimal_count(k)}f}%" for k, v in metrics.items())
        for seed, metrics in tested.items()
    ]
    names = next(iter(tested.values()), {})
    return lines + [format_summary_line(name, [f[name] for f in tested.values()]) for name in names]

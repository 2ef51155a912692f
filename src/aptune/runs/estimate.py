"""The estimated accuracy and calibration of a fitted classifier."""

import math
from dataclasses import dataclass
from typing import Self

from aptune.runs.directory import LEAVE_ONE_OUT_SPLIT, RunDirectory

_Z_95 = 1.96
_DESCRIPTIONS = {
    "left-out": "images by leave-one-out, each predicted by a model fitted without it",
    "held-out": "held-out images, which the model was neither trained nor calibrated on",
}


@dataclass(frozen=True)
class Estimate:
    """Percentages on `pictures` "held-out" or "left-out" images, lacking `missed` classes."""

    source: str
    pictures: int
    missed: int
    accuracy: float
    confidence: float
    ece: float

    @classmethod
    def from_run(cls, directory: RunDirectory) -> Self | None:
        metrics = directory.read_metrics()
        if not metrics:
            return None
        assessment = directory.read_assessment()
        prefix = "scaled_" if "scaled_" in assessment.variants else ""
        scores = assessment.variants[prefix]
        return cls(
            "left-out" if metrics["split"] == LEAVE_ONE_OUT_SPLIT else "held-out",
            len(scores.is_correct),
            len(metrics["classnames"]) - len(assessment.predictions.count_per_class()),
            metrics["accuracy"],
            100 * float(scores.confidence.mean()),
            metrics.get(f"{prefix}ece") or assessment.metrics[f"{prefix}ece"],
        )

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval of the accuracy, which stays valid for few images."""
        rate, prior = self.accuracy / 100, _Z_95**2 / self.pictures
        margin = math.sqrt(prior * rate * (1 - rate) + prior**2 / 4)
        low, high = (100 * (rate + prior / 2 + shift) / (1 + prior) for shift in (-margin, margin))
        return max(low, 0.0), min(high, 100.0)

    def __str__(self) -> str:
        low, high = self.interval
        lines = [
            f"Estimated from {self.pictures:,} {_DESCRIPTIONS[self.source]}:",
            f"  accuracy     {self.accuracy:.1f}% (95% interval: {low:.0f}% to {high:.0f}%)",
            f"  calibration  ECE {self.ece:.1f}%, at a mean probability of {self.confidence:.1f}%",
        ]
        if self.missed:
            lines.append(f"  {self.missed:,} class(es) have no image among these")
        return "\n".join(lines)

"""The metrics of a model's predictions under MC dropout, temperature scaling and conformal sets."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from aptune.metrics.calibration import Calibration, UncertaintySettings
from aptune.metrics.conformal import compute_prediction_sets
from aptune.metrics.predictions import Predictions
from aptune.metrics.scores import Bins, Scores, compute_bins, compute_metrics, compute_scores

#: The title of each variant of the probabilities, by the prefix of its metrics' names.
VARIANTS = {"": "raw", "mc_": "MC dropout", "scaled_": "scaled", "mc_scaled_": "MC dropout, scaled"}
#: The title of each metric of a variant.
COLUMNS = {
    "accuracy": "Accuracy %",
    "ece": "ECE %",
    "adaptive_ece": "Adaptive ECE %",
    "aurc": "AURC %",
    "nll": "NLL",
    "brier": "Brier",
}


@dataclass(frozen=True)
class Assessment:
    predictions: Predictions
    calibration: Calibration
    bins: int

    @cached_property
    def variants(self) -> dict[str, Scores]:
        """The scores of each of `VARIANTS` that this model has."""
        predictions, calibration = self.predictions, self.calibration
        variants = {"": predictions.scores}
        for prefix, logits, temperature in (
            ("mc_", predictions.mc_logits, 1.0),
            ("scaled_", predictions.logits, calibration.temperature),
            ("mc_scaled_", predictions.mc_logits, calibration.mc_temperature),
        ):
            if logits is not None and temperature:
                variants[prefix] = compute_scores(logits, predictions.labels, temperature)
        return variants

    @property
    def paper_scores(self) -> Scores:
        """The scores that the APT paper evaluates: MC dropout's, if the model has dropout."""
        return self.variants.get("mc_", self.variants[""])

    @cached_property
    def paper_bins(self) -> Bins:
        scores = self.paper_scores
        return compute_bins(scores.paper_confidence, scores.is_correct, self.bins)

    @cached_property
    def sets(self) -> np.ndarray | None:
        """The mask (N, C) of each image's conformal set, or None without a fitted threshold."""
        threshold, temperature = self.calibration.threshold, self.calibration.temperature
        if threshold is None:
            return None
        return compute_prediction_sets(self.predictions.logits, temperature or 1.0, threshold)

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """Every metric, named as in metrics.json."""
        predictions, calibration = self.predictions, self.calibration
        metrics = dict(predictions.metrics)
        for prefix, scores in self.variants.items():
            metrics |= {prefix + k: v for k, v in compute_metrics(scores, self.bins).items()}
        information = predictions.mutual_information
        metrics.update(
            mutual_information=0.0 if information is None else float(information.mean()),
            paper_ece=100 * self.paper_bins.error,
            ece_bins=self.bins,
            temperature=calibration.temperature,
            mc_temperature=calibration.mc_temperature,
            temperature_images=calibration.images,
        )
        if self.sets is not None:
            is_covered = self.sets[np.arange(len(self.sets)), predictions.labels]
            metrics.update(
                conformal_target=calibration.coverage,
                conformal_threshold=calibration.threshold,
                conformal_images=calibration.conformal_images,
                conformal_coverage=100 * float(is_covered.mean()),
                conformal_set_size=float(self.sets.sum(1).mean()),
            )
        return metrics

    def format_rows(self) -> list[list[str]]:
        """Return one table row per variant: its title, then its values of `COLUMNS`."""
        specs = {name: ".2f" if "%" in title else ".4f" for name, title in COLUMNS.items()}
        return [
            [VARIANTS[prefix], *(format(self.metrics[prefix + k], v) for k, v in specs.items())]
            for prefix in self.variants
        ]

    @classmethod
    def from_metrics(cls, predictions: Predictions, stored: dict[str, Any]) -> Self:
        """Return the assessment of a run from its `stored` metrics, which may be only CoOp's."""
        calibration = Calibration(
            stored.get("temperature"),
            stored.get("mc_temperature"),
            stored.get("temperature_images", 0),
            stored.get("conformal_target"),
            stored.get("conformal_threshold"),
            stored.get("conformal_images", 0),
        )
        return cls(predictions, calibration, stored.get("ece_bins", UncertaintySettings.ece_bins))

"""Which images calibrate a run, and where an eval-only run gets its calibration."""

from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aptune import limits
from aptune.engine.checkpoints import hash_weights
from aptune.engine.loaders import Loader
from aptune.errors import AptuneError, require
from aptune.metrics.calibration import Calibration, fit_temperature
from aptune.metrics.conformal import ConformalWeights
from aptune.metrics.predictions import Predictions
from aptune.metrics.scores import compute_scores
from aptune.runs.directory import RunDirectory

if TYPE_CHECKING:
    from aptune.lifecycle.image_run import ImageRun


class Calibrator:
    """Sets the model's calibration: temperatures from the val shots, conformal sets from the rest.

    An eval-only run reads no val image, so it takes what its model's run stored.
    """

    def __init__(self, run: ImageRun) -> None:
        self.run, self.settings = run, run.settings.uncertainty
        self.is_fitting = run.model_directory is None
        self.uses_test_split = run.settings.test_split == "test"
        #: Why there is no temperature, for the log.
        self.note = ""
        self.val_predictions: Predictions | None = None
        if run.model_directory is not None:
            run.model.calibration = self._read_inherited(run.model_directory)

    def check_inputs(self) -> None:
        """Refuse now what could not be delivered after training."""
        coverage = self.settings.coverage
        if coverage and self.is_fitting:
            message = "conformal sets are fitted on val: leave TEST.SPLIT at test"
            require(self.uses_test_split, message)
            self._conformal_set[1].check_coverage(coverage)
        elif coverage:
            require(
                self.run.model.calibration.coverage == coverage,
                f"an eval-only run cannot guarantee a coverage of {coverage:g} unless its model's "
                "run had the same APTUNE.COVERAGE, dataset and classes",
            )
        for loader in self.loaders:
            limits.check_evaluation_size("val", len(loader.images), self.run.data.num_classes)
        try:
            for loader in self.loaders:
                loader.check_files("Reading val images", self.run.progress)
        except AptuneError as error:
            raise AptuneError(f"{error}. With APTUNE.VAL_SHOTS 0, no val shot is read") from error

    @property
    def loaders(self) -> list[Loader]:
        """The val images that `fit_calibration` reads."""
        conformal = self.is_fitting and self.settings.coverage and self._conformal_set[0]
        return [loader for loader in (self._shot_loader, conformal) if loader]

    @cached_property
    def identity(self) -> dict[str, Any]:
        """Everything that the metrics depend on besides the run's identity."""
        passes = self.run.passes
        identity = {**asdict(self.settings), "mc_passes": passes.count if passes else 0}
        identity["shots"] = self._shot_loader and self._shot_loader.digest
        if not self.is_fitting:
            identity["temperature"] = self.run.model.calibration.temperature
        elif self.settings.coverage:
            identity["spare"] = self._conformal_set[0].digest
        if not self.settings.coverage:  # a run that has conformal sets need not lose them
            del identity["coverage"]
        return identity

    def fit_calibration(self) -> None:
        run, fitted = self.run, Calibration()
        if self._shot_loader:
            self.val_predictions = shots = run.predict_loader(self._shot_loader, run.passes)
            temperature, mc_temperature = (
                None if logits is None else fit_temperature(logits, shots.labels)
                for logits in (shots.logits, shots.mc_logits)
            )
            fitted = Calibration(temperature, mc_temperature, len(shots.labels))
        elif run.learns and self.settings.val_shots:
            self.note = "No temperature: there are no validation shots apart from the tested images"
        if coverage := self.settings.coverage:
            loader, weights = self._conformal_set
            rest = run.predict_loader(loader)
            losses = compute_scores(rest.logits, rest.labels, fitted.temperature or 1.0).log_loss
            threshold, count = weights.compute_threshold(losses, coverage), len(losses)
            fitted = replace(fitted, coverage=coverage, threshold=threshold, conformal_images=count)
        elif (earlier := self._read_earlier()) and earlier.temperature == fitted.temperature:
            fitted = replace(earlier, mc_temperature=fitted.mc_temperature)  # its sets still hold
        run.model.calibration = fitted
        if run.learns and run.directory.is_claimed:
            content = {**self._describe_model(), "fitted": asdict(fitted)}
            run.directory.write_file("calibration.json", content)

    def _describe_model(self) -> dict[str, Any]:
        return {
            "weights": hash_weights(self.run.model.method.state_dict()),
            "prompts": self.run.prompts_digest,
            "dataset": self.run.settings.dataset_name,
        }

    def _read_earlier(self) -> Calibration | None:
        """Return what an earlier test of the same model fitted in this directory."""
        stored = self.run.directory.read_calibration()
        if stored and self.uses_test_split and self._describe_model().items() <= stored.items():
            return Calibration(**stored["fitted"])
        return None

    def _read_inherited(self, directory: str) -> Calibration:
        """Return the parts of the calibration in `directory` that hold for this run."""
        stored = directory and RunDirectory(Path(directory).expanduser()).read_calibration()
        current = self._describe_model()
        if not stored or any(stored[key] != current[key] for key in ("weights", "prompts")):
            if self.run.learns and self.settings.val_shots:
                self.note = "No temperature: none was fitted for these weights and class prompts"
            return Calibration()
        fitted = Calibration(**stored["fitted"])
        if (fitted.temperature and not self.settings.val_shots) or not self.uses_test_split:
            return Calibration()
        if stored["dataset"] == current["dataset"] and self.settings.coverage:
            return fitted
        return Calibration(fitted.temperature, fitted.mc_temperature, fitted.images)

    @cached_property
    def _shot_loader(self) -> Loader | None:
        """The val shots. A zero-shot method uses no label, and so gets no temperature."""
        data, count = self.run.data, self.settings.val_shots
        is_needed = self.is_fitting and self.run.learns and self.uses_test_split and count
        items = data.sample_val_shots(count) if is_needed else []
        return data.make_loader(items) if items else None

    @cached_property
    def _conformal_set(self) -> tuple[Loader, ConformalWeights]:
        """The val images that nothing else has used, and their weights."""
        data = self.run.data
        used = data.sample_val_shots(self.settings.val_shots) if self._shot_loader else []
        if self.run.learns:
            used += data.dataset.train_x
            if self.run.settings.selects_best_epoch:
                used += data.dataset.val
        items, used_paths = data.read_full_val(), {item.impath for item in used}
        unused = [item for item in items if item.impath not in used_paths]
        labels = ([item.label for item in subset] for subset in (unused, items))
        return data.make_loader(unused), ConformalWeights.from_labels(*labels)

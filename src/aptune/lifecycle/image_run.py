"""A run on images: it trains, calibrates and tests one `FittedModel`."""

from collections.abc import Sequence
from contextlib import closing, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import override

from torch import Tensor
from torch.optim import Optimizer

from aptune.cache.disk import FeatureCache
from aptune.cache.store import FeatureStore
from aptune.engine.checkpoints import Checkpoint, Checkpoints
from aptune.engine.evaluation import compute_unit_features, predict_batches
from aptune.engine.loaders import Loader
from aptune.engine.loop import Event, Listener, Loop, Step
from aptune.engine.seeding import seed_torch
from aptune.engine.solver import Solver
from aptune.errors import require
from aptune.inference.model import FittedModel
from aptune.io.files import hash_values
from aptune.lifecycle import log, results
from aptune.lifecycle.calibration import Calibrator
from aptune.lifecycle.data import DataManager, LibraryContext
from aptune.lifecycle.log import print_log
from aptune.lifecycle.run import Run
from aptune.methods import ClosedForm
from aptune.methods.dropout import DropoutPasses
from aptune.methods.state import track_state
from aptune.metrics.assessment import Assessment
from aptune.metrics.calibration import Calibration
from aptune.metrics.predictions import Predictions
from aptune.progress import show_progress
from aptune.runs.config import select_values
from aptune.runs.identity import Identity


class ImageRun(Run):
    """`shared_keys` and `method_keys` are the config keys that belong to the run's identity."""

    def __init__(
        self,
        model: FittedModel,
        data: DataManager,
        config_text: str,
        shared_keys: Sequence[str],
        method_keys: Sequence[str],
        library: LibraryContext | None = None,
    ) -> None:
        settings, path = model.settings, Path(model.settings.output_directory).expanduser()
        super().__init__(path, data.seed, config_text, model.metadata.classnames)
        self.checkpoint_interval = settings.checkpoint_interval
        self.model, self.data, self.settings, self.library = model, data, settings, library
        self.shared_keys, self.method_keys = shared_keys, method_keys
        self.learns, self.max_epoch = settings.method_class.learns, settings.schedule.epochs
        self.has_custom_data = bool(library or settings.custom_data_path)
        self.progress = library.progress if library else show_progress
        self.prompts_digest = hash_values(model.context.format_prompts())[:16]
        self.loop: Loop | Solver | None = None
        #: The directory of the tested model, if this is an eval-only run.
        self.model_directory: str | None = None
        self._loaded_digest, self._has_trained = "", False

    @property
    def is_training(self) -> bool:
        return self.learns and self.model_directory is None

    @property
    def uses_mirror(self) -> bool:
        """Whether the method is a closed form that reads each shot's mirror image."""
        method, can_flip = self.model.method, self.settings.preprocessing.flip
        return isinstance(method, ClosedForm) and method.uses_mirror and can_flip

    @property
    def passes(self) -> DropoutPasses | None:
        count = self.settings.uncertainty.mc_passes
        return DropoutPasses(count, self.seed) if count and self.model.supports_mc_dropout else None

    @cached_property
    def calibrator(self) -> Calibrator:
        return Calibrator(self)

    @cached_property
    @override
    def identity(self) -> Identity:
        settings = self.settings
        loaders = {settings.test_split: self.data.get_loader(settings.test_split)}
        if self.is_training:
            loaders["train"] = self.data.train_loader_x
            if settings.selects_best_epoch:
                loaders["val"] = self.data.get_loader("val")
        for split, loader in loaders.items():
            loader.check_files(f"Reading {split} images", self.progress)
        keys = sorted((*self.shared_keys, *self.method_keys))
        return {
            "task": "train" if self.is_training else "evaluate",
            **self.model.identity,
            **select_values(settings.config, keys),
            "loaded weights": self._loaded_digest,
            "prompts": self.prompts_digest,
            **{f"{split} images": loader.digest for split, loader in loaders.items()},
        }

    @override
    def check_inputs(self) -> None:
        self.settings.check_limits(self.data.dataset, self.is_training)
        self.calibrator.check_inputs()

    @override
    def is_finished(self) -> bool:
        """Return whether the directory holds every metric that the config asks for."""
        metrics = self.directory.read_metrics()
        if not metrics or self.settings.reports_per_class or self.settings.writes_confusion:
            return False
        stored = metrics.get("measured_with", {})
        return all(stored.get(key) == value for key, value in self.calibrator.identity.items())

    @override
    def close(self) -> None:
        self.data.store.close()

    def prepare_training(self, optimizer: Optimizer, step: Step, listener: Listener) -> None:
        """Build and resume `loop`, and encode every image first, so a broken one fails early."""
        self._has_trained = True
        if self.learns:
            deviations = self.model.method.describe_deviations(self.data.train_loader_x.view_count)
            print_log(log.format_training_notes(deviations, self.data))
            self.loop = self._build_solver() or self._build_loop(optimizer, step, listener)
        for loader in self.calibrator.loaders:
            loader.prepare_features("Encoding val images", self.progress)
        if not self.settings.skips_test:
            self._prepare_split(self.settings.test_split)

    def calibrate_model(self) -> None:
        """Fit the calibration and, on custom data, the abstention rule. No test image is used."""
        self.calibrator.fit_calibration()
        if self.library or (self.has_custom_data and self.learns):
            results.record_metadata(self)

    def load_model(self, directory: str, epoch: int | None) -> None:
        """Load the model in `directory`. Before any training, this makes the run eval-only."""
        name = self.settings.method_name
        if self.learns:
            require(directory, f"--eval-only needs --model-dir, the directory of a {name} run")
            path = Path(directory).expanduser()
            require(path.is_dir(), f"the model directory {path} does not exist")
            self.load_checkpoint(Checkpoints(path).read_for_testing(epoch))
        else:
            require(not directory, f"{name} loads no model: leave out --model-dir")
        if not self._has_trained:
            self.model_directory = directory
            for attribute in ("identity", "calibrator"):
                vars(self).pop(attribute, None)

    def load_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._loaded_digest = self.model.load_checkpoint(checkpoint, self.method_keys)
        print_log(log.format_checkpoint_info(checkpoint))

    def evaluate_split(self, split: str) -> float:
        """Return the accuracy in percent. The final test of the configured split is recorded."""
        is_configured = split == self.settings.test_split
        is_mid_training = self.loop and self.loop.completed_epochs < self.max_epoch
        is_final = is_configured and not is_mid_training
        needs_claim = is_configured and self.model_directory is not None
        with self.claim_directory() if needs_claim else nullcontext():
            self._prepare_split(split)
            assessment = self._evaluate_split(split, is_final)
            if self.settings.reports_per_class:
                print_log(log.format_per_class_results(assessment.predictions, self.data.lab2cname))
            if is_final and self.directory.is_claimed:
                results.record_results(self, assessment, split, self.data.get_loader(split))
        return assessment.metrics["accuracy"]

    def predict_loader(self, loader: Loader, passes: DropoutPasses | None = None) -> Predictions:
        self.model.method.eval()
        compute_logits = partial(self.model.compute_logits, passes=passes)
        return predict_batches(compute_logits, loader, self.progress)

    def compute_shot_features(self) -> Tensor:
        """Return frozen CLIP's unit-length features of the shots (N, d)."""
        store = FeatureStore(self.model.encoder, FeatureCache.from_environment(), ["cls"])
        with closing(store):
            loader = Loader.from_items(store, self.data.dataset.train_x)
            return compute_unit_features(loader, self.progress)

    def _build_solver(self) -> Solver | None:
        method, loader = self.model.method, self.data.train_loader_x
        if not isinstance(method, ClosedForm):
            return None
        solver = Solver(method, loader, self.uses_mirror, self.max_epoch, self.checkpoints)
        solver.notify, solver.progress = print_log, self.progress
        if not self.has_custom_data:  # which needs leave-one-out logits that no checkpoint has
            self.resume_loop(solver, self.settings.resume_directory)
        return solver

    def _build_loop(self, optimizer: Optimizer, step: Step, listener: Listener) -> Loop:
        settings, method, loader = self.settings, self.model.method, self.data.train_loader_x
        if method.reads_shots:
            shots = self.data.make_loader(self.data.dataset.train_x)
            features = compute_unit_features(shots, self.progress)
            with seed_torch(self.model.device, self.seed, "fit"), track_state(method):
                method.set_support_features(features, shots.labels.to(self.model.device))
            optimizer.param_groups[0]["params"] = list(method.parameters())  # may be new ones
        require(
            any(group["params"] for group in optimizer.param_groups),
            f"{settings.method_name} has no parameters: subclass ClosedForm, or set learns = False",
        )
        step_log = log.StepLog(self.max_epoch, len(loader), settings.config["TRAIN.PRINT_FREQ"])

        def handle_event(event: Event) -> None:
            step_log.handle_event(event)
            listener(event)

        loop = Loop(method, optimizer, loader, settings.schedule, step, self.checkpoints)
        loop.notify, loop.progress = handle_event, self.progress
        self.resume_loop(loop, settings.resume_directory)
        remaining = range(loop.completed_epochs, self.max_epoch)
        uncached_count = loader.prepare_epochs(remaining, "Encoding train views", self.progress)
        log.warn_uncached_views(uncached_count)
        if settings.selects_best_epoch:
            self._prepare_split("val")
            loop.validate = lambda: self._evaluate_split("val", is_final=False).metrics["accuracy"]
        return loop

    def _prepare_split(self, split: str) -> None:
        self.data.get_loader(split).prepare_features(f"Encoding {split} images", self.progress)

    def _evaluate_split(self, split: str, is_final: bool) -> Assessment:
        print_log(f"Evaluate on the *{split}* set")
        passes, note, calibration = None, "", Calibration()
        if is_final:
            passes, note = self.passes, self.calibrator.note
            calibration = self.model.calibration
        predictions = self.predict_loader(self.data.get_loader(split), passes)
        assessment = Assessment(predictions, calibration, self.settings.uncertainty.ece_bins)
        log.print_assessment(assessment, passes, note)
        return assessment

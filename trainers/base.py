"""The adapter from Dassl's trainer hooks to an `ImageRun`."""

import time
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, override

import torch
from torch import Tensor
from yacs.config import CfgNode

from aptune.backbone.hardware import configure_allocator
from aptune.backbone.outputs import Features
from aptune.engine import loop
from aptune.engine.checkpoints import Checkpoint
from aptune.engine.loaders import Batch, Loader, TrainLoader
from aptune.engine.seeding import seed_torch
from aptune.engine.settings import RunSettings
from aptune.inference.metadata import ModelMetadata
from aptune.inference.model import FittedModel
from aptune.lifecycle.data import LibraryContext
from aptune.lifecycle.image_run import ImageRun
from aptune.lifecycle.log import format_duration, print_log
from aptune.lifecycle.results import record_leave_one_out
from aptune.methods import ClosedForm, Method
from aptune.methods.closed_form import mask_unseen_classes
from aptune.methods.fingerprint import compute_fingerprint
from aptune.runs.config import flatten_config
from aptune.runs.directory import MODEL_NAME
from aptune.third_party.seam import TrainerX
from aptune.trainers import config
from aptune.trainers.data import build_data_manager


class BankTrainer(TrainerX):
    """Trains a method on frozen CLIP's cached features. A batch's `img` holds `Features`.

    Every registered method has one. Subclass it to override `build_method` or a hook of Dassl's.
    """

    #: The name of a registered method, or the one that a subclass's checkpoints carry.
    method = ""
    #: Encoder outputs that the hooks read, besides those of the method.
    outputs: tuple[str, ...] = ()
    batch_idx = 0

    def __init__(self, cfg: CfgNode, library: LibraryContext | None = None) -> None:
        if not library:
            configure_allocator()
        self._given_cfg, self._library = cfg, library
        method_class = config.find_declaration(type(self))
        compute_fingerprint(type(self), method_class)  # before building can mutate a global
        cfg = config.apply_stored_revision(cfg, method_class, cfg.OUTPUT_DIR, cfg.RESUME)
        super().__init__(config.complete_config(cfg, method_class))
        self.dm.configure_for(self.model)
        source = compute_fingerprint(type(self), method_class, type(self.model))
        names = list(self.dm.dataset.classnames)
        metadata = ModelMetadata(names, names, self.dm.shot_counts)
        model = FittedModel(self._settings, self.dm.encoder, self.model, metadata, source.digests)
        model.inference = _get_custom_inference(self)
        keys = config.select_identity_keys(self._settings, source.identifiers)
        self.image_run = ImageRun(model, self.dm, self.cfg.dump(), *keys, library)
        if method_class.learns and cfg.MODEL.INIT_WEIGHTS:
            path = Path(cfg.MODEL.INIT_WEIGHTS).expanduser()
            self.image_run.load_checkpoint(Checkpoint.from_file(path))

    def build_method(self) -> Method:
        """Return the untrained model, which maps `Features` to logits."""
        return self._settings.method_class.build(self._context)

    def prompts(self, template: str = "") -> list[str]:
        """Return each class's prompt under `template`, by default the run's."""
        return self._context.format_prompts(template)

    @cached_property
    def train_loader_x(self) -> TrainLoader:
        return self.dm.train_loader_x

    @cached_property
    def val_loader(self) -> Loader | None:
        return self.dm.val_loader

    @cached_property
    def test_loader(self) -> Loader:
        return self.dm.test_loader

    @override
    def check_cfg(self, cfg: CfgNode) -> None:
        method_class = config.find_declaration(type(self))
        self._settings = RunSettings.from_config(flatten_config(cfg), self.method, method_class)

    @override
    def build_data_loader(self) -> None:
        self.dm = build_data_manager(self.cfg, self._settings, self._library)
        self.dm.configure_for(self._settings.method_class, self.outputs)
        self.backbone = self.dm.encoder.backbone
        self.num_classes, self.lab2cname = self.dm.num_classes, self.dm.lab2cname
        self.train_loader_u, self.num_source_domains = None, self.dm.num_source_domains
        self._context = self._settings.make_context(self.dm.encoder, self.dm.dataset.classnames)

    @override
    def build_model(self) -> None:
        with seed_torch(self.device, self.dm.seed, "initial weights"):
            self.model = self.build_method().to(self.device)
        self.optim: Any = None
        if self._settings.method_class.learns and not isinstance(self.model, ClosedForm):
            groups = [{"params": list(self.model.parameters())}]
            self.optim = self._settings.optimizer.build_optimizer(groups, self.cfg.OPTIM.LR)
        # No scheduler: the loop derives the learning rate from the epoch.
        self.register_model(MODEL_NAME, self.model, self.optim, None)

    def train(self) -> None:
        with self.image_run.claim_directory():
            self.before_train()
            if self.image_run.loop:
                self.image_run.loop.run_epochs()
            self.after_train()

    def before_train(self) -> None:
        self.time_start, run = time.time(), self.image_run
        if run.learns and not self._library:  # Dassl's writer prints, and starts a thread
            self.init_writer(str(run.directory.path / "tensorboard"))
        run.prepare_training(self.optim, self.forward_backward, partial(_dispatch_event, self))
        if run.loop:
            self.start_epoch, self.num_batches = run.loop.completed_epochs, len(run.loop.loader)

    def before_epoch(self) -> None:
        """Do nothing. A subclass may override it."""

    def forward_backward(self, batch: Batch) -> loop.StepMetrics:
        features, labels, *_ = self.parse_batch_train(batch)
        logits, seen_mask = self.model(features), self.image_run.model.seen_mask
        if seen_mask is not None:  # otherwise a class without shots would only be penalized
            logits = mask_unseen_classes(logits, seen_mask)
        return loop.run_optimizer_step(logits, labels, self.optim, self.model.gradient_clip)

    def after_epoch(self) -> None:
        """Do nothing. A subclass may override it; validation and saving follow."""

    def after_train(self) -> None:
        run = self.image_run
        print_log("Finish training\nFinished training")  # CoOp's older parsers expect the second
        if run.loop and run.loop.best_result is not None:
            print_log("Deploy the model with the best val performance")
            self.load_model(str(run.directory.path))
        elif run.loop:
            print_log("Deploy the last-epoch model")
        run.calibrate_model()
        if not self.cfg.TEST.NO_TEST:
            self.test()
        elif not self.dm.dataset.test:
            record_leave_one_out(run)
        print_log(f"Elapsed: {format_duration(time.time() - self.time_start)}")
        self.close_writer()

    def load_model(self, directory: str, epoch: int | None = None) -> None:
        cfg = config.apply_stored_revision(self._given_cfg, self._settings.method_class, directory)
        if cfg is not self._given_cfg and not self.image_run.loop:
            # Dassl names the model only now, and an earlier revision's has other settings.
            BankTrainer.__init__(self, cfg, self._library)
        self.image_run.load_model(directory, epoch)

    def model_inference(self, input: Features) -> Tensor:
        return self.model(input)

    def test(self, split: str | None = None) -> float:
        """Return the accuracy on `split` in percent."""
        return self.image_run.evaluate_split(split or self.cfg.TEST.SPLIT)


def _get_custom_inference(trainer: BankTrainer) -> Callable[[Features], Tensor] | None:
    """Return the map from features to logits that a subclass's test hooks define, if any."""

    def run_hooks(features: Features) -> Tensor:
        # The parser expects labels, which a prediction must not see.
        labels = torch.zeros(len(next(iter(features.values()))), dtype=torch.int64)
        parsed, *_ = trainer.parse_batch_test({"img": features, "label": labels})
        return trainer.model_inference(parsed)

    if type(trainer).parse_batch_test is not BankTrainer.parse_batch_test:
        return run_hooks
    is_default = type(trainer).model_inference is BankTrainer.model_inference
    return None if is_default else trainer.model_inference


def _dispatch_event(trainer: BankTrainer, event: loop.Event) -> None:
    """Update the attributes and call the hooks that Dassl's own loop would."""
    match event:
        case loop.EpochStarted(epoch):
            trainer.epoch = epoch
            trainer.before_epoch()
        case loop.StepStarted(batch_index):
            trainer.batch_idx = batch_index
        case loop.StepDone(epoch, batch_index, metrics, lr):
            step = epoch * trainer.num_batches + batch_index
            for name, value in {**metrics, "lr": lr}.items():
                trainer.write_scalar(f"train/{name}", value, step)
        case loop.EpochDone():
            trainer.after_epoch()

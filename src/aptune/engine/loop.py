"""The training loop. It prints nothing, and reports through events."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, SupportsFloat

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aptune.engine.checkpoints import BEST_FILE, Checkpoint, Checkpoints
from aptune.engine.optim import Schedule
from aptune.engine.seeding import seed_torch
from aptune.errors import require
from aptune.progress import Progress, hide_progress

# Checkpoints for resuming are written as often as keeps them under 1% of the time.
_TRAINING_TIME_PER_SAVE = 100
#: Steps between two reads of their losses, by device type. A read synchronizes with a GPU.
STEPS_PER_SYNC = {"cpu": 1, "cuda": 50}

#: A step's metrics by name: numbers, or one-element tensors that are still on the device.
type StepMetrics = Mapping[str, SupportsFloat]


class EpochStarted(NamedTuple):
    epoch: int


class StepStarted(NamedTuple):
    batch_index: int


class StepDone(NamedTuple):
    epoch: int
    batch_index: int
    metrics: Mapping[str, float]
    lr: float
    seconds: float
    data_seconds: float


class EpochDone(NamedTuple):
    epoch: int


class CheckpointSaved(NamedTuple):
    """Sent for permanent checkpoints, not for those that only serve resuming."""

    path: Path


type Event = EpochStarted | StepStarted | StepDone | EpochDone | CheckpointSaved
type Listener = Callable[[Event], None]
type Step = Callable[[Any], StepMetrics]


class BatchSource(Protocol):
    """Batches whose content depends on `seed` and `epoch` alone."""

    seed: int
    epoch: int
    device: torch.device

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Any]: ...


def run_optimizer_step(
    logits: Tensor, labels: Tensor, optimizer: torch.optim.Optimizer, max_norm: float = 0.0
) -> StepMetrics:
    """Take one step on the cross-entropy, and return the loss and the accuracy in percent.

    A `max_norm` above 0 clips the gradient.
    """
    loss = F.cross_entropy(logits, labels)
    optimizer.zero_grad()
    loss.backward()
    if max_norm:
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        nn.utils.clip_grad_norm_(parameters, max_norm)
    optimizer.step()
    return {"loss": loss.detach(), "acc": 100 * (logits.argmax(1) == labels).float().mean()}


@dataclass
class Loop:
    """Calls `step` on every batch. Each epoch is seeded on its own, so resuming is exact.

    `validate`, if given, scores the model after each epoch, and the best one is saved. Training
    stops early after `early_stopping_epochs` epochs without improvement, unless that is 0.
    """

    model: nn.Module
    optimizer: torch.optim.Optimizer
    loader: BatchSource
    schedule: Schedule
    step: Step
    checkpoints: Checkpoints | None = None
    validate: Callable[[], float] | None = None
    notify: Listener = lambda event: None
    progress: Progress = hide_progress
    early_stopping_epochs: int = 0
    lr_option: str = "OPTIM.LR"
    completed_epochs: int = 0
    best_epoch: int = 0
    best_result: float | None = None
    _next_save_time: float = 0.0

    @property
    def is_finished(self) -> bool:
        has_stalled = 0 < self.early_stopping_epochs <= self.completed_epochs - self.best_epoch
        return has_stalled or self.completed_epochs == self.schedule.epochs

    def resume_from(self, checkpoint: Checkpoint) -> None:
        checkpoint.restore_into(self.model, self.optimizer)
        self.completed_epochs, self.best_result = checkpoint.epoch, checkpoint.best_result
        if self.early_stopping_epochs and self.best_result is not None:
            self.best_epoch = Checkpoint.from_file(checkpoint.path.with_name(BEST_FILE)).epoch

    def run_epochs(self) -> None:
        if self.completed_epochs and self.is_finished:
            self._save_checkpoint()  # it may have been resumed from another directory
        total, done = (n * len(self.loader) for n in (self.schedule.epochs, self.completed_epochs))
        with self.progress("Training", total, "step", done) as bar:
            while not self.is_finished:
                epoch = self.completed_epochs
                with seed_torch(self.loader.device, self.loader.seed, "epoch", epoch):
                    self._run_epoch(epoch, bar.update)
                self.completed_epochs += 1
                self._update_best()
                self._save_checkpoint()

    def _run_epoch(self, epoch: int, advance_progress: Callable[[], object]) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = self.schedule.compute_lr(epoch) * group.get("share", 1)
        self.loader.epoch = epoch
        self.model.train()
        self.notify(EpochStarted(epoch))
        sync_interval, pending = STEPS_PER_SYNC[self.loader.device.type], {}
        start_time = request_time = time.perf_counter()
        for index, batch in enumerate(self.loader):
            data_seconds = time.perf_counter() - request_time
            self.notify(StepStarted(index))
            pending[index] = self.step(batch), data_seconds
            advance_progress()
            if len(pending) == sync_interval or index + 1 == len(self.loader):
                self._report_steps(epoch, pending, start_time)
                start_time, pending = time.perf_counter(), {}
            request_time = time.perf_counter()
        self.notify(EpochDone(epoch))

    def _report_steps(
        self, epoch: int, steps: Mapping[int, tuple[StepMetrics, float]], start_time: float
    ) -> None:
        """Read the metrics of `steps` from the device, and send a `StepDone` for each."""
        values = [{name: float(v) for name, v in step.items()} for step, _ in steps.values()]
        seconds = (time.perf_counter() - start_time) / len(steps)
        lr = self.schedule.compute_lr(epoch)
        for (index, (_, data_seconds)), metrics in zip(steps.items(), values):
            require(
                math.isfinite(metrics.get("loss", 0.0)),
                f"the loss is not finite at epoch {epoch + 1}, batch {index + 1}: "
                f"lower {self.lr_option} (now {self.schedule.lr:g})",
            )
            self.notify(StepDone(epoch, index, metrics, lr, seconds, data_seconds))

    def _update_best(self) -> None:
        if self.validate is None:
            return
        result = self.validate()
        if self.best_result is None or result > self.best_result:
            self.best_result, self.best_epoch = result, self.completed_epochs
            self._save_checkpoint(is_best=True)

    def _save_checkpoint(self, is_best: bool = False) -> None:
        if self.checkpoints is None:
            return
        start_time, epoch = time.perf_counter(), self.completed_epochs
        is_permanent = self.checkpoints.is_permanent(epoch, self.is_finished, is_best)
        if not is_permanent and start_time < self._next_save_time:
            return
        path = self.checkpoints.save(
            self.model, self.optimizer, epoch, self.is_finished, self.best_result, is_best
        )
        if not is_best:
            save_seconds = time.perf_counter() - start_time
            self._next_save_time = start_time + _TRAINING_TIME_PER_SAVE * save_seconds
        if is_permanent:
            self.notify(CheckpointSaved(path))

"""Checkpoints in CoOp's layout, holding only tensors and plain values."""

import hashlib
import io
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import save
from torch import Tensor, nn

from aptune.backbone.tensor_files import load_tensors
from aptune.errors import AptuneError, require
from aptune.io.files import write_atomically
from aptune.runs.directory import FORMAT_VERSION, MODEL_NAME, RunDirectory, check_format
from aptune.runs.identity import Identity, describe_differences

_PREFIX = "model.pth.tar-"
BEST_FILE = "model-best.pth.tar"


def hash_weights(state: Mapping[str, Tensor]) -> str:
    # Copies, since safetensors rejects tensors that share memory.
    content = save({name: value.cpu().contiguous().clone() for name, value in state.items()})
    return hashlib.sha256(content).hexdigest()[:16]


@dataclass(frozen=True)
class Checkpoint:
    """One checkpoint file. `identity` is that of its run, and is empty for a foreign one."""

    path: Path
    state: dict[str, Tensor]
    epoch: int
    optimizer: dict[str, Any]
    identity: Identity
    classnames: list[str]
    best_result: float | None
    is_finished: bool
    is_temporary: bool

    @classmethod
    def from_file(cls, path: Path) -> Self:
        require(path.is_file(), f"there is no checkpoint at {path}")
        try:
            content = load_tensors(path)
        except AptuneError as error:
            raise AptuneError(f"{error}{_suggest_recovery(path)}") from error
        require(
            isinstance(content, dict) and isinstance(content.get("state_dict"), dict),
            f"{path} is not a checkpoint: it has no state_dict",
        )
        if metadata := content.get("aptune", {}):
            check_format(metadata, path)
        return cls(
            path,
            content["state_dict"],
            content.get("epoch", 0),
            content.get("optimizer") or {},
            metadata.get("settings", {}),
            metadata.get("classnames", []),
            metadata.get("best_result"),
            metadata.get("finished", True),
            metadata.get("temporary", False),
        )

    def restore_into(
        self, model: nn.Module, optimizer: torch.optim.Optimizer | None = None
    ) -> None:
        shapes = {name: list(value.shape) for name, value in model.state_dict().items()}
        stored = {name: list(value.shape) for name, value in self.state.items()}
        reason = describe_differences(stored, shapes) or "they have other entries"
        require(stored == shapes, f"the weights in {self.path} do not fit this model: {reason}")
        model.load_state_dict(self.state)
        if optimizer is not None:
            # The groups hold only settings, under keys that vary with PyTorch's version.
            optimizer.load_state_dict({**optimizer.state_dict(), "state": self.optimizer["state"]})
            for group, stored_group in zip(optimizer.param_groups, self.optimizer["param_groups"]):
                group["lr"] = stored_group["lr"]  # a finished run is saved again unchanged


def _suggest_recovery(path: Path) -> str:
    """Return advice for a lost checkpoint, or "" if it does not belong to an aptune run."""
    run = RunDirectory(path.parent.parent)
    if path.parent.name != MODEL_NAME or not run.read_record():
        return ""
    if path.name == BEST_FILE or run.is_fitted():
        return f". Restore a copy, or delete {run.path} and train again"
    return ". Delete it, and the run's command resumes from an earlier checkpoint or the start"


@dataclass
class Checkpoints:
    """The checkpoints in `run_directory`: the latest, the best, and one every `interval` epochs."""

    run_directory: Path
    identity: Identity = field(default_factory=dict)
    classnames: Sequence[str] = ()
    interval: int = 0

    def __post_init__(self) -> None:
        self.directory, self._has_saved = self.run_directory / MODEL_NAME, False
        self._temporary_path: Path | None = None

    def get_path(self, epoch: int) -> Path:
        return self.directory / f"{_PREFIX}{epoch}"

    def list_epochs(self) -> list[int]:
        suffixes = (path.name.removeprefix(_PREFIX) for path in self.directory.glob(f"{_PREFIX}*"))
        return sorted(int(suffix) for suffix in suffixes if suffix.isdigit())

    def read_latest(self) -> Checkpoint | None:
        epochs = self.list_epochs()
        latest = Checkpoint.from_file(self.get_path(epochs[-1])) if epochs else None
        self._temporary_path = latest.path if latest and latest.is_temporary else None
        return latest

    def read_for_testing(self, epoch: int | None = None) -> Checkpoint:
        """Return the checkpoint of `epoch`, or else a finished run's best or last one."""
        if epoch is not None:
            path, epochs = self.get_path(epoch), self.list_epochs() or "none"
            require(path.exists(), f"there is no checkpoint at {path}; epochs there: {epochs}")
            return Checkpoint.from_file(path)
        latest, best = self.read_latest(), self.directory / BEST_FILE
        if latest and not latest.is_finished:
            raise AptuneError(
                f"the run in {self.directory.parent} stopped after epoch {latest.epoch}: "
                f"finish it, or pass --load-epoch {latest.epoch}"
            )
        if best.exists():
            return Checkpoint.from_file(best)
        if latest is None:
            raise AptuneError(f"there is no checkpoint in {self.directory}")
        if latest.best_result is not None:  # the last model must not be mistaken for the best
            raise AptuneError(f"the run's best model, {best}, is missing{_suggest_recovery(best)}")
        return latest

    def copy_best(self, source: Checkpoints) -> None:
        """Copy the best model of `source`, which a run resumed from there may never beat."""
        if (path := source.directory / BEST_FILE).exists():
            write_atomically(self.directory / BEST_FILE, path.read_bytes())

    def is_permanent(self, epoch: int, is_finished: bool, is_best: bool) -> bool:
        return is_best or is_finished or (self.interval > 0 and epoch % self.interval == 0)

    def save(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        epoch: int,
        is_finished: bool,
        best_result: float | None = None,
        is_best: bool = False,
    ) -> Path:
        """Write the state after `epoch` epochs, and delete the previous temporary checkpoint."""
        if not self._has_saved:
            self._delete_outdated()
        self._has_saved = True
        is_temporary = not self.is_permanent(epoch, is_finished, is_best)
        content = {
            "state_dict": {name: value.cpu() for name, value in model.state_dict().items()},
            "epoch": epoch,
            "optimizer": optimizer.state_dict() if optimizer else None,
            "scheduler": None,
            "val_result": best_result if is_best else None,
            "aptune": {
                "format": FORMAT_VERSION,
                "settings": dict(self.identity),
                "classnames": list(self.classnames),
                "best_result": best_result,
                "finished": is_finished,
                "temporary": is_temporary,
            },
        }
        path, buffer = self.directory / BEST_FILE if is_best else self.get_path(epoch), io.BytesIO()
        torch.save(content, buffer)
        write_atomically(path, buffer.getvalue())
        write_atomically(self.directory / "checkpoint", path.name + "\n")
        if not is_best:
            if self._temporary_path and self._temporary_path != path:
                self._temporary_path.unlink(missing_ok=True)
            self._temporary_path = path if is_temporary else None
        return path

    def _delete_outdated(self) -> None:
        """Delete the temporary checkpoint that remains if a run is killed just after a save."""
        for path in map(self.get_path, self.list_epochs()[-2:-1]):
            with suppress(AptuneError):
                if Checkpoint.from_file(path).is_temporary:
                    path.unlink()

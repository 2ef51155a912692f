"""The life cycle that image and text runs share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from aptune.engine.checkpoints import Checkpoints
from aptune.engine.loop import Loop
from aptune.engine.solver import Solver
from aptune.errors import require
from aptune.io.files import hash_values
from aptune.lifecycle.log import print_log
from aptune.runs.directory import RunDirectory
from aptune.runs.identity import SOURCE_KEY, Identity, describe_differences, get_revision
from aptune.runs.tee import Tee


class Run:
    """One run in its directory. A subclass supplies the `identity` and does the work."""

    checkpoint_interval = 0

    def __init__(self, path: Path, seed: int, config_text: str, classnames: Sequence[str]) -> None:
        self.directory, self.seed, self.config_text = RunDirectory(path), seed, config_text
        self.classnames = classnames

    @cached_property
    def identity(self) -> Identity:
        """Everything that decides the result. Two runs that agree here are the same run."""
        raise NotImplementedError

    @cached_property
    def checkpoints(self) -> Checkpoints:
        path = self.directory.path
        return Checkpoints(path, self.identity, self.classnames, self.checkpoint_interval)

    def check_inputs(self) -> None:
        """Raise on bad input. This precedes any write, so that a refusal leaves nothing behind."""

    def is_finished(self) -> bool:
        return bool(self.directory.read_metrics())

    def close(self) -> None:
        """Release what the run holds besides its directory."""

    @contextmanager
    def claim_directory(self, writes_log: bool = False, force: bool = False) -> Iterator[None]:
        """Lock the directory for this run, or raise if it holds another. Calls may nest."""
        if self.directory.is_claimed:
            yield
            return
        self.check_inputs()
        identity = self.identity
        if force:
            self.directory.move_to_backup()
        with self.directory.claim_for(identity, self.seed, self.config_text, writes_log):
            print_log(f"Method revision: {get_revision(identity)}")
            if SOURCE_KEY in identity:
                print_log(f"Method source: {hash_values(identity[SOURCE_KEY])[:12]}")
            try:
                yield
            finally:
                self.close()

    def execute_job(
        self, job: Callable, tee: Tee, header: str, is_brief: bool = True, force: bool = False
    ) -> None:
        """Claim the directory and call `job`, with `tee` writing log.txt under `header`.

        If `is_brief`, a finished run is skipped and the header stays off the console.
        """
        with self.claim_directory(writes_log=True, force=force):
            if is_brief and self.is_finished():
                print_log(f"Already finished: {self.directory.path}")
                return
            tee.attach_log(self.directory.log, header, prints_header=not is_brief)
            job()

    def resume_loop(self, loop: Loop | Solver, other_directory: str = "") -> None:
        """Restore `loop` from this run's latest checkpoint, or else from `other_directory`'s."""
        source = self.checkpoints
        checkpoint = source.read_latest()
        if checkpoint is None and other_directory:
            source = Checkpoints(Path(other_directory).expanduser())
            checkpoint = source.read_latest()
            require(
                checkpoint or source.directory.resolve() == self.checkpoints.directory.resolve(),
                f"there is no checkpoint to resume from in {source.directory}",
            )
        if checkpoint is None:
            print_log("No checkpoint found, train from scratch")
            return
        path = checkpoint.path
        require(checkpoint.identity, f"{path} is not aptune's, so it cannot be resumed")
        differences = describe_differences(checkpoint.identity, self.identity)
        require(not differences, f"{path} is of a run with other settings: {differences}")
        if source is not self.checkpoints:
            self.checkpoints.copy_best(source)
        loop.resume_from(checkpoint)
        print_log(f"Resuming from {path} after epoch {checkpoint.epoch}")

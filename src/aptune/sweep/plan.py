"""A sweep's runs, and their state on disk. This module does not import torch."""

import os
import pickle
import shutil
import sys
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

lazy from yacs.config import CfgNode

from aptune.io.files import hash_values, read_text, write_atomically
from aptune.io.locks import is_locked
from aptune.plugins import get_loaded_plugins
lazy from aptune.experiments.protocols import Benchmark

#: The stages of each protocol that is a single run. The first gives the run its directory.
STAGES = {
    "fewshot": ("fewshot",),
    "ood": ("fewshot",),
    "transfer": ("evaluation",),
    "base2new_train": ("train_base",),
    "base2new_test": ("test_new", "test_all"),
}
TRAINING_PROTOCOLS = ("fewshot", "base2new_train")
STATES = ("done", "stale", "running", "failed", "begun", "to do")
DONE, STALE, RUNNING, FAILED, BEGUN, TO_DO = STATES


class Run:
    """One protocol of `STAGES` for one seed."""

    #: Backbone, precision and dataset: runs of one group read the same features.
    group: tuple[str, ...] = ()
    #: The name of the run that must end first.
    dependency = ""
    #: The directories of other results that belong in a table with its own.
    related: tuple[Path, ...] = ()

    def __init__(self, protocol: str, benchmark: Benchmark, seed: int) -> None:
        self.protocol, self.benchmark, self.seed = protocol, benchmark, seed
        self.directories = tuple(benchmark.get_directory(s, seed) for s in STAGES[protocol])
        self.name = str(self.directories[0] / "ood" if protocol == "ood" else self.directories[0])
        self._pickled_benchmark = pickle.dumps(replace(benchmark))  # without its cached properties

    def __getstate__(self) -> dict[str, Any]:
        """Omit `benchmark`, which imports torch: a Slurm task only passes it on to its workers."""
        return {key: value for key, value in vars(self).items() if key != "benchmark"}

    @cached_property
    def benchmark(self) -> Benchmark:
        return pickle.loads(self._pickled_benchmark)

    def build_config(self, stage_index: int = 0) -> CfgNode:
        stage = STAGES[self.protocol][stage_index]
        return self.benchmark.build_job(stage, self.seed).build_config()

    def has_result(self) -> bool:
        """Return whether it has metrics, which may be stale. OOD scores are always recomputed."""
        return self.protocol != "ood" and all(map(has_metrics, self.directories))


@dataclass
class Sweep:
    """The runs by name, and the runs in each report by its directory. Workers get a copy."""

    name: str
    output: Path
    runs: dict[str, Run]
    reports: dict[Path, list[str]]
    host: Path | None = None
    worker_count: int = 1
    # A worker on another machine must find the same files, modules and methods.
    working_directory: str = field(default_factory=os.getcwd)
    module_paths: list[str] = field(default_factory=lambda: list(sys.path))
    plugins: list[str] = field(default_factory=get_loaded_plugins)

    def __post_init__(self) -> None:
        #: The state that all sweeps into `output` share, hidden from `aptune compare`.
        self.shared_directory = self.output.absolute() / ".sweeps"
        self.directory = self.shared_directory / self.name
        #: The runs that had no result at the start. All workers must agree on them.
        self.unfinished = {name: run for name, run in self.runs.items() if not run.has_result()}
        self._keys = {n: hash_values(str(Path(n).relative_to(self.output)))[:20] for n in self.runs}
        self._forced_timestamps: dict[Path, int | None] = {}

    def mark_for_rerun(self) -> None:
        """Mark every run that exists now for displacement."""
        self.unfinished = self.runs
        paths = {path for run in self.runs.values() for path in (*run.directories, *run.related)}
        self._forced_timestamps = {path: _read_timestamp(path) for path in paths}

    def should_displace(self, directory: Path) -> bool:
        """Return whether the marked run is still there. A restarted worker resumes its rerun."""
        timestamp = self._forced_timestamps.get(directory)
        return timestamp is not None and timestamp == _read_timestamp(directory)

    def needs_features(self, run: Run) -> bool:
        is_finished = run.has_result() and not any(map(self.should_displace, run.directories))
        return run.name in self.unfinished and not is_finished

    def get_claim_lock(self, run: Run) -> Path:
        """Return the file that this sweep's worker locks while it has `run`."""
        return self.directory / "claims" / self._keys[run.name]

    def get_directory_lock(self, run: Run) -> Path:
        """Return the file that any sweep's worker locks while it is in the directory of `run`."""
        return self.shared_directory / "folders" / self._keys[str(run.directories[0])]

    def write_outcome(self, name: str, error: str) -> None:
        content = error.encode(errors="backslashreplace")
        write_atomically(self.directory / "ended" / self._keys[name], content)

    def read_outcome(self, name: str) -> str | None:
        """Return the run's error, "" if it succeeded, and None if it has not ended."""
        with suppress(FileNotFoundError):
            return read_text(self.directory / "ended" / self._keys[name])
        return None

    def read_outcomes(self, excluded: Collection[str] = ()) -> dict[str, str]:
        keys = {path.name for path in self.directory.glob("ended/*")}
        ended = (name for name in self.runs if name not in excluded and self._keys[name] in keys)
        return {name: error for name in ended if (error := self.read_outcome(name)) is not None}

    def clear_outcomes(self) -> None:
        """Delete the outcomes, so that failed runs are retried and finished ones checked."""
        shutil.rmtree(self.directory / "ended", ignore_errors=True)

    def has_ended(self) -> bool:
        return len(self.read_outcomes()) == len(self.runs)

    def read_states(self) -> dict[str, str]:
        """Return each run's state. Telling DONE from STALE is left to `find_stale_runs`."""
        outcomes = self.read_outcomes()

        def read_state(run: Run) -> str:
            is_ood, exists = run.protocol == "ood", run.directories[0].exists()
            is_waiting = is_ood and run.dependency not in outcomes  # they share a directory
            if is_locked(self.get_directory_lock(run)) and not (run.name in outcomes or is_waiting):
                return RUNNING
            if self.should_displace(run.directories[0]):
                return TO_DO
            if outcomes.get(run.name):
                return FAILED
            if run.has_result() or (run.name in outcomes and exists):
                return DONE
            return BEGUN if exists and not is_ood else TO_DO

        return {name: read_state(run) for name, run in self.runs.items()}


def has_metrics(directory: Path) -> bool:
    return (directory / "metrics.json").exists()


def _read_timestamp(directory: Path) -> int | None:
    """Return when the run in `directory` began. Resuming it does not rewrite run.json."""
    with suppress(FileNotFoundError):
        return (directory / "run.json").stat().st_mtime_ns
    return None

"""The logs under a list of paths, and the latest of several attempts at a run."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from aptune.compare.logs import Run, read_log
from aptune.errors import require

LOG_FILE = "log.txt"
_LOG_SUFFIXES = (".txt", ".log", ".out")
_SEED_DIRECTORY = re.compile(r"seed[_-]?\d+")


@dataclass
class LogTree:
    runs: list[Run] = field(default_factory=list)
    seed_directories_without_log: list[str] = field(default_factory=list)
    _visited: set[str] = field(default_factory=set)

    def _mark_visited(self, real_path: str) -> bool:
        """Return whether `real_path` is new. Symlinks and overlapping arguments repeat paths."""
        is_new = real_path not in self._visited
        self._visited.add(real_path)
        return is_new

    def add_file(self, file: str) -> None:
        if self._mark_visited(os.path.realpath(file)):
            runs = read_log(file, file)
            is_log = os.path.basename(file).startswith(LOG_FILE) or any(
                run.trainer or run.metrics or run.output_dir or run.is_empty for run in runs
            )
            require(is_log, f"{file} is not a CoOp-format log in UTF-8")
            self.runs += runs

    def add_directory(self, real_path: str, display_prefix: str) -> None:
        if not self._mark_visited(real_path):
            return
        run_count = len(self.runs)
        for entry in list_visible_entries(real_path):
            name, needs_header = entry.name, not entry.name.startswith(LOG_FILE)
            target = os.path.realpath(entry.path) if entry.is_symlink() else entry.path
            has_log_name = not needs_header or name.endswith(_LOG_SUFFIXES)
            if entry.is_dir():
                self.add_directory(target, f"{display_prefix}{name}/")
            elif has_log_name and entry.is_file() and self._mark_visited(target):
                self.runs += read_log(target, display_prefix + name, needs_header)
        if len(self.runs) == run_count and _SEED_DIRECTORY.fullmatch(os.path.basename(real_path)):
            self.seed_directories_without_log.append(display_prefix.rstrip("/"))


def list_visible_entries(directory: str) -> list[os.DirEntry[str]]:
    """Skip hidden entries, which hold abandoned attempts and replaced runs (`.previous`)."""
    with os.scandir(directory) as entries:
        return sorted([e for e in entries if e.name[0] != "."], key=attrgetter("name"))


def read_tree(paths: Sequence[str]) -> LogTree:
    """Read all logs under `paths`. Display paths are relative if there is only one directory."""
    tree = LogTree()
    for path in paths:
        require(os.path.exists(path), f"{path} does not exist")
        if os.path.isdir(path):
            display_prefix = os.path.join(path, "") if len(paths) > 1 else ""
            tree.add_directory(os.path.realpath(path), display_prefix)
        else:
            tree.add_file(path)
    names = f"{LOG_FILE}, {LOG_FILE}-TIME and {', '.join(_LOG_SUFFIXES)} files with a Config block"
    require(tree.runs, f"no CoOp-format log under {', '.join(paths)}: looked for {names}")
    return tree


def find_latest(runs: Sequence[Run]) -> Run:
    """Return the latest attempt, by the timestamp that Dassl appends to all logs but the first.

    Copying keeps names but not modification times, so those decide only between directories.
    """
    ordered = sorted(runs, key=lambda r: os.path.basename(r.file).partition(f"{LOG_FILE}-")[2])
    latest = {os.path.dirname(run.file): run for run in ordered}
    return max(reversed(latest.values()), key=lambda run: os.path.getmtime(run.file))

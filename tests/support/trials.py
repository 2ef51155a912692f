"""Small runs for fault injection, and their comparison with a reference run without faults."""

import io
import json
import shutil
import signal
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import torch

from aptune.cli import main
from aptune.datasets.catalog import load_dataset
from aptune.engine.checkpoints import Checkpoint
from aptune.io.files import PARTIAL_SUFFIX, hash_file
from aptune.runs.directory import RunDirectory
from tests.support.datasets import IMAGE_DIRECTORY, SPLIT_FILE, select_items
from tests.support.fault_injection import Outcome

_SHORT = ["OPTIM.MAX_EPOCH", 6, "APTUNE.VIEWS", 2, "TRAIN.CHECKPOINT_FREQ", 4]
_APT = ["DATALOADER.TRAIN_X.BATCH_SIZE", 4, "APTUNE.MC_PASSES", 4, "TRAINER.APT.FF_WIDTH", 64]
_TRAINERS = {
    "APT": ["--trainer", "APT", *_SHORT, *_APT],
    "CoOp": ["--trainer", "CoOp", *_SHORT, "TEST.FINAL_MODEL", "best_val", "TRAINER.COOP.N_CTX", 2],
    "APTPlus": ["--trainer", "APTPlus", "TRAINER.APTPLUS.WITHOUT", "('phrasings',)"],
}
_TEXT = ["--ways", 2, "--epochs", 4, "--epoch-episodes", 3, "--val-episodes", 2, "--episodes", 6]
_TOPICS = ("apple", "horse", "truck", "piano", "storm", "hammer", "jacket")
_PREFIXES = ("I saw", "They like", "We want", "He drew", "She sold", "You lost", "Find")
SCENARIOS = (*_TRAINERS, "fit", "overwrite", "text")


class Reference(NamedTuple):
    """A scenario's run without faults. `result` is from `read_result`."""

    outcome: Outcome
    result: dict[str, Any]


class Trials:
    """Runs scenarios in `pool`, under `directory`.

    That holds `data`, the feature `cache` of the reference runs, and the current run's `output`.
    """

    def __init__(self, pool, directory):
        self.pool, self.directory = pool, directory
        self.data, self.cache = directory / "data", directory / "cache"
        self.output, self.images = directory / "output", self.data / IMAGE_DIRECTORY
        #: How many kills have left a partially written file.
        self.torn_write_count = 0
        self._references = {}
        _write_data(self.data)

    def build_arguments(self, scenario, output=None, data=None):
        """Return the command line of `scenario`."""
        output, data = output or self.output, data or self.data
        backbone = ["--backbone", "ViT-B/32"]
        if scenario == "text":
            return ["text", "run", data / "topics.csv", *_TEXT, "--seeds", 1, "--output", output]
        if scenario in _TRAINERS:
            flags = ["--shots", 2, "--seeds", 1, "--data", data, "--output", output, *backbone]
            return ["run", "caltech101", *flags, *_TRAINERS[scenario]]
        fit = ["fit", data / IMAGE_DIRECTORY / "train", "-o", output / "run", *backbone]
        if scenario == "overwrite":
            return [*fit, "--trainer", "GDA", "--overwrite"]
        return [*fit, "--threshold", 0.75, *_TRAINERS["APTPlus"]]

    def reset_output(self, scenario=""):
        """Empty `output`, except for the run that the scenario `overwrite` replaces."""
        if scenario == "overwrite":
            self.get_reference("fit")
        shutil.rmtree(self.output, ignore_errors=True)
        if scenario == "overwrite":
            shutil.copytree(self.directory / "fit", self.output)

    def get_reference(self, scenario):
        """Return the reference run, made on first use and copied to `directory / scenario`."""
        if scenario not in self._references:
            self.reset_output(scenario)
            outcome = self.pool.run_command(self.build_arguments(scenario), self.cache)
            assert outcome.status == 0, outcome.stderr
            shutil.copytree(self.output, self.directory / scenario)
            self._references[scenario] = Reference(outcome, read_result(self.output))
        return self._references[scenario]

    def make_empty_cache(self):
        cache = self.directory / "partial-cache"
        shutil.rmtree(cache, ignore_errors=True)
        return cache

    def copy_cache_without(self, pattern):
        """Return a copy of `cache` without the entries of the images that match `pattern`."""
        cache = self.make_empty_cache()
        shutil.copytree(self.cache, cache, ignore=shutil.ignore_patterns("leases", "*.lock"))
        for image in self.images.glob(pattern):
            for entry in cache.glob(f"bank/*/{hash_file(image)[:32]}-*"):
                entry.unlink()
        return cache

    def kill_and_resume(self, scenario, fault, cache=None):
        """Kill a run with `fault`, and repeat its command.

        Return the phase of the kill ("" if the run ended before the fault's point), and a list of
        the differences from the reference run.
        """
        expected, cache = self.get_reference(scenario).result, cache or self.cache
        self.reset_output(scenario)
        arguments, errors = self.build_arguments(scenario), []
        killed = self.pool.run_command(arguments, cache, fault)
        assert killed.status == (-signal.SIGKILL if killed.kill_phase else 0), killed.stderr
        pattern = f".*{PARTIAL_SUFFIX}"
        partial_files = [*self.output.rglob(pattern), *cache.rglob(pattern)]
        if fault.kind == "tear" and any(p.stat().st_size == fault.value for p in partial_files):
            self.torn_write_count += 1
        if scenario == "overwrite":
            RunDirectory.open_usable(self.output / "run")  # as `aptune predict` opens it
            remaining = read_result(self.output, include_hidden=False)
            if remaining not in (self.get_reference("fit").result, expected):
                errors.append("the directory holds neither the old run nor the new one")
        resumed = self.pool.run_command(arguments, cache)
        if resumed.status and "already holds a run" not in resumed.stderr:  # it had finished
            errors.append(resumed.stderr)
        return killed.kill_phase, errors + self.list_differences(scenario)

    def list_differences(self, scenario, output=None):
        """Return the keys of `read_result` in which `output` differs from the reference run."""
        expected, actual = self.get_reference(scenario).result, read_result(output or self.output)
        names = {*expected, *actual}
        if output:
            names.discard("config.yaml")  # it holds the output path
        return sorted(name for name in names if expected.get(name) != actual.get(name))


def read_result(output, include_hidden=True):
    """Return a hash of each file of the one run in `output`, and what commands read in its log."""
    (run,) = (path.parent for path in output.glob("**/run.json") if ".replacing" not in path.parts)
    result = {}
    for path in run.rglob("*"):
        name = str(path.relative_to(run))
        if name in ("log.txt", ".lock") or (name.startswith(".") and not include_hidden):
            continue
        if ".pth.tar" in name:
            result[name] = _hash_tensors({**vars(Checkpoint.from_file(path)), "path": None})
        else:
            result[name] = path.is_file() and hash_file(path)
    for command, path in (("parse", run.parent), ("compare", output), ("compare --runs", output)):
        printed = io.StringIO()
        with redirect_stdout(printed), redirect_stderr(printed):
            main([*command.split(), str(path)])
        result[command] = printed.getvalue().replace(str(output), "")
    return result


def _hash_tensors(value):
    if isinstance(value, dict):
        return {key: _hash_tensors(part) for key, part in value.items()}
    return hash(value.numpy().tobytes()) if isinstance(value, torch.Tensor) else value


def _write_data(root):
    """Write a text task, and digits that read both as Caltech101 and as class directories."""
    digits, rows = load_dataset("digits", Path()), {"train": [], "val": [], "test": []}
    for split, items in zip(rows, (digits.train_x, digits.val, digits.test)):
        for item in select_items(items, 2):
            relative_path = Path(split, item.classname, Path(item.impath).name)
            path = root / IMAGE_DIRECTORY / relative_path
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(item.content)
            rows[split].append([str(relative_path), item.label, item.classname])
    (root / SPLIT_FILE).write_text(json.dumps(rows))
    lines = (f"{prefix} the {topic},{topic}\n" for topic in _TOPICS for prefix in _PREFIXES)
    (root / "topics.csv").write_text("text,label\n" + "".join(lines))

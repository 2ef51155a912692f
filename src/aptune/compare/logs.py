"""The runs that one CoOp-format log file records.

Logs are nearly all epoch lines, so only the text before the first and after the last is parsed.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise
from operator import attrgetter
from posixpath import normpath
from typing import NamedTuple

from aptune.compare.header import UNSET, Settings, parse_header

EPOCHS = "OPTIM.MAX_EPOCH"
EPOCHS_FROM_SHOTS = (EPOCHS, "-1")
BEST_VAL = ("TEST.FINAL_MODEL", "best_val")
#: The keys of a method's version, and their values for a log that has no such line.
VERSION_DEFAULTS = {"revision": "1", "source": UNSET}
FIRST_REVISION = frozenset({("revision", "1")})

_ARGUMENTS_BANNER, _CONFIG_BANNER = "** Arguments **", "** Config **"
_SEARCH_WINDOW = 1024
_VERSION = re.compile(r"Method (revision|source): (\w+) *\n")
_EPOCH = re.compile(r"epoch \[(\d+)/(\d+)\]")
_TRAINING_END = re.compile(r"Finish(?:ed)? training")
_SPLIT = re.compile(r"valuat\w+ on (?:the )?\*?([\w-]+)\*? (?:set|shots)")
_METRIC = re.compile(r"\* ([^:\n]++): +([-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?)%")
_COUNTS = re.compile(r"\* total: +([\d,]+)(?:\s+\* correct: +([\d,]+))?")
_TEST_SIZE = re.compile(r"# test +(\d[\d,]*)")
_TRAINED_ON = re.compile(r"Trained on: (.+), classes (\w+), (-?\d+|all) shots")
_CHECKPOINT = re.compile(r"\.pth\.tar-(\d+)")
# For a log without a Config block.
_FALLBACK_FIELDS = {
    "TRAINER.NAME": re.compile(r"Loading trainer: (\S+)"),
    "DATASET.NAME": re.compile(r"Loading dataset: (\S+)"),
    "MODEL.BACKBONE.NAME": re.compile(r"Loading CLIP \(backbone: (.+?)\)"),
    "seed": re.compile(r"Setting fixed seed: (\d+)"),
}
_RUN_KEY = attrgetter("output_dir", "seed", "trainer", "dataset", "backbone", "shots", "subsample")


class TrainingData(NamedTuple):
    dataset: str
    classes: str
    shots: int | None


@dataclass(slots=True)
class Run:
    """One run. Names are spelled as in the log's config, and None if the log lacks them."""

    file: str
    display_path: str
    trainer: str | None = None
    dataset: str | None = None
    backbone: str | None = None
    shots: int | None = None
    seed: int | None = None
    subsample: str | None = None
    settings: Settings = frozenset()
    #: Keys that hold the run's own seed, which are excluded from `settings`.
    seed_copies: Settings = frozenset()
    #: The method's `revision` and `source`. Empty if the log has neither line and no result.
    version: Settings = frozenset()
    output_dir: str = ""
    eval_only: bool = False
    model_dir: str = ""
    load_epoch: int | None = None
    trained_on: TrainingData | None = None
    #: The `* name: value%` lines of the final result, which is on `split`.
    metrics: dict[str, float] = field(default_factory=dict)
    split: str = "test"
    #: On the test set, unless `is_leave_one_out`. A run is finished if it has one.
    accuracy: float | None = None
    correct: int | None = None
    total: int | None = None
    is_partial: bool = False
    is_leave_one_out: bool = False
    is_empty: bool = False
    note: str = ""

    @property
    def status(self) -> str:
        return "empty" if self.is_empty else "unfinished" if self.accuracy is None else "finished"


def read_log(file: str, display_path: str, needs_header: bool = False) -> list[Run]:
    """Return the runs in `file`, in order. With `needs_header`, a file without one has none."""
    with open(file, "rb", buffering=0) as stream:
        text = stream.read().decode("utf-8", "replace").lstrip("\ufeff")
    text = text.replace("\r", "\n")  # blank lines are harmless
    starts = [*_find_banners(text, _ARGUMENTS_BANNER)] or [*_find_banners(text, _CONFIG_BANNER)]
    if not starts and needs_header:
        return []
    if not text or text.isspace():
        return [Run(file, display_path, is_empty=True)]
    runs: list[Run] = []
    for start, stop in pairwise([*(starts or [0]), len(text)]):
        run = _parse_attempt(text, start, stop, file, display_path)
        if runs and _is_same_run(runs[-1], run):
            run = _merge_attempts(runs.pop(), run)
        runs.append(run)
    if len(runs) > 1:
        for number, run in enumerate(runs, 1):
            run.note = f"run {number} of {len(runs)} in this file; {run.note}".removesuffix("; ")
    return runs


def find_changes(old: Settings, new: Settings) -> Settings:
    """Return the pairs of `new` whose key has another value in `old`."""
    replaced_keys = dict(old - new)
    return frozenset(pair for pair in new - old if pair[0] in replaced_keys)


def _find_banners(text: str, banner: str) -> Iterator[int]:
    # A search for one character is many times faster, and epoch lines have no asterisk.
    index = text.find("*")
    while index >= 0:
        start = text.find(banner, index, index + _SEARCH_WINDOW + len(banner))
        if start >= 0:
            yield start
        index = text.find("*", start + len(banner) if start >= 0 else index + _SEARCH_WINDOW)


def _is_same_run(earlier: Run, later: Run) -> bool:
    """Return whether `later` resumes or retests `earlier`, which aptune logs in the same file."""
    if earlier.trainer is None and not earlier.metrics:  # killed inside its header
        return earlier.output_dir in ("", later.output_dir)
    # Only shared keys count: a release with other keys may resume the run.
    changes = dict(find_changes(earlier.settings | earlier.version, later.settings | later.version))
    if EPOCHS_FROM_SHOTS in earlier.settings or EPOCHS_FROM_SHOTS in later.settings:
        changes.pop(EPOCHS, None)
    if changes or _RUN_KEY(earlier) != _RUN_KEY(later):
        return False
    if earlier.eval_only:
        return (earlier.model_dir, earlier.load_epoch) == (later.model_dir, later.load_epoch)
    is_last_epoch = later.load_epoch is None or (EPOCHS, str(later.load_epoch)) in earlier.settings
    return later.model_dir in ("", earlier.output_dir) and is_last_epoch


def _merge_attempts(earlier: Run, later: Run) -> Run:
    if earlier.metrics and not later.metrics:
        return earlier
    later.version = later.version or earlier.version
    if later.eval_only and not earlier.eval_only and earlier.trainer:
        return replace(later, eval_only=False, model_dir="", load_epoch=None, trained_on=None)
    return later


def _parse_attempt(text: str, start: int, stop: int, file: str, display_path: str) -> Run:
    """Parse `text[start:stop]`, which extends from one header to the next."""
    if (config_start := text.find(_CONFIG_BANNER, start, stop)) < 0:
        config_start = stop
    (fields, settings, seed_copies), body_start = parse_header(text, start, config_start, stop)
    if config_start == stop:
        matches = {key: regex.search(text, start, stop) for key, regex in _FALLBACK_FIELDS.items()}
        fields |= {key: match[1] for key, match in matches.items() if match}
        settings, body_start = frozenset(), start
    run = Run(
        file,
        display_path,
        trainer=fields.get("TRAINER.NAME") or None,
        dataset=fields.get("DATASET.NAME") or None,
        backbone=fields.get("MODEL.BACKBONE.NAME") or None,
        shots=_parse_integer(fields.get("DATASET.NUM_SHOTS", "")),
        seed=_parse_integer(fields["seed"]),
        subsample=fields.get("DATASET.SUBSAMPLE_CLASSES") or None,
        settings=settings,
        seed_copies=seed_copies,
        output_dir=_normalize_directory(fields["output_dir"]),
        eval_only=fields["eval_only"] == "True",
    )
    epoch = _find_last_epoch(text, body_start, stop)
    # This suffix of "epoch [" is found twice as fast: six characters select another algorithm.
    preamble = text[body_start : text.find("och [", body_start) if epoch else stop]
    tail = text[epoch.end() : stop] if epoch else preamble
    if run.eval_only:
        run.model_dir = _normalize_directory(fields["model_dir"])
        run.load_epoch = _parse_integer(fields["load_epoch"])
        if match := _TRAINED_ON.search(tail):
            run.trained_on = TrainingData(match[1], match[2], _parse_integer(match[3]) or -1)
    if EPOCHS_FROM_SHOTS in settings:
        checkpoint = _CHECKPOINT.search(tail)
        if epochs := epoch[2] if epoch else checkpoint[1] if checkpoint else run.load_epoch:
            run.settings = settings - {EPOCHS_FROM_SHOTS} | {(EPOCHS, str(epochs))}

    _parse_result(run, _get_final_output(run, tail, epoch))
    if preamble.rfind("Method ") >= 0:  # faster than `in`, since "M" is rarer than " "
        run.version = frozenset(_VERSION.findall(preamble))
    if run.metrics and not run.version:
        run.version = FIRST_REVISION
    if run.accuracy is None:
        run.note = _describe_unfinished(run, tail, epoch)
    elif run.is_leave_one_out:
        run.note = f"it has no test set: its {run.accuracy}% is a leave-one-out estimate"
    elif run.total and (size := _TEST_SIZE.search(preamble, preamble.find("#"))):
        run.is_partial = run.total < (_parse_integer(size[1]) or 0)
        if run.is_partial:
            run.note = f"the result covers only {run.total:,} of the {size[1]} test images"
    return run


def _find_last_epoch(text: str, start: int, stop: int) -> re.Match[str] | None:
    while (stop := text.rfind("epoch [", start, stop)) >= 0:
        if epoch := _EPOCH.match(text, stop):
            return epoch
    return None


def _get_final_output(run: Run, tail: str, epoch: re.Match[str] | None) -> str:
    """Return the part of `tail` whose results are of the final model, not of one in training."""
    uses_best_val = BEST_VAL in run.settings
    if end := _TRAINING_END.search(tail):
        after = tail[end.end() :]
        # Some forks test within their last epoch, and not again.
        is_tested_before = "Elapsed:" in after and "%" not in after and not uses_best_val
        return tail if is_tested_before else after
    if run.eval_only or "Elapsed:" in tail:
        return tail
    if epoch:
        return tail if epoch[1] == epoch[2] and not uses_best_val else ""
    return "" if "train from scratch" in tail or "Found checkpoint" in tail else tail


def _parse_result(run: Run, text: str) -> None:
    """Store in `run` the last result on the test set, or else the last on any split."""
    for before, block in reversed([*pairwise(text.split("=> result"))] or [(text, text)]):
        metrics = {name: float(value) for name, value in reversed(_METRIC.findall(block))}
        splits = [] if before.endswith("*test* set\n") else _SPLIT.findall(before)
        split = splits[-1] if splits else "test"
        if metrics and not split.lower().startswith(("val", "train")):
            run.metrics, run.split, run.accuracy = metrics, "test", metrics.get("accuracy")
            run.is_leave_one_out = split == "left-out"
            if run.accuracy is not None and (counts := _COUNTS.search(block)):
                run.total, run.correct = _parse_integer(counts[1]), _parse_integer(counts[2] or "")
            return
        if metrics and not run.metrics:
            run.metrics, run.split = metrics, split


def _describe_unfinished(run: Run, tail: str, epoch: re.Match[str] | None) -> str:
    if run.split != "test":
        return f"its last result is on the {run.split} set, not the test set"
    if _TRAINING_END.search(tail):
        return "trained, but has no test result"
    if epoch:
        return f"stops in epoch {epoch[1]} of {epoch[2]}"
    return "stops before its result" if run.eval_only else "stops before its first epoch"


@lru_cache(maxsize=1024)
def _parse_integer(text: str) -> int | None:
    try:
        return int(text.replace(",", ""))
    except ValueError:
        return None


def _normalize_directory(text: str) -> str:
    """Return `output/a` for both `./output//a/` and `output\\a`."""
    directory = normpath(text.replace("\\", "/")).strip("/")
    return "" if directory in (".", "None") else directory

"""Runs grouped into table rows. Each seed counts once; unfinished and missing ones are named."""

import math
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
lazy from statistics import harmonic_mean

from aptune.compare.differences import find_differences, group_by
from aptune.compare.header import mask_seed
from aptune.compare.log_discovery import LogTree, find_latest
from aptune.compare.log_reconciliation import fill_undetermined_values
from aptune.compare.logs import VERSION_DEFAULTS, Run
from aptune.compare.origins import CAVEATS, DIRECTORY_KEY, MODEL_DIR, Experiment, ExperimentResolver
from aptune.errors import require
from aptune.runs.summary import compute_mean_and_std

HARMONIC_MEAN, BASE_AND_NEW = "H", "base+new"
_CLASS_ORDER = {"all": 0, "base": 1, "new": 2, HARMONIC_MEAN: 3, BASE_AND_NEW: 4}
_COOP_SEEDS = {1, 2, 3}

#: By seed, or by directory for unseeded runs.
type Attempts = dict[int | str, list[Run]]
#: By experiment, then by the classes tested.
type Groups = dict[Experiment, dict[str, Attempts]]


@dataclass
class Row:
    experiment: Experiment
    #: The classes tested, or HARMONIC_MEAN.
    classes: str
    shown_settings: dict[str, str]
    mean: float | None = None
    deviation: float | None = None
    #: The accuracy of each finished seed, and its run.
    seeds: dict[str, float] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)
    unfinished: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    published: float | None = None
    citation: str | None = None

    @property
    def logs(self) -> list[str]:
        return [run.display_path for run in self.runs]

    @property
    def trained_on(self) -> str:
        """The training data, or "" if the dataset and classes tested imply it."""
        dataset, classes = self.experiment.source_dataset, self.experiment.trained_classes
        is_implied = classes == ("all" if self.classes == "all" else "base")
        return dataset if is_implied else f"{dataset} {classes} classes".strip()

    @property
    def difference(self) -> float | None:
        return None if self.mean is None or self.published is None else self.mean - self.published


@dataclass
class Comparison:
    rows: list[Row]
    notes: list[str]


def compare_runs(
    tree: LogTree, expected_seeds: Collection[int] = (), ignored_patterns: Sequence[str] = ()
) -> Comparison:
    """Group the runs into sorted rows, averaging over settings that match `ignored_patterns`."""
    notes = [f"{d}: missing, the directory has no log" for d in tree.seed_directories_without_log]
    fill_undetermined_values(tree.runs)
    resolver, ignored = ExperimentResolver(tree.runs), _match_keys(tree.runs, ignored_patterns)
    groups: Groups = {}
    model_directories: dict[int, str] = {}
    for run in tree.runs:
        if not (run.trainer and run.dataset) and run.accuracy is None:
            notes.append(f"{run.display_path}: {run.status}, {run.note}".rstrip(", "))
            continue
        experiment, seed, model_directories[id(run)] = resolver.resolve_run(run)
        if ignored:
            kept = frozenset(p for p in experiment.settings if p[0].split()[-1] not in ignored)
            experiment = experiment._replace(settings=kept)
        classes = run.subsample or "all"
        if classes == "all" and experiment.trained_classes == "base":
            classes = BASE_AND_NEW
        groups.setdefault(experiment, {}).setdefault(classes, {}).setdefault(seed, []).append(run)
    if DIRECTORY_KEY not in ignored:
        _split_by_directory(groups, model_directories)

    rows, shown, method_seeds = [], find_differences(groups), _infer_expected_seeds(groups)
    for experiment, by_classes in groups.items():
        seeds = () if experiment.shots == 0 else expected_seeds or method_seeds[experiment.method]
        means = []
        for classes, attempts in by_classes.items():
            rows.append(row := Row(experiment, classes, shown[experiment]))
            _fill_row(row, attempts, seeds, notes)
            if classes in ("base", "new") and row.mean is not None:
                means.append(row.mean)
        if len(means) == 2 and experiment.trained_classes == "base":
            mean = float(harmonic_mean(means))
            rows.append(Row(experiment, HARMONIC_MEAN, shown[experiment], mean))
    return Comparison(sorted(rows, key=_get_sort_key), notes)


def _split_by_directory(groups: Groups, model_directories: dict[int, str]) -> None:
    """Split an experiment if several seeds finished in two directories, as after a code edit."""

    def get_directory(run: Run) -> str:
        return mask_seed(model_directories[id(run)]).partition("seed*")[0].rstrip("/")

    def count_repeated_seeds(attempts: Attempts) -> int:
        repeated = (runs for runs in attempts.values() if len(runs) > 1)
        finished = ({get_directory(r) for r in runs if r.accuracy is not None} for runs in repeated)
        return sum(len(directories) > 1 for directories in finished)

    for experiment in [e for e in groups if max(map(count_repeated_seeds, groups[e].values())) > 1]:
        for classes, attempts in groups.pop(experiment).items():
            for seed, runs in attempts.items():
                for directory, directory_runs in group_by(runs, get_directory).items():
                    settings = experiment.settings | {(DIRECTORY_KEY, directory)}
                    by_classes = groups.setdefault(experiment._replace(settings=settings), {})
                    by_classes.setdefault(classes, {})[seed] = directory_runs


def _match_keys(runs: Sequence[Run], patterns: Sequence[str]) -> set[str]:
    matched: set[str] = set()
    for pattern in patterns:
        message = f"--ignore {pattern}: a method's {pattern}s are never averaged"
        require(pattern not in VERSION_DEFAULTS, message)
        keys = {key for key, _ in frozenset().union(*{run.settings for run in runs})}
        keys |= {MODEL_DIR, "--load-epoch", DIRECTORY_KEY}
        keys = {key for key in keys if fnmatchcase(key.lstrip("-"), pattern.lstrip("-"))}
        require(keys, f"--ignore {pattern}: these logs have no such setting")
        matched |= keys
    return matched


def _infer_expected_seeds(groups: Groups) -> dict[str, set[int]]:
    """Return each method's seeds in any row, and as many of CoOp's 1 to 3 as any method has."""
    used = {
        method: {s for e in family for seeds in groups[e].values() for s in seeds if type(s) is int}
        for method, family in group_by(groups, lambda experiment: experiment.method).items()
    }
    last = max((seed for seeds in used.values() for seed in seeds & _COOP_SEEDS), default=0)
    usual = set(range(1, last + 1))
    return {method: seeds | usual if seeds & usual else seeds for method, seeds in used.items()}


def _fill_row(row: Row, attempts: Attempts, seeds: Collection[int], notes: list[str]) -> None:
    """Fill `row` from each seed's latest finished attempt. `seeds` are the expected ones."""
    for seed in sorted(attempts, key=lambda seed: (isinstance(seed, str), seed)):
        runs, name = attempts[seed], str(seed)
        if isinstance(seed, str) and (len(attempts) == 1 or not seed):
            name = "unseeded"
        finished = [run for run in runs if run.accuracy is not None]
        run = find_latest(finished or runs) if len(runs) > 1 else runs[0]
        if run.accuracy is None:
            row.unfinished.append(name)
            notes.append(f"{run.display_path}: unfinished, {run.note}")
        else:
            row.seeds[name] = run.accuracy
            row.runs.append(run)
            if CAVEATS & row.experiment.settings:
                notes.append(f"{run.display_path}: {run.note}")
        if others := [_format_attempt(other, run) for other in runs if other is not run]:
            notes.append(f"{run.display_path}: supersedes the attempts {', '.join(others)}")
    row.missing = [str(seed) for seed in sorted(seeds) if seed not in attempts]
    if row.seeds:
        row.mean, deviation = compute_mean_and_std(list(row.seeds.values()))
        row.deviation = deviation if len(row.seeds) > 1 else None
    evaluations = (run.settings for run in row.runs if run.model_dir)
    if len({frozenset(p for p in s if p[0].startswith("OPTIM.")) for s in evaluations}) > 1:
        notes.append(f"{', '.join(row.logs)}: OPTIM differs, so some may test an earlier model")
    if len({run.total for run in row.runs} - {None}) > 1:
        notes.append(f"{', '.join(row.logs)}: the test sets differ in size")


def _format_attempt(attempt: Run, latest: Run) -> str:
    directory, name = os.path.split(attempt.display_path)
    path = name if directory == os.path.dirname(latest.display_path) else attempt.display_path
    return f"{path} ({'unfinished' if attempt.accuracy is None else attempt.accuracy})"


def _get_sort_key(row: Row) -> tuple[object, ...]:
    method, backbone, dataset, shots, source_dataset, trained_classes, _ = row.experiment
    shot_order = math.inf if shots is None or shots < 0 else shots
    model = method, backbone, shot_order, list(row.shown_settings.items())
    class_order = _CLASS_ORDER.get(row.classes, len(_CLASS_ORDER))
    return dataset, source_dataset, trained_classes, model, class_order, row.classes

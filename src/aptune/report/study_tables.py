"""The tables of a study of APA, with their statistics."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import methodcaller
from statistics import fmean, stdev
from typing import Any, NamedTuple

from tabulate import tabulate
lazy from scipy.stats import ttest_rel

from aptune.compare.differences import group_by
from aptune.report.parts import Block, Table
from aptune.runs.summary import compute_mean_and_std

type Record = Mapping[str, Any]

STUDY_FILE = "study.json"
_COMPONENTS = {"gate": "gate", "prototypes": "prototype", "multi_scale": "multi-scale"}
#: Whether each variant has each component. Its name lists those that it has.
VARIANTS = {
    name: {key: name == "APA" or title in name for key, title in _COMPONENTS.items()}
    for name in (
        *("standard", "gate", "prototype", "multi-scale"),
        *("gate + prototype", "gate + multi-scale", "prototype + multi-scale", "APA"),
    )
}
COMPARED = ("standard", "prototype", "multi-scale", "APA")
LINEAR_HEAD = "APA with a linear head"
ROBUSTNESS = {
    "noise": "Noise on the features",
    "masked": "Share of dimensions masked",
    "shots": "Shots",
}
_OTHER_METRICS = ("macro_f1", "entity_f1", "exact_match", "consistency")


def compute_paired_test(
    a: Sequence[float], b: Sequence[float]
) -> tuple[float, float | None, float | None]:
    """Return the mean of `a - b`, the two-sided paired t-test's p, and Cohen's d of `a - b`."""
    differences = [x - y for x, y in zip(a, b)]
    mean, deviation = fmean(differences), stdev(differences) if len(differences) > 1 else 0
    if deviation < 1e-9:
        return mean, None, None
    return mean, float(ttest_rel(a, b).pvalue), mean / deviation


class Task(NamedTuple):
    """One dataset's runs in a study: one per variant, seed and task split."""

    name: str
    runs: Sequence[Record]

    @property
    def settings(self) -> list[tuple[int, int]]:
        """The (ways, shots) tested, starting with those of training."""
        probes = [probe for probe in self.runs[0]["probes"] if probe["kind"] == "setting"]
        return [(test["ways"], test["shots"]) for test in (self.runs[0], *probes)]

    def select_runs(self, variant: str) -> list[Record]:
        return [run for run in self.runs if run["variant"] == variant]

    def average_by_seed(self, variant: str, read: Callable[[Record], float | None]) -> list[float]:
        """Return each seed's mean of `read` over the task splits, skipping None."""
        seeds = group_by(self.select_runs(variant), lambda run: run["seed"])
        values = [[v for v in map(read, seeds[seed]) if v is not None] for seed in sorted(seeds)]
        return [fmean(seed_values) for seed_values in values if seed_values]

    def get_accuracies(self, variant: str, kind: str = "setting", **fields: float) -> list[float]:
        """Return each seed's accuracy in the first test of this `kind` that matches `fields`."""

        def read_accuracy(run: Record) -> float | None:
            trained = {**run, "kind": "setting"}
            untrained = {**run, "kind": "untrained", "accuracy": run["untrained"]}
            tests, query = [trained, untrained, *run["probes"]], {"kind": kind, **fields}
            return next((test["accuracy"] for test in tests if query.items() <= test.items()), None)

        return self.average_by_seed(variant, read_accuracy)

    def get_accuracy_grid(self, variant: str, kind: str = "setting") -> list[list[float]]:
        """Return the accuracies by setting, then by seed."""
        return [self.get_accuracies(variant, kind, ways=n, shots=k) for n, k in self.settings]

    def get_curve(self, variant: str, kind: str) -> dict[float, list[float]]:
        """Return the accuracies by level of the robustness test `kind`, then by seed."""
        key = "shots" if kind == "shots" else "level"
        levels = [p[key] for p in self.select_runs(variant)[0]["probes"] if p["kind"] == kind]
        return {level: self.get_accuracies(variant, kind, **{key: level}) for level in levels}


def get_tasks(study: Record) -> list[Task]:
    return [Task(*pair) for pair in group_by(study["runs"], lambda run: run["dataset"]).items()]


def build_tables(study: Record) -> list[Block]:
    tasks = get_tasks(study)
    return [
        _build_comparison(tasks, study["episodes"]),
        _build_ablation(tasks[0]),
        _build_effects(tasks[0]),
        _build_efficiency(tasks[0], study["costs"]),
        _build_robustness(tasks[0], study["probe_episodes"]),
    ]


def format_study(study: Record) -> str:
    return "\n\n".join(
        f"== {b.title}\n{b.text}\n{tabulate(b.table.rows, b.table.header, disable_numparse=True)}"
        for b in build_tables(study)
        if b.table
    )


def _format_mean(values: Sequence[float]) -> str:
    return "{:.1f} ± {:.1f}".format(*compute_mean_and_std(values)) if values else ""


def _format_test(*grids: Iterable[Sequence[float]]) -> list[str]:
    """Return the gain, p and d between two grids (setting, seed), averaged over the settings."""
    mean, p, d = compute_paired_test(*([fmean(seed) for seed in zip(*grid)] for grid in grids))
    return [f"{mean:+.2f}", "" if p is None else f"{p:.2g}", "" if d is None else f"{d:+.1f}"]


def _build_comparison(tasks: Sequence[Task], episode_count: int) -> Block:
    def format_cells(untrained: list[float], trained: list[list[float]]) -> list[str]:
        return [*map(_format_mean, [untrained, *trained]), *_format_test(trained[-1:], trained[:1])]

    rows = []
    for task in tasks:
        for ways, shots in task.settings:
            chance = fmean(run["chance"] for run in task.runs) * task.runs[0]["ways"] / ways
            untrained = task.get_accuracies("APA", "untrained", ways=ways, shots=shots)
            trained = [task.get_accuracies(name, ways=ways, shots=shots) for name in COMPARED]
            setting = f"{ways}-way {shots}-shot"
            rows.append([task.name, setting, f"{chance:.1f}", *format_cells(untrained, trained)])
        ways, shots = task.settings[0]
        for key in (key for key in _OTHER_METRICS if key in task.runs[0]):
            untrained = task.average_by_seed("APA", methodcaller("get", f"untrained_{key}"))
            trained = [task.average_by_seed(name, methodcaller("get", key)) for name in COMPARED]
            setting = f"{ways}-way {shots}-shot, {key.replace('_', ' ').replace('f1', 'F1')}"
            rows.append([task.name, setting, "", *format_cells(untrained, trained)])
    text = (
        f"Accuracy in percent on {episode_count:,} episodes, as mean ± population deviation over "
        "the seeds. The t-tests are paired over the seeds, which share their episodes, and are "
        "not corrected."
    )
    header = ["Task", "Setting", "Chance", "Untrained", *COMPARED, "APA - standard", "p", "d"]
    return Block("Comparison", text, Table(header, rows, text_column_count=2))


def _build_ablation(task: Task) -> Block:
    def format_row(title: str, grid: list[list[float]], baseline: list[list[float]]) -> list[str]:
        shared = [(a, b) for a, b in zip(grid, baseline) if a]  # the settings that both tested
        gain = _format_test(*zip(*shared)) if grid != baseline else [""] * 3
        return [title, *map(_format_mean, grid), *gain]

    grids = {name: task.get_accuracy_grid(name) for name in (*VARIANTS, LINEAR_HEAD)}
    titles = {"standard": "nothing", "APA": "all three: APA"}
    rows = [format_row(titles.get(name, name), grids[name], grids["standard"]) for name in grids]
    stage_two = task.get_accuracy_grid("APA", "stage two")
    rows.append(format_row("APA with stage two (gain over APA)", stage_two, grids["APA"]))
    settings = [f"{ways}-way {shots}-shot" for ways, shots in task.settings]
    header = ["Besides the standard branch", *settings, "Gain", "p", "d"]
    text = "The gain is over the standard branch alone, averaged over the settings."
    return Block(f"Ablation on {task.name}", text, Table(header, rows))


def _build_effects(task: Task) -> Block:
    rows = []
    for component, title in _COMPONENTS.items():
        grids: dict[bool, list[list[float]]] = {True: [], False: []}
        for name, has_component in VARIANTS.items():
            grids[has_component[component]] += task.get_accuracy_grid(name)
        rows.append([title, *_format_test(grids[True], grids[False])])
    text = "The four variants that have it against the four that lack it, over all settings."
    table = Table(["Component", "Gain", "p", "d"], rows)
    return Block(f"Each component on {task.name}", text, table)


def _count_epochs_to_converge(run: Record) -> int | None:
    scores = [epoch["val_accuracy"] for epoch in run["history"]]
    return next((n for n, score in enumerate(scores, 1) if score >= 0.95 * max(scores)), None)


def _build_efficiency(task: Task, costs: Record) -> Block:
    rows = []
    for name, cost in costs.items():
        keys = ("layer_ms", "classifier_ms", "whole_ms")
        times = [f"{cost[key]:.3f} ({cost[key] / costs['standard'][key]:.2f}x)" for key in keys]
        parameters = task.average_by_seed(name, lambda run: run["parameters"])[0]
        epochs = _format_mean(task.average_by_seed(name, _count_epochs_to_converge))
        rows.append([name, *times, f"{cost['training_mib']:.0f}", f"{parameters:,.0f}", epochs])
    header = ["Method", "Layer, ms", "Classifier, ms", "With the encoder, ms", "Memory, MiB"]
    table = Table([*header, "Parameters", "Epochs to 95%"], rows)
    text = "Times are for one sentence. Memory is what a training step holds."
    return Block(f"Efficiency on {task.name}", text, table)


def _build_robustness(task: Task, episode_count: int) -> Block:
    rows = []
    for kind, title in ROBUSTNESS.items():
        curves = [task.get_curve(name, kind) for name in COMPARED]
        rows += [[title, f"{x:g}", *(_format_mean(c[x]) for c in curves)] for x in curves[0]]
    text = f"Accuracy on {episode_count:,} episodes, of 1 shot unless they vary."
    return Block(f"Robustness on {task.name}", text, Table(["Change", "Amount", *COMPARED], rows))

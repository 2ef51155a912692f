"""A text study's section of the page."""

from collections.abc import Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from aptune.compare.plotting import create_axes, escape_plot_text
from aptune.report.parts import Block, PlotWriter, Section
from aptune.report.study_tables import COMPARED, ROBUSTNESS, VARIANTS, Task, build_tables, get_tasks
from aptune.runs.summary import compute_mean_and_std

type Curve = dict[float, list[float]]

_LOSSES = {"loss": "Training loss", "val_loss": "Validation loss"}


def build_study_section(study: Mapping[str, Any], writer: PlotWriter) -> Section:
    tasks, title = get_tasks(study), f"APA on text, with {study['encoder']}"
    first, save = tasks[0], partial(writer.save_plot, title)
    comparison, ablation, _, efficiency, robustness = blocks = build_tables(study)
    for task in tasks:
        figure = _plot_accuracies(task, COMPARED)
        comparison.plots.append(save(figure, task.name, f"The methods on {task.name}."))
    ablation.plots = [save(_plot_accuracies(first, list(VARIANTS)), "ablation", "Every variant.")]
    times = {name: [1000 * cost["layer_ms"]] for name, cost in study["costs"].items()}
    figure = _plot_bars(times, "The layer alone", "Microseconds per sentence")
    efficiency.plots = [save(figure, "time", "Time per sentence.")]
    for kind, label in ROBUSTNESS.items():
        curves = {name: first.get_curve(name, kind) for name in COMPARED}
        figure = _plot_curves(curves, first.name, label, "Accuracy (%)")
        caption = f"Accuracy against: {label.lower()}."
        robustness.plots.append(save(figure, f"robustness {kind}", caption))
    losses = Block("Loss curves")
    for task in (task for task in tasks if task.runs[0]["history"]):
        for key in _LOSSES if task is first else ["loss"]:
            curves = {name: _collect_history(task, name, key) for name in COMPARED}
            figure = _plot_curves(curves, task.name, "Epoch", _LOSSES[key])
            caption = f"{_LOSSES[key]} on {task.name}, over the runs that reached each epoch."
            losses.plots.append(save(figure, f"{key} {task.name}", caption))
    return Section(title, blocks=[*blocks, losses])


def _collect_history(task: Task, variant: str, key: str) -> Curve:
    curve: Curve = {}
    for run in task.select_runs(variant):
        for number, epoch in enumerate(run["history"], 1):
            curve.setdefault(number, []).append(epoch[key])
    return curve


def _plot_accuracies(task: Task, variants: Sequence[str]) -> Figure:
    accuracies = {"untrained": task.get_accuracies("APA", "untrained")}
    accuracies |= {variant: task.get_accuracies(variant) for variant in variants}
    ways, shots = task.settings[0]
    return _plot_bars(accuracies, f"{task.name}, {ways}-way {shots}-shot", "Accuracy (%)")


def _plot_bars(values: Mapping[str, Sequence[float]], title: str, x_label: str) -> Figure:
    figure, axes = create_axes(height=1.2 + 0.36 * len(values))
    means, deviations = zip(*map(compute_mean_and_std, values.values()))
    bars = axes.barh(list(values), means, xerr=deviations, color="#56b4e9", capsize=2)
    axes.bar_label(bars, fmt="%.1f", label_type="center")
    axes.set(title=escape_plot_text(title), xlabel=x_label)
    axes.invert_yaxis()
    return figure


def _plot_curves(curves: Mapping[str, Curve], title: str, x_label: str, y_label: str) -> Figure:
    figure, axes = create_axes(height=3.6)
    for (name, curve), marker in zip(curves.items(), "os^D"):
        means, marker_step = [fmean(values) for values in curve.values()], 1 + len(curve) // 20
        axes.plot(list(curve), means, marker=marker, markevery=marker_step, ms=4, label=name)
    is_integer = x_label in ("Epoch", "Shots")
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=is_integer))
    axes.set(title=escape_plot_text(title), xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.3)
    axes.legend()
    return figure

"""Accuracy against shots, one panel per dataset."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from textwrap import fill

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from aptune.compare.differences import group_by
from aptune.compare.grouping import Row
from aptune.compare.logs import EPOCHS
from aptune.compare.origins import CAVEATS
from aptune.compare.plotting import create_figure, escape_plot_text, render_figure, use_plot_style
from aptune.compare.tables import format_settings
from aptune.errors import make_choice_error, require
from aptune.io.files import write_atomically

_FILE_FORMATS = ("png", "pdf", "svg", "jpg", "eps")
_MARKERS = "osD^v<>P"
_MAX_COLUMNS = 3


def save_plot(rows: Sequence[Row], path: Path) -> None:
    if (file_format := path.suffix[1:].lower()) not in _FILE_FORMATS:
        raise make_choice_error("plot file extension", file_format, _FILE_FORMATS)
    with use_plot_style():
        figure = draw_panels(rows)
        write_atomically(path, render_figure(figure, file_format, dpi=150, bbox_inches="tight"))


def can_draw(row: Row) -> bool:
    return row.mean is not None and row.experiment.shots not in (None, -1)


def draw_panels(rows: Sequence[Row]) -> Figure:
    panels = group_by(filter(can_draw, rows), format_title)
    require(panels, "nothing to plot: no finished run has a number of shots")
    row_count, column_count = math.ceil(len(panels) / _MAX_COLUMNS), min(len(panels), _MAX_COLUMNS)
    figure = create_figure(5 * column_count, 5 * row_count)
    styles: dict[str, int] = {}
    for number, panel in enumerate(panels.values(), 1):
        axes = figure.add_subplot(row_count, column_count, number)
        _draw_curves(axes, panel, "Accuracy (%)", styles)
    return figure


def draw_panel(rows: Sequence[Row], y_label: str, styles: dict[str, int]) -> Figure:
    """Plot rows with one title. `styles` keeps a curve's color and marker across plots."""
    legend_lines = sum(1 + name.count("\n") for name in _group_curves(rows))
    figure = create_figure(height=3.4 + 0.17 * legend_lines)
    _draw_curves(figure.add_subplot(), rows, y_label, styles)
    return figure


def _draw_curves(axes: Axes, rows: Sequence[Row], y_label: str, styles: dict[str, int]) -> None:
    curves = _group_curves(rows)
    handles = [_draw_curve(axes, curves[n], styles.setdefault(n, len(styles))) for n in curves]
    shots = sorted({row.experiment.shots or 0 for row in rows} - {0})
    axes.set_xscale("log", base=2)
    axes.set_xticks(shots, [str(count) for count in shots])
    axes.minorticks_off()
    title = escape_plot_text(format_title(rows[0]))
    axes.set(title=title, xlabel="Shots per class", ylabel=y_label)
    low, high = axes.get_ylim()
    axes.set_ylim(0 if y_label.startswith("ECE") else max(low, 0), min(high, 100))
    axes.grid(alpha=0.3)
    labels = [escape_plot_text(name) for name in curves]
    axes.legend(handles, labels, fontsize=8, loc="upper center", bbox_to_anchor=(0.5, -0.2))


def _draw_curve(axes: Axes, curve: Sequence[Row], style_index: int) -> Artist:
    color, marker = f"C{style_index % 10}", _MARKERS[style_index // 10 % len(_MARKERS)]
    shots = [row.experiment.shots or 0 for row in curve]
    means = [row.mean or 0.0 for row in curve]
    if shots == [0]:
        return axes.axhline(means[0], color=color, linestyle="--")
    deviations = [row.deviation or 0.0 for row in curve]
    axes.errorbar(shots, means, deviations, color=color, linestyle="", capsize=3)
    published = [math.nan if row.published is None else row.published for row in curve]
    axes.plot(shots, published, color=color, marker=marker, linestyle=":", fillstyle="none")
    return axes.plot(shots, means, color=color, marker=marker)[0]


def format_title(row: Row) -> str:
    classes = "" if row.classes == "all" else f", {row.classes}"
    trained_on = f", trained on {row.trained_on}" if row.trained_on else ""
    return row.experiment.dataset + classes + trained_on


def _group_curves(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """Group rows by label. CoOp's epochs vary with shots, so they split only ambiguous curves."""
    curves: dict[str, list[Row]] = {}
    for family in group_by(rows, lambda row: row.experiment.family).values():
        common = set.intersection(*(set(row.shown_settings.items()) for row in family)) - CAVEATS
        hidden = {key for key, _ in common}
        for label, curve in group_by(family, partial(_get_label, hidden | {EPOCHS})).items():
            is_curve = len({row.experiment.shots for row in curve}) == len(curve)
            curves |= {label: curve} if is_curve else group_by(curve, partial(_get_label, hidden))
    return curves


def _get_label(hidden_keys: set[str], row: Row) -> str:
    text = format_settings({k: v for k, v in row.shown_settings.items() if k not in hidden_keys})
    return fill(row.experiment.family + (f" ({text})" if text else ""), 50)

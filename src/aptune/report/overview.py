"""The section on all experiments: a table, and accuracy and ECE against shots."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from aptune.compare.differences import group_by
from aptune.compare.grouping import Row
from aptune.compare.plots import can_draw, draw_panel, format_title
from aptune.compare.tables import format_cells, list_used_columns
from aptune.metrics.assessment import VARIANTS
from aptune.report.parts import Block, PlotWriter, Section, Table
from aptune.runs.directory import RunDirectory
from aptune.runs.summary import compute_mean_and_std

_ECE_VARIANTS = {f"{prefix}ece": VARIANTS[prefix] for prefix in ("", "mc_", "scaled_")}
_METRIC_COLUMNS = {key: f"ECE, {title}" for key, title in _ECE_VARIANTS.items()} | {"aurc": "AURC"}
_TEXT_COLUMNS = ("Dataset", "Method", "Backbone", "Shots", "Trained on", "Classes", "Settings")


class RowResults:
    """A row of the comparison, with each seed's run directory (None for a bare log) and metrics."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self.directories = [RunDirectory.from_log(run.file) for run in row.runs]
        self.metrics: list[Mapping[str, Any]] = []
        self.has_images = False
        for run, directory in zip(row.runs, self.directories):
            metrics = (directory and directory.read_metrics()) or run.metrics
            if directory and "ece" not in metrics:
                metrics = directory.read_assessment().metrics
            self.metrics.append(metrics)
            self.has_images |= bool(directory) and "ways" not in metrics  # text runs have ways

    def summarize_metric(self, name: str) -> tuple[float, float | None] | None:
        """Return the mean and deviation over the seeds, or None unless all have the metric."""
        if not self.metrics or any(name not in metrics for metrics in self.metrics):
            return None
        mean, deviation = compute_mean_and_std([metrics[name] for metrics in self.metrics])
        return mean, deviation if len(self.metrics) > 1 else None


def build_overview(results: Sequence[RowResults], notes: list[str], writer: PlotWriter) -> Section:
    bin_counts = {m["ece_bins"] for result in results for m in result.metrics if "ece_bins" in m}
    bins = f"{' or '.join(map(str, sorted(bin_counts)))} bins" if bin_counts else "each log's bins"
    common, table = _build_table(results)
    text = (
        f"{common}Metrics are in percent: the mean ± population deviation over the seeds, of the "
        "accuracies as the logs round them. ECE is the gap between confidence and accuracy, over "
        f"{bins} of equal width, and AURC the area under risk against coverage. Lower is better."
    )
    blocks = [Block("Results", text, table, notes=notes)]
    drawable = [result for result in results if can_draw(result.row)]
    styles: dict[str, int] = {}
    for title, panel in group_by(drawable, lambda result: format_title(result.row)).items():
        figure = draw_panel([result.row for result in panel], "Accuracy (%)", styles)
        plots = [writer.save_plot(title, figure, "accuracy", "Accuracy against shots.")]
        for variant, rows in _group_ece_rows(panel).items():
            name = f"ECE, {variant}" if variant else "ECE"
            figure = draw_panel(rows, f"{name} (%, {bins})", styles if variant else {})
            plots.append(writer.save_plot(title, figure, name, f"{name} against shots."))
        blocks.append(Block(f"Against shots: {title}", plots=plots))
    return Section("All experiments", blocks=blocks)


def _group_ece_rows(results: Sequence[RowResults]) -> dict[str, list[Row]]:
    """Return rows whose means are ECEs, by variant. A single family's share one plot, under ""."""
    is_single_family = len({result.row.experiment.family for result in results}) == 1
    groups: dict[str, list[Row]] = {}
    for name, variant in _ECE_VARIANTS.items():
        for result in results:
            if summary := result.summarize_metric(name):
                row = replace(result.row, mean=summary[0], deviation=summary[1], published=None)
                if is_single_family:
                    backbone = f"{row.experiment.backbone}, {variant}"
                    row.experiment = row.experiment._replace(backbone=backbone)
                groups.setdefault("" if is_single_family else variant, []).append(row)
    return groups


def _build_table(results: Sequence[RowResults]) -> tuple[str, Table]:
    """Return the values that all rows share, as text, and a table of the rest that fits a phone."""
    rows = []
    for result in results:
        cells = format_cells(result.row, {}, {})
        row = {name: cells[name] for name in _TEXT_COLUMNS}
        row.update(Seeds=str(len(result.metrics) or ""), Accuracy=cells["Accuracy"])
        for name, title in _METRIC_COLUMNS.items():
            summary = result.summarize_metric(name) or ()
            row[title] = " ± ".join(f"{value:.2f}" for value in summary if value is not None)
        rows.append(row)
    columns = list_used_columns(rows)
    common = [c for c in columns if c in _TEXT_COLUMNS and len({row[c] for row in rows}) == 1]
    header = [name for name in columns if name not in common]
    body = [[row[name] for name in header] for row in rows]
    table = Table(header, body, text_column_count=len(set(header) & set(_TEXT_COLUMNS)))
    return "".join(f"{name}: {rows[0][name]}. " for name in common), table

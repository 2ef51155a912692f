"""A comparison, or a list of runs, in each output format."""

import io
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any
lazy import csv
lazy import json

lazy import tabulate

from aptune.compare.differences import group_by
from aptune.compare.grouping import Comparison, Row
from aptune.compare.header import UNSET
from aptune.compare.logs import Run
lazy from aptune.io.tables import escape_formula

type Record = dict[str, Any]

_TABULATE_FORMATS = {"terminal": "simple", "markdown": "pipe", "latex": "latex_raw"}
FORMATS = (*_TABULATE_FORMATS, "csv", "json")
_MAX_INLINE_SETTINGS = 3
_RUN_FIELDS = ("status", "trainer", "dataset", "backbone", "shots", "seed", "subsample")
_NUMERIC_COLUMNS = {"Shots", "Published", "Difference", "shots", "seed", "correct", "total"}
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")
# An underscore inside a word is not emphasis, and keys are easier to read without a backslash.
_MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])")
# tabulate's own escapes lack `|`, `±`, and `[` and `*`, which after \\ would be its arguments.
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"[": "{[}", "*": "{*}", "±": r"$\pm$", "\\": r"\textbackslash{}", "|": r"\textbar{}"}
    | {"^": r"\textasciicircum{}", "~": r"\textasciitilde{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}"}
)


def format_runs(runs: Sequence[Run], output_format: str) -> str:
    records = [
        {"path": run.display_path}
        | {name: getattr(run, name) for name in _RUN_FIELDS}
        | {"test_accuracy": None if run.is_leave_one_out else run.accuracy}
        | {"correct": run.correct, "total": run.total, "note": run.note}
        for run in runs
    ]
    if output_format in ("json", "csv"):
        return json.dumps(records, indent=1) if output_format == "json" else _format_csv(records)
    cells = [{k: "" if v is None else str(v) for k, v in record.items()} for record in records]
    return _format_table(cells, [], output_format)


def format_comparison(comparison: Comparison, output_format: str, with_published: bool) -> str:
    """Return the rows and, except in CSV, the notes."""
    rows, notes = comparison.rows, comparison.notes
    if output_format in ("json", "csv"):
        records = [_build_record(row, with_published) for row in rows]
        if output_format == "csv":
            return _format_csv(records)
        return json.dumps({"rows": records, "notes": notes}, indent=1)
    citations = dict.fromkeys(row.citation for row in rows if row.citation)
    markers = {citation: f"[{number}]" for number, citation in enumerate(citations, 1)}
    common = _find_common_settings(rows)
    footnotes = [f"{family}, unless shown: {format_settings(s)}" for family, s in common.items()]
    footnotes += [f"{marker} {citation}" for citation, marker in markers.items()]
    cells = [format_cells(row, markers, common.get(row.experiment.family, {})) for row in rows]
    return _format_table(cells, footnotes + notes, output_format)


def _find_common_settings(rows: Sequence[Row]) -> dict[str, dict[str, str]]:
    """Return the majority values of each family in which many settings vary."""
    common = {}
    for name, family in group_by(rows, lambda row: row.experiment.family).items():
        if max(len(row.shown_settings) for row in family) > _MAX_INLINE_SETTINGS:
            counts = Counter(pair for row in family for pair in row.shown_settings.items())
            common[name] = dict(sorted(pair for pair, n in counts.items() if n > len(family) / 2))
    return {name: settings for name, settings in common.items() if settings}


def format_settings(settings: Mapping[str, Any]) -> str:
    return ", ".join([f"{key}={value}" for key, value in settings.items()])


def _build_record(row: Row, with_published: bool) -> Record:
    record = {k: getattr(row.experiment, k) for k in ("method", "backbone", "dataset", "shots")}
    record.update(trained_on=row.trained_on or None, classes=row.classes)
    record.update(mean=row.mean, deviation=row.deviation, seeds=row.seeds)
    record.update(unfinished=row.unfinished, missing=row.missing)
    record.update(settings=row.shown_settings, logs=row.logs)
    if with_published:
        record.update(published=row.published, difference=row.difference, source=row.citation)
    return {k: round(v, 4) if isinstance(v, float) else v for k, v in record.items()}


def format_cells(row: Row, markers: Mapping[str, str], common: Mapping[str, str]) -> Record:
    """Return the cells by column, without `common` settings. `markers` numbers the citations."""
    method, backbone, dataset, shots, *_ = row.experiment
    settings = dict.fromkeys(common, UNSET) | row.shown_settings
    seeds = [f"{seed}: {accuracy}" for seed, accuracy in row.seeds.items()]
    seeds += [f"{seed}: unfinished" for seed in row.unfinished]
    seeds += [f"{seed}: missing" for seed in row.missing]
    deviation = "" if row.deviation is None else f" ± {row.deviation:.2f}"
    return {
        "Dataset": dataset,
        "Method": method,
        "Backbone": backbone,
        "Shots": "?" if shots is None else "all" if shots < 0 else str(shots),
        "Trained on": row.trained_on,
        "Classes": row.classes,
        "Accuracy": "-" if row.mean is None else f"{row.mean:.2f}{deviation}",
        "Published": f"{row.published:.2f} {markers[row.citation]}" if row.citation else "",
        "Difference": "" if row.difference is None else f"{row.difference:+.2f}",
        "Seeds": ", ".join(seeds),
        "Settings": format_settings({k: v for k, v in settings.items() if common.get(k) != v}),
    }


def list_used_columns(rows: Sequence[Record]) -> list[str]:
    return [name for name in rows[0] if any(row[name] for row in rows)] if rows else []


def _format_table(rows: Sequence[Record], notes: Sequence[str], output_format: str) -> str:
    columns = list_used_columns(rows)
    header = [_escape_text(name, output_format) for name in columns]
    body = [[_escape_text(row[name], output_format) for name in columns] for row in rows]
    alignments = ["right" if name in _NUMERIC_COLUMNS else "left" for name in columns]
    style = _TABULATE_FORMATS[output_format]
    padding, tabulate.MIN_PADDING = tabulate.MIN_PADDING, 0  # global, and used by other tables
    table = tabulate.tabulate(body, header, style, disable_numparse=True, colalign=alignments)
    tabulate.MIN_PADDING = padding
    if output_format == "latex":
        for rule in (r"\toprule", r"\midrule", r"\bottomrule"):
            table = table.replace(r"\hline", rule, 1)
    prefix = {"terminal": "", "markdown": "- ", "latex": "% "}[output_format]
    footer = "\n".join(prefix + _escape_text(note, output_format) for note in notes)
    separator = "\n" if output_format == "latex" else "\n\n"
    return separator.join(filter(None, [table if rows else "", footer]))


def _escape_text(text: str, output_format: str) -> str:
    if not text.isprintable():
        text = _CONTROL_CHARACTER.sub(" ", text)
    if output_format == "markdown":
        return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", text)
    return text.translate(_LATEX_ESCAPES) if output_format == "latex" else text


def _format_csv(records: Sequence[Record]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows(list(record) for record in records[:1])
    writer.writerows(map(_format_csv_cell, record.values()) for record in records)
    return text.getvalue().rstrip("\n")


def _format_csv_cell(value: object) -> object:
    if isinstance(value, dict):
        value = format_settings(value)
    return escape_formula("; ".join(value) if isinstance(value, list) else value)

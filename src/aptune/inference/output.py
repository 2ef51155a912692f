"""A classifier's prediction for one image, and its output formats."""

import csv
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, TextIO

from aptune.io.tables import escape_formula, escape_unprintable

DELIMITERS = {"csv": ",", "tsv": "\t"}
FORMATS = ("table", *DELIMITERS, "json", "jsonl")
_MAX_LABEL_WIDTH = 30


@dataclass(frozen=True)
class Prediction:
    """`top` has the most probable classes with their probabilities; `reason` says why `unsure`.

    `uncertainty` is the entropy as a fraction of its maximum. An unreadable image has only `error`.
    """

    path: str
    label: Any = None
    probability: float | None = None
    unsure: bool = True
    reason: str | None = None
    uncertainty: float | None = None
    familiarity: float | None = None
    top: Sequence[tuple[Any, float]] = field(default_factory=list)
    explanation: str | None = None
    error: str | None = None


def write_predictions(
    predictions: Iterable[Prediction], format: str, stream: TextIO, labels: Sequence[Any], top: int
) -> None:
    """Write and flush each of `predictions` as it arrives."""
    if format in DELIMITERS:
        writer = csv.writer(stream, delimiter=DELIMITERS[format], lineterminator="\n")
        for cells in _iter_csv_rows(predictions, min(top, len(labels))):
            writer.writerow(map(escape_formula, cells))
            stream.flush()
    elif format == "json":
        stream.write("[")
        for index, prediction in enumerate(predictions):
            print(",\n" if index else "\n", _to_json(prediction), sep="", end="", file=stream)
            stream.flush()
        print("\n]", file=stream, flush=True)
    else:
        is_table = format == "table"
        for line in _iter_table(predictions, labels) if is_table else map(_to_json, predictions):
            print(line, file=stream, flush=True)


def _to_json(prediction: Prediction) -> str:
    top = [{"label": label, "probability": probability} for label, probability in prediction.top]
    return json.dumps({**asdict(prediction), "top": top})


def _iter_csv_rows(predictions: Iterable[Prediction], top: int) -> Iterator[list[Any]]:
    leading = ("path", "label", "probability", "unsure", "reason", "uncertainty", "familiarity")
    ranked = [f"{name}_{rank}" for rank in range(2, top + 1) for name in ("label", "probability")]
    yield [*leading, *ranked, "explanation", "error"]
    for prediction in predictions:
        cells = [getattr(prediction, name) for name in leading]
        cells += [cell for pair in prediction.top[1:] for cell in pair] or [None] * len(ranked)
        cells += [prediction.explanation, prediction.error]
        yield [f"{cell:.6f}" if isinstance(cell, float) else cell for cell in cells]


def _iter_table(predictions: Iterable[Prediction], labels: Sequence[Any]) -> Iterator[str]:
    """Yield the lines. The path comes last, since the widths are fixed before any is known."""
    label_width = max(len(escape_unprintable(label)) for label in [*labels, "label"])
    row = f"{{:{min(label_width, _MAX_LABEL_WIDTH)}}}  {{:>11}}  {{:>11}}  {{:10}}  {{}}"
    yield row.format("label", "probability", "uncertainty", "unsure", "path (next classes)")
    for prediction in predictions:
        if prediction.error:
            cells = ["-", "-", "-", "error", f"{prediction.path}: {prediction.error}"]
        else:
            others = ", ".join(f"{label} {value:.1%}" for label, value in prediction.top[1:])
            numbers = [f"{prediction.probability:.1%}", f"{prediction.uncertainty:.2f}"]
            path = f"{prediction.path} ({others})" if others else prediction.path
            cells = [prediction.label, *numbers, prediction.reason or "no", path]
        yield row.format(*map(escape_unprintable, cells))

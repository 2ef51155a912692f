"""`aptune predict`: a run's predictions for new images."""

import argparse
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TextIO

from aptune.cli import COMMANDS, options
from aptune.datasets.directories import is_image, iter_image_files
from aptune.errors import require
from aptune.inference.output import DELIMITERS, FORMATS, Prediction, write_predictions
from aptune.io.images import suppress_pillow_warnings
from aptune.io.tables import escape_unprintable
from aptune.metrics.abstention import Thresholds
from aptune.runs.directory import RunDirectory
lazy from aptune.backbone.hardware import configure_allocator
lazy from aptune.experiments.loading import load_model  # `Classifier` would import scikit-learn
lazy from aptune.inference.prediction import classify_images

_FORMATS_BY_SUFFIX = {**{name: name for name in FORMATS}, "ndjson": "jsonl"}
# The program that opens such a file could not read a plain-text table.
_UNSUPPORTED = ("xlsx", "xls", "ods", "parquet", "xml", "html", "pdf", "yaml", "yml", "gz", "zip")


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("aptune predict", description=COMMANDS["predict"])
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="the directory of a finished run")
    add("images", nargs="+", metavar="IMAGE_OR_DIR", help="directories are searched recursively")
    add("--format", choices=FORMATS, help="default: by the suffix of -o, or else table")
    add("-o", "--output", type=Path, metavar="FILE", help="a new file, in place of stdout")
    add("--overwrite", action="store_true", help="replace that file if it exists")
    add("--top", type=int, default=3, metavar="K", help="classes per image (default: 3)")
    options.add_thresholds(parser)
    add("--explain", action="store_true", help="draw the evidence for each prediction")
    add("--explain-dir", type=Path, metavar="DIR", help="where to draw it (default: explanations)")
    add("--backbone", default="", help="where the run's weights file is now, if it used one")
    options.add_extensions(parser)
    return parser.parse_intermixed_args(argv)


def main(argv: Sequence[str]) -> None:
    arguments = _parse_arguments(argv)
    # Validate the arguments before the slow imports.
    path, output = RunDirectory.open_usable(arguments.run.expanduser()).path, arguments.output
    overrides = (arguments.threshold, arguments.min_familiarity)
    Thresholds().replace_thresholds(*overrides)
    require(arguments.top >= 1, f"--top must be at least 1, not {arguments.top}")
    require(
        not (output and is_image(output)),
        f"-o names a file for the rows, not an image such as {output}; explanations go to "
        "--explain-dir",
    )
    is_taken = output and output.is_file() and not arguments.overwrite
    require(not is_taken, f"{output} exists: name a new file, or add --overwrite")
    require(
        any(not os.path.isdir(p) or any(iter_image_files(Path(p), 1)) for p in arguments.images),
        f"there is no image in {', '.join(arguments.images)}",
    )
    format = arguments.format or _infer_format(output)
    explain_dir = arguments.explain_dir or (Path("explanations") if arguments.explain else None)

    options.load_host(arguments)
    configure_allocator()
    suppress_pillow_warnings()
    model = load_model(path, arguments.backbone)
    if not model.metadata.familiarity:
        print_note("this run stores no shots, so an image of no class is unsure only if ambiguous")
    thresholds = model.metadata.thresholds.replace_thresholds(*overrides)
    predictions = classify_images(model, arguments.images, thresholds, arguments.top, explain_dir)
    counts: Counter[str] = Counter()
    with _open_output(output, format) as stream:
        counted = _count_outcomes(predictions, counts)
        write_predictions(counted, format, stream, model.metadata.labels, arguments.top)
    if explain_dir and counts["read"]:
        print_note(f"the explanations are in {explain_dir}")
    failure_count = counts["failed"]
    require(not failure_count, f"{failure_count:,} of {counts.total():,} images could not be read")


def print_note(text: str) -> None:
    print(f"aptune: note: {escape_unprintable(text)}", file=sys.stderr)


def _infer_format(output: Path | None) -> str:
    suffix = output.suffix[1:].lower() if output else ""
    require(
        suffix not in _UNSUPPORTED,
        f"predict writes no .{suffix} files: end the name in .csv, which spreadsheets open, or in "
        ".tsv, .json, .jsonl or .txt",
    )
    return _FORMATS_BY_SUFFIX.get(suffix, "table")


def _count_outcomes(rows: Iterable[Prediction], counts: Counter[str]) -> Iterator[Prediction]:
    for row in rows:
        counts["failed" if row.error else "read"] += 1
        yield row


def _open_output(path: Path | None, format: str) -> AbstractContextManager[TextIO]:
    if path is None:
        return nullcontext(sys.stdout)
    path.parent.mkdir(parents=True, exist_ok=True)
    # Without a byte order mark, Excel reads a CSV in the system's legacy code page.
    encoding = "utf-8-sig" if format in DELIMITERS else "utf-8"
    return path.open("w", encoding=encoding, errors="backslashreplace")

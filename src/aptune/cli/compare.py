"""`aptune compare`: one table from any tree of CoOp-format logs."""

import argparse
import gc
import sys
from collections.abc import Sequence
from pathlib import Path

from aptune.cli import COMMANDS
from aptune.compare.grouping import compare_runs
from aptune.compare.log_discovery import read_tree
from aptune.compare.tables import FORMATS, format_comparison, format_runs
from aptune.errors import require
lazy from aptune.compare.plots import save_plot
lazy from aptune.compare.published import add_published


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("aptune compare", description=COMMANDS["compare"])
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="directories to search, or log files")
    add("--format", choices=FORMATS, type=str.lower, default="terminal", help="default: terminal")
    add("--published", action="store_true", help="add the published accuracy and the difference")
    add("--runs", action="store_true", help="list each run instead of the table")
    text = "plot accuracy against shots (default: compare.png)"
    add("--plot", nargs="?", const="compare.png", type=Path, metavar="FILE", help=text)
    text = "the seeds that every row should have (default: those of the other rows)"
    add("--seeds", nargs="+", type=int, default=(), metavar="SEED", help=text)
    text = "average over this setting, such as a fork's run label; takes * and may be repeated"
    add("--ignore", action="append", default=[], metavar="KEY", help=text)
    arguments = parser.parse_intermixed_args(argv)
    if arguments.runs:
        has_table_flags = arguments.published or arguments.seeds or arguments.ignore
        require(not has_table_flags, "--runs cannot be used with --published, --seeds or --ignore")
    return arguments


def main(argv: Sequence[str]) -> None:
    arguments = _parse_arguments(argv)
    gc.disable()  # parsing allocates many small objects and no cycles
    try:
        print(_build_output(arguments), flush=True)
    finally:
        gc.enable()


def _build_output(arguments: argparse.Namespace) -> str:
    tree = read_tree(arguments.paths)
    if arguments.plot or not arguments.runs:
        comparison = compare_runs(tree, set(arguments.seeds), arguments.ignore)
    if arguments.published:
        add_published(comparison.rows)
    if arguments.plot:
        save_plot(comparison.rows, arguments.plot)
        print(f"Plot saved to {arguments.plot}", file=sys.stderr)
    if arguments.runs:
        return format_runs(tree.runs, arguments.format)
    if arguments.format == "csv" and comparison.notes:
        print(*comparison.notes, sep="\n", file=sys.stderr)
    return format_comparison(comparison, arguments.format, arguments.published)

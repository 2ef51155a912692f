"""`aptune report`: one HTML page of plots for the runs under a list of paths."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from aptune.cli import COMMANDS
from aptune.errors import require
from aptune.progress import show_progress
lazy from aptune.report.page import write_report


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("aptune report", description=COMMANDS["report"])
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="run directories, or their ancestors")
    add("--output", type=Path, default=Path("report"), metavar="DIR", help="default: report")
    text = "the number of experiments that get their own section (default: %(default)s)"
    add("--details", type=int, default=6, metavar="N", help=text)
    arguments = parser.parse_intermixed_args(argv)
    require(arguments.details >= 0, f"--details must be at least 0, not {arguments.details}")
    output_directory = arguments.output.expanduser()
    page = write_report(arguments.paths, output_directory, arguments.details, show_progress)
    print(f"Report saved to {page}")

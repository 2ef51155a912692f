"""Flags that several commands share."""

import argparse
import os
from itertools import takewhile
from pathlib import Path

from aptune.errors import require
lazy from aptune.experiments.ood import OODDataset
lazy from aptune.third_party.host import load_checkout

_ENVIRONMENT_FLAGS = {
    "--data": ("DATA", "data", "the directory that holds the datasets"),
    "--output": ("OUTPUT", "output", "the directory for the runs"),
    "--source": ("SOURCE", "imagenet", "the dataset that a transfer model was trained on"),
}


def add_from_environment(parser: argparse.ArgumentParser, *flags: str) -> None:
    """Add `flags` whose defaults come from environment variables."""
    for flag in flags:
        variable, default, text = _ENVIRONMENT_FLAGS[flag]
        text += f" (default: ${variable}, or {default})"
        parser.add_argument(flag, default=os.environ.get(variable) or default, help=text)


def add_seeds(parser: argparse.ArgumentParser) -> None:
    seeds, text = [os.environ.get("SEEDS") or "1 2 3"], "default: $SEEDS, or 1 2 3"
    parser.add_argument("--seeds", nargs="+", default=seeds, metavar="SEED", help=text)


def parse_integers(
    flag: str, values: list[str], minimum: int, opts: list[str] | None = None
) -> list[int]:
    """Return the distinct integers in `values`; move KEY VALUE pairs after them to `opts`."""
    if opts is not None:
        count = 1 + len(list(takewhile(lambda value: not value[:1].isalpha(), values[1:])))
        opts += values[count:]
        values = values[:count]
    parts = " ".join(values).replace(",", " ").split()
    require(
        parts and all(part.isdecimal() and int(part) >= minimum for part in parts),
        f"{flag} must be at least {minimum} and whole, not {' '.join(values)}",
    )
    return list(dict.fromkeys(map(int, parts)))


def add_thresholds(parser: argparse.ArgumentParser) -> None:
    for flag, score in (("--threshold", "top probability"), ("--min-familiarity", "familiarity")):
        text = f"abstain below this {score}, from 0 to 1 (default: what fit finds)"
        parser.add_argument(flag, type=float, metavar="P", help=text)


def add_force(parser: argparse.ArgumentParser) -> None:
    text = "rerun from the start; the displaced run is kept in .previous"
    parser.add_argument("--force", action="store_true", help=text)


def add_import(parser: argparse.ArgumentParser) -> None:
    """Add --import to the help. `aptune.cli.main` consumes it before any command sees it."""
    text = "a Python file or module that registers your own methods; may be repeated"
    parser.add_argument("--import", default=argparse.SUPPRESS, metavar="FILE_OR_MODULE", help=text)


def add_extensions(parser: argparse.ArgumentParser) -> None:
    text = "a CoOp checkout whose datasets and configs come first"
    parser.add_argument("--host", type=Path, help=text)
    add_import(parser)


def load_host(arguments: argparse.Namespace) -> None:
    if arguments.host:
        load_checkout(arguments.host)


def add_ood_dataset(parser: argparse.ArgumentParser, default: str = "") -> None:
    add, text = parser.add_argument, "the out-of-distribution images"
    if default:
        text += f" (default: {default})"
    add("--against", required=not default, metavar="DATASET_OR_DIR", help=text)
    add("--exclude", nargs="+", default=[], metavar="CLASS", help="classes of those to drop")
    add("--keep-overlap", action="store_true", help="keep classes that overlap the model's")


def build_ood_dataset(arguments: argparse.Namespace) -> OODDataset:
    return OODDataset(arguments.against, arguments.exclude, arguments.keep_overlap, arguments.host)

"""`aptune data list`, `get` and `check`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from tabulate import tabulate

from aptune.cli import COMMANDS, options
from aptune.datasets import catalog
from aptune.datasets.installation import install_dataset
from aptune.datasets.spec import Location
from aptune.datasets.validation import check_dataset, find_unofficial_splits
from aptune.errors import AptuneError, require
from aptune.progress import show_progress


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("aptune data", description=COMMANDS["data"])
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="list the datasets, their status and how to get them")
    get = commands.add_parser("get", help="download datasets, or their missing files")
    get.add_argument("datasets", nargs="+", metavar="DATASET")
    check = commands.add_parser("check", help="list every missing and unreadable file")
    check.add_argument("datasets", nargs="*", metavar="DATASET", help="default: all installed")
    for command in commands.choices.values():
        options.add_from_environment(command, "--data")
    return parser


def main(argv: Sequence[str]) -> None:
    arguments = _build_parser().parse_args(argv)
    root = Path(arguments.data).expanduser().absolute()
    require(root.is_dir() or not root.exists(), f"the data directory {root} is a file")
    known = [Location(spec, root) for spec in catalog.SPECS.values()]
    if arguments.command == "list":
        table = tabulate(map(_format_row, known), ("Name", "Directory", "Status", "Source"))
        print(f"Data directory: {root}\n\n{table}")
        return
    specs = dict.fromkeys(map(catalog.get_spec, arguments.datasets))
    locations = [Location(spec, root) for spec in specs]
    if arguments.command == "get":
        _install_datasets(locations)
        return
    locations = locations or [loc for loc in known if loc.spec.resources and loc.path.exists()]
    require(locations, f"there is no dataset in {root}: `aptune data list` shows what to get")
    _check_datasets(locations)


def print_status(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _format_row(location: Location) -> tuple[str, ...]:
    spec, status, source = location.spec, "present", "download"
    if missing := location.list_missing_paths():
        status = f"lacks {', '.join(missing)}" if location.path.exists() else "missing"
    if not spec.resources:
        source = "comes with scikit-learn"
    elif not all(resource.urls for resource in spec.resources):
        source = "manual: `get` gives the steps"
    return spec.config, spec.directory, status, source


def _install_datasets(locations: Sequence[Location]) -> None:
    failures = []
    for location in locations:
        try:
            is_new = install_dataset(location, show_progress, print_status)
            status = "ready" if is_new else "already installed"
            print(f"{location.spec.config}: {status}, {_count_images(location):,} images")
        except AptuneError as error:  # continue with the next dataset
            failures.append(str(error))
    require(not failures, "\n".join(failures))


def _count_images(location: Location) -> int:
    try:
        dataset = catalog.load_dataset(location.spec.name, location.root)
    except AptuneError as error:
        raise AptuneError(
            f"{error}. `get` replaces no file: see `aptune data check {location.spec.config}`, or "
            f"move {location.path} away and run `get` again"
        ) from error
    return len({item.impath for item in dataset.all_items})


def _check_datasets(locations: Sequence[Location]) -> None:
    invalid = []
    for location in locations:
        name = location.spec.config
        count, errors = check_dataset(location, show_progress)
        notes = [
            f"note: {path} is not the published split, so results are not comparable with "
            f"published ones. Move it away and run `aptune data get {name}`"
            for path in find_unofficial_splits(location)
        ]
        summary = f"{name}: {count:,} images, {len(errors):,} error(s)"
        print(*errors, *notes, summary, sep="\n", flush=True)
        if errors:
            invalid.append(name)
    require(not invalid, f"missing or unreadable files in {', '.join(invalid)}")

"""`aptune run`: a benchmark protocol over several seeds."""

import argparse
import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from aptune import configs
from aptune.cli import COMMANDS, options
from aptune.errors import AptuneError, require
from aptune.progress import show_progress
from aptune.runs.summary import format_summary
lazy from aptune.cli.data import print_status
lazy from aptune.configs.merging import parse_pairs
lazy from aptune.datasets import catalog, installation
lazy from aptune.datasets.spec import Location
lazy from aptune.experiments.protocols import Benchmark
lazy from aptune.report.page import write_report
lazy from aptune.runs.config import read_config_file

#: The protocols that end with a report.
REPORTED_PROTOCOLS = ("calibration", "ood")
_BASE2NEW_PROTOCOLS = ("base2new", "base2new_train", "base2new_test")
PROTOCOLS = ("fewshot", *_BASE2NEW_PROTOCOLS, "transfer", *REPORTED_PROTOCOLS)
#: The targets of CoOp's two transfer benchmarks.
DATASET_GROUPS = {
    "cross-dataset": (
        *("caltech101", "oxford_pets", "stanford_cars", "oxford_flowers", "food101"),
        *("fgvc_aircraft", "sun397", "dtd", "eurosat", "ucf101"),
    ),
    "domain-shift": ("imagenetv2", "imagenet_sketch", "imagenet_a", "imagenet_r"),
}
DEFAULT_OOD_DATASET = "caltech101"
SHOTS_HELP = "images per class (default: 16; for calibration, 1 2 4 8 16)"
KEY_PATTERN = re.compile(r"[A-Z_]+(\.[A-Z_0-9]+)+")
# Set as config values, these would contradict the names of the run directories.
_FLAGS_BY_KEY = {
    "DATASET.NAME": "the DATASET argument",
    "DATASET.NUM_SHOTS": "--shots",
    "OUTPUT_DIR": "--output",
    "RESUME": "the same command, which resumes by itself,",
    "SEED": "--seeds",
    "TRAINER.NAME": "--trainer",
}


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("aptune run", description=COMMANDS["run"])
    add, groups = parser.add_argument, ", ".join(DATASET_GROUPS)
    add("dataset", help=f"such as caltech101, or your own data; or a group: {groups}")
    add("--shots", nargs="+", metavar="N", help=SHOTS_HELP)
    add("--trainer", default="APT", help="default: APT")
    add("--protocol", choices=PROTOCOLS, default=PROTOCOLS[0], help="default: fewshot")
    add("--config", default="", help="a config's name or a YAML file (default: the trainer's own)")
    add("--backbone", default="", help="in place of the config's")
    options.add_seeds(parser)
    options.add_from_environment(parser, "--data", "--output", "--source")
    options.add_ood_dataset(parser, DEFAULT_OOD_DATASET)
    options.add_force(parser)
    options.add_extensions(parser)
    add("opts", nargs="*", metavar="KEY VALUE", help="config values, such as OPTIM.LR 0.002")
    return parser.parse_intermixed_args(argv)


def download_if_missing(dataset: str, arguments: argparse.Namespace, opts: Sequence[str]) -> None:
    try:
        file = configs.find_dataset_config(dataset, arguments.host)
    except AptuneError:  # a custom dataset, or a directory of OOD images
        return
    # By the name in the file, since a host's config may describe a dataset of its own.
    if spec := catalog.find_spec(str(read_config_file(file).get("DATASET.NAME"))):
        root = Path(parse_pairs(opts).get("DATASET.ROOT", arguments.data)).expanduser().absolute()
        installation.install_if_missing(Location(spec, root), show_progress, print_status)


def resolve_plus_config(trainer: str, config: str) -> tuple[str, str]:
    """Return the trainer and config, where the config `plus` lets APT's scripts run APTPlus."""
    return ("APTPlus", "") if (trainer, config) == ("APT", "plus") else (trainer, config)


def parse_shots(
    protocol: str, values: list[str] | None, opts: list[str] | None = None
) -> list[int]:
    default = "1 2 4 8 16" if protocol == "calibration" else "16"
    return options.parse_integers("--shots", values or [default], 1, opts)


def validate_arguments(
    arguments: argparse.Namespace, protocols: Sequence[str], keys: Sequence[str]
) -> None:
    """Refuse flags and config `keys` that do not apply, and fill in `--against`."""
    require(
        "ood" in protocols
        or not (arguments.against or arguments.exclude or arguments.keep_overlap),
        "--against, --exclude and --keep-overlap need --protocol ood",
    )
    if arguments.against is None:
        arguments.against = DEFAULT_OOD_DATASET
    for key in keys:
        require(key not in _FLAGS_BY_KEY, f"use {_FLAGS_BY_KEY.get(key)} in place of {key}")


def write_protocol_report(runs: Sequence[Path], directory: Path) -> str:
    """Write the report on `runs`, and return the line that announces it."""
    return f"Report saved to {write_report(list(map(str, runs)), directory, 1, show_progress)}"


def main(argv: Sequence[str]) -> None:
    arguments = _parse_arguments(argv)
    opts, protocol = list(arguments.opts), arguments.protocol
    arguments.trainer, arguments.config = resolve_plus_config(arguments.trainer, arguments.config)
    shots = parse_shots(protocol, arguments.shots, opts)
    seeds = options.parse_integers("--seeds", arguments.seeds, 0, opts)
    classes = list(takewhile(lambda value: not KEY_PATTERN.fullmatch(value), arguments.exclude))
    opts += arguments.exclude[len(classes) :]
    arguments.exclude = classes
    validate_arguments(arguments, [protocol], opts[::2])
    datasets = DATASET_GROUPS.get(arguments.dataset, (arguments.dataset,))
    configs.find_dataset_source(datasets[0], arguments.host)  # fail before the slow imports

    options.load_host(arguments)
    names = ("trainer", "data", "config", "backbone", "source", "host", "force")
    settings = {"opts": opts, **{name: getattr(arguments, name) for name in names}}
    settings.update(output=Path(arguments.output), ood_dataset=options.build_ood_dataset(arguments))
    lines = []
    for dataset in datasets:
        benchmarks = [Benchmark(dataset, n, **settings).select_revision(protocol) for n in shots]
        benchmarks[0].get_directory("fewshot", seeds[0])  # a bad config must cost no download
        download_if_missing(dataset, arguments, opts)
        if protocol == "ood":
            download_if_missing(arguments.against, arguments, opts)
        for benchmark in benchmarks:
            selected = benchmark.select_seeds(seeds)
            results = {seed: benchmark.run_protocol(protocol, seed) for seed in selected}
            count = benchmark.shots if benchmark.learns else 0
            lines.append(f"== {arguments.trainer}, {protocol}, {dataset}, {count} shots")
            lines += format_summary(results)
        if protocol in REPORTED_PROTOCOLS:
            runs = [each.get_directory("fewshot", seed) for each in benchmarks for seed in seeds]
            lines.append(write_protocol_report(runs, benchmarks[-1].get_report_directory(protocol)))
    print("\n".join(lines))

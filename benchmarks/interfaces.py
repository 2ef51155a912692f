"""Every feature through every interface, on a small and a large input, beside its baseline."""

import shutil
import sys
from argparse import Namespace
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from tabulate import tabulate

from aptune.datasets.catalog import load_dataset
from support.commands import OUTPUT, Feature, iter_features
from support.runner import BASELINES, make_parser, run_benchmark, time_command
from support.workload import SIZES, Workload

INTERFACES = ("command", "script", "Python", "host")

parser = make_parser(__doc__)
parser.add_argument("--dataset", default="oxford_flowers", help="the image source; 100 classes")
parser.add_argument("--backbone", default="ViT-B/32", help="one of CoOp's names")
parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
parser.add_argument("--only", nargs="+", metavar="FEATURE", help="as the table names them")
parser.add_argument("--host", type=Path, help="a CoOp checkout")
parser.add_argument("--dassl", default="", help="the PYTHONPATH that gives that checkout its Dassl")


@cache
def time_open_clip(workload: Workload) -> tuple[float, float]:
    """Return the seconds of open_clip's start-up, and per image."""
    inputs = workload.backbone, workload.root / "images.txt", *workload.classnames
    seconds, stdout = time_command([*BASELINES, "classify_images", *inputs])
    return seconds - float(stdout), float(stdout) / workload.image_count


def time_baseline(workload: Workload, feature: Feature) -> float:
    if not isinstance(feature.baseline, int):
        return time_command([*BASELINES, *feature.baseline])[0]
    startup_seconds, image_seconds = time_open_clip(workload)
    return startup_seconds + image_seconds * feature.baseline


def time_feature(workload: Workload, feature: Feature, host: Path | None, dassl: str) -> list[Any]:
    """Return the feature's table row. Each command is a new process; the first fills the cache."""

    def time_interface(interface: str, command: Sequence[Any]) -> float:
        output = workload.get_output(feature.name, interface)
        env = {"DATA": workload.data, "OUTPUT": output, "SEEDS": 1}
        env["APTUNE_CACHE"] = workload.root / "caches" / feature.name
        if interface == "host" and dassl:
            env["PYTHONPATH"] = dassl
        if feature.extends_dependency:
            shutil.copytree(workload.get_output(feature.dependency), output)
        command = [output if argument == OUTPUT else argument for argument in command]
        return time_command(command, host if interface == "host" else workload.root, **env)[0]

    baseline, commands = time_baseline(workload, feature), feature.commands
    cold = time_interface("empty cache", commands["command"])
    warm = {n: time_interface(n, commands[n]) for n in commands if host or n != "host"}
    row = [feature.name, baseline, cold, cold / baseline, *map(warm.get, INTERFACES)]
    print(tabulate([row], tablefmt="plain", floatfmt=".2f"), file=sys.stderr)
    return row


def measure_interfaces(arguments: Namespace, scratch: Path) -> None:
    source, tables = load_dataset(arguments.dataset, arguments.data), []
    for size in arguments.sizes:
        workload = Workload(scratch / size, SIZES[size], arguments.backbone, source)
        host = arguments.host and shutil.copytree(arguments.host, workload.root / "host")
        features = list(iter_features(workload, host))
        if names := arguments.only:
            dependencies = [feature.dependency for feature in features if feature.name in names]
            features = [feature for feature in features if feature.name in names + dependencies]
        rows = [time_feature(workload, feature, host, arguments.dassl) for feature in features]
        headers = [size.title(), "Baseline", "Empty cache", "Ratio", *INTERFACES]
        tables.append(tabulate(rows, headers, "github", floatfmt=".2f"))
    print(f"Seconds with {arguments.backbone}", *tables, sep="\n\n")


if __name__ == "__main__":
    run_benchmark(measure_interfaces, parser)

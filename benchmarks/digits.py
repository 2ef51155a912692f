"""A user's first run: APT on digits, three seeds, an empty feature cache, beside zero-shot CLIP."""

import json
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

from support.runner import APTUNE, Target, make_parser, measure_script, run_benchmark, time_command


def read_mean_accuracy(output: Path) -> float:
    return mean(json.loads(path.read_text())["accuracy"] for path in output.rglob("metrics.json"))


def measure_first_run(arguments: Namespace, scratch: Path) -> Iterator[Target]:
    apt, zero_shot, cache = scratch / "apt", scratch / "zeroshot", scratch / "cache"
    env = {"OUTPUT": apt, "APTUNE_CACHE": cache, "SEEDS": "1 2 3"}
    cost = measure_script("apt/main.sh", "digits", 16, **env)
    command = [*APTUNE, "run", "digits", "--trainer", "ZeroshotCLIP", "--output", zero_shot]
    time_command(command, APTUNE_CACHE=cache)
    print(f"\nAPT {read_mean_accuracy(apt):.1f}%, zero-shot {read_mean_accuracy(zero_shot):.1f}%")
    yield Target("Minutes", cost.seconds / 60, maximum=10)


if __name__ == "__main__":
    run_benchmark(measure_first_run, make_parser(__doc__, reads_datasets=False), cpu_only=True)

"""APTPlus's seeds on Caltech101, against encoding a seed's images once, on the CPU."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from aptune.datasets.catalog import load_dataset
from support.encoder import list_views, time_encoding
from support.runner import Target, make_parser, measure_script, run_benchmark, run_isolated


def measure_seed(arguments: Namespace, scratch: Path) -> Iterator[Target]:
    views = list_views(load_dataset("caltech101", arguments.data, shots=16, seed=1).all_items)
    baseline = run_isolated(time_encoding, views)
    env = {"DATA": arguments.data, "SEEDS": 1, "APTUNE_CACHE": scratch / "cache"}
    # The same seed in another output directory does all the work of a new seed except encoding.
    cold, warm = (
        measure_script("apt/main.sh", "caltech101", 16, "plus", OUTPUT=scratch / name, **env)
        for name in ("output", "again")
    )
    print(f"\nEncoding {len(views):,} images once: {baseline:.0f} s")
    print(f"A seed: {cold.seconds:.0f} s with an empty cache, {warm.seconds:.1f} s with a full one")
    print(f"Peak memory: {cold.peak_gib:.2f} GiB")
    yield Target("Empty feature cache / encoding", cold.seconds / baseline, maximum=2)
    yield Target("Full feature cache / encoding", warm.seconds / baseline, maximum=0.3)


if __name__ == "__main__":
    run_benchmark(measure_seed, make_parser(__doc__), cpu_only=True)

"""One APT seed on Caltech101 from an empty feature cache, against CoOp's 200 epochs, on the CPU."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from aptune.datasets.catalog import load_dataset
from support.runner import Target, make_parser, measure_script, run_benchmark, run_isolated
from support.stock_coop import BATCH_SIZE, EPOCHS, measure_step


def measure_seed(arguments: Namespace, scratch: Path) -> Iterator[Target]:
    dataset = load_dataset("caltech101", arguments.data, shots=16, seed=1)
    env = {"DATA": arguments.data, "OUTPUT": scratch / "output", "APTUNE_CACHE": scratch / "cache"}
    # Stock CoOp neither calibrates nor samples dropout.
    opts = ["APTUNE.VAL_SHOTS", 0, "APTUNE.MC_PASSES", 0]
    # A machine's speed drifts, so the baseline is timed before and after, and the faster counts.
    step = run_isolated(measure_step, dataset.classnames)
    apt = measure_script("apt/main.sh", "caltech101", 16, *opts, SEEDS=1, **env)
    step = min(step, run_isolated(measure_step, dataset.classnames))
    coop = step.seconds * EPOCHS * (len(dataset.train_x) // BATCH_SIZE)
    print(f"\nCoOp: {step.seconds:.2f} s a step, so {coop / 3600:.1f} h; {step.peak_gib:.1f} GiB")
    print(f"APT:  {apt.seconds / 60:.1f} min from start to result; {apt.peak_gib:.2f} GiB")
    print("The ratio compares two methods' default schedules on a CPU, not one method run twice.")
    yield Target("Speedup", coop / apt.seconds, minimum=100)
    yield Target("Peak GiB, without mapped cache files", apt.peak_gib, maximum=4)


if __name__ == "__main__":
    run_benchmark(measure_seed, make_parser(__doc__), cpu_only=True)

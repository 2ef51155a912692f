"""A training step of our CoOp and CoCoOp against the stock procedure: Caltech101, ViT-B/16, CPU."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from aptune.datasets.catalog import load_dataset
from support.runner import Target, make_parser, run_benchmark, run_isolated, time_call
from support.stock_coop import measure_step
from support.trainers import build_trainer

#: Each trainer's config and minimum speedup.
CASES = {"CoOp": ("vit_b16", 10), "CoCoOp": ("vit_b16_c4_ep10_batch1_ctxv1", 3)}


def time_step(data: Path, name: str, view_count: int) -> float:
    """Return the seconds of a step with its batch loading: cached, or fresh crops for 0 views."""
    values = {"DATASET.NUM_SHOTS": 1, "APTUNE.VIEWS": view_count}
    trainer = build_trainer(name, CASES[name][0], "caltech101", values, root=str(data), seed=1)
    loader = trainer.train_loader_x
    loader.prepare_epochs(range(1), "")
    epoch_count = 10 if view_count and loader.batch_size > 1 else 1

    def run_epochs() -> None:
        for _ in range(epoch_count):
            for batch in loader:
                trainer.forward_backward(batch)

    trainer.forward_backward(next(iter(loader)))  # warm-up
    return time_call(run_epochs) / (epoch_count * len(loader))


def measure_steps(arguments: Namespace, scratch: Path) -> Iterator[Target]:
    classnames = load_dataset("caltech101", arguments.data).classnames
    for name, (_, minimum) in CASES.items():
        baseline = run_isolated(measure_step, classnames, name == "CoCoOp").seconds
        cached, fresh = (run_isolated(time_step, arguments.data, name, count) for count in (1, 0))
        print(f"{name}: stock {baseline:.2f} s, cached {cached:.3f} s, fresh crops {fresh:.3f} s")
        print(f"{name} with fresh crops, speedup: {baseline / fresh:.1f}")
        yield Target(f"{name} from the feature cache, speedup", baseline / cached, minimum=minimum)


if __name__ == "__main__":
    run_benchmark(measure_steps, make_parser(__doc__), cpu_only=True)

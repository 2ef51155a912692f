"""What the default config's two deviations from `paper` cost: each alone, and both together."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np
from tabulate import tabulate

from aptune.datasets.catalog import load_dataset
from aptune.datasets.items import Item
from aptune.engine.loaders import DEFAULT_VIEWS, Batch, Loader
from aptune.engine.loop import Loop, StepMetrics
from aptune.metrics.scores import compute_metrics
from aptune.progress import show_progress
from aptune.trainers import BankTrainer
from support.runner import Target, make_parser, run_benchmark
from support.trainers import build_trainer

SEEDS, NORMS, BIN_COUNT = (1, 2, 3), ("post", "pre"), 15

parser = make_parser(__doc__)
parser.add_argument("--dataset", default="eurosat")
parser.add_argument("--shots", type=int, default=16)
parser.add_argument("--backbone", default="ViT-B/32")
parser.add_argument("--views", type=int, nargs="*", default=[], help="further view counts to try")


def build_apt(arguments: Namespace, seed: int, norm: str, views: int) -> BankTrainer:
    values = {"DATASET.NUM_SHOTS": arguments.shots, "TRAINER.APT.NORM": norm, "APTUNE.VIEWS": views}
    flags = {"root": str(arguments.data), "seed": seed, "backbone": arguments.backbone}
    return build_trainer("APT", "paper", arguments.dataset, values, **flags)


def train_pair(first: BankTrainer, second: BankTrainer) -> None:
    """Train both on the same batches, since encoding fresh crops is nearly all of the cost."""

    def run_step(batch: Batch) -> StepMetrics:
        second.optim.param_groups[0]["lr"] = first.optim.param_groups[0]["lr"]
        return {"loss": sum(trainer.forward_backward(batch)["loss"] for trainer in (first, second))}

    loader, schedule = first.train_loader_x, first.image_run.settings.schedule
    loader.prepare_epochs(range(schedule.epochs), "Encoding train views", show_progress)
    Loop(first.model, first.optim, loader, schedule, run_step, progress=show_progress).run_epochs()


def evaluate_items(trainer: BankTrainer, items: list[Item]) -> list[float]:
    """Return the accuracy and the ECE."""
    loader = Loader.from_items(trainer.dm.store, items)
    loader.prepare_features("Encoding", show_progress)
    metrics = compute_metrics(trainer.image_run.predict_loader(loader).scores, BIN_COUNT)
    return [metrics["accuracy"], metrics["ece"]]


def measure_deviations(arguments: Namespace, scratch: Path) -> Iterator[Target]:
    dataset, results = load_dataset(arguments.dataset, arguments.data), defaultdict(list)
    for views, seed in product(dict.fromkeys([DEFAULT_VIEWS, *arguments.views, 0]), SEEDS):
        trainers = [build_apt(arguments, seed, norm, views) for norm in NORMS]
        train_pair(*trainers)
        for norm, trainer in zip(NORMS, trainers):
            row = evaluate_items(trainer, dataset.val) + evaluate_items(trainer, dataset.test)
            results[norm, views].append(row)
            trainer.dm.store.close()
            print(f"{norm}-norm, {views} views, seed {seed}: {row}")
    rows = [
        [norm, views or "fresh", *(f"{np.mean(v):.1f} +- {np.std(v):.1f}" for v in zip(*seeds))]
        for (norm, views), seeds in sorted(results.items())
    ]
    print(f"\n{arguments.dataset}, {arguments.shots} shots, {arguments.backbone}, {BIN_COUNT} bins")
    print(tabulate(rows, ["norm", "views", "val accuracy", "val ECE", "test accuracy", "test ECE"]))
    for norm in NORMS:
        change = np.mean(results[norm, DEFAULT_VIEWS], 0) - np.mean(results[norm, 0], 0)
        yield Target(f"{norm}-norm: test accuracy lost to cached views", -change[2], maximum=1)
        yield Target(f"{norm}-norm: test ECE added by cached views", change[3], maximum=2)


if __name__ == "__main__":
    run_benchmark(measure_deviations, parser)

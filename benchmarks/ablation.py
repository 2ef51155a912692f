"""What each part of APTPlus adds, on the datasets' val splits."""

import random
from argparse import Namespace
from collections import defaultdict
from contextlib import closing
from itertools import product
from pathlib import Path

import numpy as np
import torch
from tabulate import tabulate

from aptune.cache.store import open_store
from aptune.datasets.catalog import get_spec, load_dataset
from aptune.datasets.items import Item
from aptune.engine.loaders import Loader
from aptune.engine.solver import gather_features
from aptune.methods import BuildContext
from aptune.methods.aptplus import COMPONENTS, APTPlus, APTPlusSettings
from aptune.metrics.scores import compute_metrics, compute_scores
from aptune.progress import show_progress
from support.runner import make_parser, run_benchmark

SEEDS, MIN_VAL_IMAGES = (1, 2, 3), 300
VARIANTS = {"nothing": APTPlusSettings()} | {p: APTPlusSettings(without=(p,)) for p in COMPONENTS}

parser = make_parser(__doc__)
parser.add_argument("--datasets", nargs="+", default=["caltech101", "oxford_flowers", "eurosat"])
parser.add_argument("--shots", type=int, nargs="+", default=[1, 16])
parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)


def select_val_items(name: str, data: Path) -> list[Item]:
    """Return the seeds' val shots, which runs have encoded, and more if those are too few."""
    items = [item for seed in SEEDS for item in load_dataset(name, data, 16, seed).val]
    if len(items) < MIN_VAL_IMAGES:
        full_val = load_dataset(name, data).val
        items += random.Random(0).sample(full_val, min(len(full_val), MIN_VAL_IMAGES))
    return list(dict.fromkeys(items))


@torch.no_grad()
def measure_ablations(arguments: Namespace, scratch: Path) -> None:
    results = defaultdict(list)
    with closing(open_store("ViT-B/16", APTPlus.outputs)) as store:
        for name in arguments.datasets:
            val_loader = Loader.from_items(store, select_val_items(name, arguments.data))
            (val,) = gather_features(val_loader, uses_mirror=False, progress=show_progress)
            for shots, seed in product(arguments.shots, arguments.seeds):
                dataset = load_dataset(name, arguments.data, shots, seed)
                loader = Loader.from_items(store, dataset.train_x)
                views = gather_features(loader, uses_mirror=True, progress=show_progress)
                task = store.encoder.backbone, dataset.classnames, get_spec(name).template
                for part, settings in VARIANTS.items():
                    model = APTPlus.build(BuildContext(*task, settings, {})).to(store.device)
                    labels = loader.labels.to(store.device)
                    model.fit(views if model.uses_mirror else views[:1], labels)
                    scores = compute_scores(model(val).cpu().numpy(), val_loader.labels.numpy())
                    metrics = compute_metrics(scores, 15)
                    results[part, shots, name].append([metrics["accuracy"], metrics["nll"]])

    def format_cell(part: str, shots: int, names: list[str]) -> str:
        ablated, full = (
            np.mean([results[each, shots, n] for n in names], (0, 1)) for each in (part, "nothing")
        )
        if part == "nothing":
            return "{:.2f} ({:.3f})".format(*full)
        return "{:+.2f} ({:+.3f})".format(*(ablated - full))

    print("\nVal accuracy (NLL), and the change without each part")
    for names in (arguments.datasets, *([name] for name in arguments.datasets)):
        rows = [[p, *(format_cell(p, shots, names) for shots in arguments.shots)] for p in VARIANTS]
        print(f"\n{', '.join(names)}\n{tabulate(rows, ['without', *arguments.shots], 'github')}")


if __name__ == "__main__":
    run_benchmark(measure_ablations, parser)

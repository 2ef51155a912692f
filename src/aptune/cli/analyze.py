"""`aptune analyze`: how far apart a dataset's classes lie in CLIP's feature space."""

import argparse
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

lazy import torch.nn.functional as F

from aptune.cli import COMMANDS, options
from aptune.datasets import catalog
from aptune.datasets.descriptions import read_descriptions
from aptune.errors import require
from aptune.io.files import write_json
from aptune.progress import show_progress
lazy from aptune.cache.store import open_store
lazy from aptune.engine.evaluation import compute_unit_features
lazy from aptune.engine.loaders import Loader
lazy from aptune.report import analysis

_SPLITS = {"train": "train_x", "val": "val", "test": "test"}


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("aptune analyze", description=COMMANDS["analyze"])
    add = parser.add_argument
    add("dataset", help="such as oxford_flowers")
    add("--prompts", type=Path, metavar="FILE", help="descriptive prompts, as CSV, TSV or JSON")
    add("--split", choices=_SPLITS, default="test", help="the images to use (default: test)")
    add("--backbone", default="ViT-B/16", help="default: ViT-B/16")
    add("--output", type=Path, metavar="DIR", help="default: analysis/DATASET")
    options.add_from_environment(parser, "--data")
    return parser.parse_args(argv)


def main(argv: Sequence[str]) -> None:
    arguments = _parse_arguments(argv)
    spec = catalog.get_spec(arguments.dataset)
    dataset = catalog.load_dataset(spec.name, Path(arguments.data))
    items, names = getattr(dataset, _SPLITS[arguments.split]), dataset.classnames
    require(items, f"{spec.name} has no {arguments.split} split")
    require(len(names) > 2, "t-SNE needs at least three classes")
    output = (arguments.output or Path("analysis", spec.config)).expanduser()
    require(not output.is_file(), f"{output} is a file: --output takes a directory")
    prompts = {"plain": [[spec.template.replace("{}", name.replace("_", " "))] for name in names]}
    if arguments.prompts:
        prompts["descriptive"] = read_descriptions(arguments.prompts.expanduser(), names)

    with closing(open_store(arguments.backbone, ["cls"])) as store:
        text_features = {}
        for kind, groups in prompts.items():
            features = store.encoder.backbone.encode_text([p for group in groups for p in group])
            unit_features, counts = F.normalize(features).cpu().numpy(), list(map(len, groups))
            text_features[kind] = analysis.compute_class_means(unit_features, counts)
        loader = Loader.from_items(store, items)
        image_features = compute_unit_features(loader, show_progress).cpu().numpy()
    variances = analysis.compute_variances(image_features, loader.labels.numpy(), text_features)
    print(f"{spec.name}, {len(items):,} {arguments.split} images, {arguments.backbone}")
    print(analysis.format_variance_table(variances))
    description = {"dataset": spec.name, "split": arguments.split, "backbone": arguments.backbone}
    write_json(output / "variances.json", {**description, **variances})
    analysis.save_tsne(text_features, names, output)
    print(f"Table and t-SNE saved in {output}")

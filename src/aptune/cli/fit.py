"""`aptune fit`: a classifier from a custom dataset."""

import argparse
import shlex
from collections import Counter
from collections.abc import Sequence

from tabulate import tabulate

from aptune.cli import COMMANDS, options
from aptune.cli.predict import print_note
from aptune.datasets import custom
from aptune.datasets.items import Dataset
from aptune.io.images import suppress_pillow_warnings
from aptune.io.tables import escape_unprintable
from aptune.progress import show_progress
from aptune.runs.directory import RunDirectory
lazy from aptune.backbone.hardware import configure_allocator
lazy from aptune.classifier import Classifier
lazy from aptune.configs.merging import parse_pairs
lazy from aptune.experiments.fit import FitSettings

_SETTINGS = ("trainer", "backbone", "config", "template", "shots", "seed")


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("aptune fit", description=COMMANDS["fit"])
    add = parser.add_argument
    text = "a directory per class, a CSV with columns path and label, or a CoOp split file"
    add("data", metavar="DATA", help=text)
    add("-o", "--output", metavar="RUN", help="the run directory")
    add("--overwrite", action="store_true", help="replace the run that is there")
    add("--force", action="store_true", dest="overwrite", help="the same as --overwrite")
    add("--check", action="store_true", help="only check the images and count them by class")
    add("--trainer", default="APTPlus", help="such as APT or CoOp (default: APTPlus)")
    add("--backbone", default="", help="default: ViT-B/16; ViT-B/32 is faster")
    add("--config", default="", help="a config's name or a YAML file (default: the trainer's own)")
    add("--template", default="", help="such as 'a photo of a {}, a type of bird.'")
    add("--shots", type=int, metavar="N", help="draw N images per class (default: all)")
    add("--seed", type=int, default=1, help="default: 1")
    options.add_thresholds(parser)
    options.add_extensions(parser)
    add("opts", nargs="*", default=[], metavar="KEY VALUE", help="config values: OPTIM.LR 0.002")
    arguments = parser.parse_intermixed_args(argv)
    if not (arguments.output or arguments.check):
        parser.error("name a run directory with -o")
    return arguments


def main(argv: Sequence[str]) -> None:
    arguments = _parse_arguments(argv)
    suppress_pillow_warnings()
    settings = {name: getattr(arguments, name) for name in _SETTINGS}

    def check_limits(dataset: Dataset) -> None:
        if not arguments.check:  # a bad listing has failed by now, before the slow imports
            options.load_host(arguments)
            settings["options"] = parse_pairs(arguments.opts)
            FitSettings(**settings).check_limits(dataset)

    if not arguments.check:
        RunDirectory(custom.make_absolute(arguments.output)).check_available(arguments.overwrite)
    # `Classifier.fit` loads the dataset again, but the images' check is cached.
    dataset = custom.load_dataset(custom.make_absolute(arguments.data), show_progress, check_limits)
    for note in dataset.notes:
        print_note(note)
    if arguments.check:
        print(_format_counts(dataset))
        return
    configure_allocator()
    thresholds = {"threshold": arguments.threshold, "min_familiarity": arguments.min_familiarity}
    model = Classifier(**settings, **thresholds, verbose=True)
    model.fit(arguments.data, output=arguments.output, overwrite=arguments.overwrite)
    print(f"Saved for: aptune predict {shlex.quote(arguments.output)} IMAGE_OR_DIR")
    print(model.summary())


def _format_counts(dataset: Dataset) -> str:
    splits = {"train": dataset.train_x, "val": dataset.val, "test": dataset.test}
    counts = {name: Counter(i.label for i in items) for name, items in splits.items() if items}
    rows = [
        [escape_unprintable(name), *(count[label] for count in counts.values())]
        for label, name in dataset.lab2cname.items()
    ]
    return tabulate(rows, ["class", *counts], disable_numparse=True)

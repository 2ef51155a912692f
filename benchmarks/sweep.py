"""A sweep of APTPlus over 5 shot counts and 3 seeds, against encoding its distinct views once."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from aptune.backbone.encoder import View
from aptune.backbone.views import MIRROR
from aptune.datasets.catalog import get_spec, load_dataset
from aptune.datasets.readers import find_split_file, read_split_json
from aptune.datasets.spec import Location
from support.encoder import list_views, time_encoding
from support.runner import APTUNE, Target, make_parser, run_benchmark, run_isolated, time_command

SHOTS, SEEDS = (1, 2, 4, 8, 16), (1, 2, 3)

parser = make_parser(__doc__)
parser.add_argument("--dataset", default="caltech101")
parser.add_argument("--backbone", default="ViT-B/16")
parser.add_argument("--classes", type=int, help="only so many classes")
parser.add_argument("--tests", type=int, help="only so many test images of each class")


def write_subset(arguments: Namespace, root: Path) -> Path:
    """Fill the data root `root` with the part that --classes and --tests select, and return it."""
    source = Location(get_spec(arguments.dataset), arguments.data.resolve())
    if source.spec.read is not read_split_json:
        sys.exit(f"{arguments.dataset} has no split file: omit --classes and --tests")
    split_file, directory = find_split_file(source), root / source.spec.directory
    splits = json.loads(split_file.read_text())
    labels = sorted({row[1] for row in splits["train"]})[: arguments.classes]
    for name, rows in splits.items():
        limit = arguments.tests if name == "test" else None
        splits[name] = [
            row for label in labels for row in [r for r in rows if r[1] == label][:limit]
        ]
    directory.mkdir(parents=True)
    for entry in filter(Path.is_dir, source.path.iterdir()):
        (directory / entry.name).symlink_to(entry)
    (directory / split_file.name).write_text(json.dumps(splits))
    return root


def list_distinct_views(name: str, data: Path) -> list[View]:
    """Return every run's center crops, and the mirror images of its shots."""
    items, mirrored = set(), set()
    for shots, seed in product(SHOTS, SEEDS):
        dataset = load_dataset(name, data, shots, seed)
        items.update(dataset.all_items)
        mirrored.update(dataset.train_x if get_spec(name).flips else ())
    views = {v.identity: v for v in list_views(list(items)) + list_views(list(mirrored), MIRROR)}
    return [views[identity] for identity in sorted(views)]


def measure_sweep(arguments: Namespace, scratch: Path) -> Iterator[Target]:
    is_subset = arguments.classes or arguments.tests
    data = write_subset(arguments, scratch / "data") if is_subset else arguments.data
    views = list_distinct_views(arguments.dataset, data)
    baseline = run_isolated(time_encoding, views, arguments.backbone)
    command = [*APTUNE, "sweep", arguments.dataset, "--data", data, "--output", scratch / "output"]
    command += ["--trainers", "APTPlus", "--backbones", arguments.backbone]
    command += ["--shots", *SHOTS, "--seeds", *SEEDS]
    first, repeat = (time_command(command, APTUNE_CACHE=scratch / "cache")[0] for _ in range(2))
    print(f"Encoding {len(views):,} views once: {baseline:.0f} s")
    print(f"The sweep: {first:.0f} s from an empty feature cache, {repeat:.0f} s when repeated")
    yield Target("Sweep / encoding", first / baseline, maximum=2)


if __name__ == "__main__":
    run_benchmark(measure_sweep, parser, cpu_only=True)

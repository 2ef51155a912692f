"""`aptune fit` and `aptune predict` on a custom dataset. It needs Caltech101 and Flowers."""

import csv
import json
import shutil
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import cycle, islice
from pathlib import Path
from statistics import mean
from tempfile import mkdtemp

lazy import numpy as np

from aptune.datasets.catalog import get_spec, load_dataset
from aptune.datasets.items import Item
from aptune.datasets.overlaps import find_overlapping_classes, normalize_classname
from aptune.datasets.sampling import group_by_label
from support import runner
from support.runner import APTUNE, BASELINES, Target, time_command
lazy from aptune import Classifier
lazy from aptune.cache.disk import FeatureCache
lazy from aptune.cache.store import FeatureStore
lazy from aptune.engine.loaders import Loader
lazy from aptune.inference.model import FittedModel
lazy from aptune.metrics.scores import compute_log_probabilities
lazy from aptune.runs.directory import RunDirectory


class Suite:
    def __init__(self, arguments: Namespace, scratch: Path) -> None:
        self.arguments, self.scratch, self.backbone = arguments, scratch, arguments.backbone
        self.run, self.csv_file = scratch / "run", scratch / "images.csv"
        self.caltech = load_dataset("caltech101", arguments.data)
        self.classnames = self.caltech.classnames[: arguments.classes]
        shots = select_shots(self.caltech.train_x, len(self.classnames), arguments.per_class)
        with self.csv_file.open("w", newline="", encoding="utf-8") as file:
            rows = [(item.impath, item.classname) for item in shots]
            csv.writer(file).writerows([("path", "label"), *rows])

    def measure_fit(self) -> Iterator[Target]:
        seconds, count = self._time_fit(), len(self.classnames) * self.arguments.per_class
        baseline, _ = time_command([*BASELINES, "encode_pixels", self.backbone, count])
        print(f"fit on {count} images: {seconds:.1f} s; start-up and encoding: {baseline:.1f} s")
        yield Target("fit / start-up and encoding", seconds / baseline, maximum=2)

    def measure_throughput(self) -> Iterator[Target]:
        count, directory = self.arguments.pictures, Path(mkdtemp(dir=self.scratch))
        for index, item in enumerate(islice(cycle(self.caltech.test), count)):
            shutil.copy(item.impath, directory / f"{index}.jpg")
        command = [*APTUNE, "predict", self._ensure_run(), directory, "--format", "jsonl"]
        seconds, _ = time_command(command)
        baseline = float(time_command([*BASELINES, "encode_pixels", self.backbone, count])[1])
        print(f"predict, start-up included: {count / seconds:.2f} images/s")
        print(f"The encoder, without start-up or decoding: {count / baseline:.2f} images/s")
        yield Target("predict, % of the encoder's rate", 100 * baseline / seconds, minimum=85)

    def measure_latency(self) -> Iterator[Target]:
        run, image = self._ensure_run(), self.caltech.test[0].impath
        list_file = self.scratch / "image.txt"
        list_file.write_text(image)
        zero_shot = [*BASELINES, "classify_images", self.backbone, list_file, *self.classnames]
        seconds, baseline = runner.measure_medians(
            self.arguments.repeats,
            lambda: time_command([*APTUNE, "predict", run, image])[0],
            lambda: time_command(zero_shot)[0],
        )
        print(f"predict on one image: {seconds:.1f} s; open_clip, zero-shot: {baseline:.1f} s")
        yield Target("predict / open_clip", seconds / baseline, maximum=1)

    def measure_help(self) -> Iterator[Target]:
        command = [*APTUNE, "--help"]
        (seconds,) = runner.measure_medians(
            self.arguments.repeats, lambda: time_command(command)[0]
        )
        yield Target("aptune --help, seconds", seconds, maximum=0.3)

    def measure_abstention(self) -> Iterator[Target]:
        """Fit on Flowers, with Caltech101's test images as OOD images."""
        class_count, limit = self.arguments.unsure_classes, self.arguments.unsure_pictures
        flowers = load_dataset("oxford_flowers", self.arguments.data, 16, 1)
        name = get_spec("oxford_flowers").name
        overlap = find_overlapping_classes(name, flowers.classnames, "Caltech101")
        ood = [i for i in self.caltech.test if normalize_classname(i.classname) not in overlap]
        test = [item for item in flowers.test if item.label < class_count]
        for shot_count in self.arguments.unsure_shots:
            shots = select_shots(flowers.train_x, class_count, shot_count)
            paths, labels = [item.impath for item in shots], [item.classname for item in shots]
            run = self.scratch / f"flowers{shot_count}"
            Classifier(backbone=self.backbone).fit(paths, labels, output=run)
            model = FittedModel.load(run)
            on_ood = [abstains for _, abstains in classify_items(model, ood[:limit])]
            on_correct = [a for is_correct, a in classify_items(model, test[:limit]) if is_correct]
            print(f"{shot_count} shots: {len(on_ood):,} OOD images, {len(on_correct):,} correct")
            yield Target("Abstentions on OOD images, %", 100 * mean(on_ood), minimum=90)
            yield Target("Abstentions on correct answers, %", 100 * mean(on_correct), maximum=10)

    def measure_consistency(self) -> Iterator[Target]:
        """Compare a benchmark run's stored probabilities with the command's and Python's."""
        output = self.scratch / "output"
        command = [*APTUNE, "run", self.csv_file, "--shots", 4, "--seeds", 1, "--output", output]
        command += ["--trainer", "APTPlus", "--backbone", self.backbone]
        time_command(command, APTUNE_CACHE=self.scratch / "cache")
        run = RunDirectory(next(output.rglob("run.json")).parent)
        temperature = (run.read_metrics() or {})["temperature"] or 1.0
        stored = np.exp(compute_log_probabilities(run.read_predictions().logits, temperature))
        lines = (run.path / "predictions.jsonl").read_text().splitlines()
        paths = [self.scratch / json.loads(line)["path"] for line in lines]
        _, stdout = time_command([*APTUNE, "predict", run.path, *paths, "--format", "jsonl"])
        printed = [json.loads(line)["probability"] for line in stdout.splitlines()]
        returned = Classifier.load(run.path).predict_proba(paths)
        difference = max(np.abs(returned - stored).max(), np.abs(printed - stored.max(1)).max())
        yield Target("Largest difference in probability", difference, maximum=1e-3)

    def _time_fit(self) -> float:
        flags = ["-o", self.run, "--backbone", self.backbone, "--overwrite"]
        cache = mkdtemp(dir=self.scratch)
        return time_command([*APTUNE, "fit", self.csv_file, *flags], APTUNE_CACHE=cache)[0]

    def _ensure_run(self) -> Path:
        if not self.run.exists():
            self._time_fit()
        return self.run


def select_shots(items: Sequence[Item], class_count: int, shot_count: int) -> list[Item]:
    groups = group_by_label(items)
    return [item for label in range(class_count) for item in groups[label][:shot_count]]


def classify_items(model: FittedModel, items: Sequence[Item]) -> list[tuple[bool, bool]]:
    """Return whether each answer is correct and whether the model abstains. Features are cached."""
    store = FeatureStore(model.encoder, FeatureCache.from_environment(), model.method.outputs)
    with closing(store):
        loader = Loader.from_items(store, [item._replace(is_custom=True) for item in items])
        loader.prepare_features("Encoding images")
        scores = [row for batch in loader for row in model.score_features(batch["img"])]
    labels, get_reason = model.metadata.labels, model.metadata.thresholds.get_abstention_reason
    return [
        (labels[p.argmax()] == item.classname, bool(get_reason(p.max(), familiarity)))
        for item, (p, familiarity) in zip(items, scores)
    ]


ROWS = {
    "fit": Suite.measure_fit,
    "many": Suite.measure_throughput,
    "one": Suite.measure_latency,
    "help": Suite.measure_help,
    "unsure": Suite.measure_abstention,
    "same": Suite.measure_consistency,
}
parser = runner.make_parser(__doc__)
parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
parser.add_argument("--backbone", default="ViT-B/16", help="one of CoOp's names")
parser.add_argument("--classes", type=int, default=10, help="the class count for fit")
parser.add_argument("--per-class", type=int, default=8, help="the images per class for fit")
parser.add_argument("--pictures", type=int, default=1000, help="the image count for predict")
parser.add_argument("--repeats", type=int, default=3, help="the rounds of the short timings")
parser.add_argument("--unsure-classes", type=int, default=20)
parser.add_argument("--unsure-shots", type=int, nargs="+", default=[16])
parser.add_argument("--unsure-pictures", type=int, help="a limit on test and on OOD images")


def measure_rows(arguments: Namespace, scratch: Path) -> Iterator[Target]:
    suite = Suite(arguments, scratch)
    for row in arguments.rows:
        yield from ROWS[row](suite)


if __name__ == "__main__":
    runner.run_benchmark(measure_rows, parser)

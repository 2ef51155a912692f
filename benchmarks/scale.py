"""Memory, time and disk at ImageNet's shape and at ten times Caltech101's, on the CPU, on Linux.

Each stage is an `aptune` command in a process of its own, on generated images and features.
"""

import json
import math
import os
import re
import shutil
import subprocess
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NamedTuple

from aptune import cli, configs
from support.runner import GIB, Target, make_parser, run_benchmark, run_isolated
lazy from support import stubs


class Shape(NamedTuple):
    """A dataset's total counts. It also has one val image for every four shots."""

    classes: int
    shots: int
    tests: int

    @property
    def image_count(self) -> int:
        return self.shots * 5 // 4 + self.tests

    @property
    def cap_gib(self) -> float:
        """The feature cache's cap, which lets it hold a similar fraction of every shape."""
        return self.shots / 8000


CALTECH, IMAGENET = Shape(100, 1600, 2465), Shape(1000, 16_000, 50_000)
TENFOLD = {"classes": Shape(1000, 1600, 2465), "images": Shape(100, 16_000, 24_650)}
NO_TEST = ("TEST.NO_TEST", True, "APTUNE.VAL_SHOTS", 0)


class Stage(NamedTuple):
    """The method runs on about `pair_count` (image, class) pairs, or on all if that is 0."""

    arguments: Sequence[Any]
    shape: Shape
    pair_count: int = 0
    has_similar_classes: bool = False


class Usage(NamedTuple):
    """CPU `seconds` and `growth_gib` exclude start-up. Stubbed work counts at the measured rate."""

    seconds: float
    peak_gib: float
    growth_gib: float
    note: str = ""
    cache_gib: float = 0.0


def read_memory_gib(field: str) -> float:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 2**20


def run_stage(stage: Stage, scratch: Path) -> Usage:
    """Run `stage` in this process, which must be a new one."""
    shape, log_file, samples = stage.shape, scratch / "stage.log", {}
    os.environ.update(APTUNE_CACHE=str(scratch / "cache"), APTUNE_CACHE_GIB=str(shape.cap_gib))
    if stage.arguments[0] == "report":
        import_module("aptune.report.page")
    else:
        for name in ("aptune.classifier", "scipy.interpolate", "scipy.optimize", "sklearn.metrics"):
            import_module(name)
        stubs.replace_towers(shape.classes, stage.has_similar_classes)
        if stage.pair_count:
            samples = stubs.sample_work(stage.pair_count // shape.classes, shape.image_count)
    startup_peak, resident = read_memory_gib("VmHWM"), read_memory_gib("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    start = time.process_time()
    with log_file.open("w") as log, redirect_stdout(log), redirect_stderr(log):
        status = cli.main(list(map(str, stage.arguments)))
    if status:
        raise RuntimeError(log_file.read_text()[-2000:])
    seconds, peak = time.process_time() - start, read_memory_gib("VmHWM")
    notes = [
        f"{work.done_count:,} of {work.done_count + work.stubbed_count:,} images {action} "
        f"at {work.done_seconds / work.done_count:.4f} s each"
        for action, work in samples.items()
        if work.done_count
    ]
    note = "; ".join([*notes, f"{seconds:.1f} s spent"]) if notes else ""
    seconds += sum(work.saved_seconds for work in samples.values())
    return Usage(seconds, max(startup_peak, peak), peak - resident, note)


class Suite:
    def __init__(self, scratch: Path, pair_count: int) -> None:
        self.scratch, self.pair_count, self.images = scratch, pair_count, scratch / "images"
        self.images.mkdir()

    def measure_imagenet(self) -> Iterator[Target]:
        train, run = self._build_training("APT", IMAGENET), self._get_run("APT", IMAGENET)
        commands = {
            "APT steps": [*train, *NO_TEST],
            # This finds the previous command's checkpoint, and only calibrates and tests.
            "MC dropout": [*train, "APTUNE.VAL_SHOTS", 2, "APTUNE.COVERAGE", 0.99],
            "OOD images": ["ood", run, "--against", self._link_images(5000), "--passes", 2],
        }
        for title, arguments in commands.items():
            yield from self._check_bounds(title, Stage(arguments, IMAGENET, self.pair_count, True))
        yield from self._check_bounds("The report", self._prepare_report(IMAGENET))

    def measure_imagenet_plus(self) -> Iterator[Target]:
        return self._check_bounds("aptune fit with APTPlus", self._prepare_fit(IMAGENET))

    def measure_growth(self) -> Iterator[Target]:
        yield from self._check_growth(
            "APT", lambda shape: Stage(self._build_training("APT", shape), shape, self.pair_count)
        )
        yield from self._check_growth("The report", self._prepare_report)

    def measure_growth_plus(self) -> Iterator[Target]:
        return self._check_growth("APTPlus", lambda s: Stage(self._build_training("APTPlus", s), s))

    def measure_others(self) -> Iterator[Target]:
        """Measure the other trainers. Learned prompts pass the real text tower, for one step."""
        few, many, pair_count = TENFOLD["classes"], IMAGENET._replace(tests=CALTECH.tests), 32_000
        specific = ("TRAINER.COOP.CSC", True, "OUTPUT_DIR", self._get_run("specific", few))
        coop = [*self._build_training("CoOp", few), *NO_TEST]
        cocoop = self._build_training("CoCoOp", few, "vit_b16_c4_ep10_batch1_ctxv1")
        stages = {
            "CoOp": Stage(coop, few, pair_count),
            "CoOp, class-specific": Stage([*coop, *specific], few, pair_count),
            "CoCoOp": Stage([*cocoop, *NO_TEST], few, pair_count),
            "APA": Stage(self._build_training("APA", few), few, 10 * pair_count),
            "LinearProbe": Stage(self._build_training("LinearProbe", few), few),
            "GDA": Stage(self._build_training("GDA", many), many),
        }
        for title, stage in stages.items():
            yield from self._check_bounds(title, stage)

    def measure_predict(self) -> Iterator[Target]:
        self._measure_stage("aptune fit", self._prepare_fit(CALTECH))
        predict = ["predict", self._get_run("fit", CALTECH), "--format", "jsonl"]
        few, many = (
            self._measure_stage(f"{n:,} images", Stage([*predict, self._link_images(n)], CALTECH))
            for n in (200, 20_000)
        )
        extra_mib = 1024 * (many.growth_gib - few.growth_gib)
        yield Target("predict, extra MiB for 100 times the images", extra_mib, maximum=50)

    def _check_bounds(self, title: str, stage: Stage) -> Iterator[Target]:
        usage = self._measure_stage(title, stage)
        yield Target("  Peak memory, GiB", usage.peak_gib, maximum=12)
        yield Target("  Cache, % of cap", 100 * usage.cache_gib / stage.shape.cap_gib, maximum=100)

    def _check_growth(self, title: str, make_stage: Callable[[Shape], Stage]) -> Iterator[Target]:
        base = self._measure_stage(f"{title}, Caltech101's shape", make_stage(CALTECH))
        for dimension, shape in TENFOLD.items():
            usage = self._measure_stage(f"{title}, ten times the {dimension}", make_stage(shape))
            yield Target("  Time / Caltech101's", usage.seconds / base.seconds, maximum=10)
            yield Target("  Memory / Caltech101's", usage.growth_gib / base.growth_gib, maximum=10)

    def _measure_stage(self, title: str, stage: Stage) -> Usage:
        """Run `stage` on an empty feature cache, whose disk use is polled."""
        cache, peak_bytes = self.scratch / "cache", 0
        cache.mkdir()
        with ThreadPoolExecutor(1) as pool:
            future, is_done = pool.submit(run_isolated, run_stage, stage, self.scratch), False
            while not is_done:
                is_done = bool(wait([future], timeout=10).done)
                du = subprocess.run(["du", "-sk", cache], capture_output=True, text=True)
                peak_bytes = max(peak_bytes, int(du.stdout.split()[0]) * 1024)
        shutil.rmtree(cache)
        usage = future.result()._replace(cache_gib=peak_bytes / GIB)
        print(
            f"{title}: {usage.seconds:.1f} s, {usage.peak_gib:.2f} GiB ({usage.growth_gib:.3f} "
            f"past start-up), feature cache {usage.cache_gib:.3f} GiB. {usage.note}"
        )
        return usage

    def _get_run(self, name: str, shape: Shape) -> Path:
        return self.scratch / "runs" / "-".join(map(str, (name, *shape))) / "seed1"

    def _build_training(self, trainer: str, shape: Shape, config: str = "vit_b16") -> list[Any]:
        """Return the arguments for one epoch, with every shot and val image."""
        shots = math.ceil(shape.shots / shape.classes)
        return [
            *("train", "--root", self._write_split(shape).parents[1], "--trainer", trainer),
            *("--seed", 1, "--output-dir", self._get_run(trainer, shape)),
            *("--dataset-config-file", configs.find_dataset_config("caltech101")),
            *("--config-file", configs.find_trainer_config(trainer, config)),
            *("DATASET.NUM_SHOTS", shots, "APTUNE.VAL_SHOTS", shots, "OPTIM.MAX_EPOCH", 1),
        ]

    def _prepare_fit(self, shape: Shape) -> Stage:
        return Stage(["fit", self._write_split(shape), "-o", self._get_run("fit", shape)], shape)

    def _prepare_report(self, shape: Shape) -> Stage:
        """Return a report on three seeds, of which two are copies."""
        run = self._get_run("APT", shape)
        for seed in (2, 3):
            log = shutil.copytree(run, run.with_name(f"seed{seed}"), copy_function=os.link)
            log /= "log.txt"
            text = re.sub(r"(?mi)^(seed: )1$", rf"\g<1>{seed}", log.read_text())
            log.unlink()  # it is a hard link
            log.write_text(text)
        return Stage(["report", run.parent, "--output", run.parent / "report"], shape)

    def _write_image(self, index: int) -> Path:
        path = self.images / f"{index}.ppm"
        if not path.exists():
            path.write_bytes(b"P6 8 8 255\n" + index.to_bytes(3) * 64)
        return path

    def _link_images(self, count: int) -> Path:
        directory = Path(mkdtemp(prefix="unlabeled", dir=self.scratch))
        for path in map(self._write_image, range(count)):
            os.link(path, directory / path.name)
        return directory

    def _write_split(self, shape: Shape) -> Path:
        """Write a dataset of `shape` in Caltech101's layout, and return its split file."""
        directory = self.scratch / "-".join(map(str, shape)) / "caltech-101"
        path = directory / "split_zhou_Caltech101.json"
        if not path.exists():
            directory.mkdir(parents=True)
            (directory / "101_ObjectCategories").symlink_to(self.images)
            rows = [
                [self._write_image(n).name, n % shape.classes, f"class {n % shape.classes}"]
                for n in range(shape.image_count)
            ]
            splits = rows[: shape.shots], rows[shape.shots : -shape.tests], rows[-shape.tests :]
            path.write_text(json.dumps(dict(zip(("train", "val", "test"), splits))))
        return path


ROWS = ("imagenet", "imagenet_plus", "growth", "growth_plus", "others", "predict")
parser = make_parser(__doc__, reads_datasets=False)
parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
parser.add_argument("--pairs", type=int, default=64_000, help="APT's (image, class) pairs; 0: all")


def measure_rows(arguments: Namespace, scratch: Path) -> Iterator[Target]:
    suite = Suite(scratch, arguments.pairs)
    for row in arguments.rows:
        yield from getattr(suite, f"measure_{row}")()


if __name__ == "__main__":
    run_benchmark(measure_rows, parser, cpu_only=True)

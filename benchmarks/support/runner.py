"""The benchmarks' runner: flags, timing, peak memory, process isolation and targets.

A benchmark is a function of the parsed flags and a scratch directory. It prints its measurements,
yields a `Target` for each that has one, and is passed to `run_benchmark`.
"""

import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, NoReturn

import psutil
lazy import torch

lazy from aptune.backbone.hardware import Hardware

ROOT = Path(__file__).resolve().parents[2]
APTUNE = (sys.executable, "-m", "aptune")
BASELINES = (sys.executable, Path(__file__).resolve().with_name("baselines.py"))
GIB = 2**30


class Cost(NamedTuple):
    seconds: float
    peak_gib: float


class Target(NamedTuple):
    """A measured `value` with either its `minimum` or its `maximum`."""

    name: str
    value: float
    minimum: float = -math.inf
    maximum: float = math.inf

    @property
    def is_met(self) -> bool:
        return self.minimum <= self.value <= self.maximum

    def __str__(self) -> str:
        bound = f"most {self.maximum:g}" if self.maximum < math.inf else f"least {self.minimum:g}"
        verdict = "met" if self.is_met else "MISSED"
        return f"{self.name}: {self.value:.4g} (target: at {bound}) {verdict}"


def make_parser(description: str | None, reads_datasets: bool = True) -> ArgumentParser:
    """Return a parser with the flags that benchmarks share."""
    parser = ArgumentParser(description=description)
    parser.add_argument("--keep", type=Path, help="a new directory for the files that it writes")
    if reads_datasets:
        default = os.environ.get("DATA", ROOT / "data")
        parser.add_argument("--data", type=Path, default=default, help="the datasets' root")
    return parser


def run_benchmark(
    measure: Callable[[Namespace, Path], Iterable[Target] | None],
    parser: ArgumentParser,
    cpu_only: bool = False,
) -> NoReturn:
    """Call `measure` with an empty scratch directory, and exit with 1 if it misses a target."""
    arguments, has_missed = parser.parse_args(), False
    sys.stdout.reconfigure(line_buffering=True)  # keeps the order of our and subprocesses' lines
    if cpu_only:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as temporary:
        scratch = (arguments.keep or Path(temporary, "scratch")).resolve()
        scratch.mkdir(parents=True)
        for target in measure(arguments, scratch) or ():
            print(target)
            has_missed |= not target.is_met
    hardware = Hardware.from_preferences()
    processors = f"{os.process_cpu_count()} CPU cores"
    if hardware.device.type == "cuda":
        processors = f"{hardware.processor}, {processors}"
    print(f"Measured on {processors}, {hardware.precision}, PyTorch {torch.__version__}")
    sys.exit(int(has_missed))


def run_isolated[T](function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` in a new process, which inherits neither caches nor allocator settings."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def time_call(function: Callable[..., object], *arguments: Any) -> float:
    """Return the wall time of the call in seconds."""
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def measure_medians(round_count: int, *measurements: Callable[[], float]) -> list[float]:
    """Return each measurement's median. They alternate, so that load affects all alike."""
    rounds = [[measure() for measure in measurements] for _ in range(round_count)]
    return [median(column) for column in zip(*rounds)]


def time_command(command: Sequence[Any], cwd: Path | None = None, **env: Any) -> tuple[float, str]:
    """Return the wall time and stdout of `command` with the variables `env`; exit if it fails."""
    command, environment = list(map(str, command)), _extend_environment(env)
    start = time.perf_counter()
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr[-2000:]}")
    return time.perf_counter() - start, result.stdout


def make_script_command(name: str, *arguments: Any) -> list[str]:
    return ["bash", str(ROOT / "scripts" / name), *map(str, arguments)]


def measure_script(name: str, *arguments: Any, **env: Any) -> Cost:
    """Return a script's wall time and peak resident memory, without files in APTUNE_CACHE."""
    start, private_bytes, mapped_bytes, poll_count = time.perf_counter(), 0, 0, 0
    shell = psutil.Popen(make_script_command(name, *arguments), env=_extend_environment(env))
    while shell.poll() is None:
        with suppress(psutil.Error):
            processes = [shell, *shell.children(recursive=True)]
            infos = [process.memory_info() for process in processes]
            private_bytes = max(private_bytes, sum(info.rss - info.shared for info in infos))
            if poll_count % 40 == 0:  # listing thousands of mappings is slow
                files = [m for p in processes for m in p.memory_maps() if m.path.startswith("/")]
                counted = [m for m in files if not m.path.startswith(str(env["APTUNE_CACHE"]))]
                mapped_bytes = max(mapped_bytes, sum(m.rss - m.anonymous for m in counted))
        poll_count += 1
        time.sleep(0.25)
    if shell.returncode:
        sys.exit(f"scripts/{name} failed with exit status {shell.returncode}")
    return Cost(time.perf_counter() - start, (private_bytes + mapped_bytes) / GIB)


def _extend_environment(env: dict[str, Any]) -> dict[str, str]:
    return {**os.environ, "PYTHON": sys.executable, **{k: str(value) for k, value in env.items()}}

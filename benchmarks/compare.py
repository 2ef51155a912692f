"""`aptune compare` on many logs against only reading them, and its start-up time."""

import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

from aptune.cli.compare import main as run_compare
from support import runner
from support.runner import APTUNE, Target, run_isolated, time_call, time_command

SEED_COUNT, ROUND_COUNT = 3, 7

parser = runner.make_parser(__doc__, reads_datasets=False)
parser.add_argument("logs", type=Path, help="a tree of real logs, which are replicated")
parser.add_argument("--count", type=int, default=1000)


def write_logs(samples: list[Path], root: Path, count: int) -> int:
    """Write three seeds per experiment, each experiment with its own config; return the bytes."""
    byte_count = 0
    for index in range(count):
        experiment, seed = index // SEED_COUNT, index % SEED_COUNT + 1
        text = samples[experiment % len(samples)].read_bytes()
        text = re.sub(rb"\nSEED: -?\d+", b"\nSEED: %d" % seed, text)
        text = re.sub(rb"\n  LR: \S+", b"\n  LR: 0.%04d" % (experiment + 1), text)
        directory_key = rb"\n(OUTPUT_DIR|output_dir|model_dir): (?=\S)"
        log = root / f"experiment{experiment}" / f"seed{seed}" / "log.txt"
        log.parent.mkdir(parents=True)
        byte_count += log.write_bytes(re.sub(directory_key, rb"\g<0>%d/" % experiment, text))
    return byte_count


def read_logs(root: Path, as_lines: bool) -> None:
    for log in root.rglob("log.txt*"):
        with log.open(encoding="utf-8", errors="replace") as file:
            file.readlines() if as_lines else file.read()


def compare_logs(root: Path) -> None:
    with redirect_stdout(StringIO()):
        run_compare([str(root)])


def measure_compare(arguments: Namespace, scratch: Path) -> Iterator[Target]:
    samples = [log for log in sorted(arguments.logs.rglob("log.txt")) if log.stat().st_size]
    if not samples:
        parser.error(f"no log.txt under {arguments.logs}")
    byte_count = write_logs(samples, scratch, arguments.count)
    whole, as_lines, comparing, startup = runner.measure_medians(
        ROUND_COUNT,
        lambda: run_isolated(time_call, read_logs, scratch, False),
        lambda: run_isolated(time_call, read_logs, scratch, True),
        lambda: run_isolated(time_call, compare_logs, scratch),
        lambda: time_command([*APTUNE, "compare", scratch / "experiment0" / "seed1"])[0],
    )
    print(f"{arguments.count:,} logs, {byte_count / 1e6:.0f} MB, median of {ROUND_COUNT} rounds")
    print(f"reading whole: {whole:.3f} s; as lines: {as_lines:.3f} s; compare: {comparing:.3f} s")
    print(f"compare / reading as lines: {comparing / as_lines:.2f}")
    yield Target("compare / reading whole", comparing / whole, maximum=2)
    yield Target("The command on one log, seconds", startup, maximum=0.5)


if __name__ == "__main__":
    runner.run_benchmark(measure_compare, parser)

"""The GPU tests, then whole runs on random weights and generated images. It needs no network."""

import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from aptune.backbone.encoder import View
from aptune.backbone.images import ImageSource
from aptune.backbone.outputs import Features
from aptune.backbone.views import CENTER
from aptune.cache.store import open_store
from support import runner
from support.offline import CLASS_COUNT, SPLIT_SIZES, write_dataset, write_weights
from support.runner import ROOT, Target, run_isolated, time_call

#: The script arguments that select each method, and its maximum seconds per seed on an H100.
METHODS = {"APT": ([], 30), "APTPlus": (["plus"], 10)}

parser = runner.make_parser(__doc__, reads_datasets=False)
parser.add_argument("--tiny", action="store_true", help="try this script out, on any device")


def measure_encoding_rates(weights: str, paths: list[Path]) -> tuple[float, float]:
    """Return images per second from files, and from pixels that are already on the device."""

    def time_batches(batches: Iterable[Features]) -> float:
        return time_call(lambda: torch.cat([features["cls"] for features in batches]).cpu())

    encoder = open_store(weights, ["cls"]).encoder
    backbone, views = encoder.backbone, [View(ImageSource(str(path)), CENTER) for path in paths]
    size = backbone.hardware.encoder_batch_size
    pixels = torch.zeros(size, 3, backbone.size, backbone.size, device=backbone.hardware.device)
    batches = [pixels for _ in paths[::size]]
    time_batches([backbone.encode_images(pixels)])  # warm-up
    file_rate = len(views) / time_batches(encoder.encode_views(views))
    return file_rate, size * len(batches) / time_batches(map(backbone.encode_images, batches))


def measure_gpu(arguments: Namespace, scratch: Path) -> Iterator[Target]:
    if not (torch.cuda.is_available() or arguments.tiny):
        sys.exit("no GPU is available; --tiny runs without one")
    tests = subprocess.run([sys.executable, "-m", "pytest", "-q", ROOT / "tests" / "test_gpu.py"])
    shape = (2, dict.fromkeys(SPLIT_SIZES, 4)) if arguments.tiny else (CLASS_COUNT, SPLIT_SIZES)
    paths, weights = write_dataset(scratch, *shape), write_weights(scratch)
    file_rate, pixel_rate = run_isolated(measure_encoding_rates, weights, paths)
    costs = {}
    for name, (selector, _) in METHODS.items():
        env = {"DATA": scratch, "OUTPUT": scratch / "output", "APTUNE_CACHE": scratch / name}
        command = ["apt/main.sh", "caltech101", 16, *selector, "--backbone", weights]
        costs[name] = [runner.measure_script(*command, SEEDS=seed, **env) for seed in (1, 2)]
    print(f"\nEncoding: {file_rate:,.0f} images/s from files, {pixel_rate:,.0f} from pixels")
    yield Target("From files, % of the encoder's rate", 100 * file_rate / pixel_rate, minimum=85)
    for name, (cold, warm) in costs.items():
        print(f"{name}: {cold.seconds:.1f} s, or {warm.seconds:.1f} s from a full feature cache")
        yield Target(f"{name}, seconds per seed", cold.seconds, maximum=METHODS[name][1])
    yield Target("Exit status of the GPU tests", abs(tests.returncode), maximum=0)
    if not arguments.tiny:
        subprocess.run([sys.executable, Path(__file__).with_name("compiling.py")])


if __name__ == "__main__":
    runner.run_benchmark(measure_gpu, parser)

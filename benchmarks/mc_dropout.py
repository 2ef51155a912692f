"""100 MC passes of a trained APT over Caltech101's test images, against one pass without dropout.

It uses the 16-shot run in $OUTPUT, and trains that first if it is missing.
"""

import os
import random
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from aptune.cache.disk import FeatureCache
from aptune.cache.store import FeatureStore
from aptune.engine.loaders import Loader
from aptune.experiments.loading import restore_run
from aptune.experiments.protocols import Benchmark
from aptune.methods.dropout import DropoutPasses
from support.runner import ROOT, Target, make_parser, run_benchmark, time_call

parser = make_parser(__doc__)
parser.add_argument("--images", type=int, help="time only so many, drawn at random")
parser.add_argument("opts", nargs="*", metavar="KEY VALUE", help="config values for training")


def measure_passes(arguments: Namespace, scratch: Path) -> Iterator[Target]:
    data, output = str(arguments.data), Path(os.environ.get("OUTPUT") or ROOT / "output")
    benchmark = Benchmark("caltech101", 16, "APT", data, output, opts=arguments.opts)
    benchmark.run_fewshot(seed=1)
    run = restore_run(benchmark.get_directory("fewshot", seed=1), data, {})
    items, modes = run.data.dataset.test, (None, DropoutPasses(100, run.seed))
    items = random.Random(0).sample(items, arguments.images) if arguments.images else items
    store = FeatureStore(run.model.encoder, FeatureCache(scratch, 0), run.data.outputs)
    uncached, cached = Loader.from_items(store, items), run.data.make_loader(items)
    single, sampled = (time_call(run.predict_loader, uncached, passes) for passes in modes)
    cached.prepare_features("Encoding")
    cached_seconds = [time_call(run.predict_loader, cached, passes) for passes in modes]
    print(f"\n{len(items):,} images from files: one pass {single:.1f} s, MC passes {sampled:.1f} s")
    print("From the feature cache: one pass {:.1f} s, MC passes {:.1f} s".format(*cached_seconds))
    yield Target("100 MC passes / one pass", sampled / single, maximum=3)


if __name__ == "__main__":
    run_benchmark(measure_passes, parser)

"""From Caltech101's files to ViT-B/16 features on the CPU: aptune against open_clip's default."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path

import open_clip
import torch
from PIL import Image

from aptune.datasets.catalog import load_dataset
from aptune.datasets.items import Item
from support.encoder import list_views, time_encoding
from support.runner import Target, make_parser, run_benchmark, run_isolated, time_call

IMAGE_COUNT = 128


@torch.no_grad()
def time_open_clip(items: Sequence[Item], batch_size: int) -> float:
    model, _, transform = open_clip.create_model_and_transforms("ViT-B-16-quickgelu", "openai")
    model.eval()

    def encode_items(items: Sequence[Item]) -> None:
        for batch in batched(items, batch_size):
            model.encode_image(torch.stack([transform(Image.open(item.impath)) for item in batch]))

    encode_items(items[:8])  # warm-up
    return time_call(encode_items, items)


def measure_encoding(arguments: Namespace, scratch: Path) -> Iterator[Target]:
    items = load_dataset("caltech101", arguments.data).test
    items = items[:: max(len(items) // IMAGE_COUNT, 1)][:IMAGE_COUNT]
    baseline = min(run_isolated(time_open_clip, items, batch_size) for batch_size in (8, 32))
    seconds = run_isolated(time_encoding, list_views(items))
    print(f"open_clip, fp32, best of batch sizes 8 and 32: {len(items) / baseline:.1f} images/s")
    print(f"aptune: {len(items) / seconds:.1f} images/s")
    yield Target("Speedup", baseline / seconds, minimum=2.5)


if __name__ == "__main__":
    run_benchmark(measure_encoding, make_parser(__doc__), cpu_only=True)

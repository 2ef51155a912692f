"""Encoding views of images in batches, while worker threads decode the next ones."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, chain, groupby
from typing import NamedTuple

import numpy as np
import torch

from aptune.backbone.clip import Backbone
from aptune.backbone.hardware import to_device
from aptune.backbone.images import ImageSource
from aptune.backbone.outputs import Features
from aptune.backbone.views import Preprocessing
from aptune.progress import Progress, hide_progress

_PREFETCHED_BATCHES = 3


class View(NamedTuple):
    """One crop of an image. Its `identity` is the same for every copy of the image file."""

    source: ImageSource
    view_id: int

    @property
    def identity(self) -> tuple[str, int]:
        return self.source.digest, self.view_id


class Encoder:
    """A backbone with its preprocessing and `workers` decoding threads."""

    def __init__(self, backbone: Backbone, preprocessing: Preprocessing, workers: int = 1) -> None:
        self.backbone, self.preprocessing = backbone, preprocessing
        self._device = backbone.hardware.device
        self._batch_size = backbone.hardware.encoder_batch_size
        # On a GPU decoding is the bottleneck, so it uses every core regardless of `workers`.
        core_count = os.process_cpu_count() or 1
        on_gpu = self._device.type == "cuda"
        self.workers = core_count if on_gpu else max(1, min(workers, core_count))

    def encode_views(self, views: Iterable[View]) -> Iterator[Features]:
        """Yield batches of features on the device, in the order of `views`."""
        for crops in batched(self.iter_crops(views), self._batch_size, strict=False):
            yield self.encode_crops(crops)

    def encode_crops(self, crops: Sequence[np.ndarray], pad: bool = True) -> Features:
        """Return the features of at most one batch of uint8 `crops` (H, W, 3)."""
        # Rounding depends on the batch size, so without padding it would depend on cache hits.
        padding = [crops[0]] * (self._batch_size - len(crops)) if pad else []
        features = self.backbone.encode_images(self.normalize_crops([*crops, *padding]))
        return Features({name: value[: len(crops)] for name, value in features.items()})

    def normalize_crops(self, crops: Sequence[np.ndarray]) -> torch.Tensor:
        """Return pixels (B, 3, H, W), copied to the device as uint8, a quarter of their size."""
        pixels = to_device(torch.from_numpy(np.stack(crops)), self._device)
        return self.preprocessing.normalize_pixels(pixels)

    def iter_crops(self, views: Iterable[View]) -> Iterator[np.ndarray]:
        """Yield each view's crop. Consecutive views of an image share one decoding."""
        groups = (list(group) for _, group in groupby(views, lambda view: view.source))
        return chain.from_iterable(self.map_in_threads(self._crop_views, groups))

    def check_images(
        self, sources: Sequence[ImageSource], progress: Progress = hide_progress
    ) -> None:
        """Decode every image, so that a corrupt one raises before training starts."""
        with progress("Checking images", len(sources), "image") as bar:
            for _ in self.map_in_threads(lambda source: source.decode_image().size, sources):
                bar.update()

    def map_in_threads[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Yield `function(item)` in order. The calling thread consumes `items` lazily."""
        # Threads suffice because Pillow releases the GIL, and they cannot outlive a killed job.
        with ThreadPoolExecutor(self.workers) as pool:
            yield from pool.map(function, items, buffersize=_PREFETCHED_BATCHES * self._batch_size)

    def _crop_views(self, views: Sequence[View]) -> list[np.ndarray]:
        image, digest = views[0].source.decode_image(), views[0].source.digest
        return [
            np.asarray(self.preprocessing.crop_image(image, digest, view.view_id)) for view in views
        ]

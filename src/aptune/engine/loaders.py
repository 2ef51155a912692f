"""Batches in Dassl's format, with features in place of pixels."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from aptune.backbone.encoder import View
from aptune.backbone.hardware import to_device
from aptune.backbone.images import ImageSource
from aptune.backbone.views import CENTER
from aptune.cache.store import FeatureStore, PixelStore
from aptune.io.files import derive_seed, hash_values
from aptune.progress import Progress, hide_progress

DEFAULT_VIEWS = 4
TEST_BATCH_SIZE = 100

#: `img` (Features), `label` and `domain`, all on the device; `impath` and `index`.
type Batch = dict[str, Any]
type Store = FeatureStore | PixelStore


def split_items(items: Sequence[Any]) -> tuple[list[ImageSource], list[int]]:
    """Return the images and labels of aptune's or Dassl's dataset items."""
    images = [
        ImageSource(item.impath, getattr(item, "content", None), getattr(item, "is_custom", False))
        for item in items
    ]
    return images, [item.label for item in items]


class Loader:
    """Batches of every image's center crop, in order. No file is read until it is needed."""

    def __init__(
        self, store: Store, images: Sequence[ImageSource], labels: Sequence[int], batch_size: int
    ) -> None:
        self.store, self.images, self.batch_size = store, images, batch_size
        self.labels = torch.tensor(labels, dtype=torch.int64)
        self._is_prepared = False

    @staticmethod
    def from_items(store: Store, items: Sequence[Any], batch_size: int = TEST_BATCH_SIZE) -> Loader:
        return Loader(store, *split_items(items), batch_size)

    def __len__(self) -> int:
        return math.ceil(len(self.images) / self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        indices = torch.arange(len(self.images))
        return self._iter_batches(indices, torch.full_like(indices, CENTER), is_reused=False)

    @cached_property
    def digest(self) -> str:
        """A digest of the images' content and labels, in order, independent of their paths."""
        return hash_values([image.digest for image in self.images], self.labels.tolist())[:16]

    def check_files(self, title: str, progress: Progress = hide_progress) -> None:
        """Read every file, so that one that is not an image stops the run before it starts."""
        with progress(title, len(self.images), "image") as bar:
            for image in self.images:
                bar.update(bool(image.digest))

    def prepare_features(self, title: str, progress: Progress = hide_progress) -> None:
        """Encode the center crops into the feature cache, once."""
        if not self._is_prepared:
            views = [View(image, CENTER) for image in self.images]
            self.store.prepare_views(views, False, title, progress)
        self._is_prepared = True

    def _iter_batches(self, indices: Tensor, view_ids: Tensor, is_reused: bool) -> Iterator[Batch]:
        index_batches = indices.split(self.batch_size)
        view_batches = [
            [View(self.images[i], view_id) for i, view_id in zip(batch.tolist(), ids.tolist())]
            for batch, ids in zip(index_batches, view_ids.split(self.batch_size))
        ]
        labels = to_device(self.labels[indices], self.store.device).split(self.batch_size)
        features = self.store.iter_batches(view_batches, is_reused)
        for index, label, views, img in zip(index_batches, labels, view_batches, features):
            yield {
                "img": img,
                "label": label,
                "domain": torch.zeros_like(label),
                "impath": [view.source.path for view in views],
                "index": index,
            }


class TrainLoader(Loader):
    """Shuffled batches, each image as one of `view_count` cached views, or a fresh crop if 0.

    As in Dassl, a last partial batch is dropped unless it is the only one. An epoch's content
    depends on `seed` and `epoch` alone.
    """

    def __init__(
        self,
        store: Store,
        images: Sequence[ImageSource],
        labels: Sequence[int],
        batch_size: int,
        seed: int,
        view_count: int = DEFAULT_VIEWS,
    ) -> None:
        super().__init__(store, images, labels, min(batch_size, len(images)))
        self.seed, self.view_count, self.epoch, self.device = seed, view_count, 0, store.device

    def __len__(self) -> int:
        return len(self.images) // self.batch_size

    def __iter__(self) -> Iterator[Batch]:
        return self._iter_batches(*self.plan_epoch(self.epoch), is_reused=self.view_count > 0)

    def plan_epoch(self, epoch: int) -> tuple[Tensor, Tensor]:
        """Return the epoch's image indices and view IDs."""
        generator = torch.Generator().manual_seed(derive_seed(self.seed, "batches", epoch))
        indices = torch.randperm(len(self.images), generator=generator)
        indices = indices[: len(self) * self.batch_size]
        low, high = (CENTER, self.view_count) if self.view_count else (CENTER + 1, 2**62)
        return indices, torch.randint(low, high, indices.shape, generator=generator)

    def prepare_epochs(self, epochs: range, title: str, progress: Progress = hide_progress) -> int:
        """Encode the views that `epochs` draw, and return how many could not be cached."""
        if epochs and not self.view_count:
            self.store.encoder.check_images(self.images, progress)
        return self.store.prepare_views(self.list_views(epochs), True, title, progress)

    def list_views(self, epochs: range) -> list[View]:
        """Return the distinct cached views that `epochs` draw."""
        drawn: set[tuple[int, int]] = set()
        for epoch in epochs:
            if len(drawn) == len(self.images) * self.view_count:
                break
            indices, view_ids = self.plan_epoch(epoch)
            drawn.update(zip(indices.tolist(), view_ids.tolist()))
        return [View(self.images[index], view_id) for index, view_id in sorted(drawn)]

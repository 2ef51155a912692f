"""An image run's inputs: its dataset and loaders, or what a library call supplies."""

import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from aptune.backbone.encoder import Encoder
from aptune.backbone.outputs import PIXELS
from aptune.cache.disk import FeatureCache
from aptune.cache.store import FeatureStore, PixelStore
from aptune.datasets import custom
from aptune.datasets.items import Dataset
from aptune.datasets.sampling import MAX_VAL_SHOTS, group_by_label
from aptune.engine.loaders import Loader, Store, TrainLoader, split_items
from aptune.engine.settings import RunSettings
from aptune.errors import AptuneError, check_choice, require
from aptune.methods import Method
from aptune.progress import Progress, hide_progress

_MAX_TEST_PAIRS = 2**15


@dataclass(frozen=True)
class LibraryContext:
    """With one, a trainer reads no dataset and changes no process-wide state.

    `dataset` is complete, with no shots drawn. `cached_tensors` are stored outputs of the
    backbone. `annotate` extends classifier.json before the run counts as finished.
    """

    dataset: Dataset
    progress: Progress = hide_progress
    cached_tensors: Mapping[str, Tensor] = field(default_factory=dict)
    annotate: Callable[[dict[str, Any]], dict[str, Any]] = dict


@dataclass(eq=False, repr=False)
class DataManager:
    """Dassl's `dm`. Loaders are built on first use, so an eval-only run never reads the shots."""

    settings: RunSettings
    dataset: Any
    encoder: Encoder
    seed: int
    #: Returns the dataset before any shots are drawn from it.
    read_full_dataset: Callable[[], Any]
    outputs: tuple[str, ...] = ()
    train_loader_u = None
    num_source_domains = 0

    def __post_init__(self) -> None:
        self.num_classes, self.lab2cname = self.dataset.num_classes, self.dataset.lab2cname
        self.test_batch_size = self.settings.test_batch_size

    def configure_for(self, method: Method | type[Method], outputs: Sequence[str] = ()) -> None:
        """Make the batches suit `method`, and hold `outputs` besides those that it reads."""
        if method.is_pairwise:
            max_images = max(1, _MAX_TEST_PAIRS // self.num_classes)
            self.test_batch_size = min(self.test_batch_size, max_images)
        combined = tuple(dict.fromkeys(("cls", *self.outputs, *method.outputs, *outputs)))
        if combined != self.outputs:
            self.outputs = combined
            for name in ("store", "train_loader_x", "val_loader", "test_loader"):
                vars(self).pop(name, None)

    @cached_property
    def store(self) -> Store:
        if PIXELS in self.outputs:
            return PixelStore(self.encoder)
        for name in self.outputs:
            check_choice("encoder output", name, self.encoder.backbone.blank_features)
        return FeatureStore(self.encoder, FeatureCache.from_environment(), self.outputs)

    @cached_property
    def train_loader_x(self) -> TrainLoader:
        settings, items = self.settings, self.dataset.train_x
        require(items, f"{settings.dataset_name} has no training image")
        require(
            self._exclude_test_items(items),
            f"{settings.dataset_name} is only a test set: train on another dataset, and evaluate "
            "here with --eval-only",
        )
        view_count = 0 if PIXELS in self.outputs else settings.view_count
        images, labels = split_items(items)
        return TrainLoader(self.store, images, labels, settings.batch_size, self.seed, view_count)

    @cached_property
    def val_loader(self) -> Loader | None:
        """None where val is the test set, as in a host's ImageNet."""
        items = self.dataset.val
        return self.make_loader(items) if self._exclude_test_items(items) else None

    @cached_property
    def test_loader(self) -> Loader:
        return self.make_loader(self.dataset.test)

    @cached_property
    def shot_counts(self) -> list[int]:
        counts = Counter(item.label for item in self.dataset.train_x)
        return [counts[label] for label in self.lab2cname]

    def get_loader(self, split: str) -> Loader:
        loader = self.val_loader if split == "val" else self.test_loader
        if loader is None:
            raise AptuneError(
                f"{self.settings.dataset_name} has no val split apart from its test set, which may "
                "not stand in for one: leave TEST.SPLIT and TEST.FINAL_MODEL at their defaults"
            )
        return loader

    def make_loader(self, items: Sequence[Any]) -> Loader:
        return Loader.from_items(self.store, items, self.test_batch_size)

    def sample_val_shots(self, count: int) -> list[Any]:
        """Return `count` val items per class, or for -1 CoOp's val shots, at most four."""
        if count < 0:
            items, count = self._exclude_test_items(self.dataset.val), MAX_VAL_SHOTS
        else:
            items = self.read_full_val()
        rng, shots = random.Random(self.seed), []
        for group in group_by_label(items).values():
            shots += rng.sample(group, count) if len(group) > count else group
        return shots

    def read_full_val(self) -> list[Any]:
        """Return the val split before any shots are drawn from it."""
        return self._exclude_test_items(self.read_full_dataset().val)

    def get_relative_paths(self, loader: Loader) -> list[str]:
        """Return the images' paths from the data root, which are the same on every machine."""
        root = Path(self.settings.data_root).expanduser().absolute()
        if self.settings.custom_data_path:
            root = custom.make_absolute(self.settings.custom_data_path).parent
        paths = (Path(image.path) for image in loader.images)
        return [(p.relative_to(root) if root in p.parents else p).as_posix() for p in paths]

    def _exclude_test_items(self, items: Sequence[Any] | None) -> list[Any]:
        test_paths = {item.impath for item in self.dataset.test}
        return [item for item in items or () if item.impath not in test_paths]

"""Features on demand: from the device or memory, else from disk, else from the encoder."""

import os
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import batched, islice

import PIL
import torch
from torch import Tensor

from aptune.backbone.clip import Backbone
from aptune.backbone.encoder import Encoder, View
from aptune.backbone.hardware import Hardware, to_device
from aptune.backbone.outputs import PIXELS, Features
from aptune.backbone.views import Preprocessing
from aptune.cache.device import DeviceFeatureCache, can_cache_on_device
from aptune.cache.disk import GIB, FeatureCache, get_disk_size
from aptune.io.files import hash_values
from aptune.progress import Progress, hide_progress

REVISION = 1  # increment whenever a code change alters the features of a view
OVERFLOW_BYTES = 3 * GIB // 2  # memory for training views that do not fit on disk
_MAX_MAPPED_ENTRIES = 30_000  # Linux allows a process 65,530 mappings
_MIN_MAPPED_BYTES = 2**14  # smaller entries are copied
_DEVICE_CHUNK_SIZE = 64

#: One view's outputs, by name.
type _Row = dict[str, Tensor]


class FeatureStore:
    """A source of the named `outputs` of views. Every cache level gives the encoder's bits."""

    def __init__(self, encoder: Encoder, cache: FeatureCache, outputs: Sequence[str]) -> None:
        self.encoder, self.cache, self.outputs = encoder, cache, tuple(outputs)
        backbone, hardware = encoder.backbone, encoder.backbone.hardware
        self.device = hardware.device
        self._blank = Features({name: backbone.blank_features[name] for name in outputs})
        self._sizes = {name: get_disk_size(value[0]) for name, value in self._blank.items()}
        self._device_cache: DeviceFeatureCache | None = None
        self._memory: dict[str, Tensor] = {}
        self._mapped_keys: set[str] = set()
        self._free_overflow_bytes = OVERFLOW_BYTES
        # Other processors and library versions round differently.
        arithmetic = (hardware.processor, hardware.precision, torch.__version__)
        origin = (REVISION, backbone.image_digest, arithmetic, PIL.__version__)
        self._hash_parameters = lru_cache(1024)(
            lambda view_id: hash_values(origin, encoder.preprocessing.get_parameters(view_id))
        )

    def prepare_views(
        self, views: Sequence[View], reused: bool, title: str, progress: Progress = hide_progress
    ) -> int:
        """Encode the `views` that can be cached, and return the number that cannot.

        `reused` views fill the disk, then memory, and go to the device if all fit there. Other
        views are cached only if all fit on disk; otherwise `iter_batches` streams them.
        """
        views = list({view.identity: view for view in views}.values())
        sizes = {key: self._sizes[name] for view in views for name, key in self._get_keys(view)}
        self.cache.reserve_keys(sizes, all_or_none=not reused)
        missing = [view for view in views if not self._is_cached(view)]
        overflow = [view for view in missing if not self._is_reserved(view)]
        memory_count = self._free_overflow_bytes // sum(self._sizes.values()) if reused else 0
        pending = [view for view in missing if self._is_reserved(view)] + overflow[:memory_count]
        with progress(title, len(pending), "view") as bar:
            # Worker threads write, so that a GPU does not wait for the disk.
            encoded = zip(pending, self._encode_rows(pending))
            for unwritten in self.encoder.map_in_threads(lambda e: self._write_row(*e), encoded):
                if reused:
                    self._cache_in_memory(unwritten)
                bar.update()
        streamed_sources = dict.fromkeys(view.source for view in overflow[memory_count:])
        self.encoder.check_images(list(streamed_sources), progress)
        if reused and self._cache_on_device(views):
            return 0
        return sum(not self._is_cached(view) for view in missing)

    def iter_batches(self, batches: Sequence[Sequence[View]], reused: bool) -> Iterator[Features]:
        """Yield each batch's features on the device. `reused` views then stay in memory."""
        views = [view for batch in batches for view in batch]
        if reused and self._device_cache and all(view in self._device_cache for view in views):
            return self._device_cache.iter_batches(batches)
        if reused or any(self._is_reserved(view) or self._is_cached(view) for view in views):
            return self._gather_batches(batches, reused)
        rows = self._encode_rows(views, self.device)  # nothing is cached, so skip the host copy
        return (self._stack_rows(list(islice(rows, len(batch)))) for batch in batches)

    def close(self) -> None:
        self._memory, self._mapped_keys, self._device_cache = {}, set(), None
        self._free_overflow_bytes = OVERFLOW_BYTES
        self.cache.close()

    def _gather_batches(
        self, batches: Sequence[Sequence[View]], reused: bool
    ) -> Iterator[Features]:
        hits = [[self._is_cached(view) for view in batch] for batch in batches]
        misses = [view for pair in zip(batches, hits) for view, hit in zip(*pair) if not hit]
        encoded = self._encode_rows(misses)  # one stream, so that decoding runs across batches
        for batch, batch_hits in zip(batches, hits):
            rows = [
                self._read_row(v, reused) if hit else self._store_row(v, next(encoded), reused)
                for v, hit in zip(batch, batch_hits)
            ]
            yield self._stack_rows(rows)

    def _stack_rows(self, rows: Sequence[_Row]) -> Features:
        stacked = {name: torch.stack([row[name] for row in rows]) for name in self.outputs}
        return Features({name: to_device(value, self.device) for name, value in stacked.items()})

    def _cache_on_device(self, views: Sequence[View]) -> bool:
        """Copy the features of `views` to the device if they fit, and return whether they do."""
        self._device_cache = None  # free the previous table before measuring
        if views and can_cache_on_device(len(views), self._blank):
            batches = list(batched(views, _DEVICE_CHUNK_SIZE, strict=False))
            chunks = self.iter_batches(batches, reused=False)
            self._device_cache = DeviceFeatureCache(views, chunks, self._blank)
        return self._device_cache is not None

    def _get_keys(self, view: View) -> list[tuple[str, str]]:
        """Return each output's name and cache key."""
        stem = f"{view.source.digest[:32]}-{self._hash_parameters(view.view_id)[:16]}"
        return [(name, f"{stem}-{name}") for name in self.outputs]

    def _is_cached(self, view: View) -> bool:
        return all(key in self._memory or key in self.cache for _, key in self._get_keys(view))

    def _is_reserved(self, view: View) -> bool:
        return all(key in self.cache.reserved_keys for _, key in self._get_keys(view))

    def _encode_rows(
        self, views: Sequence[View], device: torch.device | str = "cpu"
    ) -> Iterator[_Row]:
        for features in self.encoder.encode_views(views):
            for values in zip(*(features[name].to(device) for name in self.outputs)):
                yield dict(zip(self.outputs, values))

    def _store_row(self, view: View, row: _Row, reused: bool) -> _Row:
        unwritten = self._write_row(view, row)
        if reused:
            self._cache_in_memory(unwritten)
        return row

    def _write_row(self, view: View, row: _Row) -> dict[str, Tensor]:
        """Write `row` to disk, and return by key the tensors that could not be written."""
        keys = self._get_keys(view)
        return {key: row[name] for name, key in keys if not self.cache.write_entry(key, row[name])}

    def _cache_in_memory(self, tensors: dict[str, Tensor]) -> None:
        for key, tensor in tensors.items():
            if key not in self._memory and get_disk_size(tensor) <= self._free_overflow_bytes:
                self._memory[key] = tensor.clone()
                self._free_overflow_bytes -= get_disk_size(tensor)

    def _read_row(self, view: View, reused: bool) -> _Row:
        row = {}
        for name, key in self._get_keys(view):
            if key in self._mapped_keys and self.cache.is_stale(key):
                self._mapped_keys.remove(key)
                del self._memory[key]
            tensor = self._memory[key] if key in self._memory else self.cache.read_entry(key)
            if tensor is None:  # the entry is corrupt
                return self._store_row(view, next(self._encode_rows([view])), reused)
            if reused and key not in self._memory:
                if self._sizes[name] < _MIN_MAPPED_BYTES:
                    self._memory[key] = tensor.clone()
                elif len(self._mapped_keys) < _MAX_MAPPED_ENTRIES:
                    self._memory[key] = tensor
                    self._mapped_keys.add(key)
            row[name] = tensor
        return row


class PixelStore:
    """A store with the interface of `FeatureStore` that serves pixels and caches nothing."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self.device = encoder, encoder.backbone.hardware.device

    def prepare_views(
        self, views: Sequence[View], reused: bool, title: str, progress: Progress = hide_progress
    ) -> int:
        self.encoder.check_images([view.source for view in views], progress)
        return 0

    def iter_batches(self, batches: Sequence[Sequence[View]], reused: bool) -> Iterator[Features]:
        crops = self.encoder.iter_crops(view for batch in batches for view in batch)
        for batch in batches:
            yield Features({PIXELS: self.encoder.normalize_crops(list(islice(crops, len(batch))))})

    def close(self) -> None: ...


def open_store(name: str, outputs: Sequence[str]) -> FeatureStore:
    """Return a store for the backbone `name` with its own preprocessing, on the default device."""
    clip = Backbone.load(name, Hardware.from_preferences())
    preprocessing = Preprocessing(clip.size, mean=clip.mean, std=clip.std, squash=clip.squash)
    encoder = Encoder(clip, preprocessing, os.process_cpu_count() or 1)
    return FeatureStore(encoder, FeatureCache.from_environment(), outputs)

"""The features of a run's training views in one table on the device."""

from collections.abc import Iterable, Iterator, Sequence

import torch

from aptune.backbone.encoder import View
from aptune.backbone.hardware import to_device
from aptune.backbone.outputs import Features

#: On a CPU the table only saves lookups in small runs. Large runs memory-map the cache's files.
MAX_CPU_TABLE_BYTES = 2**27


def can_cache_on_device(view_count: int, blank: Features) -> bool:
    """Return whether `view_count` copies of `blank` fit. Training gets half a GPU's free memory."""
    device = next(iter(blank.values())).device
    max_bytes = MAX_CPU_TABLE_BYTES
    if device.type == "cuda":
        reusable_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        max_bytes = (torch.cuda.mem_get_info()[0] + reusable_bytes) // 2
    return view_count * sum(value.nbytes for value in blank.values()) <= max_bytes


class DeviceFeatureCache:
    """A table that serves a batch in one lookup. `chunks` are the features of `views` in order."""

    def __init__(self, views: Sequence[View], chunks: Iterable[Features], blank: Features) -> None:
        self._rows = {view.identity: row for row, view in enumerate(views)}
        self._table = {name: t.new_empty(len(views), *t.shape[1:]) for name, t in blank.items()}
        self._device = next(iter(blank.values())).device
        start = 0
        for chunk in chunks:
            for name, values in chunk.items():
                self._table[name][start : start + len(values)] = values
            start += len(values)

    def __contains__(self, view: View) -> bool:
        return view.identity in self._rows

    def iter_batches(self, batches: Sequence[Sequence[View]]) -> Iterator[Features]:
        rows = torch.tensor([self._rows[view.identity] for batch in batches for view in batch])
        for indices in to_device(rows, self._device).split([len(batch) for batch in batches]):
            yield Features({name: t.index_select(0, indices) for name, t in self._table.items()})

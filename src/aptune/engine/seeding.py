"""Reproducible randomness."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from aptune.io.files import derive_seed


@contextmanager
def seed_torch(device: torch.device, *names: Any) -> Iterator[None]:
    """Seed torch from `names` for the block, and restore the generators' state afterwards."""
    is_cuda = device.type == "cuda"
    with torch.random.fork_rng(devices=[device] if is_cuda else []):
        torch.default_generator.manual_seed(derive_seed(*names))
        if is_cuda:
            torch.cuda.manual_seed(derive_seed(*names))
        yield

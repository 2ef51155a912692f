"""Progress bars. Library code takes a `Progress` factory, and prints nothing by default."""

import sys
from contextlib import AbstractContextManager
from typing import Protocol, cast

from tqdm import tqdm


class Progress(Protocol):
    def __call__(self, title: str, total: int, unit: str, done: int = 0) -> tqdm: ...


class _NullBar(AbstractContextManager):
    """A no-op bar. Even a disabled tqdm starts a thread and sets multiprocessing's start method."""

    n = 0

    def __exit__(self, *exception_info: object) -> None: ...
    def update(self, count: int = 1) -> None: ...


def hide_progress(title: str, total: int, unit: str, done: int = 0) -> tqdm:
    return cast(tqdm, _NullBar())


def show_progress(title: str, total: int, unit: str, done: int = 0) -> tqdm:
    """Return a bar on stderr, which keeps it out of log.txt. It updates rarely in a file."""
    return tqdm(
        desc=title,
        total=total,
        initial=done,
        unit=unit,
        file=sys.stderr,
        disable=total <= done,
        mininterval=0.2 if sys.stderr.isatty() else 30,
        maxinterval=60,
        smoothing=0.1,
        dynamic_ncols=True,
    )

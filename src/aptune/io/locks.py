"""Exclusive locks between processes. A lock is released when its process dies."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
lazy import fcntl

lazy from filelock import FileLock, Timeout


@contextmanager
def acquire_lock(path: Path, wait: bool = True) -> Iterator[bool]:
    """Hold the lock file `path` and yield True. Without `wait`, yield False if it is taken."""
    lock = FileLock(path)
    with suppress(Timeout):
        lock.acquire(blocking=wait)
    try:
        yield lock.is_locked
    finally:
        lock.release()


def is_locked(path: Path) -> bool:
    """Return whether the lock file `path` is held. This needs no write access to it."""
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno == errno.ENOSYS:  # a soft lock: only filelock can tell if it is stale
            with acquire_lock(path, wait=False) as is_acquired:
                return not is_acquired
        return isinstance(error, BlockingIOError)
    return False

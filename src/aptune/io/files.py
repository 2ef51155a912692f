"""Atomic writes, text and JSON readers with clear errors, file versions and hashes."""

import errno
import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from aptune.errors import AptuneError, format_error

PARTIAL_SUFFIX = ".partial"
EXPLANATION_SUFFIX = ".explained.png"


@contextmanager
def annotate_write_errors(path: Path) -> Iterator[None]:
    """Add `path` to an OSError, since the error of a failed write names no file."""
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        hint = " (free disk space, then repeat the command)" if is_full else ""
        raise OSError(error.errno, f"{error.strerror}{hint}", str(path)) from error


def write_atomically(path: Path, content: bytes | str, durable: bool = True) -> None:
    """Replace `path` in one step. With `durable`, the content also survives a power failure."""
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    with annotate_write_errors(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with annotate_write_errors(path):
            with partial.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise AptuneError(f"{path} is not UTF-8 text: save it as UTF-8") from error


def read_json(path: Path, **options: Any) -> Any:
    try:
        return json.loads(read_text(path), **options)
    except ValueError as error:
        raise AptuneError(f"{path} is not valid JSON: {format_error(error)}") from error


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=1) + "\n")


def get_file_version(path: Path | str) -> tuple[int, ...]:
    """Return a value that changes whenever the file does, or () if `path` is inaccessible."""
    with suppress(OSError, ValueError):
        stat = os.stat(path)
        return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return ()


def hash_file(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def hash_values(*values: Any) -> str:
    """Return a SHA-256 of JSON values that is the same in every process and Python version."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def derive_seed(*values: Any) -> int:
    """Return the seed of the random stream named by `values`, independent of other streams."""
    return int(hash_values(*values)[:15], 16)

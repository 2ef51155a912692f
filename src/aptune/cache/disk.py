"""A size-capped LRU cache of tensors on disk, with one safetensors file per entry."""

import math
import os
import shutil
import time
import uuid
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

import platformdirs
import torch
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from aptune.errors import AptuneError
from aptune.io.files import PARTIAL_SUFFIX, get_file_version, write_atomically
from aptune.io.locks import acquire_lock

GIB = 2**30
DEFAULT_CAP_GIB = 40
SPARE_BYTES = GIB  # disk space that the cache leaves free for checkpoints
_BLOCK_BYTES = 4096
_HEADER_BYTES = 256
_NAME_BYTES = 256  # an entry's key, in its directory and in a lease
_MAX_PARTIAL_AGE_SECONDS = 3600


def get_disk_size(tensor: Tensor) -> int:
    """Return the number of bytes that an entry for `tensor` occupies on disk."""
    return _get_allocated_size(tensor.nbytes + _HEADER_BYTES)


def _get_allocated_size(file_size: int) -> int:
    return math.ceil(file_size / _BLOCK_BYTES) * _BLOCK_BYTES + _NAME_BYTES


def _compute_checksum(key: str, tensor: Tensor) -> str:
    header = zlib.crc32(f"{key} {tensor.dtype} {list(tensor.shape)}".encode())
    return str(zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, header))


class FeatureCache:
    """One job's handle on the cache. No method raises for a corrupt, full or read-only disk.

    A job first reserves its keys. That evicts the least recently reserved entries, and lists the
    keys in a lease file. No job evicts the keys of a lease while its lock is held.
    """

    def __init__(self, directory: Path, cap_bytes: int) -> None:
        self.directory, self.cap_bytes = directory, cap_bytes
        self.reserved_keys: set[str] = set()
        self._read_versions: dict[str, tuple[int, ...]] = {}
        self._lease = directory / "leases" / f"{uuid.uuid4().hex}.keys"
        self._lease_lock = FileLock(self._lease.with_suffix(".lock"))

    @classmethod
    def from_environment(cls) -> Self:
        root = os.environ.get("APTUNE_CACHE") or platformdirs.user_cache_dir("aptune")
        cap_gib = os.environ.get("APTUNE_CACHE_GIB") or DEFAULT_CAP_GIB
        try:
            cap_bytes = int(float(cap_gib) * GIB)
        except ValueError, OverflowError:
            raise AptuneError(f"APTUNE_CACHE_GIB must be a number, not {cap_gib!r}") from None
        return cls(Path(root).expanduser() / "bank", cap_bytes)

    def __contains__(self, key: str) -> bool:
        return os.path.exists(self._get_path(key))

    def read_entry(self, key: str) -> Tensor | None:
        """Return the entry, memory-mapped, or None if it is missing or corrupt."""
        self._read_versions[key] = get_file_version(self._get_path(key))
        try:
            with safe_open(self._get_path(key), "pt") as file:
                tensor, checksum = file.get_tensor("value"), (file.metadata() or {}).get("crc32")
        except OSError, RuntimeError, SafetensorError:
            return None
        return tensor if checksum == _compute_checksum(key, tensor) else None

    def is_stale(self, key: str) -> bool:
        """Return whether the file changed after `read_entry`: its mapping may be wrong or fault."""
        return self._read_versions.get(key) != get_file_version(self._get_path(key))

    def write_entry(self, key: str, tensor: Tensor) -> bool:
        """Store the entry if `key` is reserved, and return whether it was stored."""
        if key in self.reserved_keys:
            checksum = _compute_checksum(key, tensor)
            content = save({"value": tensor.contiguous()}, {"crc32": checksum})
            try:  # without fsync, because the checksum detects a file corrupted by a power failure
                write_atomically(self._get_path(key), content, durable=False)
            except OSError:
                self.reserved_keys.discard(key)
        return key in self.reserved_keys

    def reserve_keys(self, sizes: Mapping[str, int], all_or_none: bool = False) -> None:
        """Lease the stored keys of `sizes`, and as many of the missing ones as fit in the cap."""
        with suppress(OSError), acquire_lock(self.directory / "reserve.lock"):
            if not self._lease_lock.is_locked:
                self._lease_lock.acquire()
            granted = {key: size for key, size in sizes.items() if self._touch_entry(key)}
            missing = {key: size for key, size in sizes.items() if key not in granted}
            leased = self._read_leases() | granted
            if missing:
                granted |= self._allocate_space(missing, leased, all_or_none)
            with self._lease.open("a") as lease:
                lease.writelines(f"{key} {size}\n" for key, size in granted.items())
            self.reserved_keys.update(granted)

    def close(self) -> None:
        """Release the lease. The next job removes it, as it does that of a killed job."""
        self.reserved_keys.clear()
        self._read_versions.clear()
        self._lease_lock.release()

    def _get_path(self, key: str) -> Path:
        return self.directory / key[:2] / f"{key}.safetensors"

    def _touch_entry(self, key: str) -> bool:
        with suppress(OSError):  # another user's entry may be read-only
            os.utime(self._get_path(key))
        return key in self

    def _read_leases(self) -> dict[str, int]:
        """Return the size of each key that a running job has leased."""
        sizes = {}
        for lease in self._lease.parent.glob("*.keys"):
            if lease == self._lease or not _remove_expired_lease(lease):
                for line in lease.read_text(errors="replace").splitlines():
                    key, _, size = line.partition(" ")
                    sizes[key] = int(size) if size.isdigit() else 0
        return sizes

    def _allocate_space(
        self, requested: dict[str, int], leased: dict[str, int], all_or_none: bool
    ) -> dict[str, int]:
        """Return the `requested` keys that fit beside `leased`, and evict entries to hold them."""
        entries = self._scan_entries()
        used_bytes = sum(size for _, size, _ in entries)
        disk_limit = used_bytes + shutil.disk_usage(self.directory).free - SPARE_BYTES
        free_bytes = min(self.cap_bytes, disk_limit) - sum(leased.values())
        granted = {}
        for key, size in requested.items():
            extra_bytes = 0 if key in leased else size
            if extra_bytes <= max(free_bytes, 0):
                granted[key] = size
                free_bytes -= extra_bytes
        if all_or_none and len(granted) < len(requested):
            return {}
        for _, size, key in sorted((e for e in entries if e[2] not in leased), reverse=True):
            free_bytes -= size
            if free_bytes < 0:
                with suppress(OSError):
                    self._get_path(key).unlink()
        return granted

    def _scan_entries(self) -> list[tuple[float, int, str]]:
        """Return each entry's time of last use, size and key. Remove killed writers' files."""
        entries, cutoff = [], time.time() - _MAX_PARTIAL_AGE_SECONDS
        for path in self.directory.glob("[0-9a-f][0-9a-f]/*"):
            with suppress(OSError):
                stat = path.stat()
                if path.suffix == ".safetensors":
                    entries.append((stat.st_mtime, _get_allocated_size(stat.st_size), path.stem))
                elif path.suffix == PARTIAL_SUFFIX and stat.st_mtime < cutoff:
                    path.unlink()
        return entries


def _remove_expired_lease(lease: Path) -> bool:
    """Remove `lease` unless a job holds its lock, and return whether it was removed."""
    lock = lease.with_suffix(".lock")
    with suppress(PermissionError), acquire_lock(lock, wait=False) as is_expired:
        if is_expired:
            lease.unlink()
            lock.unlink(missing_ok=True)
            return True
    return False

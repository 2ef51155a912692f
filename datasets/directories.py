"""Finding image files in a directory tree."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from aptune.datasets.items import Item
from aptune.errors import require
from aptune.io.files import EXPLANATION_SUFFIX

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".heic", ".heif", ".avif", ".pgm", ".ppm"),
)


def is_ignored_file(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX" or name.endswith(EXPLANATION_SUFFIX)


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def is_run_directory(path: Path) -> bool:
    return all(os.path.isfile(path / name) for name in ("run.json", "config.yaml"))


def list_children(directory: Path) -> list[Path]:
    """Return the sorted entries, without what `fit -o` and `predict --explain` wrote there."""
    paths = (directory / n for n in sorted(os.listdir(directory)) if not is_ignored_file(n))
    return [path for path in paths if not (is_run_directory(path) or _has_only_explanations(path))]


def _has_only_explanations(directory: Path) -> bool:
    return {path.name.endswith(EXPLANATION_SUFFIX) for path in directory.glob("[!.]*")} == {True}


def iter_files(
    directory: Path, chunk_size: int | None = None, ancestors: frozenset[Path] = frozenset()
) -> Iterator[Path]:
    """Yield files recursively in order of name. Follow links; skip cycles and run directories.

    With `chunk_size`, only that many names are held and sorted at a time, and an unreadable
    directory is yielded like a file, so that the caller reports it.
    """
    resolved = directory.resolve()
    if resolved in ancestors or (ancestors and is_run_directory(directory)):
        return
    try:
        entries = os.scandir(directory)
    except OSError:
        if chunk_size is None:
            raise
        yield directory
        return
    with entries:
        while names := sorted(entry.name for entry in islice(entries, chunk_size)):
            for path in (directory / name for name in names if not is_ignored_file(name)):
                if os.path.isdir(path):
                    yield from iter_files(path, chunk_size, ancestors | {resolved})
                else:
                    yield path


def iter_image_files(directory: Path, chunk_size: int | None = None) -> Iterator[Path]:
    return (p for p in iter_files(directory, chunk_size) if is_image(p) or os.path.isdir(p))


def list_unlabeled_images(directory: Path) -> list[Item]:
    """Return items with label 0, and with their parent directory's name as the class name."""
    items = [Item(str(p), 0, p.parent.name, is_custom=True) for p in iter_image_files(directory)]
    require(items, f"there is no image in {directory}: expected {', '.join(IMAGE_SUFFIXES)} files")
    return items

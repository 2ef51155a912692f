"""Listing every error of an installed dataset; a reader stops at the first."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image

from aptune.datasets import catalog
from aptune.datasets.directories import iter_image_files
from aptune.datasets.items import Item
from aptune.datasets.readers import MissingImagesError
from aptune.datasets.spec import Location
from aptune.errors import AptuneError
from aptune.io.images import open_image_file
from aptune.progress import Progress


def check_dataset(location: Location, progress: Progress) -> tuple[int, list[str]]:
    """Return the image count and the errors."""
    errors = [f"missing: {location.path / name}" for name in location.list_missing_paths()]
    try:
        items = catalog.load_dataset(location.spec.name, location.root).all_items
    except MissingImagesError as error:
        items = error.all_items
    except (AptuneError, OSError) as error:  # no usable list, so check the images on disk
        directory = location.path / location.spec.image_directory
        paths = iter_image_files(directory) if directory.is_dir() else []
        items = [Item(str(path), 0, "") for path in paths]
        errors = errors or [str(error)]

    def find_error(item: Item) -> str:
        if item.content is None and not os.path.isfile(item.impath):
            return f"missing: {item.impath}"
        try:
            with open_image_file(item.impath, item.content) as file:
                Image.open(file).convert("RGB")
        except AptuneError as error:
            return str(error)
        return ""

    items = list(dict.fromkeys(items))
    bar = progress(f"Checking {location.spec.config}", len(items), "image")
    with bar, ThreadPoolExecutor(min(8, os.process_cpu_count() or 1)) as pool:
        for message in pool.map(find_error, items, buffersize=256):
            if message:
                errors.append(message)
            bar.update()
    return len(items), errors


def find_unofficial_splits(location: Location) -> list[Path]:
    """Return split files that fail their checksum, as those that CoOp generates do."""
    paths = {r: location.path / r.name for r in location.spec.resources if not r.is_archive}
    return [path for r, path in paths.items() if path.is_file() and r.describe_mismatch(path)]

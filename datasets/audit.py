"""Finding unreadable and duplicate images in a custom dataset, before any training."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from PIL import Image

from aptune import limits
from aptune.datasets.items import SPLITS, Dataset, Item
from aptune.errors import require
from aptune.io.files import get_file_version
from aptune.io.images import UnreadableImageError, convert_to_rgb, open_image, open_image_file
from aptune.progress import Progress

_THREAD_COUNT = 4  # each holds a decoded image
_DRAFT_SIZE = (128, 128)  # a JPEG decodes several times faster, and fails on the same errors
_MAX_CACHE_SIZE = 2**17
_fingerprint_cache: dict[tuple[object, ...], str] = {}  # every seed reads the dataset again


def check_images(dataset: Dataset, drop_duplicates: bool, progress: Progress) -> Dataset:
    """Return `dataset` with a note per duplicate. Raise one error for all unreadable images.

    Duplicates bias estimates upward, so `drop_duplicates` keeps only the first (train, val, test),
    unless both are in one split under different labels.
    """
    splits = zip(SPLITS, (dataset.train_x, dataset.val, dataset.test))
    rows = [(split, item) for split, items in splits for item in items]
    limits.check_dataset_size(dataset.num_classes, len(rows))
    kept: dict[str, list[Item]] = {split: [] for split in SPLITS}
    first_rows: dict[str, tuple[str, Item]] = {}
    notes = list(dataset.notes)
    for (split, item), fingerprint in zip(rows, _get_fingerprints(dataset.all_items, progress)):
        if fingerprint in first_rows:
            first_split, first = first_rows[fingerprint]
            is_dropped = drop_duplicates and (first_split != split or first.label == item.label)
            detail = f"in {split}" if first_split == split else f"in {first_split} and {split}"
            if first.label != item.label:
                detail += f", under the labels {first.classname!r} and {item.classname!r}"
            action = "The second is skipped" if is_dropped else "Both are kept"
            notes.append(f"Duplicate image {detail}: {first.impath} and {item.impath}. {action}")
            if is_dropped:
                continue
        first_rows.setdefault(fingerprint, (split, item))
        kept[split].append(item)
    train, val, test = kept.values()
    return replace(dataset, train_x=train, val=val, test=test, notes=tuple(notes))


def _get_fingerprints(items: list[Item], progress: Progress) -> list[str]:
    keys = [_get_cache_key(item) for item in items]
    fingerprints = [_fingerprint_cache.get(key, "") for key in keys]
    pending, failures = [index for index, cached in enumerate(fingerprints) if not cached], []
    if len(_fingerprint_cache) > _MAX_CACHE_SIZE:
        _fingerprint_cache.clear()
    bar = progress("Checking images", len(pending), "image")
    with bar, ThreadPoolExecutor(_THREAD_COUNT) as pool:
        for index, result in zip(pending, pool.map(_hash_pixels, (items[i] for i in pending))):
            if isinstance(result, UnreadableImageError):
                failures.append(f"\n  {items[index].impath}: {result.cause}")
            else:
                fingerprints[index] = result
                if keys[index]:
                    _fingerprint_cache[keys[index]] = result
            bar.update()
    require(not failures, f"{len(failures):,} image(s) cannot be read:{''.join(failures)}")
    return fingerprints


def _get_cache_key(item: Item) -> tuple[object, ...]:
    """Return the version of the item's file, or () if it has none. Decoding reports the cause."""
    version = get_file_version(item.impath) if item.content is None else ()
    return (item.impath, item.is_custom, *version) if version else ()


def _hash_pixels(item: Item) -> str | UnreadableImageError:
    """Return a fingerprint that ignores metadata, or the decoding error."""
    try:
        with open_image_file(item.impath, item.content) as file:
            image = open_image(file) if item.is_custom else Image.open(file)
            if image.format in ("JPEG", "MPO"):
                image.draft(image.mode, _DRAFT_SIZE)
            image = convert_to_rgb(image) if item.is_custom else image.convert("RGB")
            return f"{image.size} {hashlib.sha256(image.tobytes()).hexdigest()[:32]}"
    except UnreadableImageError as error:
        return error

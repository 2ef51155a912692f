"""Loading, naming, validating and splitting a custom dataset."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from aptune.datasets import catalog, listing
from aptune.datasets.audit import check_images
from aptune.datasets.directories import is_run_directory
from aptune.datasets.items import Dataset
from aptune.datasets.sampling import split_holdout
from aptune.errors import require
from aptune.progress import Progress, hide_progress

_HOLDOUT_FRACTION = 0.2  # of each class, for each missing split


def make_absolute(path: str | os.PathLike[str]) -> Path:
    """Return an absolute path. Links are not resolved: a CSV's paths are relative to the link."""
    require(os.fspath(path), "the path of the data is empty")
    return Path(os.path.abspath(os.path.expanduser(path)))


def derive_name(path: Path) -> str:
    """Return the dataset name. A benchmark's name selects its template, so it is reserved."""
    if spec := listing.find_benchmark(path):
        return spec.name
    name = re.sub(r"\W+", "-", path.name if path.is_dir() else path.stem).strip("-") or "pictures"
    return f"{name}-own" if catalog.find_spec(name) else name


def get_config_values(path: Path) -> dict[str, str]:
    return {"DATASET.NAME": derive_name(path), "APTUNE.DATA": str(path)}


def check_output_location(data: Path, output: Path) -> None:
    """Reject an `output` that would be read as a class. Only a direct child run is skipped."""
    is_skipped = output.parent == data and (is_run_directory(output) or not output.exists())
    require(
        is_skipped or data not in output.parents,
        f"{output} is inside {data}, where it would be read as a class: put it elsewhere",
    )


def load_dataset(
    path: Path,
    progress: Progress = hide_progress,
    check_limits: Callable[[Dataset], None] = lambda listed: None,
) -> Dataset:
    """Read and validate a dataset. `check_limits` can reject it before any image is decoded."""
    listed = listing.read_listing(path)
    check_limits(listed)
    # A benchmark keeps its duplicates, so that results on it stay comparable.
    return validate_dataset(listed, not listing.find_benchmark(path), progress)


def validate_dataset(
    dataset: Dataset, drop_duplicates: bool = True, progress: Progress = hide_progress
) -> Dataset:
    names = dataset.classnames
    require(len(names) > 1, f"a classifier needs two or more classes, but the data has {names}")
    dataset = check_images(dataset, drop_duplicates, progress)
    if unseen := [names[label] for label in dataset.unseen_labels]:
        note = f"No training image, so classified zero-shot: {', '.join(unseen)}"
        dataset = replace(dataset, notes=(*dataset.notes, note))
    return dataset


def complete_splits(dataset: Dataset, may_hold_out: bool) -> Dataset:
    """Use val as test if there is none. With `may_hold_out`, take missing splits from train."""
    train, val, test = dataset.train_x, dataset.val, dataset.test
    if not test:
        val, test = [], val
    if may_hold_out and not test:
        train, test = split_holdout(train, _HOLDOUT_FRACTION)
    if may_hold_out and not val:
        train, val = split_holdout(train, _HOLDOUT_FRACTION)
    return replace(dataset, train_x=train, val=val, test=test)

"""CoOp's few-shot sampler and its split into base and new classes."""

import math
import random
from collections.abc import Iterable
from dataclasses import replace

from aptune.datasets.items import Dataset, Item
from aptune.errors import check_choice

MAX_VAL_SHOTS = 4


def group_by_label(items: Iterable[Item]) -> dict[int, list[Item]]:
    """Return each label's items in their given order, with labels in order of first appearance."""
    groups: dict[int, list[Item]] = {}
    for item in items:
        groups.setdefault(item.label, []).append(item)
    return groups


def sample_shots(dataset: Dataset, shots: int, seed: int) -> Dataset:
    """Keep the images that CoOp samples for `seed`. A class with fewer than `shots` keeps all."""
    rng = random.Random(seed)

    def sample(items: list[Item], count: int) -> list[Item]:
        groups = group_by_label(items).values()
        return [item for g in groups for item in (g if len(g) < count else rng.sample(g, count))]

    train = sample(dataset.train_x, shots)
    return replace(dataset, train_x=train, val=sample(dataset.val, min(shots, MAX_VAL_SHOTS)))


def count_base_classes(class_count: int) -> int:
    return math.ceil(class_count / 2)


def subsample_classes(dataset: Dataset, subset: str) -> Dataset:
    """Keep `all` classes, the first half (`base`, rounded up) or the rest (`new`, renumbered)."""
    labels = list(dataset.lab2cname)
    base_count = count_base_classes(len(labels))
    subsets = {"all": labels, "base": labels[:base_count], "new": labels[base_count:]}
    check_choice("DATASET.SUBSAMPLE_CLASSES", subset, subsets)
    if subset == "all":
        return dataset
    relabel = {old: new for new, old in enumerate(subsets[subset])}
    train, val, test = (
        [item._replace(label=relabel[item.label]) for item in items if item.label in relabel]
        for items in (dataset.train_x, dataset.val, dataset.test)
    )
    names = tuple(name for label, name in enumerate(dataset.names) if label in relabel)
    return Dataset(train, val, test, names, dataset.notes)


def split_holdout(items: list[Item], fraction: float) -> tuple[list[Item], list[Item]]:
    """Return the remaining items and a fixed, stratified holdout of `fraction` of each class."""
    rng = random.Random(0)
    paths: set[str] = set()
    for group in group_by_label(items).values():
        paths.update(item.impath for item in rng.sample(group, round(fraction * len(group))))
    return [i for i in items if i.impath not in paths], [i for i in items if i.impath in paths]

import hashlib
import json
import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aptune.datasets.catalog import load_dataset
from aptune.datasets.items import Dataset, Item
from aptune.datasets.sampling import sample_shots, subsample_classes


def make_items(labels):
    return [Item(f"{n}.jpg", label, f"class {label}") for n, label in enumerate(labels)]


@pytest.mark.slow
def test_all_45_cases_equal_coops_own_sampler(real_data):
    cases = json.loads((real_data / "caltech101-shots.json").read_text())["cases"]
    assert len(cases) == 45
    for case in cases:
        root = real_data / "images"
        dataset = load_dataset("caltech101", root, case["shots"], case["seed"], case["subsample"])
        for split, sampled in (("train", dataset.train_x), ("val", dataset.val)):
            paths = ["/".join(Path(item.impath).parts[-2:]) for item in sampled]
            digest = hashlib.sha256("\n".join(paths).encode()).hexdigest()
            assert {"count": len(paths), "first": paths[:3], "sha256": digest} == case[split]


def test_classes_are_sampled_in_order_of_first_appearance():
    train = make_items([1, 0, 1, 0, 1, 0])
    rng = random.Random(5)
    expected = rng.sample(train[0::2], 2) + rng.sample(train[1::2], 2)
    assert sample_shots(Dataset(train, [], []), 2, 5).train_x == expected


def test_only_classes_with_enough_images_consume_random_numbers():
    train = make_items([0, 0, 1, 1, 1, 2, 2, 2, 2, 2])
    rng = random.Random(0)
    expected = train[:2] + rng.sample(train[2:5], 3) + rng.sample(train[5:], 3)
    assert sample_shots(Dataset(train, [], []), 3, 0).train_x == expected


@given(st.integers(2, 30))
def test_base_and_new_partition_the_classes_and_start_at_zero(classes):
    listed = make_items(list(range(classes)) * 2)
    base, new = (
        subsample_classes(Dataset(listed, [], listed), subset) for subset in ("base", "new")
    )
    assert base.classnames + new.classnames == [f"class {c}" for c in range(classes)]
    assert base.num_classes - new.num_classes == classes % 2
    assert [item.label for item in new.test] == list(range(new.num_classes)) * 2

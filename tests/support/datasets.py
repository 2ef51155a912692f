"""A small real dataset in the layout of a benchmark."""

import json

#: Relative to the data root.
IMAGE_DIRECTORY = "caltech-101/101_ObjectCategories"
SPLIT_FILE = "caltech-101/split_zhou_Caltech101.json"


def select_items(items, count):
    """Return the first `count` of `items` in each of the first four classes."""
    groups = ([item for item in items if item.label == label] for label in range(4))
    return [item for group in groups for item in group[:count]]


def write_small_dataset(root, digits):
    """Write four classes of `digits` as Caltech101, each with 4 train, 2 val and 4 test images."""
    splits = {
        "train": select_items(digits.train_x, 4),
        "val": select_items(digits.val, 2),
        "test": select_items(digits.test, 4),
    }
    rows = {}
    for name, items in splits.items():
        rows[name] = [[item.impath, item.label, item.classname] for item in items]
        for item in items:
            path = root / IMAGE_DIRECTORY / item.impath
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(item.content)
    (root / SPLIT_FILE).write_text(json.dumps(rows))
    return root

"""One reader per benchmark layout."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image
lazy from sklearn.datasets import load_digits

from aptune.datasets.directories import IMAGE_SUFFIXES, is_ignored_file
from aptune.datasets.items import SPLITS, Dataset, Item
from aptune.datasets.sampling import split_holdout
from aptune.datasets.spec import Location
from aptune.errors import AptuneError, format_truncated_list, require
from aptune.io.files import read_json, read_text

_DIGIT_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_DIGIT_MAX_VALUE = 16
_DIGIT_SIZE = 64  # crops are whole pixels, and the 8 x 8 originals have too few


class MissingImagesError(AptuneError):
    all_items: list[Item]  # every listed item, missing or not


def find_split_file(location: Location) -> Path:
    return location.get_file(f"split_zhou_{location.spec.name}.json")


def read_split_json(location: Location) -> Dataset:
    dataset = parse_split_json(find_split_file(location), location.get_image_directory())
    return _require_files(dataset)


def parse_split_json(path: Path, image_directory: Path) -> Dataset:
    """Parse CoOp's `split_zhou_*.json`: per split, a list of [path, label, class name]."""
    content = read_json(path)
    names: dict[int, str] = {}

    def parse_row(split: str, row: Any) -> Item:
        match row:
            case [str(file), label, str(name)] if str(label).isdecimal() and name.strip():
                item = Item(os.path.join(image_directory, file), int(label), name)
            case _:
                raise AptuneError(f"{path}: {row!r} in {split!r} is not [path, label, class name]")
        if split == "train" and (first := names.setdefault(item.label, name)) != name:
            raise AptuneError(f"{path} calls label {label} both {first!r} and {name!r}")
        return item

    for split in SPLITS:
        has_list = isinstance(content, dict) and isinstance(content.get(split), list)
        require(has_list, f"{path} has no list named {split!r}")
    train, val, test = ([parse_row(split, row) for row in content[split]] for split in SPLITS)
    return Dataset(train, val, test)


def read_aircraft(location: Location) -> Dataset:
    variants, images = location.get_file("variants.txt"), location.get_image_directory()
    labels = {name: label for label, name in enumerate(_read_lines(variants).values())}

    def read_split(split: str) -> list[Item]:
        path = location.get_file(f"images_variant_{split}.txt")
        return [
            Item(os.path.join(images, f"{key}.jpg"), _get_value(labels, name, path, variants), name)
            for key, name in _read_mapping(path).items()
        ]

    train, val, test = map(read_split, SPLITS)
    unused = format_truncated_list(sorted(set(labels) - {item.classname for item in train}))
    require(not unused, f"{variants} lists variants with no training image: {unused}")
    return _require_files(Dataset(train, val, test))


def read_cub(location: Location) -> Dataset:
    """Return the official split, with a fixed 20% of each class's training images as val."""
    stems = ("images", "classes", "image_class_labels", "train_test_split")
    image_file, class_file, label_file, split_file = (location.get_file(f"{s}.txt") for s in stems)
    names, class_ids, split_flags = map(_read_mapping, (class_file, label_file, split_file))
    require(all(map(str.isdecimal, names)), f"{class_file}: each line must begin with a number")
    names = {key: name.split(".", 1)[-1].replace("_", " ") for key, name in names.items()}
    images = location.get_image_directory()
    splits: dict[str, list[Item]] = {"1": [], "0": []}
    for image_id, file in _read_mapping(image_file).items():
        class_id = _get_value(class_ids, image_id, image_file, label_file)
        flag = _get_value(split_flags, image_id, image_file, split_file)
        require(flag in splits, f"{split_file}: image {image_id} has {flag!r}, expected 0 or 1")
        name = _get_value(names, class_id, label_file, class_file)
        splits[flag].append(Item(os.path.join(images, file), int(class_id) - 1, name))
    return _require_files(Dataset(*split_holdout(splits["1"], 0.2), splits["0"]))


def read_imagenet(location: Location) -> Dataset:
    """Return train and test. The `val` directory is the test set, so nothing is fitted on it."""
    train, test = map(location.get_image_directory, ("train", "val"))
    classes = _read_wordnet_classes(location, train)
    return Dataset(_list_images(train, classes), [], _list_images(test, classes))


def read_imagenet_variant(location: Location) -> Dataset:
    images = location.get_image_directory()
    items = _list_images(images, _read_wordnet_classes(location, images))
    return Dataset(items, [], items)


def read_imagenet_v2(location: Location) -> Dataset:
    """Read class directories that are named by line index in `classnames.txt`."""
    names = _read_mapping(location.get_file("classnames.txt")).values()
    items = _list_images(location.get_image_directory(), {str(i): n for i, n in enumerate(names)})
    return Dataset(items, [], items)


def read_digits(location: Location) -> Dataset:
    """Return scikit-learn's 1,797 digits (Alpaydin and Kaynak, UCI), split 50/20/30 as in CoOp."""
    items, size = [], (_DIGIT_SIZE, _DIGIT_SIZE)
    for index, (values, label) in enumerate(zip(*load_digits(return_X_y=True))):
        gray = (255 - values * 255 / _DIGIT_MAX_VALUE).round().astype("uint8").reshape(8, 8)
        pixels = Image.fromarray(gray).resize(size, Image.Resampling.BICUBIC).tobytes()
        # The bytes seed the crops, and the output of Pillow's PGM writer varies between versions.
        pgm = f"P5 {_DIGIT_SIZE} {_DIGIT_SIZE} 255\n".encode() + pixels
        items.append(Item(f"digits/{index:04}.pgm", int(label), _DIGIT_NAMES[label], content=pgm))
    rest, test = split_holdout(items, 3 / 10)
    return Dataset(*split_holdout(rest, 2 / 7), test)


def _read_wordnet_classes(location: Location, parent: Path) -> dict[str, str]:
    """Return the class name of each directory in `parent`, in label order."""
    path = location.get_file("classnames.txt")
    names = _read_mapping(path)
    ids = sorted(e.name for e in os.scandir(parent) if e.is_dir() and not is_ignored_file(e.name))
    return {wordnet_id: _get_value(names, wordnet_id, parent, path) for wordnet_id in ids}


def _list_images(parent: Path, classes: Mapping[str, str]) -> list[Item]:
    """Return each class's files, sorted so that the shots do not depend on the file system."""
    items = []
    for label, (directory, name) in enumerate(classes.items()):
        path = parent / directory
        require(path.is_dir(), f"the class directory {path} is missing")
        files = sorted(file for file in os.listdir(path) if not is_ignored_file(file))
        files = [file for file in files if file.lower().endswith(IMAGE_SUFFIXES)]
        require(files, f"the class directory {path} contains no images")
        items += [Item(f"{path}{os.sep}{file}", label, name) for file in files]
    return items


def _read_lines(path: Path) -> dict[int, str]:
    """Return the non-blank lines by line number, with whitespace collapsed."""
    lines = (" ".join(line.split()) for line in read_text(path).splitlines())
    return {number: line for number, line in enumerate(lines, 1) if line}


def _read_mapping(path: Path) -> dict[str, str]:
    mapping: dict[str, str] = {}
    for number, line in _read_lines(path).items():
        key, _, value = line.partition(" ")
        if not (value and key.isalnum() and key[-1].isdecimal()):
            raise AptuneError(f"{path}, line {number}: {line!r} is not an id, a space and a value")
        if mapping.setdefault(key, value) != value:
            raise AptuneError(f"{path}, line {number}: the id {key} is listed with two values")
    return mapping


def _get_value[T](mapping: Mapping[str, T], key: str, used_in: Path, defined_in: Path) -> T:
    if key not in mapping:
        raise AptuneError(f"{used_in} has {key!r}, which {defined_in} does not list")
    return mapping[key]


def _require_files(dataset: Dataset) -> Dataset:
    """Return `dataset` if every listed image exists, so that failure does not depend on a seed."""
    if missing := [item.impath for item in dataset.all_items if not os.path.isfile(item.impath)]:
        examples = format_truncated_list(missing, 3)
        error = MissingImagesError(f"{len(missing):,} listed image(s) missing: {examples}")
        error.all_items = dataset.all_items
        raise error
    return dataset

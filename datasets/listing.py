"""Listing a custom dataset: class directories, a CSV file or a CoOp split file."""

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from aptune.datasets import catalog
from aptune.datasets.directories import is_image, iter_files, list_children
from aptune.datasets.items import SPLITS, Dataset, Item
from aptune.datasets.readers import parse_split_json
from aptune.datasets.spec import Spec
from aptune.errors import AptuneError, format_truncated_list, require
from aptune.io.tables import read_table

_SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_COLUMNS = {
    "path": (
        *("path", "image path", "file path", "filepath", "impath", "file name", "filename"),
        *("file", "image", "picture", "photo"),
    ),
    # Names come first: a `label` column beside them may hold numbers, which CLIP cannot use.
    "label": ("class name", "classname", "label name", "label", "class", "category"),
    "split": ("split",),
}


class Entry(NamedTuple):
    """An image of a class or, without `path`, only the class name."""

    classname: str
    path: str = ""
    split: str = "train"
    content: bytes | None = None


def read_listing(path: Path) -> Dataset:
    require(path.exists(), f"{path} does not exist")
    if path.is_dir():
        return _read_class_directories(path)
    if path.suffix.lower() == ".json":
        return _read_split_file(path)
    if path.suffix.lower() in (".csv", ".tsv", ".txt"):
        return _read_csv(path)
    raise AptuneError(f"{path} is not a directory, a CSV of paths and labels, or a CoOp split file")


def build_dataset(
    entries: Sequence[Entry], names: Sequence[str], notes: Iterable[str] = ()
) -> Dataset:
    """Return a custom dataset whose labels are indices into `names`."""
    spellings: dict[str, str] = {}
    for name in names:
        other = spellings.setdefault(" ".join(name.replace("_", " ").casefold().split()), name)
        hint = "use one spelling if they are one class, or else rename one"
        require(other == name, f"the classes {other!r} and {name!r} read the same to CLIP: {hint}")
    labels = {name: label for label, name in enumerate(names)}
    splits: dict[str, list[Item]] = {split: [] for split in SPLITS}
    for name, path, split, content in entries:
        if path:
            splits[split].append(Item(path, labels[name], name, content=content, is_custom=True))
    return Dataset(splits["train"], splits["val"], splits["test"], tuple(names), tuple(notes))


def find_benchmark(path: Path) -> Spec | None:
    """Return the benchmark whose split file has the name of `path`."""
    match = re.fullmatch(r"split_zhou_(\w+)\.json", path.name)
    return catalog.find_spec(match[1]) if match else None


def _build_sorted_dataset(entries: Sequence[Entry], notes: Iterable[str] = ()) -> Dataset:
    # macOS and Linux encode accents differently.
    entries = [e._replace(classname=unicodedata.normalize("NFC", e.classname)) for e in entries]
    return build_dataset(entries, sorted({entry.classname for entry in entries}), notes)


def _read_class_directories(root: Path) -> Dataset:
    directories = [path for path in list_children(root) if path.is_dir()]
    splits = _find_split_directories(root, directories)
    skipped = [path for path in directories if path not in splits] if splits else []
    children = {parent: list_children(parent) for parent in (root, *splits)}
    broken = [str(path) for paths in children.values() for path in paths if not path.exists()]
    require(not broken, f"broken links: {format_truncated_list(broken)}. Repair or remove them")
    entries, is_nested, notes = [], [], []
    for parent, split in (splits or {root: "train"}).items():
        skipped += [path for path in children[parent] if is_image(path) and not path.is_dir()]
        for directory in filter(Path.is_dir, children[parent]):
            entries.append(Entry(directory.name))
            for file in iter_files(directory):
                if is_image(file):
                    entries.append(Entry(directory.name, str(file), split))
                    is_nested.append(file.parent != directory)
                elif file.name.lower() not in ("thumbs.db", "desktop.ini"):
                    skipped.append(file)
    require(entries, f"there is no class directory in {root}: create one per class, named after it")
    if skipped:
        names = format_truncated_list([str(path.relative_to(root)) for path in skipped])
        notes.append(f"Skipped, as not an image in a class directory: {names}")
    if is_nested and all(is_nested):
        names = format_truncated_list(sorted({entry.classname for entry in entries}))
        notes.append(
            f"The classes are {names}, but every image is in a subdirectory. If those are the "
            "classes, pass their parent directory, or name the splits train, val and test"
        )
    return _build_sorted_dataset(entries, notes)


def _find_split_directories(root: Path, directories: list[Path]) -> dict[Path, str]:
    """Return each directory's split, or {} if they are classes (`train` can be a class)."""
    splits = {p: split for p in directories if (split := _SPLIT_ALIASES.get(p.name.lower()))}
    in_train = [child for p in splits if splits[p] == "train" for child in list_children(p)]
    if len(splits) == len(directories):
        require(in_train or not directories, f"{root} has no train directory, or an empty one")
        return splits
    if not any(path.is_dir() for path in in_train):
        return {}
    require(
        len(splits) > 1 or any(map(is_image, in_train)),
        f"in {root}, train may be a class or the training split. If it is the split, pass that "
        "directory; if it is a class, put an image directly in it",
    )
    return splits if len(splits) > 1 else {}


def _read_csv(path: Path) -> Dataset:
    entries = []
    for source_location, cells in read_table(path, _COLUMNS, optional=["split"]):
        name, split = " ".join(cells["label"].split()), cells.get("split") or "train"
        require(name, f"{source_location} has no label")
        if split.lower() not in _SPLIT_ALIASES:
            raise AptuneError(f"{source_location}: {split!r} is not train, val or test")
        file = _resolve_path(path.parent, cells["path"]) if cells["path"] else ""
        entries.append(Entry(name, file, _SPLIT_ALIASES[split.lower()]))
    return _build_sorted_dataset(entries)


def _resolve_path(directory: Path, file: str) -> str:
    """Return the spelling of `file` that exists, allowing for Windows slashes and macOS accents."""
    spellings = (unicodedata.normalize(form, file.replace("\\", "/")) for form in ("NFC", "NFD"))
    paths = [os.path.join(directory, os.path.expanduser(name)) for name in (file, *spellings)]
    return next(filter(os.path.exists, paths), paths[0])


def _read_split_file(path: Path) -> Dataset:
    spec, listed = find_benchmark(path), parse_split_json(path, Path())
    require(listed.all_items, f"{path} lists no image")
    images = _find_image_directory(path, spec, [item.impath for item in listed.all_items])
    # The training split's names take precedence, as in CoOp.
    names = {item.label: item.classname for item in reversed(listed.all_items)}
    gaps = format_truncated_list([str(label) for label in range(len(names)) if label not in names])
    require(not gaps, f"{path} has no image with label {gaps}: labels start at 0")
    train, val, test = (
        [item._replace(impath=str(images / item.impath), is_custom=not spec) for item in split]
        for split in (listed.train_x, listed.val, listed.test)
    )
    return Dataset(train, val, test, tuple(names[label] for label in range(len(names))))


def _find_image_directory(path: Path, spec: Spec | None, files: Sequence[str]) -> Path:
    """Return the directory that `files` are relative to: the split file's, or a child of it."""

    def has_files(directory: Path) -> bool:
        return any(os.path.isfile(directory / file) for file in files[:: 1 + len(files) // 20])

    defaults = [path.parent / name for name in (spec.image_directory if spec else "", "", "images")]
    if default := next(filter(has_files, defaults), None):
        return default
    matches = list(filter(has_files, list_children(path.parent)))
    require(matches, f"{path} lists {files[0]}, which is not in its directory or a child of it")
    names = format_truncated_list([match.name for match in matches])
    require(len(matches) == 1, f"{path} matches {names}: rename the right directory to `images`")
    return matches[0]

"""The input of interfaces.py: a subset of a real dataset, laid out for every command."""

import csv
import json
import random
import shutil
from pathlib import Path
from typing import NamedTuple

from aptune.datasets.items import Dataset
from aptune.datasets.sampling import group_by_label


class Size(NamedTuple):
    """The class count, then the counts per class."""

    classes: int
    shots: int
    val: int
    test: int
    texts: int


SIZES = {"small": Size(4, 2, 1, 3, 10), "large": Size(50, 4, 1, 4, 40)}
_LAYOUTS = {
    "caltech-101/101_ObjectCategories": "split_zhou_Caltech101.json",
    "oxford_pets/images": "split_zhou_OxfordPets.json",
}
_MIN_TEXT_CLASSES = 15


class Workload:
    """The first classes of `source` as `caltech101`, the next as the OOD dataset `oxford_pets`."""

    def __init__(self, root: Path, size: Size, backbone: str, source: Dataset) -> None:
        self.root, self.size, self.backbone, self.data = root, size, backbone, root / "data"
        #: Laid out as SPLIT/CLASS/FILE.
        self.images = self.data / "caltech-101" / "101_ObjectCategories"
        self.classnames = source.classnames[: size.classes]
        self.test_count = size.classes * size.test
        self.image_count = size.classes * (size.shots + size.val + size.test)
        for index, (directory, split_file) in enumerate(_LAYOUTS.items()):
            self._copy_images(source, index * size.classes, self.data / directory, split_file)
        (root / "images.txt").write_text("\n".join(map(str, self.images.glob("*/*/*"))))
        self._write_texts(source.classnames)

    def get_output(self, feature: str, interface: str = "empty cache") -> Path:
        return self.root / "output" / feature / interface

    def _copy_images(self, source: Dataset, offset: int, directory: Path, split_file: str) -> None:
        splits = {"train": source.train_x, "val": source.val, "test": source.test}
        rows: dict[str, list] = {split: [] for split in splits}
        for (split, items), count in zip(splits.items(), self.size[1:]):
            groups = group_by_label(items)
            for label in range(self.size.classes):
                for index, item in enumerate(groups[offset + label][:count]):
                    path = Path(split, item.classname, f"{index}{Path(item.impath).suffix}")
                    (directory / path).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(item.impath, directory / path)
                    rows[split].append([path.as_posix(), label, item.classname])
        directory.with_name(split_file).write_text(json.dumps(rows))

    def _write_texts(self, classnames: list[str]) -> None:
        """Write sentences of typical length, each of which names its class."""
        rng, words = random.Random(0), " ".join(classnames).split()
        rows = [
            (f"{name} {' '.join(rng.choices(words, k=rng.randint(5, 20)))}", name)
            for name in classnames[: max(self.size.classes, _MIN_TEXT_CLASSES)]
            for _ in range(self.size.texts)
        ]
        with (self.root / "texts.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *rows])
        (self.root / "texts.txt").write_text("\n".join(text for text, _ in rows))

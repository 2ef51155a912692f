"""Labeled images and their splits, under Dassl's attribute names."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

SPLITS = ("train", "val", "test")


class Item(NamedTuple):
    """A labeled image. `content` holds its encoded bytes if there is no file at `impath`."""

    impath: str
    label: int
    classname: str
    domain: int = 0
    content: bytes | None = None
    is_custom: bool = False  # decode as a viewer does, rather than as CoOp does


@dataclass(frozen=True)
class Dataset:
    """Three splits, and `notes` for the user. Classes listed in `names` need no training image."""

    train_x: list[Item]
    val: list[Item]
    test: list[Item]
    names: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def all_items(self) -> list[Item]:
        return [*self.train_x, *self.val, *self.test]

    @cached_property
    def lab2cname(self) -> dict[int, str]:
        if self.names:
            return dict(enumerate(self.names))
        return dict(sorted({item.label: item.classname for item in self.train_x}.items()))

    @cached_property
    def classnames(self) -> list[str]:
        return list(self.lab2cname.values())

    @property
    def num_classes(self) -> int:
        return len(self.lab2cname)

    @property
    def unseen_labels(self) -> list[int]:
        """The labels that have no training image."""
        return sorted(set(self.lab2cname) - {item.label for item in self.train_x})

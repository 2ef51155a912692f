"""The declaration of a benchmark dataset, and its location on disk."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from aptune.datasets.items import Dataset
from aptune.errors import AptuneError, require
from aptune.io.files import hash_file, hash_values, read_json

DEFAULT_TEMPLATE = "a photo of a {}."


@dataclass(frozen=True)
class Resource:
    """A published file. `urls` are its mirrors, and `page` says how to get it manually.

    `checksum` is `md5:` or `sha256:` and a digest of the bytes, or `json:` and one of the parsed
    content. `provides` lists the paths that it adds to the dataset's directory. An archive's
    `subdirectory` is extracted to `destination`, and members that match `nested_glob` are
    extracted in turn. `postprocess` is then called on the dataset's directory.
    """

    name: str
    urls: tuple[str, ...]
    checksum: str
    provides: tuple[str, ...]
    page: str = ""
    subdirectory: str = ""
    destination: str = ""
    nested_glob: str = ""
    postprocess: Callable[[Path], None] | None = None

    @property
    def is_archive(self) -> bool:
        return self.provides != (self.name,)

    @property
    def source(self) -> str:
        return self.page or " or ".join(self.urls)

    def describe_mismatch(self, path: Path) -> str:
        """Return how `path` fails the checksum, or "" if it passes or none is known."""
        if not self.checksum:
            return ""
        kind, expected = self.checksum.split(":")
        try:
            actual = hash_values(read_json(path)) if kind == "json" else hash_file(path, kind)
        except AptuneError:
            return "it is not valid JSON"
        return "" if actual == expected else f"its {kind} checksum is {actual}, not {expected}"


@dataclass(frozen=True)
class Spec:
    """A benchmark dataset. CoOp registers it as `name`, and its scripts call it `config`.

    Its images are in `<data root>/<directory>/<image_directory>`. The last of `resources` holds its
    split or class names. A `test_only` dataset has a single list of images.
    """

    name: str
    config: str
    directory: str
    image_directory: str
    read: Callable[[Location], Dataset]
    resources: tuple[Resource, ...] = ()
    template: str = DEFAULT_TEMPLATE
    flips: bool = True
    test_only: bool = False


@dataclass(frozen=True)
class Location:
    """A dataset in a data root. Errors for missing paths say how to get them."""

    spec: Spec
    root: Path

    @property
    def path(self) -> Path:
        return self.root / self.spec.directory

    def list_missing_paths(self) -> list[str]:
        """Return the paths that the resources provide and that are absent or empty."""
        names = dict.fromkeys(name for file in self.spec.resources for name in file.provides)
        return [name for name in names if _is_missing(self.path / name)]

    def get_image_directory(self, split: str = "") -> Path:
        return self._get_directory(self.path / self.spec.image_directory / split)

    def get_file(self, name: str) -> Path:
        path, source = self._get_directory(self.path) / name, self.spec.resources[-1].source
        require(path.is_file(), f"{path} is missing: get it from {source}, or {self._hint}")
        return path

    def _get_directory(self, path: Path) -> Path:
        require(
            self.root.is_dir(),
            f"the data directory {self.root} does not exist: set DATA, --data or --root to the "
            f"directory that contains {self.spec.directory}/, or {self._hint}",
        )
        require(path.is_dir(), f"{self.spec.name} needs the directory {path}: {self._hint}")
        return path

    @property
    def _hint(self) -> str:
        return f"run `aptune data get {self.spec.config}`"


def _is_missing(path: Path) -> bool:
    if path.is_symlink():  # the user made it, so keep it even if it is broken
        return False
    return not os.listdir(path) if path.is_dir() else not path.exists()

"""What a fitted model knows besides its weights: classifier.json and classifier.safetensors."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from aptune.errors import AptuneError, format_error, require
from aptune.io.files import hash_file, write_atomically
from aptune.metrics.abstention import Familiarity, Thresholds
from aptune.runs.directory import CLASSIFIER_FILE, CLASSIFIER_TENSORS_FILE, RunDirectory


@dataclass(frozen=True)
class ModelMetadata:
    """The classes and the abstention rule.

    `labels` are the classes as Python's `fit` was given them. `cached_tensors` are outputs of the
    backbone, stored so that predicting need not run the text tower.
    """

    classnames: list[str]
    labels: list[Any]
    shot_counts: list[int]
    notes: list[str] = field(default_factory=list)
    thresholds: Thresholds = field(default_factory=Thresholds)
    familiarity: Familiarity | None = None
    cached_tensors: Mapping[str, Tensor] = field(default_factory=dict)

    @classmethod
    def from_run(cls, directory: RunDirectory) -> Self:
        content = directory.read_file(CLASSIFIER_FILE)
        if content is None:  # a run on a benchmark dataset stores only its class names
            names = (directory.read_metrics() or {}).get("classnames", [])
            return cls(names, names, [1] * len(names))
        path = directory.path / CLASSIFIER_TENSORS_FILE
        require(path.is_file(), f"{path} is missing: copy the whole run directory")
        require(hash_file(path) == content.get("sha256"), f"{path} is damaged")
        try:
            tensors = load(path.read_bytes())
            arrays = [tensors.pop(name).numpy() for name in Familiarity._fields if name in tensors]
            return cls(
                content["classnames"],
                content.get("labels", content["classnames"]),
                content["pictures"],
                content["notes"],
                Thresholds(**content["thresholds"]),
                Familiarity(*arrays) if arrays else None,
                tensors,
            )
        except (KeyError, TypeError, SafetensorError) as error:
            message = f"{directory.path / CLASSIFIER_FILE} is damaged: {format_error(error)}"
            raise AptuneError(message) from error

    def write_tensors(self, directory: RunDirectory) -> dict[str, Any]:
        """Write classifier.safetensors, and return the content of its classifier.json."""
        arrays = map(torch.from_numpy, self.familiarity or ())
        tensors = {**dict(zip(Familiarity._fields, arrays)), **self.cached_tensors}
        path = directory.path / CLASSIFIER_TENSORS_FILE
        write_atomically(path, save({key: t.cpu().contiguous() for key, t in tensors.items()}))
        return {
            "classnames": self.classnames,
            "pictures": self.shot_counts,
            "thresholds": asdict(self.thresholds),
            "notes": self.notes,
            "sha256": hash_file(path),
        }

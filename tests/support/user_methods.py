"""Users' method files: those of docs/extending.md, and commands that run them."""

import re
import sys
from pathlib import Path

import pytest

from aptune import plugins
from aptune.methods import registry
from aptune.third_party.seam import TRAINER_REGISTRY, cfg_default
from aptune.trainers import TRAINERS

PAGE = (Path(__file__).parents[2] / "docs/extending.md").read_text()
TIP_ADAPTER, SHIFT = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)

#: Trained, with a dropout layer and parameters that come from the shots.
ADAPTER = """
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from aptune.methods import Zeroshot, register_method

GAIN = 10


@register_method
class Adapter(Zeroshot):
    @dataclass(frozen=True)
    class Settings:
        ratio: float = 0.2

    defaults = {"OPTIM.MAX_EPOCH": 3, "APTUNE.VIEWS": 1, "MODEL.BACKBONE.NAME": "ViT-B/32"}
    per_class, takes_unseen_classes = ("values",), True

    def set_support_features(self, features, labels):
        self.keys = torch.nn.Parameter(features.clone())
        self.values = F.one_hot(labels, len(self.text)).T.float()

    def forward(self, features):
        cache = F.normalize(features["cls"], dim=-1) @ self.keys.T @ self.values.T
        return super().forward(features) + GAIN * self.settings.ratio * cache
"""


@pytest.fixture
def write_plugin(tmp_path, monkeypatch):
    """Return a function that writes a method file, and unregister its classes afterwards."""
    registries = [registry._methods, TRAINERS, plugins._loaded, cfg_default.TRAINER]
    registries += vars(TRAINER_REGISTRY).values()
    snapshots = [(each, dict(each)) for each in registries if isinstance(each, dict)]
    monkeypatch.setattr("sys.path", list(sys.path))

    def restore_registries():
        for each, snapshot in snapshots:
            for key in each.keys() - snapshot.keys():
                del each[key]

    def write(source):
        restore_registries()
        (tmp_path / "method.py").write_text(source)
        return tmp_path / "method.py"

    yield write
    restore_registries()

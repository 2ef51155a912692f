"""Helpers for the tests of `aptune sweep`."""

import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from aptune import plugins, trainers
from aptune.methods import registry
from aptune.runs.naming import ALIAS_PREFIX
from aptune.sweep.grid import plan_sweep
from aptune.third_party.seam import TRAINER_REGISTRY, cfg_default

PLUGIN = """
from dataclasses import dataclass
import torch
from aptune.methods import ClosedForm, register_method

@register_method
class Scaled(ClosedForm):
    uses_mirror, per_class = False, ("bias",)
    {declaration}

    @dataclass(frozen=True)
    class Settings:
        ratio: float = {ratio}

    def fit(self, views, labels):
        self.bias = torch.zeros(len(self.text))

    def compute_tuned_logits(self, features, zero_shot_logits):
        return {factor} * self.settings.ratio * zero_shot_logits + self.bias
"""


@contextmanager
def install_plugin(path):
    """Yield a function that writes the method Scaled to `path`, and unregister it afterwards."""

    def write_plugin(ratio=0.5, factor=1, declaration=""):
        path.parent.mkdir(exist_ok=True)
        path.write_text(PLUGIN.format(ratio=ratio, factor=factor, declaration=declaration))

    write_plugin()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plugins, "_loaded", {})
        patch.setattr(sys, "path", list(sys.path))
        try:
            yield write_plugin
        finally:
            # The stand-in's registry and Dassl's name their mapping differently.
            mappings = [value for value in vars(TRAINER_REGISTRY).values() if type(value) is dict]
            for mapping in (registry._methods, trainers.TRAINERS, *mappings):
                for name in ("Scaled", f"{ALIAS_PREFIX}Scaled"):
                    mapping.pop(name, None)
            cfg_default.TRAINER.pop("SCALED", None)
            sys.modules.pop(path.stem, None)


def plan_small_sweep(root, seeds, *protocols, trainer="GDA", **changes):
    """Return a one-shot sweep on the small dataset in `root`, into ./output."""
    settings = {"dataset": "caltech101", "shots": 1, "trainer": trainer, "config": "vit_b32"}
    settings |= {"data": str(root), "output": Path("output"), **changes}
    return plan_sweep([(settings, protocol) for protocol in protocols or ["fewshot"]], seeds, ())


def read_timestamps(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


def wait_until(condition, timeout=180, interval=0.1):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(interval)
    return value

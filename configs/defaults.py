"""Adding aptune's config keys, and those of every registered method, to Dassl's."""

from yacs.config import CfgNode

from aptune.engine.settings import ADDED_KEYS
from aptune.methods.registry import get_methods
from aptune.runs.config import to_config


def extend_config(cfg: CfgNode) -> CfgNode:
    """Add the keys that `cfg` lacks, change none that it has, and return it."""
    defaults = dict(ADDED_KEYS)
    for name, method in get_methods().items():
        defaults |= to_config(method.Settings(), f"TRAINER.{name}")
    for key, value in defaults.items():
        *parents, name = key.split(".")
        node = cfg
        for parent in parents:
            node = node.setdefault(parent, CfgNode())
        node.setdefault(name, value)
    return cfg

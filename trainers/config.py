"""Completing a yacs config for a method, and choosing the keys that identify its run."""

from collections.abc import Collection
from pathlib import Path

from yacs.config import CfgNode

from aptune.backbone.outputs import PIXELS
from aptune.configs.merging import merge_values
from aptune.engine.settings import ADDED_KEYS, FIXED_VALUES, RunSettings, select_by_shots
from aptune.inference.stored_config import get_earlier_defaults
from aptune.methods import ClosedForm, Method
from aptune.methods.registry import find_method
from aptune.runs.config import flatten_config
from aptune.runs.directory import RunDirectory
from aptune.runs.identity import REVISION_KEY, Identity, get_revision
from aptune.runs.naming import INCIDENTAL_KEYS
from aptune.third_party.standin import DEFAULTS


def find_declaration(trainer: type) -> type[Method]:
    """Return the method of `trainer` or of its nearest base that has a registered one."""
    methods = (find_method(getattr(base, "method", "")) for base in trainer.__mro__)
    return next((method for method in methods if method.name), Method)


def complete_config(cfg: CfgNode, method: type[Method]) -> CfgNode:
    """Return a frozen copy of `cfg` with the values that follow from `method`."""
    cfg = cfg.clone()
    cfg.defrost()
    cfg.APTUNE.REVISION = cfg.APTUNE.REVISION or method.revision
    get_earlier_defaults(method, cfg.APTUNE.REVISION)  # rejects an unknown revision
    if issubclass(method, ClosedForm):  # the solve counts as the only epoch
        cfg.OPTIM.MAX_EPOCH, cfg.TEST.FINAL_MODEL = 1, "last_step"
    if cfg.OPTIM.MAX_EPOCH == -1:
        cfg.OPTIM.MAX_EPOCH = select_by_shots(method.epochs_by_shots, cfg.DATASET.NUM_SHOTS)
    if PIXELS in method.outputs:
        cfg.APTUNE.VIEWS = 0
    cfg.freeze()
    return cfg


def find_earlier_run(method: type[Method], *directories: str) -> Identity:
    """Return the identity of the first run in `directories` if it has an earlier revision."""
    for directory in filter(None, directories):
        if identity := RunDirectory(Path(directory).expanduser()).read_identity():
            is_same_method = identity.get("method") == method.name
            return identity if is_same_method and get_revision(identity) < method.revision else {}
    return {}


def apply_stored_revision(cfg: CfgNode, method: type[Method], *directories: str) -> CfgNode:
    """Return `cfg` under the revision of an earlier run in `directories`, unless it names one.

    This serves hosts, whose config is already merged: a key whose default has changed since
    takes that run's value.
    """
    if cfg.APTUNE.REVISION or not (identity := find_earlier_run(method, *directories)):
        return cfg
    cfg, revision = cfg.clone(), get_revision(identity)
    defaults = get_earlier_defaults(method, revision)
    values = {key: identity.get(key, value) for key, value in defaults.items()}
    merge_values(cfg, {**values, REVISION_KEY: revision})
    return cfg


def select_identity_keys(
    settings: RunSettings, identifiers: Collection[str]
) -> tuple[list[str], list[str]]:
    """Return the keys that affect a result: those of all methods, and those of this one.

    The latter lie in its own node, or in one that a user's source names among its `identifiers`.
    """
    nodes = {settings.method_name.upper(), settings.trainer_name.upper(), *identifiers}

    def is_method_key(key: str) -> bool:
        *parents, name = key.upper().removeprefix("TRAINER.").split(".")
        return not nodes.isdisjoint(parents or [name])

    # A weights file may move, so a digest of the weights stands for the backbone's name.
    keys = settings.config.keys() - {*INCIDENTAL_KEYS, *FIXED_VALUES, "MODEL.BACKBONE.NAME"}
    shared_keys = keys & {*flatten_config(DEFAULTS), *ADDED_KEYS}
    return list(shared_keys), list(filter(is_method_key, keys - shared_keys))

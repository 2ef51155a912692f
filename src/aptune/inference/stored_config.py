"""The config of a stored run, under the revision of its method that made it."""

from collections.abc import Mapping
from typing import Any

import torch

from aptune.engine.settings import ADDED_KEYS
from aptune.errors import require
from aptune.methods import Method
from aptune.methods.registry import get_methods
from aptune.plugins import load_entry_points
from aptune.runs.config import read_config_file
from aptune.runs.directory import RunDirectory
from aptune.runs.identity import REVISION_KEY, get_revision


def get_earlier_defaults(method: type[Method], revision: int) -> Mapping[str, Any]:
    """Return the values that `revision` had for the config keys that have changed since."""
    require(
        1 <= revision <= method.revision,
        f"{REVISION_KEY} is {revision}, but {method.name} has revisions 1 to {method.revision}: "
        "a later one needs a newer aptune",
    )
    values: dict[str, Any] = {}
    for earlier in reversed(range(revision, method.revision)):
        values |= method.earlier_defaults.get(earlier, {})
    return values


def read_stored_config(directory: RunDirectory, backbone: str = "") -> dict[str, Any]:
    """Return the run's config values for this machine, with keys that were added since."""
    identity, path = directory.read_identity(), directory.path
    require("method" in identity, f"the run in {path} is not of an image classifier")
    has_model = identity["task"] == "train" or not identity["loaded weights"]
    require(has_model, f"{path} only tested a model: name the directory of the run that trained it")
    if identity["method"] not in get_methods():
        load_entry_points()
    method, revision = get_methods().get(identity["method"]), get_revision(identity)
    config = {
        **ADDED_KEYS,
        **(get_earlier_defaults(method, revision) if method else {}),
        **read_config_file(path / "config.yaml"),
        **{"OUTPUT_DIR": str(path), "RESUME": "", "VERBOSE": False},
        REVISION_KEY: revision,
    }
    if backbone:
        config["MODEL.BACKBONE.NAME"] = backbone
    if config["APTUNE.PRECISION"] == "fp16" and not torch.cuda.is_available():
        config["APTUNE.PRECISION"] = "auto"
    return config

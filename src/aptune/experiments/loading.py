"""Reopening a finished run: its model alone, or with its data."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

lazy from yacs.config import CfgNode

from aptune.datasets.items import Dataset
from aptune.errors import require
from aptune.inference.metadata import ModelMetadata
from aptune.inference.model import FittedModel
from aptune.inference.stored_config import read_stored_config
from aptune.methods.fingerprint import compute_fingerprint
from aptune.methods.registry import get_methods
from aptune.runs.config import flatten_config
from aptune.runs.directory import RunDirectory
from aptune.runs.identity import SOURCE_KEY, describe_differences
from aptune.runs.naming import strip_alias_prefix
lazy from aptune.configs.merging import merge_values
lazy from aptune.experiments.jobs import get_trainer_class
lazy from aptune.lifecycle.data import LibraryContext
lazy from aptune.lifecycle.image_run import ImageRun
lazy from aptune.lifecycle.log import redirect_log
lazy from aptune.third_party.seam import cfg_default
lazy from aptune.trainers import BankTrainer


def load_model(path: Path, backbone: str = "") -> FittedModel:
    """Return the model of the run in `path`, through its trainer only if that is a user's."""
    directory = RunDirectory.open_usable(path)
    config, identity = read_stored_config(directory, backbone), directory.read_identity()
    method = get_methods().get(strip_alias_prefix(config["TRAINER.NAME"]))
    if method and compute_fingerprint(method).digests == identity.get(SOURCE_KEY, {}):
        return FittedModel.load(path, backbone)
    metadata = ModelMetadata.from_run(directory)
    changes = {"MODEL.INIT_WEIGHTS": "", "DATASET.SUBSAMPLE_CLASSES": "all"}
    trainer_class, cfg = build_stored_config(config | changes)
    classes_only = Dataset([], [], [], tuple(metadata.classnames))
    with redirect_log():
        library = LibraryContext(classes_only, cached_tensors=metadata.cached_tensors)
        trainer = trainer_class(cfg, library)
        model = trainer.image_run.model
        model.metadata = metadata
        model.restore_from(directory)
        if trainer_class.load_model is not BankTrainer.load_model and trainer.image_run.learns:
            trainer.load_model(str(path))
    return model


def build_stored_config(config: Mapping[str, Any]) -> tuple[type[BankTrainer], CfgNode]:
    """Return the trainer and yacs config for a run's stored `config`."""
    trainer_class, cfg = get_trainer_class(config["TRAINER.NAME"]), cfg_default.clone()
    # A host's config also has keys of its own trainers.
    merge_values(cfg, {key: config[key] for key in flatten_config(cfg).keys() & config.keys()})
    return trainer_class, cfg


def restore_run(path: Path, data_root: str | None, changes: Mapping[str, Any]) -> ImageRun:
    """Return the run in `path` with its weights. Its images may have moved to `data_root`."""
    directory = RunDirectory.open_finished(path)
    trainer_class, cfg = build_stored_config({**read_stored_config(directory), **changes})
    if data_root and cfg.APTUNE.DATA and not os.path.exists(cfg.APTUNE.DATA):
        cfg.APTUNE.DATA = data_root
    if not Path(cfg.DATASET.ROOT).expanduser().is_dir():
        data_root = data_root or os.environ.get("DATA")
    cfg.DATASET.ROOT = data_root or cfg.DATASET.ROOT
    trainer = trainer_class(cfg)
    run = trainer.image_run
    changed = describe_differences(directory.read_identity(), run.identity)
    require(not changed, f"the data or model differ from those of the run in {path}: {changed}")
    trainer.load_model(str(path) if run.learns else "")
    return run

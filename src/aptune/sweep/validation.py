"""Checks of a sweep's settings, data and stored results that need no worker and no queue."""

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stdout
from itertools import batched
from pathlib import Path
from typing import Any

import torch
from yacs.config import CfgNode

from aptune.configs.merging import merge_values
from aptune.datasets import catalog
from aptune.datasets.items import Dataset
from aptune.errors import require
from aptune.experiments.jobs import get_method_class, get_trainer_class
from aptune.lifecycle.data import LibraryContext
from aptune.runs.config import flatten_config, select_values
from aptune.runs.directory import RunDirectory
from aptune.runs.identity import SOURCE_KEY, describe_differences
from aptune.sweep.plan import TRAINING_PROTOCOLS, Run, Sweep
from aptune.trainers import BankTrainer
from aptune.trainers.config import complete_config
from aptune.trainers.data import read_full_dataset


def check_settings(sweep: Sweep, is_remote: bool) -> None:
    """Build each trainer with each config value. Runs that are remote may have a GPU."""

    def list_values(run: Run) -> set[Any]:
        model = run.benchmark.trainer, run.benchmark.config, run.benchmark.backbone
        return {(model, pair) for pair in [None, *batched(run.benchmark.opts, 2)]}

    for run in _iter_covering(sweep, list_values):
        cfg = run.build_config()
        weights = cfg.MODEL.INIT_WEIGHTS
        require(not weights or Path(weights).expanduser().is_file(), f"{weights} does not exist")
        _build_cpu_trainer(cfg, cfg.USE_CUDA and (is_remote or torch.cuda.device_count() > 0))
    for run in sweep.runs.values():
        if run.protocol in TRAINING_PROTOCOLS and run.benchmark.learns:
            spec = catalog.find_spec(run.group[-1])
            message = f"{run.benchmark.dataset} is only a test set: use --protocols transfer"
            require(not (spec and spec.test_only), message)


def check_data(sweep: Sweep) -> None:
    """Read each dataset's image lists."""
    for run in _iter_covering(sweep, lambda run: {(run.protocol == "ood", run.benchmark.dataset)}):
        with redirect_stdout(io.StringIO()):
            if run.protocol == "ood":
                run.benchmark.ood_dataset.select_items(run.build_config())
            else:
                read_full_dataset(run.build_config(), {})


def find_stale_runs(runs: Iterable[Run]) -> dict[str, str]:
    """Return by name what has changed in each run's config or source. This reads no image."""
    stale, sources = {}, {}
    for run in runs:
        for index, directory in enumerate(run.directories):
            cfg, stored = run.build_config(index), RunDirectory(directory).read_identity()
            trainer = cfg.TRAINER.NAME
            if SOURCE_KEY in stored and trainer not in sources:
                sources[trainer] = _build_cpu_trainer(cfg, True).image_run.model.source
            config = flatten_config(complete_config(cfg, get_method_class(trainer)))
            current = select_values(config, stored) | {SOURCE_KEY: sources.get(trainer)}
            if changes := describe_differences(stored, current):
                stale[run.name] = f"{changes}. Rerun it with --force"
    return stale


def _build_cpu_trainer(cfg: CfgNode, has_gpu: bool) -> BankTrainer:
    """Return a trainer for two placeholder classes, which MODEL.INIT_WEIGHTS would not fit."""
    merge_values(cfg := cfg.clone(), {"USE_CUDA": False, "MODEL.INIT_WEIGHTS": ""})
    if has_gpu and cfg.APTUNE.PRECISION == "fp16":
        merge_values(cfg, {"APTUNE.PRECISION": "auto"})
    library = LibraryContext(Dataset([], [], [], names=("cat", "dog")))
    with redirect_stdout(io.StringIO()):
        return get_trainer_class(cfg.TRAINER.NAME)(cfg, library)


def _iter_covering(sweep: Sweep, get_traits: Callable[[Run], set[Any]]) -> Iterator[Run]:
    """Yield each run that has a trait that no earlier run has."""
    seen: set[Any] = set()
    for run in sweep.runs.values():
        if traits := get_traits(run) - seen:
            seen |= traits
            yield run

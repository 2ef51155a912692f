"""One run, from CoOp's command line to its result."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import open_clip
import torch
from yacs.config import CfgNode

from aptune import configs
from aptune.configs.merging import merge_values, parse_pairs
from aptune.datasets import custom
from aptune.engine.settings import select_by_shots
from aptune.errors import AptuneError, make_choice_error, require
from aptune.inference.stored_config import get_earlier_defaults
from aptune.lifecycle.data import LibraryContext
from aptune.lifecycle.log import capture_stdout, format_header, redirect_log
from aptune.methods import Method
from aptune.methods.registry import is_built_in
from aptune.runs.config import flatten_config, read_config_file, to_config
from aptune.runs.directory import RunDirectory, check_model_is_apart
from aptune.runs.identity import REVISION_KEY, get_revision
from aptune.runs.naming import ALIAS_PREFIX, INCIDENTAL_KEYS, strip_alias_prefix
from aptune.runs.tee import Tee
from aptune.third_party.seam import TOOLKIT, TRAINER_REGISTRY, cfg_default
from aptune.trainers import TRAINERS, BankTrainer
from aptune.trainers.config import find_declaration, find_earlier_run

_FLAG_KEYS = {
    "root": "DATASET.ROOT",
    "output_dir": "OUTPUT_DIR",
    "resume": "RESUME",
    "seed": "SEED",
    "source_domains": "DATASET.SOURCE_DOMAINS",
    "target_domains": "DATASET.TARGET_DOMAINS",
    "transforms": "INPUT.TRANSFORMS",
    "trainer": "TRAINER.NAME",
    "backbone": "MODEL.BACKBONE.NAME",
    "head": "MODEL.HEAD.NAME",
}


@dataclass(frozen=True)
class Job:
    """The flags of CoOp's `train.py`."""

    root: str = ""
    output_dir: str = ""
    resume: str = ""
    seed: int = -1
    source_domains: Sequence[str] | None = None
    target_domains: Sequence[str] | None = None
    transforms: Sequence[str] | None = None
    config_file: str = ""
    dataset_config_file: str = ""
    trainer: str = ""
    backbone: str = ""
    head: str = ""
    eval_only: bool = False
    model_dir: str = ""
    load_epoch: int | None = None
    no_train: bool = False
    opts: Sequence[str] = field(default_factory=list)

    def build_config(self) -> CfgNode:
        """Return the merged config. A method's defaults beat a shipped file, but not a user's."""
        cfg, config_file = self._merge_sources(self.config_file, {}), self.config_file
        method = find_declaration(_list_trainers().get(cfg.TRAINER.NAME, BankTrainer))
        if not (config_file or is_built_in(method)):
            config_file = str(find_config(cfg.TRAINER.NAME, "", cfg.DATASET.NUM_SHOTS))
        earlier = get_earlier_defaults(method, cfg.APTUNE.REVISION or method.revision)
        defaults = {**_read_inherited_values(method, config_file), **method.defaults, **earlier}
        if defaults or config_file != self.config_file:
            return self._merge_sources(config_file, defaults)
        return cfg

    def add_values(self, values: Mapping[str, Any]) -> Job:
        """Return a copy with `values` as further trailing pairs."""
        pairs = (str(part) for pair in values.items() for part in pair)
        return replace(self, opts=[*self.opts, *pairs])

    def compare_config(self, other: Job) -> dict[str, Any]:
        """Return the config values that differ from `other`'s and can change a result."""
        values, other_values = (flatten_config(job.build_config()) for job in (self, other))
        keys = sorted(values.keys() - INCIDENTAL_KEYS)
        return {key: values[key] for key in keys if values[key] != other_values[key]}

    def _merge_sources(self, config_file: str, defaults: Mapping[str, Any]) -> CfgNode:
        """Merge, later ones winning: Dassl's defaults, the two files, flags, trailing pairs."""
        cfg, source = cfg_default.clone(), Path(self.dataset_config_file)
        files = [self.dataset_config_file, config_file]
        merge_values(cfg, defaults, " in the method's defaults")
        if self.dataset_config_file and source.exists() and not configs.is_config(source):
            merge_values(cfg, custom.get_config_values(custom.make_absolute(files.pop(0))))
        for file in filter(None, files):
            merge_values(cfg, read_config_file(Path(file)), f" in {file}")
        if Path(config_file).resolve().is_relative_to(configs.DIRECTORY.resolve()):
            merge_values(cfg, defaults)
        flags = {key: getattr(self, flag) for flag, key in _FLAG_KEYS.items()}
        merge_values(cfg, {key: value for key, value in flags.items() if value not in (None, "")})
        merge_values(cfg, parse_pairs(self.opts))
        cfg.freeze()
        return cfg


def get_trainer_class(name: str) -> type[BankTrainer]:
    require(name, "no trainer is named: pass --trainer")
    trainers = _list_trainers()
    if name not in trainers:
        names = {resolve_trainer_name(strip_alias_prefix(each)) for each in trainers}
        error = make_choice_error("trainer", name, names)
        raise AptuneError(f"{error}; a method of your own needs --import FILE")
    return trainers[name]


def get_method_class(trainer_name: str) -> type[Method]:
    return find_declaration(get_trainer_class(trainer_name))


def resolve_trainer_name(name: str) -> str:
    """Return `name`, or its alias if a host has registered a trainer of its own under it."""
    is_taken = name in TRAINERS and name not in _list_trainers()
    return ALIAS_PREFIX + name if is_taken else name


def find_config(trainer_name: str, name: str, shots: int, host_configs: Path | None = None) -> Path:
    """Return the trainer's config file `name`, by default its method's for `shots`."""
    trainer, method = get_trainer_class(trainer_name), get_method_class(trainer_name)
    name = name or select_by_shots(method.configs_by_shots, shots)
    fallbacks = (*_list_base_names(method), method.fallback_configs)
    return configs.find_trainer_config(trainer.method, name, host_configs, fallbacks)


def build_trainer(cfg: CfgNode) -> BankTrainer:
    """Return the trainer of `cfg`, which has not written to its directory yet."""
    trainer_class = get_trainer_class(cfg.TRAINER.NAME)
    if cfg.SEED >= 0:  # for a host's readers and for subclasses; the engine seeds itself
        random.seed(cfg.SEED)
        np.random.seed(cfg.SEED % 2**32)
        torch.manual_seed(cfg.SEED % 2**64)
    return trainer_class(cfg)


def run_job(job: Job, is_brief: bool = False, force: bool = False) -> RunDirectory:
    """Run `job`; with `force`, in place of the run that its directory holds.

    If `is_brief`, a finished run is skipped, and the config and the steps go to the log only.
    """
    cfg = _build_run_config(job, force)
    if force:
        check_model_is_apart(job.model_dir, cfg.OUTPUT_DIR)
    if is_brief:
        print(f"== {cfg.OUTPUT_DIR}", flush=True)
    with capture_stdout(("epoch [",) if is_brief else ()) as tee:
        return _run_trainer(job, build_trainer(cfg), tee, is_brief, force)


def run_library_job(job: Job, library: LibraryContext) -> RunDirectory:
    """Run `job` with the log as its only output, and without seeding a global generator."""
    cfg = _build_run_config(job, force=False)
    # Notebooks that use CLIP often disable gradients.
    with redirect_log() as tee, torch.inference_mode(False), torch.enable_grad():
        return _run_trainer(job, get_trainer_class(cfg.TRAINER.NAME)(cfg, library), tee)


def _list_trainers() -> dict[str, type[BankTrainer]]:
    trainers = {name: TRAINER_REGISTRY.get(name) for name in TRAINER_REGISTRY.registered_names()}
    return {name: each for name, each in trainers.items() if issubclass(each, BankTrainer)}


def _list_base_names(method: type[Method]) -> list[str]:
    return [base.name for base in method.__mro__[1:] if vars(base).get("name")]  # type: ignore[attr-defined]


def _read_inherited_values(method: type[Method], config_file: str) -> dict[str, Any]:
    """Return what `config_file` sets for the bases of a user's `method`, under its own keys."""
    if is_built_in(method):
        return {}
    values, node = read_config_file(Path(config_file)), method.name.upper()
    return {
        key: values[base_key]
        for base in reversed(_list_base_names(method))
        for key in to_config(method.Settings(), f"TRAINER.{node}")
        if (base_key := key.replace(f".{node}.", f".{base.upper()}.")) in values
    }


def _build_run_config(job: Job, force: bool) -> CfgNode:
    """Return the config under the revision of the run that `job` continues or tests."""
    cfg = job.build_config()
    if cfg.APTUNE.REVISION:
        return cfg
    method = get_method_class(cfg.TRAINER.NAME)
    identity = find_earlier_run(method, job.model_dir, "" if force else cfg.OUTPUT_DIR, cfg.RESUME)
    revision = get_revision(identity) if identity else method.revision
    return job.add_values({REVISION_KEY: revision}).build_config()


def _run_trainer(
    job: Job, trainer: BankTrainer, tee: Tee, is_brief: bool = False, force: bool = False
) -> RunDirectory:
    work: Any = (lambda: None) if job.no_train else trainer.train
    if job.eval_only:
        trainer.load_model(job.model_dir, epoch=job.load_epoch)
        work = trainer.test
    versions = f"on {TOOLKIT}, open_clip {open_clip.__version__}"
    header = format_header(asdict(job), str(trainer.cfg), versions, trainer.cfg.TRAINER.NAME)
    trainer.image_run.execute_job(work, tee, header, is_brief, force)
    return trainer.image_run.directory

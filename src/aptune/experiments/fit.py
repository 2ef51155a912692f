"""One run on a custom dataset, called as a library."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from numbers import Integral
from pathlib import Path
from typing import Any, Self

from aptune import configs
from aptune.datasets import custom
from aptune.datasets.items import Dataset
from aptune.datasets.sampling import sample_shots
from aptune.engine.settings import RunSettings
from aptune.errors import AptuneError, require
from aptune.experiments import jobs
from aptune.experiments.jobs import Job
from aptune.experiments.loading import build_stored_config
from aptune.inference.stored_config import read_stored_config
from aptune.lifecycle.data import LibraryContext
from aptune.runs.config import flatten_config
from aptune.runs.directory import RunDirectory
from aptune.trainers.config import complete_config

# With no shot count to match, the temperature may use many val images per class.
_MAX_VAL_SHOTS = 100
_RESERVED_KEYS = (
    *("APTUNE.DATA", "DATASET.NAME", "DATASET.NUM_SHOTS", "DATASET.SUBSAMPLE_CLASSES"),
    *("OUTPUT_DIR", "RESUME", "SEED", "TEST.NO_TEST", "TEST.SPLIT", "TRAINER.NAME"),
)
_BACKBONE_KEY = "MODEL.BACKBONE.NAME"
_NON_OPTION_KEYS = (*_RESERVED_KEYS, _BACKBONE_KEY, "DATASET.ROOT", "VERBOSE")


@dataclass(frozen=True)
class FitSettings:
    """The parameters of `fit`. `shots` draws that many images per class; None takes all."""

    trainer: str
    backbone: str = ""
    config: str = ""
    template: str = ""
    shots: int | None = None
    seed: int = 1
    options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        shots = 1 if self.shots is None else self.shots
        for name, value, minimum in (("shots", shots, 1), ("the seed", self.seed, 0)):
            is_valid = isinstance(value, Integral) and value >= minimum
            require(is_valid, f"{name} must be a whole number of at least {minimum}, not {value!r}")
        for key in self.options:
            require(key not in _RESERVED_KEYS, f"fit sets {key} itself")
        self.build_job()  # validate `options` before decoding any image

    @classmethod
    def from_run(cls, directory: RunDirectory, stored: Mapping[str, Any], backbone: str) -> Self:
        """Return the settings that fit the run again, from its config and its `stored` `to_json`.

        Any other difference, such as from a config file that has since changed, becomes options.
        """
        trainer_class, cfg = build_stored_config(read_stored_config(directory))
        settings = cls(
            cfg.TRAINER.NAME,
            _resolve_weights_path(backbone or cfg.MODEL.BACKBONE.NAME),
            template=cfg.APTUNE.TEMPLATE,
            shots=cfg.DATASET.NUM_SHOTS if cfg.DATASET.NUM_SHOTS > 0 else None,
            seed=(directory.read_record() or {})["seed"],
        )
        parameters = {name: stored[name] for name in stored.keys() & settings.to_json()}
        with suppress(AptuneError):  # its config file may not be on this machine
            settings = replace(settings, **parameters)
        job = settings.build_job()
        if jobs.get_trainer_class(job.trainer) is not trainer_class:  # it had class names only
            return settings
        method = jobs.get_method_class(job.trainer)
        current = flatten_config(complete_config(job.build_config(), method))
        values = flatten_config(cfg).items()
        options = {k: v for k, v in values if v != current[k] and k not in _NON_OPTION_KEYS}
        return replace(settings, options={**settings.options, **options})

    def to_json(self) -> dict[str, Any]:
        """Return the parameters to store. The backbone and the template are in the run's config."""
        is_file = configs.is_config(Path(self.config))
        return {
            "trainer": self.trainer,
            "config": str(custom.make_absolute(self.config) if is_file else self.config),
            "shots": self.shots and int(self.shots),
            "seed": int(self.seed),
            "options": {
                key: value if isinstance(value, int | float) else str(value)
                for key, value in self.options.items()
                if key != _BACKBONE_KEY
            },
        }

    def build_job(self) -> Job:
        name, shots = jobs.resolve_trainer_name(self.trainer), self.shots or -1
        config_file = jobs.find_config(name, str(self.config), shots)
        has_leave_one_out = jobs.get_method_class(name).has_leave_one_out
        values = {
            "APTUNE.HOLD_OUT": bool(self.shots) or not has_leave_one_out,
            **({} if self.shots else {"APTUNE.VAL_SHOTS": _MAX_VAL_SHOTS}),
            **({"APTUNE.TEMPLATE": self.template} if self.template else {}),
            **self.options,
            "DATASET.NAME": "pictures",  # stored runs have this name
            "DATASET.NUM_SHOTS": shots,
        }
        job = Job(trainer=name, backbone=str(self.backbone), config_file=str(config_file))
        job = replace(job, seed=int(self.seed)).add_values(values)
        backbone = _resolve_weights_path(job.build_config().MODEL.BACKBONE.NAME)
        return job.add_values({_BACKBONE_KEY: backbone})

    def check_limits(self, dataset: Dataset) -> None:
        """Refuse a fit on `dataset` that exceeds a limit. No image is read."""
        job = self._select_for(dataset).build_job()
        method, cfg = jobs.get_method_class(job.trainer), job.build_config()
        dataset = custom.complete_splits(dataset, cfg.APTUNE.HOLD_OUT)
        dataset = sample_shots(dataset, self.shots, 0) if self.shots else dataset
        config = flatten_config(complete_config(cfg, method))
        RunSettings.from_config(config, method.name, method).check_limits(dataset, method.learns)

    def fit(self, library: LibraryContext, data_path: Path | None, output: Path) -> RunDirectory:
        """Fit on `library.dataset`, read from `data_path` if any. A run in `output` resumes."""
        job = self._select_for(library.dataset).build_job()
        job = job.add_values(custom.get_config_values(data_path) if data_path else {})
        dataset = custom.complete_splits(library.dataset, job.build_config().APTUNE.HOLD_OUT)
        job = replace(job, output_dir=str(output)).add_values({"TEST.NO_TEST": not dataset.test})
        return jobs.run_library_job(job, replace(library, dataset=dataset))

    def _select_for(self, dataset: Dataset) -> FitSettings:
        """Return these settings, or zero-shot ones if `dataset` has class names only."""
        if dataset.train_x:
            return self
        cfg = self.build_job().build_config()
        backbone, template = cfg.MODEL.BACKBONE.NAME, cfg.APTUNE.TEMPLATE
        return FitSettings("ZeroshotCLIP", backbone, template=template, options=self.options)


def _resolve_weights_path(backbone: str) -> str:
    """Return `backbone` with an absolute weights file, so that the run loads from anywhere."""
    if os.path.isfile(backbone):
        return str(Path(backbone).absolute())
    model, _, file = backbone.partition(":")
    return f"{model}:{Path(file).absolute()}" if os.path.isfile(file) else backbone

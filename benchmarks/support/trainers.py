"""Trainers whose steps a benchmark takes itself."""

import io
from collections.abc import Mapping
from contextlib import redirect_stdout
from typing import Any

from aptune import configs
from aptune.experiments.jobs import Job
from aptune.trainers import TRAINERS, BankTrainer


def build_trainer(
    name: str, config: str, dataset: str, values: Mapping[str, Any], **flags: Any
) -> BankTrainer:
    """Return the trainer `name`, printing nothing. `values` are config values, `flags` a Job's."""
    job = Job(
        dataset_config_file=str(configs.find_dataset_config(dataset)),
        config_file=str(configs.find_trainer_config(name, config)),
        **flags,
    )
    with redirect_stdout(io.StringIO()):
        return TRAINERS[name](job.add_values(values).build_config())

"""Names of trainers and run directories, and the config keys that do not affect them."""

import re
from collections.abc import Mapping
from typing import Any

lazy from aptune.io.files import hash_values

#: Each trainer is also registered under this prefix, for hosts that use the plain name.
ALIAS_PREFIX = "Aptune"
#: Keys that cannot change a model or its accuracy, other than through the images that it gets.
INCIDENTAL_KEYS = {
    *("APTUNE.COVERAGE", "APTUNE.ECE_BINS", "APTUNE.MC_PASSES", "APTUNE.VAL_SHOTS"),  # metrics
    *("APTUNE.DATA", "APTUNE.HOLD_OUT", "DATASET.ROOT", "OUTPUT_DIR", "RESUME"),  # locations
    *("DATALOADER.NUM_WORKERS", "DATALOADER.TEST.BATCH_SIZE", "USE_CUDA"),  # hardware
    *("TEST.COMPUTE_CMAT", "TEST.NO_TEST", "TEST.PER_CLASS_RESULT"),  # what is tested
    *("TRAIN.CHECKPOINT_FREQ", "TRAIN.PRINT_FREQ", "VERBOSE"),  # what is written
}
_MAX_TAG_LENGTH = 60


def format_config_label(name: str, changes: Mapping[str, Any]) -> str:
    """Return the config's part of a directory name: `name`, tagged with `changes`."""
    tag = "".join(f"_{key.split('.')[-1].lower()}-{value}" for key, value in changes.items())
    safe_tag = re.sub(r"[^\w.+-]+", "-", tag, flags=re.ASCII)
    if safe_tag == tag and len(tag) <= _MAX_TAG_LENGTH:
        return name + tag
    return f"{name}{safe_tag[:_MAX_TAG_LENGTH].rstrip('-')}-{hash_values(changes)[:6]}"


def strip_alias_prefix(trainer: str) -> str:
    """Return CoOp for AptuneCoOp, the name of our baseline in a host."""
    return trainer.removeprefix(ALIAS_PREFIX)

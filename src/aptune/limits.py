"""Size limits of a job. Memory sets each one; a method declares its own beside its code."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from aptune.errors import require

MAX_CLASSES = 100_000
#: Applies to a custom dataset, and to a run's shots and evaluated images.
MAX_IMAGES = 2_000_000
#: The logits of all evaluated images are held in memory and stored.
MAX_LOGITS = 1_000_000_000
#: TEST.COMPUTE_CMAT writes a matrix of classes x classes.
MAX_CONFUSION_CLASSES = 25_000

SPLIT_CLASSES = "divide the classes among several runs"
FEWER_SHOTS = "draw fewer with DATASET.NUM_SHOTS or --shots"


class JobSize(NamedTuple):
    """The counts that limits depend on. `shot_count` is 0 if the job trains nothing."""

    class_count: int
    shot_count: int = 0
    batch_size: int = 1
    pass_count: int = 0


def check_limit(
    quantity: str, factors: Sequence[int], maximum: int, advice: str, owner: str = ""
) -> None:
    """Raise if the product of `factors` exceeds `maximum`, which is `owner`'s limit if given."""
    count = math.prod(factors)
    product = " x ".join(f"{factor:,}" for factor in factors)
    if len(factors) > 1:
        product += f" = {count:,}"
    limit = f"{maximum:,} for {owner}" if owner else f"{maximum:,}"
    require(
        count <= maximum, f"too many {quantity}: {product} is past the limit of {limit}; {advice}"
    )


def check_dataset_size(class_count: int, image_count: int) -> None:
    check_limit("classes", [class_count], MAX_CLASSES, SPLIT_CLASSES)
    check_limit("images", [image_count], MAX_IMAGES, "list fewer")


def check_evaluation_size(split: str, image_count: int, class_count: int) -> None:
    advice = f"list fewer {split} images"
    check_limit(f"{split} images", [image_count], MAX_IMAGES, advice)
    check_limit(f"{split} images x classes", [image_count, class_count], MAX_LOGITS, advice)

"""Deterministic augmentation: a crop depends only on the image and the view id."""

import math
import random
from dataclasses import astuple, dataclass
from typing import Any

from open_clip.constants import OPENAI_DATASET_MEAN, OPENAI_DATASET_STD
from PIL import Image
from torch import Tensor
from torchvision.transforms import functional as TF

from aptune.backbone.hardware import to_device
from aptune.errors import check_choice, require
from aptune.io.files import derive_seed

#: The view ids of the test-time center crop and of its mirror image. Other views are random.
CENTER, MIRROR = 0, -1
_INTERPOLATIONS = ("bicubic", "bilinear", "nearest")
_MAX_ASPECT_RATIO = 4 / 3
_MAX_ATTEMPTS = 10


@dataclass(frozen=True)
class Preprocessing:
    """The parameters of cropping and normalization. They are part of every feature cache key."""

    size: int = 224
    interpolation: str = "bicubic"
    mean: tuple[float, ...] = OPENAI_DATASET_MEAN
    std: tuple[float, ...] = OPENAI_DATASET_STD
    squash: bool = False  # for models that were trained without a center crop
    crop_scale: tuple[float, ...] | None = (0.08, 1.0)  # range of the area fraction; None: no crop
    flip: bool = True

    def __post_init__(self) -> None:
        check_choice("INPUT.INTERPOLATION", self.interpolation, _INTERPOLATIONS)
        require(
            len(self.mean) == len(self.std) == 3 and min(self.std) > 0,
            "INPUT.PIXEL_MEAN and INPUT.PIXEL_STD need three values each, the latter above 0",
        )
        scale = self.crop_scale
        require(
            scale is None or (len(scale) == 2 and 0 < scale[0] <= scale[1] <= 1),
            f"INPUT.RRCROP_SCALE must be (low, high) with 0 < low <= high <= 1, not {scale}",
        )

    def get_parameters(self, view_id: int) -> tuple[Any, ...]:
        """Return the values that determine a view. Augmentation does not affect a center crop."""
        if view_id in (CENTER, MIRROR):
            return (view_id, self.size, self.interpolation, self.mean, self.std, self.squash)
        return (view_id, *astuple(self))

    def crop_image(self, image: Image.Image, digest: str, view_id: int) -> Image.Image:
        """Return a square view of `image`. `digest` and `view_id` seed a random one."""
        mode, square = TF.InterpolationMode(self.interpolation), [self.size, self.size]
        if view_id == MIRROR:
            return TF.hflip(self.crop_image(image, digest, CENTER))
        if view_id == CENTER:
            resized = TF.resize(image, square if self.squash else [self.size], mode)
            return TF.center_crop(resized, square)
        # torchvision samples its crops from the global generator, which threads would share.
        rng = random.Random(derive_seed(digest, view_id))
        if self.crop_scale:
            image = image.crop(sample_crop_box(*image.size, self.crop_scale, rng))
        image = TF.resize(image, square, mode)
        return TF.hflip(image) if self.flip and rng.random() < 0.5 else image

    def normalize_pixels(self, pixels: Tensor) -> Tensor:
        """Return the encoder's input (B, 3, H, W) for uint8 `pixels` (B, H, W, 3)."""
        scaled = pixels.permute(0, 3, 1, 2).contiguous().float().div_(255)
        # torchvision's `normalize` validates `std` on the device, which synchronizes a GPU.
        mean, std = to_device(scaled.new_tensor([self.mean, self.std], device="cpu"), scaled.device)
        return scaled.sub_(mean[:, None, None]).div_(std[:, None, None])


def sample_crop_box(
    width: int, height: int, scale: tuple[float, ...], rng: random.Random
) -> tuple[int, int, int, int]:
    """Return (left, top, right, bottom) from the distribution of `RandomResizedCrop`."""
    for _ in range(_MAX_ATTEMPTS):
        area = width * height * rng.uniform(*scale)
        ratio = _MAX_ASPECT_RATIO ** rng.uniform(-1, 1)
        box_width, box_height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 1 <= box_width <= width and 1 <= box_height <= height:
            left, top = rng.randint(0, width - box_width), rng.randint(0, height - box_height)
            break
    else:
        box_width = min(width, round(height * _MAX_ASPECT_RATIO))
        box_height = min(height, round(width * _MAX_ASPECT_RATIO))
        left, top = (width - box_width) // 2, (height - box_height) // 2
    return left, top, left + box_width, top + box_height

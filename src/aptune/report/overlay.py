"""A heatmap of patch scores, drawn over its image."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from PIL import Image


def reshape_patch_grid(attention: Sequence[float]) -> np.ndarray | None:
    """Return the (S, S) patch scores without a leading CLS token, or None if not a square."""
    side = math.isqrt(len(attention))
    if side < 2 or len(attention) - side**2 > 1:
        return None
    return np.reshape(attention[-(side**2) :], (side, side)).astype(np.float32)


def draw_overlay(image: Image.Image, grid: np.ndarray) -> np.ndarray:
    """Return RGB (H, W, 3): `grid` over the grayscale `image`, so that all color is attention."""
    upsampled = np.asarray(Image.fromarray(grid).resize(image.size, Image.Resampling.BICUBIC))
    heatmap = np.clip((upsampled - grid.min()) / (np.ptp(grid) or 1), 0, 1)
    gray, opacity = np.asarray(image.convert("L"))[..., None] / 255, 0.85 * heatmap[..., None]
    return (1 - opacity) * 0.8 * gray + opacity * colormaps["inferno"](heatmap)[..., :3]

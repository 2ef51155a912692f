"""Which regions of an image a prediction depends on."""

import re
import warnings
from itertools import batched, product
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image

from aptune.compare.plotting import escape_plot_text, render_figure, truncate_label, use_plot_style
from aptune.inference.model import FittedModel
from aptune.inference.output import Prediction
from aptune.io.files import EXPLANATION_SUFFIX, hash_values, write_atomically
from aptune.io.tables import escape_unprintable
from aptune.report.overlay import draw_overlay, reshape_patch_grid

#: The side of the occlusion grid, and of the gray square that slides over it, in cells.
GRID_SIZE, OCCLUDER_SIZE = 7, 3
_GRAY = 118


@torch.no_grad()
def explain_prediction(
    model: FittedModel, crop: np.ndarray, label: int, prediction: Prediction, directory: Path
) -> Path:
    """Draw the method's attention if it has any, else an occlusion map, and return the file."""
    grid, title = None, "Where this class's attention falls"
    if model.metadata.shot_counts[label]:
        labels = torch.tensor([label], device=model.device)
        evidence = model.method.compute_evidence(model.encode_crops([crop]), labels)
        if "attention" in evidence:
            grid = reshape_patch_grid(evidence["attention"][0].tolist())
    if grid is None:
        grid = compute_occlusion_map(model, crop, label)
        title = "Where occlusion weakens this class"
    return save_explanation(directory, prediction, Image.fromarray(crop), grid, title)


def compute_occlusion_map(model: FittedModel, crop: np.ndarray, label: int) -> np.ndarray:
    """Return each cell's mean decrease in the log odds of `label` when it is occluded.

    See Zeiler and Fergus, "Visualizing and Understanding Convolutional Networks", 2014.
    """
    edges = np.linspace(0, len(crop), GRID_SIZE + 1).round().astype(int)
    spans = [(start, start + OCCLUDER_SIZE) for start in range(GRID_SIZE - OCCLUDER_SIZE + 1)]
    squares, crops = list(product(spans, repeat=2)), [crop]
    for (top, bottom), (left, right) in squares:
        crops.append(crop.copy())
        crops[-1][edges[top] : edges[bottom], edges[left] : edges[right]] = _GRAY
    batches = batched(crops, model.settings.hardware.encoder_batch_size)
    logits = torch.cat([model.compute_logits(model.encode_crops(list(each))) for each in batches])
    logits = logits.float().cpu()
    other_logits = logits[:, torch.arange(logits.shape[1]) != label]
    unoccluded, *occluded = (logits[:, label] - other_logits.logsumexp(1)).tolist()
    decreases, counts = np.zeros((2, GRID_SIZE, GRID_SIZE), np.float32)
    for ((top, bottom), (left, right)), log_odds in zip(squares, occluded):
        decreases[top:bottom, left:right] += unoccluded - log_odds
        counts[top:bottom, left:right] += 1
    return np.maximum(decreases / counts, 0)


def save_explanation(
    directory: Path, prediction: Prediction, image: Image.Image, grid: np.ndarray, title: str
) -> Path:
    """Write `image` beside its heat map. A digest in the file name separates equal names."""
    label = truncate_label(escape_unprintable(prediction.label))
    caption = f"{label} ({prediction.probability:.1%})"
    if prediction.unsure:
        caption += f", {prediction.reason}"
    stem = re.sub(r"\W+", "-", Path(prediction.path).stem).strip("-")[:50]
    digest = hash_values(prediction.path, image.tobytes().hex())[:8]
    path = directory / f"{stem}-{digest}{EXPLANATION_SUFFIX}"
    with use_plot_style(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a name that no installed font covers
        figure = Figure(figsize=(6.4, 3.5))
        panels = (np.asarray(image), escape_plot_text(caption)), (draw_overlay(image, grid), title)
        for left, (pixels, text) in zip((0.01, 0.505), panels):
            axes = figure.add_axes((left, 0.02, 0.485, 0.89))
            axes.imshow(pixels)
            axes.set_title(text, size=min(9.0, 400 / len(text)))
            axes.set_axis_off()
        write_atomically(path, render_figure(figure, "png", dpi=120), durable=False)
    return path

"""Running a model over a loader."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from aptune.backbone.outputs import Features
from aptune.engine.loaders import Loader
from aptune.errors import require
from aptune.methods.dropout import pool_passes
from aptune.metrics.predictions import Predictions
from aptune.progress import Progress, hide_progress


@torch.no_grad()
def predict_batches(
    compute_logits: Callable[[Features], Tensor], loader: Loader, progress: Progress = hide_progress
) -> Predictions:
    """Return `loader`'s predictions, from logits (B, C) or, with MC dropout, (1 + M, B, C)."""
    columns: list[Tensor] = []
    image_count, start = len(loader.images), 0
    with progress("Testing", image_count, "image") as bar:
        for batch in loader:
            logits = compute_logits(batch["img"]).float()
            outputs = (logits,) if logits.ndim == 2 else (logits[0], *pool_passes(logits[1:]))
            # Filled in place, since concatenating the batches would double the memory.
            columns = columns or [
                values.new_empty(image_count, *values.shape[1:], device="cpu") for values in outputs
            ]
            rows = slice(start, start + len(outputs[0]))
            for column, values in zip(columns, outputs):
                column[rows] = values
            is_finite = columns[0][rows].isfinite().all()
            require(is_finite, "the model's logits are not finite: training has diverged")
            start = rows.stop
            bar.update(len(outputs[0]))
    all_logits, *pooled = (column.numpy() for column in columns)
    return Predictions(all_logits, loader.labels.numpy(), *pooled)


def compute_unit_features(loader: Loader, progress: Progress = hide_progress) -> Tensor:
    """Return every image's `cls` feature at unit length (N, d), on the device."""
    loader.prepare_features("Encoding images", progress)
    return torch.cat([F.normalize(batch["img"]["cls"], dim=-1) for batch in loader])

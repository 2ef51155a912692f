"""Classifying a stream of new images with a fitted model."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from aptune.backbone.views import CENTER
from aptune.datasets.directories import iter_image_files
from aptune.errors import require
from aptune.inference.model import FittedModel
from aptune.inference.output import Prediction
from aptune.io.images import UnreadableImageError, convert_to_rgb, open_image, open_image_file
from aptune.metrics.abstention import Thresholds
lazy from aptune.inference.explanation import explain_prediction

type Source = str | os.PathLike[str] | Image.Image
# A directory's names are sorted in chunks of this size, which bounds the memory.
_SORT_CHUNK_SIZE = 20_000


class ImagePrediction(NamedTuple):
    """An image's center crop, its calibrated probabilities (C,) and its familiarity."""

    path: str
    crop: np.ndarray
    probabilities: np.ndarray
    familiarity: float | None


def predict_images(
    model: FittedModel, sources: Iterable[Source]
) -> Iterator[ImagePrediction | Prediction]:
    """Yield each image's result in order; for an unreadable one, a `Prediction` with `error`."""

    def crop_image(source: Any) -> tuple[str, np.ndarray] | Prediction:
        if isinstance(source, Prediction):
            return source
        name, image = source
        try:
            if image is None:
                with open_image_file(name) as file:
                    image = convert_to_rgb(open_image(file))
        except UnreadableImageError as error:
            return Prediction(name, error=error.cause)
        return name, np.asarray(model.encoder.preprocessing.crop_image(image, "", CENTER))

    loaded = (_load_source(source, index) for index, source in enumerate(iter_images(sources)))
    crops = model.encoder.map_in_threads(crop_image, loaded)
    for batch in batched(crops, model.settings.hardware.encoder_batch_size):
        readable = [row[1] for row in batch if isinstance(row, tuple)]
        scores = iter(model.score_features(model.encode_crops(readable)) if readable else ())
        for row in batch:
            yield ImagePrediction(*row, *next(scores)) if isinstance(row, tuple) else row


def classify_images(
    model: FittedModel,
    sources: Iterable[Source],
    thresholds: Thresholds,
    top: int = 3,
    explanation_directory: Path | None = None,
) -> Iterator[Prediction]:
    """Yield each image's `top` classes and whether the model abstains, optionally explained."""
    require(top >= 1, f"top must be at least 1, not {top}")
    for result in predict_images(model, sources):
        if isinstance(result, Prediction):
            yield result
            continue
        path, crop, probabilities, familiarity = result
        indices = (-probabilities).argsort(kind="stable")[:top]
        best = [(model.metadata.labels[index], float(probabilities[index])) for index in indices]
        positive = probabilities[probabilities > 0]
        entropy = abs(float(positive @ np.log(positive)))
        uncertainty = min(entropy / math.log(max(len(probabilities), 2)), 1.0)
        reason = thresholds.get_abstention_reason(best[0][1], familiarity)
        row = Prediction(path, *best[0], bool(reason), reason, uncertainty, familiarity, best)
        if explanation_directory:
            file = explain_prediction(model, crop, int(indices[0]), row, explanation_directory)
            row = replace(row, explanation=str(file))
        yield row


def iter_images(sources: Iterable[Source]) -> Iterator[Source]:
    """Yield `sources`, with each directory replaced by the image files under it."""
    for source in sources:
        if isinstance(source, str | os.PathLike):
            source = os.path.expanduser(source)
        if isinstance(source, str) and os.path.isdir(source):
            yield from iter_image_files(Path(source), _SORT_CHUNK_SIZE)
        else:
            yield source


def get_image_name(source: Any, index: int) -> str:
    """Return the name of `source` in messages and results. Raise unless it is a path or image."""
    if isinstance(source, Image.Image):
        return f"<image {index}>"
    require(
        isinstance(source, str | os.PathLike),
        f"image {index} is a {type(source).__name__}, not a path or a PIL image; "
        "PIL.Image.fromarray converts an array",
    )
    return str(os.fspath(source))


def _load_source(source: Source, index: int) -> tuple[str, Any] | Prediction:
    """Decode a PIL image on the caller's thread, since its lazy loading is not thread-safe."""
    name = get_image_name(source, index)
    if not isinstance(source, Image.Image):
        return name, None
    try:
        with open_image_file(name, b""):
            return name, convert_to_rgb(source)
    except UnreadableImageError as error:
        return Prediction(name, error=error.cause)

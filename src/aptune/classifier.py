"""The Python API: a scikit-learn estimator over a `FittedModel`."""

import io
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import NotFittedError

from aptune.datasets import custom, listing
from aptune.datasets.items import Dataset
from aptune.errors import AptuneError, require
from aptune.experiments.fit import FitSettings
from aptune.experiments.loading import load_model
from aptune.inference.model import FittedModel
from aptune.inference.output import Prediction
from aptune.inference.prediction import Source, classify_images, get_image_name, predict_images
from aptune.io.images import UnreadableImageError, convert_to_rgb, open_image_file
from aptune.lifecycle.data import LibraryContext
from aptune.metrics.abstention import Thresholds
from aptune.progress import hide_progress, show_progress
from aptune.runs.directory import CLASSIFIER_FILE, RunDirectory
from aptune.runs.estimate import Estimate

_NO_ESTIMATE = (
    "No estimate of accuracy or calibration: no image could be held out. Add more images per "
    "class, or a test split"
)
_THRESHOLD_PARAMETERS = ("threshold", "min_familiarity")


class ClassifierNotFittedError(AptuneError, NotFittedError):
    pass


class Classifier(ClassifierMixin, BaseEstimator):
    """A few-shot image classifier on frozen CLIP, with scikit-learn's interface.

    >>> model = Classifier().fit("birds/")
    >>> model.predict(["new.jpg"])

    `options` are config values, such as {"OPTIM.MAX_EPOCH": 20}. A prediction is unsure below the
    probability `threshold` or below `min_familiarity`; None takes what `fit` set. `verbose`
    shows progress bars on stderr.

    A fitted one has `classes_`, `estimate_` (None with too few images), `thresholds_`, and
    `notes_` on what was found in the data.
    """

    def __init__(
        self,
        trainer: str = "APTPlus",
        *,
        backbone: str = "",
        config: str = "",
        template: str = "",
        shots: int | None = None,
        seed: int = 1,
        options: Mapping[str, Any] | None = None,
        threshold: float | None = None,
        min_familiarity: float | None = None,
        verbose: bool = False,
    ) -> None:
        self.trainer, self.backbone, self.config = trainer, backbone, config
        self.template, self.shots, self.seed, self.options = template, shots, seed, options
        self.threshold, self.min_familiarity, self.verbose = threshold, min_familiarity, verbose

    def fit(
        self,
        X: Source | Iterable[Source],
        y: Iterable[Any] | None = None,
        *,
        classes: Sequence[Any] = (),
        output: str | os.PathLike[str] | None = None,
        overwrite: bool = False,
    ) -> Self:
        """Fit on paths or PIL images `X` with labels `y`, or on a directory, CSV or split file `X`.

        `classes` adds to `y` those that have no image. With `output`, the run is written to that
        directory, where it resumes if it was interrupted.
        """
        progress, labels, data_path = show_progress if self.verbose else hide_progress, None, None
        arguments = (self.backbone, self.config, self.template, self.shots, self.seed)
        settings = FitSettings(self.trainer, *arguments, self.options or {})
        self._adjust_thresholds(Thresholds())  # validates them
        directory = RunDirectory(custom.make_absolute(output)) if output else None
        if directory:
            directory.check_available(overwrite)
        if y is None:
            if not isinstance(X, str | os.PathLike):
                raise AptuneError(
                    "fit needs the labels y, unless X is a directory, CSV or split file"
                )
            require(not len(classes), "`classes` goes with y; in a directory, add an empty one")
            data_path = custom.make_absolute(X)
            if directory:
                custom.check_output_location(data_path, directory.path)
            dataset = custom.load_dataset(data_path, progress, settings.check_limits)
        else:
            dataset, labels = _build_dataset(list(_as_iterable(X)), list(y), classes)
            settings.check_limits(dataset)
            dataset = custom.validate_dataset(dataset, progress=progress)
        if directory is None:
            directory = RunDirectory(Path(tempfile.mkdtemp(prefix="aptune-")))
            weakref.finalize(self, shutil.rmtree, directory.path, ignore_errors=True)
        annotate = partial(self._annotate_metadata, settings=settings, labels=labels)
        is_replacing = overwrite and directory.read_record()
        with directory.stage_replacement() if is_replacing else nullcontext(directory.path) as path:
            settings.fit(LibraryContext(dataset, progress, annotate=annotate), data_path, path)
        return self._open_run(directory.path)

    def predict_proba(self, X: Source | Iterable[Source]) -> np.ndarray:
        """Return calibrated probabilities: a row per image, and a column for each of `classes_`."""
        rows = []
        for result in predict_images(self._model, _as_iterable(X)):
            if isinstance(result, Prediction):
                raise UnreadableImageError(result.path, result.error or "")
            rows.append(result.probabilities)
        return np.reshape(rows, (len(rows), len(self.classes_)))

    def predict(self, X: Source | Iterable[Source]) -> np.ndarray:
        """Return each image's most probable class, without abstaining."""
        indices = self.predict_proba(X).argmax(1)
        return self.classes_[indices]

    def classify(
        self,
        X: Source | Iterable[Source],
        top: int = 3,
        explain: str | os.PathLike[str] | None = None,
    ) -> Iterator[Prediction]:
        """Yield the rows of `aptune predict`. `explain` is a directory for the explanations."""
        directory = custom.make_absolute(explain) if explain else None
        return classify_images(self._model, _as_iterable(X), self.thresholds_, top, directory)

    @property
    def thresholds_(self) -> Thresholds:
        return self._adjust_thresholds(self._model.metadata.thresholds)

    def summary(self) -> str:
        """Return what was fitted, when it abstains, and its estimated accuracy."""
        metadata, settings = self._model.metadata, self._model.settings
        thresholds, class_count = self.thresholds_, len(self.classes_)
        model = f"{settings.trainer_name} on {settings.backbone_name}: {class_count:,} classes"
        abstention = f"Unsure below a probability of {thresholds.probability:g}"
        if metadata.familiarity:
            model += f", {sum(metadata.shot_counts):,} training images"
            abstention += f" or a familiarity of {thresholds.familiarity:g}"
        return f"{model}\n{abstention}\n{self.estimate_ or _NO_ESTIMATE}"

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write a run directory, which `load` and `aptune predict` read on any machine."""
        stored_thresholds = self._model.metadata.thresholds
        source, target = self._directory, RunDirectory(custom.make_absolute(path))
        target.check_available(overwrite)
        require(
            overwrite or not target.read_record(),
            f"{target.path} holds an unfinished run: choose another path, or pass overwrite=True",
        )
        require(
            source.read_record() == self._record,
            f"the run in {source.path} has been replaced or removed since this model was made",
        )
        content = source.read_file(CLASSIFIER_FILE)
        require(
            content or self.thresholds_ == stored_thresholds,
            "only a run that fit made can store thresholds: give them when you predict",
        )
        with target.stage_replacement() as staged:
            source.copy_to(staged)
            if content:
                RunDirectory(staged).write_file(CLASSIFIER_FILE, self._annotate_metadata(content))

    @classmethod
    def load(cls, path: str | os.PathLike[str], backbone: str = "") -> Self:
        """Return the classifier of any finished run, with the parameters that would fit it again.

        `backbone` locates its weights file, if that has moved.
        """
        model = cls()._open_run(custom.make_absolute(path), backbone)
        stored = (model._directory.read_file(CLASSIFIER_FILE) or {}).get("given", {})
        settings = FitSettings.from_run(model._directory, stored, backbone)
        thresholds = {name: stored.get(name) for name in _THRESHOLD_PARAMETERS}
        model.set_params(**asdict(settings), **thresholds)
        model.options = model.options or None
        return model

    def _open_run(self, path: Path, backbone: str = "") -> Self:
        self._fitted_model, self._directory = load_model(path, backbone), RunDirectory(path)
        self._record, metadata = self._directory.read_record(), self._model.metadata
        self.classes_, self.notes_ = np.array(metadata.labels), metadata.notes
        self.estimate_ = Estimate.from_run(self._directory)
        return self

    def _adjust_thresholds(self, thresholds: Thresholds) -> Thresholds:
        return thresholds.replace_thresholds(self.threshold, self.min_familiarity)

    def _annotate_metadata(
        self, content: dict[str, Any], settings: FitSettings | None = None, labels: Any = None
    ) -> dict[str, Any]:
        """Return classifier.json's `content` with this object's parameters and `labels`."""
        parameters = content.setdefault("given", settings.to_json() if settings else {})
        for name in _THRESHOLD_PARAMETERS:
            if (value := getattr(self, name)) is not None:
                parameters[name] = float(value)
        thresholds = self._adjust_thresholds(Thresholds(**content["thresholds"]))
        content["thresholds"] = asdict(thresholds)
        return {**content, "labels": labels} if labels else content

    @property
    def _model(self) -> FittedModel:
        if "_fitted_model" not in vars(self):
            message = "this Classifier is not fitted: call fit, or Classifier.load"
            raise ClassifierNotFittedError(message)
        return self._fitted_model

    def __getstate__(self) -> Any:
        require("_fitted_model" not in vars(self), "a fitted Classifier is not pickled: call save")
        return super().__getstate__()


def _as_iterable(X: Source | Iterable[Source]) -> Iterable[Source]:
    return [X] if isinstance(X, str | os.PathLike | Image.Image) else X


def _build_dataset(
    sources: list[Source], y: list[Any], classes: Sequence[Any]
) -> tuple[Dataset, list[Any]]:
    """Return the dataset of `sources` and `y`, and its distinct labels in class order."""
    require(len(sources) == len(y), f"there are {len(sources):,} images but {len(y):,} labels")
    require(not isinstance(classes, str), f"classes must be a list, such as [{classes!r}]")
    labels = [label.item() if isinstance(label, np.generic) else label for label in (*y, *classes)]
    require(
        all(isinstance(label, int) for label in labels)
        or all(isinstance(label, str) and label.strip() for label in labels),
        "the labels must all be names, or all be whole numbers, with none missing",
    )
    entries = []
    for index, (source, label) in enumerate(zip(sources, labels)):
        name = os.path.expanduser(get_image_name(source, index))
        require(name, f"the path of image {index} is empty")
        content = _serialize_image(source, name) if isinstance(source, Image.Image) else None
        entries.append(listing.Entry(str(label), name, content=content))
    distinct = sorted(set(labels))
    return listing.build_dataset(entries, [str(label) for label in distinct]), distinct


def _serialize_image(image: Image.Image, name: str) -> bytes:
    """Return `image` as file content, by which the feature cache identifies it."""
    buffer = io.BytesIO()
    with open_image_file(name, b""):
        convert_to_rgb(image).save(buffer, "PPM")
    return buffer.getvalue()

"""What an image run records in its directory."""

import io
import sys
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
lazy from sklearn.metrics import confusion_matrix

from aptune.backbone.encoder import View
from aptune.backbone.views import CENTER
from aptune.engine.loaders import Loader
from aptune.io.files import hash_values, write_atomically
from aptune.lifecycle.log import print_assessment, print_log
from aptune.methods import ClosedForm
from aptune.metrics.abstention import Familiarity, Thresholds
from aptune.metrics.assessment import Assessment
from aptune.metrics.calibration import Calibration
from aptune.metrics.predictions import Predictions, Sample
from aptune.metrics.scores import compute_scores
from aptune.runs.directory import CLASSIFIER_FILE, LEAVE_ONE_OUT_SPLIT

if TYPE_CHECKING:
    from aptune.lifecycle.image_run import ImageRun


def record_results(run: ImageRun, assessment: Assessment, split: str, loader: Loader) -> None:
    """Write the result on `loader`'s images, which marks the run as finished."""
    settings, backbone = run.settings, run.model.encoder.backbone
    image_digests = {key: value for key, value in run.identity.items() if key.endswith(" images")}
    description = {
        "trainer": settings.trainer_name,
        "dataset": settings.dataset_name,
        "split": split,
        "split_digest": hash_values(image_digests)[:16],
        "shots": settings.shots_per_class,
        "seed": run.seed,
        "backbone": backbone.architecture,
        "weights": backbone.identity,
        "device": backbone.hardware.device.type,
        "precision": backbone.hardware.precision,
        "classnames": list(run.classnames),
        "measured_with": run.calibrator.identity,
    }
    predictions, paths = assessment.predictions, run.data.get_relative_paths(loader)
    samples = _collect_samples(run, loader, predictions)
    if settings.writes_confusion:
        labels, buffer = range(len(run.classnames)), io.BytesIO()
        matrix = confusion_matrix(
            predictions.labels, predictions.predicted, labels=labels, normalize="true"
        )
        torch.save(torch.from_numpy(matrix), buffer)
        write_atomically(run.directory.path / "cmat.pt", buffer.getvalue())
    write_atomically(run.directory.path / "config.yaml", run.config_text)  # a retest may differ
    sys.stdout.flush()  # the log must hold the result before the run counts as finished
    run.directory.write_results(description, paths, assessment, samples)


def record_leave_one_out(run: ImageRun) -> None:
    """Record the leave-one-out predictions, if any, as the result of a run with no test split."""
    if leave_one_out := _get_leave_one_out(run):
        loader, predictions = leave_one_out
        assessment = Assessment(predictions, Calibration(), run.settings.uncertainty.ece_bins)
        print_log("Evaluate on the *left-out* shots, each by a model fitted without it")
        print_assessment(assessment)
        record_results(run, assessment, LEAVE_ONE_OUT_SPLIT, loader)


def record_metadata(run: ImageRun) -> None:
    """Fit the abstention rule, and store what predicting needs in place of the training images."""
    model, dataset, familiarity, scores = run.model, run.data.dataset, None, None
    if dataset.train_x:
        labels = np.array([item.label for item in dataset.train_x], dtype=np.int64)
        text, shots = model.text_features.cpu(), run.compute_shot_features().cpu()
        familiarity = Familiarity.fit(shots.numpy(), labels, text.numpy())
    leave_one_out = _get_leave_one_out(run)
    if held_out := run.calibrator.val_predictions or (leave_one_out and leave_one_out[1]):
        temperature = model.calibration.temperature or 1.0
        scores = compute_scores(held_out.logits, held_out.labels, temperature)
    model.metadata = replace(
        model.metadata,
        notes=list(dataset.notes),
        thresholds=Thresholds.fit(scores),
        familiarity=familiarity,
        cached_tensors=model.encoder.backbone.export_cache(),
    )
    content = model.metadata.write_tensors(run.directory)
    content.update(tested=bool(dataset.test), left_out=bool(leave_one_out and not dataset.test))
    annotate = run.library.annotate if run.library else dict
    run.directory.write_file(CLASSIFIER_FILE, annotate(content))


def _get_leave_one_out(run: ImageRun) -> tuple[Loader, Predictions] | None:
    method = run.model.method
    if not isinstance(method, ClosedForm) or method.leave_one_out is None:
        return None
    indices, logits = method.leave_one_out
    loader = run.data.make_loader([run.data.dataset.train_x[i] for i in indices.tolist()])
    return loader, Predictions(logits.numpy(), loader.labels.numpy())


@torch.no_grad()
def _collect_samples(run: ImageRun, loader: Loader, predictions: Predictions) -> list[Sample]:
    """Return thumbnails, dropout votes and the method's evidence for a few notable images."""
    model, indices = run.model, predictions.select_sample_indices()
    images = [loader.images[index] for index in indices]
    features = next(loader.store.iter_batches([[View(image, CENTER) for image in images]], False))
    classes = torch.from_numpy(predictions.predicted[indices]).to(model.device)
    evidence = model.method.compute_evidence(features, classes)
    if run.passes:
        evidence["votes"] = model.sample_logits(features, run.passes)[1:].argmax(2).T
    samples = []
    for row, (index, image) in enumerate(zip(indices, images)):
        jpeg = io.BytesIO()
        crop = model.encoder.preprocessing.crop_image(image.decode_image(), image.digest, CENTER)
        crop.save(jpeg, "JPEG")
        values = {name: tensor[row].tolist() for name, tensor in evidence.items()}
        samples.append(Sample(index, jpeg.getvalue(), values))
    return samples

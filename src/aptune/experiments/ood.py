"""Evaluating a run's detection of out-of-distribution (OOD) images."""

import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tabulate import tabulate
from torch import Tensor
from yacs.config import CfgNode

from aptune import configs, limits
from aptune.backbone.outputs import Features
from aptune.datasets.directories import list_unlabeled_images
from aptune.datasets.overlaps import find_overlapping_classes, normalize_classname
from aptune.engine.evaluation import predict_batches
from aptune.engine.loaders import Loader, split_items
from aptune.errors import AptuneError, format_truncated_list, make_choice_error, require
from aptune.experiments.loading import build_stored_config
from aptune.io.files import hash_values
from aptune.lifecycle.image_run import ImageRun
from aptune.metrics.ood import SCORES, compute_ood_metrics
from aptune.metrics.scores import compute_scores
from aptune.runs.config import read_config_file
from aptune.trainers.data import read_full_dataset


@dataclass(frozen=True)
class OODDataset:
    """The test split of the dataset `source`, or else the images in that directory.

    The classes in `exclude` are dropped, and unless `keep_overlap` those that overlap the model's.
    """

    source: str
    exclude: Sequence[str] = ()
    keep_overlap: bool = False
    host: Path | None = None

    def select_items(self, cfg: CfgNode) -> tuple[str, list[Any], list[str]]:
        """Return the name, the items and the excluded classes, for a run with the config `cfg`."""
        name, items = self._read_items(cfg)
        classnames = {normalize_classname(item.classname): item.classname for item in items}
        for classname in self.exclude:
            if normalize_classname(classname) not in classnames:
                raise make_choice_error(f"class of {name}", classname, classnames.values())
        excluded = set(map(normalize_classname, self.exclude))
        if not self.keep_overlap:
            model_classnames = read_full_dataset(cfg, {}).classnames
            excluded |= find_overlapping_classes(cfg.DATASET.NAME, model_classnames, name)
        items = [item for item in items if normalize_classname(item.classname) not in excluded]
        require(items, f"every class of {name} is excluded or is one of the model's own")
        return name, items, sorted(classnames[key] for key in excluded & classnames.keys())

    def _read_items(self, cfg: CfgNode) -> tuple[str, list[Any]]:
        require(self.source, "--against needs a dataset or a directory, but is empty")
        try:
            file = configs.find_dataset_config(self.source, self.host)
        except AptuneError as error:
            directory = Path(self.source).expanduser().absolute()
            require(directory.is_dir(), f"{self.source} is not a directory, and is an {error}")
            return directory.name, list_unlabeled_images(directory)
        values = {**read_config_file(file), "DATASET.SUBSAMPLE_CLASSES": "all", "APTUNE.DATA": ""}
        return values["DATASET.NAME"], read_full_dataset(cfg, values).test


def evaluate_ood(run: ImageRun, dataset: OODDataset) -> dict[str, Any]:
    """Score the run's test images and `dataset`; print, store and return the result."""
    name, items, excluded = dataset.select_items(build_stored_config(run.settings.config)[1])
    data, (images, _) = run.data, split_items(items)
    limits.check_evaluation_size("OOD", len(items), data.num_classes)
    ood_loader = Loader(data.store, images, [0] * len(items), data.test_batch_size)
    ood_loader.check_files(f"Reading {name}", run.progress)
    loaders = {"own": data.test_loader, "other": ood_loader}
    with closing(run):
        shots = run.compute_shot_features() if run.learns else None
        scores = {side: _compute_ood_scores(run, loader, shots) for side, loader in loaders.items()}
    inside, outside = scores.values()
    result = {
        "against": name,
        "left_out": excluded,
        "images": {side: len(loader.images) for side, loader in loaders.items()},
        "mc_passes": run.passes.count if run.passes else 0,
        "figures": {key: compute_ood_metrics(key, inside[key], outside[key]) for key in inside},
        "scores": {
            side: {key: [float(f"{v:.6g}") for v in values] for key, values in columns.items()}
            for side, columns in scores.items()
        },
    }
    print(_format_table(run.settings.dataset_name, result))
    stem = re.sub(r"\W+", "-", name, flags=re.ASCII).strip("-")[:40]
    digest = hash_values(name, excluded, result["mc_passes"])[:6]
    run.directory.write_file(f"ood/{stem}-{digest}.json", result)
    return result


def _compute_ood_scores(
    run: ImageRun, loader: Loader, shots: Tensor | None
) -> dict[str, np.ndarray]:
    model, passes = run.model, run.passes
    batches: list[dict[str, Tensor]] = []

    def score_batch(features: Features) -> Tensor:
        image = model.compute_frozen_features(features)
        cosines = image @ model.text_features.T
        # MCM (Ming et al., 2022) is the top softmax of the unscaled cosines.
        batches.append({"mcm": cosines.double().softmax(1).amax(1), "text_cosine": cosines.amax(1)})
        if shots is not None:
            batches[-1]["shot_cosine"] = (image @ shots.T).amax(1)
        return model.compute_logits(features, passes)

    loader.prepare_features("Encoding images", run.progress)
    model.method.eval()
    predictions = predict_batches(score_batch, loader, run.progress)
    logits = predictions.logits if predictions.mc_logits is None else predictions.mc_logits
    scores = compute_scores(logits, predictions.labels)
    columns = {key: torch.cat([each[key] for each in batches]).cpu().numpy() for key in batches[0]}
    columns.update(entropy=scores.entropy, top_probability=scores.confidence)
    if predictions.mutual_information is not None:
        columns["mutual_information"] = predictions.mutual_information
    return {key: columns[key] for key in SCORES if key in columns}


def _format_table(dataset_name: str, result: dict[str, Any]) -> str:
    name, (test_count, ood_count) = result["against"], result["images"].values()
    rows = [[SCORES[key][0], *metrics.values()] for key, metrics in result["figures"].items()]
    lines = [
        f"=> {dataset_name} ({test_count:,} images) against {name} ({ood_count:,} images)",
        f"Excluded classes: {format_truncated_list(result['left_out'], 10) or 'none'}",
        tabulate(rows, ["score", "AUROC %", "FPR at 95% TPR %"], floatfmt=".2f"),
    ]
    return "\n".join(lines)

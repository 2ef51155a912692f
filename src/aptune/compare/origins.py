"""The experiment that a run belongs to. An eval-only run belongs to that of its model."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from aptune.compare.header import Settings, mask_seed
from aptune.compare.logs import BEST_VAL, EPOCHS, FIRST_REVISION, Run, TrainingData, find_changes

MODEL_DIR = "--model-dir"
#: The key of the setting that separates runs by directory, spelled as `--ignore` documents it.
DIRECTORY_KEY = "folder"
_PARTIAL, _LEAVE_ONE_OUT = ("test set", "partial"), ("test set", "left-out shots")
#: These mark a result that is not of the whole test set, and are always shown.
CAVEATS = frozenset({_PARTIAL, _LEAVE_ONE_OUT})
# An evaluation prints these without using them.
_TRAINING_ONLY = ("OPTIM.", "DATALOADER.", "TRAIN.", "APTUNE.VIEWS", "TEST.FINAL_MODEL")
_SHOTS_IN_PATH = re.compile(r"(\d+)_?shots?|shots?_?(\d+)")
_SEED_IN_PATH = re.compile(r"seed[_-]?(\d+)")


class Experiment(NamedTuple):
    """The values that runs must share, besides the classes tested, to be averaged."""

    method: str
    backbone: str
    dataset: str
    #: 0 is zero-shot, and -1 the whole training set.
    shots: int | None
    #: Empty if the model was trained on `dataset` itself.
    source_dataset: str
    trained_classes: str
    #: Includes the method's version, unless that is only revision 1.
    settings: Settings

    @property
    def family(self) -> str:
        return f"{self.method} {self.backbone}"


@lru_cache(maxsize=1024)
def normalize_name(name: str) -> str:
    """Return `oxfordpets` for both `OxfordPets` and `oxford_pets`."""
    letters = re.sub(r"[\W_]", "", name.lower())
    return "dtd" if letters == "describabletextures" else letters


class ExperimentResolver:
    """Assigns runs to experiments, with an index of the training runs by output directory."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._by_directory: dict[tuple[str | None, str], list[Run]] = defaultdict(list)
        self._by_suffix: dict[tuple[str | None, str], list[Run]] = defaultdict(list)
        evaluated_trainers = {run.trainer for run in runs if run.model_dir}
        for run in runs:
            if run.trainer in evaluated_trainers and run.output_dir and not run.eval_only:
                self._by_directory[run.trainer, mask_seed(run.output_dir)].append(run)
        # A directory may be absolute in one log and relative in another.
        for (trainer, directory), models in self._by_directory.items():
            for suffix in _list_suffixes(directory):
                self._by_suffix[trainer, suffix] += models

    def resolve_run(self, run: Run) -> tuple[Experiment, int | str, str]:
        """Return the experiment, the model's seed (its directory if unseeded) and its directory."""
        dataset, classes = run.dataset or "?", run.subsample or "all"
        training = TrainingData(dataset, classes, run.shots)
        settings, version, seed = run.settings, run.version, run.seed
        directory = run.output_dir or os.path.dirname(run.display_path)
        if "zeroshot" in normalize_name(run.trainer or ""):
            is_base_to_new = classes != "all" or "/test_all/" in f"/{directory}"
            training = TrainingData(dataset, "base" if is_base_to_new else "all", 0)
            settings, directory = _select_test_settings(settings), ""
        elif run.model_dir:
            directory = run.model_dir
            if model := self._find_training_run(run):
                training = TrainingData(model.dataset or "?", model.subsample or "all", model.shots)
                changes = _select_test_settings(settings - model.settings)
                # The versions differ if the model was retrained after this evaluation.
                changes |= find_changes(model.version, version)
                settings = model.settings.union((f"test {key}", value) for key, value in changes)
                version = model.version or version
            else:
                training = _infer_training_data(run)
                if run.model_dir != run.output_dir:
                    settings |= {(MODEL_DIR, mask_seed(run.model_dir))}
            training = run.trained_on or training
            if model and _is_same_directory(model.output_dir, run.model_dir):
                seed, directory = model.seed, model.output_dir
            elif _SEED_IN_PATH.search(directory):
                seed = None
            is_final_model = (EPOCHS, str(run.load_epoch)) in settings and BEST_VAL not in settings
            if run.load_epoch is not None and not is_final_model:
                settings |= {("--load-epoch", str(run.load_epoch))}
        elif run.eval_only:
            settings |= {(MODEL_DIR, "none")}
        if not run.settings:  # without a config, only the directory distinguishes experiments
            settings |= {(DIRECTORY_KEY, mask_seed(os.path.dirname(run.display_path)))}
        if run.is_partial or run.is_leave_one_out:
            settings |= {_PARTIAL if run.is_partial else _LEAVE_ONE_OUT}
        if version := version - FIRST_REVISION:
            settings |= version
        if seed is None or seed < 0:
            numbers = _SEED_IN_PATH.findall(directory)
            seed = int(numbers[-1]) if numbers else None
        is_transfer = normalize_name(training.dataset) != normalize_name(dataset)
        names = run.trainer or "?", run.backbone or "?", dataset
        source_dataset = training.dataset if is_transfer else ""
        experiment = Experiment(*names, training.shots, source_dataset, training.classes, settings)
        return experiment, directory if seed is None else seed, directory

    def _find_training_run(self, run: Run) -> Run | None:
        """Return the run that wrote the model that `run` loads, or else another seed of it."""
        model_dir = mask_seed(run.model_dir)
        shorter = (self._by_directory.get((run.trainer, s)) for s in _list_suffixes(model_dir))
        models = self._by_suffix.get((run.trainer, model_dir)) or next(filter(None, shorter), [])
        # Several checkouts may have the same relative directories, so the nearest log is used.
        ancestor = run.file
        nearest: list[Run] = []
        while models and ancestor and not nearest:
            ancestor = ancestor.rpartition(os.sep)[0]
            nearest = [model for model in models if model.file.startswith(ancestor + os.sep)]

        def rank_model(model: Run) -> tuple[bool, bool, bool, str]:
            is_same_seed = _is_same_directory(model.output_dir, run.model_dir)
            is_same_version = not find_changes(model.version, run.version)
            return is_same_seed, is_same_version, model.accuracy is not None, model.file

        return max(nearest or models, key=rank_model, default=None)


def _list_suffixes(directory: str) -> list[str]:
    """Return `a/b/c`, `b/c` and `c` for `a/b/c`."""
    parts = directory.split("/")
    return ["/".join(parts[index:]) for index in range(len(parts))]


def _is_same_directory(first: str, second: str) -> bool:
    return f"/{first}".endswith(f"/{second}") or f"/{second}".endswith(f"/{first}")


@lru_cache(maxsize=1024)
def _select_test_settings(settings: Settings) -> Settings:
    return frozenset(pair for pair in settings if not pair[0].startswith(_TRAINING_ONLY))


def _infer_training_data(run: Run) -> TrainingData:
    """Infer it from CoOp's directory names. An unrecognized dataset is named by `model_dir`."""
    dataset, parts = run.dataset or "?", run.model_dir.split("/")
    is_base_to_new = "train_base" in parts or run.subsample in ("base", "new")
    if run.model_dir == run.output_dir and not is_base_to_new:
        return TrainingData(dataset, "all", run.shots)
    known = {"imagenet": "ImageNet", normalize_name(dataset): dataset}
    datasets = [known[name] for name in map(normalize_name, parts) if name in known]
    counts = _SHOTS_IN_PATH.findall(run.model_dir)
    return TrainingData(
        datasets[-1] if datasets else mask_seed(run.model_dir),
        "base" if is_base_to_new else "all",
        int("".join(counts[-1])) if counts else run.shots if (run.shots or 0) > 0 else None,
    )

"""Reading the dataset that a yacs config names, through a host's reader where there is one."""

import random
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from aptune.configs.merging import merge_values
from aptune.datasets import catalog, custom
from aptune.datasets.items import Dataset, Item
from aptune.datasets.readers import find_split_file, read_split_json
from aptune.datasets.sampling import sample_shots, subsample_classes
from aptune.datasets.spec import Location
from aptune.engine.settings import RunSettings
from aptune.errors import AptuneError, format_error, require
from aptune.lifecycle.data import DataManager, LibraryContext
from aptune.lifecycle.log import format_dataset_table, print_log
from aptune.progress import show_progress
from aptune.runs.directory import RunDirectory
from aptune.third_party.seam import DATASET_REGISTRY


def build_data_manager(
    cfg: CfgNode, settings: RunSettings, library: LibraryContext | None
) -> DataManager:
    """Return the dataset and the encoder of a run, once the job is known to be within limits."""
    seed, full_dataset = _choose_seed(cfg), library.dataset if library else None
    # A full training split may belong to an eval-only run, which Dassl reveals only later.
    is_training = settings.method_class.learns and bool(library or settings.shots_per_class >= 1)
    check_limits = partial(settings.check_limits, is_training=is_training)
    dataset = read_dataset(cfg, seed, full_dataset, check_limits)
    check_limits(dataset)
    if cfg.VERBOSE:
        print_log(format_dataset_table(settings.dataset_name, dataset))
    cached_tensors = None
    if library or settings.custom_data_path:  # such a run stores its own text features
        cached_tensors = library.cached_tensors if library else {}
        for note in dataset.notes:
            print_log(note)
    name, hardware = settings.backbone_name, settings.hardware
    print_log(f"Loading CLIP (backbone: {name}) on {hardware.device} in {hardware.precision}")
    encoder = settings.load_encoder(cached_tensors)
    read_full = partial(read_full_dataset, cfg, {}, full_dataset)
    return DataManager(settings, dataset, encoder, seed, read_full)


def read_dataset(
    cfg: CfgNode,
    seed: int,
    full_dataset: Dataset | None = None,
    check_limits: Callable[[Any], None] = lambda dataset: None,
) -> Any:
    """Return the shots and classes of `full_dataset`, else of custom data, else of DATASET.NAME.

    A host's reader takes precedence, so that the shots are those that its own trainers get.
    `check_limits` sees custom data before its images are read.
    """
    name, shots, classes = cfg.DATASET.NAME, cfg.DATASET.NUM_SHOTS, cfg.DATASET.SUBSAMPLE_CLASSES
    if full_dataset is None and cfg.APTUNE.DATA:
        path = custom.make_absolute(cfg.APTUNE.DATA)
        custom.check_output_location(path, custom.make_absolute(cfg.OUTPUT_DIR))

        def check_listing(listed: Dataset) -> None:
            splits = custom.complete_splits(listed, cfg.APTUNE.HOLD_OUT)
            check_limits(read_dataset(cfg, seed, splits))

        listed = custom.load_dataset(path, show_progress, check_listing)
        full_dataset = custom.complete_splits(listed, cfg.APTUNE.HOLD_OUT)
        require(
            full_dataset.test,
            f"{cfg.APTUNE.DATA} has no test split, and no images are held out for one: that "
            "takes a class of three or more, and a run of the benchmark scripts or of fit --shots",
        )
    if full_dataset is not None:
        sampled = sample_shots(full_dataset, shots, seed) if shots >= 1 else full_dataset
        return subsample_classes(sampled, classes)
    if name in DATASET_REGISTRY.registered_names():
        dataset = _apply_sampling(cfg, _read_host_dataset(cfg), seed)
    else:
        dataset = catalog.load_dataset(name, Path(cfg.DATASET.ROOT), shots, seed, classes)
    require(dataset.test, f"the test split of {name} is empty")
    return dataset


def read_full_dataset(
    cfg: CfgNode, changes: Mapping[str, Any], full_dataset: Dataset | None = None
) -> Any:
    """Return the dataset of `cfg` with `changes`, without drawing shots."""
    cfg = cfg.clone()
    merge_values(cfg, {**changes, "DATASET.NUM_SHOTS": -1})
    return read_dataset(cfg, 0, full_dataset)


def _choose_seed(cfg: CfgNode) -> int:
    """Return SEED. An unseeded run draws one and records it, so that it too can be resumed."""
    if cfg.SEED >= 0:
        return cfg.SEED
    paths = (Path(path).expanduser() for path in (cfg.OUTPUT_DIR, cfg.RESUME) if path)
    record = next(filter(None, (RunDirectory(path).read_record() for path in paths)), None)
    if record and record["settings"].get("SEED") == cfg.SEED:
        return record["seed"]
    return random.SystemRandom().randrange(2**31)


def _read_host_dataset(cfg: CfgNode) -> Any:
    name, root = cfg.DATASET.NAME, Path(cfg.DATASET.ROOT).expanduser()
    spec = catalog.find_spec(name)
    if spec and spec.read is read_split_json and (root / spec.directory).is_dir():
        find_split_file(Location(spec, root))  # without it, the host would save a random split
    try:
        return DATASET_REGISTRY.get(name)(cfg)
    except (AssertionError, OSError) as error:
        raise AptuneError(
            f"the host's reader of {name} failed: {format_error(error)}. It needs every listed "
            f"image, and to be able to write in {root}"
        ) from error


def _apply_sampling(cfg: CfgNode, dataset: Any, seed: int) -> Any:
    """Draw the shots and subsample the classes if the host's reader ignores those keys.

    Otherwise a model would be trained on the classes that it is then tested on as new.
    """
    if catalog.find_spec(cfg.DATASET.NAME):
        return dataset
    shots, classes = cfg.DATASET.NUM_SHOTS, cfg.DATASET.SUBSAMPLE_CLASSES
    ignores_shots = 1 <= shots < max(Counter(item.label for item in dataset.train_x).values())
    ignores_classes = False
    if classes != "all":
        cfg = cfg.clone()
        merge_values(cfg, {"DATASET.SUBSAMPLE_CLASSES": "all"})
        ignores_classes = _read_host_dataset(cfg).num_classes == dataset.num_classes
    if not (ignores_shots or ignores_classes):
        return dataset
    splits = (dataset.train_x, dataset.val or [], dataset.test)
    train, val, test = ([Item(i.impath, i.label, i.classname) for i in items] for items in splits)
    converted = Dataset(train, val, test)
    sampled = sample_shots(converted, shots, seed) if ignores_shots else converted
    return subsample_classes(sampled, classes if ignores_classes else "all")

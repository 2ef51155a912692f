"""The typed settings of an image run, parsed and validated from its config values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from torch import Tensor

from aptune import limits
from aptune.backbone.clip import load_shared_backbone
from aptune.backbone.encoder import Encoder
from aptune.backbone.hardware import Hardware
from aptune.backbone.outputs import PIXELS
from aptune.backbone.views import Preprocessing
from aptune.datasets import catalog
from aptune.datasets.spec import DEFAULT_TEMPLATE
from aptune.engine.loaders import DEFAULT_VIEWS
from aptune.engine.optim import OptimizerSettings, Schedule
from aptune.errors import check_choice, require
from aptune.methods import BuildContext, Method
from aptune.metrics.calibration import UncertaintySettings
from aptune.runs.config import Config, from_config, to_config
from aptune.runs.identity import REVISION_KEY

#: The keys that aptune adds to Dassl's for all methods, with their defaults.
ADDED_KEYS = {
    "APTUNE.VIEWS": DEFAULT_VIEWS,
    "APTUNE.PRECISION": "auto",
    "APTUNE.TEMPLATE": "",
    "APTUNE.DATA": "",
    "APTUNE.HOLD_OUT": True,
    REVISION_KEY: 0,
    **to_config(UncertaintySettings(), "APTUNE"),
    "DATASET.SUBSAMPLE_CLASSES": "all",
}
#: Keys that Dassl acts on and aptune does not, with the only value that is accepted.
FIXED_VALUES = {
    "DATALOADER.K_TRANSFORMS": 1,
    "DATALOADER.TRAIN_X.SAMPLER": "RandomSampler",
    "INPUT.NO_TRANSFORM": False,
    "MODEL.BACKBONE.PRETRAINED": True,
    "MODEL.HEAD.NAME": "",
    "OPTIM.STAGED_LR": False,
    "OPTIM.WARMUP_RECOUNT": True,
    "TEST.EVALUATOR": "Classification",
}
_POSITIVE_KEYS = ("DATALOADER.TRAIN_X.BATCH_SIZE", "DATALOADER.TEST.BATCH_SIZE", "TRAIN.PRINT_FREQ")
_TRANSFORMS = ("random_resized_crop", "random_flip", "normalize")
_COOP_PRECISIONS = ("fp16", "fp32", "amp")
# Dassl's and CoOp's defaults, which stand for the backbone's own values.
_DEFAULT_SIZE = (224, 224)
_DEFAULT_MEANS = ((0.485, 0.456, 0.406), Preprocessing.mean)
_DEFAULT_STDS = ((0.229, 0.224, 0.225), Preprocessing.std)


def _bind_key(key: str) -> Any:
    return field(metadata={"key": key})


@dataclass(frozen=True)
class RunSettings:
    config: Config
    method_name: str
    method_class: type[Method]
    method_settings: Any
    hardware: Hardware
    preprocessing: Preprocessing
    template: str
    schedule: Schedule
    optimizer: OptimizerSettings
    uncertainty: UncertaintySettings
    selects_best_epoch: bool
    trainer_name: str = _bind_key("TRAINER.NAME")
    backbone_name: str = _bind_key("MODEL.BACKBONE.NAME")
    dataset_name: str = _bind_key("DATASET.NAME")
    data_root: str = _bind_key("DATASET.ROOT")
    custom_data_path: str = _bind_key("APTUNE.DATA")
    shots_per_class: int = _bind_key("DATASET.NUM_SHOTS")
    view_count: int = _bind_key("APTUNE.VIEWS")
    batch_size: int = _bind_key("DATALOADER.TRAIN_X.BATCH_SIZE")
    test_batch_size: int = _bind_key("DATALOADER.TEST.BATCH_SIZE")
    output_directory: str = _bind_key("OUTPUT_DIR")
    resume_directory: str = _bind_key("RESUME")
    checkpoint_interval: int = _bind_key("TRAIN.CHECKPOINT_FREQ")
    test_split: str = _bind_key("TEST.SPLIT")
    skips_test: bool = _bind_key("TEST.NO_TEST")
    reports_per_class: bool = _bind_key("TEST.PER_CLASS_RESULT")
    writes_confusion: bool = _bind_key("TEST.COMPUTE_CMAT")

    @classmethod
    def from_config(cls, config: Config, method_name: str, method_class: type[Method]) -> Self:
        _check_values(config)
        spec, node = catalog.find_spec(config["DATASET.NAME"]), f"TRAINER.{method_name.upper()}"
        template = config["APTUNE.TEMPLATE"] or (spec.template if spec else DEFAULT_TEMPLATE)
        require("{}" in template, f"APTUNE.TEMPLATE {template!r} has no {{}} for the class name")
        transforms = config["INPUT.TRANSFORMS"]
        has_crops = "random_resized_crop" in transforms
        preprocessing = Preprocessing(
            interpolation=config["INPUT.INTERPOLATION"],
            mean=tuple(config["INPUT.PIXEL_MEAN"]),
            std=tuple(config["INPUT.PIXEL_STD"]),
            crop_scale=tuple(config["INPUT.RRCROP_SCALE"]) if has_crops else None,
            flip="random_flip" in transforms and (spec is None or spec.flips),
        )
        return cls(
            config,
            method_name,
            method_class,
            from_config(method_class.Settings, config, node),
            _choose_hardware(config, node, PIXELS in method_class.outputs),
            preprocessing,
            template,
            Schedule.from_config(config),
            OptimizerSettings.from_config(config),
            from_config(UncertaintySettings, config, "APTUNE"),
            config["TEST.FINAL_MODEL"] == "best_val",
            **{each.name: config[each.metadata["key"]] for each in fields(cls) if each.metadata},
        )

    def load_encoder(self, cached_tensors: Mapping[str, Tensor] | None = None) -> Encoder:
        """Return the encoder. With `cached_tensors`, its text cache is private and holds those."""
        backbone = load_shared_backbone(self.backbone_name, self.hardware)
        if cached_tensors is not None:
            backbone = backbone.copy_with_cache(cached_tensors)
        size, native_size = tuple(self.config["INPUT.SIZE"]), (backbone.size, backbone.size)
        require(
            size in (native_size, _DEFAULT_SIZE),
            f"INPUT.SIZE is {size}, but {backbone.architecture} takes {native_size}",
        )
        mean, std = self.preprocessing.mean, self.preprocessing.std
        preprocessing = replace(
            self.preprocessing,
            size=backbone.size,
            squash=backbone.squash,
            mean=backbone.mean if mean in _DEFAULT_MEANS else mean,
            std=backbone.std if std in _DEFAULT_STDS else std,
        )
        return Encoder(backbone, preprocessing, self.config["DATALOADER.NUM_WORKERS"])

    def make_context(self, encoder: Encoder, classnames: Sequence[str]) -> BuildContext:
        backbone = encoder.backbone
        return BuildContext(backbone, classnames, self.template, self.method_settings, self.config)

    def check_limits(self, dataset: Any, is_training: bool) -> None:
        """Refuse a job on `dataset` that exceeds a limit. No image is read."""
        class_count, shot_count = dataset.num_classes, len(dataset.train_x) if is_training else 0
        limits.check_limit("classes", [class_count], limits.MAX_CLASSES, limits.SPLIT_CLASSES)
        size = limits.JobSize(class_count, shot_count, self.batch_size, self.uncertainty.mc_passes)
        self.method_class.check_limits(size, self.method_settings)
        limits.check_limit("shots", [shot_count], limits.MAX_IMAGES, limits.FEWER_SHOTS)
        items = getattr(dataset, self.test_split) or ()
        limits.check_evaluation_size(self.test_split, len(items), class_count)
        if self.writes_confusion:
            maximum, key = limits.MAX_CONFUSION_CLASSES, "TEST.COMPUTE_CMAT"
            limits.check_limit("classes", [class_count], maximum, "turn it off", key)


def select_by_shots[T](table: Sequence[tuple[int, T]], shots: int) -> T:
    """Return the value for `shots` from rows of (minimum shots, value); -1 takes the last."""
    return [value for minimum, value in table if not 1 <= shots < minimum][-1]


def _choose_hardware(config: Config, node: str, trains_encoder: bool) -> Hardware:
    """Return the hardware. CoOp's PREC of fp16 or amp asks for speed, which `auto` gives."""
    coop_precision, precision = config.get(f"{node}.PREC", "fp16"), config["APTUNE.PRECISION"]
    check_choice("PREC", coop_precision, _COOP_PRECISIONS)
    if (coop_precision, precision) == ("fp32", "auto"):
        precision = "fp32"
    hardware = Hardware.from_preferences(config["USE_CUDA"], precision)
    if trains_encoder and hardware.precision == "fp16":  # gradients would underflow
        return replace(hardware, precision="fp32")
    return hardware


def _check_values(config: Config) -> None:
    require(config["DATASET.NAME"], "no dataset is named: pass --dataset-config-file")
    for name in config["INPUT.TRANSFORMS"]:
        check_choice("transform", name, _TRANSFORMS)
    check_choice("TEST.SPLIT", config["TEST.SPLIT"], ("test", "val"))
    check_choice("TEST.FINAL_MODEL", config["TEST.FINAL_MODEL"], ("last_step", "best_val"))
    for key, minimum in {"APTUNE.VIEWS": 0, **dict.fromkeys(_POSITIVE_KEYS, 1)}.items():
        require(config[key] >= minimum, f"{key} must be at least {minimum}, not {config[key]}")
    for key, value in FIXED_VALUES.items():
        require(config.get(key, value) == value, f"aptune's trainers support only {key} {value!r}")

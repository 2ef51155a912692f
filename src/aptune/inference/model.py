"""The fitted model: what fitting returns, a run directory stores, and every use of it takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from aptune.backbone.encoder import Encoder
from aptune.backbone.outputs import PIXELS, Features
from aptune.engine.checkpoints import Checkpoint, Checkpoints, hash_weights
from aptune.engine.seeding import seed_torch
from aptune.engine.settings import RunSettings
from aptune.errors import AptuneError, require
from aptune.inference.metadata import ModelMetadata
from aptune.inference.stored_config import read_stored_config
from aptune.methods import BuildContext, ClosedForm, Method
from aptune.methods.closed_form import merge_zero_shot_logits
from aptune.methods.dropout import DropoutPasses
from aptune.methods.fingerprint import compute_fingerprint
from aptune.methods.registry import find_method
from aptune.methods.state import allocate_state
from aptune.metrics.calibration import Calibration
from aptune.metrics.scores import compute_log_probabilities
from aptune.runs.config import select_values, to_config
from aptune.runs.directory import RunDirectory
from aptune.runs.identity import SOURCE_KEY, describe_differences


@dataclass
class FittedModel:
    """An encoder, a method with its weights, the classes, a calibration and abstention thresholds.

    `source` has the digests of a user's code. `inference`, if given, replaces `method`'s forward.
    """

    settings: RunSettings
    encoder: Encoder
    method: Method
    metadata: ModelMetadata
    source: dict[str, str]
    inference: Callable[[Features], Tensor] | None = None
    calibration: Calibration = field(default_factory=Calibration)

    @classmethod
    def load(cls, path: Path, backbone: str = "") -> Self:
        """Return the model of the run in `path`. `backbone` locates a moved weights file."""
        directory = RunDirectory.open_usable(path)
        config = read_stored_config(directory, backbone)
        metadata = ModelMetadata.from_run(directory)
        method_class = find_method(name := directory.read_identity()["method"])
        require(method_class.name, f"{path} needs the method {name}: import it first")
        settings = RunSettings.from_config(config, name, method_class)
        encoder = settings.load_encoder(metadata.cached_tensors)
        device, seed = settings.hardware.device, (directory.read_record() or {})["seed"]
        with seed_torch(device, seed, "initial weights"):
            method = method_class.build(settings.make_context(encoder, metadata.classnames))
        source = compute_fingerprint(method_class).digests
        return cls(settings, encoder, method.to(device), metadata, source).restore_from(directory)

    def restore_from(self, directory: RunDirectory) -> Self:
        """Load the weights and calibration of the run in `directory`, and return `self`."""
        stored, path = directory.read_identity(), directory.path
        require(
            self.encoder.backbone.identity in stored["backbone"],
            f"the run in {path} was fitted on {stored['backbone']}, "
            f"which {self.settings.backbone_name} is not",
        )
        edits = describe_differences(stored, {SOURCE_KEY: self.source})
        require(not edits, f"cannot use {path}: {edits}. Undo that, or train it with --force")
        if self.settings.method_class.learns:
            self.load_checkpoint(Checkpoints(path).read_for_testing())
        self.calibration = Calibration(**(directory.read_calibration() or {}).get("fitted", {}))
        self.method.eval()
        return self

    def load_checkpoint(self, checkpoint: Checkpoint, extra_keys: Sequence[str] = ()) -> str:
        """Load `checkpoint` for this model's classes, and return a digest of the loaded weights.

        Its run must agree on the method, the backbone, the structural settings and `extra_keys`.
        """
        try:
            state = self._adapt_state(checkpoint, extra_keys)
        except AptuneError as error:
            raise AptuneError(f"cannot use {checkpoint.path}: {error}") from error
        if self.method.reads_shots:
            allocate_state(self.method, state, self.device)
        replace(checkpoint, state=state).restore_into(self.method)
        return hash_weights(state)

    @property
    def device(self) -> torch.device:
        return self.settings.hardware.device

    @property
    def identity(self) -> dict[str, Any]:
        """The part of a run's identity that no config value states."""
        backbone = self.encoder.backbone
        return {
            "method": self.settings.method_name,
            "backbone": f"{backbone.architecture} (weights {backbone.identity})",
            **({SOURCE_KEY: self.source} if self.source else {}),
        }

    @cached_property
    def context(self) -> BuildContext:
        return self.settings.make_context(self.encoder, self.metadata.classnames)

    @cached_property
    def text_features(self) -> Tensor:
        """Frozen CLIP's unit-length features of the class prompts (C, d)."""
        return F.normalize(self.context.encode_prompts(), dim=-1)

    @cached_property
    def seen_mask(self) -> Tensor | None:
        """Whether each class had shots (C,); None if all had, or if the method handles it."""
        counts = self.metadata.shot_counts
        if all(counts) or isinstance(self.method, ClosedForm) or not self.method.learns:
            return None
        return torch.tensor(counts, device=self.device) > 0

    @property
    def supports_mc_dropout(self) -> bool:
        """False with a custom `inference`, whose model the method's passes would not describe."""
        return self.inference is None and bool(self.method.get_dropout_modules())

    def compute_logits(self, features: Features, passes: DropoutPasses | None = None) -> Tensor:
        """Return logits (B, C), or with `passes` (1 + M, B, C). Unseen classes are zero-shot."""
        if passes:
            logits = self.sample_logits(features, passes)
        else:
            logits = (self.inference or self.method)(features)
        shape = len(next(iter(features.values()))), len(self.metadata.classnames)
        require(logits.shape[-2:] == shape, f"the logits are {tuple(logits.shape)}, not {shape}")
        if self.seen_mask is None:
            return logits
        scaled = self.encoder.backbone.scale * self.compute_frozen_features(features)
        return merge_zero_shot_logits(logits, scaled @ self.text_features.T, self.seen_mask)

    def sample_logits(self, features: Features, passes: DropoutPasses) -> Tensor:
        with seed_torch(self.device, passes.seed, "dropout"):
            return self.method.sample(features, passes)

    def compute_frozen_features(self, features: Features) -> Tensor:
        """Return frozen CLIP's unit-length image features (B, d), also from pixels."""
        if "cls" not in features:
            features = self.encoder.backbone.encode_images(features[PIXELS])
        return F.normalize(features["cls"], dim=-1)

    def encode_crops(self, crops: list[np.ndarray]) -> Features:
        """Return the method's input for uint8 crops (H, W, 3), bypassing the feature cache."""
        # In fp32 the batch size affects only the last digits, which is not worth the padding.
        features = self.encoder.encode_crops(crops, self.settings.hardware.precision != "fp32")
        if PIXELS in self.method.outputs:
            features[PIXELS] = self.encoder.normalize_crops(crops)
        return features

    @torch.no_grad()
    def score_features(self, features: Features) -> list[tuple[np.ndarray, float | None]]:
        """Return each image's calibrated probabilities (C,) and its familiarity."""
        logits = self.compute_logits(features).float().cpu().numpy()
        require(np.isfinite(logits).all(), "the model's logits are not finite")
        temperature = self.calibration.temperature or 1.0
        probabilities = np.exp(compute_log_probabilities(logits, temperature))
        if not (familiarity := self.metadata.familiarity):
            return [(row, None) for row in probabilities]
        unit_features = self.compute_frozen_features(features).cpu().numpy()
        return list(zip(probabilities, familiarity(unit_features)))

    def _adapt_state(self, checkpoint: Checkpoint, extra_keys: Sequence[str]) -> dict[str, Tensor]:
        settings, stored = self.settings, checkpoint.identity
        if not stored:
            state = self.method.convert_original_state(checkpoint.state)
            if state is None:
                raise AptuneError(f"it is not a checkpoint of {settings.method_name}")
            return state
        node, names = f"TRAINER.{settings.method_name}", settings.method_class.structural_settings
        if names is None:
            keys = [*to_config(settings.method_settings, node), *extra_keys]
        else:
            keys = [f"{node}.{name}".upper() for name in names]
        expected = self.identity | select_values(settings.config, keys)
        if stored["TRAINER.NAME"] != settings.trainer_name:  # a subclass may test its base's model
            digests = stored.get(SOURCE_KEY, {}).items()
            expected[SOURCE_KEY] = {name: self.source.get(name, old) for name, old in digests}
        differences = describe_differences(stored, expected)
        require(not differences, differences)
        target_classnames = self.metadata.classnames
        return self.method.match_classes(checkpoint.state, checkpoint.classnames, target_classnames)

"""Stubs for what makes a large job too slow to measure: CLIP's towers, and most of APT's work.

An image is 8 x 8 pixels of one color, which encodes its index and survives any crop.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from aptune.backbone.clip import Backbone, load_shared_backbone
from aptune.backbone.hardware import Hardware
from aptune.backbone.outputs import Features
from aptune.engine.loaders import Batch, Loader
from aptune.inference.model import FittedModel
from aptune.trainers import BankTrainer

_MISLABEL_INTERVAL = 31


class StubTower:
    """Outputs of ViT-B/16's shapes. Image n mixes class n % C with a random class, plus noise."""

    def __init__(self, backbone: Backbone, class_count: int, has_similar_classes: bool) -> None:
        self.real_tower = backbone.tower  # keeps the weights in memory
        self.blank, self.class_count = backbone.blank_features, class_count
        self.mean, self.std = torch.tensor(backbone.mean), torch.tensor(backbone.std)
        self.widths = {name: self.blank[name].numel() for name in ("cls", "top", "inner")}
        generator = torch.Generator().manual_seed(0)
        self.centers = torch.randn(class_count, sum(self.widths.values()), generator=generator)
        self.patches = torch.randn(self.blank["tokens"].shape, generator=generator)
        offset = torch.randn(self.widths["cls"], generator=generator)
        self.text = offset + (0.05 if has_similar_classes else 1) * self.centers[:, : len(offset)]

    def __call__(self, pixels: Tensor) -> Features:
        colors = ((pixels[:, :, 0, 0] * self.std + self.mean) * 255).round().long().tolist()
        rows = torch.stack([self._generate_row(int.from_bytes(color)) for color in colors])
        outputs = dict(zip(self.widths, rows.split(list(self.widths.values()), 1)))
        outputs["tokens"] = outputs["cls"][:, None] + self.patches
        return Features(
            (name, outputs[name].to(blank).reshape(-1, *blank.shape[1:]).contiguous())
            for name, blank in self.blank.items()
        )

    def _generate_row(self, index: int) -> Tensor:
        generator = torch.Generator().manual_seed(index)
        weight, other_class = torch.rand(2, generator=generator).tolist()
        weight = 0.45 + 0.55 * weight if index % _MISLABEL_INTERVAL else 0.0
        center = self.centers[index % self.class_count]
        mixture = self.centers[int(other_class * self.class_count)].lerp(center, weight)
        return mixture + torch.randn(center.shape, generator=generator)


def replace_towers(class_count: int, has_similar_classes: bool) -> None:
    """Stub both towers of the backbone that this process's trainers share."""
    backbone: Any = load_shared_backbone("ViT-B/16", Hardware.from_preferences())
    tower = backbone.tower = StubTower(backbone, class_count, has_similar_classes)
    backbone.size, backbone.image_digest = 8, f"generated {class_count}"
    backbone._encode_text = lambda prompts: tower.text.clone()


@dataclass
class SampledWork:
    """The images and CPU seconds of work that is done only while `is_enabled`, and else stubbed."""

    is_enabled: bool = False
    done_count: int = 0
    done_seconds: float = 0.0
    stubbed_count: int = 0
    stubbed_seconds: float = 0.0

    def run_batch(self, image_count: int, work: Callable[[], Any], stub: Callable[[], Any]) -> Any:
        start = time.process_time()
        result = work() if self.is_enabled else stub()
        if self.is_enabled:
            self.done_count += image_count
            self.done_seconds += time.process_time() - start
        else:
            self.stubbed_count += image_count
            self.stubbed_seconds += time.process_time() - start
        return result

    @property
    def saved_seconds(self) -> float:
        """The time that doing all the work would add, at the measured rate."""
        rate = self.done_seconds / max(self.done_count, 1)
        return rate * self.stubbed_count - self.stubbed_seconds


def sample_work(sample_size: int, image_count: int) -> dict[str, SampledWork]:
    """Run the method on only the last `sample_size` training images, and as many test images.

    Memory use peaks there. Other batches are still loaded, and get zero-shot logits.
    """
    training, testing = SampledWork(), SampledWork()
    real_step, real_iter = BankTrainer.forward_backward, Loader.__iter__
    real_logits = FittedModel.compute_logits

    def forward_backward(trainer: BankTrainer, batch: Batch) -> Any:
        training.is_enabled = trainer.num_batches - trainer.batch_idx <= sample_size // 32
        return training.run_batch(len(batch["label"]), lambda: real_step(trainer, batch), dict)

    def iter_batches(loader: Loader) -> Iterator[Batch]:
        for batch in real_iter(loader):
            testing.is_enabled = int(Path(batch["impath"][0]).stem) >= image_count - sample_size
            yield batch

    def compute_logits(model: FittedModel, features: Features, passes: Any = None) -> Tensor:
        def compute_zero_shot_logits() -> Tensor:
            cosines = model.compute_frozen_features(features) @ model.text_features.T
            logits = model.encoder.backbone.scale * cosines
            return logits.expand(2, -1, -1) if passes else logits

        size, stub = len(features["cls"]), compute_zero_shot_logits
        return testing.run_batch(size, lambda: real_logits(model, features, passes), stub)

    BankTrainer.forward_backward, Loader.__iter__ = forward_backward, iter_batches
    FittedModel.compute_logits = compute_logits
    return {"trained": training, "tested": testing}

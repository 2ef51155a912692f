"""What a method is built from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

if TYPE_CHECKING:
    from aptune.backbone.clip import Backbone


@dataclass(frozen=True)
class BuildContext:
    """The inputs of `Method.build`.

    `settings` is an instance of the method's `Settings`; `config` has all config values by key.
    """

    backbone: Backbone
    classnames: Sequence[str]
    template: str
    settings: Any
    config: Mapping[str, Any]

    @property
    def class_phrases(self) -> list[str]:
        return [name.replace("_", " ") for name in self.classnames]

    def format_prompts(self, template: str = "") -> list[str]:
        """Return each class's prompt under `template`, by default the run's."""
        return [(template or self.template).replace("{}", name) for name in self.class_phrases]

    def encode_prompts(self, template: str = "") -> Tensor:
        """Return the prompts' text features (C, d), not normalized."""
        return self.backbone.encode_text(self.format_prompts(template))

    def average_prompts(self, templates: Sequence[str]) -> Tensor:
        """Return the mean over `templates` of the unit-length text features (C, d)."""
        features = torch.stack([self.encode_prompts(template) for template in templates])
        return F.normalize(features, dim=-1).mean(0)

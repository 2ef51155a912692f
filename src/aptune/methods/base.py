"""The base class of methods: a declaration, and a map from encoder outputs to logits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from aptune.backbone.outputs import Features
from aptune.errors import AptuneError, format_truncated_list, require
from aptune.limits import JobSize
from aptune.methods.context import BuildContext
from aptune.methods.dropout import DropoutPasses

type State = dict[str, Tensor]


@dataclass(frozen=True)
class NoSettings:
    pass


class Method(nn.Module):
    """Maps the frozen encoder's outputs for B images to fp32 logits (B, C).

    The class attributes declare the method. The state dict holds what is learned, and nothing else.
    """

    name = ""
    #: A dataclass whose fields become the config keys TRAINER.NAME.FIELD.
    Settings: ClassVar[Any] = NoSettings
    #: The fields of `Settings` that a checkpoint must agree on; None stands for all.
    structural_settings: tuple[str, ...] | None = None
    #: The encoder outputs that `forward` reads; the feature cache stores no others.
    outputs: tuple[str, ...] = ("cls",)
    #: Whether the method uses the shots at all.
    learns = True
    #: The entries of the state dict that have a row for each class.
    per_class: tuple[str, ...] = ()
    #: Whether the initial rows of those entries can serve a class that had no shots.
    takes_unseen_classes = False
    #: Whether fitting yields leave-one-out predictions, so that `fit` need hold out no images.
    has_leave_one_out = False
    #: Whether each (image, class) pair has activations, so that many classes shrink a test batch.
    is_pairwise = False

    #: The default config, as rows of (minimum shots, config name).
    configs_by_shots: Sequence[tuple[int, str]] = ((1, "vit_b16"),)
    #: Where to look for it if configs/trainers has no directory of the method's name.
    fallback_configs = "CoOp"
    #: Config values that override those of a shipped config.
    defaults: ClassVar[Mapping[str, Any]] = {}
    #: What OPTIM.MAX_EPOCH -1 stands for, as rows of (minimum shots, epochs). These are CoOp's.
    epochs_by_shots: tuple[tuple[int, int], ...] = ((1, 50), (2, 100), (8, 200))
    #: The maximum norm of a step's gradient; 0 disables clipping.
    gradient_clip = 0.0

    #: Incremented whenever a default or the mathematics changes.
    revision = 1
    #: For each earlier revision, its values of the config keys that the next one changed.
    earlier_defaults: ClassVar[Mapping[int, Mapping[str, Any]]] = {}

    @classmethod
    def build(cls, context: BuildContext) -> Self:
        """Return the untrained method for the classes of `context`."""
        raise AptuneError(f"{cls.name or 'the method'} must define the class method `build`")

    @classmethod
    def check_limits(cls, size: JobSize, settings: Any) -> None:
        """Raise if a job of this `size` would not fit in memory."""

    def describe_deviations(self, view_count: int) -> list[str]:
        """Return how a run on `view_count` stored views departs from the paper, for the log."""
        if not view_count:
            return []
        return [f"{view_count} stored views per image (paper: a fresh crop on every step)"]

    def set_support_features(self, features: Tensor, labels: Tensor) -> None:
        """Receive the shots' unit-length `cls` features (N, d) before gradient training."""

    def sample(self, features: Features, passes: DropoutPasses) -> Tensor:
        """Return logits (1 + M, B, C): a pass without dropout, then M with it.

        This reruns the whole method. Override it to compute once what no mask affects.
        """
        logits = self(features)
        dropouts = nn.ModuleList(self.get_dropout_modules()).train()
        try:
            return torch.stack([logits, *(self(features) for _ in range(passes.count))])
        finally:
            dropouts.eval()

    def get_dropout_modules(self) -> list[nn.Module]:
        """Return the modules whose training mode enables dropout."""
        return [module for module in self.modules() if isinstance(module, nn.Dropout) and module.p]

    def compute_evidence(self, features: Features, classes: Tensor) -> dict[str, Tensor]:
        """Return named per-image evidence for the predicted `classes` (B,), such as attention."""
        return {}

    def convert_original_state(self, state: State) -> State | None:
        """Return a state dict of the method's original code in our layout; None if it is none."""
        return None

    def match_classes(
        self, state: State, stored_classnames: Sequence[str], target_classnames: Sequence[str]
    ) -> State:
        """Return `state` with its `per_class` rows reordered, by name, for `target_classnames`."""
        if list(stored_classnames) == list(target_classnames):
            return state
        if not self.per_class:
            require(
                not self.reads_shots,
                "it was fitted on other classes, and the method declares no `per_class` state",
            )
            return state
        indices = match_class_indices(stored_classnames, target_classnames)
        unseen = [name for index, name in enumerate(target_classnames) if index not in indices]
        require(
            self.takes_unseen_classes or not unseen,
            f"it is class-specific, and was not trained on {format_truncated_list(unseen)}",
        )
        matched, initial = dict(state), dict(self.named_buffers()) | self.state_dict()
        for key in {*self.per_class, *state.keys() & {"text"}}:  # `text` if fitting changed it
            require(key in state, f"`per_class` lists {key}, which is not in its state dict")
            rows = state[key].new_zeros(len(target_classnames), *state[key].shape[1:])
            if key in initial and initial[key].shape == rows.shape:
                rows.copy_(initial[key])
            rows[list(indices)] = state[key][list(indices.values())]
            matched[key] = rows
        return matched

    @property
    def reads_shots(self) -> bool:
        """Whether the method receives the shots' features, so that its state may grow with them."""
        return type(self).set_support_features is not Method.set_support_features


def match_class_indices(stored: Sequence[str], target: Sequence[str]) -> dict[int, int]:
    """Return the index in `stored` for each index in `target` whose name is in both."""
    indices: dict[str, list[int]] = {}
    for index, name in enumerate(stored):  # ImageNet has two classes of one name
        indices.setdefault(name, []).append(index)
    return {index: indices[name].pop(0) for index, name in enumerate(target) if indices.get(name)}


def compute_cosine(a: Tensor, b: Tensor) -> Tensor:
    """Return the cosine along the last axis, broadcasting the others."""
    return (a * b).sum(-1) / (a.norm(dim=-1) * b.norm(dim=-1))

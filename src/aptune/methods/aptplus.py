"""APTPlus: a closed-form classifier on several of CLIP's layers and on its zero-shot logits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self, override

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aptune.backbone.outputs import Features
from aptune.errors import check_choice, require
from aptune.methods.base import State, match_class_indices
from aptune.methods.closed_form import ClosedForm, iter_fold_masks, mask_unseen_classes
from aptune.methods.context import BuildContext
from aptune.methods.registry import register_method
from aptune.methods.ridge import Ridge, RidgeProblem
from aptune.methods.stacking import TERMS, TermInputs, Terms, fit_factors, interpolate_weights

#: The components that `without` can disable, for ablations.
COMPONENTS = (*TERMS, "inner", "agreement", "left_out", "mirror", "phrasings")
#: The candidates for the inner layers' share of the features' squared norm, and the prior's width.
SHARES, SHARE_STD = (0.1, 0.3, 0.5, 0.7, 0.9), 0.15
_VARIANCE_FLOOR = 0.3  # avoids amplifying a feature that hardly varies among few shots
_MAX_COMPARED_SHOTS = 2000
_SHOT_CHUNK_SIZE = 512

#: A mask of excluded shots, and the inputs of their center crops.
type _Fold = tuple[Tensor, TermInputs]
_STANDARD_PREFIX = "a photo of a {}"
# From OpenAI's ImageNet templates: those that still describe a photograph.
_OTHER_PREFIXES = (
    "itap of a {}",
    "a bad photo of the {}",
    "a photo of the large {}",
    "a photo of the small {}",
    "a close-up photo of a {}",
    "a photo of the {}",
)


@dataclass(frozen=True)
class APTPlusSettings:
    ridge: float = 0.5
    without: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require(self.ridge >= 0.001, f"APTPlus's RIDGE must be at least 0.001, not {self.ridge}")
        for part in self.without:
            check_choice("part of APTPlus", part, COMPONENTS)


@register_method
class APTPlus(ClosedForm):
    """A linear model on standardized features f (B, D), zero-shot logits z and p = softmax(z).

        logits = f weight^T + bias + sqrt(p) answers^T + gains[0] z + gains[1] p

    f concatenates groups: the image feature, then each row of `top` and `inner`. `fit` solves for
    the `Terms` at each of the `SHARES`, and averages these models by their posterior probability.
    """

    Settings = APTPlusSettings
    structural_settings = ("without",)
    outputs = ("cls", "top", "inner")
    max_classes, max_shots, max_pairs = 10_000, 150_000, 200_000_000
    has_leave_one_out = True
    per_class = ("weight", "bias", "answers")

    def __init__(
        self, text: Tensor, scale: float, example: Features, settings: APTPlusSettings
    ) -> None:
        super().__init__(text, scale, settings)
        self.uses_mirror = "mirror" not in settings.without
        self.group_widths = [group.shape[1] for group in _split_groups(example)]
        self.top_group_count = 1 + example["top"].shape[1]
        class_count, width = len(text), sum(self.group_widths)
        self.mean = nn.Buffer(torch.zeros(width))
        self.weight = nn.Buffer(torch.zeros(class_count, width))
        self.bias = nn.Buffer(torch.zeros(class_count))
        self.answers = nn.Buffer(torch.zeros(class_count, class_count))
        self.gains = nn.Buffer(torch.zeros(2))
        self.deviation = nn.Buffer(torch.ones(width))

    @classmethod
    @override
    def build(cls, context: BuildContext) -> Self:
        backbone, settings, template = context.backbone, context.settings, context.template
        templates = [template] if "phrasings" in settings.without else expand_template(template)
        text = context.average_prompts(templates)
        return cls(text, backbone.scale, backbone.blank_features, settings)

    @override
    def compute_tuned_logits(self, features: Features, zero_shot: Tensor) -> Tensor:
        p = mask_unseen_classes(zero_shot, self.seen).softmax(1)
        linear = F.linear(self.standardize_features(features), self.weight, self.bias)
        return linear + p.sqrt() @ self.answers.T + self.gains[0] * zero_shot + self.gains[1] * p

    @override
    def match_classes(self, state: State, stored: Sequence[str], target: Sequence[str]) -> State:
        """Return `state` for the `target` classes, reordering the columns of `answers` too."""
        indices = match_class_indices(stored, target)
        answers = torch.zeros(len(stored), len(target))
        answers[:, list(indices)] = state["answers"][:, list(indices.values())]
        return super().match_classes({**state, "answers": answers}, stored, target)

    @torch.no_grad()
    def fit(self, views: Sequence[Features], labels: Tensor) -> str:
        labels = self.mark_seen(labels)
        shots = self.standardize_shots(views)
        log_priors = self._compute_log_priors(shots.features)
        masks = [] if "left_out" in self.settings.without else list(iter_fold_masks(labels))
        top_width = sum(self.group_widths[: self.top_group_count])
        problem = RidgeProblem(shots.features, labels, [top_width, len(self.mean) - top_width])
        folds = [(mask, self._compute_inputs(views[0], mask)) for mask in masks]
        results = [self._fit_share(share, shots, problem, folds) for share in log_priors]
        models, losses, logits = zip(*results)
        posterior = (torch.tensor(list(log_priors.values())) - torch.tensor(losses)).softmax(0)
        weight, bias, answers, gains = (
            sum(float(p) * value for p, value in zip(posterior, values)) for values in zip(*models)
        )
        seen = self.seen.nonzero()[:, 0]
        self.weight[seen], self.bias[seen], self.gains[:] = weight, bias, gains
        self.answers[seen[:, None], seen] = answers
        message = f"Inner layers' share: {float(posterior @ torch.tensor(list(log_priors))):.2f}"
        if masks:
            mean_logits = torch.stack([float(p) * x for p, x in zip(posterior, logits)]).sum(0)
            self.record_leave_one_out(views[0], masks, mean_logits)
            fold_labels = torch.cat([labels[mask] for mask in masks])
            is_correct = logits[int(posterior.argmax())].argmax(1) == fold_labels
            message += f"; leave-one-out: {int(is_correct.sum()):,} of {len(is_correct):,} correct"
        return message

    def standardize_shots(self, views: Sequence[Features]) -> TermInputs:
        """Fit `mean` and `deviation`; return the mean over `views`. Only that is held in fp32."""
        count, class_count = len(views[0]["cls"]), int(self.seen.sum())
        chunks = [
            slice(start, start + _SHOT_CHUNK_SIZE) for start in range(0, count, _SHOT_CHUNK_SIZE)
        ]

        def iter_rows() -> Iterator[Tensor]:
            return (torch.cat(_split_groups(view, rows), 1) for view in views for rows in chunks)

        row_count = count * len(views)
        self.mean[:] = torch.stack([x.sum(0) for x in iter_rows()]).sum(0) / row_count
        squares = torch.stack([(x - self.mean).square().sum(0) for x in iter_rows()]).sum(0)
        variances = (squares / row_count).split(self.group_widths)
        floored = torch.cat([v + _VARIANCE_FLOOR * v.mean() + 1e-12 for v in variances])
        self.deviation[:] = floored.sqrt()
        means = [self.mean.new_zeros(count, n) for n in (len(self.mean), class_count, class_count)]
        for view in views:
            for rows in chunks:
                for mean, value in zip(means, self._compute_inputs(view, rows)):
                    mean[rows] += value / len(views)
        return TermInputs(*means)

    def standardize_features(self, features: Features) -> Tensor:
        """Return f (B, D): each column standardized, then each group at unit length."""
        x = (torch.cat(_split_groups(features), 1) - self.mean) / self.deviation
        return torch.cat([F.normalize(group, dim=1) for group in x.split(self.group_widths, 1)], 1)

    def compute_column_scales(self, share: float) -> Tensor:
        """Return factors (D,) that give f unit length, with `share` of |f|^2 from inner layers."""
        top, inner = self.top_group_count, len(self.group_widths) - self.top_group_count
        scales = torch.tensor([(1 - share) / top] * top + [share / inner] * inner).sqrt()
        return scales.repeat_interleave(torch.tensor(self.group_widths)).to(self.mean)

    def _compute_log_priors(self, features: Tensor) -> dict[float, float]:
        """Return the log prior of each candidate share, which needs no labels.

        The more the inner and top layers agree on the shots' similarities, the more the inner ones
        describe the classes rather than the background.
        """
        if "inner" in self.settings.without:
            return {0.0: 0.0}
        subset, mode = features[:: 1 + len(features) // _MAX_COMPARED_SHOTS], 0.5
        if len(subset) >= 4 and "agreement" not in self.settings.without:
            off_diagonal = ~torch.eye(len(subset), dtype=torch.bool, device=subset.device)
            top_and_inner = (subset * self.compute_column_scales(share) for share in (0, 1))
            similarities = torch.stack([(x @ x.T)[off_diagonal] for x in top_and_inner])
            agreement = float(torch.corrcoef(similarities)[0, 1].nan_to_num(0.7))
            mode = float(np.interp(agreement, (0.54, 0.86), (SHARES[0], SHARES[-1])))
        return {share: -(((share - mode) / SHARE_STD) ** 2) / 2 for share in SHARES}

    def _fit_share(
        self, share: float, shots: TermInputs, problem: RidgeProblem, folds: Sequence[_Fold]
    ) -> tuple[tuple[Tensor, ...], float, Tensor]:
        """Return the model's parameters at `share`, and its leave-one-out loss and logits."""
        scales, labels = self.compute_column_scales(share), problem.labels
        ridge, disabled = Ridge(problem, scales, self.settings.ridge), self.settings.without

        def compute_fold_terms(mask: Tensor, inputs: TermInputs) -> Tensor:
            values = Terms(ridge, shots, mask).compute_values(inputs.features * scales, *inputs[1:])
            return values * interpolate_weights(labels[~mask], disabled)

        weights, loss, logits = interpolate_weights(labels, disabled), 0.0, torch.empty(0)
        if folds:
            terms = torch.cat([compute_fold_terms(*fold) for fold in folds])
            factors, loss = fit_factors(terms, torch.cat([labels[mask] for mask, _ in folds]))
            weights, logits = weights * factors, terms @ factors
        final_terms = Terms(ridge, shots, excluded=torch.zeros_like(labels, dtype=torch.bool))
        weight, *others = final_terms.merge_parameters(weights)
        return (weight * scales, *others), loss, logits

    def _compute_inputs(self, features: Features, rows: Tensor | slice) -> TermInputs:
        features = Features({name: value[rows] for name, value in features.items()})
        logits = self.compute_zero_shot_logits(features)[:, self.seen]
        centered = logits - logits.mean(1, keepdim=True)
        return TermInputs(self.standardize_features(features), centered, logits.softmax(1).sqrt())


def _split_groups(features: Features, rows: slice = slice(None)) -> list[Tensor]:
    layers = [x.float() for name in ("top", "inner") for x in features[name][rows].unbind(1)]
    return [F.normalize(features["cls"][rows], dim=-1), *layers]


def expand_template(template: str) -> list[str]:
    """Return `template` and, if it has the standard prefix, its suffix after each other prefix."""
    prefixes = _OTHER_PREFIXES if template.startswith(_STANDARD_PREFIX) else ()
    return [template, *(prefix + template[len(_STANDARD_PREFIX) :] for prefix in prefixes)]

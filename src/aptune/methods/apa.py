"""The layer of Adaptive Prototype Attention (APA), shared by the image and text classifiers."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aptune.errors import require

#: The scalar weights of global, prototype and local attention; None for a disabled branch.
type _Weights = tuple[Tensor, Tensor | None, Tensor | None]


@dataclass(frozen=True)
class APASettings:
    """`gate`, `prototypes` and `multi_scale` enable components; the standard branch is always on.

    A `bottleneck` above 0 projects the prototypes through that width. `learned` prototypes replace
    the support means among the keys and values, and need a fixed list of classes.
    """

    gate: bool = True
    prototypes: bool = True
    multi_scale: bool = True
    heads: int = 8
    window: int = 5
    dropout: float = 0.1
    bottleneck: int = 0
    learned: bool = False

    def __post_init__(self) -> None:
        require(self.heads >= 1, f"APA needs at least one head, not {self.heads}")
        require(self.window > 0 and self.window % 2, f"APA's window must be odd, not {self.window}")
        require(0 <= self.dropout < 1, f"APA's dropout must be in [0, 1), not {self.dropout}")
        require(self.bottleneck >= 0, f"APA's bottleneck must be at least 0, not {self.bottleneck}")


class AttentionInputs(NamedTuple):
    """What the branches share, for q queries, n tokens, and h heads of width e."""

    queries: Tensor  # (B, h, q, e)
    keys: Tensor  # (B, h, n, e)
    values: Tensor  # (B, h, n, e)
    prototypes: Tensor  # (h, C, e)
    window_mask: Tensor  # (q, n), true within each query's window
    token_mask: Tensor | None  # (B, 1, 1, n), false on padding


class APALayer(nn.Module):
    """Self-attention in three branches, which a gate weights according to the support set.

    For tokens X (B, n, d), prototypes P (C, d), and Q, K, V that are linear maps of X:

        standard    = softmax(Q K^T / sqrt(e)) V
        prototype   = softmax([Q K^T, Q P^T] / sqrt(e)) [V; P]
        multi_scale = g local + (1 - g) standard      local attends within a window; g is learned
        a           = sigmoid(W MLP(mean support feature) + b), or uniform without the gate
        output      = LayerNorm(X + Dropout(a1 standard + a2 prototype + a3 multi_scale))

    V is initialized to zero, so that the untrained layer adds only its attention to P.
    """

    def __init__(self, width: int, settings: APASettings, class_count: int = 0) -> None:
        super().__init__()
        self.settings, heads, rate = settings, settings.heads, settings.dropout
        require(width % heads == 0, f"APA's heads ({heads}) must divide the token width ({width})")
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))
        nn.init.zeros_(self.value.weight)
        nn.init.zeros_(self.value.bias)
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(rate)
        enabled = torch.tensor([True, settings.prototypes, settings.multi_scale])
        self.branch_mask = nn.Buffer(enabled.float(), persistent=False)
        if settings.gate:
            hidden = max(width // 2, 1)
            self.task = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Dropout(rate))
            self.gate = nn.Sequential(nn.Linear(hidden, hidden), nn.Linear(hidden, 3), nn.Sigmoid())
        if settings.multi_scale:
            self.locality = nn.Parameter(torch.zeros(()))  # the logit of g
        self.bottleneck = nn.Sequential()
        if settings.prototypes and (rank := settings.bottleneck):
            self.bottleneck.extend([nn.Linear(width, rank), nn.Linear(rank, width)])
        if settings.prototypes and settings.learned:
            self.learned = nn.Parameter(nn.init.xavier_uniform_(torch.empty(class_count, width)))

    def forward(
        self,
        x: Tensor,
        prototypes: Tensor,
        support_mean: Tensor,
        window_mask: Tensor,
        token_mask: Tensor | None = None,
        class_indices: Tensor | slice = slice(None),
    ) -> Tensor:
        """Return the output (B, q, d) for the first q tokens, given `window_mask` (q, n).

        `token_mask` (B, n) is false on padding. `class_indices` selects learned prototypes.
        """
        prototypes = self.learned[class_indices] if hasattr(self, "learned") else prototypes
        inputs = self.project_inputs(x, prototypes, window_mask, token_mask)
        update = self.sum_branches(inputs, self.compute_branch_weights(support_mean))
        return self.norm(x[:, : len(window_mask)] + self.dropout(update))

    def compute_branch_weights(self, support_mean: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return a (..., 3), which is 0 for a disabled branch. `mask` (..., d) is for dropout."""
        if not self.settings.gate:
            return (self.branch_mask / self.branch_mask.sum()).expand(*support_mean.shape[:-1], 3)
        hidden = self.task(support_mean)
        hidden = hidden if mask is None else hidden * mask[..., : hidden.shape[-1]]
        return self.gate(hidden).float() * self.branch_mask

    def project_inputs(
        self, x: Tensor, prototypes: Tensor, window_mask: Tensor, token_mask: Tensor | None = None
    ) -> AttentionInputs:
        def split_heads(rows: Tensor) -> Tensor:
            return rows.unflatten(-1, (self.settings.heads, -1)).transpose(-2, -3)

        projections = self.query(x[:, : len(window_mask)]), self.key(x), self.value(x)
        queries, keys, values = map(split_heads, projections)
        prototypes = split_heads(self.bottleneck(prototypes)).to(values.dtype)
        token_mask = None if token_mask is None else token_mask[:, None, None]
        return AttentionInputs(queries, keys, values, prototypes, window_mask, token_mask)

    def sum_branches(self, inputs: AttentionInputs, a: Tensor) -> Tensor:
        """Return the weighted sum of the branches (B, q, d), which is linear in `a` (3,)."""
        local_weight = self.locality.sigmoid() * a[2] if self.settings.multi_scale else None
        # The global part of the multi-scale branch equals the standard branch.
        global_weight = a[0] if local_weight is None else a[0] + a[2] - local_weight
        prototype_weight = a[1] if self.settings.prototypes else None
        # Each fused call recomputes the scores, which costs a CPU more than the fusion saves.
        is_fused = local_weight is None and prototype_weight is None
        if inputs.keys.is_cuda:  # the fused backward pass is not deterministic
            is_fused = not inputs.keys.requires_grad
        attend = compute_fused_attention if is_fused else compute_shared_attention
        total = attend(inputs, (global_weight, prototype_weight, local_weight))
        return total.transpose(1, 2).flatten(2)


def compute_fused_attention(inputs: AttentionInputs, branch_weights: _Weights) -> Tensor:
    """Return the weighted sum of the branches (B, h, q, e), with one fused kernel call for each."""
    queries, keys, values, prototypes, window_mask, token_mask = inputs
    global_weight, prototype_weight, local_weight = branch_weights
    attend = F.scaled_dot_product_attention
    total = global_weight * attend(queries, keys, values, token_mask)
    if prototype_weight is not None:
        prototypes = prototypes.expand(len(keys), -1, -1, -1)
        mask = None if token_mask is None else F.pad(token_mask, (0, prototypes.shape[2]), value=1)
        all_keys, all_values = (torch.cat([x, prototypes], 2) for x in (keys, values))
        total = total + prototype_weight * attend(queries, all_keys, all_values, mask)
    if local_weight is not None:
        if token_mask is not None:  # padding attends to itself, since an empty row would be NaN
            diagonal = torch.eye(*window_mask.shape, dtype=torch.bool, device=keys.device)
            window_mask = window_mask & (token_mask | diagonal)
        total = total + local_weight * attend(queries, keys, values, window_mask)
    return total


def compute_shared_attention(inputs: AttentionInputs, branch_weights: _Weights) -> Tensor:
    """Return the same sum from one matrix of scores and one product with the values."""
    global_weight, prototype_weight, local_weight = branch_weights
    # With the heads first, each head's prototypes take one product for the whole batch.
    queries, keys, values = (x.transpose(0, 1).contiguous() for x in inputs[:3])
    queries = queries * queries.shape[-1] ** -0.5
    scores = queries @ keys.transpose(2, 3)
    if inputs.token_mask is not None:
        scores += _to_bias(inputs.token_mask, scores.dtype).transpose(0, 1)
    weights, joint_weights = scores.softmax(-1), None
    if prototype_weight is not None:
        # The tokens enter the joint softmax as one key, whose score is their log-sum-exp.
        token_score = (scores.amax(-1) - weights.amax(-1).log()).flatten(1)[:, None]
        prototype_scores = inputs.prototypes @ queries.flatten(1, 2).transpose(1, 2)
        joint_weights = prototype_weight * torch.cat([token_score, prototype_scores], 1).softmax(1)
        global_weight = global_weight + joint_weights[:, 0].view(*scores.shape[:3], 1)
    weights = global_weight * weights
    if local_weight is not None:
        window_bias = _to_bias(inputs.window_mask, scores.dtype)
        weights.addcmul_((scores + window_bias).softmax(-1), local_weight)
    total = (weights @ values).flatten(1, 2)
    if joint_weights is not None:
        total.baddbmm_(joint_weights[:, 1:].transpose(1, 2).to(total), inputs.prototypes)
    return total.view_as(queries).transpose(0, 1)


def _to_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return (mask.to(dtype) - 1) * 1e4  # finite, so that a fully masked row (padding) is not NaN


def build_window_mask(length: int, window: int, device: torch.device) -> Tensor:
    """Return the mask (length, length) of the `window` positions centered on each position."""
    positions = torch.arange(length, device=device)
    return (positions[:, None] - positions).abs() <= window // 2

"""A faster forward pass for CLIP's standard transformer block, on open_clip's frozen weights."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aptune.backbone.hardware import supports_cpu_bf16

_QUICK_GELU_SCALE = 1.702


def freeze_layer_norm(
    norm: nn.LayerNorm, device: torch.device, dtype: torch.dtype
) -> Callable[[Tensor], Tensor]:
    """Return a function that applies `norm` on `device` in `dtype`."""
    weight, bias, eps = norm.weight.to(device, dtype), norm.bias.to(device, dtype), norm.eps
    return lambda x: F.layer_norm(x.to(dtype), weight.shape, weight, bias, eps)


class FrozenLinear:
    """`x @ weight.T + bias`, followed by SiLU if `silu`. `x` usually has `row_count` rows.

    On a CPU, `F.linear` repacks the weights for oneDNN on every call. Packing them once, with the
    operators of PyTorch's compiler, makes bf16 products a quarter faster.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor | None, row_count: int, silu: bool = False
    ) -> None:
        self.weight, self.bias, self.row_count, self.silu = weight, bias, row_count, silu
        self._packed = None
        if weight.is_cpu and weight.dtype == torch.bfloat16 and supports_cpu_bf16():
            self._packed = torch.ops.mkldnn._reorder_linear_weight(weight, row_count)

    def __call__(self, x: Tensor) -> Tensor:
        if self._packed is None:
            y = F.linear(x, self.weight, self.bias)
        elif x.requires_grad:
            y = _PackedLinearFunction.apply(x, self)
        else:
            return self.apply_packed_weight(x, "swish" if self.silu else "none")
        return F.silu(y, inplace=not y.requires_grad) if self.silu else y

    def apply_packed_weight(self, x: Tensor, activation: str = "none") -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self._packed, self.bias, activation, [], "")

    @cached_property
    def transposed(self) -> FrozenLinear:
        return FrozenLinear(self.weight.T.contiguous(), None, self.row_count)


class _PackedLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: FrozenLinear) -> Tensor:
        ctx.layer = layer
        return layer.apply_packed_weight(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return ctx.layer.transposed.apply_packed_weight(grad.contiguous()), None


class FrozenBlock:
    """A pre-norm block that computes in `dtype`. The residual stream keeps its input dtype."""

    def __init__(
        self, block: Any, device: torch.device, dtype: torch.dtype, row_count: int
    ) -> None:
        def freeze_linear(weight: Tensor, bias: Tensor, silu: bool = False) -> FrozenLinear:
            return FrozenLinear(weight.to(device, dtype), bias.to(device, dtype), row_count, silu)

        attention, mlp = block.attn, block.mlp
        self.head_count = attention.num_heads
        self.attention_norm = freeze_layer_norm(block.ln_1, device, dtype)
        self.mlp_norm = freeze_layer_norm(block.ln_2, device, dtype)
        self.qkv = freeze_linear(attention.in_proj_weight, attention.in_proj_bias)
        self.attention_out = freeze_linear(attention.out_proj.weight, attention.out_proj.bias)
        # QuickGELU is x * sigmoid(a x) = silu(a x) / a. With a in the weights it is one kernel.
        silu = type(mlp.gelu).__name__ == "QuickGELU"
        scale = _QUICK_GELU_SCALE if silu else 1.0
        self.mlp_in = freeze_linear(mlp.c_fc.weight * scale, mlp.c_fc.bias * scale, silu)
        self.mlp_out = freeze_linear(mlp.c_proj.weight / scale, mlp.c_proj.bias)

    def __call__(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the block's output and its concatenated head outputs, both (B, L, w) like `x`."""
        heads = self._compute_attention(x, mask)
        x = x + self.attention_out(heads)
        hidden = self.mlp_in(self.mlp_norm(x))
        return x + self.mlp_out(hidden if self.mlp_in.silu else F.gelu(hidden)), heads

    def _compute_attention(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """Return softmax(q k^T / sqrt(head width) + `mask`) v, with the heads concatenated."""
        qkv = self.qkv(self.attention_norm(x)).unflatten(2, (3, self.head_count, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4).contiguous().unbind()
        if x.is_cuda and not q.requires_grad:  # the fused backward pass is nondeterministic
            heads = F.scaled_dot_product_attention(q, k, v, mask)
        else:  # twice as fast as the fused CPU kernel at these sequence lengths
            scores = (q * q.shape[-1] ** -0.5) @ k.transpose(2, 3)
            heads = (scores if mask is None else scores + mask).softmax(-1) @ v
        return heads.transpose(1, 2).flatten(2)

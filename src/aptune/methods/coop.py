"""CoOp (Zhou et al., "Learning to Prompt for Vision-Language Models", IJCV 2022)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self, override

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aptune.backbone.outputs import Features
from aptune.backbone.prompts import get_slot_id
from aptune.errors import check_choice, require
from aptune.methods.base import Method, State
from aptune.methods.context import BuildContext
from aptune.methods.registry import register_method
lazy from aptune.backbone.clip import Backbone

_POSITIONS = ("end", "middle", "front")
_INITIAL_STD = 0.02
_EMBEDDING_TOLERANCE = 1e-3  # CoOp stores embeddings in fp16


@dataclass(frozen=True)
class CoOpSettings:
    """With `ctx_init`, its words give the context's length and values, and `csc` has no effect."""

    n_ctx: int = 16
    csc: bool = False
    ctx_init: str = ""
    class_token_position: str = "end"
    prec: str = "fp16"

    def __post_init__(self) -> None:
        require(self.ctx_init or self.n_ctx >= 1, f"N_CTX must be at least 1, not {self.n_ctx}")
        check_choice("CLASS_TOKEN_POSITION", self.class_token_position, _POSITIONS)


@register_method
class CoOp(Method):
    """Learned token embeddings `ctx` around each class name: (n, w), or (C, n, w) with `csc`.

    For the image feature z, logit_c = scale cos(text_encoder([ctx, name_c]), z).
    """

    Settings: ClassVar[type] = CoOpSettings
    structural_settings: tuple[str, ...] = ("n_ctx", "csc", "class_token_position")
    configs_by_shots: Sequence = (
        (1, "vit_b16_ep50"),
        (2, "vit_b16_ep100"),
        (8, "vit_b16"),
    )

    def __init__(self, backbone: Backbone, names: Sequence[str], settings: CoOpSettings) -> None:
        super().__init__()
        self.tower, self.scale = backbone.prompt_tower, backbone.scale
        words = settings.ctx_init.replace("_", " ").split() or ["X"] * settings.n_ctx
        n_ctx, width, prefix = len(words), self.tower.token_embedding.shape[1], " ".join(words)
        self.per_class = ("ctx",) if settings.csc and not settings.ctx_init else ()
        self.tokens = backbone.tokenize_prompts([f"{prefix} {name}." for name in names]).cpu()
        if settings.ctx_init:
            self.ctx = nn.Parameter(self.tower.token_embedding[self.tokens[0, 1 : 1 + n_ctx]].cpu())
        else:
            shape = (len(names), n_ctx, width) if self.per_class else (n_ctx, width)
            self.ctx = nn.Parameter(_INITIAL_STD * torch.randn(shape))
        split = {"end": n_ctx, "middle": n_ctx // 2, "front": 0}[settings.class_token_position]
        name_lengths = (backbone.tokenize_prompts(names).argmax(1) - 1).tolist()
        prompts, class_stride = [], n_ctx if self.per_class else 0
        for label, (row, length) in enumerate(zip(self.tokens, name_lengths)):
            ids = row[: int(row.argmax()) + 1].tolist()  # the end token has the largest ID
            slots = [get_slot_id(label * class_stride + i) for i in range(n_ctx)]
            name, suffix = ids[1 + n_ctx :][:length], ids[1 + n_ctx + length :]
            prompts.append([ids[0], *slots[:split], *name, *slots[split:], *suffix])
        self.packs = self.tower.pack_prompts(prompts)
        self._cached_text: Tensor | None = None

    @classmethod
    @override
    def build(cls, context: BuildContext) -> Self:
        return cls(context.backbone, context.class_phrases, context.settings)

    def train(self, mode: bool = True) -> Self:
        self._cached_text = None
        return super().train(mode)

    def forward(self, features: Features) -> Tensor:
        is_inference = not (self.training or torch.is_grad_enabled())
        text = self._cached_text if is_inference else None
        if text is None:
            vectors = self.ctx.flatten(0, -2)[None]
            text = F.normalize(self.tower.encode_packs(self.packs, vectors)[0], dim=-1)
        self._cached_text = text if is_inference else None  # the same for every test batch
        return self.scale * F.normalize(features["cls"], dim=-1) @ text.T

    @override
    def convert_original_state(self, state: State) -> State | None:
        """Return CoOp's `state` in our layout. Only its embeddings identify backbone and class."""
        keys = self.state_dict().keys()
        if state.keys() == keys and not self.per_class:  # no embeddings, so nothing to check
            return state
        if state.keys() != {*keys, "token_prefix", "token_suffix"}:
            return None
        embedding = self.tower.token_embedding.cpu()
        is_match = _is_close(state["token_prefix"][0, 0].float(), embedding[self.tokens[0, 0]])
        require(is_match, "it was trained on another backbone")
        converted = {key: state[key].float() for key in keys}
        if self.per_class and converted["ctx"].shape[1:] == self.ctx.shape[1:]:
            stored = state["token_suffix"].flatten(1).float()
            expected = embedding[self.tokens[:, 1 + self.ctx.shape[1] :]].flatten(1)
            if not _is_close(stored, expected):
                rows = torch.cdist(expected, stored).argmin(1)
                is_match = _is_close(stored[rows], expected)
                require(is_match, "its contexts are class-specific, and for other classes")
                converted["ctx"] = converted["ctx"][rows]
        return converted


def _is_close(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a, b, atol=_EMBEDDING_TOLERANCE)

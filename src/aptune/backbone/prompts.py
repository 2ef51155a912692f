"""CLIP's text tower for prompts that contain learned vectors.

The tower is causal, so a prefix that all prompts share has the same states in each, and padding
has no effect. Prompts are therefore packed into one sequence: the shared prefix, then each
prompt's suffix, under a mask that lets a suffix attend only to the prefix and to itself.
"""

from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from aptune.backbone.blocks import FrozenBlock, freeze_layer_norm
from aptune.backbone.hardware import Hardware

STANDARD_TEXT_OPTIONS = {"context_length", "vocab_size", "width", "heads", "layers"}
_PACK_LENGTH = 512  # attention is quadratic in it
_CHUNK_POSITIONS = 4096  # positions per forward pass
_MAX_STORED_POSITIONS = 8192  # above this, the backward pass recomputes activations to bound memory


def get_slot_id(vector_index: int) -> int:
    """Return the negative token id that is a placeholder for learned vector `vector_index`."""
    return -1 - vector_index


class PromptPack(NamedTuple):
    """Several prompts as one sequence of L positions."""

    fixed_embeddings: Tensor  # (L, w)
    vector_indices: Tensor  # (L,): the learned vector that is added where `is_learned`
    is_learned: Tensor  # (L, 1)
    attention_mask: Tensor  # (L, L)
    end_indices: Tensor  # the position of each prompt's end token


class PromptTower:
    def __init__(self, model: Any, hardware: Hardware) -> None:
        self.device, self.dtype = hardware.device, hardware.training_dtype
        self.token_embedding: Tensor = model.token_embedding.weight
        self.positional_embedding: Tensor = model.positional_embedding
        self.projection: Tensor = model.text_projection
        blocks = model.transformer.resblocks
        self.blocks = [FrozenBlock(b, self.device, self.dtype, _PACK_LENGTH) for b in blocks]
        self.final_norm = freeze_layer_norm(model.ln_final, self.device, torch.float32)

    def pack_prompts(self, prompts: Sequence[list[int]]) -> list[PromptPack]:
        """Return `prompts` in packs. Each is token and slot ids, from start token to end token."""
        columns = zip(*(prompt[:-1] for prompt in prompts))
        prefix = [column[0] for column in takewhile(lambda c: len(set(c)) == 1, columns)]
        groups: list[list[list[int]]] = []
        free_length = 0
        for suffix in (prompt[len(prefix) :] for prompt in prompts):
            if len(suffix) > free_length:
                groups.append([])
                free_length = _PACK_LENGTH - len(prefix)
            groups[-1].append(suffix)
            free_length -= len(suffix)
        return [self._build_pack(prefix, suffixes) for suffixes in groups]

    def encode_packs(self, packs: Sequence[PromptPack], vectors: Tensor) -> Tensor:
        """Return text features (G, C, d) of the C prompts for G sets of `vectors` (G, n, w)."""
        lengths = [len(pack.fixed_embeddings) for pack in packs]
        encode = self._encode_pack
        if torch.is_grad_enabled() and len(vectors) * sum(lengths) > _MAX_STORED_POSITIONS:
            encode = partial(checkpoint, encode, use_reentrant=False)
        chunks = vectors.split(max(1, _CHUNK_POSITIONS // max(lengths)))
        return torch.cat([torch.cat([encode(p, chunk) for p in packs], 1) for chunk in chunks])

    def _build_pack(self, prefix: list[int], suffixes: list[list[int]]) -> PromptPack:
        # Segment 0 is the prefix, and segment i is the suffix of the i-th prompt.
        rows = [(token, position, 0) for position, token in enumerate(prefix)]
        end_indices = []
        for segment, suffix in enumerate(suffixes, 1):
            rows += [(token, i, segment) for i, token in enumerate(suffix, len(prefix))]
            end_indices.append(len(rows) - 1)
        tokens, positions, segments = torch.tensor(rows, device=self.device).unbind(1)
        is_learned = (tokens < 0)[:, None]
        is_causal = positions <= positions[:, None]
        is_visible = is_causal & ((segments == 0) | (segments == segments[:, None]))
        return PromptPack(
            self.token_embedding[tokens.clamp(min=0)] * ~is_learned
            + self.positional_embedding[positions],
            (-1 - tokens).clamp(min=0),
            is_learned,
            is_visible.float().log().to(self.dtype),
            torch.tensor(end_indices, device=self.device),
        )

    def _encode_pack(self, pack: PromptPack, vectors: Tensor) -> Tensor:
        # Unlike indexing, `embedding` accumulates its gradients in a deterministic order.
        learned = F.embedding(pack.vector_indices, vectors.transpose(0, 1).flatten(1))
        learned = learned.unflatten(1, (len(vectors), -1)).transpose(0, 1)
        x = (pack.fixed_embeddings + learned * pack.is_learned).contiguous()
        for block in self.blocks:
            x = block(x, pack.attention_mask)[0]
        return self.final_norm(x[:, pack.end_indices]) @ self.projection

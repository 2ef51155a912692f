"""The frozen CLIP model that every image method builds on."""

import copy
import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

import open_clip
import torch
from open_clip.tokenizer import SimpleTokenizer
from torch import Tensor

from aptune.backbone.hardware import Hardware
from aptune.backbone.outputs import Features
from aptune.backbone.prompts import STANDARD_TEXT_OPTIONS, PromptTower
from aptune.backbone.towers import build_tower
from aptune.backbone.weights import load_clip
from aptune.errors import AptuneError, format_error, require
from aptune.io.files import get_file_version, hash_values

_TEXT_BATCH_SIZE = 128
_MAX_CACHED_PROMPT_LISTS = 32


class Backbone:
    """A frozen open_clip model on `hardware`, with the logit scale `scale`."""

    def __init__(self, architecture: str, model: Any, hardware: Hardware) -> None:
        self.architecture, self.hardware = architecture, hardware
        model.eval().requires_grad_(False)
        self.scale = float(model.logit_scale.exp())
        has_quick_gelu = any("QuickGELU" in type(module).__name__ for module in model.modules())
        activation = "quick" if has_quick_gelu else ""
        # Runs store `identity`, which no file format changes. Cache keys need the exact digest.
        self.identity = _hash_weights(model, activation, torch.float16)[:16]
        self.image_digest = _hash_weights(model.visual, activation, torch.float32)
        preprocess = model.visual.preprocess_cfg
        size = preprocess["size"]
        self.size: int = size if isinstance(size, int) else size[0]
        self.mean, self.std = tuple(preprocess["mean"]), tuple(preprocess["std"])
        self.squash: bool = preprocess["resize_mode"] == "squash"
        self._config = open_clip.get_model_config(architecture) or {}
        self.tower = build_tower(model.visual, self._config.get("vision_cfg", {}), hardware)
        model.visual = None  # frees the weights that the tower has converted
        self._text_model = model.to(hardware.device)
        self._text_cache: dict[str, Tensor] = {}

    @classmethod
    def load(cls, name: str, hardware: Hardware) -> Self:
        return cls(*load_clip(name), hardware)

    @torch.no_grad()
    def encode_images(self, pixels: Tensor) -> Features:
        """Return the outputs for normalized `pixels` (B, 3, size, size) on the device."""
        # Under a caller's autocast, rounded features would be cached under this precision's key.
        with torch.autocast(self.hardware.device.type, enabled=False):
            return self.tower(pixels)

    @cached_property
    def blank_features(self) -> Features:
        """The outputs for one blank image, which give every output's shape and dtype."""
        pixels = torch.zeros(1, 3, self.size, self.size, device=self.hardware.device)
        return self.encode_images(pixels)

    def encode_text(self, prompts: Sequence[str]) -> Tensor:
        """Return unnormalized fp32 text features (C, d), cached because every seed needs them."""
        key = hash_values(list(prompts))
        if key not in self._text_cache:
            if len(self._text_cache) == _MAX_CACHED_PROMPT_LISTS:
                self._text_cache.clear()
            self._text_cache[key] = self._encode_text(prompts)
        return self._text_cache[key].clone()

    def export_cache(self) -> dict[str, Tensor]:
        """Return the cached text features and `blank_features`, as `copy_with_cache` takes them."""
        groups = {"text": self._text_cache, "blank": self.blank_features}
        return {f"{kind}/{key}": t for kind, group in groups.items() for key, t in group.items()}

    def copy_with_cache(self, tensors: Mapping[str, Tensor]) -> Self:
        """Return a copy that shares the weights, and whose cache holds only `tensors`."""

        def select_group(prefix: str) -> dict[str, Tensor]:
            keys = (key for key in tensors if key.startswith(prefix))
            return {key.removeprefix(prefix): tensors[key].to(self.hardware.device) for key in keys}

        backbone = copy.copy(self)
        backbone._text_cache = select_group("text/")
        backbone.blank_features = Features(select_group("blank/") or self.blank_features)
        return backbone

    @cached_property
    def prompt_tower(self) -> PromptTower:
        """The text tower for prompts that contain learned vectors."""
        options = set(self._config.get("text_cfg", ["unknown"]))
        require(
            type(self._text_model) is open_clip.CLIP and options <= STANDARD_TEXT_OPTIONS,
            f"learned prompts need CLIP's standard text tower, which {self.architecture} lacks",
        )
        return PromptTower(self._text_model, self.hardware)

    def tokenize_prompts(self, prompts: Sequence[str]) -> Tensor:
        """Return padded token ids (C, L). Truncation could merge two classes, so it is an error."""
        tokenizer = self._tokenizer
        for prompt in prompts:
            if isinstance(tokenizer, SimpleTokenizer):
                length = len(tokenizer.encode(prompt)) + 2  # the start and end tokens
            else:
                length = len(tokenizer.tokenizer.encode(prompt))
            require(
                length <= tokenizer.context_length,
                f"the prompt {prompt[:80]!r} has {length} tokens, but the text context holds "
                f"{tokenizer.context_length}: shorten the class name",
            )
        return tokenizer(list(prompts))

    @cached_property
    def _tokenizer(self) -> Any:
        try:
            return open_clip.get_tokenizer(self.architecture)
        except (ImportError, OSError) as error:
            message = f"could not load the tokenizer of {self.architecture}: {format_error(error)}"
            raise AptuneError(message) from error

    @torch.no_grad()
    def _encode_text(self, prompts: Sequence[str]) -> Tensor:
        tokens = self.tokenize_prompts(prompts).to(self.hardware.device)
        return torch.cat([self._encode_tokens(batch) for batch in tokens.split(_TEXT_BATCH_SIZE)])

    def _encode_tokens(self, tokens: Tensor) -> Tensor:
        model = self._text_model
        is_causal = type(model) is open_clip.CLIP and model.attn_mask is not None
        if not (is_causal and model.text_pool_type == "argmax"):
            return model.encode_text(tokens, normalize=False)
        # Under a causal mask, the padding after the last end token has no effect.
        end_indices = tokens.argmax(1)
        length = int(end_indices.max()) + 1
        x = model.token_embedding(tokens[:, :length]) + model.positional_embedding[:length]
        x = model.transformer(x, attn_mask=model.attn_mask[:length, :length])
        x = model.ln_final(x[torch.arange(len(x)), end_indices])
        projection = model.text_projection
        return projection(x) if callable(projection) else x @ projection


def load_shared_backbone(name: str, hardware: Hardware) -> Backbone:
    """Return the backbone of the previous call if its arguments and weights file are unchanged."""
    paths = (Path(part).expanduser() for part in (name, name.partition(":")[2]))  # [MODEL:]FILE
    return _load_backbone(name, hardware, tuple(get_file_version(p) for p in paths if p.is_file()))


@lru_cache(maxsize=1)
def _load_backbone(name: str, hardware: Hardware, file_versions: object) -> Backbone:
    return Backbone.load(name, hardware)


def _hash_weights(module: torch.nn.Module, activation: str, dtype: torch.dtype) -> str:
    digest = hashlib.sha256(activation.encode())
    for _, tensor in sorted(module.state_dict().items()):
        if tensor.is_floating_point():
            digest.update(tensor.to(dtype).flatten().numpy().data)
    return digest.hexdigest()

"""A frozen Hugging Face encoder, whose token features go into the feature cache."""

import copy
import hashlib
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property, partial
from pickle import UnpicklingError
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
lazy import transformers

from aptune.backbone.hardware import Hardware, configure_allocator, enable_autocast
from aptune.cache.disk import GIB, FeatureCache, get_disk_size
from aptune.errors import AptuneError, format_error, require
from aptune.io.files import hash_values
from aptune.progress import Progress

MAX_TOKENS = 256
MAX_FEATURE_BYTES = 8 * GIB
# A cache entry holds about this many tokens, of sentences of similar length.
_TOKENS_PER_CHUNK = {"cpu": 2**11, "cuda": 2**15}

type TokenIds = Sequence[Sequence[int]]


class StopForward(Exception):
    """Raised by a hook to end a forward pass."""


def load_pretrained(role: str, name: str, auto_class: str) -> tuple[Any, Any]:
    """Return the tokenizer and model `name`. `auto_class` names a class of transformers."""
    try:
        model_class = getattr(transformers, auto_class)
    except ImportError as error:
        raise AptuneError("text needs the extra `text`: pip install transformers") from error
    try:
        return transformers.AutoTokenizer.from_pretrained(name), model_class.from_pretrained(name)
    except (ImportError, OSError, UnpicklingError, ValueError) as error:
        unsafe = "its weights are damaged, or hold more than tensors"
        cause = unsafe if isinstance(error, UnpicklingError) else format_error(error)
        raise AptuneError(f"could not load the {role} {name}: {cause}") from error


class TextEncoder:
    """Maps texts to token features of `width` dimensions."""

    def __init__(self, name: str, hardware: Hardware) -> None:
        self.tokenizer, model = load_pretrained("encoder", name, "AutoModel")
        require(self.tokenizer.is_fast, f"the tokenizer of {name} gives no character offsets")
        self.name, self.hardware, self.version = name, hardware, transformers.__version__
        self.autocast = partial(enable_autocast, hardware.device, hardware.training_dtype)
        model = model.get_encoder() if model.config.is_encoder_decoder else model
        self.model = model.float().eval().requires_grad_(False).to(hardware.device)
        try:
            self.width: int = self.encode_tokens([[0]]).shape[-1]
        except (AttributeError, TypeError, ValueError) as error:
            raise AptuneError(f"{name} does not map a text alone to token features") from error
        positions = getattr(model.config, "max_position_embeddings", 0)
        limits = MAX_TOKENS, self.tokenizer.model_max_length, positions
        self.max_tokens: int = min(limit for limit in limits if limit > 0)

    @cached_property
    def digest(self) -> str:
        """A hash of the weights but the pooler's, which are unused and may be random."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self.model.state_dict().items()):
            if tensor.is_floating_point() and "pooler" not in name:
                digest.update(tensor.cpu().flatten().numpy().data)
        return digest.hexdigest()[:16]

    def tokenize_texts(self, texts: list[str]) -> Any:
        options = {"truncation": True, "max_length": self.max_tokens}
        return self.tokenizer(texts, return_offsets_mapping=True, **options)

    def load_features(self, ids: TokenIds, tune_layers: int, progress: Progress) -> list[Tensor]:
        """Return each sentence's `encode_tokens` (n, d) in bf16, through the feature cache."""
        lengths, hardware = list(map(len, ids)), self.hardware
        byte_count = 2 * self.width * sum(lengths)
        require(
            byte_count <= MAX_FEATURE_BYTES,
            f"these texts' features need {byte_count / GIB:.1f} GiB, over the limit of "
            f"{MAX_FEATURE_BYTES // GIB} GiB: use fewer texts or a narrower encoder",
        )
        origin = self.digest, tune_layers, hardware.processor, hardware.precision, torch.__version__
        chunks, sizes = [], {}
        for chunk in iter_length_chunks(lengths, hardware.device):
            key = f"{hash_values(origin, self.version, [ids[i] for i in chunk])[:48]}-text"
            shape = sum(lengths[i] for i in chunk), self.width
            sizes[key] = get_disk_size(torch.empty(shape, dtype=torch.bfloat16, device="meta"))
            chunks.append((key, chunk))
        features: dict[int, Tensor] = {}
        with closing(FeatureCache.from_environment()) as cache:
            cache.reserve_keys(sizes)
            cached_count = sum(len(chunk) for key, chunk in chunks if key in cache)
            with progress("Encoding texts", len(ids), "text", cached_count) as bar:
                for key, chunk in chunks:
                    if (packed := cache.read_entry(key)) is None:
                        padded = self.encode_tokens([ids[i] for i in chunk], tune_layers)
                        rows = padded.to("cpu", torch.bfloat16)
                        packed = torch.cat([row[: lengths[i]] for i, row in zip(chunk, rows)])
                        cache.write_entry(key, packed)
                        bar.update(len(chunk))
                    features.update(zip(chunk, packed.split([lengths[i] for i in chunk])))
        return [features[i] for i in range(len(ids))]

    @torch.no_grad()
    def encode_tokens(self, ids: TokenIds, tune_layers: int = 0) -> Tensor:
        """Return padded features (B, n, d), as they enter the last `tune_layers` layers."""
        rows = [torch.tensor(row, device=self.hardware.device) for row in ids]
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        inputs = {"input_ids": pad_sequence(rows, batch_first=True), "attention_mask": mask}
        captured: list[Tensor] = []

        def capture_input(_: nn.Module, args: Any, kwargs: Any) -> None:
            captured.append(args[0] if args else next(iter(kwargs.values())))
            raise StopForward

        with self.autocast():
            if not tune_layers:
                return self.model(**inputs).last_hidden_state
            layer = self.get_top_layers(tune_layers)[0]
            hook = layer.register_forward_pre_hook(capture_input, with_kwargs=True)
            with hook, suppress(StopForward):
                self.model(**inputs)
        is_per_token = captured and captured[0].shape[:2] == mask.shape
        require(is_per_token, f"the layers of {self.name} cannot be tuned: set --tune-layers 0")
        return captured[0]

    @cached_property
    def layer_list_name(self) -> str:
        count = getattr(self.model.config, "num_hidden_layers", 0)
        for name, module in self.model.named_modules():
            if isinstance(module, nn.ModuleList) and len(module) == count:
                return name
        raise AptuneError(f"{self.name} has no list of layers to tune: set --tune-layers 0")

    def get_top_layers(self, count: int) -> nn.ModuleList:
        layers = self.model.get_submodule(self.layer_list_name)
        require(count <= len(layers), f"{self.name} has only {len(layers)} layers to tune")
        return layers[-count:]


def open_encoder(name: str) -> TextEncoder:
    """Return the encoder on the best available hardware, and configure the process's allocator."""
    configure_allocator()
    return TextEncoder(name, Hardware.from_preferences())


class TopLayers(nn.Module):
    """A trainable copy of the last layers. The encoder runs them, with its masks and positions."""

    def __init__(self, encoder: TextEncoder, count: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.layers = copy.deepcopy(encoder.get_top_layers(count)).requires_grad_()
        ids = encoder.tokenize_texts(["A short sentence to compare."])["input_ids"]
        hidden, expected = encoder.encode_tokens(ids, count), encoder.encode_tokens(ids)
        with torch.no_grad(), encoder.autocast():
            actual = self(hidden, torch.ones_like(hidden[..., 0], dtype=torch.bool))
        require(
            torch.cosine_similarity(actual.float(), expected.float(), -1).min() > 0.999,
            f"the top layers of {encoder.name} do not run on their own: set --tune-layers 0",
        )

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        def inject_input(_: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
            return ((x, *args[1:]), kwargs) if args else ((), kwargs | {next(iter(kwargs)): x})

        model, name = self.encoder.model, self.encoder.layer_list_name
        original = model.get_submodule(name)
        model.set_submodule(name, self.layers)
        try:
            with self.layers[0].register_forward_pre_hook(inject_input, with_kwargs=True):
                return model(input_ids=torch.zeros_like(mask).long(), attention_mask=mask.long())[0]
        finally:
            model.set_submodule(name, original)


def iter_length_chunks(lengths: Sequence[int], device: torch.device) -> Iterator[list[int]]:
    """Yield the indices of sentences of similar length, which need little padding."""
    chunk: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if chunk and (len(chunk) + 1) * lengths[index] > _TOKENS_PER_CHUNK[device.type]:
            yield chunk
            chunk = []
        chunk.append(index)
    if chunk:
        yield chunk

"""Resolving a backbone's name to an open_clip model with pretrained weights."""

import hashlib
import logging
import warnings
from pathlib import Path
from typing import Any

import open_clip
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.overrides import TorchFunctionMode

from aptune.backbone.tensor_files import is_torchscript, load_tensors
from aptune.backbone.torchscript import read_torchscript
from aptune.errors import AptuneError, format_error, make_choice_error, require
from aptune.io.files import hash_file

#: CoOp's names, with the SHA-256 that OpenAI publishes for each one's TorchScript file.
OPENAI = {
    "RN50": "afeb0e10f9e5a86da6080e35cf09123aca3b358a0c3e3b6c78a7b63bc04b6762",
    "RN101": "8fa8567bab74a42d41c5915025a8e4538c3bdbe8804a470a72f30b0d94fab599",
    "RN50x4": "7e526bd135e493cef0776de27d5f42653e6b4c8bf9e0f653bb11773263205fdd",
    "RN50x16": "52378b407f34354e150460fe41077663dd5b39c54cd0bfd2b27167a4a06ec9aa",
    "RN50x64": "be1cfb55d75a9666199fb2206c106743da0f6468c9d327f3e0d0a543a9919d9c",
    "ViT-B/32": "40d365715913c9da98579312b702a82c18be219cc2a73407c4526f58eba950af",
    "ViT-B/16": "5806e77cd80f8b59890b7e101eabd078d9fb84e6937f9e85e4ecb61988df416f",
    "ViT-L/14": "b8cca3fd41ae0c99ba7e8951adf17d267cdb84cd88be6f7c2e0eca1737a03836",
    "ViT-L/14@336px": "3035c92b350959924f9f00213499208652fc7ea050643e8b385c2dac08641f02",
}
# A digest of the text projection's signs identifies OpenAI's weights in any format and precision.
_NAMES_BY_SIGN_DIGEST = {
    "87dabe9f9cfa661a": "RN50",
    "ec2b1c02df5b089a": "ViT-B/32",
    "a0c6db1c01ab0cda": "ViT-B/16",
}
_FILE_SUFFIXES = (".pt", ".pth", ".bin", ".safetensors")
_IGNORED_KEYS = ("input_resolution", "context_length", "vocab_size", "attn_mask")


def load_clip(name: str) -> tuple[str, Any]:
    """Return the open_clip architecture and the fp32 model for `name`.

    `name` is one of CoOp's names, a weights file, `MODEL:TAG`, `MODEL:FILE` or `hf-hub:REPO`.
    """
    require(name, "no backbone is named: pass --backbone or set MODEL.BACKBONE.NAME")
    if name in OPENAI:
        path = Path.home() / ".cache" / "clip" / f"{name.replace('/', '-').replace('@', '-')}.pt"
        if path.is_file() and hash_file(path) == OPENAI[name]:
            return _load_weights_file(path)
        return _create_model(_get_openai_architecture(name), "openai")
    if name.startswith("hf-hub:"):
        return _create_model(name)
    model, colon, weights = name.partition(":")
    # RN50 is open_clip's name too, so only names like ViT-B/16 imply OpenAI's activation.
    architecture = _get_openai_architecture(model) if model in OPENAI and "/" in model else model
    has_model = bool(colon) and architecture in open_clip.list_models()
    if _is_file_name(name) and not has_model:
        return _load_weights_file(Path(name).expanduser())
    if not colon:
        raise AptuneError(
            f"{make_choice_error('backbone', name, OPENAI)}; or give a weights file, or an "
            "open_clip model as MODEL:TAG, such as ViT-B-32:laion2b_s34b_b79k"
        )
    require(has_model, f"open_clip has no model {model!r}")
    if _is_file_name(weights):
        return _load_weights_file(Path(weights).expanduser(), architecture)
    model = model.replace("/", "-")
    tag_config = open_clip.get_pretrained_cfg(model, weights)
    if not tag_config:
        tags = open_clip.list_pretrained_tags_by_model(model)
        raise make_choice_error(f"tag of {model}", weights, tags)
    # open_clip only warns when a tag was trained with the other activation.
    suffix = "-quickgelu" if tag_config.get("quick_gelu") else ""
    return _create_model(model.replace("-quickgelu", "") + suffix, weights)


def _is_file_name(name: str) -> bool:
    return name.lower().endswith(_FILE_SUFFIXES) or Path(name).expanduser().is_file()


def _get_openai_architecture(name: str) -> str:
    return name.replace("/", "-").replace("@336px", "-336") + "-quickgelu"


def _load_weights_file(path: Path, architecture: str | None = None) -> tuple[str, Any]:
    require(path.is_file(), f"the weights file {path} does not exist")
    state, openai_name = _read_state_dict(path)
    if openai_name:
        architecture = _get_openai_architecture(openai_name)
    if architecture is None:
        raise AptuneError(
            f"{path} does not identify its model or activation. Name the backbone MODEL:FILE, "
            f"such as ViT-B-16-quickgelu:{path} for weights derived from OpenAI's, "
            f"or ViT-B-16:{path} for open_clip's own"
        )
    _, model = _create_model(architecture)
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise AptuneError(f"the weights in {path} do not fit the model {architecture}") from error
    return architecture, model


def _read_state_dict(path: Path) -> tuple[dict[str, Tensor], str | None]:
    """Return the file's state dict and, if these are OpenAI's weights, their name."""
    name = None
    state: Any
    if path.suffix.lower() == ".safetensors":
        try:
            state = load_file(path)
        except SafetensorError as error:
            raise AptuneError(f"{path} is damaged: {format_error(error)}") from error
    elif is_torchscript(path):
        name = {digest: name for name, digest in OPENAI.items()}.get(hash_file(path))
        require(name, f"{path} is TorchScript, which can hold code, and is none of OpenAI's files")
        state = read_torchscript(path)
    else:
        state = load_tensors(path)
    if isinstance(state, dict):
        state = state.get("state_dict", state)
    require(isinstance(state, dict), f"{path} holds no state dict")
    keys = (key for key in state if not key.endswith(_IGNORED_KEYS))
    weights = {key.removeprefix("module."): state[key] for key in keys}
    if name is None and "text_projection" in weights:
        signs = weights["text_projection"].detach().float().signbit().numpy().tobytes()
        name = _NAMES_BY_SIGN_DIGEST.get(hashlib.sha256(signs).hexdigest()[:16])
    return weights, name


def _create_model(architecture: str, tag: str | None = None) -> tuple[str, Any]:
    # Without `require_pretrained`, a failed download from the hub leaves random weights.
    pretrained = bool(tag) or architecture.startswith("hf-hub:")
    # open_clip warns of random weights before we load ours, and logs the errors that it raises.
    disabled_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]), _ZeroInitMode():
            model = open_clip.create_model(architecture, tag, require_pretrained=pretrained)
    except Exception as error:
        raise AptuneError(
            f"could not load {architecture}: {format_error(error)} "
            "(without a network, give a weights file as the backbone)"
        ) from error
    finally:
        logging.disable(disabled_level)
    return architecture, model


class _ZeroInitMode(TorchFunctionMode):
    """Replaces random initialization, which would take most of the loading time, with zeros."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") not in ("normal_", "uniform_", "kaiming_uniform_"):
            return func(*args, **(kwargs or {}))
        tensor = args[0] if args else kwargs["tensor"]
        tensor.detach().zero_()
        return tensor

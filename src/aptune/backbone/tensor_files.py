"""Loading the files of `torch.save` without executing code from them."""

import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from aptune.errors import AptuneError, format_error, require

#: Prefixes of the globals that Dassl's checkpoints pickle with their scheduler and `val_result`.
_STUBBED_GLOBALS = (
    *("torch.optim.", "dassl.optim.", "collections.defaultdict", "builtins.dict", "numpy.dtype"),
    *("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar"),
)


class _Stub(dict[Any, Any]):
    """An empty replacement for a pickled object, which ignores its arguments and state."""

    def __init__(self, *arguments: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


def is_torchscript(path: Path) -> bool:
    """Return whether the zip archive `path` is TorchScript. Raise if it is no zip archive."""
    # PyTorch selects a reader by the magic number, and its legacy readers can execute code.
    with path.open("rb") as file:
        is_zip = file.read(4) == b"PK\x03\x04"
    require(is_zip, f"{path} is damaged, or is not a file of torch.save from PyTorch 1.6 or later")
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.lower().endswith("/constants.pkl") for name in archive.namelist())
    except zipfile.BadZipFile as error:
        raise AptuneError(f"{path} is damaged or truncated") from error


def load_tensors(path: Path) -> Any:
    """Return the tensors and plain values in `path`, with stubs for Dassl's pickled objects."""
    require(not is_torchscript(path), f"{path} is TorchScript, which can hold code: not loaded")
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load ignores the checksums
            require(archive.testzip() is None, f"{path} is damaged: a checksum does not match")
        stubs = {name: _get_stub(name) for name in get_unsafe_globals_in_checkpoint(path)}
        with safe_globals([(stub, name) for name, stub in stubs.items()]):
            return torch.load(path, "cpu", weights_only=True)
    except AptuneError:
        raise
    except Exception as error:
        raise AptuneError(
            f"{path} is damaged or holds more than tensors and plain values, so it was not "
            f"loaded: {format_error(error)}"
        ) from error


def _get_stub(name: str) -> Any:
    if not name.startswith(_STUBBED_GLOBALS):
        raise ValueError(f"it refers to {name}")
    # An optimizer's state is a defaultdict, but `weights_only` sets items only on a plain dict.
    return (lambda *arguments: {}) if name == "collections.defaultdict" else _Stub

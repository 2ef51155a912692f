"""Reading the weights of a TorchScript file without its code. PyTorch 2.16 has no `jit.load`."""

import io
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, override

import torch
from torch import Tensor

from aptune.errors import require

#: Replacements for the pickled globals, by name. A storage class is reduced to its dtype.
_GLOBALS = {
    "_rebuild_tensor_v2": lambda x, offset, size, stride, *_: x.as_strided(size, stride, offset),
    "OrderedDict": OrderedDict,
    "HalfStorage": torch.float16,
    "FloatStorage": torch.float32,
    "LongStorage": torch.int64,
}


def read_torchscript(path: Path) -> dict[str, Tensor]:
    """Return every tensor of the module and its submodules, named as in a state dict."""
    with zipfile.ZipFile(path) as archive:
        return dict(_iter_tensors(_Unpickler(archive).load(), ""))


class _ModuleStub:
    """A replacement for every scripted class, which only receives its attributes."""


def _iter_tensors(module: _ModuleStub, prefix: str) -> Iterator[tuple[str, Tensor]]:
    for name, value in vars(module).items():
        if isinstance(value, _ModuleStub):
            yield from _iter_tensors(value, f"{prefix}{name}.")
        elif isinstance(value, Tensor):
            yield prefix + name, value


class _Unpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self.archive, self.root = archive, archive.namelist()[0].partition("/")[0]
        super().__init__(io.BytesIO(archive.read(f"{self.root}/data.pkl")))

    @override
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("__torch__"):
            return _ModuleStub
        if module == "torch.jit._pickle":  # typed lists, which hold no weights
            return lambda value, *_: value
        require(name in _GLOBALS, f"{self.archive.filename} holds an unsupported {module}.{name}")
        return _GLOBALS[name]

    @override
    def persistent_load(self, pid: Any) -> Tensor:
        _, dtype, key, *_ = pid
        content = bytearray(self.archive.read(f"{self.root}/data/{key}"))
        return torch.frombuffer(content, dtype=dtype)

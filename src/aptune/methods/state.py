"""State that a method derives from the shots, whose names and shapes are not known beforehand."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from aptune.errors import require
from aptune.methods.base import Method, State


@contextmanager
def track_state(method: Method) -> Iterator[None]:
    """Add to the state dict the tensors that the block assigns to `method`; refuse other values.

    An attribute that no checkpoint holds would make the loaded model predict differently.
    """

    def get_attributes() -> dict[str, object]:
        transient = {name: method._buffers[name] for name in method._non_persistent_buffers_set}
        return {**vars(method), **method._modules, **transient}

    before = get_attributes()
    versions = {name: getattr(value, "_version", 0) for name, value in before.items()}
    yield
    for name, value in get_attributes().items():
        # A tensor's version counts its in-place changes.
        is_same = before.get(name) is value and versions.get(name) == getattr(value, "_version", 0)
        if is_same or name == "leave_one_out":
            continue
        require(
            isinstance(value, Tensor),
            f"{type(method).__name__} sets self.{name} to a {type(value).__name__} while it reads "
            "the shots, but a checkpoint stores only tensors: use torch.tensor",
        )
        _set_buffer(method, name, torch.as_tensor(value))


def allocate_state(method: Method, state: State, device: torch.device) -> None:
    """Give `method` the entries of `state` that it lacks or holds in another shape."""
    current = method.state_dict(keep_vars=True)
    for name, value in state.items():
        if name in current and current[name].shape != value.shape:
            current[name].data = torch.empty_like(value, device=device)
        elif name not in current and "." not in name:
            _set_buffer(method, name, torch.empty_like(value, device=device))


def _set_buffer(method: Method, name: str, value: Tensor) -> None:
    if hasattr(method, name):
        setattr(method, name, None)  # shadows a class attribute, so that delattr cannot fail
        delattr(method, name)
    method.register_buffer(name, value)

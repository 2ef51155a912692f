"""Garbage collector settings that shorten a command's start-up and exit."""

import atexit
import gc
import os
import sys
from types import FrameType

# Importing these allocates half a million objects that live until the process exits.
_LARGE_MODULES = ("torch", "open_clip", "dassl.engine", "aptune.trainers")


def configure_gc() -> None:
    """Exempt large imports from garbage collection, unless a caller has imported PyTorch."""
    if "torch" not in sys.modules and _freeze_large_imports not in gc.callbacks:
        gc.callbacks.append(_freeze_large_imports)
        atexit.register(_discard_native_stderr)  # registered early, so it runs late


def _freeze_large_imports(phase: str, info: dict[str, int]) -> None:
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") in _LARGE_MODULES:
            gc.freeze()


def _discard_native_stderr() -> None:
    # nanobind (in Triton, which torchvision imports) reports frozen types as leaks on descriptor 2
    # and has no switch for that. Collecting them takes a second. Python's errors still show.
    sys.stderr = open(os.dup(2), "w", buffering=1, closefd=False)  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)

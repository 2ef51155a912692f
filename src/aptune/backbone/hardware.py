"""Device and precision selection, and process-wide performance settings."""

import ctypes
import platform
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

import torch

from aptune.errors import make_choice_error, require

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str

    @classmethod
    def from_preferences(cls, use_cuda: bool = True, precision: str = "auto") -> Self:
        """Return the GPU if allowed and available. "auto" is the fastest native precision."""
        cuda = use_cuda and torch.cuda.is_available()
        if precision == "auto" and cuda:
            precision = "bf16" if torch.cuda.get_device_capability()[0] >= 8 else "fp16"
        elif precision == "auto":
            precision = "bf16" if supports_cpu_bf16() else "fp32"
        if precision not in PRECISIONS:
            raise make_choice_error("precision", precision, ["auto", *PRECISIONS])
        require(cuda or precision != "fp16", "precision fp16 needs a GPU: use auto, bf16 or fp32")
        return cls(torch.device("cuda" if cuda else "cpu"), precision)

    @property
    def dtype(self) -> torch.dtype:
        """The image encoder's dtype."""
        return PRECISIONS[self.precision]

    @property
    def training_dtype(self) -> torch.dtype:
        """The dtype of a method's matrix products. Gradients would underflow in fp16."""
        return torch.float32 if self.precision == "fp16" else self.dtype

    @property
    def processor(self) -> str:
        """A description of the hardware that determines which kernels run."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return " ".join([platform.machine(), *sorted(_read_cpu_flags())])

    @property
    def encoder_batch_size(self) -> int:
        """A batch size that saturates a GPU, or fits in a CPU's cache."""
        return 128 if self.device.type == "cuda" else 8


@cache
def _read_cpu_flags() -> frozenset[str]:
    """Return the CPU's vendor and vector instruction sets, or nothing without /proc/cpuinfo."""
    path = Path("/proc/cpuinfo")
    words = path.read_text().split() if path.exists() else []
    return frozenset(w for w in words if w.startswith(("avx", "amx", "Genuine", "Authentic")))


def supports_cpu_bf16() -> bool:
    """Return whether the CPU has native bf16 products. Emulated ones are slower than fp32."""
    return "avx512_bf16" in _read_cpu_flags() and torch.backends.mkldnn.is_available()


def enable_autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return `tensor` on `device`. Unlike a plain copy, this does not synchronize a GPU."""
    if device.type == "cuda" and not tensor.is_cuda:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def configure_allocator() -> None:
    """Stop glibc from unmapping each large tensor, which causes page faults in the next step."""
    # This affects the whole process, so only programs may call it, never the library.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
        if not libc.mallopt(_M_MMAP_THRESHOLD, 2**28):
            libc.mallopt(_M_MMAP_THRESHOLD, 2**25)  # the maximum in older glibc versions

"""The image encoder's named outputs."""

import torch
from torch import Tensor

#: The name of the encoder's input (B, 3, H, W), for methods that modify the encoder.
PIXELS = "pixels"


class Features(dict[str, Tensor]):
    """Outputs for B images: `cls` (B, d) in fp32, and `tokens` (B, N, t) in the encoder's dtype.

    `top` and `inner` (B, rows, w), in fp16, summarize the last layers and the earlier ones.
    """

    def to(self, device: torch.device | str) -> Features:
        """Return the features on `device`. Dassl's batch parsers call this as on an image batch."""
        return Features({name: value.to(device) for name, value in self.items()})

"""The mathematics: one `nn.Module` per method, on the frozen encoder's outputs."""

from aptune.methods.base import Method
from aptune.methods.closed_form import ClosedForm
from aptune.methods.context import BuildContext
from aptune.methods.registry import register_method
from aptune.methods.zeroshot import Zeroshot

__all__ = ["BuildContext", "ClosedForm", "Method", "Zeroshot", "register_method"]

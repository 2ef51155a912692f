"""Which edits of a user's file change its fingerprint."""

import runpy
import sys
from itertools import count

import pytest

from aptune.methods.fingerprint import Fingerprint

SOURCE = """
import dataclasses
import functools
import torch
import helpers

TEMPLATES = ["a {}", "the {}"]
UNUSED = 1
DEVICE = "cpu"
LOSS = torch.nn.CrossEntropyLoss(label_smoothing=0.1)
HALVE = functools.partial(torch.mul, other=0.25)
block = 7

def scale(x, factor=2):
    'Scale.'
    from helpers import negate
    return x * factor

class Block(torch.nn.Module):
    def forward(self, x):
        return [scale(each) for each in x]  # doubles

class Model(torch.nn.Module):
    width: int = 3
    activation = torch.nn.ReLU
    dtype = torch.float16

    def __init__(self):
        self.block.to(DEVICE)

    @dataclasses.dataclass(frozen=True)
    class Settings:
        ratio: float = 0.5

    @functools.cached_property
    def block(self):
        return Block()

    @torch.no_grad()
    def forward(self, x):
        if x:
            x = helpers.shift(x)
        return TEMPLATES, LOSS(HALVE(x))
"""
HELPERS = "def shift(x): return x + 1\ndef negate(x): return -x\ndef unused(): return 5\n"


@pytest.fixture
def compute_digests(tmp_path, monkeypatch):
    indices = count()

    def compute(before="", after=""):
        directory = tmp_path / str(next(indices))
        directory.mkdir()
        (directory / "helpers.py").write_text(HELPERS.replace(before, after))
        (directory / "model.py").write_text(SOURCE.replace(before, after))
        monkeypatch.syspath_prepend(directory)
        digests = Fingerprint((runpy.run_path(str(directory / "model.py"))["Model"],)).digests
        del sys.modules["helpers"]
        return digests

    return compute


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("# doubles", "# scales\n", []),
        ("UNUSED = 1", "UNUSED = 2\n\n", []),
        ("0.5", "0.6", []),
        ("'Scale.'", '"""Multiply."""', []),
        ('"cpu"', '"cuda"', []),
        ("block = 7", "block = 8", []),
        ("ReLU", "GELU", ["Model.activation"]),
        ("float16", "float32", ["Model.dtype"]),
        ("0.1", "0.2", ["LOSS"]),
        ("0.25", "0.75", ["HALVE"]),
        ("return -x", "return +x", ["negate"]),
        (".to(DEVICE)", ".half()", ["Model.__init__", "DEVICE"]),
        ("return 5", "return 6", []),
        ("x * factor", "x*factor", []),
        ("x * factor", "x / factor", ["scale"]),
        ("factor=2", "factor=3", ["scale"]),
        ('"the {}"', '"one {}"', ["TEMPLATES"]),
        ("int = 3", "int = 4", ["Model.width"]),
        ("x + 1", "x + 2", ["shift"]),
        ("        return TEMPLATES", "            return TEMPLATES", ["Model.forward"]),
        ("[scale(each)", "[-scale(each)", ["Block.forward"]),
    ],
)
def test_an_edit_changes_only_its_definition(compute_digests, before, after, expected):
    original, edited = compute_digests(), compute_digests(before, after)
    assert [
        name for name in original | edited if original.get(name) != edited.get(name)
    ] == expected


def test_no_library_or_generated_code_counts(compute_digests):
    """It would change with an upgrade of Python or PyTorch."""
    assert sorted(compute_digests()) == [
        *("Block", "Block.forward", "DEVICE", "HALVE", "LOSS", "Model", "Model.Settings"),
        *("Model.__init__", "Model.activation", "Model.block", "Model.dtype", "Model.forward"),
        *("Model.width", "TEMPLATES", "negate", "scale", "shift"),
    ]


def test_a_redefined_helper_counts_and_a_filled_cache_does_not():
    """As in a notebook, where the functions have no source file."""
    scope = {"__name__": "notebook"}
    exec("MEMO = {}\ndef gain(): return 1\nclass Model:\n def f(self): return gain(), MEMO", scope)
    original = Fingerprint((scope["Model"],)).digests
    scope["MEMO"]["text"] = 5
    assert Fingerprint((scope["Model"],)).digests == original
    exec("def gain(): return 2", scope)
    assert Fingerprint((scope["Model"],)).digests["gain"] != original["gain"]

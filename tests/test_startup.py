"""The garbage collector settings of a command."""

import gc
import subprocess
import sys

import pytest

from aptune.startup import configure_gc


@pytest.mark.slow
def test_a_command_that_imports_triton_prints_nothing_at_exit(tmp_path):
    arguments = ["train", "--trainer", "Missing", "--output-dir", tmp_path]
    command = [sys.executable, "-m", "aptune", *arguments]
    (line,) = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    assert line.startswith("aptune: error: ")


@pytest.mark.slow
def test_only_imports_are_frozen_and_errors_at_exit_are_shown():
    code = """
import atexit, gc
from aptune.startup import configure_gc

atexit.register(lambda: 1 / 0)
configure_gc()
import torch

frozen_count = gc.get_freeze_count()
lists = [[] for _ in range(100_000)]
print(frozen_count > 100_000, gc.get_freeze_count() <= frozen_count)
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.stdout == "True True\n"
    assert "ZeroDivisionError" in process.stderr


def test_a_process_that_has_imported_torch_is_unchanged():
    pytest.importorskip("torch")
    callbacks = list(gc.callbacks)
    configure_gc()
    assert gc.callbacks == callbacks

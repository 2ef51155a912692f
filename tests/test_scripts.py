"""How the shell scripts select Python and forward flags."""

import os
import subprocess
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[1] / "scripts"


def run_script(command, **environment):
    script, *arguments = command.split()
    return subprocess.run(
        ["bash", SCRIPTS / script, *arguments],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    "command",
    [
        "apt/main.sh dtd 4",
        "apt/main.sh dtd 4 paper",
        "apt/base2new_test.sh dtd 2",
        "coop/main.sh dtd rn50 end 4 8 True",
        "apa/text.sh fewrel 5 1",
    ],
)
def test_trailing_flags_reach_the_command(command):
    flags = " --import adapter.py --force"
    assert run_script(command + flags, PYTHON="echo").stdout.endswith(flags + "\n")


def test_an_unsupported_python_is_refused():
    process = run_script("apt/main.sh dtd 4", PYTHON="false")
    assert process.returncode == 2
    assert "needs Python 3.15 or later (tried: false)" in process.stderr


def test_python315_is_preferred_to_an_older_python3(tmp_path):
    for name, body in {"python3": "exit 1", "python3.15": 'echo "$0"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    process = run_script("apt/main.sh dtd 4", PYTHON="", PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert process.stdout.splitlines()[-1] == str(tmp_path / "python3.15")

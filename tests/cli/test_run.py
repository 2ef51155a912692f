"""`aptune run` and the script that calls it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from aptune.cli import main
from aptune.runs.summary import format_summary_line

SCRIPT = Path(__file__).parents[2] / "scripts/apt/main.sh"


def test_the_summary_is_the_mean_and_population_deviation_of_the_logged_values():
    assert format_summary_line("accuracy", [95.94, 95.38, 95.8]) == "* accuracy: 95.70% +- 0.22%"


@pytest.mark.slow
def test_seeds_run_once_and_other_settings_get_their_own_directory(root, tmp_path, capsys):
    def run_benchmark(*arguments):
        common = ["--shots", "2", "--config", "vit_b32", "--data", root, "--output", tmp_path]
        assert main(["run", "caltech101", *map(str, common), *arguments]) == 0
        return capsys.readouterr().out

    first = run_benchmark("--seeds", "0", "2", "OPTIM.MAX_EPOCH", "2")
    parent = tmp_path / "caltech101/APT/vit_b32_max_epoch-2_2shots"
    logs = {path: path.read_text() for path in parent.glob("*/log.txt")}
    assert sorted(path.parent.name for path in logs) == ["seed0", "seed2"]
    accuracies = [
        json.loads(path.read_text())["accuracy"] for path in parent.glob("*/metrics.json")
    ]
    assert first.splitlines()[-1] == format_summary_line("accuracy", accuracies)

    second = run_benchmark("OPTIM.MAX_EPOCH", "2", "--seeds", "0,2", "DATALOADER.NUM_WORKERS", "0")
    assert second.count("Already finished") == 2
    assert second.splitlines()[-1] == first.splitlines()[-1]
    assert "Already finished" not in run_benchmark("--seeds", "0", "OPTIM.MAX_EPOCH", "3")
    assert logs == {path: path.read_text() for path in parent.glob("*/log.txt")}


@pytest.mark.slow
def test_zero_shot_runs_once_in_coops_directory(root, tmp_path):
    arguments = ["--trainer", "ZeroshotCLIP", "--config", "vit_b32"]
    arguments += ["--data", root, "--output", tmp_path]
    assert main(["run", "caltech101", *map(str, arguments)]) == 0
    runs = [path.parent for path in tmp_path.rglob("metrics.json")]
    assert runs == [tmp_path / "ZeroshotCLIP/vit_b32/caltech101"]


@pytest.mark.slow
def test_the_script_works_from_any_directory_with_spaces_in_paths(root, tmp_path):
    env = {
        **os.environ,
        "PYTHON": sys.executable,
        "DATA": root.name,
        "OUTPUT": "my runs",
        "SEEDS": "3",
    }
    command = ["bash", SCRIPT, "caltech101", "1", "vit_b32", "APTUNE.TEMPLATE", "the digit {}."]
    (tmp_path / "aptune").mkdir()  # as in the directory above a checkout
    process = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    (log,) = (tmp_path / "my runs").glob("caltech101/APT/vit_b32_template-*_1shots/seed3/log.txt")
    assert "epoch [50/50]" in log.read_text()
    assert "Training: 100%" in process.stderr
    assert "Training:" not in log.read_text()
    assert process.stdout.endswith("+- 0.00%\n")


def test_the_script_propagates_a_failure():
    env = {**os.environ, "PYTHON": sys.executable}
    command = ["bash", SCRIPT, "digits", "0"]
    process = subprocess.run(command, env=env, capture_output=True, text=True)
    assert process.returncode == 1
    assert process.stderr == "aptune: error: --shots must be at least 1 and whole, not 0\n"

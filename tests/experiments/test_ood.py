"""`aptune ood`, and the protocols that end with a report."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from sklearn import datasets

from aptune.cli import main
from aptune.datasets.directories import iter_image_files
from aptune.datasets.overlaps import find_overlapping_classes
from aptune.metrics.ood import SCORES
from aptune.runs.directory import RunDirectory

SCRIPTS = Path(__file__).parents[2] / "scripts/apt"


@pytest.fixture
def photos(tmp_path, root, digits):
    """scikit-learn's two photographs, and a directory of the model's own first class."""
    directory = tmp_path / "photos"
    for name in ("china", "flower"):
        (directory / name).mkdir(parents=True)
        source = Path(datasets.__file__).parent / f"images/{name}.jpg"
        shutil.copy(source, directory / name / "a.JPG")
    classname = digits.classnames[0].upper()
    (directory / classname).mkdir()
    (directory / classname / "a.png").write_bytes(digits.test[0].content)
    return directory


@pytest.mark.slow
def test_photographs_are_detected_among_digits_and_overlapping_classes_are_excluded(
    train, photos, digits, capsys
):
    run = train("run")
    assert main(["ood", str(run), "--against", str(photos)]) == 0
    (result,) = RunDirectory(run).read_ood_results()
    assert list(result["figures"]) == list(SCORES)
    assert result["figures"]["shot_cosine"] == {"auroc": 100, "fpr95": 0}
    assert result["left_out"] == [digits.classnames[0].upper()]
    assert result["images"] == {"own": 16, "other": 2}
    assert "Top cosine to a training shot" in capsys.readouterr().out
    arguments = ["--keep-overlap", "--exclude", "China", "flower", "--passes", "0"]
    assert main(["ood", str(run), "--against", str(photos), *arguments]) == 0
    (kept,) = (other for other in RunDirectory(run).read_ood_results() if other != result)
    assert kept["images"]["other"] == 1 and "mutual_information" not in kept["figures"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "expected_absent"),
    [("ZeroshotCLIP", {"mutual_information", "shot_cosine"}), ("VPT", {"mutual_information"})],
)
def test_other_trainers_get_the_scores_that_they_support(train, photos, trainer, expected_absent):
    run = train("run", trainer=trainer, opts=["OPTIM.MAX_EPOCH", 1])
    assert main(["ood", str(run), "--against", str(photos)]) == 0
    absent = set(SCORES) - set(RunDirectory(run).read_ood_results()[0]["figures"])
    assert absent == expected_absent


@pytest.mark.slow
def test_bad_input_names_its_cause(
    train, photos, run_failing_command, tmp_path, root, get_first_image
):
    run = train("runs/seed1")
    assert f"such as {run}" in run_failing_command("ood", tmp_path / "runs", "--against", photos)
    assert "Did you mean caltech101?" in run_failing_command("ood", run, "--against", "caltec101")
    assert "every class of Caltech101" in run_failing_command("ood", run, "--against", "caltech101")
    assert "Did you mean china?" in run_failing_command(
        "ood", run, "--against", photos, "--exclude", "chine"
    )
    assert "there is no image" in run_failing_command(
        "ood", run, "--against", run / "prompt_learner"
    )
    tested = train("tested", "--eval-only", "--model-dir", run)
    assert "only tested a model" in run_failing_command("ood", tested, "--against", photos)
    shutil.copy(get_first_image("val"), get_first_image("test"))
    assert "test images have changed" in run_failing_command("ood", run, "--against", photos)


def test_a_directory_is_searched_once_and_ignored_files_are_skipped(tmp_path):
    for name in ("a/x.PNG", "a/._x.PNG", "__MACOSX/y.jpg", ".hidden/y.jpg", "a/notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert list(iter_image_files(tmp_path)) == [tmp_path / "a/x.PNG"]


def test_the_known_overlaps_are_classes_of_caltech101(real_data):
    split = json.loads((real_data / "images/caltech-101/split_zhou_Caltech101.json").read_text())
    names = find_overlapping_classes("", {name for *_, name in split["train"]}, "")
    for dataset in ("OxfordFlowers", "CUB200", "FGVCAircraft", "OxfordPets", "StanfordCars"):
        assert set() < find_overlapping_classes(dataset, [], "Caltech101") < names


@pytest.mark.slow
def test_the_scripts_share_their_runs_and_end_with_a_report(root, photos, tmp_path):
    def run_script(name, *arguments):
        env = {**os.environ, "PYTHON": sys.executable, "DATA": root, "OUTPUT": "out", "SEEDS": "1"}
        command = ["bash", SCRIPTS / name, "caltech101", "vit_b32", "OPTIM.MAX_EPOCH", "1"]
        command += arguments
        process = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        report = tmp_path / process.stdout.split("Report saved to ")[1].strip()
        return process.stdout, report.read_text()

    printed, page = run_script("calibration.sh")
    assert printed.count("== APT, calibration") == 5 and "ECE against shots" in page
    printed, page = run_script("ood.sh", "--against", photos)
    assert "Already finished" in printed and "* shot_cosine_auroc: 100.00%" in printed
    assert "Out of distribution: photos" in page

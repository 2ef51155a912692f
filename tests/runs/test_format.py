"""The stored runs of format 1, through every reader. A failure here breaks users' old runs."""

import csv
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from aptune import Classifier
from aptune.cli import main
from aptune.engine.checkpoints import Checkpoint
from aptune.engine.settings import ADDED_KEYS
from aptune.io.files import hash_file, hash_values
from aptune.metrics.scores import compute_log_probabilities
from aptune.runs.directory import RunDirectory
from aptune.third_party.seam import cfg_default
from tests.support.runs import read_metrics

STORED_RUNS = Path(__file__).parents[1] / "format1"
FINISHED, UNFINISHED, EVALUATED, FITTED = (
    Path(name, "seed1") for name in ("finished", "unfinished", "evaluated", "fitted")
)
TRAIN_COMMAND = ("train", "--seed", 1, "--config-file")
TEST_IMAGES = "data/caltech-101/101_ObjectCategories/test"
# For logits near 30, which other processors and libraries round differently.
TOLERANCE = 0.02
PREDICT_SCRIPT = """
import json, sys
from pathlib import Path
from aptune.inference.model import FittedModel
from aptune.inference.prediction import predict_images
model = FittedModel.load(Path(sys.argv[1]))
rows = [result.probabilities.tolist() for result in predict_images(model, sys.argv[2:])]
print(json.dumps({"probabilities": rows, "modules": list(sys.modules)}))
"""


@pytest.fixture(autouse=True)
def working_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED_RUNS, tmp_path / "runs"))


@pytest.fixture
def later_release(monkeypatch):
    """Add a config key that the stored runs lack."""
    monkeypatch.setitem(ADDED_KEYS, "APTUNE.ADDED_LATER", 1)
    monkeypatch.setitem(cfg_default.APTUNE, "ADDED_LATER", 1)


@pytest.fixture
def run_command(capsys):
    """Return a function that runs a command, which must succeed, and gives its stdout."""

    def capture_stdout(*arguments):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == 0
        return capsys.readouterr().out

    return capture_stdout


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def read_logits(run):
    return RunDirectory.open_finished(Path(run)).read_predictions().logits


def list_test_images(run):
    lines = (run / "predictions.jsonl").read_text().splitlines()
    return [Path("data", json.loads(line)["path"]) for line in lines]


def read_log_probabilities(run):
    return compute_log_probabilities(read_logits(run), read_metrics(run)["temperature"])


def test_the_stored_runs_are_unmodified():
    paths = filter(Path.is_file, STORED_RUNS.glob("*/**/*"))
    files = sorted(path.relative_to(STORED_RUNS).as_posix() for path in paths)
    digest = hash_values({name: hash_file(STORED_RUNS / name) for name in files})
    assert digest[:16] == "1f1ea55778c12ef8", "never regenerate them: make the code read them"


@pytest.mark.parametrize("run", [FINISHED, EVALUATED, FITTED])
def test_the_stored_metrics_follow_from_the_stored_logits(run):
    directory = RunDirectory.open_finished(run)
    stored, computed = directory.read_metrics(), directory.read_assessment().metrics
    shared = stored.keys() & computed.keys()
    assert {"accuracy", "ece", "scaled_ece", "temperature"} <= shared
    assert {key: computed[key] for key in shared} == pytest.approx(
        {key: stored[key] for key in shared}, abs=1e-4
    )
    assert (directory.read_record()["seed"], len(directory.read_samples())) == (1, 8)


def test_the_optional_parts_are_read():
    finished, evaluated = RunDirectory(FINISHED), RunDirectory(EVALUATED)
    assert finished.read_assessment().metrics["conformal_coverage"] == 75
    assert finished.read_ood_results()[0]["figures"]["mcm"]["auroc"] == 93.75
    assert evaluated.read_predictions().mc_logits.shape == (8, 2)
    assert len(evaluated.read_samples()[0].evidence["votes"]) == 8


@pytest.mark.slow
def test_compare_parse_and_report(run_command):
    rows = parse_csv(run_command("compare", ".", "--runs", "--format", "csv"))
    assert [(row["trainer"], row["status"], row["test_accuracy"]) for row in rows] == [
        ("APT", "finished", "100.0"),
        ("CoOp", "finished", "50.0"),
        ("APTPlus", "finished", "100.0"),
        ("CoOp", "unfinished", ""),
    ]
    assert "* accuracy: 50.00%" in run_command("parse", "finished")
    run_command("report", "finished", "evaluated", "--details", 2)
    page = Path("report/index.html").read_text()
    for text in ("Reliability, MC dropout", "onformal", "distribution: others", "Image 4: one"):
        assert text in page


@pytest.mark.slow
def test_predict_gives_the_stored_probabilities(run_command, later_release):
    images, expected = list_test_images(FINISHED), read_log_probabilities(FINISHED)
    rows = parse_csv(run_command("predict", FINISHED, *images, "--format", "csv"))
    assert [float(row["probability"]) for row in rows] == pytest.approx(
        np.exp(expected.max(1)), abs=TOLERANCE
    )


@pytest.mark.slow
def test_a_fitted_classifier_loads_without_its_data_and_despite_an_unknown_key():
    with (FITTED / "config.yaml").open("a") as config:
        config.write("UNKNOWN: {KEY: 1}\n")
    images = sorted(Path(shutil.move(TEST_IMAGES, "moved")).glob("*/*"))
    shutil.rmtree("data")
    model = Classifier.load(FITTED)
    assert (model.classes_.tolist(), model.thresholds_.probability) == (["one", "zero"], 0.6)
    expected = read_log_probabilities(FITTED)
    assert np.log(model.predict_proba(images)) == pytest.approx(expected, abs=5 * TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("run", [FINISHED, FITTED], ids=["CoOp", "APTPlus"])
def test_a_fitted_model_loads_and_predicts_without_yacs_or_the_trainers(run):
    images = list_test_images(run) if run == FINISHED else sorted(Path(TEST_IMAGES).glob("*/*"))
    command = [sys.executable, "-c", PREDICT_SCRIPT, run, *images]
    result = json.loads(subprocess.check_output(command))
    forbidden = {"yacs", "dassl", "aptune.configs", "aptune.third_party", "aptune.trainers"}
    assert not forbidden & set(result["modules"])
    actual, expected = np.log(result["probabilities"]), read_log_probabilities(run)
    assert actual == pytest.approx(expected, abs=5 * TOLERANCE)
    probabilities = Classifier.load(run).predict_proba(images)
    assert np.log(probabilities) == pytest.approx(actual, abs=TOLERANCE)


@pytest.mark.slow
def test_eval_only_repeats_the_result_with_its_temperature_and_sets(run_command, later_release):
    flags = ["--eval-only", "--model-dir", FINISHED, "--output-dir", "again"]
    run_command(*TRAIN_COMMAND, FINISHED / "config.yaml", *flags)
    assert read_logits("again") == pytest.approx(read_logits(FINISHED), abs=TOLERANCE)
    stored, repeated = read_metrics(FINISHED), read_metrics(Path("again"))
    assert all(repeated[key] == stored[key] for key in ("temperature", "conformal_threshold"))


@pytest.mark.slow
def test_the_unfinished_run_resumes_to_the_finished_one(run_command, later_release):
    def read_context(run, epoch):
        return Checkpoint.from_file(run / f"prompt_learner/model.pth.tar-{epoch}").state["ctx"]

    before = read_context(UNFINISHED, 3)
    assert "after epoch 3" in run_command(*TRAIN_COMMAND, UNFINISHED / "config.yaml")
    expected = read_context(FINISHED, 6)
    assert torch.dist(read_context(UNFINISHED, 6), expected) < 0.05 * torch.dist(before, expected)
    assert read_logits(UNFINISHED) == pytest.approx(read_logits(FINISHED), abs=TOLERANCE)
    (row,) = parse_csv(run_command("compare", "unfinished", "--runs", "--format", "csv"))
    assert (row["test_accuracy"], row["note"]) == ("50.0", "")

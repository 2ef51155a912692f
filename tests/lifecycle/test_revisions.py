"""Stored runs after a later release has changed APT's default from pre-norm to post-norm."""

import csv
import io
from dataclasses import replace

import numpy as np
import pytest

from aptune import Classifier, configs
from aptune.experiments.jobs import Job
from aptune.methods.apt import APT
from aptune.runs.directory import RunDirectory
from aptune.third_party.seam import cfg_default
from aptune.trainers import TRAINERS

pytestmark = pytest.mark.slow
PAIRS = ["OPTIM.MAX_EPOCH", "2", "APTUNE.VIEWS", "1", "TRAIN.CHECKPOINT_FREQ", "1"]


@pytest.fixture
def run_apt(run_command, root, tmp_path):
    def run(*extra):
        flags = ["--shots", 2, "--seeds", 1, "--config", "vit_b32"]
        return run_command(
            "run",
            "caltech101",
            *flags,
            "--data",
            root,
            "--output",
            tmp_path / "out",
            *PAIRS,
            *extra,
        )

    return run


@pytest.fixture
def upgrade_release(monkeypatch):
    def upgrade():
        monkeypatch.setattr(APT, "revision", 2)
        monkeypatch.setattr(APT, "earlier_defaults", {1: {"TRAINER.APT.NORM": "pre"}})
        monkeypatch.setitem(cfg_default.TRAINER.APT, "NORM", "post")

    return upgrade


def find_runs(tmp_path, pattern="caltech101/APT/*"):
    return [RunDirectory(path) for path in sorted((tmp_path / "out").glob(f"{pattern}/seed1"))]


def read_version(run):
    return tuple(run.read_identity()[key] for key in ("APTUNE.REVISION", "TRAINER.APT.NORM"))


def test_new_runs_stand_beside_finished_ones(
    run_apt, upgrade_release, run_command, get_first_image, tmp_path
):
    run_apt()
    (old,) = find_runs(tmp_path)
    probabilities = Classifier.load(old.path).predict_proba(get_first_image("test"))
    upgrade_release()
    assert "Already finished" not in run_apt()
    assert "Already finished" in run_apt()
    assert list(map(read_version, find_runs(tmp_path))) == [(1, "pre"), (2, "post")]
    assert str(old.path) in run_apt("APTUNE.REVISION", 1).partition("Already finished")[2]
    loaded = Classifier.load(old.path)
    assert np.array_equal(loaded.predict_proba(get_first_image("test")), probabilities)
    assert loaded.options["APTUNE.REVISION"] == 1
    rows = csv.DictReader(io.StringIO(run_command("compare", tmp_path / "out", "--format", "csv")))
    assert len(list(rows)) == 2


def test_the_latest_revision_takes_coops_name_where_that_is_free(
    run_apt, upgrade_release, tmp_path
):
    upgrade_release()
    run_apt()
    (run,) = find_runs(tmp_path)
    assert read_version(run) == (2, "post")
    assert "revision" not in run.path.parent.name


def test_an_unfinished_run_resumes_under_its_revision(run_apt, upgrade_release, tmp_path):
    run_apt()
    (run,) = find_runs(tmp_path)
    logits = run.read_predictions().logits
    for name in ("metrics.json", "prompt_learner/model.pth.tar-2"):
        (run.path / name).unlink()
    upgrade_release()
    assert "after epoch 1" in run_apt()
    assert np.array_equal(run.read_predictions().logits, logits)


def test_a_trained_model_is_tested_under_its_revision(run_apt, upgrade_release, tmp_path):
    run_apt("--protocol", "base2new_train")
    upgrade_release()
    run_apt("--protocol", "base2new_test")
    run_apt("--protocol", "base2new")
    runs = find_runs(tmp_path, "base2new/test_new/*/*/APT/*")
    assert list(map(read_version, runs)) == [(1, "pre"), (2, "post")]


def test_train_keeps_the_revision_but_not_against_an_explicit_value(
    train, make_train_arguments, upgrade_release, run_failing_command
):
    trained = train("run")
    upgrade_release()
    tested = train("test", "--eval-only", "--model-dir", trained)
    assert (tested / "logits.npy").read_bytes() == (trained / "logits.npy").read_bytes()
    message = run_failing_command(
        "train", *make_train_arguments("run", opts=["TRAINER.APT.NORM", "post"])
    )
    assert "TRAINER.APT.NORM is 'pre' there and 'post' here" in message
    assert read_version(RunDirectory(train("run", "--force"))) == (2, "post")
    assert "revisions 1 to 2" in run_failing_command(
        "train", *make_train_arguments("x", opts=["APTUNE.REVISION", 3])
    )


def test_a_trainer_that_a_host_builds_keeps_the_revision(upgrade_release, root, tmp_path):
    job = Job(
        root=str(root),
        output_dir=str(tmp_path / "run"),
        seed=1,
        trainer="APT",
        config_file=str(configs.find_trainer_config("APT", "vit_b32")),
        opts=[*PAIRS, "DATASET.NAME", "Caltech101", "DATASET.NUM_SHOTS", "2"],
    )
    TRAINERS["APT"](job.build_config()).train()
    upgrade_release()
    TRAINERS["APT"](job.build_config()).train()
    trainer = TRAINERS["APT"](replace(job, output_dir=str(tmp_path / "test")).build_config())
    trainer.load_model(job.output_dir)
    assert trainer.test() == RunDirectory(tmp_path / "run").read_metrics()["accuracy"]
    assert read_version(RunDirectory(tmp_path / "test")) == (1, "pre")

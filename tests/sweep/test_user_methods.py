"""Sweeps of a user's method: --import, stale results, --force and revisions."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from aptune.cli import main
from aptune.plugins import load_plugins
from aptune.runs.directory import RunDirectory
from aptune.sweep.grid import execute_run
from tests.support.sweeps import install_plugin, plan_small_sweep, read_timestamps

pytestmark = pytest.mark.slow
PLUGIN_FILE = "my methods/scaled.py"
SWEEP = ["caltech101", "--import", PLUGIN_FILE, "--trainer", "Scaled", "--config", "vit_b32"]
SWEEP += ["--shots", "1", "--seeds", "1"]
RUN_PATH = Path("output/caltech101/Scaled/vit_b32_1shots/seed1")
REVISION_2 = 'revision, earlier_defaults = 2, {1: {"TRAINER.SCALED.RATIO": 0.5}}'


@pytest.fixture(autouse=True)
def write_plugin(tmp_path):
    with install_plugin(tmp_path / PLUGIN_FILE) as write:
        yield write


@pytest.fixture
def plan_scaled_sweep(root):
    def plan(seeds, *protocols, **changes):
        load_plugins([PLUGIN_FILE])
        return plan_small_sweep(root, seeds, *protocols, trainer="Scaled", **changes)

    return plan


def execute_runs(sweep):
    for run in sweep.runs.values():
        execute_run(run, sweep)
        sweep.write_outcome(run.name, "")


def test_a_module_reaches_the_workers_and_its_settings_form_a_grid(run_sweep, monkeypatch):
    monkeypatch.chdir("my methods")
    arguments = [argument.replace(PLUGIN_FILE, "scaled") for argument in SWEEP]
    table = run_sweep(*arguments, "--grid", "TRAINER.SCALED.RATIO", "-1e-5", "2")
    assert sum("Scaled" in line for line in table) == 2
    runs = [RunDirectory(path) for path in Path("output").glob("caltech101/Scaled/*/seed1")]
    assert {run.read_identity()["TRAINER.SCALED.RATIO"] for run in runs} == {-1e-5, 2}


def test_an_edit_makes_a_result_stale_until_mark_for_reruns_it(write_plugin, run_sweep, capsys):
    assert main(["run", *SWEEP]) == 0
    assert run_sweep(*SWEEP, "--status")[0] == "Runs: 1 done"
    logits = np.load(RUN_PATH / "logits.npy")
    changes = (
        "TRAINER.SCALED.RATIO is 0.5 there and 0.25 here",
        "the source of Scaled.compute_tuned_logits has changed",
    )
    for edit, change in zip(({"ratio": 0.25}, {"factor": 3}), changes):
        write_plugin(**edit)
        for flag in ("--status", "--dry-run"):
            expected = [f"stale   {RUN_PATH}: {change}. Rerun it with --force", "Runs: 1 stale"]
            assert run_sweep(*SWEEP, flag) == expected

    write_plugin(ratio=0.25, factor=3)
    assert main(["sweep", *SWEEP]) == 1
    output = capsys.readouterr()
    assert not output.out and all(change in output.err for change in changes)
    assert run_sweep(*SWEEP, "--force", "--dry-run")[-1] == "Runs: 1 to do"
    table = run_sweep(*SWEEP, "--force")
    assert run_sweep(*SWEEP, "--status") == ["Runs: 1 done", *table]
    assert np.array_equal(np.load(RUN_PATH / ".previous/logits.npy"), logits)
    assert not np.array_equal(np.load(RUN_PATH / "logits.npy"), logits)


def test_a_restarted_worker_displaces_only_what_it_has_not_yet(plan_scaled_sweep):
    execute_runs(plan_scaled_sweep([1], "base2new"))
    sweep = plan_scaled_sweep([1], "base2new", force=True)
    sweep.mark_for_rerun()
    submitted, (training, test) = pickle.dumps(sweep), sweep.runs.values()
    assert sweep.needs_features(training)
    execute_run(training, sweep)
    assert not sweep.needs_features(training)
    execute_run(test, sweep)
    # Restore test_all, as if the worker had been killed between the two tests.
    backup = test.directories[1] / ".previous"
    shutil.copytree(backup, backup.parent, dirs_exist_ok=True)
    shutil.rmtree(backup)
    backups = [training.directories[0] / ".previous", test.directories[0] / ".previous"]
    timestamps = list(map(read_timestamps, backups))

    execute_runs(pickle.loads(submitted))
    assert all(timestamps) and list(map(read_timestamps, backups)) == timestamps
    assert backup.exists()


def test_a_new_revision_inherits_neither_directories_nor_outcomes(write_plugin, plan_scaled_sweep):
    write_plugin(ratio=2.0, declaration=REVISION_2)
    execute_runs(earlier := plan_scaled_sweep([1], opts=["APTUNE.REVISION", "1"]))
    sweep = plan_scaled_sweep([1], "transfer", "fewshot", source="caltech101")
    assert set(sweep.read_states().values()) == {"to do"}
    training, transfer = sweep.runs.values()
    assert "_revision-2_" in training.name and transfer.dependency == training.name
    execute_runs(sweep)
    for run in sweep.runs.values():
        assert RunDirectory(run.directories[0]).read_identity()["TRAINER.SCALED.RATIO"] == 2

    shutil.rmtree("output/caltech101")
    RUN_PATH.mkdir(parents=True)
    sweep = plan_scaled_sweep([1])
    assert earlier.read_outcomes() and sweep.read_states() == {str(RUN_PATH): "begun"}


def test_an_unfinished_sweep_keeps_its_revision(write_plugin, plan_scaled_sweep, run_sweep):
    write_plugin(ratio=2.0, declaration=REVISION_2)
    execute_runs(plan_scaled_sweep([1], opts=["APTUNE.REVISION", "1"]))
    (RUN_PATH / "metrics.json").unlink()
    run_sweep(*SWEEP, "--seeds", "1", "2")  # the first run's end must not change the second's
    runs = map(RunDirectory, Path("output").glob("caltech101/Scaled/*/seed*"))
    assert [run.read_identity()["TRAINER.SCALED.RATIO"] for run in runs] == [0.5, 0.5]

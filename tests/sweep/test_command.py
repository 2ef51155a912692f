"""`aptune sweep` on one machine."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

from aptune.cli import main
from aptune.sweep import worker
from tests.support.sweeps import read_timestamps

SHORT_RUN = ["--config", "vit_b32", "OPTIM.MAX_EPOCH", "2", "APTUNE.VIEWS", "2"]
SHORT_RUN += ["APTUNE.MC_PASSES", "2"]
# Makes each worker list the views that it encodes, and die in any run of seed 13.
INSTRUMENTATION = """
import os
from aptune.backbone.encoder import Encoder
from aptune.experiments.protocols import Benchmark
encode_views, run_fewshot = Encoder.encode_views, Benchmark.run_fewshot
def record_views(self, views):
    with open("encoded", "a", 1) as file:
        for view in views:
            file.write(f"{view.source.digest} {view.view_id}\\n")
    return encode_views(self, views)
Encoder.encode_views = record_views
Benchmark.run_fewshot = lambda b, s: os.kill(os.getpid(), 9) if s == 13 else run_fewshot(b, s)
"""


@pytest.fixture(autouse=True)
def instrumented_workers(monkeypatch):
    monkeypatch.setattr(worker, "_SCRIPT", INSTRUMENTATION + worker._SCRIPT)


@pytest.mark.slow
def test_two_workers_encode_each_view_once_and_give_the_results_of_run(
    run_sweep, tmp_path, monkeypatch
):
    monkeypatch.setenv("APTUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))  # for equal rounding
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")
    trainers, protocols = ["APT", "APTPlus", "ZeroshotCLIP"], ["fewshot", "base2new"]
    shared = ["caltech101", "--shots", "1", "--seeds", "1", "2", *SHORT_RUN]
    sweep = [*shared, "--trainers", *trainers, "--protocols", *protocols]
    table = run_sweep(*sweep, "--workers", "2")
    assert table[0].split()[:2] == ["Dataset", "Method"]
    assert len(table) == 2 + len(trainers) * len(["all", "base", "new", "H", "base+new"])
    assert len(list(tmp_path.glob("output/.sweeps/*/logs/*"))) == 2
    encoded = (tmp_path / "encoded").read_text().splitlines()
    assert set(Counter(encoded).values()) == {1}
    assert {line.split()[1] for line in encoded} == {"-1", "0", "1"}
    outputs = Counter(path.stem.split("-")[-1] for path in tmp_path.glob("cache/bank/??/*"))
    assert outputs["cls"] == len(encoded) > max(outputs["tokens"], outputs["top"])

    timestamps = read_timestamps(tmp_path)
    assert run_sweep(*sweep, "--status") == ["Runs: 15 done", *table]
    assert read_timestamps(tmp_path) == timestamps

    for trainer in trainers:
        for protocol in protocols:
            flags = ["--trainer", trainer, "--protocol", protocol, "--output", "expected"]
            assert main(["run", *shared, *flags]) == 0
    actual, expected = (
        {path.relative_to(directory): np.load(path) for path in directory.rglob("logits.npy")}
        for directory in (tmp_path / "output", tmp_path / "expected")
    )
    assert set(actual) == set(expected)
    assert all(np.array_equal(logits, expected[path]) for path, logits in actual.items())


@pytest.mark.slow
def test_a_crash_or_a_stale_result_fails_only_its_own_runs(run_sweep, tmp_path, capsys):
    (tmp_path / "others").mkdir()
    Image.new("RGB", (32, 32), "red").save(tmp_path / "others/red.png")
    shared = ["caltech101", "--trainer", "GDA", "--shots", "1", *SHORT_RUN]
    assert main(["run", *shared, "--seeds", "1", "2"]) == 0
    runs = tmp_path / "output/caltech101/GDA/vit_b32_views-2_max_epoch-2_1shots"
    record = json.loads((runs / "seed2/run.json").read_text())
    record["settings"]["train images"] = "others"
    (runs / "seed2/run.json").write_text(json.dumps(record))
    log = (runs / "seed1/log.txt").read_text()

    sweep = [*shared, "--seeds", "1", "2", "13", "14", "--protocols", "ood", "--against", "others"]
    capsys.readouterr()
    assert main(["sweep", *sweep]) == 1
    output = capsys.readouterr()
    summary, stale, crashed, *dependents = output.err.split("aptune: error: ")[1].splitlines()
    assert summary.startswith("4 of 8 runs failed")
    assert "seed2 holds a run with other settings" in stale and "train images" in stale
    assert "seed13: its worker was killed by SIGKILL" in crashed
    assert [line.endswith("which failed") for line in dependents] == [True, True]
    assert [token for token in output.out.split() if token.endswith(":")] == ["1:", "14:"]
    assert (runs / "seed1/log.txt").read_text() == log
    assert len(list(runs.glob("*/ood/*.json"))) == 2
    assert list(tmp_path.glob("output/reports/ood/caltech101/GDA/*/index.html"))
    assert "Runs: 4 done, 4 failed" in run_sweep(*sweep, "--status")


@pytest.mark.slow
def test_a_dry_run_lists_each_directory_once_after_its_dependency(run_sweep, root, tmp_path):
    timestamps = read_timestamps(tmp_path)
    flags = ["--config", "vit_b32", "--seeds", "1", "2", "--dry-run"]
    lines = run_sweep(
        *("dtd", "--trainers", "GDA", "ZeroshotCLIP", "--shots", "1", "2", *flags),
        *("--protocols", "fewshot", "calibration", "transfer", "--source", "digits"),
    )
    assert lines[0] == "to do   output/digits/GDA/vit_b32_2shots/seed1"
    assert lines[-2].endswith("1shots/dtd/seed2 (after output/digits/GDA/vit_b32_1shots/seed2)")
    assert lines[-1] == "Runs: 13 to do"

    custom = str(root / "caltech-101/split_zhou_Caltech101.json")
    scales = ["--grid", "INPUT.RRCROP_SCALE", "(0.5, 1)", "[0.2,1]"]
    lines = run_sweep(custom, "cross-dataset", *scales, "APTUNE.TEMPLATE", "a {}, --b", *flags)
    assert len(set(lines)) == 1 + 11 * 2 * 2
    assert read_timestamps(tmp_path) == timestamps


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("caltech10", "unknown dataset 'caltech10'"),
        ("dtd", "needs the directory"),
        ("imagenet_a", "only a test set"),
        ("--trainers APT Coop", "unknown trainer 'Coop'"),
        ("--backbones ViT-B/32 ViT-B/33", "unknown backbone"),
        ("--grid OPTIM.RL 1 2", "unknown config key"),
        ("--grid OPTIM.LR 0.1 fast", "must be a number"),
        ("--grid OPTIM.NAME sgd lion", "lion"),
        ("--grid TRAINER.APT.NORM pre mid", "mid"),
        ("--grid OPTIM.LR", "has no values"),
        ("--grid OPTIM.LR 1 2 OPTIM.LR 3", "given twice"),
        ("--grid OPTIM.LR 1 2 OPTIM.GAMMA 3 4", "unknown dataset '4'"),
        ("--grid SEED 1 2", "use --seeds"),
        ("--grid APTUNE.MC_PASSES 1 2", "differ in APTUNE.MC_PASSES would share"),
        ("--partition gpu", "needs --slurm"),
        ("--workers 0", "from 1 to"),
        (" ".join(f"--grid A.K{n} 1 2 3" for n in range(40)), "at most 10,000"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_input_fails_before_any_work(arguments, expected, run_failing_command, tmp_path):
    assert expected in run_failing_command(
        "sweep", "caltech101", *arguments.split(), "--config", "vit_b32"
    )
    assert not (tmp_path / "output").exists()


def test_slurm_names_the_missing_tool(run_failing_command, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr("aptune.sweep.slurm.find_spec", lambda name: name)
    assert "sbatch is not on the PATH" in run_failing_command("sweep", "digits", "--slurm")
    monkeypatch.setattr("aptune.sweep.slurm.find_spec", lambda name: None)
    assert "pip install '.[slurm]'" in run_failing_command("sweep", "digits", "--slurm")

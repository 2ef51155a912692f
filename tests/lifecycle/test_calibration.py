"""What a run measures besides accuracy, and which images each metric may use."""

import json
import re

import numpy as np
import pytest

from aptune.cli import main
from aptune.runs.directory import RunDirectory
from tests.support.datasets import IMAGE_DIRECTORY, SPLIT_FILE, select_items
from tests.support.runs import read_logits, read_metrics

pytestmark = pytest.mark.slow


@pytest.fixture
def larger_val(root, edit_split, digits):
    """Ten val images per class, of which a run takes four as its shots."""
    items = select_items(digits.val, 10)
    for item in items:
        (root / IMAGE_DIRECTORY / item.impath).write_bytes(item.content)
    edit_split(lambda split: split.update(val=[list(item[:3]) for item in items]))


def test_the_log_has_the_new_lines_after_coops_and_the_parser_reads_them(train, tmp_path, capsys):
    opts = ["OPTIM.MAX_EPOCH", 10, "OPTIM.LR", 0.01, "APTUNE.ECE_BINS", 7, "APTUNE.MC_PASSES", 9]
    run = train("runs/seed1", opts=opts)
    log, metrics = (run / "log.txt").read_text(), read_metrics(run)
    names = re.findall(r"^\* (\w+): ", log, re.MULTILINE)
    assert names[:5] == ["total", "correct", "accuracy", "error", "macro_f1"]
    assert names[5:8] == ["ece", "adaptive_ece", "aurc"]
    assert {"mc_ece", "scaled_ece", "mc_scaled_ece", "paper_ece"} < set(names)
    assert "ECE over 7 bins" in log and "9 passes" in log
    assert metrics["mutual_information"] > 0 and metrics["temperature_images"] == 8
    assert {len(sample.evidence["votes"]) for sample in RunDirectory(run).read_samples()} == {9}
    restored = RunDirectory(run).read_assessment().metrics
    assert restored == pytest.approx({name: metrics[name] for name in restored}, rel=1e-4)
    capsys.readouterr()
    assert main(["parse", str(tmp_path / "runs"), "--keyword", "ece"]) == 0
    assert f"* ece: {metrics['ece']:.2f}% +- 0.00%" in capsys.readouterr().out


def test_a_baseline_without_dropout_or_labels_has_only_the_basic_metrics(train):
    metrics = read_metrics(train("zero", trainer="ZeroshotCLIP"))
    assert min(metrics[name] for name in ("ece", "adaptive_ece", "aurc", "nll", "brier")) > 0
    assert (metrics["mutual_information"], metrics["temperature"]) == (0, None)
    assert not {"mc_ece", "scaled_ece"} & set(metrics)


def test_test_labels_do_not_reach_the_temperature_or_the_conformal_sets(
    train, edit_split, larger_val
):
    def reverse_test_labels(split):
        rows = split["test"]
        split["test"] = [[row[0], *other[1:]] for row, other in zip(rows, rows[::-1])]

    first = read_metrics(train("a", opts=["APTUNE.COVERAGE", 0.8]))
    edit_split(reverse_test_labels)
    second = read_metrics(train("b", opts=["APTUNE.COVERAGE", 0.8]))
    assert first["nll"] != second["nll"] and first["temperature"] != 1
    for name in ("temperature", "mc_temperature", "conformal_threshold"):
        assert first[name] == second[name]
    assert (first["temperature_images"], first["conformal_images"]) == (16, 24)


@pytest.mark.parametrize("opts", [(), ("TEST.SPLIT", "val")])
def test_tested_images_never_set_the_temperature(train, edit_split, opts):
    if not opts:  # as on ImageNet
        edit_split(lambda split: split.update(val=split["test"]))
    run = train("run", opts=opts)
    assert read_metrics(run)["temperature"] is None
    assert "No temperature: there are no validation shots" in (run / "log.txt").read_text()


def test_an_unattainable_coverage_is_refused_before_training(
    make_train_arguments, run_failing_command, larger_val, tmp_path
):
    message = run_failing_command(
        "train", *make_train_arguments("run", opts=["APTUNE.COVERAGE", 0.99])
    )
    assert "24 validation images are left" in message and "needs 99 or more" in message
    assert not (tmp_path / "run").exists()
    assert "such as 0.99" in run_failing_command(
        "train", *make_train_arguments("run", opts=["APTUNE.COVERAGE", 99])
    )


def test_an_eval_only_run_takes_the_stored_calibration(
    train, make_train_arguments, run_failing_command, root, larger_val
):
    model = train("model", opts=["APTUNE.COVERAGE", 0.8])
    split = json.loads((root / SPLIT_FILE).read_text())
    for path, *_ in split["val"] + split["train"]:
        (root / IMAGE_DIRECTORY / path).write_text("unreadable")
    flags = ["--eval-only", "--model-dir", model]
    same = read_metrics(train("same", *flags, opts=["APTUNE.COVERAGE", 0.8]))
    for name in ("scaled_ece", "mc_scaled_ece", "conformal_set_size"):
        assert same[name] == read_metrics(model)[name]
    new_classes = ["DATASET.SUBSAMPLE_CLASSES", "new"]
    assert read_metrics(train("new", *flags, opts=new_classes))["temperature"] is None
    arguments = make_train_arguments("sets", *flags, opts=[*new_classes, "APTUNE.COVERAGE", 0.8])
    assert "cannot guarantee" in run_failing_command("train", *arguments)


def test_requesting_conformal_sets_tests_a_finished_run_again_without_training(
    root, tmp_path, capsys, larger_val
):
    def run_benchmark(*opts):
        common = ["--shots", "2", "--config", "vit_b32", "--seeds", "1", "--data", root]
        arguments = [*common, "--output", tmp_path / "out", "OPTIM.MAX_EPOCH", 2, *opts]
        assert main(["run", "caltech101", *map(str, arguments)]) == 0
        return capsys.readouterr().out

    run_benchmark()
    (directory,) = (tmp_path / "out").glob("caltech101/APT/*/seed1")
    logits = read_logits(directory)
    assert "after epoch 2" in run_benchmark("APTUNE.COVERAGE", 0.9)
    assert np.array_equal(logits, read_logits(directory))
    rows = [json.loads(line) for line in (directory / "predictions.jsonl").read_text().splitlines()]
    covered = np.mean([row["label"] in row["set"] for row in rows])
    assert read_metrics(directory)["conformal_coverage"] == pytest.approx(100 * covered)
    assert "Already finished" in run_benchmark()
    assert "Conformal sets at 0.9" in run_benchmark("APTUNE.ECE_BINS", 5)
    assert "no conformal sets" in run_benchmark("APTUNE.COVERAGE", 0.5, "--protocol", "base2new")
    run_benchmark("APTUNE.MC_PASSES", 0, "APTUNE.VAL_SHOTS", 7)
    assert RunDirectory(directory).read_predictions().mc_logits is None
    assert read_metrics(directory)["temperature_images"] == 28
    run_benchmark("APTUNE.VAL_SHOTS", 0)
    assert "scaled_ece" not in read_metrics(directory)

"""The protocols of `aptune run`, and the scripts that select them."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from aptune.cli import main
from aptune.trainers import TRAINERS
from tests.support.datasets import IMAGE_DIRECTORY
from tests.support.runs import read_logits

SCRIPTS = Path(__file__).parents[2] / "scripts"
SHORT_RUN = ["--backbone", "ViT-B/32", "--seeds", "1", "--shots", "2", "OPTIM.MAX_EPOCH", "2"]


@pytest.fixture
def run_benchmark(root, tmp_path, capsys):
    """Return a function that calls `aptune run`, and gives the means in its summary."""

    def run_command(dataset, *arguments):
        paths = ["--data", str(root), "--output", str(tmp_path / "out")]
        assert main(["run", dataset, *paths, *arguments, *SHORT_RUN]) == 0
        lines = capsys.readouterr().out.rsplit("==", 1)[1].splitlines()
        rows = (line.split() for line in lines if line.startswith("* "))
        return {name.removesuffix(":"): float(mean.removesuffix("%")) for _, name, mean, *_ in rows}

    return run_command


def find_single(directory, pattern):
    (path,) = directory.glob(pattern)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("trainer", TRAINERS)
def test_shuffling_the_new_classes_shots_changes_nothing(
    run_benchmark, trainer, edit_split, tmp_path
):
    def shuffle_new_classes(split):
        for rows in (split["train"], split["val"]):
            new = [row for row in rows if row[1] >= 2]
            for row, path in zip(new, [row[0] for row in reversed(new)]):
                row[0] = path

    run_benchmark("caltech101", "--trainer", trainer, "--protocol", "base2new")
    (tmp_path / "out").rename(tmp_path / "before")
    edit_split(shuffle_new_classes)
    run_benchmark("caltech101", "--trainer", trainer, "--protocol", "base2new")
    for stage in ("test_new", "test_all"):
        pattern = f"base2new/{stage}/caltech101/shots_2/{trainer}/*/seed1/logits.npy"
        before, after = (
            np.load(find_single(tmp_path / name, pattern)) for name in ("before", "out")
        )
        assert np.array_equal(before, after)


@pytest.mark.slow
def test_base_to_new_reports_each_part_and_all_classes_together(run_benchmark, tmp_path):
    means = run_benchmark("caltech101", "--protocol", "base2new")
    base, new, together = (
        json.loads(find_single(tmp_path, f"out/base2new/{stage}/**/metrics.json").read_text())
        for stage in ("train_base", "test_new", "test_all")
    )
    assert base["classnames"] + new["classnames"] == together["classnames"]
    expected = {"base": base["accuracy"], "new": new["accuracy"]}
    expected["harmonic_mean"] = 2 / (1 / expected["base"] + 1 / expected["new"])
    expected["together"] = together["accuracy"]
    assert {name: means[name] for name in expected} == pytest.approx(expected, abs=0.06)
    mean_of_halves = (means["together_base"] + means["together_new"]) / 2
    assert mean_of_halves == pytest.approx(means["together"], abs=0.06)


@pytest.mark.slow
def test_a_template_for_the_test_alone_finds_the_trained_model(run_benchmark, tmp_path):
    run_benchmark("caltech101", "--protocol", "base2new_train")
    run_benchmark("caltech101", "--protocol", "base2new_test", "APTUNE.TEMPLATE", "the digit {}.")
    stages = {path.parts[-7] for path in tmp_path.glob("out/**/*template*/seed1/metrics.json")}
    assert stages == {"test_base", "test_new", "test_all"}


@pytest.mark.slow
def test_transfer_tests_the_sources_model_in_coops_directories(
    run_benchmark, root, tmp_path, run_failing_command
):
    images = sorted((root / IMAGE_DIRECTORY / "digits").iterdir())
    for directory in ("imagenet/images/train", "imagenet/images/val", "imagenet-sketch/images"):
        for wordnet_id in ("n01", "n01", "n02", "n02"):
            (root / directory / wordnet_id).mkdir(parents=True, exist_ok=True)
            image = images.pop()
            (root / directory / wordnet_id / f"{image.stem}.jpg").write_bytes(image.read_bytes())
        (root / directory.split("/")[0] / "classnames.txt").write_text("n01 tench\nn02 hen\n")
    transfer = ["--trainer", "CoOp", "--protocol", "transfer"]
    assert "train on imagenet first" in run_failing_command(
        "run", "caltech101", *transfer, "--output", tmp_path
    )
    run_benchmark("imagenet", "--trainer", "CoOp")
    for dataset, total in (("caltech101", 16), ("imagenet_sketch", 4)):
        run_benchmark(dataset, *transfer)
        pattern = (
            f"out/evaluation/CoOp/vit_b16_ep50_*_2shots/nctx16_cscFalse_ctpend/{dataset}/seed1"
        )
        log = (find_single(tmp_path, pattern) / "log.txt").read_text()
        assert "Trained on: ImageNet, classes all, 2 shots" in log
        assert f"* total: {total}\n" in log


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["CoOp", "CoCoOp", "VPT", "LinearProbe"])
def test_each_baseline_trains_and_reloads(train, trainer):
    opts = ["OPTIM.MAX_EPOCH", 2]
    run = train("run", trainer=trainer, opts=opts)
    untrained = train("untrained", trainer=trainer, opts=["OPTIM.MAX_EPOCH", 0])
    assert not np.allclose(read_logits(untrained), read_logits(run))
    reloaded = train("reloaded", "--eval-only", "--model-dir", run, trainer=trainer, opts=opts)
    assert np.array_equal(read_logits(reloaded), read_logits(run))


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("apt/main.sh dtd 4 paper A.B 1", "dtd APT fewshot --shots 4 --config paper A.B 1"),
        ("apt/base2new.sh dtd A.B x", "dtd APT base2new A.B x"),
        ("apt/base2new.sh dtd --seeds 1 2", "dtd APT base2new --seeds 1 2"),
        ("apt/eval.sh dtd rn50", "dtd APT transfer --config rn50"),
        ("apt/xd_train.sh 2", "imagenet APT fewshot --seeds 2"),
        ("cocoop/base2new_train.sh dtd 2", "dtd CoCoOp base2new_train --seeds 2"),
        ("cocoop/base2new_test.sh dtd 2", "dtd CoCoOp base2new_test --seeds 2"),
        ("vpt/xd_test.sh dtd 3", "dtd VPT transfer --seeds 3"),
        ("coop/zeroshot.sh dtd rn50", "dtd ZeroshotCLIP fewshot --config rn50"),
        ("coop/eval.sh dtd rn50_ep50", "dtd CoOp transfer --config rn50_ep50"),
        (
            "coop/main.sh dtd rn50 middle 4 8 True",
            "dtd CoOp fewshot --config rn50 --shots 8 TRAINER.COOP.CLASS_TOKEN_POSITION middle "
            "TRAINER.COOP.N_CTX 4 TRAINER.COOP.CSC True",
        ),
    ],
)
def test_scripts_take_coops_arguments(command, expected):
    script, *flags = command.split()
    env = {**os.environ, "PYTHON": "echo"}
    printed = subprocess.check_output(["bash", SCRIPTS / script, *flags], env=env, text=True)
    arguments = printed.split(" run ")[1].split()
    actual = [argument for argument in arguments if argument not in ("--trainer", "--protocol")]
    assert actual == expected.split()

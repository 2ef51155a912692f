"""Metrics that are known for real CLIP on Caltech101."""

import json

import pytest

from aptune.backbone.hardware import Hardware
from aptune.cli import main

pytestmark = pytest.mark.slow

NO_CALIBRATION = ["APTUNE.VAL_SHOTS", "0", "APTUNE.MC_PASSES", "0"]


def test_zero_shot_scores_93_3_and_untrained_apt_predicts_the_same(real_data, tmp_path):
    # In fp32, two cores need eight minutes for the whole test set.
    stride, tolerance = (16, 4) if Hardware.from_preferences().precision == "fp32" else (1, 0.5)
    source, directory = real_data / "images/caltech-101", tmp_path / "caltech-101"
    split = json.loads((source / "split_zhou_Caltech101.json").read_text())
    directory.mkdir()
    (directory / "101_ObjectCategories").symlink_to(source / "101_ObjectCategories")
    subset = {**split, "test": split["test"][::stride]}
    (directory / "split_zhou_Caltech101.json").write_text(json.dumps(subset))
    common = ["run", "caltech101", "--data", str(tmp_path), "--output", str(tmp_path)]
    assert main([*common, "--seeds", "1", "OPTIM.MAX_EPOCH", "0", *NO_CALIBRATION]) == 0
    assert main([*common, "--trainer", "ZeroshotCLIP"]) == 0
    metrics = json.loads((tmp_path / "ZeroshotCLIP/vit_b16/caltech101/metrics.json").read_text())
    assert metrics["total"] == len(range(0, 2465, stride))
    assert metrics["accuracy"] == pytest.approx(93.3, abs=tolerance)
    first, second = (
        [json.loads(line)["prediction"] for line in path.read_text().splitlines()]
        for path in tmp_path.rglob("predictions.jsonl")
    )
    assert first == second

"""`aptune analyze`."""

import json

import numpy as np
import pytest

from aptune.cli import main
from aptune.report.analysis import compute_class_means, compute_variances


def test_the_variances_of_a_worked_example():
    images = np.array([[1.0, 0], [0, 1], [-1, 0], [-1, 0], [-1, 0]])
    text = compute_class_means(np.array([[1.0, 0], [0, 1], [0, 1]]), [1, 2])
    assert compute_variances(images, np.array([0, 0, 1, 1, 1]), {"plain": text}) == pytest.approx(
        {"image_intra": 0.25 / 2, "image_inter": (0.75**2 + 0.25**2) / 2, "text_plain": 0.25}
    )


@pytest.mark.slow
def test_the_command_prints_the_table_and_draws_both_kinds(root, digits, tmp_path, capsys):
    shapes = ["a ring", "a stroke", "a swan", "two bows"]
    (tmp_path / "p.json").write_text(json.dumps(dict(zip(digits.classnames, shapes))))
    argv = ["--data", root, "--prompts", tmp_path / "p.json", "--output", tmp_path / "out"]
    assert main(["analyze", "caltech101", "--backbone", "ViT-B/32", *map(str, argv)]) == 0
    variances = json.loads((tmp_path / "out/variances.json").read_text())
    assert 0 < variances["text_plain"] < variances["text_descriptive"] < 1 / 512
    assert f"{1000 * variances['image_intra']:.3f}" in capsys.readouterr().out
    assert {path.name for path in tmp_path.glob("out/tsne.*")} == {"tsne.pdf", "tsne.png"}

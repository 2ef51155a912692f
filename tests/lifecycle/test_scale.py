"""Size limits, and the chunking that keeps memory proportional to a job."""

import json
import re
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch

from aptune import Classifier, limits
from aptune.backbone.outputs import Features
from aptune.errors import AptuneError
from aptune.inference.model import FittedModel
from aptune.limits import JobSize
from aptune.methods import aptplus
from aptune.methods.closed_form import compute_class_means
from aptune.methods.gda import GDA
from aptune.methods.registry import find_method
from aptune.metrics.conformal import compute_prediction_sets
from aptune.runs.directory import RunDirectory
from tests.support.datasets import IMAGE_DIRECTORY
from tests.support.runs import read_metrics

# The imports precede the cap, since their memory use varies with PyTorch's build.
MEMORY_CAPPED_SCRIPT = """
import json, resource, sys
import aptune.classifier, aptune.trainers
from aptune.cli import main
cap = int(open("/proc/self/status").read().split("VmData:")[1].split()[0]) * 1024 + 2**28
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
print([main(arguments) for arguments in json.loads(sys.argv[1])])
"""


@pytest.fixture
def resize_dataset(root, edit_split):
    """Return a function that sets the dataset's size. Every row names one unreadable file."""

    def resize(class_count, shot_count, test_count):
        (root / IMAGE_DIRECTORY / "x").write_text("not an image")
        labels = (index % class_count for index in range(max(shot_count, test_count)))
        rows = [["x", label, f"kind {label}"] for label in labels]
        train, test = rows[:shot_count], rows[:test_count]
        edit_split(lambda splits: splits.update(train=train, val=[], test=test))

    return resize


@pytest.fixture
def forbid_loading_clip(monkeypatch):
    monkeypatch.setattr(
        "aptune.engine.settings.load_shared_backbone", lambda *_: pytest.fail("CLIP was loaded")
    )


def test_imagenet_is_far_within_the_limits_and_a_limit_itself_is_allowed():
    def check_size(name, size):
        method = find_method(name)
        limits.check_dataset_size(size.class_count, size.shot_count)
        method.check_limits(size, method.Settings())

    for name in ("APT", "APTPlus", "GDA"):
        check_size(name, JobSize(class_count=10_000))
        check_size(name, JobSize(class_count=1000, shot_count=128_000))
    check_size("CoOp", JobSize(class_count=1000, shot_count=1_281_167))
    check_size("APT", JobSize(1000, shot_count=128_000, batch_size=512, pass_count=1000))
    limits.check_evaluation_size("test", 1_000_000, 1000)
    with pytest.raises(AptuneError, match="1,000,001 x 1,000 = 1,000,001,000 is past the limit"):
        limits.check_evaluation_size("test", 1_000_001, 1000)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_huge_jobs_are_refused_in_less_memory_than_clip_takes(
    resize_dataset, make_train_arguments, tmp_path
):
    resize_dataset(class_count=20_000, shot_count=20_000, test_count=50_001)
    names = tmp_path / "names.csv"
    names.write_text("path,label\n" + "".join(f",kind {n}\n" for n in range(100_001)))
    commands = [
        ["train", *make_train_arguments("run", trainer="APTPlus")],
        ["train", *make_train_arguments("run")],
        ["fit", str(names), "-o", str(tmp_path / "run")],
    ]
    command = [sys.executable, "-c", MEMORY_CAPPED_SCRIPT, json.dumps(commands)]
    process = subprocess.run(command, capture_output=True, text=True)
    stderr = process.stderr
    assert process.stdout.strip() == "[1, 1, 1]", stderr
    assert "classes: 20,000 is past the limit of 10,000 for APTPlus; use the trainer" in stderr
    assert "50,001 x 20,000 = 1,000,020,000 is past the limit of 1,000,000,000" in stderr
    assert "classes: 100,001 is past the limit of 100,000; divide" in stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("trainer", "size", "opts", "advice"),
    [
        ("APTPlus", (10_000, 20_001, 1), (), "200,010,000 is past .* draw fewer with"),
        ("APT", (1000, 1000, 1), ("DATALOADER.TRAIN_X.BATCH_SIZE", 1000), "BATCH_SIZE to 600$"),
        ("APT", (20_000, 20_000, 1), ("APTUNE.MC_PASSES", 501), "MC_PASSES to 500$"),
        ("ZeroshotCLIP", (25_001, 25_001, 1), ("TEST.COMPUTE_CMAT", True), "turn it off"),
    ],
)
def test_a_refusal_says_what_to_do(
    trainer,
    size,
    opts,
    advice,
    resize_dataset,
    make_train_arguments,
    run_failing_command,
    forbid_loading_clip,
):
    resize_dataset(*size)
    assert re.search(
        advice,
        run_failing_command("train", *make_train_arguments("run", trainer=trainer, opts=opts)),
    )


def test_the_python_api_refuses_before_it_opens_an_image(monkeypatch, forbid_loading_clip):
    monkeypatch.setattr(limits, "MAX_IMAGES", 2)
    with pytest.raises(AptuneError, match="3 is past the limit of 2"):
        Classifier().fit(["a.jpg", "b.jpg", "c.jpg"], ["cat", "dog", "dog"])


@pytest.mark.slow
def test_shots_past_the_limit_stop_training_but_not_an_eval_only_run(
    train, make_train_arguments, run_failing_command, monkeypatch
):
    model, all_shots = train("model", trainer="GDA"), ("DATASET.NUM_SHOTS", -1)
    monkeypatch.setattr(GDA, "max_shots", 15)
    message = run_failing_command(
        "train", *make_train_arguments("more", trainer="GDA", opts=all_shots)
    )
    assert "too many shots: 16 is past the limit of 15 for GDA" in message
    tested = train("test", "--eval-only", "--model-dir", model, trainer="GDA", opts=all_shots)
    assert read_metrics(tested)["accuracy"] == read_metrics(model)["accuracy"]


@pytest.mark.slow
def test_many_classes_shrink_apts_test_batches_and_change_no_result(train, monkeypatch):
    opts = ("OPTIM.MAX_EPOCH", 1, "APTUNE.VIEWS", 1)
    opts += ("APTUNE.PRECISION", "fp32", "APTUNE.MC_PASSES", 3, "APTUNE.VAL_SHOTS", 0)
    unchunked = RunDirectory(train("unchunked", opts=opts)).read_predictions()
    batch_sizes, compute_logits = [], FittedModel.compute_logits

    def record_batch_size(model, features, passes=None):
        batch_sizes.append(len(features["cls"]))
        return compute_logits(model, features, passes)

    monkeypatch.setattr("aptune.lifecycle.data._MAX_TEST_PAIRS", 6 * 4)
    monkeypatch.setattr(FittedModel, "compute_logits", record_batch_size)
    chunked = RunDirectory(train("chunked", opts=opts)).read_predictions()
    assert batch_sizes == [6, 6, 4]
    np.testing.assert_allclose(chunked.logits, unchunked.logits, atol=1e-4)
    np.testing.assert_allclose(chunked.mc_logits, unchunked.mc_logits, atol=1e-4)


def test_aptplus_does_not_depend_on_the_chunk_size(monkeypatch):
    torch.manual_seed(0)
    labels, text = torch.arange(30) % 3, torch.randn(3, 8)
    shapes = {"cls": (8,), "top": (2, 6), "inner": (3, 6)}
    views = [
        Features({name: torch.randn(30, *shape) + 1 for name, shape in shapes.items()})
        for _ in range(2)
    ]
    models = [aptplus.APTPlus(text, 10.0, views[0], aptplus.APTPlusSettings()) for _ in range(2)]
    models[0].fit(views, labels)
    monkeypatch.setattr(aptplus, "_SHOT_CHUNK_SIZE", 7)
    models[1].fit(views, labels)
    torch.testing.assert_close(*(model(views[0]) for model in models), atol=1e-2, rtol=0)
    inner = torch.cat([view["inner"][:, -1] for view in views])
    torch.testing.assert_close(models[1].mean[-6:], inner.mean(0))


def test_class_means_need_no_matrix_of_shots_by_classes():
    labels = torch.arange(600_000).flip(0) // 2  # which would take 720 GB
    means = compute_class_means(torch.arange(600_000.0).flip(0)[:, None], labels)
    assert torch.equal(means[:, 0], 2 * torch.arange(300_000) + 0.5)


def test_conformal_sets_take_no_fp64_copy_of_the_logits(monkeypatch):
    logits = np.random.default_rng(0).normal(size=(2000, 500)).astype(np.float32)
    expected = compute_prediction_sets(logits, 1.0, 6.0)
    monkeypatch.setattr("aptune.metrics.scores._CHUNK_ELEMENTS", 2**14)
    tracemalloc.start()
    actual, peak = compute_prediction_sets(logits, 1.0, 6.0), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(actual, expected) and 0 < actual.mean() < 1
    assert peak < logits.nbytes


def test_a_methods_limits_hold_before_a_users_images_are_read(
    run_failing_command, tmp_path, forbid_loading_clip
):
    rows = [(f"{n}.jpg", f"kind {n}") for n in range(10_001)]  # no file is there
    data, run, expected = tmp_path / "data.csv", tmp_path / "run", "limit of 10,000 for APTPlus"
    data.write_text("path,label\n" + "".join(f"{path},{name}\n" for path, name in rows))
    assert expected in run_failing_command("fit", data, "-o", run)
    assert expected in run_failing_command("run", data, "--trainer", "APTPlus", "--output", run)
    for arguments in ([data], zip(*rows)):
        with pytest.raises(AptuneError, match=expected):
            Classifier().fit(*arguments)

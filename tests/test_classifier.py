"""`aptune fit`, `aptune predict` and `Classifier`, on scikit-learn's two real photographs."""

import csv
import json
import logging
import multiprocessing
import random
import shutil
import sys
import threading
from itertools import count, islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.base import clone

from aptune import AptuneError, Classifier
from aptune.backbone.clip import Backbone
from aptune.backbone.hardware import Hardware
from aptune.backbone.weights import load_clip
from aptune.cli import main
from aptune.experiments.fit import FitSettings
from aptune.inference.explanation import compute_occlusion_map
from aptune.metrics.abstention import Familiarity, Thresholds
from aptune.metrics.scores import compute_log_probabilities, compute_scores
from aptune.runs.directory import RunDirectory
from aptune.runs.estimate import Estimate
from tests.support.photos import PHOTOS, crop_photo
from tests.support.runs import read_logits, read_metrics

BACKBONE = "ViT-B/32"
DIGIT = "handwritten digit"


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, digits):
    """`data` has two classes of four images and one of none; `new` has one image of each."""
    workspace = tmp_path_factory.mktemp("custom")
    for directory in ("new", *(f"data/{name}" for name in (*PHOTOS, DIGIT))):
        (workspace / directory).mkdir(parents=True)
    for name in PHOTOS:
        for index in (0, 1, 3, 4):
            crop_photo(name, index).save(workspace / "data" / name / f"{index}.png")
        crop_photo(name, 2).save(workspace / "new" / f"{name}.png")
    (workspace / "new" / f"{DIGIT}.pgm").write_bytes(digits.test[0].content)
    return workspace


@pytest.fixture(scope="module")
def run(workspace):
    """A run directory that was moved after its training images were deleted."""
    data = shutil.copytree(workspace / "data", workspace / "copy")
    assert main(["fit", str(data), "-o", str(workspace / "first"), "--backbone", BACKBONE]) == 0
    shutil.rmtree(data)
    return (workspace / "first").rename(workspace / "run")


@pytest.fixture(scope="module")
def model(run):
    return Classifier.load(run)


@pytest.fixture
def predict_rows(capsys):
    """Return a function that runs `aptune predict`, which must succeed, and gives its rows."""

    def run_command(*arguments):
        capsys.readouterr()
        assert main(["predict", *map(str, arguments), "--format", "jsonl"]) == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run_command


@pytest.mark.slow
def test_a_moved_run_predicts_without_its_images_the_feature_cache_or_the_text_tower(
    run, workspace, predict_rows, monkeypatch, tmp_path
):
    monkeypatch.setenv("APTUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.delattr(Backbone, "tokenize_prompts")
    rows = predict_rows(run, workspace / "new")
    assert [row["label"] for row in rows] == ["=flower", DIGIT, "pagoda"]
    assert [row["unsure"] for row in rows[::2]] == [False, False]
    assert not (tmp_path / "cache").exists()


@pytest.mark.slow
def test_the_estimate_says_that_it_is_by_leave_one_out(model, run):
    assert (model.estimate_.source, model.estimate_.pictures) == ("left-out", 8)
    assert "8 images by leave-one-out" in model.summary()
    assert "1 class(es) have no image" in model.summary()
    assert read_metrics(run)["split"] == "left_out"


def test_the_interval_of_an_estimate_is_wilsons():
    interval = Estimate("held-out", 10, 0, 100, 99, 1).interval
    assert interval == pytest.approx((72.246, 100), abs=0.01)


@pytest.mark.slow
def test_it_abstains_on_an_ood_image_unless_the_thresholds_are_lowered(run, predict_rows, tmp_path):
    Image.new("RGB", (64, 64), "navy").save(tmp_path / "blue.png")
    assert predict_rows(run, tmp_path)[0]["reason"] == "unfamiliar"
    arguments = [run, tmp_path, "--min-familiarity", 0]
    assert predict_rows(*arguments, "--threshold", 1)[0]["reason"] == "ambiguous"
    assert not predict_rows(*arguments, "--threshold", 0)[0]["unsure"]


@pytest.mark.slow
def test_an_unreadable_file_gets_an_error_row_and_prediction_continues(
    run, workspace, tmp_path, run_failing_command
):
    (tmp_path / "bad.png").write_text("no")
    images = [tmp_path / "bad.png", workspace / "new/=flower.png", tmp_path / "missing.png"]
    arguments = ["predict", run, *images]
    assert "2 of 3 images" in run_failing_command(*arguments, "-o", tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        rows = [(row["label"], row["error"]) for row in csv.DictReader(file)]
    assert rows == [("", "not an image file"), ("'=flower", ""), ("", "No such file or directory")]
    assert "--overwrite" in run_failing_command(*arguments, "-o", tmp_path / "out.csv")
    assert "not an image" in run_failing_command(
        *arguments, "--overwrite", "-o", tmp_path / "bad.png"
    )


@pytest.mark.slow
def test_the_suffix_of_the_output_selects_its_format(run, workspace, tmp_path, run_failing_command):
    images = [str(workspace / "new" / f"{name}.png") for name in PHOTOS]
    arguments = ["predict", str(run), *images, "-o"]
    for name in ("rows.JSON", "rows.tsv"):
        assert main([*arguments, str(tmp_path / name)]) == 0
    rows = json.loads((tmp_path / "rows.JSON").read_text())
    assert [row["label"] for row in rows] == ["=flower", "pagoda"]
    with (tmp_path / "rows.tsv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    assert [row["label"] for row in rows] == ["'=flower", "pagoda"]
    assert "no .xlsx files" in run_failing_command(*arguments, tmp_path / "rows.xlsx")
    assert not (tmp_path / "rows.xlsx").exists()


@pytest.mark.slow
def test_a_tilde_expands_to_the_home_directory(model, workspace, monkeypatch):
    monkeypatch.setenv("HOME", str(workspace))
    assert model.predict([Path("~/new/pagoda.png"), "~/data/pagoda"]).tolist() == ["pagoda"] * 5
    with pytest.raises(AptuneError, match=str(workspace / "missing.png")) as error:
        Classifier().fit(["~/new/pagoda.png", "~/missing.png"], ["a", "b"])
    assert "pagoda" not in str(error.value)


@pytest.mark.slow
def test_compare_says_that_a_leave_one_out_estimate_is_no_test_accuracy(run, capsys):
    assert main(["compare", str(run), "--format", "json"]) == 0
    table = json.loads(capsys.readouterr().out)
    assert [row["settings"] for row in table["rows"]] == [{"test set": "left-out shots"}]
    assert "it has no test set" in table["notes"][0]
    assert main(["compare", str(run), "--format", "json", "--runs"]) == 0
    (row,) = json.loads(capsys.readouterr().out)
    assert (row["status"], row["test_accuracy"]) == ("finished", None)


@pytest.mark.slow
def test_a_loaded_model_has_the_parameters_that_fit_it_again(workspace, tmp_path):
    config, output, image = tmp_path / "mine.yaml", tmp_path / "run", workspace / "new/pagoda.png"
    config.write_text("TRAINER: {APTPLUS: {RIDGE: 3.0}}")
    parameters = {"config": str(config), "shots": 1, "seed": 7, "options": {"APTUNE.VAL_SHOTS": 0}}
    original = Classifier(backbone=BACKBONE, template="my {}", threshold=0.7, **parameters)
    original.fit(workspace / "data", output=output)
    assert Classifier.load(output).get_params() == original.get_params()

    config.unlink()
    moved = Classifier.load(output)
    assert (moved.config, moved.options["TRAINER.APTPLUS.RIDGE"]) == ("", 3)
    stored = RunDirectory(output).read_file("classifier.json")
    del stored["given"]  # as an older aptune wrote it
    RunDirectory(output).write_file("classifier.json", stored)
    older = Classifier.load(output)
    assert older.get_params() == {**moved.get_params(), "threshold": None}
    refitted = clone(older).fit(workspace / "data")
    assert np.array_equal(refitted.predict_proba(image), original.predict_proba(image))


@pytest.mark.parametrize("model_name", ["", "ViT-B-32-quickgelu:"])
def test_a_weights_file_is_stored_with_its_absolute_path(model_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tuned.pt").touch()
    name = f"{model_name}tuned.pt"
    for settings in (
        FitSettings("APT", name),
        FitSettings("APT", options={"MODEL.BACKBONE.NAME": name}),
    ):
        stored = settings.build_job().build_config().MODEL.BACKBONE.NAME
        assert stored == f"{model_name}{tmp_path / 'tuned.pt'}"


@pytest.mark.slow
def test_the_command_paths_and_images_give_the_same_probabilities(
    model, run, workspace, predict_rows
):
    path = workspace / "new/pagoda.png"
    actual = model.predict_proba([path, Image.open(path).convert("RGBA")])
    printed = {entry["label"]: entry["probability"] for entry in predict_rows(run, path)[0]["top"]}
    expected = [printed[name] for name in model.classes_]
    assert np.log(actual) == pytest.approx(np.log([expected, expected]), abs=0.01)
    assert model.score([path, path], ["pagoda", "=flower"]) == 0.5


@pytest.mark.slow
def test_prediction_prefetches_a_bounded_number_of_images(model):
    counter, image = count(), crop_photo("pagoda", 2)
    predictions = model.classify(image for _ in counter)
    assert [prediction.label for prediction in islice(predictions, 2)] == ["pagoda"] * 2
    assert next(counter) < 1000


def get_global_state():
    _, numpy_key, numpy_position, *_ = np.random.get_state()
    return {
        "random": random.getstate(),
        "numpy": (numpy_key.tolist(), numpy_position),
        "torch": torch.get_rng_state().tolist(),
        "threads": (set(threading.enumerate()), torch.get_num_threads()),
        "start method": multiprocessing.get_start_method(allow_none=True),
        "stdout": sys.stdout,
    }


@pytest.mark.slow
def test_the_python_api_prints_nothing_and_changes_no_global_state(
    workspace, model, tmp_path, capfd, monkeypatch
):
    monkeypatch.setattr(
        "aptune.trainers.base.configure_allocator", lambda: pytest.fail("malloc was reconfigured")
    )
    paths, state = sorted(workspace.glob("data/*/*.png")), get_global_state()
    fitted = clone(Classifier(backbone=BACKBONE, threshold=0.7))
    fitted.fit(paths, [path.parent.name for path in paths], classes=[DIGIT])
    fitted.save(tmp_path / "saved")
    loaded, image = Classifier.load(tmp_path / "saved"), workspace / "new/pagoda.png"
    assert np.array_equal(loaded.predict_proba(image), model.predict_proba(image))
    assert loaded.thresholds_.probability == 0.7
    assert get_global_state() == state
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_loading_clip_leaves_the_root_logger_unconfigured(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        load_clip("ViT-B/32")
        assert not logging.root.handlers


@pytest.mark.slow
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_fit_trains_where_the_caller_has_disabled_gradients(mode):
    options = {"OPTIM.MAX_EPOCH": 1, "APTUNE.VIEWS": 1}
    fitted = Classifier("CoOp", backbone=BACKBONE, options=options)
    with mode():
        fitted.fit([crop_photo(name, 0) for name in PHOTOS], list(PHOTOS))
        assert not torch.is_grad_enabled()
    assert fitted.predict_proba(crop_photo("pagoda", 1)).shape == (1, 2)


@pytest.mark.slow
def test_one_image_per_class_with_integer_labels(tmp_path):
    images = [crop_photo(name, 0) for name in PHOTOS]
    fitted = Classifier(backbone=BACKBONE).fit(images, np.array([10, 2]))
    assert fitted.estimate_ is None
    assert "No estimate" in fitted.summary()
    fitted.save(tmp_path / "run")
    assert Classifier.load(tmp_path / "run").predict(crop_photo("pagoda", 1)).tolist() == [2]


@pytest.mark.slow
def test_class_names_alone_give_a_zero_shot_classifier_with_the_given_settings():
    fitted = Classifier("APT", config="vit_b32", options={"USE_CUDA": False})
    fitted.fit([], [], classes=["flower", "pagoda"])
    assert fitted.summary().startswith(f"ZeroshotCLIP on {BACKBONE}")
    assert not fitted._model.settings.config["USE_CUDA"]
    loaded = Classifier.load(fitted._directory.path)
    assert loaded.get_params() == {**fitted.get_params(), "backbone": BACKBONE}
    assert fitted.predict(crop_photo("pagoda", 0)).tolist() == ["pagoda"]


@pytest.mark.slow
def test_a_run_is_replaced_only_on_request_and_only_by_a_complete_one(
    run, workspace, tmp_path, run_failing_command
):
    copy = shutil.copytree(run, tmp_path / "run")
    (copy / "notes.txt").write_text("mine")
    arguments = ["fit", workspace / "data", "--backbone", BACKBONE, "-o"]
    original_metrics = read_metrics(copy)
    assert "already holds a run" in run_failing_command(*arguments, copy)
    assert "and no run" in run_failing_command(*arguments, workspace / "new", "--overwrite")
    assert "no {}" in run_failing_command(*arguments, copy, "--overwrite", "--template", "a photo")
    assert read_metrics(copy) == original_metrics
    assert main([*map(str, arguments), str(copy), "--overwrite", "--trainer", "GDA"]) == 0
    assert read_metrics(copy)["trainer"] == "GDA"
    assert (copy / "notes.txt").read_text() == "mine"


@pytest.mark.slow
def test_save_replaces_an_unfinished_run_only_on_request(model, run, tmp_path):
    unfinished = shutil.copytree(run, tmp_path / "run")
    for name in ("metrics.json", "classifier.json"):
        (unfinished / name).unlink()
    with pytest.raises(AptuneError, match="unfinished run"):
        model.save(unfinished)
    model.save(unfinished, overwrite=True)
    assert RunDirectory(unfinished).is_fitted()


@pytest.mark.slow
def test_fit_with_apt_agrees_with_the_benchmark_and_predicts_an_unseen_class_zero_shot(
    workspace, tmp_path
):
    options = {"OPTIM.MAX_EPOCH": 2, "APTUNE.VIEWS": 1, "APTUNE.MC_PASSES": 2}
    arguments = ["run", workspace / "data", "--shots", 2, "--seeds", 1, "--backbone", BACKBONE]
    arguments += ["--output", tmp_path, *(part for pair in options.items() for part in pair)]
    assert main(list(map(str, arguments))) == 0
    run = next(tmp_path.glob("data/APT/*/seed1"))
    expected = compute_log_probabilities(read_logits(run), read_metrics(run)["temperature"])
    lines = (run / "predictions.jsonl").read_text().splitlines()
    test_images = [workspace / json.loads(line)["path"] for line in lines]
    fitted = Classifier("APT", backbone=BACKBONE, shots=2, options=options).fit(workspace / "data")
    assert fitted.estimate_.source == "held-out"
    for model in (fitted, Classifier.load(run)):
        assert np.log(model.predict_proba(test_images)) == pytest.approx(expected, abs=0.05)
    assert fitted.predict(workspace / "new" / f"{DIGIT}.pgm").tolist() == [DIGIT]
    (prediction,) = fitted.classify(test_images[0], explain=tmp_path / "explanations")
    assert Image.open(prediction.explanation).size == (768, 420)


@pytest.mark.slow
def test_a_run_on_a_benchmark_dataset_predicts_too(train, get_first_image, predict_rows):
    opts = ["DATASET.NUM_SHOTS", 1, "DATASET.SUBSAMPLE_CLASSES", "base"]
    run = train("out", trainer="GDA", opts=opts)
    temperature = read_metrics(run)["temperature"]
    expected = compute_scores(read_logits(run)[:1], np.zeros(1, int), temperature)
    (row,) = predict_rows(run, get_first_image("test"))
    assert row["probability"] == pytest.approx(expected.confidence[0], abs=1e-3)
    assert row["familiarity"] is None
    loaded = Classifier.load(run)
    assert (loaded.trainer, loaded.shots, loaded.options["APTUNE.VIEWS"]) == ("GDA", 1, 2)


@pytest.mark.slow
def test_the_default_method_is_explained_too(run, workspace, predict_rows, tmp_path):
    (row,) = predict_rows(run, workspace / "new/=flower.png", "--explain-dir", tmp_path)
    assert np.asarray(Image.open(row["explanation"])).std() > 10


def test_occlusion_finds_the_region_that_determines_the_logit():
    def compute_logits(crops):
        return torch.tensor([[0.0, crop[:32, -32:].mean() / 255] for crop in crops])

    settings = SimpleNamespace(hardware=Hardware.from_preferences(use_cuda=False))
    model = SimpleNamespace(settings=settings, encode_crops=list, compute_logits=compute_logits)
    grid = compute_occlusion_map(model, np.full((224, 224, 3), 255, np.uint8), label=1)
    assert np.unravel_index(grid.argmax(), grid.shape) == (0, 6)
    assert not grid[3:].any()


def test_familiarity_allows_a_larger_distance_for_a_class_of_one_shot():
    rng = np.random.RandomState(0)
    labels = np.array([0] * 30 + [1] * 30 + [2])
    shots = np.eye(8)[labels] + 0.1 * rng.randn(len(labels), 8)
    shots /= np.linalg.norm(shots, axis=1, keepdims=True)
    familiarity = Familiarity.fit(shots, labels, np.eye(8)[:3])
    assert familiarity.centre[-1] > familiarity.centre[0] + 0.05
    near, far = familiarity(np.eye(8)[[2, 5]])
    assert near > 0.2 > Thresholds().familiarity > far


@pytest.mark.slow
def test_bad_arguments_name_their_cause(model, run, tmp_path, run_failing_command):
    calls_by_message = {
        "not fitted": lambda: Classifier().predict("x.png"),
        "2 images but 1 labels": lambda: Classifier().fit(["a", "b"], ["x"]),
        "none missing": lambda: Classifier().fit(["a", "b"], ["x", None]),
        "read the same to CLIP": lambda: Classifier().fit(["a", "b"], ["Cat", "cat"]),
        "seed must be a whole number": lambda: Classifier(seed=None).fit(tmp_path),
        "shots must be a whole number": lambda: Classifier(shots="8").fit(tmp_path),
        "Did you mean APTPlus": lambda: Classifier("APTplus").fit(tmp_path),
        "from 0 to 1": lambda: Classifier(threshold=80).fit(tmp_path),
        "not a path or a PIL image": lambda: model.predict([np.zeros((8, 8, 3))]),
        "missing.png": lambda: model.predict("missing.png"),
    }
    for message, call in calls_by_message.items():
        with pytest.raises(AptuneError, match=message):
            call()
    assert "there is no image in" in run_failing_command("predict", run, tmp_path)
    damaged = shutil.copytree(run, tmp_path / "run")
    (damaged / "classifier.safetensors").write_text("truncated")
    assert "is damaged" in run_failing_command("predict", damaged, "x.png")

"""Each mistake stops a command with a one-line error, and loses no earlier result."""

import json

import pytest
import torch
from filelock import FileLock

from tests.support.runs import read_files

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["caltec101"], "unknown dataset 'caltec101'. Did you mean caltech101?"),
        (["digits", "--trainer", "APX"], "unknown trainer 'APX'"),
        (["digits", "--config", "papr"], "Did you mean paper?"),
        (["digits", "--shots", "0"], "--shots must be at least 1"),
        (["digits", "--shots", "-2"], "--shots must be at least 1"),
        (["digits", "--seeds", "1", "-1"], "--seeds must be at least 0"),
        (["digits", "SEED", "1"], "use --seeds"),
        (["digits", "VIEWS", "0"], "unknown config key VIEWS. Did you mean APTUNE.VIEWS?"),
        (["digits", "OPTIM.LR"], "KEY VALUE pairs"),
        (["digits", "OPTIM.LR", "fast"], "OPTIM.LR must be a number"),
        (["digits", "OPTIM.LR", "-1"], "OPTIM.LR must be above 0"),
        (["digits", "APTUNE.VIEWS", "-1"], "must be at least 0"),
        (["digits", "APTUNE.TEMPLATE", "a digit"], "has no {}"),
        (["digits", "INPUT.TRANSFORMS", "['cutout']"], "unknown transform 'cutout'"),
        (["digits", "--config", "vit_b32", "INPUT.SIZE", "(64, 64)"], "takes (224, 224)"),
        (["digits", "--config", "vit_b32", "TRAINER.APT.HEADS", "7"], "must divide"),
        (["caltech101", "--data", "nowhere"], "nowhere does not exist"),
        (["dtd", "--data", "."], "needs the directory"),
    ],
)
def test_an_invalid_argument(run_failing_command, tmp_path, arguments, message):
    assert message in run_failing_command("run", "--output", tmp_path / "out", *arguments)
    assert not (tmp_path / "out").exists()


def test_an_unknown_trainer_in_train_py(run_failing_command, make_train_arguments):
    assert "unknown trainer 'APX'" in run_failing_command(
        "train", *make_train_arguments("out", trainer="APX")
    )


def test_a_missing_image_even_if_it_is_not_sampled(
    run_failing_command, make_train_arguments, get_first_image
):
    get_first_image("val").unlink()
    assert get_first_image("val").name in run_failing_command("train", *make_train_arguments("out"))


@pytest.mark.parametrize(("length", "cap_gib"), [(0, "1"), (200, "1"), (200, "0")])
def test_a_corrupt_test_image_stops_the_run_before_training(
    run_failing_command,
    make_train_arguments,
    get_first_image,
    tmp_path,
    length,
    cap_gib,
    monkeypatch,
):
    monkeypatch.setenv("APTUNE_CACHE_GIB", cap_gib)
    image = get_first_image("test")
    image.write_bytes(image.read_bytes()[:length])
    assert f"cannot read the image {image}" in run_failing_command(
        "train", *make_train_arguments("out")
    )
    assert not (tmp_path / "out/prompt_learner").exists()


def test_an_empty_test_split(run_failing_command, make_train_arguments, edit_split):
    edit_split(lambda split: split["test"].clear())
    assert "test split of Caltech101 is empty" in run_failing_command(
        "train", *make_train_arguments("out")
    )


def test_a_class_name_beyond_the_text_context(
    run_failing_command, make_train_arguments, edit_split
):
    def rename_first_class(splits):
        for row in splits["train"][:4]:
            row[2] = "very " * 80

    edit_split(rename_first_class)
    assert "the text context holds 77" in run_failing_command("train", *make_train_arguments("out"))


def test_the_test_set_never_substitutes_for_val_or_train(
    run_failing_command, make_train_arguments, edit_split
):
    edit_split(lambda split: split.update(val=split["test"]))
    arguments = make_train_arguments("out", opts=["TEST.FINAL_MODEL", "best_val"])
    assert "no val split apart from its test set" in run_failing_command("train", *arguments)
    edit_split(lambda split: split.update(train=split["test"]))
    assert "is only a test set" in run_failing_command("train", *make_train_arguments("out"))


def test_a_non_finite_loss(run_failing_command, make_train_arguments, tmp_path):
    assert "not finite" in run_failing_command(
        "train", *make_train_arguments("out", opts=["OPTIM.LR", 1e30])
    )
    assert not (tmp_path / "out/metrics.json").exists()


def test_a_model_directory_that_is_unnamed_absent_or_empty(
    run_failing_command, make_train_arguments, tmp_path
):
    for directory, message in (
        ("", "needs --model-dir"),
        (tmp_path / "absent", "does not exist"),
        (tmp_path, "there is no checkpoint"),
    ):
        arguments = make_train_arguments("out", "--eval-only", "--model-dir", directory)
        assert message in run_failing_command("train", *arguments)


def test_a_checkpoint_of_another_model_or_a_damaged_one(
    run_failing_command, train, make_train_arguments
):
    run = train("run")

    def get_eval_error(*flags, **options):
        arguments = make_train_arguments(
            "out", "--eval-only", "--model-dir", run, *flags, **options
        )
        return run_failing_command("train", *arguments)

    assert "epochs there: [4]" in get_eval_error("--load-epoch", 3)
    assert "NORM is 'pre' there and 'post' here" in get_eval_error(config="paper")
    assert "backbone is 'ViT-B-32" in get_eval_error("--backbone", "ViT-B/16")
    path = run / "prompt_learner/model.pth.tar-4"
    original_bytes, content = path.read_bytes(), torch.load(path)
    content["aptune"]["settings"]["method"] = "Other"
    torch.save(content, path)
    assert "method is 'Other' there and 'APT' here" in get_eval_error()
    content["aptune"]["format"] = 2
    torch.save(content, path)
    assert "needs a newer aptune" in get_eval_error()
    torch.save({"state_dict": {"ctx": torch.zeros(16, 512)}, "epoch": 4}, path)
    assert "not a checkpoint of APT" in get_eval_error()
    path.write_bytes(original_bytes[:-1000])
    assert "damaged or truncated" in get_eval_error()
    path.write_bytes(original_bytes[:100_000] + bytes(100) + original_bytes[100_100:])
    assert "checksum" in get_eval_error()


def test_a_directory_with_another_run_is_not_modified(
    run_failing_command, train, make_train_arguments, get_first_image
):
    run = train("run")
    before = read_files(run)
    other_lr = make_train_arguments("run", opts=["OPTIM.LR", 0.5])
    assert "OPTIM.LR is 0.001 there and 0.5 here" in run_failing_command("train", *other_lr)
    assert "task is" in run_failing_command(
        "train", *make_train_arguments("run", "--eval-only", "--model-dir", run)
    )
    assert "other settings" in run_failing_command(
        "train", *make_train_arguments("new", "--resume", run, seed=2)
    )
    get_first_image("train").write_bytes(get_first_image("val").read_bytes())
    assert "train images have changed" in run_failing_command("train", *make_train_arguments("run"))
    assert read_files(run) == before


def test_zero_shot_takes_no_model(run_failing_command, make_train_arguments, tmp_path):
    arguments = make_train_arguments(
        "out", "--eval-only", "--model-dir", tmp_path, trainer="ZeroshotCLIP"
    )
    assert "loads no model" in run_failing_command("train", *arguments)


def test_a_config_file_cannot_swap_the_dataset(run_failing_command, tmp_path):
    (tmp_path / "config.yaml").write_text("DATASET: {NAME: Caltech101}")
    assert "another DATASET.NAME" in run_failing_command(
        "run", "digits", "--config", tmp_path / "config.yaml"
    )


def test_a_directory_with_another_programs_log(run_failing_command, make_train_arguments, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/log.txt").write_text("theirs")
    assert "not aptune's" in run_failing_command("train", *make_train_arguments("run"))
    assert (tmp_path / "run/log.txt").read_text() == "theirs"


def test_a_directory_whose_run_has_no_results_is_reused(train):
    train("run", "--no-train", seed=5)
    run = train("run")
    assert json.loads((run / "run.json").read_text())["seed"] == 1
    assert "SEED: 5" not in (run / "log.txt").read_text()


def test_a_directory_that_another_process_has_locked(
    run_failing_command, make_train_arguments, tmp_path
):
    (tmp_path / "run").mkdir()
    with FileLock(tmp_path / "run/.lock"):
        assert "another process is running" in run_failing_command(
            "train", *make_train_arguments("run")
        )

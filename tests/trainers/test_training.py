"""Whole runs of train.py on real CLIP."""

import json
import re
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from aptune.cli import main
from aptune.engine import loop
from aptune.third_party.seam import TRAINER_REGISTRY
from aptune.trainers import APT
from tests.support.runs import read_logits, read_metrics

pytestmark = pytest.mark.slow


@pytest.fixture
def train_until_interrupted(make_train_arguments, tmp_path, monkeypatch):
    """Return a function that runs train.py, saving every epoch, and interrupts the third."""

    def run_training(name, **options):
        def run_step(trainer, batch, forward_backward=APT.forward_backward):
            if (trainer.epoch, trainer.batch_idx) == (2, 1):
                raise KeyboardInterrupt
            return forward_backward(trainer, batch)

        with monkeypatch.context() as patch:
            patch.setattr(APT, "forward_backward", run_step)
            patch.setattr(loop, "_TRAINING_TIME_PER_SAVE", 0)
            assert main(["train", *make_train_arguments(name, **options)]) == 130
        return tmp_path / name

    return run_training


def test_untrained_apt_predicts_as_zero_shot_does(train):
    zeroshot = read_logits(train("zero", "--eval-only", trainer="ZeroshotCLIP"))
    untrained = read_logits(train("apt", opts=["OPTIM.MAX_EPOCH", 0]))
    np.testing.assert_allclose(untrained, zeroshot, atol=1e-4)
    assert np.array_equal(untrained.argmax(1), zeroshot.argmax(1))


@pytest.mark.parametrize("norm", ["pre", "post"])
def test_training_beats_zero_shot(train, norm):
    zeroshot = read_metrics(train("zero", trainer="ZeroshotCLIP"))
    run = train("apt", opts=["OPTIM.MAX_EPOCH", 60, "TRAINER.APT.NORM", norm])
    assert read_metrics(run)["accuracy"] >= zeroshot["accuracy"] + 25


def test_seed_zero_is_deterministic_and_the_feature_cache_changes_no_logit(
    train, tmp_path, monkeypatch
):
    other_seed, warm = read_logits(train("a", seed=1)), read_logits(train("b", seed=0))
    monkeypatch.setenv("APTUNE_CACHE", str(tmp_path / "empty"))
    cold = read_logits(train("c", seed=0))
    monkeypatch.setenv("APTUNE_CACHE", str(tmp_path / "a" / "log.txt"))
    unwritable = read_logits(train("d", seed=0))
    assert np.array_equal(warm, cold)
    assert np.array_equal(warm, unwritable)
    assert not np.array_equal(warm, other_seed)


@pytest.mark.parametrize(
    "opts", [[], ["APTUNE.VIEWS", 0], ["TEST.FINAL_MODEL", "best_val"], ["OPTIM.NAME", "adam"]]
)
def test_an_interrupted_run_resumes_to_the_uninterrupted_result(
    train, train_until_interrupted, opts
):
    run = train_until_interrupted("stopped", opts=opts)
    assert not (run / "metrics.json").exists()
    train("stopped", opts=opts)
    assert "after epoch 2" in (run / "log.txt").read_text()
    assert np.array_equal(read_logits(run), read_logits(train("reference", opts=opts)))


def test_an_unseeded_run_resumes_with_the_seed_that_it_drew(train, train_until_interrupted):
    opts = ["DATASET.NUM_SHOTS", 2, "DATALOADER.TRAIN_X.BATCH_SIZE", 4]
    train_until_interrupted("stopped", seed=-1, opts=opts)
    run = train("stopped", seed=-1, opts=opts)
    reference = train("reference", seed=read_metrics(run)["seed"], opts=opts)
    assert np.array_equal(read_logits(run), read_logits(reference))


def test_resume_continues_the_run_in_another_directory(train, train_until_interrupted):
    opts = ["TEST.FINAL_MODEL", "best_val"]
    run = train("moved", "--resume", train_until_interrupted("stopped", opts=opts), opts=opts)
    assert np.array_equal(read_logits(run), read_logits(train("reference", opts=opts)))


def test_a_killed_process_resumes_to_the_uninterrupted_result(
    train, make_train_arguments, tmp_path
):
    opts = ["OPTIM.MAX_EPOCH", 40, "TRAIN.CHECKPOINT_FREQ", 2]
    command = [sys.executable, "-m", "aptune", "train", *make_train_arguments("killed", opts=opts)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while not (tmp_path / "killed/prompt_learner/model.pth.tar-4").exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    assert not (tmp_path / "killed/metrics.json").exists()
    resumed, reference = (train(name, opts=opts[:2]) for name in ("killed", "reference"))
    assert np.array_equal(read_logits(resumed), read_logits(reference))


def test_eval_only_repeats_the_result_without_reading_the_shots(train, get_first_image):
    trained = train("trained")
    for split in ("train", "val"):
        get_first_image(split).write_bytes(b"not an image")
    repeated = train("repeated", "--eval-only", "--model-dir", trained, "--load-epoch", 4)
    assert np.array_equal(read_logits(repeated), read_logits(trained))


def test_a_block_trained_on_base_classes_is_tested_on_new_ones(train):
    base = train("base", opts=["DATASET.SUBSAMPLE_CLASSES", "base"])
    flags = ["--eval-only", "--model-dir", base]
    new = train("new", *flags, opts=["DATASET.SUBSAMPLE_CLASSES", "new"])
    assert (read_metrics(new)["classnames"], read_logits(new).shape) == (["two", "three"], (8, 2))


def test_an_unfinished_run_is_not_taken_for_a_trained_model(
    train_until_interrupted, make_train_arguments, run_failing_command
):
    arguments = make_train_arguments(
        "eval", "--eval-only", "--model-dir", train_until_interrupted("stopped")
    )
    assert "stopped after epoch 2" in run_failing_command("train", *arguments)


def test_the_log_satisfies_coops_old_and_new_parsers_after_resuming(train, train_until_interrupted):
    train_until_interrupted("run")
    run = train("run", opts=["TEST.PER_CLASS_RESULT", True, "TEST.COMPUTE_CMAT", True])
    lines = (run / "log.txt").read_text().splitlines()
    for marker in ("Finish training", "Finished training", "=> result"):
        matches = re.findall(r"\* accuracy: ([.\deE+-]+)%", "\n".join(lines[lines.index(marker) :]))
        assert matches == [f"{read_metrics(run)['accuracy']:.1f}"]
    pair = r" [\d.]+ \([\d.]+\) "
    step_pattern = (
        rf"epoch \[1/4\] batch \[2/2\] time{pair}data{pair}loss{pair}acc{pair}lr 1.0000e-05 eta .*"
    )
    assert any(re.fullmatch(step_pattern, line) for line in lines)
    assert any("pre-norm" in line and "2 stored views" in line for line in lines)
    assert sum(line.startswith("* class:") for line in lines) == 4
    assert torch.load(run / "cmat.pt").sum(1).tolist() == pytest.approx([1] * 4)


def test_the_run_directory_holds_the_result_and_coops_checkpoints(train):
    run = train("run", opts=["TRAIN.CHECKPOINT_FREQ", 3])
    metrics, directory = read_metrics(run), run / "prompt_learner"
    rows = [json.loads(line) for line in (run / "predictions.jsonl").read_text().splitlines()]
    assert sum(row["label"] == row["prediction"] for row in rows) == metrics["correct"]
    assert rows[0]["path"].startswith("caltech-101/")
    top = torch.from_numpy(read_logits(run)).softmax(1).amax(1).tolist()
    assert [row["confidence"] for row in rows] == pytest.approx(top, abs=1e-5)
    assert (metrics["format"], metrics["total"], metrics["shots"]) == (1, 16, 4)
    sample = json.loads((run / "samples/evidence.jsonl").read_text().splitlines()[0])
    assert (len(sample["attention"]), len(sample["votes"])) == (50, 100)
    assert (run / f"samples/{sample['index']}.jpg").is_file()
    assert "MAX_EPOCH: 4" in (run / "config.yaml").read_text()
    names = sorted(path.name for path in directory.iterdir())
    assert names == ["checkpoint", "model.pth.tar-3", "model.pth.tar-4"]
    assert (directory / "checkpoint").read_text() == "model.pth.tar-4\n"
    checkpoint = torch.load(directory / "model.pth.tar-4", weights_only=True)
    assert {"state_dict", "epoch", "optimizer", "scheduler", "val_result"} < set(checkpoint)


def test_a_rerun_keeps_permanent_checkpoints_and_deletes_temporary_ones(
    train, train_until_interrupted
):
    train_until_interrupted("run")
    train("run", opts=["TRAIN.CHECKPOINT_FREQ", 3])
    names = sorted(path.name[-1] for path in train("run").glob("prompt_learner/model*"))
    assert names == ["3", "4"]


def test_a_run_keeps_its_identity_after_its_data_has_moved(train, root, tmp_path):
    before = read_metrics(train("run"))
    moved = shutil.move(str(root), str(tmp_path / "elsewhere"))
    assert read_metrics(train("run", "--root", moved)) == before


def test_a_class_with_too_few_images_is_kept_whole_and_logged(train, edit_split, capsys):
    edit_split(lambda split: split.update(train=split["train"][3:]))
    train("run")
    assert "fewer than 4 images are kept whole: zero (1)" in capsys.readouterr().out


def test_a_subclass_can_override_dassls_hooks(train):
    calls = []

    @TRAINER_REGISTRY.register()
    class Smoothed(APT):
        def forward_backward(self, batch):
            image, label, _ = self.parse_batch_train(batch)
            loss = F.cross_entropy(self.model(image), label, label_smoothing=0.1)
            self.model_backward_and_update(loss)
            self.update_lr()
            self.write_scalar("loss", loss.item())
            calls.append((self.epoch, self.batch_idx, self.get_current_lr()))
            return {"loss": loss.item()}

        def model_inference(self, input):
            return super().model_inference(input) * 0

    assert not read_logits(train("run", trainer="Smoothed")).any()
    assert calls[:3] == [(0, 0, 1e-5), (0, 1, 1e-5), (1, 0, 1e-3)]

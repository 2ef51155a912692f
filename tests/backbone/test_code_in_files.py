"""Every loader rejects a file that contains code, without executing it."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
lazy from transformers import AutoConfig, AutoTokenizer

from aptune import Classifier
from aptune.cli import main
from aptune.errors import AptuneError
from aptune.text.settings import TextSettings

pytestmark = pytest.mark.slow

RUNS = Path(__file__).parents[1] / "format1"
REJECTION_MESSAGE = "holds more than tensors and plain values, so it was not loaded: it refers to"


@pytest.fixture
def payload(tmp_path, monkeypatch):
    """An object that creates a directory when unpickled. The test runs in a copy of `RUNS`."""
    marker = tmp_path / "ran"

    class DirectoryPayload:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    monkeypatch.chdir(shutil.copytree(RUNS, tmp_path / "runs"))
    yield DirectoryPayload()
    assert not marker.exists()


def inject_payload(payload, run):
    for path in Path(run).glob("prompt_learner/model*"):
        torch.save({**torch.load(path), "scheduler": payload}, path)


def test_unrestricted_load_executes_the_payload(payload, tmp_path):
    inject_payload(payload, "finished/seed1")
    torch.load("finished/seed1/prompt_learner/model-best.pth.tar", weights_only=False)
    (tmp_path / "ran").rmdir()


TRAIN = "train --seed 1 --config-file unfinished/seed1/config.yaml"
TRAIN_NEW = f"{TRAIN} --output-dir new"
BEST_CHECKPOINT = "finished/seed1/prompt_learner/model-best.pth.tar"


@pytest.mark.parametrize(
    "command",
    [
        TRAIN,
        f"{TRAIN_NEW} --resume unfinished/seed1",
        f"{TRAIN_NEW} --eval-only --model-dir finished/seed1",
        f"{TRAIN_NEW} --eval-only --model-dir finished/seed1 --load-epoch 6",
        f"{TRAIN_NEW} MODEL.INIT_WEIGHTS {BEST_CHECKPOINT}",
        f"{TRAIN_NEW} --backbone {BEST_CHECKPOINT}",
        f"{TRAIN_NEW} --backbone ViT-B-32:{BEST_CHECKPOINT}",
        "predict fitted/seed1 others",
        "ood finished/seed1 --against others",
    ],
)
def test_every_command_rejects_the_checkpoint(payload, run_failing_command, command):
    for run in ("finished", "unfinished", "fitted"):
        inject_payload(payload, f"{run}/seed1")
    assert REJECTION_MESSAGE in run_failing_command(*command.split())


def test_python_api_rejects_the_checkpoint(payload):
    inject_payload(payload, "fitted/seed1")
    with pytest.raises(AptuneError, match=REJECTION_MESSAGE):
        Classifier.load("fitted/seed1")


@pytest.mark.parametrize("name", ["logits.npy", "mc_logits.npy"])
def test_report_rejects_pickled_logits(payload, run_failing_command, name):
    np.save(f"evaluated/seed1/{name}", np.array([payload]))
    assert f"{name} is damaged" in run_failing_command("report", "evaluated")


def test_predict_rejects_python_tags_in_the_config(payload, run_failing_command, tmp_path):
    Path("fitted/seed1/config.yaml").write_text(
        f"A: !!python/object/apply:os.mkdir [{tmp_path}/ran]"
    )
    assert "not valid YAML" in run_failing_command("predict", "fitted/seed1", "others")


@pytest.fixture
def text_arguments():
    labels = ("apple", "horse", "truck", "piano", "storm", "hammer", "jacket")
    rows = (f"{number} {word}s,{word}\n" for word in labels for number in range(2, 9))
    Path("texts.csv").write_text("text,label\n" + "".join(rows))
    return ["text", "run", "texts.csv", "--ways", 2, "--seeds", 1, "--episodes", 2]


def test_text_run_rejects_the_checkpoint(payload, run_failing_command, text_arguments):
    arguments = [*text_arguments, "--epochs", 1, "--epoch-episodes", 1, "--val-episodes", 1]
    assert main([str(argument) for argument in arguments]) == 0
    (metrics,) = Path("output").rglob("metrics.json")
    metrics.unlink()
    inject_payload(payload, metrics.parent)
    assert REJECTION_MESSAGE in run_failing_command(*arguments)


def test_text_run_rejects_the_encoder_weights(payload, run_failing_command, text_arguments):
    for component in (AutoConfig, AutoTokenizer):
        component.from_pretrained(TextSettings.encoder).save_pretrained("encoder")
    torch.save({"weight": payload}, "encoder/pytorch_model.bin")
    assert "could not load the encoder" in run_failing_command(
        *text_arguments, "--encoder", "encoder"
    )

"""Checkpoints as CoOp's own code writes them."""

import numpy as np
import open_clip
import pytest
import torch

from tests.support.runs import read_logits

pytestmark = pytest.mark.slow

DIGITS = ["zero", "one", "two", "three"]


@pytest.fixture
def convert_checkpoint(backbone, tmp_path):
    """Return a function that rewrites a run's checkpoint, and gives the flags that load it.

    The copy is in fp16, with CoOp's buffers and a pickled scheduler.
    """

    def rewrite(run, order=(0, 1, 2, 3), embedding=backbone.prompt_tower.token_embedding):
        state = torch.load(run / "prompt_learner/model.pth.tar-4")["state_dict"]
        if state["ctx"].ndim == 3:
            state["ctx"] = state["ctx"][list(order)]
        embedded = embedding[
            open_clip.tokenize([f"{'X ' * 16}{DIGITS[label]}." for label in order])
        ]
        state.update(token_prefix=embedded[:, :1], token_suffix=embedded[:, 17:])
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], 0.1, 0.9)
        content = {
            "state_dict": {name: value.half() for name, value in state.items()},
            "epoch": 50,
            "optimizer": optimizer.state_dict(),
            "scheduler": {"successor": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50)},
            "val_result": np.float64(1),
        }
        directory = tmp_path / "original"
        (directory / "prompt_learner").mkdir(parents=True, exist_ok=True)
        torch.save(content, directory / "prompt_learner/model.pth.tar-50")
        return "--eval-only", "--model-dir", directory, "--load-epoch", 50

    return rewrite


@pytest.mark.parametrize(
    ("trainer", "opts"), [("CoOp", []), ("CoOp", ["TRAINER.COOP.CSC", True]), ("CoCoOp", [])]
)
def test_an_original_checkpoint_gives_the_same_logits(train, convert_checkpoint, trainer, opts):
    run = train("run", trainer=trainer, opts=opts)
    reloaded = train("reloaded", *convert_checkpoint(run, (2, 0, 3, 1)), trainer=trainer, opts=opts)
    np.testing.assert_allclose(read_logits(reloaded), read_logits(run), atol=0.3)


def test_an_incompatible_checkpoint_is_refused(
    train, make_train_arguments, run_failing_command, convert_checkpoint, backbone
):
    class_specific = ["TRAINER.COOP.CSC", True]
    run = train("run", trainer="CoOp", opts=class_specific)

    def get_eval_error(flags, trainer="CoOp", opts=class_specific):
        return run_failing_command(
            "train", *make_train_arguments("out", *flags, trainer=trainer, opts=opts)
        )

    assert "not a checkpoint of CoCoOp" in get_eval_error(convert_checkpoint(run), "CoCoOp")
    assert "ctx is [4, 16, 512] there and [16, 512] here" in get_eval_error(
        convert_checkpoint(run), opts=[]
    )
    assert "for other classes" in get_eval_error(convert_checkpoint(run, (0, 1)))
    assert "another backbone" in get_eval_error(
        convert_checkpoint(run, embedding=-backbone.prompt_tower.token_embedding)
    )

"""Operations that would synchronize a training step with a GPU, detected on a CPU."""

import re

import pytest
import torch
from torch.overrides import TorchFunctionMode

from aptune.engine import loop
from aptune.trainers import BankTrainer

HOST_READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__index__"}
DATA_DEPENDENT_SHAPES = {"nonzero", "unique", "masked_select", "bincount"}
HOST_CONSTRUCTORS = {"tensor", "as_tensor", "new_tensor"}


class SyncRecorder(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        if name in HOST_READS | DATA_DEPENDENT_SHAPES | HOST_CONSTRUCTORS:
            self.operations.append(name)
        elif name in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else [args[1]]
            self.operations += [
                "mask" for index in indices if getattr(index, "dtype", None) == torch.bool
            ]
        return function(*args, **(kwargs or {}))


def test_recorder_detects_host_reads_and_boolean_indexing():
    values = torch.ones(2)
    with SyncRecorder() as recorder:
        float(values[values > 0].sum())
    assert recorder.operations[-1] == "__float__"
    assert "mask" in recorder.operations


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["APT", "APA", "CoOp", "CoCoOp", "LinearProbe", "VPT"])
def test_training_step_does_not_synchronize(train, trainer, monkeypatch):
    recorders, forward_backward = [], BankTrainer.forward_backward

    def record_step(self, batch):
        recorders.append(SyncRecorder())
        with recorders[-1]:
            return forward_backward(self, batch)

    monkeypatch.setattr(BankTrainer, "forward_backward", record_step)
    # In bf16 a CPU prunes APT's backward pass, which a GPU does not.
    opts = ["APTUNE.PRECISION", "fp32", "OPTIM.MAX_EPOCH", 1, "DATASET.NUM_SHOTS", 1]
    opts += ["APTUNE.VIEWS", 1, "APTUNE.VAL_SHOTS", 0, "TEST.NO_TEST", True]
    train("run", trainer=trainer, opts=opts)
    assert [recorder.operations for recorder in recorders] == [[]]


@pytest.mark.slow
def test_deferred_loss_reads_change_neither_log_nor_logits(train, monkeypatch):
    def run_training(name):
        opts = ["DATALOADER.TRAIN_X.BATCH_SIZE", 4, "TRAIN.PRINT_FREQ", 1]
        run = train(name, trainer="LinearProbe", opts=opts)
        steps = re.findall(r"(epoch \[.*) time .* (loss .*) eta", (run / "log.txt").read_text())
        return steps, (run / "logits.npy").read_bytes()

    immediate = run_training("immediate")
    monkeypatch.setitem(loop.STEPS_PER_SYNC, "cpu", 3)
    assert run_training("deferred") == immediate
    assert len(immediate[0]) == 16

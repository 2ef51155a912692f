import sys
from types import ModuleType

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler
from torch.serialization import get_safe_globals

from aptune.backbone.tensor_files import load_tensors


@pytest.mark.parametrize("optimizer_class", [torch.optim.SGD, torch.optim.Adam])
def test_dassl_checkpoint_loads_without_dassl(tmp_path, monkeypatch, optimizer_class):
    parameter = torch.nn.Parameter(torch.ones(3))
    optimizer = optimizer_class([parameter], 0.1)
    parameter.sum().backward()
    optimizer.step()
    optimizer.state[parameter]["momentum_buffer"] = torch.ones(3)
    module = ModuleType("dassl.optim.lr_scheduler")
    module.Warmup = type("Warmup", (), {"__module__": module.__name__})
    warmup = module.Warmup()
    warmup.successor = lr_scheduler.MultiStepLR(optimizer, [2, 4])
    checkpoint = {
        "state_dict": {"ctx": parameter.detach()},
        "epoch": 5,
        "scheduler": {"successor": warmup},
        "val_result": np.float64(1),
    }
    with monkeypatch.context() as patch:
        for name in ("dassl", "dassl.optim", module.__name__):
            patch.setitem(sys.modules, name, module)
        torch.save(checkpoint, tmp_path / "model.pth.tar-5")
    safe_globals = set(get_safe_globals())

    loaded = load_tensors(tmp_path / "model.pth.tar-5")

    assert torch.equal(loaded["state_dict"]["ctx"], parameter)
    assert loaded["epoch"] == 5
    assert set(get_safe_globals()) == safe_globals

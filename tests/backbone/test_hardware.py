import pytest
import torch

from aptune.backbone.hardware import Hardware


@pytest.mark.parametrize(("capability", "precision"), [((7, 5), "fp16"), ((9, 0), "bf16")])
def test_auto_precision_follows_compute_capability(monkeypatch, capability, precision):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    assert Hardware.from_preferences() == Hardware(torch.device("cuda"), precision)
    assert Hardware.from_preferences(use_cuda=False).device.type == "cpu"

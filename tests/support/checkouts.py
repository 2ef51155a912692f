"""Helpers for tests that run `aptune host` in a checkout."""

import math
import re
import warnings

import torch


def save_torchscript(state_dict, path):
    """Write an archive shaped like OpenAI's: weights, a size buffer and a causal mask attribute."""
    model = torch.nn.Module()
    for key, value in {**state_dict, "input_resolution": torch.tensor(224)}.items():
        *parents, name = key.split(".")
        module = model
        for parent in parents:
            if not hasattr(module, parent):
                module.add_module(parent, torch.nn.Module())
            module = getattr(module, parent)
        module.register_buffer(name, value)
    module.attn_mask = model.attn_mask = torch.ones(2, 2)
    with warnings.catch_warnings(action="ignore"):  # TorchScript is no longer public or supported
        torch.jit._script.script(model).save(str(path))
    return path


def compute_learning_rate(epoch, base_rate, max_epoch, warmup_epochs=1):
    """Return CoOp's rate at the zero-based `epoch`: a constant warm-up, then a cosine decay."""
    if epoch < warmup_epochs:
        return 1e-5
    return base_rate * (1 + math.cos(math.pi * (epoch - warmup_epochs) / max_epoch)) / 2


def parse_learning_rates(log):
    """Return the rate on each of Dassl's progress lines. An epoch's last line has the next rate."""
    return [float(rate) for rate in re.findall(r"^epoch \[.* lr (\S+) ", log, re.MULTILINE)]

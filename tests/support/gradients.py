"""The gradient of a method's loss, for comparing two implementations."""

import torch
import torch.nn.functional as F


def compute_gradient(model, logits):
    """Return the flattened gradient of the cross-entropy, with image i labeled as class i."""
    loss = F.cross_entropy(logits, torch.arange(len(logits)))
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))])

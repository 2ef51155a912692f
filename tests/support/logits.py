"""Synthetic logits with a known temperature."""

import numpy as np


def simulate_logits(image_count, temperature=1.0, seed=0, logit_std=4, class_count=10):
    """Return logits and labels. The logits are calibrated once divided by `temperature`."""
    rng = np.random.default_rng(seed)
    logits = logit_std * rng.normal(size=(image_count, class_count))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    return (logits * temperature).astype(np.float32), labels

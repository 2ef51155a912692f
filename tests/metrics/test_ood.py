import numpy as np
import pytest
import torch
from torchmetrics.functional.classification import binary_auroc

from aptune.metrics.ood import compute_ood_metrics


def test_auroc_and_the_false_positive_rate():
    positive, negative = np.arange(1.0, 21), np.array([0, 1, 1.5, 2, 30])
    actual = compute_ood_metrics("top_probability", positive, negative)
    scores, is_positive = torch.tensor([*positive, *negative]) / 30, torch.arange(25) < 20
    assert actual["auroc"] == pytest.approx(100 * float(binary_auroc(scores, is_positive)))
    assert actual["fpr95"] == pytest.approx(40)  # 19 of 20 positives and 2 of 5 negatives reach 2
    assert compute_ood_metrics("entropy", -positive, -negative) == actual

import numpy as np
import pytest
from sklearn.metrics import f1_score

from aptune.metrics.predictions import Predictions


@pytest.mark.parametrize("seed", range(5))
def test_macro_f1_matches_scikit_learn_over_present_classes(seed):
    rng = np.random.default_rng(seed)
    logits, labels = rng.normal(size=(30, 9)), rng.integers(1, 8, 30)
    expected = f1_score(labels, logits.argmax(1), labels=np.unique(labels), average="macro")
    assert Predictions(logits, labels).metrics["macro_f1"] == pytest.approx(100 * expected)

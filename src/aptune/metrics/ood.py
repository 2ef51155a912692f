"""Metrics of out-of-distribution (OOD) detection."""

import numpy as np
lazy from sklearn.metrics import auc, roc_curve

#: Each score's title, and whether a high value indicates an in-distribution image.
SCORES = {
    "entropy": ("Entropy", False),
    "mutual_information": ("Mutual information", False),
    "top_probability": ("Top probability", True),
    "mcm": ("MCM", True),
    "text_cosine": ("Top cosine to a class text", True),
    "shot_cosine": ("Top cosine to a training shot", True),
}


def compute_ood_metrics(name: str, positive: np.ndarray, negative: np.ndarray) -> dict[str, float]:
    """Return AUROC and FPR at 95% TPR, in percent. `positive` are the in-distribution scores."""
    scores = np.concatenate([positive, negative]) * (1 if SCORES[name][1] else -1)
    fpr, tpr, _ = roc_curve(np.arange(len(scores)) < len(positive), scores, drop_intermediate=False)
    return {"auroc": 100 * float(auc(fpr, tpr)), "fpr95": 100 * float(fpr[tpr >= 0.95][0])}

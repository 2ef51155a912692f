"""The APT paper's appendix: the variance of CLIP's features within and between classes."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.collections import LineCollection
from sklearn.manifold import TSNE
from tabulate import tabulate

from aptune.compare.plotting import create_axes, format_label, save_figure, use_plot_style

_TITLES = {
    "image_intra": "Image features, within a class",
    "image_inter": "Image features, between classes",
    "text_plain": "Plain prompts, between classes",
    "text_descriptive": "Descriptive prompts, between classes",
}
_MAX_LABELED_CLASSES = 30


def compute_class_means(features: np.ndarray, counts: Sequence[int]) -> np.ndarray:
    """Return unit-length means (C, D) of `features`, which has `counts[c]` rows of class c."""
    sums = np.add.reduceat(features, np.cumsum([0, *counts[:-1]]))
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def compute_variances(
    image_features: np.ndarray, labels: np.ndarray, text_features: Mapping[str, np.ndarray]
) -> dict[str, float]:
    """Return the mean variances per dimension of unit-length features. Classes weigh equally."""
    groups = [image_features[labels == label] for label in np.unique(labels)]
    return {
        "image_intra": float(np.mean([group.var(0).mean() for group in groups])),
        "image_inter": float(np.stack([group.mean(0) for group in groups]).var(0).mean()),
        **{f"text_{kind}": float(text.var(0).mean()) for kind, text in text_features.items()},
    }


def format_variance_table(variances: Mapping[str, float]) -> str:
    rows = [(_TITLES[name], 1000 * value) for name, value in variances.items()]
    return tabulate(rows, ["", "variance x 1000"], floatfmt=".3f")


def save_tsne(features: Mapping[str, np.ndarray], names: Sequence[str], directory: Path) -> None:
    """Plot one t-SNE of each kind of prompt's `features`, with a line joining each class."""
    tsne = TSNE(perplexity=min(30, max(1, len(names) / 4)), init="pca", random_state=0)
    points = np.split(tsne.fit_transform(np.concatenate(list(features.values()))), len(features))
    with use_plot_style():
        figure, axes = create_axes(6.4, 6.0)
        axes.add_collection(LineCollection(list(np.stack(points, 1)), colors="0.8", zorder=1))
        for kind, xy, marker in zip(features, points, "o^"):
            axes.scatter(xy[:, 0], xy[:, 1], s=22, marker=marker, label=f"{kind} prompts", zorder=2)
        if len(names) <= _MAX_LABELED_CLASSES:
            for name, point in zip(names, points[0]):
                axes.annotate(format_label(name), point, (4, 4), textcoords="offset points", size=8)
        axes.set(title="t-SNE of the text features", xticks=[], yticks=[])
        axes.margins(0.1)
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncol=2)
        save_figure(figure, directory / "tsne")

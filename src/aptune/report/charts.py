"""Plots of one run's probabilities and test images."""

import io
from collections import Counter
from collections.abc import Mapping, Sequence
from textwrap import fill

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter
from PIL import Image
from scipy.ndimage import gaussian_filter1d

from aptune.compare import plotting
from aptune.compare.plotting import BLUE, GRAY, ORANGE, create_axes, create_figure, format_label
from aptune.metrics.predictions import Predictions, Sample
from aptune.metrics.scores import Bins, Scores, compute_risks
from aptune.report.overlay import draw_overlay, reshape_patch_grid

_MAX_SCATTER_POINTS = 3000
_MAX_LABELED_BINS = 20
_CURVE_POINTS = 500
_MAX_BARS = 4
_IMAGE_INCHES = 2.0


def plot_reliability(bins: Bins, title: str, x_label: str = "Confidence") -> Figure:
    """Plot the accuracy in each bin, above its image count."""
    figure = create_figure()
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(3, 1.1))
    is_used, bin_widths = bins.counts > 0, np.diff(bins.edges)
    centers, widths = (bins.edges[:-1] + bin_widths / 2)[is_used], 0.92 * bin_widths[is_used]
    accuracy, gap = bins.accuracy[is_used], (bins.confidence - bins.accuracy)[is_used]
    top.bar(centers, accuracy, widths, color=BLUE, label="Accuracy")
    style = {"facecolor": f"{ORANGE}33", "edgecolor": ORANGE, "hatch": "////", "linewidth": 0.6}
    top.bar(centers, gap, widths, accuracy, label="Gap to confidence", **style)
    top.plot([0, 1], [0, 1], color=GRAY, linestyle="--", linewidth=1)
    top.set(ylim=(0, 1.2), yticks=np.linspace(0, 1, 6), xlim=(0, 1), ylabel="Accuracy")
    top.set_title(f"{title}\nECE {100 * bins.error:.2f}% over {len(bin_widths)} bins")
    top.legend(loc="upper left", ncol=2, borderaxespad=0, columnspacing=1, handlelength=1.2)
    bars = bottom.bar(centers, bins.counts[is_used], widths, color=GRAY, log=True)
    if len(bin_widths) <= _MAX_LABELED_BINS:
        bottom.bar_label(bars, fontsize=7, padding=1)
    bottom.set(xlabel=x_label, ylabel="Images", ylim=(0.5, 8 * bins.counts.max()))
    bottom.yaxis.set(major_formatter="{x:,.0f}", minor_formatter=NullFormatter())
    return figure


def plot_entropy(groups: Mapping[str, tuple[np.ndarray, np.ndarray]], title: str) -> Figure:
    """Plot two named groups of (confidence, entropy), with their marginal densities."""
    figure = create_figure()
    ratios = {"width_ratios": (5, 1), "height_ratios": (1, 5)}
    grid = figure.subplots(2, 2, sharex="col", sharey="row", gridspec_kw=ratios)
    (top, corner), (axes, right) = grid
    x_max = 1.05 * max(float(entropy.max(initial=0.01)) for _, entropy in groups.values())
    for (name, (confidence, entropy)), color, marker in zip(groups.items(), (BLUE, ORANGE), "ox"):
        indices = np.random.default_rng(0).permutation(len(entropy))[:_MAX_SCATTER_POINTS]
        style = {"color": color, "marker": marker, "alpha": 0.5, "linewidths": 0.7, "s": 9}
        label = f"{format_label(name)} ({len(entropy):,})"
        axes.scatter(entropy[indices], confidence[indices], label=label, rasterized=True, **style)
        if len(entropy):
            top.fill_between(*_estimate_density(entropy, x_max), color=color, alpha=0.45)
            right.fill_betweenx(*_estimate_density(confidence, 1.0), color=color, alpha=0.45)
    axes.set(xlabel="Entropy (nats)", xlim=(-x_max / 50, x_max))
    axes.set(ylabel="Confidence", ylim=(0, 1.02))
    axes.legend(loc="lower left", markerscale=1.8, handletextpad=0.1, borderaxespad=0.2)
    top.set_title(plotting.escape_plot_text(fill(title, 44)))
    for margin in (top, right, corner):
        margin.set_axis_off()
    return figure


def _estimate_density(values: np.ndarray, maximum: float) -> tuple[np.ndarray, np.ndarray]:
    """Return a smoothed histogram with a peak of 1, since one group is often far narrower."""
    counts, edges = np.histogram(np.minimum(values, maximum), 200, (0, maximum))
    density = gaussian_filter1d(counts.astype(float), 5, mode="reflect")
    return (edges[:-1] + edges[1:]) / 2, density / density.max()


def plot_risk_coverage(variants: Mapping[str, Scores]) -> Figure:
    figure, axes = create_axes()
    for (name, scores), style in zip(variants.items(), ("-", "--", ":", "-.")):
        risk = 100 * compute_risks(scores.confidence, scores.is_correct)
        indices = np.unique(np.linspace(0, len(risk) - 1, _CURVE_POINTS).astype(int))
        label = f"{name}: area {risk.mean():.2f}%"
        axes.plot(100 * (indices + 1) / len(risk), risk[indices], style, label=label)
    axes.set(title="Risk against coverage", xlim=(0, 100), ylim=(0, None))
    axes.set(xlabel="Coverage, most confident first (%)", ylabel="Error rate (%)")
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left")
    return figure


def plot_confusions(pairs: Sequence[tuple[str, str, int]]) -> Figure:
    """Plot a bar for each (true class, predicted class, count)."""
    figure, axes = create_axes(height=0.9 + 0.41 * max(len(pairs), 2))
    bars = axes.barh(range(len(pairs)), [count for *_, count in pairs], 0.36, color=ORANGE)
    axes.bar_label(bars, padding=3)
    for row, (true, predicted, _) in enumerate(pairs):
        text = f"{plotting.truncate_label(true)} → {plotting.truncate_label(predicted)}"
        label, font_size = f" {plotting.escape_plot_text(text)}", min(9.0, 440 / len(text))
        axes.text(0, row - 0.22, label, va="bottom", size=font_size, in_layout=False)
    axes.set(title="Most confused: true → predicted", xlabel="Images", yticks=[])
    axes.set_ylim(len(pairs) - 0.5, -0.8)
    axes.margins(x=0.1)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def plot_histograms(groups: Mapping[str, np.ndarray], x_label: str) -> Figure:
    figure, axes = create_axes()
    edges = np.histogram_bin_edges(np.concatenate(list(groups.values())), 50).tolist()
    for (name, values), color in zip(groups.items(), (BLUE, ORANGE)):
        percents = 100 * np.histogram(values, edges)[0] / len(values)
        axes.stairs(percents, edges, fill=True, color=color, alpha=0.55, label=format_label(name))
    axes.set(title="The best score", xlabel=x_label, ylabel="Share of the group (%)")
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.margins(y=0.25)
    axes.legend(loc="upper left")
    return figure


def plot_sample(sample: Sample, predictions: Predictions, classnames: Sequence[str]) -> Figure:
    """Plot a test image, with the model's attention and the votes of its dropout passes."""
    votes, label = sample.evidence.get("votes"), predictions.labels[sample.index]
    # Coordinates are in inches: automatic layout would double the cost of a report.
    image_bottom = 1.4 if votes else 0.05
    width, height = 4.2, image_bottom + _IMAGE_INCHES + 0.55
    figure = Figure(figsize=(width, height))

    def add_axes(x: float, y: float, dx: float, dy: float) -> Axes:
        return figure.add_axes((x / width, y / height, dx / width, dy / height))

    true, predicted = classnames[label], classnames[predictions.predicted[sample.index]]
    confidence = predictions.confidence[sample.index]
    title = f"True: {format_label(true)}\nPredicted: {format_label(predicted)} ({confidence:.1%})"
    true_length, predicted_length = (len(plotting.truncate_label(n)) for n in (true, predicted))
    font_size = min(10.0, 500 / max(true_length + 6, predicted_length + 20))
    figure.text(
        0.05 / width, 1 - 0.48 / height, title, size=font_size, va="bottom", linespacing=1.4
    )
    image = Image.open(io.BytesIO(sample.thumbnail))
    grid = reshape_patch_grid(sample.evidence.get("attention", ()))
    panels = [np.asarray(image)] + ([] if grid is None else [draw_overlay(image, grid)])
    for left, pixels in zip((0.05, 0.15 + _IMAGE_INCHES), panels):
        axes = add_axes(left, image_bottom, _IMAGE_INCHES, _IMAGE_INCHES)
        axes.imshow(pixels, interpolation="none")
        axes.set_axis_off()
    if votes:
        _draw_votes(add_axes(0.05, 0.45, 4.0, 0.85), Counter(map(int, votes)), classnames, label)
    return figure


def _draw_votes(axes: Axes, votes: Counter[int], classnames: Sequence[str], label: int) -> None:
    bars = [(classnames[c], n, BLUE if c == label else ORANGE) for c, n in votes.most_common()]
    if len(bars) > _MAX_BARS:
        rest = bars[_MAX_BARS - 1 :]
        bars[_MAX_BARS - 1 :] = [(f"{len(rest)} other classes", sum(n for _, n, _ in rest), GRAY)]
    for row, (name, count, color) in enumerate(bars):
        axes.barh(row, count, color=color, alpha=0.35)
        axes.text(0, row, f" {format_label(name)}: {count}", va="center", size=9, in_layout=False)
    axes.set(xlim=(0, votes.total()), ylim=(_MAX_BARS - 0.5, -0.5), yticks=[])
    axes.set_xlabel(f"Votes in {votes.total()} dropout passes")

"""One run's section of the page."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from aptune.metrics.assessment import COLUMNS, VARIANTS, Assessment
from aptune.metrics.ood import SCORES
from aptune.metrics.predictions import Predictions, Sample
from aptune.metrics.scores import compute_bins
from aptune.report import charts
from aptune.report.parts import Block, PlotSaver, Section, Table
from aptune.runs.directory import RunDirectory

_MAX_CONFUSED_PAIRS = 8
_SAMPLE_TITLES = ("Most confident errors", "Most confident correct predictions", "Least confident")


def build_run_section(title: str, directory: RunDirectory, save: PlotSaver) -> Section:
    assessment, metrics = directory.read_assessment(), directory.read_metrics() or {}
    classnames = metrics["classnames"]
    blocks = [
        _build_calibration(assessment, metrics.get("measured_with", {}).get("mc_passes", 0), save),
        _build_errors(assessment, classnames, save),
        *_build_samples(assessment.predictions, directory.read_samples(), classnames, save),
        *(_build_ood(result, metrics["dataset"], save) for result in directory.read_ood_results()),
    ]
    text = f"{metrics['total']:,} {metrics['split']} images of {len(classnames):,} classes."
    return Section(title, text, blocks)


def _build_calibration(assessment: Assessment, mc_passes: int, save: PlotSaver) -> Block:
    metrics, calibration = assessment.metrics, assessment.calibration
    text = "Raw probabilities are the softmax of one pass."
    if mc_passes:
        text += f" MC dropout averages {mc_passes} passes."
    if calibration.temperature:
        text += f" Scaling divides the logits by {calibration.temperature:.2f},"
        text += f" fitted on {calibration.images:,} validation shots."
    if calibration.coverage:
        text += f" Conformal sets for a coverage of {100 * calibration.coverage:g}% contain the"
        text += f" true class for {metrics['conformal_coverage']:.2f}% of the images,"
        text += f" with {metrics['conformal_set_size']:.2f} classes on average."
    plots = []
    for prefix, scores in assessment.variants.items():
        name = VARIANTS[prefix]
        bins = compute_bins(scores.confidence, scores.is_correct, assessment.bins)
        figure = charts.plot_reliability(bins, f"Reliability: {name}")
        caption = f"Reliability, {name}. Bars that reach the diagonal are calibrated."
        plots.append(save(figure, f"reliability {name}", caption))
    x_label = "1 - entropy / largest entropy"
    figure = charts.plot_reliability(assessment.paper_bins, "The APT paper's confidence", x_label)
    caption = "Reliability by the APT paper's confidence, which is not a probability."
    plots.append(save(figure, "reliability paper", caption))
    table = Table(["Probabilities", *COLUMNS.values()], assessment.format_rows())
    return Block("Calibration", text, table, plots)


def _build_errors(assessment: Assessment, classnames: Sequence[str], save: PlotSaver) -> Block:
    scores, predictions = assessment.paper_scores, assessment.predictions
    masks = {"correct": scores.is_correct, "incorrect": ~scores.is_correct}
    groups = {name: (scores.confidence[mask], scores.entropy[mask]) for name, mask in masks.items()}
    variant = VARIANTS["mc_" if "mc_" in assessment.variants else ""]
    figure = charts.plot_entropy(groups, f"Correct and incorrect predictions: {variant}")
    caption = "Confidence against entropy. The margins show each group's density, at equal height."
    plots = [save(figure, "confidence entropy", caption)]
    variants = {VARIANTS[p]: s for p, s in assessment.variants.items() if p != "mc_scaled_"}
    caption = "The error rate if the model abstains on all but its most confident images."
    plots.append(save(charts.plot_risk_coverage(variants), "risk coverage", caption))
    is_error = ~predictions.is_correct
    counts = Counter(zip(predictions.labels[is_error], predictions.predicted[is_error]))
    most_common = counts.most_common(_MAX_CONFUSED_PAIRS)
    if pairs := [(classnames[a], classnames[b], count) for (a, b), count in most_common]:
        caption = "The most confused pairs, led by {} predicted as {} ({}).".format(*pairs[0])
        plots.append(save(charts.plot_confusions(pairs), "confused pairs", caption))
    return Block("Errors", plots=plots)


def _build_samples(
    predictions: Predictions, samples: Sequence[Sample], classnames: Sequence[str], save: PlotSaver
) -> list[Block]:
    remaining = {sample.index: sample for sample in samples}
    blocks = []
    for title, indices in zip(_SAMPLE_TITLES, predictions.group_sample_indices()):
        plots = []
        for index in (i for i in indices if i in remaining):
            label, predicted = predictions.labels[index], predictions.predicted[index]
            error = "" if label == predicted else f", predicted as {classnames[predicted]}"
            caption = f"Image {index}: {classnames[label]}{error}."
            figure = charts.plot_sample(remaining.pop(index), predictions, classnames)
            plots.append(save(figure, f"image {index}", caption))
        if plots:
            blocks.append(Block(title, plots=plots, is_dense=True))
    if blocks and any("attention" in sample.evidence for sample in samples):
        blocks[0].text = "Beside each image: the predicted class's attention, gray (low) to yellow."
    return blocks


def _build_ood(result: dict[str, Any], dataset: str, save: PlotSaver) -> Block:
    ood_name, metrics = result["against"], result["figures"]
    text = f"{result['images']['other']:,} images that belong to no class. A perfect score has an"
    text += " AUROC of 100, and accepts none of them (FPR) when it accepts 95% of the test images."
    if result["mc_passes"]:
        text += f" The probabilities are the mean of {result['mc_passes']} dropout passes."
    if result["left_out"]:
        text += f" Excluded classes: {', '.join(result['left_out'])}."
    scores = dict(zip((dataset, f"{ood_name}, OOD"), result["scores"].values()))
    pairs = {n: (np.array(s["top_probability"]), np.array(s["entropy"])) for n, s in scores.items()}
    figure = charts.plot_entropy(pairs, "In-distribution and OOD images")
    caption = f"Confidence against entropy on {dataset} and on {ood_name}."
    plots = [save(figure, f"ood {ood_name}", caption)]
    best = max(metrics, key=lambda name: metrics[name]["auroc"])
    best_scores = {name: np.array(values[best]) for name, values in scores.items()}
    figure = charts.plot_histograms(best_scores, SCORES[best][0])
    plots.append(save(figure, f"ood {ood_name} best", "The score with the highest AUROC."))
    rows = [[SCORES[name][0], *(f"{v:.2f}" for v in metrics[name].values())] for name in metrics]
    table = Table(["Score", "AUROC %", "FPR %"], rows)
    return Block(f"Out of distribution: {ood_name}", text, table, plots)

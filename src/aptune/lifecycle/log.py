"""CoOp's log format, and where its lines go."""

import io
import platform
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, redirect_stdout
from contextvars import ContextVar
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
from tabulate import tabulate
from tqdm import tqdm

from aptune import __version__
from aptune.engine.checkpoints import Checkpoint
from aptune.engine.loop import CheckpointSaved, Event, StepDone
from aptune.methods.dropout import DropoutPasses
from aptune.metrics.assessment import COLUMNS, Assessment
from aptune.metrics.predictions import Predictions
from aptune.runs.directory import MODEL_NAME
from aptune.runs.summary import LOGGED_METRICS, get_decimal_count
from aptune.runs.tee import Tee

if TYPE_CHECKING:
    from aptune.lifecycle.data import DataManager

_destination: ContextVar[Tee | None] = ContextVar("destination", default=None)


@contextmanager
def capture_stdout(hidden_prefixes: tuple[str, ...] = ()) -> Iterator[Tee]:
    """Yield a `Tee` that replaces stdout, and so logs whatever a user's trainer prints."""
    with closing(Tee(sys.stdout, hidden_prefixes)) as tee, redirect_stdout(tee):
        yield tee


@contextmanager
def redirect_log() -> Iterator[Tee]:
    """Yield a silent `Tee` for this thread's `print_log`. Replacing stdout would affect others."""
    with closing(Tee(io.StringIO())) as tee:
        token = _destination.set(tee)
        try:
            yield tee
        finally:
            _destination.reset(token)


def print_log(text: str) -> None:
    if destination := _destination.get():
        destination.write(text + "\n")
    elif sys.stderr.isatty():  # keeps clear of a progress bar
        tqdm.write(text)
    else:
        print(text)


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def format_header(flags: Mapping[str, Any], config: str, versions: str, trainer: str) -> str:
    def format_banner(title: str) -> str:
        rule = "*" * (len(title) + 6)
        return f"{rule}\n** {title} **\n{rule}"

    lines = [
        format_banner("Arguments"),
        *(f"{flag}: {value}" for flag, value in sorted(flags.items())),
        format_banner("Config"),
        config,
        "Collecting env info ...",
        "** System info **",
        f"PyTorch version: {torch.__version__}",
        f"Python version: {platform.python_version()}",
        f"aptune {__version__} {versions}",
        "",
        f"Loading trainer: {trainer}",
    ]
    return "\n".join(lines) + "\n"


def format_dataset_table(name: str, dataset: Any) -> str:
    splits = {"train_x": dataset.train_x, "val": dataset.val, "test": dataset.test}
    counts = {"classes": dataset.num_classes, **{k: len(v) for k, v in splits.items() if v}}
    return tabulate([("Dataset", name), *((f"# {k}", f"{n:,}") for k, n in counts.items())])


def format_training_notes(deviations: Sequence[str], data: DataManager) -> str:
    text = f"Deviations from the paper: {'; '.join(deviations) or 'none'}"
    shots, counts = data.settings.shots_per_class, zip(data.lab2cname.values(), data.shot_counts)
    if short := [f"{name} ({count})" for name, count in counts if 0 < count < shots]:
        text += f"\nClasses with fewer than {shots} images are kept whole: {', '.join(short)}"
    return text


def warn_uncached_views(view_count: int) -> None:
    if view_count:
        print_log(
            f"The feature cache has no room for {view_count:,} views, which will be encoded on "
            "every use: see APTUNE_CACHE and APTUNE_CACHE_GIB"
        )


class StepLog:
    """Prints every `interval`th step, each value followed by its mean over the epoch so far."""

    def __init__(self, epoch_count: int, batch_count: int, interval: int) -> None:
        self.epoch_count, self.batch_count, self.interval = epoch_count, batch_count, interval
        self.sums: Counter[str] = Counter()

    def handle_event(self, event: Event) -> None:
        if isinstance(event, CheckpointSaved):
            print_log(f"Checkpoint saved to {event.path}")
        elif isinstance(event, StepDone):
            self.add_step(event)

    def add_step(self, step: StepDone) -> None:
        if step.batch_index == 0:
            self.sums.clear()
        values = {"time": step.seconds, "data": step.data_seconds, **step.metrics}
        self.sums.update(values)
        done = step.batch_index + 1
        if done % self.interval and self.batch_count >= self.interval:
            return
        parts = [f"epoch [{step.epoch + 1}/{self.epoch_count}] batch [{done}/{self.batch_count}]"]
        for name, value in values.items():
            digits = 4 if name in step.metrics else 3
            parts.append(f"{name} {value:.{digits}f} ({self.sums[name] / done:.{digits}f})")
        remaining = (self.epoch_count - step.epoch) * self.batch_count - done
        eta = format_duration(remaining * self.sums["time"] / done)
        print_log(f"{' '.join(parts)} lr {step.lr:.4e} eta {eta}")


def format_checkpoint_info(checkpoint: Checkpoint) -> str:
    text = f'Loading weights to {MODEL_NAME} from "{checkpoint.path}" (epoch = {checkpoint.epoch})'
    if not checkpoint.identity:
        return text
    keys = ("NAME", "SUBSAMPLE_CLASSES", "NUM_SHOTS")
    name, classes, shots = (checkpoint.identity[f"DATASET.{key}"] for key in keys)
    return f"{text}\nTrained on: {name}, classes {classes}, {shots} shots"


def format_results(metrics: Mapping[str, Any]) -> str:
    """Return CoOp's result block, followed by aptune's metrics in the same format."""
    standard = (
        "=> result\n* total: {total:,}\n* correct: {correct:,}\n* accuracy: {accuracy:.1f}%\n"
        "* error: {error_rate:.1f}%\n* macro_f1: {macro_f1:.1f}%"
    ).format(**metrics)
    names = filter(metrics.__contains__, LOGGED_METRICS)
    added = (f"* {name}: {metrics[name]:.{get_decimal_count(name)}f}%" for name in names)
    return "\n".join([standard, *added])


def print_assessment(
    assessment: Assessment, passes: DropoutPasses | None = None, note: str = ""
) -> None:
    """Print the result block, then the variants of probabilities and how each was obtained."""
    metrics, calibration = assessment.metrics, assessment.calibration
    alignment = ["left", *["right"] * len(COLUMNS)]
    rows, headers = assessment.format_rows(), ["", *COLUMNS.values()]
    lines = [
        format_results(metrics),
        f"=> uncertainty, with ECE over {metrics['ece_bins']} bins",
        tabulate(rows, headers, disable_numparse=True, colalign=alignment),
    ]
    if passes:
        information = metrics["mutual_information"]
        lines.append(f"MC dropout: {passes.count} passes, mutual information {information:.4f}")
    if calibration.temperature:
        temperatures = f"{calibration.temperature:.3f}"
        if passes and calibration.mc_temperature:
            temperatures += f" ({calibration.mc_temperature:.3f} after MC dropout)"
        lines.append(f"Temperature: {temperatures}, from {calibration.images:,} validation shots")
    if calibration.coverage:
        lines.append(
            f"Conformal sets at {calibration.coverage:g}: {metrics['conformal_set_size']:.2f} "
            f"classes on average, from {calibration.conformal_images:,} other validation images"
        )
    print_log("\n".join(filter(None, [*lines, note])))


def format_per_class_results(predictions: Predictions, classnames: Mapping[int, str]) -> str:
    lines, accuracies = ["=> per-class result"], []
    for label, (total, correct) in predictions.count_per_class().items():
        accuracies.append(100 * correct / total)
        counts = f"total: {total:,}\tcorrect: {correct:,}\tacc: {accuracies[-1]:.1f}%"
        lines.append(f"* class: {label} ({classnames[label]})\t{counts}")
    return "\n".join([*lines, f"* average: {sum(accuracies) / len(accuracies):.1f}%"])

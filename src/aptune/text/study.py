"""The runs behind the paper's four tables."""

from collections.abc import Iterator, Sequence
from copy import replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from aptune.errors import require
from aptune.progress import Progress, hide_progress
from aptune.report.study_tables import COMPARED, LINEAR_HEAD, STUDY_FILE, VARIANTS
from aptune.runs.directory import RunDirectory
from aptune.text.efficiency import measure_efficiency
from aptune.text.encoded_task import EncodedTask
from aptune.text.encoder import open_encoder
from aptune.text.run import TextRun
from aptune.text.scoring import Probe
from aptune.text.settings import FULL_SCHEDULE, TextSettings
from aptune.text.tasks import Task
from aptune.text.training import EpisodeConfig

_ABLATED = (*VARIANTS, LINEAR_HEAD)
_WAYS, _SHOTS, _ROBUSTNESS_SHOTS = (5, 10), (1, 5), (1, 3, 5, 10, 15, 20)
_CORRUPTION_LEVELS = (0, 0.1, 0.2, 0.3, 0.4, 0.5)
_ADAPT_STEPS = 5


class StudySize(NamedTuple):
    settings: TextSettings
    probe_episodes: int  # for each point of the robustness table
    split_count: int = 1
    seed_count: int = 5


_SHORT_SCHEDULE = TextSettings(epochs=6, epoch_episodes=40, val_episodes=12, episodes=50)
DEFAULT_SIZE = StudySize(_SHORT_SCHEDULE, probe_episodes=12)
FULL_SIZE = StudySize(TextSettings(**FULL_SCHEDULE), probe_episodes=200, split_count=10)


def run_study(
    tasks: Sequence[Task],
    encoder_name: str,
    size: StudySize,
    directory: Path,
    progress: Progress = hide_progress,
) -> dict[str, Any]:
    """Finish the runs in `directory`, and write and return the metrics of all of them."""
    names = [task.name for task in tasks]
    require(len(set(names)) == len(names), f"task names must be distinct, not {', '.join(names)}")
    encoder, rows, costs = open_encoder(encoder_name), [], {}
    variant_count = len(_ABLATED) + len(COMPARED) * (len(tasks) - 1)
    with progress("Study", size.split_count * size.seed_count * variant_count, "run") as bar:
        for task, split in product(tasks, range(size.split_count)):
            settings = replace(size.settings, encoder=encoder_name, split=split)
            data, is_first = EncodedTask(task, encoder, settings, min(_WAYS)), task is tasks[0]
            for variant, run in _plan_runs(data, size, directory / "runs" / task.name, is_first):
                metrics = {k: v for k, v in run.ensure_finished().items() if k != "classnames"}
                rows.append(metrics | {"variant": variant, "task_split": split})
                bar.update()
            if is_first and split == 0:
                costs = measure_efficiency(data, settings, run.config, COMPARED)
    study = {"encoder": encoder_name, "episodes": size.settings.episodes, "costs": costs}
    study |= {"probe_episodes": size.probe_episodes, "runs": rows}
    RunDirectory(directory).write_file(STUDY_FILE, study)
    return study


def _plan_runs(
    data: EncodedTask, size: StudySize, directory: Path, is_first: bool
) -> Iterator[tuple[str, TextRun]]:
    """Yield each variant's runs, which train on 1-shot episodes of up to 5 ways."""
    ways = min(len(data.task.list_classes(data.splits["test"])), min(_WAYS))
    for name, seed in product(_ABLATED if is_first else COMPARED, range(1, size.seed_count + 1)):
        config = EpisodeConfig(ways, 1, seed)
        probes = _plan_probes(data, ways, size, name, is_first)
        layer, is_linear = VARIANTS.get(name, {}), name == LINEAR_HEAD
        settings = replace(data.settings, layer=layer, linear_head=is_linear)
        label = name.replace(" + ", "+").replace(" ", "_")
        path = directory / label / f"split{settings.split}" / f"seed{seed}"
        yield name, TextRun(data, settings, config, path, probes, in_study=True)


def _plan_probes(
    data: EncodedTask, ways: int, size: StudySize, variant: str, is_first: bool
) -> list[Probe]:
    """Return the probes that the task has enough classes and examples for."""
    class_sizes = list(map(len, data.task.group_by_class(data.splits["test"]).values()))
    episode_count = size.settings.episodes
    max_ways = ways if variant == LINEAR_HEAD else len(class_sizes)  # it has one output per way
    way_counts = [ways, *(n for n in _WAYS if ways < n <= max_ways)]
    probes = [Probe("setting", n, k, episode_count) for n, k in product(way_counts, _SHOTS)][1:]
    if variant == "APA":
        probes += [probe._replace(kind="untrained") for probe in probes]
    if is_first and variant == "APA":
        probes += [Probe("stage two", ways, k, episode_count, _ADAPT_STEPS) for k in _SHOTS]
    if is_first and variant in COMPARED:
        probes += [Probe("shots", ways, k, size.probe_episodes) for k in _ROBUSTNESS_SHOTS]
        for kind, level in product(("noise", "masked"), _CORRUPTION_LEVELS):
            probes.append(Probe(kind, ways, 1, size.probe_episodes, level))
    return [probe for probe in probes if probe.shots < min(class_sizes)]

"""`aptune text run` and `aptune text study`."""

import argparse
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from aptune.cli import COMMANDS, options
from aptune.errors import require
from aptune.progress import show_progress
from aptune.runs.naming import format_config_label
from aptune.runs.summary import format_summary
from aptune.text.settings import FULL_SCHEDULE, RECIPES, TextSettings
from aptune.text.tasks import SOURCES, load_task
lazy from aptune.report.page import write_report
lazy from aptune.report.study_tables import format_study
lazy from aptune.text import study
lazy from aptune.text.encoded_task import EncodedTask
lazy from aptune.text.encoder import open_encoder
lazy from aptune.text.run import TextRun
lazy from aptune.text.training import EpisodeConfig

# Each flag's type and help. The layer's defaults are those of `APASettings`.
_FLAGS = {f.name: (type(f.default), f.metadata["help"]) for f in fields(TextSettings) if f.metadata}
_LAYER_FLAGS = {
    "gate": (bool, "the task gate"),
    "prototypes": (bool, "the prototype branch"),
    "multi_scale": (bool, "the multi-scale branch"),
    "learned": (bool, "learned prototypes, for a fixed list of classes"),
    "heads": (int, "attention heads"),
    "window": (int, "the width of local attention"),
    "dropout": (float, "the dropout rate in the gate and on the output"),
    "bottleneck": (int, "a width to project the prototypes through"),
}
_SHOWN = ("chance", "untrained", "macro_f1", "entity_f1", "exact_match", "consistency", "accuracy")


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("aptune text", description=COMMANDS["text"])
    commands = parser.add_subparsers(dest="command", required=True)
    run_parser = commands.add_parser("run", help="train and test APA on one task")
    add = run_parser.add_argument
    add("dataset", help=f"{', '.join(SOURCES)}, or a CSV, TSV, JSON-lines or CoNLL file")
    add("--ways", type=int, default=5, metavar="N", help="classes per episode (default: 5)")
    add("--shots", type=int, default=1, metavar="K", help="examples per class (default: 1)")
    add("--test", type=Path, metavar="FILE", help="test on this file's classes")
    add("--recipe", choices=RECIPES, default="paper", help="default: paper")
    options.add_seeds(run_parser)
    options.add_force(run_parser)
    for name, (kind, text) in (_FLAGS | _LAYER_FLAGS).items():
        flag = name.replace("_", "-")
        if kind is bool:
            add(f"--{flag}", action="store_const", const=True, help=text)
            add(f"--no-{flag}", action="store_const", const=False, dest=name, help="disable that")
        else:
            add(f"--{flag}", type=kind, help=text)
    add("--full", action="store_true", help="the paper's schedule")
    study_parser = commands.add_parser("study", help="the paper's four tables and its plots")
    add, text = study_parser.add_argument, "the first gets all four tables (default: all tasks)"
    add("--tasks", nargs="+", default=list(SOURCES), metavar="TASK", help=text)
    add("--encoder", default=TextSettings.encoder, help=_FLAGS["encoder"][1])
    add("--full", action="store_true", help="the paper's schedule, and its ten task splits")
    for command in (run_parser, study_parser):
        options.add_from_environment(command, "--data", "--output")
    return parser


def main(argv: Sequence[str]) -> None:
    arguments = _build_parser().parse_args(argv)
    command = _run_seeds if arguments.command == "run" else _run_study
    command(arguments, Path(arguments.data).expanduser(), Path(arguments.output).expanduser())


def _run_seeds(arguments: argparse.Namespace, data_root: Path, output_root: Path) -> None:
    ways, shots, recipe = arguments.ways, arguments.shots, arguments.recipe
    seeds = options.parse_integers("--seeds", arguments.seeds, 0)
    require(shots >= 1, f"--shots must be at least 1, not {shots}")
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    changes = {name: given[name] for name in _FLAGS if name in given}
    layer = {name: given[name] for name in _LAYER_FLAGS if name in given}
    defaults = RECIPES[recipe] | (FULL_SCHEDULE if arguments.full else {})
    settings = TextSettings(**defaults | changes, layer=layer)
    task = load_task(arguments.dataset, data_root, arguments.test and arguments.test.expanduser())
    data = EncodedTask(task, open_encoder(settings.encoder), settings, ways, show_progress)
    label = format_config_label(f"{recipe}_full" if arguments.full else recipe, changes | layer)
    experiment = output_root / "text" / task.name / "APA" / f"{label}_{ways}way_{shots}shots"
    results = {}
    for seed in seeds:
        path, config = experiment / f"seed{seed}", EpisodeConfig(ways, shots, seed)
        print(f"== {path}", flush=True)
        metrics = TextRun(data, settings, config, path, force=arguments.force).ensure_finished()
        results[seed] = {name: metrics[name] for name in _SHOWN if name in metrics}
    print(f"== APA, {task.name}, {ways}-way {shots}-shot", *format_summary(results), sep="\n")
    if not data.is_trainable:
        print("Nothing was trained, since too few classes remain besides the test classes")


def _run_study(arguments: argparse.Namespace, data_root: Path, output_root: Path) -> None:
    tasks = [load_task(name, data_root) for name in dict.fromkeys(arguments.tasks)]
    changes = {"encoder": arguments.encoder} if arguments.encoder != TextSettings.encoder else {}
    label = format_config_label("study_full" if arguments.full else "study", changes)
    directory = output_root / "text" / label
    size = study.FULL_SIZE if arguments.full else study.DEFAULT_SIZE
    print(format_study(study.run_study(tasks, arguments.encoder, size, directory, show_progress)))
    page = write_report([str(directory)], directory / "report", 0, show_progress)
    print(f"Report saved to {page}")

"""`aptune ood`: how well a run detects out-of-distribution images."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from aptune.cli import COMMANDS, options
from aptune.runs.directory import RunDirectory
lazy from aptune.experiments.loading import restore_run
lazy from aptune.experiments.ood import evaluate_ood


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("aptune ood", description=COMMANDS["ood"])
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="the directory of a finished run")
    options.add_ood_dataset(parser)
    add("--passes", type=int, metavar="M", help="of MC dropout (default: the run's)")
    add("--data", help="the directory that holds the datasets (default: the run's, or else $DATA)")
    options.add_extensions(parser)
    arguments = parser.parse_args(argv)
    path = RunDirectory.open_finished(arguments.run.expanduser()).path  # before the slow imports
    options.load_host(arguments)
    changes = {} if arguments.passes is None else {"APTUNE.MC_PASSES": arguments.passes}
    evaluate_ood(restore_run(path, arguments.data, changes), options.build_ood_dataset(arguments))

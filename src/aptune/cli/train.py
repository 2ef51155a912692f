"""`aptune train` and `train.py`: one run, with CoOp's flags."""

import argparse
from collections.abc import Sequence

from aptune.cli import COMMANDS, options
lazy from aptune.experiments.jobs import Job, run_job

_STRING_FLAGS = {
    "--root": "the directory that holds the datasets",
    "--output-dir": "the run directory",
    "--resume": "a run directory to continue from, if not the output directory",
    "--dataset-config-file": "the dataset's YAML file",
    "--config-file": "the trainer's YAML file",
    "--trainer": "such as APT or ZeroshotCLIP",
    "--backbone": "such as ViT-B/16, MODEL:TAG of open_clip, or a weights file",
    "--head": "sets MODEL.HEAD.NAME",
    "--model-dir": "the run directory whose model --eval-only tests",
}


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("aptune train", description=COMMANDS["train"])
    for flag, text in _STRING_FLAGS.items():
        parser.add_argument(flag, default="", help=text)
    for flag in ("--source-domains", "--target-domains", "--transforms"):
        parser.add_argument(flag, nargs="+", metavar="NAME")
    parser.add_argument("--seed", type=int, default=-1, help="0 or more; otherwise one is drawn")
    parser.add_argument("--eval-only", action="store_true", help="test without training")
    parser.add_argument("--load-epoch", type=int, help="default: the best model, or else the last")
    parser.add_argument("--no-train", action="store_true", help="build the trainer and stop")
    options.add_force(parser)
    options.add_import(parser)
    parser.add_argument("opts", nargs=argparse.REMAINDER, help="KEY VALUE pairs, after all flags")
    flags = vars(parser.parse_args(argv))
    force = flags.pop("force") or "--force" in flags["opts"]  # as appended to a refused command
    flags["opts"] = [argument for argument in flags["opts"] if argument != "--force"]
    run_job(Job(**flags), force=force)

"""The `aptune` command. A subcommand's module is imported only when it is called."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from aptune import __version__
from aptune.errors import AptuneError, require
from aptune.startup import configure_gc
lazy from aptune.plugins import load_plugins

COMMANDS = {
    "fit": "fit a classifier on your own labeled images",
    "predict": "classify images with a run, abstaining where it is unsure",
    "run": "a benchmark protocol over several seeds",
    "sweep": "a grid of runs, on this machine's GPUs or on Slurm",
    "train": "one run, with the flags of CoOp's train.py",
    "data": "benchmark datasets: `data list`, `data get` and `data check`",
    "host": "run a CoOp checkout's train.py with our trainers, or add our scripts to it",
    "compare": "one table from any tree of CoOp-format logs",
    "report": "one HTML page of calibration and accuracy plots, each also as PDF and PNG",
    "ood": "how well a run detects out-of-distribution images",
    "text": "APA on few-shot text tasks: `text run`, and `text study` for the paper's tables",
    "analyze": "the variance of a dataset's image and prompt features",
    "parse": "CoOp's parse_test_res.py",
}


# Commands and flags whose work may stop when their reader does.
_READ_ONLY = {"predict", "compare", "parse", "--status", "--dry-run"}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        "aptune",
        description="Fast few-shot image classification on frozen CLIP.",
        epilog="commands:\n" + "\n".join(f"  {name:9}{text}" for name, text in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"aptune {__version__}")
    parser.add_argument("command", choices=COMMANDS, help="add --help for its options")
    command = parser.parse_args(argv[:1]).command
    configure_gc()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a class name must not end a run under LANG=C
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments, plugins = _extract_imports(argv[1:])
        if plugins:
            load_plugins(plugins)
        import_module(f"aptune.cli.{command}").main(arguments)
    except (AptuneError, OSError, FloatingPointError) as error:
        if isinstance(error, BrokenPipeError) and _READ_ONLY & {command, *argv}:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # as under `| head`
            return 0
        print(f"aptune: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        can_resume = command != "predict" and {"--overwrite", "--force"}.isdisjoint(argv)
        hint = "; the same command resumes the run" if can_resume else ""
        print(f"aptune: interrupted{hint}", file=sys.stderr)
        return 130
    return 0


def _extract_imports(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return `argv` without `--import NAME`, and the names. A host's parser would reject them."""
    arguments, names, remaining = [], [], iter(argv)
    for argument in remaining:
        flag, has_value, value = argument.partition("=")
        if flag == "--import":
            names.append(value if has_value else next(remaining, ""))
            require(names[-1], "--import needs a Python file or a module name")
        else:
            arguments.append(argument)
    return arguments, names

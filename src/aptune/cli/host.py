"""`aptune host`: run an unmodified CoOp checkout, with aptune's trainers added."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from aptune import configs, scripts
from aptune.cli import COMMANDS
from aptune.third_party import host
lazy from aptune.runs.directory import RunDirectory, check_model_is_apart


def main(argv: Sequence[str]) -> None:
    usage = "aptune host train.py [ARGUMENT ...]\n       aptune host init [CHECKOUT]"
    parser = argparse.ArgumentParser("aptune host", usage, description=COMMANDS["host"])
    parser.add_argument("script", help="the checkout's training script, or init")
    script, arguments = parser.parse_args(argv[:1]).script, argv[1:]
    if script != "init":
        arguments = _apply_force(arguments)
        host.run_script(Path(script), arguments)
        return
    parser = argparse.ArgumentParser("aptune host init")
    parser.add_argument("checkout", nargs="?", type=Path, default=Path(), help="default: .")
    checkout = parser.parse_args(arguments).checkout
    for line in host.install_files(checkout, configs.DIRECTORY, Path(scripts.__file__).parent):
        print(line)


def _apply_force(arguments: Sequence[str]) -> Sequence[str]:
    """Return `arguments` without --force, which the script would reject, after acting on it."""
    if "--force" not in arguments:
        return arguments
    parser = argparse.ArgumentParser("aptune host --force", add_help=False, allow_abbrev=False)
    parser.add_argument("--output-dir", type=Path, required=True)
    parser.add_argument("--model-dir", type=Path)
    paths, _ = parser.parse_known_args(arguments)
    check_model_is_apart(paths.model_dir, paths.output_dir)
    RunDirectory(paths.output_dir.expanduser()).move_to_backup()
    return [argument for argument in arguments if argument != "--force"]

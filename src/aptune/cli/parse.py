"""`parse_test_res.py`: CoOp's flags and output. Skipped seeds are named on stderr."""

import argparse
import os
import sys
from collections.abc import Sequence
from statistics import fmean

from aptune.cli import COMMANDS
from aptune.compare.differences import group_by
from aptune.compare.log_discovery import LOG_FILE, find_latest, list_visible_entries
from aptune.compare.logs import VERSION_DEFAULTS, Run, read_log
from aptune.errors import AptuneError, format_truncated_list, make_choice_error, require
from aptune.runs.summary import format_metric_line


def _list_subdirectories(directory: str) -> list[str]:
    require(os.path.isdir(directory), f"{directory} is not a directory")
    return [entry.path for entry in list_visible_entries(directory) if entry.is_dir()]


def _read_runs(directory: str) -> list[Run]:
    logs = [e for e in list_visible_entries(directory) if e.name.startswith(LOG_FILE)]
    return [run for log in logs if log.is_file() for run in read_log(log.path, log.path)]


def _print_warning(message: str) -> None:
    print(f"aptune: warning: {message}", file=sys.stderr)


def _describe_skipped(runs: Sequence[Run], keyword: str) -> str:
    if not runs:
        return f"it has no {LOG_FILE}"
    if any(keyword in run.metrics for run in runs):
        return "it is eval-only, which needs --test-log"
    run = find_latest(runs)
    return f"its result has no {keyword}" if run.metrics else run.note or "its log is empty"


def _make_no_result_error(directory: str, runs: Sequence[Run], keyword: str) -> AptuneError:
    if names := {name for run in runs for name in run.metrics}:
        if keyword not in names:
            return make_choice_error("keyword", keyword, names)
        cause = "its runs are eval-only, so add --test-log"
    elif runs:
        cause = "no run has finished"
    else:
        cause = f"no subdirectory has a {LOG_FILE}. Pass the seeds' parent, or see --multi-exp"
    return AptuneError(f"nothing found in {directory}: {cause}")


def _require_same_version(runs: Sequence[Run]) -> None:
    for key, default in VERSION_DEFAULTS.items():
        files = {dict(run.version).get(key, default): run.file for run in runs}
        examples = ", ".join(f"{file} has {key} {value}" for value, file in files.items())
        message = f"cannot average different method {key}s: {examples}. Use aptune compare"
        require(len(files) == 1, message)


def _print_summary(directory: str, arguments: argparse.Namespace) -> list[Run]:
    """Print the summary of one experiment, and return the runs that it averages."""
    keyword, selected = arguments.keyword, {}
    attempts = {path: _read_runs(path) for path in _list_subdirectories(directory)}
    for path, runs in attempts.items():
        eligible = [run for run in runs if arguments.test_log or not run.eval_only]
        if finished := [run for run in eligible if keyword in run.metrics]:
            selected[path] = find_latest(finished)
    if not selected:
        raise _make_no_result_error(directory, [r for s in attempts.values() for r in s], keyword)
    runs = list(selected.values())
    _require_same_version(runs)
    for path in attempts:
        if path not in selected:
            _print_warning(f"{path} is skipped: {_describe_skipped(attempts[path], keyword)}")
        elif selected[path].note:
            _print_warning(f"{selected[path].file}: {selected[path].note}")
    if changed_keys := {key for run in runs for key, _ in run.settings ^ runs[0].settings}:
        keys = format_truncated_list(sorted(changed_keys))
        _print_warning(f"these runs differ in {keys}: see aptune compare {directory}")

    print(f"Parsing files in {directory}")
    for run in runs:
        print(f"file: {run.file}. {keyword}: {run.metrics[keyword]:.2f}%. ")
    summary = format_metric_line(keyword, [run.metrics[keyword] for run in runs], arguments.ci95)
    print("===", f"Summary of directory: {directory}", summary, "===", sep="\n")
    return runs


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("parse_test_res.py", description=COMMANDS["parse"])
    add = parser.add_argument
    add("directory", help="contains one directory per seed")
    add("--ci95", action="store_true", help="a 95%% confidence interval instead of the deviation")
    add("--test-log", action="store_true", help="include eval-only runs")
    add("--multi-exp", action="store_true", help="the directory has one directory per experiment")
    add("--keyword", default="accuracy", help="the metric to read (default: accuracy)")
    arguments = parser.parse_args(argv)
    if not arguments.multi_exp:
        _print_summary(arguments.directory, arguments)
        return
    directories = _list_subdirectories(arguments.directory)
    require(directories, f"{arguments.directory} has no experiment directories")
    experiments = [_print_summary(directory, arguments) for directory in directories]
    for runs in group_by((runs[0] for runs in experiments), lambda run: run.trainer).values():
        _require_same_version(runs)
    means = [fmean(run.metrics[arguments.keyword] for run in runs) for runs in experiments]
    print(f"Average performance\n* {arguments.keyword}: {fmean(means):.2f}%")

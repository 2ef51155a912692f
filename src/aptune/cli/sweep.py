"""`aptune sweep`: a grid of runs, on this machine's GPUs or on Slurm."""

import argparse
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

lazy import torch

from aptune import configs
from aptune.cli import COMMANDS, compare, options, run
from aptune.errors import check_range, require
from aptune.io.locks import acquire_lock
from aptune.sweep import slurm
from aptune.sweep.plan import DONE, STALE, STATES, Sweep
from aptune.sweep.worker_pool import WorkerPool, get_visible_gpus
lazy from aptune.cache.disk import FeatureCache
lazy from aptune.sweep.grid import Cell, plan_sweep
lazy from aptune.sweep.validation import check_data, check_settings, find_stale_runs

MAX_CELLS = 10_000
MAX_WORKERS = 1_000
_SLURM_WORKERS = 8
_SLURM_DEFAULTS = {"partition": "", "time": 240, "gpus": "1", "cpus": 8, "mem": "32G"}
_TOP_LEVEL_KEYS = ("OUTPUT_DIR", "RESUME", "SEED", "USE_CUDA", "VERBOSE")


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    usage = "%(prog)s DATASET [DATASET ...] [options] [KEY VALUE ...]"
    parser = argparse.ArgumentParser("aptune sweep", usage, COMMANDS["sweep"])
    add = parser.add_argument
    text = f"names, your own data, or groups: {', '.join(run.DATASET_GROUPS)}"
    add("datasets", nargs="+", metavar="DATASET", help=text)
    for name, default, choices, text in (
        ("trainer", "APT", None, "default: APT"),
        ("protocol", "fewshot", run.PROTOCOLS, f"of {', '.join(run.PROTOCOLS)} (default: fewshot)"),
        ("config", "", None, "names or YAML files (default: each trainer's own)"),
        ("backbone", "", None, "in place of the config's"),
    ):
        flags = f"--{name}s", f"--{name}"
        add(*flags, nargs="+", default=[default], choices=choices, metavar=name.upper(), help=text)
    add("--shots", nargs="+", metavar="N", help=run.SHOTS_HELP)
    options.add_seeds(parser)
    text = "a config key and its values, such as OPTIM.LR 0.001 0.002; may be repeated"
    add("--grid", nargs="+", action="append", default=[], metavar=("KEY", "VALUE"), help=text)
    add("--pair", action="append", default=[], help=argparse.SUPPRESS)
    options.add_from_environment(parser, "--data", "--output", "--source")
    options.add_ood_dataset(parser, default=run.DEFAULT_OOD_DATASET)
    options.add_force(parser)
    options.add_extensions(parser)
    text = f"default: one for each GPU, or else one; on Slurm, {_SLURM_WORKERS} tasks"
    add("--workers", type=int, metavar="N", help=text)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--dry-run", action="store_true", help="check the settings and list the runs")
    add("--status", action="store_true", help="show the runs' states, and the table so far")

    add = parser.add_argument_group("Slurm").add_argument
    add("--slurm", action="store_true", help="run the workers as a job array")
    add("--detach", action="store_true", help="submit, and do not wait")
    add("--partition", help="default: the cluster's")
    text = f"before a task is requeued (default: {_SLURM_DEFAULTS['time']})"
    add("--time", type=int, metavar="MINUTES", help=text)
    for name, metavar in (("gpus", "[TYPE:]N"), ("cpus", "N"), ("mem", "SIZE")):
        value = _SLURM_DEFAULTS[name]
        add(f"--{name}", type=type(value), metavar=metavar, help=f"per task (default: {value})")
    text = "further options, such as account=lab qos=low"
    add("--sbatch", nargs="+", action="extend", default=[], metavar="NAME[=VALUE]", help=text)
    return parser.parse_intermixed_args(list(_rewrite_pairs(argv)))


def _rewrite_pairs(argv: Sequence[str]) -> Iterator[str]:
    """Yield `argv` with each KEY VALUE pair as a flag, or a preceding list would consume it."""
    remaining = iter(argv)
    for argument in remaining:
        is_key = run.KEY_PATTERN.fullmatch(argument) or argument in _TOP_LEVEL_KEYS
        if argument == "--grid":
            yield from (argument, next(remaining, ""))
        elif is_key and not os.path.exists(argument):
            value = next(remaining, "--")
            require(not value.startswith("--"), f"{argument} has no value")
            yield f"--pair={argument}={value}"
        else:
            yield argument


def _expand_grid(arguments: argparse.Namespace, seed_count: int) -> list[Cell]:
    """Return each cell's own arguments of `Benchmark`, and its protocol."""
    grid = [*(pair.split("=", 1) for pair in arguments.pair), *arguments.grid]
    keys = [key for key, *_ in grid]
    for key, *values in grid:
        require(values, f"--grid {key} has no values")
        require(keys.count(key) == 1, f"{key} is given twice: list its values after one --grid")
    run.validate_arguments(arguments, arguments.protocols, keys)
    axes: list[list[Any]] = [
        [name for given in arguments.datasets for name in run.DATASET_GROUPS.get(given, [given])],
        [(p, count) for p in arguments.protocols for count in run.parse_shots(p, arguments.shots)],
        [run.resolve_plus_config(*pair) for pair in product(arguments.trainers, arguments.configs)],
        arguments.backbones,
        *([(key, value) for value in values] for key, *values in grid),
    ]
    axes = [list(dict.fromkeys(axis)) for axis in axes]
    count = seed_count * prod(map(len, axes))
    message = f"the grid has {count:,} cells, and a sweep takes at most {MAX_CELLS:,}: divide it"
    require(count <= MAX_CELLS, message)
    for dataset in axes[0]:
        configs.find_dataset_source(dataset, arguments.host)  # fail before the slow imports
    cells = []
    for dataset, (protocol, shots), (trainer, config), backbone, *pairs in product(*axes):
        settings = {"dataset": dataset, "shots": shots, "trainer": trainer, "config": config}
        settings.update(backbone=backbone, opts=[part for pair in pairs for part in pair])
        cells.append((settings, protocol))
    return cells


def _parse_slurm_request(arguments: argparse.Namespace) -> tuple[int, slurm.Options] | None:
    """Return each task's time limit in minutes and its sbatch options, or None without --slurm."""
    given = {name: v for name in _SLURM_DEFAULTS if (v := getattr(arguments, name)) is not None}
    if not arguments.slurm:
        unused = [*given, *(name for name in ("sbatch", "detach") if getattr(arguments, name))]
        require(not unused, f"--{', --'.join(unused)} needs --slurm")
        return None
    values: dict[str, Any] = _SLURM_DEFAULTS | given
    parts = (option.partition("=") for option in arguments.sbatch)
    extra = {name: value if equals else True for name, equals, value in parts}
    resources = {"partition": values["partition"], "cpus-per-task": str(values["cpus"])}
    # sbatch refuses two requests for one resource.
    if not any(name.startswith("mem-per") for name in extra):
        resources["mem"] = values["mem"]
    if values["gpus"] != "0" and not any(name.startswith("gpus") for name in extra):
        resources["gres"] = f"gpu:{values['gpus']}"
    request = values["time"], {name: value for name, value in resources.items() if value} | extra
    slurm.check_request(arguments.output, *request)
    return request


def main(argv: Sequence[str]) -> None:
    arguments = _parse_arguments(argv)
    arguments.output = Path(arguments.output).expanduser()
    seeds = options.parse_integers("--seeds", arguments.seeds, 0)
    cells, request = _expand_grid(arguments, len(seeds)), _parse_slurm_request(arguments)
    check_range("--workers", 1 if arguments.workers is None else arguments.workers, 1, MAX_WORKERS)
    options.load_host(arguments)
    shared = {name: getattr(arguments, name) for name in ("data", "source", "host", "force")}
    shared.update(output=arguments.output, ood_dataset=options.build_ood_dataset(arguments))
    cells = [(settings | shared, protocol) for settings, protocol in cells]
    sweep = plan_sweep(cells, seeds, run.REPORTED_PROTOCOLS)
    if arguments.status:
        done = _print_states(sweep, hidden_state=DONE)
        if request:
            print(slurm.format_task_counts(slurm.count_tasks(sweep)))
        _print_table(sweep, done)
        return
    if arguments.force:
        sweep.mark_for_rerun()
    FeatureCache.from_environment()  # rejects a bad value of its variables
    check_settings(sweep, is_remote=bool(request))
    if arguments.dry_run:
        _print_states(sweep)
        return
    opts_by_dataset = {each.benchmark.dataset: each.benchmark.opts for each in sweep.runs.values()}
    for dataset, opts in opts_by_dataset.items():
        run.download_if_missing(dataset, arguments, opts)
    if "ood" in arguments.protocols:
        run.download_if_missing(arguments.against, arguments, opts)
    check_data(sweep)
    finished_count = len(sweep.runs) - len(sweep.unfinished)
    text = f"Runs: {len(sweep.runs):,}, of which {finished_count:,} have a result to check"
    print(f"{text}. Logs: {sweep.directory}", file=sys.stderr)
    if not request:
        _report_results(sweep, _run_locally(sweep, arguments.workers), arguments.force)
        return
    sweep.worker_count = min(arguments.workers or _SLURM_WORKERS, len(sweep.unfinished)) or 1
    jobs = ", ".join(slurm.submit_tasks(sweep, *request))
    require(jobs or not arguments.force, "--force cannot affect queued tasks: scancel them first")
    status = f"Submitted as job {jobs}" if jobs else "Already submitted"
    print(f"{status}. The jobs continue if this command stops; see --status", file=sys.stderr)
    if not arguments.detach:
        outcomes: dict[str, str] = {}
        slurm.wait_for_tasks(sweep, partial(_report_outcomes, sweep, outcomes))
        # The tasks of an earlier command may have run before an edit.
        outcomes |= find_stale_runs(sweep.runs[name] for name in outcomes if not outcomes[name])
        _report_results(sweep, outcomes, arguments.force)


def _run_locally(sweep: Sweep, worker_count: int | None) -> dict[str, str]:
    """Execute the runs, and return their outcomes."""
    gpu_count, outcomes = torch.cuda.device_count(), dict[str, str]()
    gpus = get_visible_gpus()[:gpu_count] or [str(index) for index in range(gpu_count)]
    sweep.worker_count = count = min(worker_count or gpu_count or 1, len(sweep.runs))
    with acquire_lock(sweep.directory / "working", wait=False) as is_acquired:
        require(is_acquired, "this sweep is already running: add --status to see its progress")
        sweep.clear_outcomes()
        WorkerPool(sweep).run_workers(gpus, count, partial(_report_outcomes, sweep, outcomes))
    return outcomes


def _report_outcomes(sweep: Sweep, reported: dict[str, str]) -> None:
    """Print each outcome that is not yet in `reported`, and add it."""
    for name, error in sweep.read_outcomes(excluded=reported).items():
        reported[name] = error
        text = f"failed  {name}: {error}" if error else f"done    {name}"
        print(f"[{len(reported)}/{len(sweep.runs)}] {text}", file=sys.stderr)


def _print_states(sweep: Sweep, hidden_state: str = "") -> list[str]:
    """Print the runs' states, and return the names of those that are done."""
    states = sweep.read_states()
    stale = find_stale_runs(sweep.runs[name] for name in states if states[name] == DONE)
    states |= dict.fromkeys(stale, STALE)
    errors = sweep.read_outcomes() | stale
    for name, state in states.items():
        dependency, note = sweep.runs[name].dependency, ""
        if errors.get(name):
            note = f": {errors[name]}"
        elif dependency and DONE not in (state, states[dependency]):
            note = f" (after {dependency})"
        if state != hidden_state:
            print(f"{state:8}{name}{note}")
    counts = Counter(states.values())
    print("Runs:", ", ".join(f"{counts[state]:,} {state}" for state in STATES if counts[state]))
    return [name for name in states if states[name] == DONE]


def _print_table(sweep: Sweep, names: Iterable[str]) -> None:
    """Compare only these runs, since a failed run's directory may hold a stale result."""
    runs = [sweep.runs[name] for name in names]
    directories = dict.fromkeys(d for each in runs for d in (*each.directories, *each.related))
    if paths := [str(path) for path in directories if (path / "log.txt").exists()]:
        compare.main(["--", *paths])


def _report_results(sweep: Sweep, outcomes: Mapping[str, str], is_forced: bool) -> None:
    """Write the reports and print the table, then raise if a run failed."""
    missing = f"no worker was left for it (see {sweep.directory})"
    errors = {name: outcomes.get(name, missing) for name in sweep.runs}
    for directory, names in sweep.reports.items():
        if paths := [sweep.runs[name].directories[0] for name in names if not errors[name]]:
            print(run.write_protocol_report(paths, directory), file=sys.stderr)
    _print_table(sweep, [name for name in errors if not errors[name]])
    failed = [f"\n  {name}: {error}" for name, error in errors.items() if error]
    command = "the command without --force" if is_forced else "the same command"
    message = f"{len(failed):,} of {len(errors):,} runs failed, which {command} tries again:"
    require(not failed, message + "".join(failed))

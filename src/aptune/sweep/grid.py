"""From a grid's cells to runs: one for each directory, and each after its dependency."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from itertools import batched
from pathlib import Path
from typing import Any, cast, override

from aptune.compare.differences import group_by
from aptune.errors import format_truncated_list, require
from aptune.experiments.jobs import Job, run_job
from aptune.experiments.protocols import Benchmark
from aptune.io.files import hash_values
from aptune.runs.config import flatten_config
from aptune.runs.directory import MODEL_NAME, RunDirectory
from aptune.runs.identity import REVISION_KEY
from aptune.sweep.plan import STAGES, TRAINING_PROTOCOLS, Run, Sweep, has_metrics

#: The arguments of a `Benchmark`, and a protocol.
type Cell = tuple[dict[str, Any], str]

_PROTOCOL_PARTS = {
    "calibration": ("fewshot",),
    "ood": ("fewshot", "ood"),
    "base2new": ("base2new_train", "base2new_test"),
}


@dataclass(frozen=True)
class _SweepBenchmark(Benchmark):
    """Applies `force` by directory, since a killed worker may have rerun only some of a run's."""

    forced_directories: Collection[Path] = ()

    @override
    def _run_job(self, job: Job) -> RunDirectory:
        return run_job(job, is_brief=True, force=Path(job.output_dir) in self.forced_directories)


def execute_run(run: Run, sweep: Sweep) -> None:
    forced = list(filter(sweep.should_displace, (*run.directories, *run.related)))
    benchmark = replace(cast(_SweepBenchmark, run.benchmark), forced_directories=forced)
    benchmark.run_protocol(run.protocol, run.seed)


def plan_sweep(cells: Sequence[Cell], seeds: Sequence[int], reported: Collection[str]) -> Sweep:
    """Return the sweep of `cells`, with a report for the protocols in `reported`."""
    runs: dict[str, Run] = {}
    reports: dict[Path, list[str]] = {}
    for benchmark, protocol in _select_revisions(cells):
        is_zero_shot = protocol == "transfer" and not benchmark.learns
        for seed in benchmark.select_seeds(seeds):
            for part in ["fewshot"] if is_zero_shot else _PROTOCOL_PARTS.get(protocol, [protocol]):
                _add_run(runs, run := Run(part, benchmark, seed))
            if protocol in reported:
                reports.setdefault(benchmark.get_report_directory(protocol), []).append(run.name)
    # First, since a dependency joins only while its model is missing.
    descriptions = sorted(map(_describe_run, runs.values()))
    name = hash_values(descriptions, astuple(benchmark.ood_dataset)[:3])
    for run in list(runs.values()):
        if run.protocol not in TRAINING_PROTOCOLS:
            _add_dependency(runs, run)
    return Sweep(name[:10], benchmark.output, _sort_runs(runs), reports, benchmark.host)


def _select_revisions(cells: Iterable[Cell]) -> Iterator[tuple[Benchmark, str]]:
    """Pin each cell's revision. A test takes that of the cell that trains its model, if any."""
    opts_by_model: dict[tuple[str, bool], Sequence[str]] = {}
    for settings, protocol in sorted(cells, key=lambda c: c[1] in ("transfer", "base2new_test")):
        benchmark = _SweepBenchmark(**settings)
        trained = benchmark.source_benchmark if protocol == "transfer" else benchmark
        model = repr(trained), protocol.startswith("base2new")
        opts = opts_by_model.setdefault(model, benchmark.select_revision(protocol).opts)
        yield replace(benchmark, opts=opts), protocol


def _describe_run(run: Run) -> tuple[Any, ...]:
    """Return the run's part of the sweep's name, which is equal however the command is worded."""
    benchmark = run.benchmark
    pairs = [pair for pair in batched(benchmark.opts, 2) if pair[0] != REVISION_KEY]
    if benchmark.revision > 1:  # which must not inherit an earlier revision's outcomes
        pairs.append((REVISION_KEY, str(benchmark.revision)))
    return run.protocol, str(run.directories[0].relative_to(benchmark.output)), sorted(pairs)


def _add_run(runs: dict[str, Run], run: Run) -> None:
    """Add `run`, unless another has its directory, whose name omits some config keys."""
    if (existing := runs.setdefault(run.name, run)).benchmark != run.benchmark:
        config, other = flatten_config(run.build_config()), flatten_config(existing.build_config())
        keys = format_truncated_list([key for key in config if config[key] != other[key]], 3)
        advice = "sweep them into different --output directories"
        require(not keys, f"two runs that differ in {keys} would share {run.name}: {advice}")


def _add_dependency(runs: dict[str, Run], run: Run) -> None:
    """Link `run` to the run whose model it tests, and add that one unless its model exists."""
    benchmark = run.benchmark.source_benchmark if run.protocol == "transfer" else run.benchmark
    protocol = "base2new_train" if run.protocol == "base2new_test" else "fewshot"
    training = Run(protocol, benchmark, run.seed)
    if training.name not in runs and benchmark.learns:
        training = Run(protocol, benchmark.find_trained(STAGES[protocol][0], run.seed), run.seed)
        directory = training.directories[0]
        is_foreign = (directory / MODEL_NAME).is_dir() and not RunDirectory(directory).read_record()
        if not (has_metrics(directory) or is_foreign):
            runs.setdefault(training.name, training)
    run.dependency = training.name if training.name in runs else ""
    run.related = training.directories
    if run.protocol == "base2new_test":
        run.related += (benchmark.get_directory("test_base", run.seed),)


def _sort_runs(runs: dict[str, Run]) -> dict[str, Run]:
    """Sort by encoder, then by dataset with a transfer's source first, then longest first.

    Runs of one shot count and seed stay together, since they share their training views.
    """
    for same_benchmark in group_by(runs.values(), lambda run: repr(run.benchmark)).values():
        cfg = same_benchmark[0].build_config()
        for run in same_benchmark:
            run.group = cfg.MODEL.BACKBONE.NAME, cfg.APTUNE.PRECISION, cfg.DATASET.NAME
    sources = [
        runs[r.dependency] for r in runs.values() if r.protocol == "transfer" and r.dependency
    ]
    groups = list(dict.fromkeys(run.group for run in [*sources, *runs.values()]))

    def get_key(run: Run) -> tuple[Any, ...]:
        rank, shots = groups.index(run.group), run.benchmark.shots
        return run.group[:2], rank, bool(run.dependency), -shots, run.seed

    return {run.name: run for run in sorted(runs.values(), key=get_key)}

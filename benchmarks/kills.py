"""Kill small real runs at random points, and check that each resumes to the reference result.

Then let four processes share a feature cache, once with ample space and once with too little.
"""

import random
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from itertools import cycle, islice, product
from pathlib import Path

from tabulate import tabulate

from support.runner import ROOT, Target, make_parser, run_benchmark

sys.path.insert(0, str(ROOT))
from tests.support.fault_injection import Fault, FaultInjectionPool, FaultPoint
from tests.support.trials import SCENARIOS, Trials

PHASES = ("training", "saving", "cache", "other")
#: The scenario, the fault, the phase of the kill, and the differences from the reference run.
type Kill = tuple[str, Fault, str, list[str]]

parser = make_parser(__doc__, reads_datasets=False)
parser.add_argument("--kills", type=int, default=50)
parser.add_argument("--seed", type=int, default=0)
text = "instead, kill these before every change to their run directory in turn"
parser.add_argument("--every-save", nargs="+", choices=SCENARIOS, help=text)


def draw_fault(rng: random.Random, points: list[FaultPoint]) -> Fault:
    """Return a kill at one of `points`. If any writes a file, half of the kills tear a write."""
    writes = [point for point in points if point.size]
    if writes and rng.random() < 0.5:
        point = rng.choice(writes)
        return Fault("tear", point, rng.randrange(point.size))
    return Fault("kill", rng.choice(points))


def kill_randomly(trials: Trials, count: int, seed: int) -> Iterator[Kill]:
    rng, outcomes = random.Random(seed), {}
    for scenario in SCENARIOS:  # record the fault points of a run with an empty feature cache
        trials.get_reference(scenario)
        trials.reset_output(scenario)
        arguments = trials.build_arguments(scenario)
        outcomes[scenario] = trials.pool.run_command(arguments, trials.make_empty_cache())
    # Two rounds of the three phases, then one of the rest: encoding, calibrating and testing.
    for phase, scenario in islice(cycle(product((*PHASES[:3], *PHASES), SCENARIOS)), count):
        kill_phase = ""
        while not kill_phase:  # a run may take fewer ticks than the recorded one
            fault = draw_fault(rng, outcomes[scenario].select_points(phase))
            cache = trials.make_empty_cache() if phase in ("cache", "other") else None
            kill_phase, differences = trials.kill_and_resume(scenario, fault, cache)
            if kill_phase or differences:
                yield scenario, fault, kill_phase, differences


def kill_before_saves(trials: Trials, scenarios: list[str]) -> Iterator[Kill]:
    for scenario in scenarios:
        for point in trials.get_reference(scenario).outcome.select_points("saving"):
            fault = Fault("kill", point)
            yield scenario, fault, *trials.kill_and_resume(scenario, fault)


def count_concurrent_failures(trials: Trials, cap_gib: float) -> int:
    """Return how many of four concurrent runs fail, on a cache that holds another run's entries."""
    scenarios, pool = ("APT", "APT", "CoOp", "APTPlus"), trials.pool
    for scenario in scenarios:
        trials.get_reference(scenario)
    cache = trials.make_empty_cache()
    trials.reset_output()
    pool.run_command(trials.build_arguments("fit"), cache)
    jobs = [(scenario, trials.output / str(index)) for index, scenario in enumerate(scenarios)]
    pids = [pool.start_command(trials.build_arguments(*job), cache, None, cap_gib) for job in jobs]
    outcomes = [pool.wait_for_exit(pid) for pid in pids]
    operations = [p.operation for outcome in outcomes for p in outcome.select_points("cache")]
    evictions = sum(op.startswith("remove") and op.endswith(".safetensors") for op in operations)
    size = sum(entry.stat().st_size for entry in cache.glob("bank/*/*.safetensors"))
    print(f"Cap {cap_gib * 1024:g} MiB: {size / 2**20:.2f} MiB stored, {evictions} entries evicted")
    return sum(bool(o.status or trials.list_differences(*job)) for o, job in zip(outcomes, jobs))


def measure_recovery(arguments: Namespace, scratch: Path) -> Iterator[Target]:
    with FaultInjectionPool() as pool:
        trials, kill_counts, failure_count = Trials(pool, scratch), Counter(), 0
        if arguments.every_save:
            kills = kill_before_saves(trials, arguments.every_save)
        else:
            kills = kill_randomly(trials, arguments.kills, arguments.seed)
        for scenario, fault, kill_phase, differences in kills:
            kill_counts.update([(scenario, kill_phase), ("all", kill_phase)])
            if differences:
                failure_count += 1
                print(f"{scenario}, {fault}: {differences}")
        rows = [[s, *(kill_counts[s, phase] for phase in PHASES)] for s in (*SCENARIOS, "all")]
        print(tabulate(rows, ["kills in", *PHASES]))
        print(f"{trials.torn_write_count} left a partially written file")
        yield Target("Killed runs that differ from the reference", failure_count, maximum=0)
        if not arguments.every_save:
            failure_count = sum(count_concurrent_failures(trials, cap) for cap in (1, 0.5 / 1024))
            yield Target("Concurrent runs that differ from it", failure_count, maximum=0)


if __name__ == "__main__":
    run_benchmark(measure_recovery, parser, cpu_only=True)

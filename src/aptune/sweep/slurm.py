"""A sweep's workers as the tasks of Slurm job arrays, through submitit."""

import getpass
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from itertools import batched
from pathlib import Path

lazy from submitit import SlurmExecutor
lazy from submitit.core.utils import FailedJobError, FailedSubmissionError
lazy from submitit.helpers import DelayedSubmission

from aptune.errors import AptuneError, require
from aptune.io.files import hash_values
from aptune.io.locks import acquire_lock
from aptune.sweep.plan import Sweep
from aptune.sweep.worker_pool import WorkerPool, get_visible_gpus

#: Options of sbatch, by their long names.
type Options = Mapping[str, str | bool]

_MAX_TIMEOUTS = 100  # submitit's default of three would end a long sweep halfway
_MIN_MINUTES = 5  # Slurm warns a job 90 to 150 seconds before its limit
_IDLE_TIMEOUT_SECONDS = 600
_MAX_POLL_SECONDS = 60
_RESERVED_OPTIONS = (
    *("array", "chdir", "error", "job-name", "no-requeue", "open-mode", "output", "signal"),
    *("time", "wait", "wrap"),
)
_VARIABLES_BY_OPTION = {"array": "array-inx", "mem": "mem-per-node", "time": "timelimit"}


def check_request(output: Path, minutes: int, options: Options) -> None:
    """Raise if sbatch would misread the request, or if a tool is missing."""
    require(minutes >= _MIN_MINUTES, f"--time must be at least {_MIN_MINUTES} minutes")
    for name, value in options.items():
        require(re.fullmatch("[a-z][a-z-]+", name), f"{name!r} is no long option of sbatch")
        require(
            name not in _RESERVED_OPTIONS,
            f"--sbatch cannot set {name}, which the sweep sets itself",
        )
        message = f"sbatch cannot read a backslash or a line break in {name} {value!r}"
        require(str(value).isprintable() and "\\" not in str(value), message)
    advice = "in the checkout, pip install '.[slurm]'"
    require(find_spec("submitit"), f"--slurm needs submitit: {advice}")
    for tool in ("sbatch", "srun", "squeue", "scontrol", "scancel"):
        require(shutil.which(tool), f"--slurm needs Slurm, but {tool} is not on the PATH")
    path = str(output.absolute())
    message = f"Slurm cannot log to {path!r}, which has a %, a backslash or a line break"
    require(path.isprintable() and not {"%", "\\"} & set(path), message)


def count_tasks(sweep: Sweep) -> Counter[str]:
    """Return the number of the sweep's tasks in each state."""
    flags = ("--all", "--array", "--noheader", "--format", "%T (%r)", *_select_tasks(sweep))
    lines = _run_command("squeue", *flags).splitlines()
    return Counter(line.replace(" (None)", "").lower() for line in lines)


def format_task_counts(counts: Counter[str]) -> str:
    text = ", ".join(f"{count} {state}" for state, count in sorted(counts.items()))
    return f"Slurm: {text or 'no task'}"


def submit_tasks(sweep: Sweep, minutes: int, options: Options) -> list[str]:
    """Return the IDs of the new job arrays; none if earlier tasks still work on the sweep."""
    with acquire_lock(sweep.directory / "submitting"):
        # A canceled task is listed as completing until SIGKILL reaches it.
        is_queued = any(not state.startswith("completing") for state in count_tasks(sweep))
        if is_queued and not sweep.has_ended():
            return []
        sweep.clear_outcomes()
        # Without srun, the task is the batch shell itself, which `B:` signals.
        python = f"exec {shlex.quote(sys.executable)}"
        executor = SlurmExecutor(sweep.directory / "slurm", _MAX_TIMEOUTS, python=python)
        defaults = {"requeue": True, "signal": "B:USR2@90", "chdir": str(sweep.directory)}
        executor.update_parameters(
            job_name=_get_job_name(sweep),
            time=minutes,
            use_srun=False,
            stderr_to_stdout=True,
            wckey=None,
            array_parallelism=sweep.worker_count,
            additional_parameters={**defaults, **options},
        )
        for name in (*_RESERVED_OPTIONS, *options):  # these variables would override the script
            variable = _VARIABLES_BY_OPTION.get(name, name).upper().replace("-", "_")
            os.environ.pop(f"SBATCH_{variable}", None)
        limit = re.search(
            r"MaxArraySize\s*=\s*([1-9]\d*)", _run_command("scontrol", "show", "config")
        )
        array_ids: list[str] = []
        for copies in batched([sweep] * sweep.worker_count, int(limit[1]) if limit else 1):
            try:
                array_ids.append(executor.map_array(_Task(), copies)[0].job_id.partition("_")[0])
            except (FailedJobError, FailedSubmissionError) as error:
                message = f"Slurm refused a job: {' '.join(str(error).split())}"
                if array_ids:
                    message += f". The earlier jobs will run the sweep: {', '.join(array_ids)}"
                raise AptuneError(message) from error
    return array_ids


def wait_for_tasks(sweep: Sweep, poll_callback: Callable[[], None]) -> None:
    """Wait until every run has ended or no task is left, printing each change of the queue."""
    start, queried_at, last_status = time.monotonic(), float("-inf"), ""
    while not sweep.has_ended():
        poll_callback()
        now = time.monotonic()
        if now - queried_at > min((now - start) / 10, _MAX_POLL_SECONDS):
            queried_at = now
            try:
                if not (counts := count_tasks(sweep)):
                    break
                status = format_task_counts(counts)
            except AptuneError as error:  # a busy controller may answer the next query
                status = str(error)
            if status != last_status:
                print(last_status := status, file=sys.stderr)
        time.sleep(1 + len(sweep.runs) / 500)
    poll_callback()


class _Task:
    """Any task executes any run, so the sweep proceeds with as many as Slurm grants."""

    def __call__(self, sweep: Sweep) -> None:
        os.chdir(sweep.working_directory)
        # These announce preemption or the time limit, after which the task is requeued.
        pool = WorkerPool(sweep, (signal.SIGTERM, signal.SIGUSR2), _IDLE_TIMEOUT_SECONDS)

        def extend_grace_period(*_: object) -> None:
            pool.grace_period = _IDLE_TIMEOUT_SECONDS

        # SIGKILL follows SIGTERM, and may reach a worker well before it reaches this process.
        signal.signal(signal.SIGTERM, extend_grace_period)
        pool.run_workers(gpus := get_visible_gpus(), len(gpus) or 1)
        with acquire_lock(sweep.directory / "submitting"):
            if sweep.has_ended():
                _run_command("scancel", "--state", "PENDING", *_select_tasks(sweep))

    def checkpoint(self, sweep: Sweep) -> DelayedSubmission:
        """Return what submitit requeues. All the state is in the run directories."""
        return DelayedSubmission(self, sweep)


def _get_job_name(sweep: Sweep) -> str:
    """Return a name that differs for the same grid in another output directory."""
    return f"aptune-{hash_values(str(sweep.directory.resolve()))[:10]}"


def _select_tasks(sweep: Sweep) -> list[str]:
    return ["--user", getpass.getuser(), "--name", _get_job_name(sweep)]


def _run_command(*command: str) -> str:
    # These variables would change the output format, and filter what is listed or canceled.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    process = subprocess.run(command, capture_output=True, text=True, errors="replace", env=env)
    require(not process.returncode, f"{command[0]} failed: {' '.join(process.stderr.split())}")
    return process.stdout

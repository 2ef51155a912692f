"""One machine's workers. Each claims the first run that is ready and not yet claimed."""

import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from aptune.errors import AptuneError
from aptune.io.locks import acquire_lock, is_locked
from aptune.runs.directory import LOCK_FILE
from aptune.sweep.plan import Run, Sweep
from aptune.sweep.worker import Worker, WorkerExitError

_POLL_SECONDS = 0.5


def get_visible_gpus() -> list[str]:
    return [gpu.strip() for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu]


def build_environments(gpus: Sequence[str], worker_count: int) -> list[dict[str, str]]:
    """Return the variables that assign each worker a GPU, round-robin, and a share of the cores."""
    threads = {}
    if worker_count > 1 and "OMP_NUM_THREADS" not in os.environ:
        threads["OMP_NUM_THREADS"] = str(max(1, (os.process_cpu_count() or 1) // worker_count))
    devices = [{"CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus] or [{}]
    return [threads | devices[index % len(devices)] for index in range(worker_count)]


@dataclass
class WorkerPool:
    """Executes runs until each has ended or is claimed by a worker of another pool."""

    sweep: Sweep
    #: Workers block these; the parent handles them.
    blocked_signals: Collection[int] = (signal.SIGINT,)
    #: A worker exits after waiting this many seconds for runs that other workers have claimed.
    idle_timeout: float = math.inf
    #: A killed worker's run fails only after this many seconds, as the parent may be killed next.
    grace_period: float = 1
    stop: threading.Event = field(default_factory=threading.Event)

    def run_workers(
        self, gpus: Sequence[str], count: int, poll_callback: Callable[[], None] = lambda: None
    ) -> None:
        environments = build_environments(gpus, count)
        supervisors = [WorkerSupervisor(self, index, env) for index, env in enumerate(environments)]
        with ThreadPoolExecutor(count) as executor:
            try:
                futures = [executor.submit(each.execute_runs) for each in supervisors]
                while wait(futures, _POLL_SECONDS).not_done:
                    poll_callback()
            finally:
                self.stop.set()
                for worker in filter(None, [each.worker for each in supervisors]):
                    worker.process.kill()
        poll_callback()
        for future in futures:
            future.result()


class WorkerSupervisor:
    """A thread that holds a worker's locks, and so survives to record its crash."""

    def __init__(self, pool: WorkerPool, index: int, env: Mapping[str, str]) -> None:
        self.pool, self.sweep, self.env = pool, pool.sweep, env
        self.log = self.sweep.directory / f"logs/{socket.gethostname()}-{os.getpid()}-{index}.log"
        self.pending = dict(self.sweep.runs)
        self.worker: Worker | None = None

    def execute_runs(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, self.pool.blocked_signals)  # a child inherits it
        deadline = time.monotonic() + self.pool.idle_timeout
        try:
            while not self.pool.stop.is_set():
                claimed = self._execute_next_run()
                if claimed is None:
                    deadline = time.monotonic() + self.pool.idle_timeout
                elif claimed == len(self.pending) or (claimed and time.monotonic() > deadline):
                    return
                else:
                    self._wait_idle()
        finally:
            self._close_worker()

    def _execute_next_run(self) -> int | None:
        """Execute a run, or else return the number of runs that other workers have claimed."""
        sweep, claimed_count = self.sweep, 0
        for name, run in list(self.pending.items()):
            if run.dependency in self.pending:
                continue
            with acquire_lock(sweep.get_claim_lock(run), wait=False) as is_ours:
                if sweep.read_outcome(name) is not None:
                    del self.pending[name]
                elif not is_ours:
                    claimed_count += 1
                elif run.dependency and sweep.read_outcome(run.dependency):
                    sweep.write_outcome(name, f"it needs {run.dependency}, which failed")
                else:
                    with acquire_lock(sweep.get_directory_lock(run), wait=False) as is_free:
                        # `aptune run` may be there, or a killed worker that outlasts its claim.
                        if is_free and not any(is_locked(d / LOCK_FILE) for d in run.directories):
                            self._execute_run(run)
                            return None
        return claimed_count

    def _execute_run(self, run: Run) -> None:
        worker = self.worker or self._start_worker()
        try:
            error, is_usable = worker.send_request(run.name)
        except WorkerExitError as cause:
            error, is_usable = f"its worker {cause}", False
            self.pool.stop.wait(self.pool.grace_period)
        if not is_usable:
            self._close_worker()
        if not self.pool.stop.is_set():
            self.sweep.write_outcome(run.name, error)

    def _start_worker(self) -> Worker:
        self.worker = worker = Worker(self.sweep, self.env, self.log)
        if self.pool.stop.is_set():
            worker.process.kill()
        try:
            worker.send_request((self.sweep, self.log))
        except WorkerExitError as cause:  # or this machine would fail one run after another
            raise AptuneError(f"a worker {cause} before its first run: see {self.log}") from None
        return worker

    def _wait_idle(self) -> None:
        try:
            if self.worker:
                self.worker.send_request(None)
        except WorkerExitError:
            self._close_worker()
        self.pool.stop.wait(_POLL_SECONDS)

    def _close_worker(self) -> None:
        if self.worker:
            self.worker.close()
        self.worker = None

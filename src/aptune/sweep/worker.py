"""The process that executes runs one after another, so that imports are paid for once."""

import gc
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from subprocess import PIPE, Popen
from typing import Any, BinaryIO

from aptune.errors import AptuneError, format_error
from aptune.plugins import load_plugins
from aptune.startup import configure_gc
from aptune.sweep.plan import Sweep
lazy from aptune.sweep.grid import execute_run
lazy from aptune.sweep.prefetch import FeaturePrefetcher
lazy from aptune.third_party.host import load_checkout

_SCRIPT = "import sys; sys.path[:] = sys.argv[1:]; from aptune.sweep.worker import main; main()"


class WorkerExitError(Exception):
    """The worker process has exited. The message says how."""


class Worker:
    """A handle on a worker process, whose output goes to `log`."""

    def __init__(self, sweep: Sweep, env: Mapping[str, str], log: Path) -> None:
        log.parent.mkdir(parents=True, exist_ok=True)
        command, env = [sys.executable, "-c", _SCRIPT, *sweep.module_paths], {**os.environ, **env}
        with log.open("a") as file:
            stderr = None if sweep.worker_count == 1 and sys.stderr.isatty() else file  # for bars
            self.process = Popen(command, stdin=PIPE, stdout=PIPE, stderr=stderr, env=env)

    def send_request(self, request: tuple[Sweep, Path] | str | None) -> tuple[str, bool]:
        """Send the sweep and log first; then a run's name, or None to release the feature cache.

        Return the run's error or "", and whether the process is still usable.
        """
        assert self.process.stdin and self.process.stdout
        with suppress(EOFError, OSError, pickle.UnpicklingError):
            pickle.dump(request, self.process.stdin)
            self.process.stdin.flush()
            return pickle.load(self.process.stdout)
        if (status := self.process.wait()) >= 0:
            raise WorkerExitError(f"exited with status {status}")
        hint = ", as when memory runs out" if status == -signal.SIGKILL else ""
        raise WorkerExitError(f"was killed by {signal.Signals(-status).name}{hint}")

    def close(self) -> None:
        """Kill the process. Runs and features are written so that this loses at most an epoch."""
        with suppress(OSError), self.process:
            self.process.kill()
        self.process.wait()


def main() -> None:
    """Answer the requests of `Worker.send_request`."""
    requests: SimpleQueue[Any] = SimpleQueue()
    reader, writer = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb", buffering=0)
    sweep, log = pickle.load(reader)
    threading.Thread(target=_receive_requests, args=(reader, requests), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 1)
    sys.stdout = os.fdopen(1, "w", 1, "utf-8", "backslashreplace")
    configure_gc()  # or the collection after every run would traverse torch's objects
    load_plugins(sweep.plugins)
    if sweep.host:
        load_checkout(sweep.host)

    prefetcher, response = FeaturePrefetcher(sweep), ("", True)
    while True:
        writer.write(pickle.dumps(response))
        name, response = requests.get(), ("", True)
        if name is None:
            prefetcher.release_reservation()
            continue
        try:
            prefetcher.prefetch_features(run := sweep.runs[name])
            execute_run(run, sweep)
        except (AptuneError, OSError, FloatingPointError) as error:
            response = (str(error) or format_error(error), True)
        except Exception as error:  # a GPU may be unusable from now on
            traceback.print_exc(file=sys.stdout)
            response = (f"{type(error).__name__}: {format_error(error)} (see {log})", False)
        gc.collect()  # a trainer's reference cycles hold its memory


def _receive_requests(reader: BinaryIO, requests: SimpleQueue[Any]) -> None:
    """Queue requests until the pipe closes, then exit, so that no worker outlives its parent."""
    try:
        while True:
            requests.put(pickle.load(reader))
    finally:
        os._exit(1)

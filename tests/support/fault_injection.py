"""Commands in real processes, with a fault injected at a chosen point (see benchmarks/kills.py).

Each is forked from one parent that has CLIP loaded and runs no thread, so it starts at once.
"""

import errno
import gc
import io
import json
import multiprocessing
import os
import resource
import signal
import sys
import threading
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

# Lazy, so that the parent can set its environment variables before PyTorch reads them.
lazy import torch
lazy from tqdm import tqdm

lazy from aptune.backbone.clip import load_shared_backbone
lazy from aptune.backbone.hardware import Hardware
lazy from aptune.cache import device, disk
lazy from aptune.cli import main
lazy from aptune.engine import loop

_TICK_SECONDS = 0.004
_WRITING_MODULES = {
    "aptune.engine.checkpoints",
    "aptune.io.files",
    "aptune.runs.directory",
    "aptune.runs.tee",
}
_PRELOADED_MODULES = ("sklearn.metrics", "aptune.classifier", "aptune.experiments.protocols")
_AUDITED_OPERATIONS = {
    "open": "open",
    "os.rename": "rename",
    "os.remove": "remove",
    "os.rmdir": "remove",
}


class FaultPoint(NamedTuple):
    """A point at which a fault can be injected: the one with `number` in its `phase`.

    In the phases `saving` and `cache`, it precedes a file `operation` such as "open metrics.json",
    which writes `size` bytes. In `training` and `other`, it is a tick of the CPU timer.
    """

    phase: str
    number: int
    operation: str = ""
    size: int = 0


class Fault(NamedTuple):
    """A fault of one `kind`, injected at `point`.

    `kill` and `stop` send that signal. `limit` caps the size of files at `value` bytes. `tear`
    kills the process once a file has `value` bytes. `fill` writes to the path `value` until its
    disk is full.
    """

    kind: str
    point: FaultPoint
    value: object = 0


class Outcome(NamedTuple):
    """How a command ended. After a kill in `kill_phase`, `status` is minus the signal number."""

    status: int
    stderr: str
    points: list[FaultPoint]
    kill_phase: str

    def find_point(self, operation):
        return next(point for point in self.points if point.operation == operation)

    def select_points(self, phase):
        return [point for point in self.points if point.phase == phase]


class FaultInjectionPool(ProcessPoolExecutor):
    """One parent process, which forks a child for each `aptune` command."""

    def __init__(self):
        super().__init__(1, multiprocessing.get_context("spawn"), _initialize_parent)

    def start_command(self, arguments, cache, fault=None, cap_gib=1):
        """Start `aptune arguments` with the feature cache `cache`, and return its process ID."""
        environment = {"APTUNE_CACHE": str(cache), "APTUNE_CACHE_GIB": str(cap_gib)}
        return self.submit(_spawn_child, list(map(str, arguments)), environment, fault).result()

    def wait_for_exit(self, pid):
        return self.submit(_collect_outcome, pid).result()

    def wait_until_stopped(self, pid):
        assert os.WIFSTOPPED(self.submit(os.waitpid, pid, os.WUNTRACED).result()[1])

    def run_command(self, arguments, cache, fault=None, cap_gib=1):
        return self.wait_for_exit(self.start_command(arguments, cache, fault, cap_gib))


def _initialize_parent():
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", TOKENIZERS_PARALLELISM="false")
    for name in _PRELOADED_MODULES:
        import_module(name)
    torch.set_num_threads(1)
    backbone = load_shared_backbone("ViT-B/32", Hardware.from_preferences())
    backbone.tokenize_prompts([str(len(backbone.blank_features))])
    torch.optim.SGD([torch.zeros(1)], 1).step()  # the first step imports many modules
    loop._TRAINING_TIME_PER_SAVE = 0  # otherwise so short a run would rarely save
    device.MAX_CPU_TABLE_BYTES = 0  # memory-map the cache entries, as a large run does
    disk.SPARE_BYTES = 0  # otherwise the cache would store nothing on a small disk
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a kill would leak
    gc.freeze()


_pipes_by_pid = {}


def _spawn_child(arguments, environment, fault):
    reader, writer = os.pipe()
    if pid := os.fork():
        os.close(writer)
        _pipes_by_pid[pid] = reader
        return pid
    status, injector = os.EX_SOFTWARE, _FaultInjector(fault, writer)
    try:
        os.environ.update(environment)
        sys.stdout, sys.stderr = io.StringIO(), io.StringIO()
        injector.install_hooks()
        status = main(arguments)
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            injector.send_report()
        finally:
            os._exit(status)


def _collect_outcome(pid):
    with open(_pipes_by_pid.pop(pid)) as pipe:
        stderr, points, kill_phase = json.loads(pipe.read() or '["", [], ""]')
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return Outcome(status, stderr, [FaultPoint(*point) for point in points], kill_phase)


def _get_phase(frame):
    """Return the phase of the run, from the call stack that ends in `frame`."""
    calls = [
        (caller.f_globals.get("__name__", ""), caller.f_code.co_name)
        for caller, _ in traceback.walk_stack(frame)
    ]
    modules = {module for module, _ in calls}
    if any(module == "aptune.cache.disk" and name != "read_entry" for module, name in calls):
        return "cache"
    if modules & _WRITING_MODULES:
        return "saving"
    is_solving = any(
        module.startswith("aptune.methods.") and name == "fit" for module, name in calls
    )
    return "training" if is_solving or "aptune.engine.loop" in modules else "other"


class _FaultInjector:
    """Records the fault points from audit events and a timer, and injects `fault` at its own."""

    def __init__(self, fault, pipe):
        self.fault, self.pipe = fault, pipe
        self.points, self.counts_by_phase, self.open_points = [], Counter(), {}
        self.tearing_thread, self.has_reported = None, False

    def install_hooks(self):
        signal.signal(signal.SIGPROF, self._on_tick)
        signal.siginterrupt(signal.SIGPROF, False)
        signal.setitimer(signal.ITIMER_PROF, _TICK_SECONDS, _TICK_SECONDS)
        sys.addaudithook(self._on_audit_event)

    def send_report(self, kill_phase=""):
        if not self.has_reported:
            self.has_reported = True
            points = [] if kill_phase else self.points  # a kill must not block on a full pipe
            content = json.dumps([sys.stderr.getvalue()[-4000:], points, kill_phase]).encode()
            with open(self.pipe, "wb") as pipe:
                pipe.write(content)

    def _on_tick(self, _, frame):
        if (phase := _get_phase(frame)) in ("training", "other"):
            self._record_point(phase, "")

    def _on_audit_event(self, event, arguments):
        is_read_only = event == "open" and not arguments[2] & ~os.O_CLOEXEC
        if event not in _AUDITED_OPERATIONS or is_read_only:
            return
        if isinstance(arguments[0], int) or self.has_reported:
            return
        phase, path = _get_phase(sys._getframe()), os.fspath(arguments[0])
        if phase not in ("saving", "cache"):
            return
        if self.tearing_thread == threading.get_ident():  # its write was truncated: no cleanup
            self._kill_process(phase)
        name = os.path.basename(arguments[1] if event == "os.rename" else path)
        if event == "os.rename" and path in self.open_points:  # only now is its final name known
            point = self.open_points.pop(path)
            point[2:] = f"open {name}", os.path.getsize(path)
        point = self._record_point(phase, f"{_AUDITED_OPERATIONS[event]} {name}")
        if event == "open":
            self.open_points[path] = point

    def _record_point(self, phase, operation):
        """Return the new point as a mutable row, after injecting the fault if it is due."""
        index = self.counts_by_phase[phase]
        self.counts_by_phase[phase] += 1
        point = [phase, index, operation, 0]
        self.points.append(point)
        if self.fault and self.fault.point[:2] == (phase, index):
            fault, self.fault = self.fault, None
            self._inject_fault(fault, phase)
        return point

    def _inject_fault(self, fault, phase):
        match fault.kind:
            case "kill":
                self._kill_process(phase)
            case "stop":
                os.kill(os.getpid(), signal.SIGSTOP)
            case "fill":
                _fill_disk(fault.value)
            case "limit" | "tear":
                resource.setrlimit(resource.RLIMIT_FSIZE, (fault.value, fault.value))
                self.tearing_thread = threading.get_ident() if fault.kind == "tear" else None

    def _kill_process(self, phase):
        with suppress(OSError):
            self.send_report(phase)
        os.kill(os.getpid(), signal.SIGKILL)


def _fill_disk(path: Path):
    """Write to `path` until its disk is full."""
    stat = os.statvfs(path.parent)
    assert stat.f_blocks * stat.f_frsize < 2**28, "only for a small disk that the test has mounted"
    with open(path, "wb", buffering=0) as file:
        try:
            while True:
                file.write(bytes(2**16))
        except OSError as error:
            assert error.errno == errno.ENOSPC

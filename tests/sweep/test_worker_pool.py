"""Workers' environments, locks and termination."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from aptune.io.locks import acquire_lock
from aptune.runs.directory import RunDirectory
from aptune.sweep import worker
from aptune.sweep.worker_pool import WorkerPool, build_environments, get_visible_gpus
from tests.support.sweeps import plan_small_sweep, wait_until

# A worker that starts at once, and reports every run as done.
STUB_WORKER = """
import pickle, sys, time
while True:
    if isinstance(pickle.load(sys.stdin.buffer), str):
        pass
    pickle.dump(("", True), sys.stdout.buffer)
    sys.stdout.flush()
"""
RUN_POOL = """
import pickle, signal, sys
from aptune.sweep.worker_pool import WorkerPool
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
WorkerPool(pickle.load(sys.stdin.buffer)).run_workers([], 1)
"""
RUN_TASK = """
import pickle, sys
from aptune.sweep import slurm, worker
slurm._run_command, worker._SCRIPT = print, sys.argv[1]
sweep = pickle.load(sys.stdin.buffer)
assert "torch" not in sys.modules
slurm._Task()(sweep)
"""


def start_process(sweep, *arguments):
    process = psutil.Popen([sys.executable, "-c", *arguments], stdin=subprocess.PIPE)
    process.stdin.write(pickle.dumps(sweep))
    process.stdin.close()
    return process


def test_workers_get_the_visible_gpus_round_robin(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,GPU-ab")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 12)
    environments = build_environments(get_visible_gpus(), 3)
    assert [env["CUDA_VISIBLE_DEVICES"] for env in environments] == ["5", "GPU-ab", "5"]
    assert {env["OMP_NUM_THREADS"] for env in environments} == {"4"}
    assert build_environments([], 1) == [{}]


@pytest.mark.slow
@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_its_sweep_and_no_run_counts_as_failed(root, stop_signal):
    sweep = plan_small_sweep(root, [1])
    process = start_process(sweep, RUN_POOL)
    while process.poll() is None and not any(c.num_threads() > 1 for c in process.children()):
        time.sleep(0.01)
    (child,) = process.children()
    assert list(sweep.read_states().values()) == ["running"]
    process.send_signal(stop_signal)
    process.wait(10)
    assert not psutil.wait_procs([child], 5)[1] or child.status() == psutil.STATUS_ZOMBIE
    assert list(sweep.read_states().values()) == ["to do"]


@pytest.mark.slow
def test_a_run_waits_while_another_process_is_in_its_directory(root, monkeypatch):
    """A preempted worker, for example, exits later than the task that holds its claim."""
    monkeypatch.setattr(worker, "_SCRIPT", STUB_WORKER)
    sweep = plan_small_sweep(root, [1])
    (run,) = sweep.runs.values()
    thread = threading.Thread(target=WorkerPool(sweep).run_workers, args=[[], 1], daemon=True)
    with RunDirectory(run.directories[0]).claim_for({}, 1, "", writes_log=False):
        thread.start()
        thread.join(1.5)
        assert not sweep.read_outcomes()
    thread.join()
    assert sweep.read_outcomes() == {run.name: ""}


@pytest.mark.slow
def test_a_preempted_task_records_no_failure_if_its_worker_is_killed_first(root, tmp_path):
    sweep = plan_small_sweep(root, [1])
    busy_worker = STUB_WORKER.replace("pass", "open('busy', 'w'); time.sleep(60)")
    task = start_process(sweep, RUN_TASK, busy_worker)
    wait_until(lambda: task.poll() is not None or (tmp_path / "busy").exists())
    (child,) = task.children()
    for process in (child, task):
        process.terminate()
    time.sleep(0.2)
    assert child.status() != psutil.STATUS_ZOMBIE
    child.kill()
    time.sleep(2)
    task.kill()
    task.wait()
    assert list(sweep.read_states().values()) == ["to do"]


def test_ood_scores_are_not_running_while_their_model_trains(root):
    sweep = plan_small_sweep(root, [1], "ood")
    training, _ = sweep.runs.values()
    with acquire_lock(sweep.get_directory_lock(training)):
        assert list(sweep.read_states().values()) == ["running", "to do"]
        sweep.write_outcome(training.name, "")
        assert list(sweep.read_states().values())[1] == "running"

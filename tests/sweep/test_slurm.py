"""`aptune sweep --slurm`, on a real Slurm of one node that the tests start on loopback."""

import getpass
import ipaddress
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from aptune.cli import main
from tests.support.sweeps import install_plugin, wait_until

pytestmark = pytest.mark.slow
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={directory}/munge.socket,cred_expire=5
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
JobRequeue=0
KillWait=0
MaxArraySize=2
NodeName=one NodeHostname={host} NodeAddr=127.0.0.1 CPUs=1 RealMemory=4000
PartitionName=low Nodes=one Default=YES PriorityTier=1
PartitionName=high Nodes=one PriorityTier=2 PreemptMode=OFF
PartitionName=closed Nodes=one State=DOWN
"""
SLURM_FLAGS = ["--slurm", "--gpus", "0", "--cpus", "1", "--mem", "2G"]


def run_slurm_command(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def find_free_ports(count):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


@pytest.fixture(scope="module")
def cluster():
    pytest.importorskip("submitit")
    path = f"{os.environ['PATH']}:/usr/sbin"
    tools = {name: shutil.which(name, path=path) for name in ("munged", "slurmctld", "slurmd")}
    if not all(tools.values()):
        pytest.skip("Slurm is not installed: apt-get install slurm-wlm munge")
    host = socket.gethostname()
    if not ipaddress.ip_address(socket.gethostbyname(host)).is_loopback:
        pytest.skip("Slurm listens on the address of the host's name, which is not loopback")

    with ExitStack() as stack:
        directory = Path(
            stack.enter_context(tempfile.TemporaryDirectory())
        )  # a socket's path is short
        (directory / "munge.key").write_bytes(os.urandom(64))
        (directory / "munge.key").chmod(0o600)
        (directory / "spool").mkdir()
        values = {
            "host": host.split(".")[0],
            "ports": find_free_ports(2),
            "user": getpass.getuser(),
        }
        (directory / "slurm.conf").write_text(CONFIG.format(directory=directory, **values))
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
            patch.delenv(name)
        patch.setenv("SLURM_CONF", str(directory / "slurm.conf"))

        def start_daemon(name, *arguments):
            with (directory / f"{name}.out").open("w") as log:
                daemon = psutil.Popen(
                    [tools[name], *arguments], stdout=log, stderr=log, cwd=directory
                )
            stack.callback(daemon.wait)
            stack.callback(daemon.kill)
            return daemon

        files = [f"--{kind}-file={directory}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start_daemon(
            "munged", "--foreground", "--force", f"--socket={directory}/munge.socket", *files
        )
        wait_until((directory / "munge.socket").exists, 30)
        daemons = [start_daemon("slurmctld", "-D", "-i"), start_daemon("slurmd", "-D", "-N", "one")]
        wait_until(lambda: run_slurm_command("sinfo", "-h", "-p", "low", "-o", "%T") == "idle", 60)
        listening = [c for d in daemons for c in d.net_connections() if c.status == "LISTEN"]
        assert [ipaddress.ip_address(c.laddr.ip).is_loopback for c in listening] == [True, True]
        yield


@pytest.fixture
def arguments(cluster, root):
    """A sweep whose relative paths contain shell metacharacters."""
    paths = ["--data", root.name, "--output", "it's $(touch x); #1"]
    yield ["caltech101", *paths, "--config", "vit_b32", "--shots", "1"]
    run_slurm_command("scancel", "--user", getpass.getuser())
    wait_until(lambda: not run_slurm_command("squeue", "-h", "-a"))


def test_arrays_respect_the_clusters_size_limit_and_are_submitted_once(
    arguments, capsys, monkeypatch
):
    monkeypatch.setenv("SBATCH_JOB_NAME", "mine")
    comment = "it's `id` #1"
    sweep = ["sweep", *arguments, *SLURM_FLAGS, "--partition", "closed", "--time", "7", "--detach"]
    sweep += ["--sbatch", f"comment={comment}"]
    for expected in ("Submitted as job", "Already submitted"):
        assert main(sweep) == 0
        assert expected in capsys.readouterr().err
    tasks = [
        line.split("|")
        for line in run_slurm_command("squeue", "-hr", "-o", "%F|%l|%m|%k").splitlines()
    ]
    assert [task[1:] for task in tasks] == [["7:00", "2G", comment]] * 3
    assert len({task[0] for task in tasks}) == 2
    assert main([*sweep, "--status"]) == 0
    assert "Runs: 3 to do\nSlurm: 3 pending" in capsys.readouterr().out
    assert main([*sweep, "--force"]) == 1
    assert "scancel them" in capsys.readouterr().err


def test_a_sweep_that_was_just_canceled_is_submitted_again(arguments, tmp_path, capsys):
    sweep = ["sweep", *arguments, "--seeds", "1", *SLURM_FLAGS, "--detach"]
    assert main(sweep) == 0
    wait_until(lambda: list(tmp_path.glob("*/.sweeps/*/logs/*")))
    capsys.readouterr()
    (node,) = [p for p in psutil.Process().children() if p.name() == "slurmd"]
    node.suspend()  # for the half minute that a task usually has after SIGTERM
    try:
        run_slurm_command("scancel", "--user", getpass.getuser())
        assert run_slurm_command("squeue", "-h", "-o", "%T") == "COMPLETING"
        assert main([*sweep, "--partition", "closed"]) == 0
    finally:
        node.resume()
    assert "Submitted as job" in capsys.readouterr().err


def test_a_request_that_slurm_would_misread_or_refuses_fails_in_one_line(
    arguments, run_failing_command
):
    sweep = ["sweep", *arguments, *SLURM_FLAGS]
    assert "invalid partition" in run_failing_command(*sweep, "--partition", "none").lower()
    assert "line break" in run_failing_command(*sweep, "--sbatch", "comment=a\ntouch x")
    assert "sets itself" in run_failing_command(*sweep, "--sbatch", "job-name=mine")
    assert "has a %" in run_failing_command(*sweep, "--output", "100%j")
    assert not run_slurm_command("squeue", "-h", "-a")


def test_a_run_that_is_preempted_and_timed_out_reaches_the_uninterrupted_result(
    arguments, tmp_path, capsys
):
    arguments += ["--seeds", "1", "OPTIM.MAX_EPOCH", "16", "TRAIN.CHECKPOINT_FREQ", "4"]
    arguments += ["APTUNE.VIEWS", "1", "APTUNE.MC_PASSES", "0"]
    assert main(["sweep", *arguments, *SLURM_FLAGS, "--detach"]) == 0
    job = run_slurm_command("squeue", "-h", "-o", "%i")

    def start_requeued_job(restarts):
        """Skip the delay that Slurm imposes on a requeued job."""
        fields = ("JobState=PENDING", f"Restarts={restarts}")
        wait_until(
            lambda: all(
                field in run_slurm_command("scontrol", "show", "job", job) for field in fields
            )
        )
        time.sleep(1)  # its credential was revoked for that second
        run_slurm_command("scontrol", "update", f"JobId={job}", "StartTime=now")

    wait_until(lambda: list(tmp_path.glob("*/.sweeps/*/logs/*")))
    run_slurm_command(
        "scancel", "--batch", "--signal", "USR2", job
    )  # Slurm's warning of the time limit
    start_requeued_job(1)

    checkpoint = wait_until(lambda: list(tmp_path.glob("*/caltech101/APT/*/seed1/*/model*")))[0]
    directory = checkpoint.parents[1]
    log = max(tmp_path.glob("*/.sweeps/*/logs/*"), key=os.path.getmtime)
    (worker,) = psutil.Process(int(log.stem.split("-")[-2])).children()
    worker.suspend()  # or it would finish before the scheduler's next cycle
    run_slurm_command(
        "sbatch", "--partition", "high", "--mem", "1G", "--output", os.devnull, "--wrap", "true"
    )
    with suppress(psutil.NoSuchProcess):
        # Slurm sends SIGCONT some time before SIGKILL.
        wait_until(
            lambda: worker.suspend() or worker.status() == psutil.STATUS_ZOMBIE, interval=0.01
        )
    start_requeued_job(2)
    assert not (directory / "metrics.json").exists()

    assert main(["sweep", *arguments, *SLURM_FLAGS]) == 0
    output = capsys.readouterr()
    assert "Already submitted" in output.err and "Caltech101  APT" in output.out
    assert "Resuming from" in (directory / "log.txt").read_text()
    assert main(["run", *arguments, "--output", "uninterrupted"]) == 0
    (uninterrupted,) = tmp_path.glob("uninterrupted/**/logits.npy")
    assert np.array_equal(np.load(uninterrupted), np.load(directory / "logits.npy"))
    assert not list(tmp_path.rglob("x"))


def test_a_users_method_reaches_the_tasks_and_an_edit_is_noticed(
    arguments, tmp_path, run_sweep, capsys, monkeypatch
):
    arguments += ["--import", "methods/scaled.py", "--trainer", "Scaled", "--seeds", "1"]
    with install_plugin(tmp_path / "methods/scaled.py") as write_plugin:
        assert "Caltech101  Scaled" in run_sweep(*arguments, *SLURM_FLAGS)[2]
        write_plugin(factor=3)
        with monkeypatch.context() as patch:  # as if the earlier command's tasks were still queued
            patch.setattr("aptune.sweep.slurm.submit_tasks", lambda *_: [])
            assert main(["sweep", *arguments, *SLURM_FLAGS]) == 1
        output = capsys.readouterr()
        assert not output.out and "Scaled.compute_tuned_logits has changed" in output.err
        assert "Caltech101  Scaled" in run_sweep(*arguments, *SLURM_FLAGS, "--force")[2]
    assert len(list(tmp_path.glob("*/caltech101/Scaled/*/seed1/.previous/metrics.json"))) == 1

"""Real processes under kills, concurrent runs, full disks and files that change during a run."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

if sys.platform != "linux":
    pytest.skip("fault injection needs Linux", allow_module_level=True)

from tests.support.datasets import IMAGE_DIRECTORY
from tests.support.fault_injection import Fault, FaultInjectionPool, FaultPoint
from tests.support.runs import read_files, read_metrics
from tests.support.trials import Trials, read_result

pytestmark = pytest.mark.slow

DISK_FULL = r"aptune: error: [^\n]*free disk space, then repeat the command\): '[^\n]*/{}'\n$"


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    with FaultInjectionPool() as pool:
        yield Trials(pool, tmp_path_factory.mktemp("trials"))


@pytest.fixture
def disk(tmp_path):
    """A disk of 8 MiB, or None where mounting is not allowed."""
    path = tmp_path / "disk"
    path.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", path]
    mounted = shutil.which("mount") and not subprocess.run(command, capture_output=True).returncode
    yield path if mounted else None
    if mounted:
        subprocess.run(["umount", path], check=True)


def find_point(trials, scenario, operation):
    return trials.get_reference(scenario).outcome.find_point(operation)


def find_first_cache_write(trials):
    points = trials.get_reference("APT").outcome.select_points("cache")
    return next(point for point in points if point.size)


def assert_matches_reference(trials, scenario, cache=None, output=None, data=None):
    """Run `scenario`, which must succeed with the result of its reference run."""
    trials.get_reference(scenario)
    arguments = trials.build_arguments(scenario, output, data)
    outcome = trials.pool.run_command(arguments, cache or trials.cache)
    assert outcome.status == 0, outcome.stderr
    assert trials.list_differences(scenario, output) == []


def get_error(trials, scenario, fault=None, output=None, data=None):
    """Run `scenario`, which must fail, and return its stderr."""
    arguments = trials.build_arguments(scenario, output, data)
    outcome = trials.pool.run_command(arguments, trials.cache, fault)
    assert outcome.status == 1, outcome.stderr
    return outcome.stderr


def kill_run(trials, scenario, operation, data=None):
    """Run `scenario`, kill it just before `operation`, and return its run directory."""
    fault = Fault("kill", find_point(trials, scenario, operation))
    trials.reset_output(scenario)
    arguments = trials.build_arguments(scenario, data=data)
    assert trials.pool.run_command(arguments, trials.cache, fault).status == -signal.SIGKILL
    return next(trials.output.rglob("run.json")).parent


def replace_pixels(image):
    """Change the pixels of `image` but not its inode, size or times. Return its old content."""
    stat, content = image.stat(), image.read_bytes()
    image.write_bytes(content[:-2048] + bytes(2048))
    os.utime(image, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    return content


@pytest.mark.parametrize(
    ("scenario", "kind", "operation"),
    [
        ("APT", "tear", "open model.pth.tar-3"),
        ("APT", "kill", "remove model.pth.tar-3"),
        ("CoOp", "tear", "open log.txt"),
        ("CoOp", "kill", "open model.pth.tar-1"),  # the best model is then ahead of the latest
        ("CoOp", "tear", "open evidence.jsonl"),
        ("fit", "kill", "rename logits.npy"),
        ("overwrite", "kill", "rename ready"),
        ("overwrite", "kill", "rename moving"),
    ],
)
def test_a_run_killed_while_saving_resumes_to_the_reference(trials, scenario, kind, operation):
    point = find_point(trials, scenario, operation)
    fault = Fault(kind, point, point.size * 2 // 3)
    assert trials.kill_and_resume(scenario, fault) == ("saving", [])


def test_a_fit_killed_as_soon_as_it_counts_as_finished_has_its_threshold(trials):
    next_point = FaultPoint("saving", find_point(trials, "fit", "rename metrics.json").number + 1)
    assert trials.kill_and_resume("fit", Fault("kill", next_point)) == ("saving", [])


def test_a_run_killed_in_training_resumes_to_the_reference(trials):
    ticks = trials.get_reference("CoOp").outcome.select_points("training")
    fault = Fault("kill", ticks[len(ticks) // 3])
    assert trials.kill_and_resume("CoOp", fault) == ("training", [])


def test_a_run_killed_while_writing_a_cache_entry_resumes_to_the_reference(trials):
    fault = Fault("tear", find_first_cache_write(trials), 1000)
    cache = trials.copy_cache_without("train/zero/*")
    assert trials.kill_and_resume("APT", fault, cache) == ("cache", [])
    assert {path.stat().st_size for path in cache.glob("bank/*/.*.partial")} >= {1000}


@pytest.mark.parametrize(("scenario", "name"), [("CoOp", "logits.npy"), ("overwrite", "log.txt")])
def test_a_second_process_in_a_run_directory_is_refused_and_changes_nothing(trials, scenario, name):
    fault = Fault("stop", find_point(trials, scenario, f"rename {name}"))
    trials.reset_output(scenario)
    pid = trials.pool.start_command(trials.build_arguments(scenario), trials.cache, fault)
    trials.pool.wait_until_stopped(pid)
    try:
        before = read_files(trials.output)
        assert "another process is running in" in get_error(trials, scenario)
        assert read_files(trials.output) == before
    finally:
        os.kill(pid, signal.SIGCONT)
    assert trials.pool.wait_for_exit(pid).status == 0
    assert trials.list_differences(scenario) == []


def test_four_runs_share_a_feature_cache_while_they_evict_from_it(trials, tmp_path):
    scenarios = ("CoOp", "APT", "CoOp", "CoOp")
    jobs = [(scenario, tmp_path / str(index)) for index, scenario in enumerate(scenarios)]
    for scenario in ("APT", "CoOp"):
        trials.get_reference(scenario)
    cache = trials.copy_cache_without("train/zero/*")
    unused_entries = [cache / "bank/ff" / f"ff{index}.safetensors" for index in range(100)]
    unused_entries[0].parent.mkdir(exist_ok=True)
    for entry in unused_entries:
        entry.write_bytes(bytes(2**16))
        os.utime(entry, (1, 1))
    cap_bytes = sum(entry.stat().st_blocks * 512 for entry in trials.cache.glob("bank/??/*"))
    pids = [
        trials.pool.start_command(trials.build_arguments(*job), cache, cap_gib=cap_bytes / 2**30)
        for job in jobs
    ]
    assert [trials.pool.wait_for_exit(pid).status for pid in pids] == [0] * 4
    assert [trials.list_differences(*job) for job in jobs] == [[]] * 4
    assert not all(entry.exists() for entry in unused_entries)
    assert sum(entry.stat().st_size for entry in cache.glob("bank/*/*.safetensors")) <= cap_bytes


@pytest.mark.parametrize("name", ["log.txt", "model.pth.tar-3", "logits.npy"])
def test_a_full_disk_is_reported_and_the_run_resumes_once_space_is_free(
    trials, disk, tmp_path, name
):
    point, output = find_point(trials, "CoOp", f"open {name}"), (disk or tmp_path) / "output"
    fault = Fault("fill", point, disk / "filler") if disk else Fault("limit", point, 10)
    assert re.search(DISK_FULL.format(name), get_error(trials, "CoOp", fault, output))
    assert not any(output.rglob("metrics.json"))
    if disk:
        (disk / "filler").unlink()
    assert_matches_reference(trials, "CoOp", output=output)


def test_a_disk_that_fills_within_a_log_line(trials):
    header = find_point(trials, "CoOp", "open log.txt")
    trials.reset_output()
    message = get_error(trials, "CoOp", Fault("limit", header, header.size + 30))
    assert re.search(DISK_FULL.format("log.txt"), message)
    assert_matches_reference(trials, "CoOp")


def test_a_full_disk_under_overwrite_keeps_the_old_run(trials):
    fault = Fault("limit", find_point(trials, "overwrite", "open logits.npy"), 10)
    trials.reset_output("overwrite")
    assert re.search(DISK_FULL.format("logits.npy"), get_error(trials, "overwrite", fault))
    assert read_result(trials.output) == trials.get_reference("fit").result


def test_a_full_disk_under_the_feature_cache_changes_no_result(trials, disk):
    if disk is None:
        pytest.skip("this needs a disk of its own, and mounting is not allowed")
    trials.get_reference("CoOp")
    fault = Fault("fill", find_first_cache_write(trials), disk / "filler")
    cache = shutil.copytree(trials.copy_cache_without("train/zero/*"), disk / "cache")
    before = set(cache.glob("bank/??/*"))
    trials.reset_output()
    outcome = trials.pool.run_command(trials.build_arguments("CoOp"), cache, fault)
    assert (outcome.status, trials.list_differences("CoOp")) == (0, [])
    added = set(cache.glob("bank/??/*")) - before
    assert len(added) < 4  # other threads may have written some before the disk was full
    assert {entry.suffix for entry in added} <= {".safetensors"}


def test_the_data_may_be_read_only(trials, disk, tmp_path):
    data = shutil.copytree(trials.data, (disk or tmp_path) / "data")
    before = read_files(data)
    if disk:
        subprocess.run(["mount", "-o", "remount,ro", disk], check=True)
    else:  # this does not stop root, but the snapshot would show a write
        subprocess.run(["chmod", "-R", "a-w", data], check=True)
    assert_matches_reference(trials, "CoOp", output=tmp_path / "output", data=data)
    assert read_files(data) == before


def test_mapped_cache_entries_that_are_truncated_or_overwritten_during_a_run(trials):
    fault = Fault("stop", find_point(trials, "APT", "open model.pth.tar-2"))
    cache = trials.copy_cache_without("no-such-image")
    trials.reset_output()
    pid = trials.pool.start_command(trials.build_arguments("APT"), cache, fault)
    trials.pool.wait_until_stopped(pid)
    try:
        maps = Path(f"/proc/{pid}/maps").read_text()
        truncated, overwritten, *_ = sorted(set(re.findall(r"/.*-tokens\.safetensors", maps)))
        os.truncate(truncated, 0)
        with open(overwritten, "r+b") as file:
            file.seek(5000)
            file.write(bytes(20_000))
    finally:
        os.kill(pid, signal.SIGCONT)
    assert (trials.pool.wait_for_exit(pid).status, trials.list_differences("APT")) == (0, [])


def test_the_advice_for_a_truncated_checkpoint_recovers_the_run(trials):
    run = kill_run(trials, "CoOp", "open model.pth.tar-6")
    latest = run / "prompt_learner/model.pth.tar-5"
    os.truncate(latest, 1000)
    assert f"{latest} is damaged or truncated. Delete it" in get_error(trials, "CoOp")
    latest.unlink()
    assert_matches_reference(trials, "CoOp")
    assert "after epoch 4" in (run / "log.txt").read_text()


def test_the_last_model_never_substitutes_for_a_lost_best_one(trials):
    run = kill_run(trials, "CoOp", "open calibration.json")
    best = run / "prompt_learner/model-best.pth.tar"
    os.truncate(best, 0)
    assert f"or delete {run} and train again" in get_error(trials, "CoOp")
    best.unlink()
    assert f"{best}, is missing" in get_error(trials, "CoOp")


@pytest.mark.parametrize(
    ("scenario", "splits", "is_finished"),
    [("CoOp", "train val test", True), ("CoOp", "train test", False), ("fit", "train", False)],
)
def test_the_error_for_a_modified_image_names_its_split(
    trials, tmp_path, scenario, splits, is_finished
):
    data = shutil.copytree(trials.data, tmp_path / "data")
    if is_finished:
        trials.get_reference(scenario)
        trials.reset_output()
        shutil.copytree(trials.directory / scenario, trials.output)
    else:
        kill_run(trials, scenario, "open checkpoint", data)
    before = read_files(trials.output)
    for split in splits.split():
        image = min((data / IMAGE_DIRECTORY).glob(f"{split}/*/*"))
        content = replace_pixels(image)
        message = get_error(trials, scenario, data=data)
        assert f"the {split} images have changed" in message
        assert "Choose another output directory, or rerun with --force" in message
        image.write_bytes(content)
    assert read_files(trials.output) == before


def test_a_modified_val_image_gives_a_finished_run_a_new_temperature(trials, tmp_path):
    trials.get_reference("APT")
    data, reference = shutil.copytree(trials.data, tmp_path / "data"), trials.directory / "APT"
    finished, empty = shutil.copytree(reference, tmp_path / "finished"), tmp_path / "empty"
    replace_pixels(min(data.glob("**/val/*/*")))
    for output in (finished, empty):
        arguments = trials.build_arguments("APT", output, data)
        assert trials.pool.run_command(arguments, trials.cache).status == 0
    original, retested, retrained = (
        read_metrics(next(output.rglob("run.json")).parent)
        for output in (reference, finished, empty)
    )
    assert retested == retrained
    assert retested["temperature"] != original["temperature"]


def test_an_image_modified_during_a_run_is_not_cached_under_its_old_key(trials, tmp_path):
    trials.get_reference("CoOp")
    data, output = shutil.copytree(trials.data, tmp_path / "data"), tmp_path / "out"
    cache, image = trials.copy_cache_without("train/one/*"), min(data.glob("**/train/one/*"))
    arguments = trials.build_arguments("CoOp", output, data)
    pid = trials.pool.start_command(arguments, cache, Fault("stop", FaultPoint("cache", 0)))
    trials.pool.wait_until_stopped(pid)
    content = replace_pixels(image)
    os.kill(pid, signal.SIGCONT)
    assert f"{image} changed during the run" in trials.pool.wait_for_exit(pid).stderr
    image.write_bytes(content)
    assert_matches_reference(trials, "CoOp", cache, output, data)

import os
import subprocess
import sys

import pytest
import torch

from aptune.cache.disk import FeatureCache, get_disk_size

VALUE = torch.arange(3000.0).to(torch.bfloat16)
SIZE = get_disk_size(VALUE)


def write_entries(cache, keys, **options):
    cache.reserve_keys(dict.fromkeys(keys, SIZE), **options)
    return [key for key in keys if cache.write_entry(key, VALUE)]


def list_keys(directory):
    return sorted(path.stem for path in directory.glob("*/*.safetensors"))


def test_entry_round_trips_exactly(tmp_path):
    cache = FeatureCache(tmp_path, SIZE)
    assert cache.read_entry("aa") is None
    write_entries(cache, ["aa"])
    assert torch.equal(cache.read_entry("aa"), VALUE)
    assert (tmp_path / "aa/aa.safetensors").stat().st_size <= SIZE


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: b"",
        lambda data: data[:-10],
        lambda data: data[:-10] + bytes(10),
        lambda data: bytes(20) + data[20:],
        lambda data: data.replace(b'"BF16"', b'"F16" '),
    ],
)
def test_corrupt_entry_is_a_cache_miss(tmp_path, corrupt):
    cache = FeatureCache(tmp_path, SIZE)
    write_entries(cache, ["aa"])
    path = tmp_path / "aa/aa.safetensors"
    path.write_bytes(corrupt(path.read_bytes()))
    assert cache.read_entry("aa") is None


def test_least_recently_used_entries_are_evicted(tmp_path):
    first = FeatureCache(tmp_path, 3 * SIZE)
    for age, key in enumerate(write_entries(first, ["aa", "bb", "cc"])):
        os.utime(tmp_path / key / f"{key}.safetensors", (age, age))
    first.close()
    second = FeatureCache(tmp_path, 3 * SIZE)
    second.reserve_keys({"aa": SIZE})
    second.close()
    write_entries(FeatureCache(tmp_path, 3 * SIZE), ["dd"])
    assert list_keys(tmp_path) == ["aa", "cc", "dd"]


def test_unwritten_reservations_count_toward_the_cap(tmp_path):
    first = FeatureCache(tmp_path, 3 * SIZE)
    first.reserve_keys({"aa": SIZE, "bb": SIZE})
    assert write_entries(FeatureCache(tmp_path, 3 * SIZE), ["cc", "dd", "aa"]) == ["cc", "aa"]


def test_failed_all_or_none_reservation_evicts_nothing(tmp_path):
    first = FeatureCache(tmp_path, 2 * SIZE)
    write_entries(first, ["aa"])
    first.close()
    assert (
        write_entries(FeatureCache(tmp_path, 2 * SIZE), ["bb", "cc", "dd"], all_or_none=True) == []
    )
    assert list_keys(tmp_path) == ["aa"]


@pytest.mark.slow
def test_lease_of_another_process_lasts_until_it_is_killed(tmp_path):
    write_entries(first := FeatureCache(tmp_path, SIZE), ["aa"])
    first.close()
    code = (
        "import sys, pathlib; from aptune.cache.disk import FeatureCache\n"
        f"cache = FeatureCache(pathlib.Path(sys.argv[1]), {SIZE})\n"
        f"cache.reserve_keys({{'aa': {SIZE}}})\n"
        "print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], **pipes) as process:
        process.stdout.readline()
        assert write_entries(FeatureCache(tmp_path, SIZE), ["bb"]) == []
        process.kill()
    assert write_entries(FeatureCache(tmp_path, SIZE), ["bb"]) == list_keys(tmp_path) == ["bb"]


def test_unwritable_directory_stores_nothing_and_does_not_raise(tmp_path):
    (tmp_path / "file").touch()
    cache = FeatureCache(tmp_path / "file" / "cache", SIZE)
    assert write_entries(cache, ["aa"]) == []
    assert cache.read_entry("aa") is None

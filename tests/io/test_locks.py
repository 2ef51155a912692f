import errno
import fcntl

import pytest

from aptune.io.locks import acquire_lock, is_locked

pytestmark = pytest.mark.filterwarnings("ignore:flock not supported")


@pytest.fixture(params=["flock", "soft lock"])
def lock_path(request, tmp_path, monkeypatch):
    """A path in a missing directory, on a file system with or without `flock`."""

    def reject_flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    if request.param == "soft lock":
        monkeypatch.setattr(fcntl, "flock", reject_flock)
    return tmp_path / "missing" / "lock"


def test_lock_is_exclusive_until_released(lock_path):
    with acquire_lock(lock_path) as first, acquire_lock(lock_path, wait=False) as second:
        assert (first, second, is_locked(lock_path)) == (True, False, True)
    assert not is_locked(lock_path)
    with acquire_lock(lock_path, wait=False) as third:
        assert third


def test_exception_releases_the_lock(lock_path):
    with pytest.raises(KeyError), acquire_lock(lock_path):
        raise KeyError
    assert not is_locked(lock_path)


def test_is_locked_creates_no_file(lock_path):
    assert not is_locked(lock_path)
    assert not lock_path.parent.exists()

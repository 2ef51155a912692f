import pytest

from aptune.cli import main
from tests.support.user_methods import write_plugin  # noqa: F401


@pytest.fixture
def make_run_command(root, tmp_path):
    """Return a function that gives the arguments of `aptune run` for a user's method."""

    def make(plugin, trainer, *extra):
        flags = ["--import", plugin, "--trainer", trainer, "--shots", 2, "--seeds", 1]
        paths = ["--data", root, "--output", tmp_path / "output"]
        return ["run", "caltech101", *flags, *paths, *extra]

    return make


@pytest.fixture
def run_command(capsys):
    """Return a function that runs a command, which must succeed, and returns its output."""

    def run(*arguments):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == 0, capsys.readouterr().err
        return capsys.readouterr().out

    return run

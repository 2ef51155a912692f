import pytest

from aptune import plugins
from aptune.cli import main


@pytest.fixture(autouse=True)
def sweep_environment(root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DATA", str(root))
    monkeypatch.setattr(plugins, "_loaded", {})  # or workers would import other tests' plugins


@pytest.fixture
def run_sweep(capsys):
    """Run `aptune sweep`, which must succeed, and return its output lines."""

    def run(*arguments):
        capsys.readouterr()
        assert main(["sweep", *arguments]) == 0
        return capsys.readouterr().out.splitlines()

    return run

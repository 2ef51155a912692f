"""What a wheel installs, and what the light commands import."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

REPOSITORY = Path(__file__).parents[1]
#: Top-level directories that setup.py maps into the `aptune` namespace.
MAPPED_PACKAGES = ("configs", "datasets", "third_party", "trainers")


def test_a_wheel_holds_only_aptune_and_runs_outside_the_checkout(root, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    for name in ("src", "scripts", *MAPPED_PACKAGES):
        shutil.copytree(REPOSITORY / name, source / name)
    for name in ("README.md", "pyproject.toml", "setup.py"):
        shutil.copy(REPOSITORY / name, source)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site, source]
    subprocess.run(pip, check=True)
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"aptune", "bin"}

    def run_installed(*arguments):
        env = {**os.environ, "PYTHONPATH": str(site), "DATA": str(root)}
        subprocess.run([site / "bin/aptune", *arguments], cwd=tmp_path, env=env, check=True)

    run_installed("run", "caltech101", "--shots", "1", "--config", "vit_b32", "--seeds", "1")
    log = (tmp_path / "output/caltech101/APT/vit_b32_1shots/seed1/log.txt").read_text()
    assert f"config_file: {site}" in log
    assert "* accuracy:" in log
    run_installed("report", "output", "--details", "0")
    assert "Caltech101" in (tmp_path / "report/index.html").read_text()


def test_the_report_and_the_command_line_import_no_torch():
    modules = ["cli.run", "cli.train", "cli.analyze", "cli.text", "report.page"]
    imports = ", ".join(f"aptune.{name}" for name in modules)
    code = f"import sys, {imports}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"

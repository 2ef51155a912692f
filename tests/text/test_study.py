"""The study and its statistics."""

from copy import replace

import pytest
from scipy import stats

from aptune.cli import main
from aptune.report import study_tables
from aptune.runs.directory import RunDirectory
from aptune.text import study
from aptune.text.settings import TextSettings
from aptune.text.tasks import load_task


def test_the_paired_test_matches_a_worked_example():
    mean, p, d = study_tables.compute_paired_test([3, 5, 7], [2, 3, 4])  # differences 1, 2, 3
    assert (mean, d) == (2, 2)
    assert p == pytest.approx(2 * stats.t.sf(2 * 3**0.5, 2))


@pytest.mark.slow
def test_the_study_writes_tables_and_a_report_and_resumes(topics, tmp_path, monkeypatch, capsys):
    settings = TextSettings(epochs=1, epoch_episodes=2, val_episodes=1, episodes=2)
    monkeypatch.setattr(
        study,
        "DEFAULT_SIZE",
        replace(study.DEFAULT_SIZE, settings=settings, probe_episodes=1, seed_count=2),
    )
    extra_rows = "".join(f"{n} of {kind},k{kind}\n" for kind in range(23) for n in range(6))
    topics.write_text(topics.read_text() + extra_rows)  # enough classes for 10 ways
    argv = ["text", "study", "--tasks", str(topics), "--output", str(tmp_path)]
    assert main(argv) == 0
    printed, directory = capsys.readouterr().out, tmp_path / "text/study"
    assert "Method revision" not in printed
    page = (directory / "report/index.html").read_text()
    for title in ("Comparison", "Ablation on topics", "Efficiency on topics", "Robustness on"):
        assert title in printed
        assert title in page
    runs = RunDirectory(directory).read_file(study_tables.STUDY_FILE)["runs"]
    assert len(runs) == 2 * 9
    assert len({(run["seed"], run["untrained"]) for run in runs}) == 2  # shared episodes
    mtimes = {path: path.stat().st_mtime_ns for path in directory.rglob("metrics.json")}
    deleted, _ = mtimes.popitem()
    deleted.unlink()
    resumed = study.run_study(
        [load_task(str(topics), tmp_path)], settings.encoder, study.DEFAULT_SIZE, directory
    )
    assert not capsys.readouterr().out
    assert resumed["runs"] == runs
    assert all(path.stat().st_mtime_ns == mtime for path, mtime in mtimes.items())

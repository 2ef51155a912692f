"""`aptune parse`."""

from pathlib import Path

import pytest

from aptune.cli import main
from tests.support.logs import make_log


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_file(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@pytest.fixture
def run_parse(capsys):
    def run_command(*argv):
        assert main(["parse", *argv]) == 0
        return capsys.readouterr()

    return run_command


def test_the_output_has_coops_format(run_parse):
    write_file("a/seed1/log.txt", make_log(90.25))
    write_file("a/seed2/log.txt", make_log(92.25, seed=2))
    assert run_parse("a") == (
        "Parsing files in a\n"
        "file: a/seed1/log.txt. accuracy: 90.25%. \n"
        "file: a/seed2/log.txt. accuracy: 92.25%. \n"
        "===\nSummary of directory: a\n* accuracy: 91.25% +- 1.00%\n===\n",
        "",
    )
    assert "91.25% +- 1.39%" in run_parse("a", "--ci95").out


def test_experiments_have_equal_weight_regardless_of_seed_count(run_parse):
    for path, accuracy in {"a/seed1": 90.0, "a/seed2": 92.0, "b/seed1": 81.0}.items():
        write_file(f"all/{path}/log.txt", make_log(accuracy))
    assert run_parse("all", "--multi-exp").out.endswith("Average performance\n* accuracy: 86.00%\n")


def test_any_metric_can_be_the_keyword(run_parse, run_failing_command):
    write_file("a/seed1/log.txt", make_log(90.0) + "* ece: 4.25%\n")
    assert "* ece: 4.25% +- 0.00%" in run_parse("a", "--keyword", "ece").out
    assert "Did you mean ece?" in run_failing_command("parse", "a", "--keyword", "ecee")


def test_eval_only_runs_need_the_flag(run_parse, run_failing_command):
    write_file("a/seed1/log.txt", make_log(90.0, model_dir="m"))
    assert "add --test-log" in run_failing_command("parse", "a")
    assert "* accuracy: 90.00%" in run_parse("a", "--test-log").out


def test_a_resumed_run_is_found_and_skipped_seeds_are_named(run_parse):
    write_file("a/seed1/log.txt", make_log(None))
    write_file("a/seed1/log.txt-2024-01-01-00-00-00", make_log(90.0))
    write_file("a/seed2/log.txt", make_log(None, seed=2))
    write_file("a/seed3/log.txt", make_log(92.0, seed=3, views=1))
    write_file("a/seed4/other", "")
    out, err = run_parse("a")
    assert "* accuracy: 91.00%" in out
    assert "seed2 is skipped: stops in epoch 1 of 2" in err
    assert "seed4 is skipped: it has no log.txt" in err
    assert "differ in APTUNE.VIEWS" in err


def test_a_wrong_directory_gets_one_clear_error(run_failing_command):
    write_file("all/a/seed1/log.txt", make_log(None))
    assert "is not a directory" in run_failing_command("parse", "absent")
    assert "--multi-exp" in run_failing_command("parse", "all")
    assert "no run has finished" in run_failing_command("parse", "all/a")


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ({"revision": 1}, {"revision": 2}, "revision"),
        ({}, {"revision": 2}, "revision"),
        ({"revision": 1, "source": "ab12"}, {"revision": 1, "source": "cd34"}, "source"),
        ({}, {"revision": 1, "source": "cd34"}, "source"),
    ],
)
def test_different_method_versions_are_refused(run_failing_command, first, second, cause):
    write_file("a/seed1/log.txt", make_log(90.0, **first))
    write_file("a/seed2/log.txt", make_log(80.0, seed=2, **second))
    message = run_failing_command("parse", "a")
    assert f"cannot average different method {cause}s: a/seed1/log.txt has" in message
    assert f"a/seed2/log.txt has {cause} {second[cause]}" in message


def test_log_without_revision_is_averaged_with_revision_1(run_parse):
    write_file("a/seed1/log.txt", make_log(90.0))
    write_file("a/seed2/log.txt", make_log(80.0, seed=2, revision=1, config_revision=0))
    write_file("a/seed2/.previous/log.txt", make_log(10.0, seed=2, revision=2))
    out, err = run_parse("a")
    assert "* accuracy: 85.00%" in out and not err


def test_multi_exp_refuses_two_revisions_of_one_method(run_parse, run_failing_command):
    write_file("all/a/seed1/log.txt", make_log(90.0))
    write_file("all/b/seed1/log.txt", make_log(80.0, trainer="APT", revision=2))
    assert run_parse("all", "--multi-exp").out.endswith("85.00%\n")
    write_file("all/c/seed1/log.txt", make_log(70.0, dataset="DTD", revision=2))
    assert "different method revisions" in run_failing_command("parse", "all", "--multi-exp")

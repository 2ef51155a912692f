"""The `Method revision` and `Method source` lines in `aptune compare`."""

import pytest

from tests.support.logs import make_header, make_log

RETRY = "log.txt-2027-01-01-00-00-00"
TRAIN_BASE, TEST_NEW = "train_base/seed1", "test_new/seed1"


def test_log_without_revision_groups_with_revision_1(write_log, read_rows):
    write_log("a/seed1", 90.0)
    write_log("a/seed2", 80.0, seed=2, revision=1, config_revision=1)
    write_log("a/seed3", 70.0, seed=3, revision=1, config_revision=0)
    assert read_rows("mean", "settings") == [(80, {})]


def test_revisions_are_never_averaged(write_log, read_rows, run_compare):
    write_log("a/seed1", 90.0)
    write_log("a/seed2", 80.0, seed=2, revision=2, config_revision=2)
    write_log("a/seed3", 70.0, seed=3, revision=2, config_revision=0)
    assert read_rows("mean", "settings") == [(90, {"revision": "1"}), (75, {"revision": "2"})]
    assert "revision=2" in run_compare()


def test_sources_are_never_averaged(write_log, read_rows):
    write_log("a/seed1", 90.0)
    write_log("a/seed2", 80.0, seed=2, revision=1, source="ab12")
    write_log("a/seed3", 70.0, seed=3, revision=1, source="cd34")
    assert read_rows("mean", "settings") == [
        (90, {"source": "(unset)"}),
        (80, {"source": "ab12"}),
        (70, {"source": "cd34"}),
    ]


def test_version_is_shown_although_other_settings_differ_too(write_log, read_rows):
    write_log("a/seed1", 90.0, shots=1, n_ctx=4)
    write_log("b/seed1", 80.0, revision=2)
    assert [settings["revision"] for (settings,) in read_rows("settings")] == ["1", "2"]


def test_version_shared_by_all_seeds_is_not_shown(write_log, read_rows):
    for seed in (1, 2):
        write_log(f"a/seed{seed}", 80.0 + seed, seed=seed, revision=2, source="ab12")
    assert read_rows("mean", "settings") == [(81.5, {})]


def test_ignore_cannot_merge_versions(write_log, read_rows, run_failing_command, tmp_path):
    write_log("a/seed1", 90.0)
    write_log("a/seed2", 80.0, seed=2, revision=2)
    assert read_rows("mean", flags=["--ignore", "*"]) == [(90,), (80,)]
    assert "never averaged" in run_failing_command("compare", tmp_path, "--ignore", "revision")


@pytest.mark.parametrize("is_appended", [False, True])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"revision": 2}),
        ({"revision": 1}, {"revision": 2}),
        ({"revision": 1, "source": "ab12"}, {"revision": 1, "source": "cd34"}),
    ],
)
def test_versions_are_not_attempts_of_one_seed(write_log, read_rows, first, second, is_appended):
    logs = make_log(90.0, **first), make_log(80.0, **second)
    if is_appended:
        write_log("out/seed1", None, text="".join(logs))
    else:
        write_log("out/seed1", None, text=logs[0])
        write_log("out/seed1", None, RETRY, text=logs[1])
    assert read_rows("mean") == [(90,), (80,)]


@pytest.mark.parametrize("is_appended", [False, True])
@pytest.mark.parametrize("version", [{}, {"source": "ab12"}, {"revision": 2}])
def test_attempt_without_version_lines_joins_its_retry(write_log, read_rows, version, is_appended):
    logs = make_log(None), make_log(90.0, config_revision=0, **{"revision": 1, **version})
    if is_appended:
        write_log("out/seed1", None, text="".join(logs))
    else:
        write_log("out/seed1", None, text=logs[0])
        write_log("out/seed1", None, RETRY, text=logs[1])
    assert read_rows("mean", "unfinished", "settings") == [(90, [], {})]


def test_retry_killed_before_its_version_lines_keeps_the_version(write_log, read_rows):
    truncated_header = make_header(revision=12)[:-2]
    write_log("out/seed1", None, text=make_log(None, revision=12) + truncated_header)
    write_log("out/seed2", 80.0, seed=2, revision=12)
    assert read_rows("mean", "unfinished") == [(80, ["1"])]


@pytest.mark.parametrize(
    ("model", "evaluation"),
    [
        ({}, {"revision": 1, "source": "ab12"}),
        ({"revision": 1}, {}),
        ({"revision": 2, "source": "ab12"}, {"revision": 2, "source": "ab12"}),
    ],
)
def test_evaluation_belongs_to_the_experiment_of_its_model(write_log, read_rows, model, evaluation):
    write_log(TRAIN_BASE, 90.0, classes="base", **model)
    write_log(TEST_NEW, 60.0, classes="new", model_dir=TRAIN_BASE, **evaluation)
    assert read_rows("classes", "settings") == [("base", {}), ("new", {}), ("H", {})]


def test_evaluation_of_a_replaced_model_has_its_own_row(write_log, read_rows):
    write_log(TRAIN_BASE, 90.0, classes="base", revision=2)
    write_log(TEST_NEW, 60.0, classes="new", model_dir=TRAIN_BASE)
    assert read_rows("classes", "settings") == [("base", {}), ("new", {"test revision": "1"})]


def test_evaluation_without_the_training_log_uses_its_own_version(write_log, read_rows):
    write_log("test/seed1", 90.0, model_dir="model/seed1", revision=1)
    write_log("test/seed2", 80.0, model_dir="model/seed2", revision=2)
    assert read_rows("mean", "settings") == [(90, {"revision": "1"}), (80, {"revision": "2"})]

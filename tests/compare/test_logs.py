"""Log parsing and discovery."""

import csv
import json

import pytest

from aptune.cli import main
from aptune.compare.log_discovery import read_tree
from tests.support.logs import EPOCH, make_header, make_log, make_result


@pytest.fixture
def read_runs(tmp_path):
    def parse_content(content):
        data = content.encode() if isinstance(content, str) else content
        (tmp_path / "log.txt").write_bytes(data)
        return read_tree([str(tmp_path)]).runs

    return parse_content


def test_real_logs_match_their_labels(real_data, capsys):
    def parse_cell(text):
        try:
            return float(text)
        except ValueError:
            return text or None

    directory = real_data / "coop-logs"
    with (directory / "expected.tsv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    expected = [
        {**{key: parse_cell(text) for key, text in row.items()}, "note": ""} for row in rows
    ]
    assert main(["compare", str(directory), "--runs", "--format", "json"]) == 0
    actual = [{**run, "note": ""} for run in json.loads(capsys.readouterr().out)]
    assert sorted(actual, key=lambda r: r["path"]) == sorted(expected, key=lambda r: r["path"])


@pytest.mark.parametrize(
    "transform",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\r"),
        lambda data: data.replace(b"\n", b"\n\n"),
        lambda data: data.replace(b"\n", b"  \n"),
        lambda data: data.replace(b"env info", b"\xd6\xd0\xce\xc4"),
        lambda data: b"job: 17\n" + data.rstrip(),
    ],
)
def test_encoding_and_line_endings_do_not_change_the_run(read_runs, transform):
    assert read_runs(transform(make_log(91.5).encode())) == read_runs(make_log(91.5))


@pytest.mark.parametrize(
    ("body", "accuracy"),
    [
        (EPOCH.format(1, 2) + make_result(40.0, "val"), None),
        (EPOCH.format(1, 2) + make_result(40.0), None),
        (EPOCH.format(2, 2) + make_result(40.0) + "Finish training\n", None),
        (EPOCH.format(2, 2) + "Finish training\n" + make_result(40.5)[:-3], None),
        (EPOCH.format(2, 2) + "Finish training\n" + make_result(40.0, "val"), None),
        ("No checkpoint actual, train from scratch\n" + make_result(40.0), None),
        (EPOCH.format(2, 2) + make_result(40.0), 40.0),
        (EPOCH.format(2, 2) + make_result(40.0) + "Finish training\nElapsed: 0:01:00\n", 40.0),
        ("Finished training\nDo evaluation on test set\n=> result\n* accuracy: 62.35%\n", 62.35),
        (
            "Finish training\n" + make_result(50.0) + make_result(60.0) + make_result(70.0, "val"),
            60.0,
        ),
    ],
)
def test_only_the_trained_models_test_result_counts(read_runs, body, accuracy):
    (run,) = read_runs(make_header() + body)
    assert (run.accuracy, run.status) == (accuracy, "finished" if accuracy else "unfinished")


def test_truncated_log_never_gives_a_wrong_accuracy(read_runs):
    text = make_log(91.5)
    actual = {run.accuracy for end in range(0, len(text), 3) for run in read_runs(text[:end])}
    assert actual - {91.5} == {None}


def test_a_resumed_or_retested_run_is_one_run(read_runs):
    (run,) = read_runs(
        make_log(None)[:-20]
        + "\n"
        + make_log(91.5)
        + make_log(91.6, model_dir="out/seed1")
        + make_header()
    )
    assert (run.accuracy, run.eval_only) == (91.6, False)


def test_concatenated_runs_stay_separate(read_runs):
    runs = read_runs(make_log(90.0) + make_log(91.0, seed=2) + make_log(None, seed=2, views=1))
    assert [(run.seed, run.accuracy) for run in runs] == [(1, 90.0), (2, 91.0), (2, None)]


def test_epochs_chosen_from_the_shots_are_read_from_the_epoch_lines(read_runs):
    assert (
        read_runs(make_log(90.0, epochs=-1))[0].settings
        == read_runs(make_log(90.0, epochs=2))[0].settings
    )


def test_log_without_config_uses_fallback_fields(read_runs):
    (run,) = read_runs(
        "Loading trainer: MaPLe\nLoading dataset: DTD\nFinish training\n" + make_result(5.0)
    )
    assert (run.trainer, run.dataset, run.shots, run.accuracy) == ("MaPLe", "DTD", None, 5.0)


def test_each_log_is_found_once_and_other_files_are_skipped(tmp_path):
    for name in ("log.txt", "slurm-1.out", ".log.txt-2024-01-01-00-00-00"):
        (tmp_path / name).write_text(make_log(90.0))
    (tmp_path / "notes.txt").write_text("* accuracy: 99.0%")
    (tmp_path / "loop").symlink_to(tmp_path)
    runs = read_tree([str(tmp_path), str(tmp_path / "log.txt")]).runs
    assert [run.display_path for run in runs] == [
        str(tmp_path / n) for n in ("log.txt", "slurm-1.out")
    ]

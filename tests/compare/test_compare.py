"""`aptune compare`."""

import csv
import subprocess
import sys

import pytest
import tabulate

from aptune.compare.grouping import compare_runs
from aptune.compare.log_discovery import read_tree
from aptune.compare.plots import draw_panels
from aptune.compare.published import PUBLISHED_FILE
from tests.support.logs import make_header, make_result

BASE = "output/base2new/{}/caltech101/shots_16/CoOp/cfg/seed1"
IMAGENET = "output/imagenet/CoOp/{}_16shots/seed1"


def test_seeds_give_a_mean_a_deviation_and_the_difference_to_the_paper(
    write_log, read_rows, run_compare
):
    for seed, accuracy in enumerate((95.9, 95.4, 95.8), 1):
        write_log(f"a/seed{seed}", accuracy, seed=seed, trainer="AptuneCoOp")
    assert read_rows("mean", "deviation", "published", "difference") == [(95.7, 0.216, 95.57, 0.13)]
    text = run_compare("--published")
    assert "95.70 ± 0.22" in text and "1: 95.9, 2: 95.4, 3: 95.8" in text and "[1] YBZh" in text


def test_different_settings_are_shown_and_never_averaged(write_log, read_rows):
    write_log("a/seed1", 90.0, views=1)
    write_log("a/seed2", 80.0, seed=2)
    assert read_rows("mean", "settings") == [
        (90, {"APTUNE.VIEWS": "1"}),
        (80, {"APTUNE.VIEWS": "4"}),
    ]
    assert read_rows("mean", flags=["--ignore", "APTUNE.*"]) == [(85,)]


def test_majority_settings_move_to_a_note(write_log, run_compare):
    write_log("a/seed1", 90.0)
    write_log("b/seed1", 85.0, template="a {}: b")
    write_log("c/seed1", 80.0, views=1, epochs=9, n_ctx=4)
    table, notes = run_compare().split("\n\n")
    assert "APTUNE.VIEWS=1" in table and "APTUNE.TEMPLATE=a {}: b" in table
    assert "APTUNE.VIEWS=4" in notes and "APTUNE.VIEWS=4" not in table


def test_fork_flag_splits_rows_unless_incidental(write_log, read_rows):
    write_log("a/seed1", 90.0, flags="gpu: 0\ndata_seed: 1\n")
    write_log("a/seed2", 80.0, seed=2, flags="gpu: 1\ndata_seed: 2\n")
    write_log("a/seed3", 70.0, seed=3, flags="loss: gce\n")
    assert read_rows("mean", "settings") == [(85, {"--loss": "(unset)"}), (70, {"--loss": "gce"})]


@pytest.mark.parametrize(("trainer", "count"), [("CoCoOp", 1), ("AptuneCoOp", 2), ("KgCoOp", 2)])
def test_other_trainer_node_counts_only_if_the_trainer_may_read_it(
    write_log, read_rows, trainer, count
):
    write_log("a/seed1", 90.0, trainer=trainer)
    write_log("a/seed2", 80.0, trainer=trainer, seed=2, n_ctx=4)
    assert len(read_rows("mean")) == count


def test_the_latest_finished_attempt_counts_once(write_log, read_rows, run_compare):
    write_log("a/seed1", None, "log.txt-2024-03-01-00-00-00")
    write_log("a/seed1", 92.0, "log.txt-2024-02-01-00-00-00")
    write_log("a/seed1", 90.0)
    assert read_rows("seeds", "unfinished") == [({"1": 92.0}, [])]
    assert "log.txt (90.0)" in run_compare()


def test_unfinished_and_missing_seeds_are_named(write_log, read_rows, run_compare, tmp_path):
    write_log("a/seed1", 90.0)
    write_log("a/seed3", None, seed=3)
    (tmp_path / "a" / "seed7").mkdir()
    assert read_rows("mean", "unfinished", "missing") == [(90, ["3"], ["2"])]
    assert read_rows("missing", flags=["--seeds", 1, 5]) == [(["5"],)]
    assert "a/seed3/log.txt: unfinished, stops in epoch 1 of 2" in run_compare()
    assert "a/seed7: missing" in run_compare()


def test_unseeded_runs_in_different_directories_all_count(write_log, read_rows):
    write_log("a/first", 90.0, seed=-1)
    write_log("a/second", 80.0, seed=-1)
    assert read_rows("mean") == [(85,)]


@pytest.mark.parametrize("prefix", ["", "/home/me/", "./"])
def test_base_and_new_give_a_harmonic_mean_apart_from_few_shot(write_log, read_rows, prefix):
    model = {"model_dir": prefix + BASE.format("train_base"), "load_epoch": 2}
    write_log("output/caltech101/seed1", 95.0)
    write_log(BASE.format("train_base"), 90.0, classes="base", epochs=-1)
    write_log(BASE.format("test_new"), 60.0, classes="new", views=1, **model)
    write_log(BASE.format("test_all"), 70.0, **model)
    assert read_rows("classes", "mean", "published") == [
        ("all", 95, 95.57),
        ("base", 90, 98.0),
        ("new", 60, 89.81),
        ("H", 72, pytest.approx(93.73, abs=0.01)),
        ("base+new", 70, None),
    ]


def test_evaluations_are_grouped_by_model(write_log, read_rows):
    write_log("few/seed1", 95.0)
    write_log("evaluation/a/seed1", 93.0, model_dir=IMAGENET.format("a"), shots=-1)
    write_log("evaluation/b/seed1", 92.0, model_dir=IMAGENET.format("b"), shots=-1)
    header = make_header(model_dir="m", shots=-1) + "Trained on: SUN397, classes all, 4 shots\n"
    write_log("evaluation/c/seed1", None, text=header + make_result(91.0))
    assert read_rows("trained_on", "shots", "mean", "published") == [
        (None, 16, 95, 95.57),
        ("ImageNet", 16, 93, None),
        ("ImageNet", 16, 92, None),
        ("SUN397", 4, 91, None),
    ]


def test_earlier_checkpoint_has_its_own_row(write_log, read_rows):
    write_log("a/seed1", 95.0)
    write_log("b/seed1", 80.0, model_dir="a/seed1", load_epoch=1)
    assert read_rows("mean", "settings") == [(95, {}), (80, {"--load-epoch": "1"})]


def test_partial_test_result_has_its_own_row(write_log, read_rows):
    write_log("a/seed1", 95.0)
    write_log(
        "a/seed2",
        None,
        text=make_header(seed=2) + "Finish training\n" + make_result(80.0, total=125),
    )
    assert read_rows("mean", "published") == [(95, 95.57), (80, None)]


@pytest.mark.slow
def test_log_text_is_escaped_in_every_format(write_log, run_compare, tmp_path):
    write_log("a/seed1", 90.0, trainer="=a|b_$\\x$&<i>")
    assert r"=a\|b\_\$\\x\$\&\<i\>" in run_compare("--format", "markdown")
    assert r"=a\textbar{}b\_\$\textbackslash{}x\$\&\textless{}" in run_compare("--format", "latex")
    (row,) = csv.DictReader(run_compare("--format", "csv").splitlines())
    assert (row["method"], row["mean"]) == ("'=a|b_$\\x$&<i>", "90.0")
    run_compare("--plot", tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_curve_joins_shots_although_their_epochs_differ(write_log, tmp_path):
    write_log("a/seed1", 80.0, shots=1, epochs=50)
    write_log("b/seed1", 90.0, shots=16, epochs=200)
    (axes,) = draw_panels(compare_runs(read_tree([str(tmp_path)])).rows).axes
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["CoOp ViT-B/16"]
    assert axes.lines[-1].get_xydata().tolist() == [[1, 80], [16, 90]]


def test_bad_input_gets_one_clear_error(write_log, run_failing_command, tmp_path):
    assert "does not exist" in run_failing_command("compare", tmp_path / "absent")
    (tmp_path / "notes.txt").write_text("hello")
    assert "no CoOp-format log under" in run_failing_command("compare", tmp_path)
    assert "is not a CoOp-format log" in run_failing_command("compare", tmp_path / "notes.txt")
    write_log("a/seed1", None)
    assert "nothing to plot" in run_failing_command(
        "compare", tmp_path, "--plot", tmp_path / "a.png"
    )
    assert "file extension 'doc'" in run_failing_command(
        "compare", tmp_path, "--plot", tmp_path / "a.doc"
    )
    assert "no such setting" in run_failing_command("compare", tmp_path, "--ignore", "VIEW")


@pytest.mark.slow
def test_neither_command_imports_a_heavy_library(write_log, tmp_path):
    write_log("a/seed1", 90.0)
    code = (
        "import sys; from aptune.cli import main\n"
        "assert main(['compare', 'a', '--published']) == main(['parse', 'a']) == 0\n"
        "assert not {'torch', 'numpy', 'matplotlib', 'filelock'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 0


def test_shipped_accuracies_match_the_published_table(real_data):
    assert PUBLISHED_FILE.read_text() == (real_data / "published.tsv").read_text()


def test_a_lora_rank_is_a_setting_and_a_process_rank_is_not(write_log, read_rows):
    write_log("a/seed1", 90.0, flags="lora_rank: 2\nlocal_rank: 0\n")
    write_log("a/seed2", 80.0, seed=2, flags="lora_rank: 2\nlocal_rank: 1\n")
    write_log("a/seed3", 70.0, seed=3, flags="lora_rank: 16\nlocal_rank: 0\n")
    assert read_rows("mean") == [(70,), (85,)]


def test_other_apt_keeps_coop_settings_and_gets_no_published_accuracy(write_log, read_rows):
    write_log("a/seed1", 90.0, trainer="APT", n_ctx=16)
    write_log("a/seed2", 80.0, trainer="APT", seed=2, n_ctx=4)
    assert read_rows("mean", "published") == [(90, None), (80, None)]


def test_the_same_seeds_in_two_directories_are_two_rows(write_log, read_rows):
    for seed in (1, 2, 3):
        write_log(f"before/seed{seed}", 80.0, seed=seed)
    for seed in (1, 2):
        write_log(f"edited/seed{seed}", 90.0, seed=seed)
    assert read_rows("mean", "missing") == [(80, []), (90, ["3"])]
    assert len(read_rows("mean", flags=["--ignore", "folder"])) == 1


def test_fixed_second_seed_does_not_split_rows(write_log, read_rows):
    for seed in (1, 2):
        write_log(f"a/seed{seed}", 80.0 + seed, seed=seed, flags="split_seed: 1\n")
    assert read_rows("mean") == [(81.5,)]


def test_an_attempt_that_stopped_before_its_epochs_were_known_joins_its_retry(write_log, read_rows):
    write_log("a/seed1", None, text=make_header(output_dir="a/seed1", epochs=-1))
    write_log("a/seed1", 90.0, name="log.txt-2027-01-01-00-00-00", epochs=-1)
    assert read_rows("mean", "unfinished") == [(90, [])]


def test_table_layout_of_each_format(write_log, run_compare):
    write_log("a/seed1", 90.0)
    assert run_compare().splitlines() == [
        "Dataset     Method  Backbone  Shots  Classes  Accuracy  Seeds",
        "----------  ------  --------  -----  -------  --------  -------",
        "Caltech101  CoOp    ViT-B/16     16  all      90.00     1: 90.0",
    ]
    assert "|:---------|------:|" in run_compare("--format", "markdown")
    latex = run_compare("--format", "latex").splitlines()
    assert latex[:2] == [r"\begin{tabular}{lllrlll}", r"\toprule"]
    assert (latex[3], *latex[5:]) == (r"\midrule", r"\bottomrule", r"\end{tabular}")
    assert tabulate.MIN_PADDING == 2


def test_only_notes_are_printed_if_there_are_no_rows(write_log, run_compare):
    write_log("a/seed1", None, text="\n")
    assert run_compare() == "a/seed1/log.txt: empty\n"
    assert run_compare("--format", "latex") == "% a/seed1/log.txt: empty\n"


def test_replaced_run_is_skipped(write_log, read_rows, run_compare):
    write_log("a/seed1", 90.0)
    write_log("a/seed1/.previous", 10.0, views=1)
    assert read_rows("mean", "logs") == [(90, ["a/seed1/log.txt"])]
    assert ".previous" not in run_compare() + run_compare("--runs")

"""`aptune report`."""

import json
import re
from html.parser import HTMLParser
from typing import override

import pytest
from matplotlib.text import Text

from aptune.cli import main
from aptune.report import parts
from tests.support.logs import make_log

pytestmark = pytest.mark.slow

SPECIAL_NAME = "<b>&$x_1$"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text())

    @override
    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    @override
    def handle_data(self, data):
        self.text += data


def run_report(*argv):
    assert main(["report", *map(str, argv)]) == 0


def test_page_is_self_contained_and_escapes_class_names(train, edit_split, tmp_path, monkeypatch):
    def rename_classes(split):
        for row in (row for rows in split.values() for row in rows):
            row[2] = f"{SPECIAL_NAME} {row[1]}"

    def save_figure(figure, stem, save=parts.save_figure):
        texts.extend(figure.findobj(Text))
        return save(figure, stem)

    edit_split(rename_classes)
    texts, run, output = [], train("runs/seed1"), tmp_path / "report"
    assert main(["ood", str(run), "--against", "caltech101", "--keep-overlap"]) == 0
    monkeypatch.setattr(parts, "save_figure", save_figure)
    run_report(tmp_path / "runs", "--output", output)

    page = Page(output / "index.html")
    assert SPECIAL_NAME in page.text and not page.tags & {"b", "script"}
    files = [output / link for link in page.links if not link.startswith(("data:", "#"))]
    assert sorted(files) == sorted(output.glob("figures/*/*"))
    assert {file.read_bytes()[1:4] for file in files} == {b"PDF", b"PNG"}
    kinds = {re.sub(r"-\d+$", "", file.stem) for file in files}
    assert kinds >= {"accuracy", "ece", "confidence-entropy", "risk-coverage", "confused-pairs"}
    assert kinds >= {"reliability-raw", "reliability-mc-dropout", "reliability-scaled"}
    assert kinds >= {"reliability-paper", "image", "ood-caltech101"}
    labels = [text._preprocess_math(text.get_text()) for text in texts if "x_1" in text.get_text()]
    assert labels and all(SPECIAL_NAME in label and not is_math for label, is_math in labels)


def test_a_run_without_uncertainty_metrics_gets_them_from_its_logits(train, tmp_path):
    run = train("run", trainer="LinearProbe")
    metrics = json.loads((run / "metrics.json").read_text())
    coop_keys = "format total correct accuracy dataset split classnames"
    (run / "metrics.json").write_text(json.dumps({key: metrics[key] for key in coop_keys.split()}))
    run_report(run, "--output", tmp_path / "report")
    text = Page(tmp_path / "report/index.html").text
    assert text.count(f"{metrics['ece']:.2f}") >= 2 and "scaled" not in text


def test_third_party_logs_give_accuracy_against_shots(real_data, tmp_path):
    run_report(real_data / "coop-logs/LZHMS__MLPT/output/caltech101/CoOp", "--output", tmp_path)
    assert "95.70 ± 0.22" in Page(tmp_path / "index.html").text
    assert [path.name for path in tmp_path.glob("figures/*/*.pdf")] == ["accuracy.pdf"]


@pytest.mark.parametrize("name", ["logits.npy", "predictions.jsonl"])
def test_a_damaged_file_is_named(train, run_failing_command, tmp_path, name):
    run = train("run", trainer="ZeroshotCLIP")
    (run / name).write_bytes((run / name).read_bytes()[:150])
    assert f"{run / name} is damaged" in run_failing_command(
        "report", run, "--output", tmp_path / "report"
    )


def test_a_non_aptune_page_is_not_overwritten(run_failing_command, tmp_path):
    (tmp_path / "index.html").write_text("mine")
    assert "is not an aptune report" in run_failing_command(
        "report", tmp_path, "--output", tmp_path
    )
    assert (tmp_path / "index.html").read_text() == "mine"


def test_revisions_are_separate_rows_and_a_replaced_run_is_skipped(tmp_path):
    logs = {
        "old/seed1": make_log(90.0),
        "new/seed1": make_log(80.0, revision=2),
        "new/seed1/.previous": make_log(12.5, revision=3),
    }
    for directory, text in logs.items():
        (tmp_path / directory).mkdir(parents=True)
        (tmp_path / directory / "log.txt").write_text(text)
    run_report(tmp_path, "--output", tmp_path / "report")
    text = Page(tmp_path / "report/index.html").text
    assert all(cell in text for cell in ("revision=1", "90.00", "revision=2", "80.00"))
    assert "revision=3" not in text and "12.5" not in text

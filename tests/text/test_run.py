"""Text runs, on a real encoder."""

import json
import random

import pytest
import torch

from aptune.cli import main
from aptune.engine.loop import run_optimizer_step
from aptune.runs.directory import RunDirectory
from aptune.runs.identity import REVISION_KEY
from aptune.text import training
from aptune.text.encoded_task import EncodedTask
from aptune.text.encoder import TextEncoder, open_encoder
from aptune.text.settings import TextSettings
from aptune.text.tasks import load_task
from aptune.text.training import EpisodeConfig, adapt_layer, build_model

pytestmark = pytest.mark.slow

SHORT_SCHEDULE = ["--epochs", 2, "--epoch-episodes", 3, "--val-episodes", 2, "--episodes", 12]


@pytest.fixture
def relations(tmp_path):
    rng, names = random.Random(0), ["Ann", "Bo", "Cy", "Di", "Ed", "Flo"]

    def make_row(verb):
        words = [rng.choice(names), verb, rng.choice(names), "in", str(rng.randrange(1900, 2000))]
        return {"tokens": words, "h": ["", "", [[0]]], "t": ["", "", [[2]]]}

    verbs = ["married", "hired", "taught", "painted", "sued", "defeated"]
    content = {verb: [make_row(verb) for _ in range(8)] for verb in verbs}
    (tmp_path / "relations.json").write_text(json.dumps(content))
    return tmp_path / "relations.json"


@pytest.fixture
def run_text(tmp_path):
    def run_command(file, *flags, output="output", status=0):
        argv = ["text", "run", file, "--ways", 2, "--seeds", 1, "--output", tmp_path / output]
        assert main([str(argument) for argument in (*argv, *SHORT_SCHEDULE, *flags)]) == status
        (path,) = (tmp_path / output).rglob("seed1")
        return RunDirectory(path)

    return run_command


def test_a_users_file_is_learned_and_compare_reads_the_log(run_text, topics, tmp_path, capsys):
    metrics = run_text(topics, "--shots", 3).read_metrics()
    assert min(metrics["accuracy"], metrics["untrained"]) > 75
    assert (metrics["chance"], len(metrics["history"])) == (50, 2)
    capsys.readouterr()
    assert main(["compare", str(tmp_path / "output")]) == 0
    table = capsys.readouterr().out
    assert "topics-2way" in table
    assert f"{metrics['accuracy']:.1f}" in table


def test_features_are_encoded_once(run_text, topics, monkeypatch):
    first, encode = run_text(topics), TextEncoder.encode_tokens

    def encode_one_text(self, ids, tune_layers=0):
        assert len(ids) == 1
        return encode(self, ids, tune_layers)

    monkeypatch.setattr(TextEncoder, "encode_tokens", encode_one_text)
    second = run_text(topics, output="second")
    assert (second.read_predictions().logits == first.read_predictions().logits).all()


def test_an_interrupted_best_recipe_resumes_to_the_same_result(run_text, relations, monkeypatch):
    flags = ["--recipe", "best"]
    expected, steps = run_text(relations, *flags), iter(range(4))

    def fail_after_four_steps(*args, **kwargs):
        if next(steps, None) is None:
            raise MemoryError
        return run_optimizer_step(*args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(training, "run_optimizer_step", fail_after_four_steps)
        run_text(relations, *flags, output="interrupted")
    resumed = run_text(relations, *flags, output="interrupted")
    assert "Resuming" in resumed.log.read_text()
    assert resumed.read_metrics()["history"] == expected.read_metrics()["history"]
    assert (resumed.read_predictions().logits == expected.read_predictions().logits).all()


def test_training_stops_early_without_a_gain_on_val(run_text, topics):
    history = run_text(topics, "--epochs", 30, "--patience", 2, "--lr", 1e-9).read_metrics()[
        "history"
    ]
    assert len(history) == 3


def test_stage_two_learns_the_support_set_and_is_then_undone(topics, tmp_path):
    settings = TextSettings(adapt_steps=8, adapt_lr=1e-3)
    data = EncodedTask(
        load_task(str(topics), tmp_path), open_encoder(settings.encoder), settings, 2
    )
    model = build_model(data, settings, EpisodeConfig(2, 3, 1))
    (episode,) = data.make_episodes("test", 2, 3, 1, 1)

    def compute_loss():
        support_as_query = episode._replace(query=episode.support.flatten())
        return torch.nn.functional.cross_entropy(*model(data.corpus, support_as_query))

    before = compute_loss()
    with adapt_layer(model, data.corpus, episode._replace(query=None), settings.adapt_steps):
        assert compute_loss() < before
    assert compute_loss() == before


def test_tagging_and_multiple_choice_get_their_own_metrics(run_text, real_data, tmp_path):
    lines = (real_data / "text/conll2003/eng.testa").read_text().splitlines()[:5000]
    (tmp_path / "tagged.txt").write_text("\n".join(lines))
    metrics = run_text(tmp_path / "tagged.txt", "--ways", 5, "--shots", 3).read_metrics()
    assert 15 < metrics["entity_f1"] < metrics["accuracy"]
    lines = (real_data / "text/aqua/dev.json").read_text().splitlines()[:110]
    (tmp_path / "problems.jsonl").write_text("\n".join(lines))
    metrics = run_text(tmp_path / "problems.jsonl", "--ways", 5, output="problems").read_metrics()
    assert metrics["consistency"] < 50  # the model follows the letters, not the options


def test_a_truncated_entity_is_named_in_the_error(run_failing_command, relations, tmp_path):
    content = json.loads(relations.read_text())
    content["sued"][2].update(tokens=["word"] * 400, t=["", "", [[399]]])
    relations.write_text(json.dumps(content))
    message = run_failing_command(
        "text", "run", relations, "--ways", 2, "--output", tmp_path / "output"
    )
    assert "relations.json, row 3 of sued: 'word' is cut off" in message
    assert not (tmp_path / "output").exists()


def test_a_finished_run_is_skipped_without_encoding(run_text, topics, monkeypatch, capsys):
    directory = run_text(topics)
    log = directory.log.read_text()
    monkeypatch.delattr(TextEncoder, "load_features")
    run_text(topics)
    assert "Already finished" in capsys.readouterr().out
    assert directory.log.read_text() == log


def test_a_run_without_a_revision_is_of_the_first(run_text, topics, monkeypatch, capsys):
    directory = run_text(topics)
    record = directory.read_record()
    assert record["settings"].pop(REVISION_KEY) == 1
    directory.write_file("run.json", record)
    run_text(topics)
    assert "Already finished" in capsys.readouterr().out
    monkeypatch.setattr("aptune.text.run.REVISION", 2)
    run_text(topics, status=1)
    assert f"{REVISION_KEY} is 1 there and 2 here" in capsys.readouterr().err


def test_force_replaces_a_run_only_after_checking_the_new_data(run_text, relations, capsys):
    directory = run_text(relations)
    metrics, content = directory.read_metrics(), json.loads(relations.read_text())
    content["sued"][2].update(tokens=["word"] * 400, t=["", "", [[399]]])
    relations.write_text(json.dumps(content))
    for flags, message in (([], "rerun with --force"), (["--force"], "is cut off")):
        run_text(relations, *flags, status=1)
        assert message in capsys.readouterr().err
        assert directory.read_metrics() == metrics
    del content["sued"][2]
    relations.write_text(json.dumps(content))
    run_text(relations, "--force")
    assert directory.read_metrics()["split_digest"] != metrics["split_digest"]
    assert RunDirectory(directory.path / ".previous").read_metrics() == metrics

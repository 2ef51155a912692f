"""Merging config files, flags and trailing pairs."""

from dataclasses import replace

import pytest

from aptune import configs
from aptune.errors import AptuneError
from aptune.experiments.jobs import Job
from aptune.runs.naming import format_config_label
from aptune.trainers import APT


def make_job(config, *opts):
    """Return a job of APT on the digits with the shipped `config`."""
    return Job(
        dataset_config_file=str(configs.find_dataset_config("digits")),
        config_file=str(configs.find_trainer_config("APT", config)),
        backbone="ViT-B/32",
        opts=opts,
    )


def test_later_sources_win_in_coops_order(tmp_path):
    (tmp_path / "d.yaml").write_text(
        "RESUME: d\nOUTPUT_DIR: d\nSEED: 4\nDATASET: {NAME: d, ROOT: d}"
    )
    (tmp_path / "t.yaml").write_text("RESUME: t\nOUTPUT_DIR: t\nDATASET: {ROOT: t}")
    files = {
        "dataset_config_file": str(tmp_path / "d.yaml"),
        "config_file": str(tmp_path / "t.yaml"),
    }
    job = Job(**files, output_dir="flag", resume="flag", opts=["RESUME", "pair"])
    cfg = job.build_config()
    assert (cfg.DATASET.NAME, cfg.DATASET.ROOT) == ("d", "t")
    assert (cfg.OUTPUT_DIR, cfg.RESUME) == ("flag", "pair")
    assert (cfg.SEED, replace(job, seed=0).build_config().SEED) == (-1, 0)
    assert cfg.is_frozen()


def test_paper_differs_from_the_default_by_the_two_deviations_alone():
    changes = make_job("paper").compare_config(make_job("vit_b16"))
    assert changes == {"APTUNE.VIEWS": 0, "TRAINER.APT.NORM": "post"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shots", "epochs"), [(1, 50), (2, 100), (4, 100), (8, 150), (16, 150), (-1, 150)]
)
def test_epochs_follow_the_shots_as_in_the_paper(shots, epochs):
    trainer = APT(make_job("vit_b16", "DATASET.NUM_SHOTS", str(shots)).build_config())
    settings = trainer.image_run.settings
    assert trainer.cfg.OPTIM.MAX_EPOCH == settings.schedule.epochs == epochs
    assert not settings.preprocessing.flip


def test_values_are_read_as_the_type_of_their_key():
    pairs = ["OPTIM.LR", "1", "USE_CUDA", "false", "APTUNE.TEMPLATE", "{}", "OUTPUT_DIR", "2027"]
    cfg = Job(opts=[*pairs, "INPUT.RRCROP_SCALE", "[0.5, 1]"]).build_config()
    values = cfg.OPTIM.LR, cfg.USE_CUDA, cfg.APTUNE.TEMPLATE, cfg.OUTPUT_DIR, cfg.INPUT.RRCROP_SCALE
    assert repr(values) == "(1.0, False, '{}', '2027', (0.5, 1.0))"


def test_a_yaml_file_saved_on_windows_reads_the_same(tmp_path):
    original = configs.find_trainer_config("APT", "paper")
    (tmp_path / "a.yaml").write_text(original.read_text(), "utf-8-sig", newline="\r\n")
    actual = Job(config_file=str(tmp_path / "a.yaml")).build_config()
    assert actual == Job(config_file=str(original)).build_config()


@pytest.mark.parametrize(
    ("text", "message"),
    [("OPTIM: {LRR: 1}", r"OPTIM.LRR in .*a.yaml"), ("a: [", "not valid YAML"), ("- 1", "keys")],
)
def test_a_bad_yaml_file_is_named(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(AptuneError, match=message):
        Job(config_file=str(tmp_path / "a.yaml")).build_config()


def test_directory_labels_are_readable_safe_and_distinct():
    assert format_config_label("vit_b16", {}) == "vit_b16"
    assert format_config_label("vit_b16", {"OPTIM.LR": 0.002}) == "vit_b16_lr-0.002"
    labels = {
        format_config_label("a", {"APTUNE.TEMPLATE": text})
        for text in ("../{}", ".. {}", "x" * 300)
    }
    assert len(labels) == 3
    assert all("/" not in label and len(label) < 80 for label in labels)

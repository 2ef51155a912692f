"""A user's method through every command, and a run's identity when that method is edited."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from aptune import Classifier
from aptune.backbone.images import ImageSource
from aptune.experiments.jobs import Job
from aptune.plugins import load_plugins
from aptune.runs.directory import RunDirectory
from tests.support.user_methods import ADAPTER, SHIFT, TIP_ADAPTER

pytestmark = pytest.mark.slow
SMALL = ("--backbone", "ViT-B/32")
SHORT = (*SMALL, "OPTIM.MAX_EPOCH", 2, "APTUNE.VIEWS", 1)
SPLIT_FILE = "caltech-101/split_zhou_Caltech101.json"
# A trainer in CoOp's style, whose config node is not named after it.
COOP_STYLE = SHIFT.replace("backbone.scale", "backbone.scale * self.cfg.TRAINER.ADAPTER.RATIO") + (
    "\nfrom aptune.third_party.seam import cfg_default\n"
    "cfg_default.TRAINER.ADAPTER = type(cfg_default)({'RATIO': 0.2})\n"
)


def find_run(tmp_path):
    (record,) = (tmp_path / "output").glob("*/*/*/seed1/run.json")
    return RunDirectory(record.parent)


def test_tip_adapter_gives_the_logits_of_its_formula(
    write_plugin, make_run_command, run_command, root, tmp_path
):
    plugin = write_plugin(TIP_ADAPTER)
    run_command(*make_run_command(plugin, "TipAdapter", *SMALL, "TRAINER.TIPADAPTER.ALPHA", 3))
    run = find_run(tmp_path)
    rows = map(json.loads, (run.path / "predictions.jsonl").read_text().splitlines())
    model = Classifier.load(run.path)._model
    crops = [
        np.asarray(
            model.encoder.preprocessing.crop_image(
                ImageSource(str(root / row["path"])).decode_image(), "", 0
            )
        )
        for row in rows
    ]
    images = model.compute_frozen_features(model.encode_crops(crops)).numpy()
    keys, values = model.method.keys.numpy(), model.method.values.numpy()
    assert (keys.shape, values.sum(1).tolist()) == ((8, 512), [2, 2, 2, 2])
    expected = 100 * images @ model.text_features.numpy().T
    expected += 3 * np.exp(5.5 * (images @ keys.T - 1)) @ values.T
    actual = run.read_predictions().logits
    assert actual - actual[:, :1] == pytest.approx(expected - expected[:, :1], abs=0.1)


@pytest.mark.parametrize(
    ("source", "name"),
    [(TIP_ADAPTER, "TipAdapter"), (ADAPTER, "Adapter")],
    ids=["closed form", "trained"],
)
def test_new_classes_stay_zero_shot(
    write_plugin, make_run_command, run_command, tmp_path, source, name
):
    for trainer in (name, "ZeroshotCLIP"):
        run_command(
            *make_run_command(write_plugin(source), trainer, *SMALL, "--protocol", "base2new")
        )
    paths = (tmp_path / "output").glob("base2new/test_new/**/logits.npy")
    np.testing.assert_allclose(*map(np.load, paths), atol=0.05)


@pytest.mark.parametrize(
    ("source", "name", "extra"),
    [(TIP_ADAPTER, "TipAdapter", SMALL), (ADAPTER, "Adapter", ()), (SHIFT, "Shift", SHORT)],
    ids=["closed form", "trained", "trainer"],
)
def test_predict_repeats_the_result_of_fit(
    write_plugin, run_command, run_failing_command, root, tmp_path, source, name, extra
):
    plugin, path = write_plugin(source), tmp_path / "run"
    run_command("fit", root / SPLIT_FILE, "-o", path, "--import", plugin, "--trainer", name, *extra)
    rows = [json.loads(line) for line in (path / "predictions.jsonl").read_text().splitlines()]
    images = [root / "caltech-101" / row["path"] for row in rows]
    write_plugin(source)
    assert "needs --import" in run_failing_command("predict", path, *images)
    output = run_command("predict", path, *images, f"--import={plugin}", "--format", "json")
    scores = RunDirectory(path).read_assessment().variants["scaled_"]
    actual = [row["probability"] for row in json.loads(output)]
    assert actual == pytest.approx(scores.confidence, abs=0.01)


def test_train_needs_no_config_file_and_trains_the_shots_parameters(
    write_plugin, run_command, root, tmp_path
):
    flags = ["--root", root, "--seed", 1, "--trainer", "Adapter", "--import", write_plugin(ADAPTER)]
    pairs = ["DATASET.NAME", "Caltech101", "DATASET.NUM_SHOTS", 2]
    output = run_command("train", *flags, "--output-dir", tmp_path / "run", *pairs)
    assert "epoch [3/3]" in output
    norms = Classifier.load(tmp_path / "run")._model.method.keys.norm(dim=1)
    assert (norms - 1).abs().max() > 1e-5


@pytest.mark.parametrize(
    ("source", "name", "before", "after", "message"),
    [
        (ADAPTER, "Adapter", "+ GAIN", "- GAIN", "the source of Adapter.forward has changed"),
        (ADAPTER, "Adapter", "GAIN = 10", "GAIN = 20", "the source of GAIN has changed"),
        (ADAPTER, "Adapter", "0.2", "0.5", "TRAINER.ADAPTER.RATIO is 0.2 there and 0.5 here"),
        (
            SHIFT,
            "Shift",
            "+ self.shift",
            "- self.shift + 1",
            "source of Shifted.forward has changed",
        ),
        (COOP_STYLE, "Shift", "0.2", "0.5", "TRAINER.ADAPTER.RATIO is 0.2 there and 0.5 here"),
    ],
    ids=["method", "constant", "setting", "trainer's method", "trainer's key"],
)
def test_an_edit_is_refused_until_forced(
    write_plugin,
    make_run_command,
    run_command,
    run_failing_command,
    get_first_image,
    tmp_path,
    source,
    name,
    before,
    after,
    message,
):
    plugin = write_plugin(source)
    command = make_run_command(plugin, name, *SHORT)
    run_command(*command)
    run = find_run(tmp_path)
    logits = run.read_predictions().logits
    predict = ["predict", run.path, get_first_image("test"), "--import", plugin, "--format", "json"]
    predictions = run_command(*predict)

    write_plugin(f"# A comment.\nUNRELATED = 1\n{source}")
    assert "Already finished" in run_command(*command)
    write_plugin(source.replace(before, after))
    assert message in run_failing_command(*command)
    if "source" in message:
        assert message in run_failing_command(*predict)
    else:  # the run's own value applies
        assert run_command(*predict) == predictions
    assert np.array_equal(run.read_predictions().logits, logits)

    assert "Already finished" not in run_command(*command, "--force")
    assert not np.allclose(run.read_predictions().logits, logits)
    assert np.array_equal(np.load(run.path / ".previous/logits.npy"), logits)
    assert "Already finished" in run_command(*command)


def test_a_forced_run_that_fails_keeps_the_backup(
    write_plugin, make_run_command, run_command, run_failing_command, tmp_path
):
    command = make_run_command(write_plugin(TIP_ADAPTER), "TipAdapter", *SMALL)
    run_command(*command)
    metrics = find_run(tmp_path).read_metrics()
    write_plugin(
        TIP_ADAPTER.replace("        self.keys =", "        self.gain = 2.0\n        self.keys =")
    )
    for _ in range(2):
        assert "sets self.gain to a float" in run_failing_command(*command, "--force")
    assert RunDirectory(find_run(tmp_path).path / ".previous").read_metrics() == metrics


def test_state_that_is_not_declared_per_class_is_refused_on_other_classes(
    write_plugin, make_run_command, run_failing_command
):
    plugin = write_plugin(TIP_ADAPTER.replace('per_class = ("values",)', ""))
    command = make_run_command(plugin, "TipAdapter", *SMALL, "--protocol", "base2new")
    assert "declares no `per_class` state" in run_failing_command(*command)


def test_an_entry_point_needs_no_flag(root, tmp_path):
    (tmp_path / "tips.py").write_text(TIP_ADAPTER)
    (tmp_path / "tips-1.dist-info").mkdir()
    (tmp_path / "tips-1.dist-info/METADATA").write_text("Name: tips\nVersion: 1\n")
    (tmp_path / "tips-1.dist-info/entry_points.txt").write_text("[aptune.methods]\ntips = tips\n")
    flags = ["--trainer", "TipAdapter", "--shots", "1", "--seeds", "1", "--data", root, *SMALL]
    search_path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(
        [sys.executable, "-m", "aptune", "run", "caltech101", *flags, "--output", tmp_path / "out"],
        env={**os.environ, "PYTHONPATH": search_path},
        capture_output=True,
        text=True,
    )
    assert "== TipAdapter, fewshot" in result.stdout, result.stderr


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("1 +", "method.py, line 1"),
        ("\nundefined", "NameError: name 'undefined' is not defined"),
        (TIP_ADAPTER.replace("TipAdapter", "Apt"), "Apt is the name of a built-in method"),
        (TIP_ADAPTER.replace(": float = 1.0", ": float"), "Settings.alpha needs a default"),
    ],
    ids=["syntax", "runtime", "name", "settings"],
)
def test_a_broken_file_is_named(
    write_plugin, make_run_command, run_failing_command, source, message
):
    assert message in run_failing_command(*make_run_command(write_plugin(source), "TipAdapter"))


def test_a_file_does_not_replace_the_library_of_its_name(write_plugin, tmp_path):
    load_plugins([str(write_plugin(TIP_ADAPTER).rename(tmp_path / "numpy.py"))])
    assert sys.modules["numpy"] is np


def test_a_subclass_of_a_built_in_method_takes_its_config(write_plugin):
    source = "from aptune.methods import apt, cocoop, register_method\n"
    source += "@register_method\nclass MyAPT(apt.APT): pass\n"
    source += "@register_method\nclass MyCoCoOp(cocoop.CoCoOp): pass\n"
    load_plugins([str(write_plugin(source))])
    assert Job(trainer="MyAPT").build_config().OPTIM.LR == 0.001
    assert Job(trainer="MyCoCoOp").build_config().TRAINER.MYCOCOOP.CTX_INIT == "a photo of a"


def test_a_fit_is_seeded_and_stores_what_it_changes_in_place(write_plugin, root):
    change = "        self.text += 0.1 * torch.randn_like(self.text)\n        self.keys ="
    load_plugins(
        [str(write_plugin("import torch\n" + TIP_ADAPTER.replace("        self.keys =", change)))]
    )
    first, second = (
        Classifier("TipAdapter", backbone="ViT-B/32").fit(root / SPLIT_FILE)._model
        for _ in range(2)
    )
    assert first.method.text.equal(second.method.text)
    assert not first.method.text.allclose(first.text_features, atol=0.01)


def test_force_keeps_every_earlier_result(write_plugin, make_run_command, run_command, tmp_path):
    command = make_run_command(write_plugin(TIP_ADAPTER), "TipAdapter", *SMALL, "--force")
    for extra in ((), ("TEST.NO_TEST", True), ()):
        run_command(*command, *extra)
    assert len(list((tmp_path / "output").rglob("model.pth.tar-1"))) == 3


def test_logits_of_the_wrong_shape_are_refused(write_plugin, make_run_command, run_failing_command):
    source = SHIFT.replace("self.shift})", "self.shift}).T")
    command = make_run_command(write_plugin(source), "Shift", *SHORT, "OPTIM.MAX_EPOCH", 0)
    assert "the logits are (4, 8), not (8, 4)" in run_failing_command(*command)


def test_a_submodule_takes_the_shape_of_the_shots(write_plugin, root):
    source = ADAPTER.replace("self.keys", "self.cache.weight").replace(
        "    def set_support",
        "    def __init__(self, *args):\n        super().__init__(*args)\n"
        "        self.cache = torch.nn.Linear(512, 1, bias=False)\n\n    def set_support",
    )
    load_plugins([str(write_plugin(source))])
    assert Classifier("Adapter").fit(root / SPLIT_FILE)._model.method.cache.weight.shape == (
        16,
        512,
    )


def test_a_renamed_zero_shot_trainer_still_learns_nothing(
    write_plugin, make_run_command, run_command
):
    source = SHIFT.replace("BankTrainer", "ZeroshotCLIP")
    assert "Shift, fewshot, caltech101, 0 shots" in run_command(
        *make_run_command(write_plugin(source), "Shift", *SMALL)
    )

"""The CUDA path against the CPU's, on seeded random weights, so that no network is needed."""

import copy

import numpy as np
import open_clip
import pytest
import torch
import torch.nn.functional as F

from aptune.backbone.clip import Backbone
from aptune.backbone.encoder import Encoder
from aptune.backbone.hardware import Hardware
from aptune.backbone.images import ImageSource
from aptune.backbone.views import Preprocessing
from aptune.cache import store as store_module
from aptune.cache.disk import FeatureCache
from aptune.cache.store import FeatureStore
from aptune.cli import main
from aptune.engine.loaders import Loader
from aptune.engine.loop import Loop
from aptune.methods.registry import find_method
from aptune.runs.directory import RunDirectory
from aptune.trainers import TRAINERS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
GRADIENT_TRAINERS = ("APT", "APA", "CoOp", "CoCoOp", "LinearProbe", "VPT")


@pytest.mark.parametrize("precision", ["auto", "fp16", "fp32"])
@pytest.mark.parametrize("architecture", ["ViT-B-32-quickgelu", "RN50-quickgelu"])
def test_gpu_features_match_cpu_features(architecture, precision, digits, tmp_path):
    torch.manual_seed(0)
    model = open_clip.create_model(architecture)
    images = [ImageSource(item.impath, item.content) for item in digits.test[:8]]
    tokens = []
    for hardware in (
        Hardware.from_preferences(False, "fp32"),
        Hardware.from_preferences(True, precision),
    ):
        encoder = Encoder(Backbone(architecture, copy.deepcopy(model), hardware), Preprocessing())
        store = FeatureStore(encoder, FeatureCache(tmp_path, 2**30), ["tokens"])
        (batch,) = Loader(store, images, [0] * 8, 8)
        tokens.append(batch["img"]["tokens"].float().cpu())
    assert F.cosine_similarity(*tokens, dim=-1).min() > 0.99


@pytest.fixture(scope="module")
def backbone_flags(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("weights") / "random.pt"
    torch.save(open_clip.create_model("ViT-B-32").state_dict(), path)
    return ["--backbone", f"ViT-B-32:{path}"]


@pytest.mark.parametrize("trainer", list(TRAINERS))
def test_gpu_run_is_deterministic_and_close_to_cpu_evaluation(train, backbone_flags, trainer):
    runs = [train(out, *backbone_flags, trainer=trainer) for out in "ab"]
    assert RunDirectory(runs[0]).read_metrics()["device"] == "cuda"
    assert (runs[0] / "logits.npy").read_bytes() == (runs[1] / "logits.npy").read_bytes()
    model_flags = ["--model-dir", runs[0]] if find_method(trainer).learns else []
    opts = ["USE_CUDA", False, "APTUNE.PRECISION", "fp32"]
    tested = train("cpu", *backbone_flags, "--eval-only", *model_flags, trainer=trainer, opts=opts)
    gpu, cpu = (RunDirectory(run).read_predictions() for run in (runs[0], tested))
    np.testing.assert_allclose(gpu.logits, cpu.logits, atol=0.1)
    if gpu.mc_logits is not None:
        np.testing.assert_allclose(gpu.mc_logits, cpu.mc_logits, atol=0.1)


@pytest.mark.parametrize(
    ("name", "views"), [*((name, 2) for name in GRADIENT_TRAINERS), ("APT", 0)]
)
def test_training_step_does_not_synchronize(train, backbone_flags, name, views, monkeypatch):
    def wrap_with_sync_mode(mode, function):
        def call_function(*arguments):
            previous_mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode(mode)
            try:
                return function(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode(previous_mode)

        return call_function

    monkeypatch.setattr(Loop, "_run_epoch", wrap_with_sync_mode("error", Loop._run_epoch))
    monkeypatch.setattr(Loop, "_report_steps", wrap_with_sync_mode("default", Loop._report_steps))
    run = train("run", *backbone_flags, trainer=name, opts=["APTUNE.VIEWS", views])
    assert "epoch [4/4]" in (run / "log.txt").read_text()


def test_logits_are_identical_without_the_device_cache(train, backbone_flags, monkeypatch):
    cached = train("cached", *backbone_flags)
    monkeypatch.setattr(store_module, "can_cache_on_device", lambda *arguments: False)
    streamed = train("streamed", *backbone_flags)
    assert (cached / "logits.npy").read_bytes() == (streamed / "logits.npy").read_bytes()


@pytest.mark.parametrize("trainer", ["APT", "VPT"])
def test_ood_runs_on_the_gpu(train, backbone_flags, trainer):
    run = train("run", *backbone_flags, trainer=trainer)
    assert main(["ood", str(run), "--against", "caltech101", "--keep-overlap"]) == 0
    (result,) = RunDirectory(run).read_ood_results()
    assert {round(metrics["auroc"]) for metrics in result["figures"].values()} == {50}

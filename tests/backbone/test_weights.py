import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from aptune.backbone import weights
from aptune.backbone.clip import Backbone
from aptune.errors import AptuneError
from aptune.io.files import hash_file
from tests.support.checkouts import save_torchscript

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def state():
    return weights.load_clip("ViT-B/32")[1].state_dict()


def test_openai_weights_are_recognized_in_any_format(state, backbone, tmp_path):
    half = {key: value.half() for key, value in state.items()}
    torch.save({"state_dict": {f"module.{k}": v for k, v in half.items()}}, tmp_path / "my clip.pt")
    save_file(half, str(tmp_path / "clip.safetensors"))
    for path in tmp_path.iterdir():
        loaded = Backbone.load(str(path), backbone.hardware)
        assert (loaded.architecture, loaded.identity) == ("ViT-B-32-quickgelu", backbone.identity)
        path.unlink()


def test_other_weights_require_a_model_name(state, backbone, tmp_path):
    path = tmp_path / "tuned.pt"
    torch.save({**state, "text_projection": -state["text_projection"]}, path)
    with pytest.raises(AptuneError, match="MODEL:FILE"):
        weights.load_clip(str(path))
    with pytest.raises(AptuneError, match="do not fit the model RN50"):
        weights.load_clip(f"RN50:{path}")
    assert Backbone.load(f"ViT-B/32:{path}", backbone.hardware).identity != backbone.identity
    path.unlink()


def test_torchscript_requires_a_published_hash(state, tmp_path, monkeypatch):
    path = tmp_path / ".cache/clip/ViT-B-32.pt"
    path.parent.mkdir(parents=True)
    stored = {key: value.half() if value.ndim > 1 else value for key, value in state.items()}
    stored["text_projection"] = stored["text_projection"].T.contiguous().T
    save_torchscript({**stored, "logit_scale": torch.tensor(1.5)}, path)
    with pytest.raises(AptuneError, match="none of OpenAI's files"):
        weights.load_clip(str(path))
    monkeypatch.setitem(weights.OPENAI, "ViT-B/32", hash_file(path))
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    architecture, model = weights.load_clip("ViT-B/32")
    assert (architecture, model.logit_scale.item()) == ("ViT-B-32-quickgelu", 1.5)
    loaded = {**model.state_dict(), "logit_scale": stored["logit_scale"]}
    assert all(torch.equal(loaded[key], value.float()) for key, value in stored.items())
    path.unlink()


@pytest.mark.parametrize("use_zip_format", [True, False])
def test_file_with_code_is_rejected_without_executing_it(tmp_path, use_zip_format):
    class DirectoryPayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(
        {"x": DirectoryPayload()}, tmp_path / "a.pt", _use_new_zipfile_serialization=use_zip_format
    )
    with pytest.raises(AptuneError, match=r"a\.pt is damaged"):
        weights.load_clip(str(tmp_path / "a.pt"))
    assert not (tmp_path / "ran").exists()


def test_tag_selects_its_training_activation():
    assert weights.load_clip("RN50:openai")[0] == "RN50-quickgelu"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ViT-B16", "Did you mean ViT-B/16"),
        ("ViT-B-32:nothing", "unknown tag of ViT-B-32"),
        ("ViT-Z:openai", "no model 'ViT-Z'"),
        ("absent.pt", "does not exist"),
    ],
)
def test_invalid_name_has_a_specific_error(name, message):
    with pytest.raises(AptuneError, match=message):
        weights.load_clip(name)

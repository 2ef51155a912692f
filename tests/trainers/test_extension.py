"""`BankTrainer` as the base class of users' trainers."""

import json
import subprocess
import sys

import pytest

from aptune.engine.checkpoints import Checkpoints
from aptune.trainers import BankTrainer
from tests.support.photos import PHOTOS, crop_photo

# From docs/architecture.md of release 0.1.0. Users' code looks like this, so never edit it.
RELEASED_EXAMPLE = '''\
import torch

from aptune import Classifier
from aptune.methods.zeroshot import Zeroshot
from aptune.third_party.seam import TRAINER_REGISTRY
from aptune.trainers import BankTrainer


class Shifted(Zeroshot):
    """Zero-shot CLIP, with a learned shift of the image feature."""

    def __init__(self, text, scale):
        super().__init__(text, scale)
        self.shift = torch.nn.Parameter(torch.zeros(text.shape[1]))

    def forward(self, features):
        return super().forward({"cls": features["cls"] + self.shift})


@TRAINER_REGISTRY.register()
class Shift(BankTrainer):
    method = "Shift"

    def build_method(self):
        return Shifted(self.backbone.encode_text(self.prompts()), self.backbone.scale)


model = Classifier("Shift", backbone="ViT-B/32", options={"OPTIM.MAX_EPOCH": 5}).fit("birds/")
'''
SAVE_AND_LOAD = """
model.save("saved")
print([each.predict_proba("new").tolist() for each in (model, Classifier.load("saved"))])
"""

# Members of Dassl's TrainerBase, SimpleTrainer and TrainerX. The stand-in has only some of them.
DASSL_HOOKS = {
    *("check_cfg", "build_data_loader", "build_model", "load_model", "train", "test"),
    *("before_train", "after_train", "before_epoch", "after_epoch"),
    *("forward_backward", "model_inference"),
}
DASSL_ATTRIBUTES = {"batch_idx", "train_loader_x", "val_loader", "test_loader"}


def test_bank_trainer_adds_only_four_names_to_dassls_interface():
    names = {name for name in vars(BankTrainer) if not name.startswith("__")}
    added = names - DASSL_HOOKS - DASSL_ATTRIBUTES
    assert added == {"method", "outputs", "build_method", "prompts"}


@pytest.mark.slow
def test_the_released_example_trains_saves_and_loads_unchanged(tmp_path):
    (tmp_path / "new").mkdir()
    for name in PHOTOS:
        (tmp_path / "birds" / name).mkdir(parents=True)
        for index in range(3):
            crop_photo(name, index).save(tmp_path / "birds" / name / f"{index}.png")
        crop_photo(name, 4).save(tmp_path / "new" / f"{name}.png")
    (tmp_path / "example.py").write_text(RELEASED_EXAMPLE + SAVE_AND_LOAD)
    stdout = subprocess.check_output([sys.executable, "example.py"], cwd=tmp_path)
    fitted, loaded = json.loads(stdout)
    assert loaded == fitted
    assert [row.index(max(row)) for row in loaded] == [0, 1]
    checkpoint = Checkpoints(tmp_path / "saved").read_for_testing()
    assert (checkpoint.epoch, list(checkpoint.state)) == (5, ["shift"])
    assert checkpoint.state["shift"].any()

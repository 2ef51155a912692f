import json
import os
from pathlib import Path

import pytest
from hypothesis import settings

from aptune import configs
from aptune.backbone.clip import Backbone
from aptune.backbone.hardware import Hardware
from aptune.cli import main
from aptune.datasets.catalog import load_dataset
from tests.support.datasets import IMAGE_DIRECTORY, SPLIT_FILE, write_small_dataset

settings.register_profile("quick", max_examples=50, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("APTUNE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("APTUNE_DOWNLOAD", "0")  # no test may reach a dataset's publisher
        for name in ("APTUNE_CACHE_GIB", "DATA", "OUTPUT", "SEEDS", "SOURCE"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session")
def real_data():
    directory = os.environ.get("APTUNE_TEST_DATA")
    if not directory:
        pytest.skip("APTUNE_TEST_DATA does not name the real data")
    return Path(directory)


@pytest.fixture(scope="session")
def backbone():
    return Backbone.load("ViT-B/32", Hardware.from_preferences(use_cuda=False))


@pytest.fixture(scope="session")
def digits():
    return load_dataset("digits", Path())


@pytest.fixture
def root(tmp_path, digits):
    """A data root that holds the small dataset."""
    return write_small_dataset(tmp_path / "my data", digits)


@pytest.fixture
def edit_split(root):
    """Return a function that applies `change` to the small dataset's split file, in place."""

    def edit(change):
        splits = json.loads((root / SPLIT_FILE).read_text())
        change(splits)
        (root / SPLIT_FILE).write_text(json.dumps(splits))

    return edit


@pytest.fixture
def get_first_image(root):
    """Return a function that gives the path of the first image of a split."""

    def get_path(split):
        rows = json.loads((root / SPLIT_FILE).read_text())[split]
        return root / IMAGE_DIRECTORY / rows[0][0]

    return get_path


@pytest.fixture
def make_train_arguments(root, tmp_path):
    """Return a function that gives train.py's arguments for a short run in `tmp_path / name`."""

    def build_arguments(name, *flags, trainer="APT", config="vit_b32", seed=1, opts=()):
        arguments = [
            *("--root", root, "--output-dir", tmp_path / name, "--seed", seed),
            *("--trainer", trainer, "--backbone", "ViT-B/32"),
            *("--dataset-config-file", configs.find_dataset_config("caltech101")),
            *("--config-file", configs.find_trainer_config("APT", config)),
            *flags,
            *("DATASET.NUM_SHOTS", 4, "OPTIM.MAX_EPOCH", 4),
            *("DATALOADER.TRAIN_X.BATCH_SIZE", 8, "APTUNE.VIEWS", 2),
            *opts,
        ]
        return list(map(str, arguments))

    return build_arguments


@pytest.fixture
def train(make_train_arguments, tmp_path):
    """Return a function that runs train.py, which must succeed, and gives its run directory."""

    def run_training(name, *flags, **options):
        assert main(["train", *make_train_arguments(name, *flags, **options)]) == 0
        return tmp_path / name

    return run_training


@pytest.fixture
def run_failing_command(capsys):
    """Return a function that runs a command, which must fail, and gives its one-line error."""

    def run_command(*arguments):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == 1
        _, message = capsys.readouterr().err.split("aptune: error: ")
        assert message.count("\n") == 1
        return message

    return run_command

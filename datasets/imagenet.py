"""Moving ImageNet's val images into the class directories that CoOp expects."""

import shutil
from pathlib import Path

lazy from scipy.io import loadmat

from aptune.errors import require
from aptune.io.files import read_text

DEVKIT_DIRECTORY = "devkit"


def group_val_images(directory: Path) -> None:
    """Move the images by the devkit's labels, which are in order of file name, and delete it."""
    devkit, val = directory / DEVKIT_DIRECTORY, directory / "images" / "val"
    synsets = loadmat(devkit / "meta.mat", squeeze_me=True)["synsets"]
    class_directories = {int(label): val / str(wordnet_id) for label, wordnet_id, *_ in synsets}
    labels = read_text(devkit / "ILSVRC2012_validation_ground_truth.txt").split()
    images = sorted(val.iterdir())
    require(len(images) == len(labels), f"{val} has {len(images):,} images, not {len(labels):,}")
    for image, label in zip(images, map(int, labels)):
        class_directories[label].mkdir(exist_ok=True)
        image.rename(class_directories[label] / image.name)
    shutil.rmtree(devkit)

"""A dataset and weights that need no network."""

import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, count
from pathlib import Path

import numpy as np
import open_clip
import torch
from PIL import Image

#: Caltech101's sizes at 16 shots.
CLASS_COUNT, SPLIT_SIZES = 100, {"train": 1600, "val": 400, "test": 2465}


def write_dataset(root: Path, class_count: int, split_sizes: Mapping[str, int]) -> list[Path]:
    """Write JPEGs in Caltech101's layout and size, a pattern per class, and return their paths."""
    directory = root / "caltech-101" / "101_ObjectCategories"
    directory.mkdir(parents=True)
    splits = {
        name: [[f"{name}{n}.jpg", n % class_count, f"class {n % class_count}"] for n in range(size)]
        for name, size in split_sizes.items()
    }
    directory.with_name("split_zhou_Caltech101.json").write_text(json.dumps(splits))

    def write_image(row: list, noise_seed: int) -> Path:
        path, label = directory / row[0], row[1]
        pattern = np.random.default_rng(label).integers(0, 160, (4, 6, 3)).repeat(8, 0).repeat(8, 1)
        noise = np.random.default_rng(noise_seed).integers(0, 96, pattern.shape)
        Image.fromarray((pattern + noise).astype(np.uint8)).resize((300, 200)).save(path)
        return path

    with ThreadPoolExecutor() as pool:
        return list(pool.map(write_image, chain(*splits.values()), count(class_count)))


def write_weights(root: Path, architecture: str = "ViT-B-16-quickgelu") -> str:
    """Write seeded random weights, as costly as trained ones, and return the backbone's name."""
    torch.manual_seed(0)
    torch.save(open_clip.create_model(architecture).state_dict(), root / "random.pt")
    return f"{architecture}:{root / 'random.pt'}"

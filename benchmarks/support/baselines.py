"""Minimal programs to time commands against. Run one as `baselines.py FUNCTION ARGUMENT...`."""

import math
import sys
import time
from itertools import batched
from pathlib import Path

lazy import open_clip
lazy import torch
lazy from PIL import Image
lazy from transformers import AutoModel, AutoTokenizer

lazy from aptune.backbone.clip import Backbone
lazy from aptune.backbone.hardware import Hardware, configure_allocator

BATCH_SIZE = 32


def classify_images(backbone_name: str, list_file: str, *classnames: str) -> None:
    """Classify each listed image zero-shot with open_clip, and print the seconds for the images."""
    architecture = backbone_name.replace("/", "-") + "-quickgelu"
    model, _, transform = open_clip.create_model_and_transforms(architecture, "openai")
    with torch.no_grad():
        tokens = open_clip.tokenize([f"a photo of a {name}." for name in classnames])
        text = model.eval().encode_text(tokens, normalize=True)
        start = time.perf_counter()
        for paths in batched(Path(list_file).read_text().splitlines(), BATCH_SIZE):
            pixels = torch.stack([transform(Image.open(path)) for path in paths])
            (model.encode_image(pixels, normalize=True) @ text.T).argmax(1)
    print(time.perf_counter() - start)


def encode_pixels(backbone_name: str, image_count: str) -> None:
    """Run aptune's encoder on random pixels, and print the seconds without start-up."""
    configure_allocator()
    hardware = Hardware.from_preferences()
    backbone, batch_size = Backbone.load(backbone_name, hardware), hardware.encoder_batch_size
    pixels = torch.randn(batch_size, 3, backbone.size, backbone.size).to(hardware.device)
    start = time.perf_counter()
    for _ in range(math.ceil(int(image_count) / batch_size)):
        backbone.encode_images(pixels)["cls"].cpu()
    print(time.perf_counter() - start)


def encode_texts(model_name: str, text_file: str) -> None:
    """Encode each line with transformers."""
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModel.from_pretrained(model_name)
    with torch.no_grad():
        for lines in batched(Path(text_file).read_text().splitlines(), BATCH_SIZE):
            model(**tokenizer(list(lines), padding=True, return_tensors="pt"))


def read_files(directory: str, pattern: str) -> None:
    for path in filter(Path.is_file, Path(directory).rglob(pattern)):
        path.read_bytes()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])

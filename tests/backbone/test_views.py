import random

import numpy as np
import open_clip
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import ks_2samp
from torchvision.transforms import RandomResizedCrop

from aptune.backbone.images import ImageSource
from aptune.backbone.views import Preprocessing, sample_crop_box
from aptune.errors import AptuneError

NOISE = Image.fromarray(np.random.default_rng(0).integers(256, size=(150, 333, 3), dtype=np.uint8))


def test_center_view_matches_clip_preprocessing():
    preprocessing = Preprocessing()
    pixels = torch.from_numpy(np.array(preprocessing.crop_image(NOISE, "digest", 0)))[None]
    expected = open_clip.image_transform(224, is_train=False)(NOISE)
    torch.testing.assert_close(preprocessing.normalize_pixels(pixels)[0], expected)


def test_crop_depends_only_on_digest_and_view_id():
    def crop_image(digest, view_id):
        random.seed()
        return Preprocessing().crop_image(NOISE, digest, view_id).tobytes()

    assert crop_image("a", 1) == crop_image("a", 1)
    assert len({crop_image("a", 1), crop_image("a", 2), crop_image("b", 1)}) == 3


def test_flips_occur_only_when_enabled():
    def count_distinct_crops(flip):
        uncropped = Preprocessing(crop_scale=None, flip=flip)
        return len(
            {uncropped.crop_image(NOISE, "a", view_id).tobytes() for view_id in range(1, 12)}
        )

    assert (count_distinct_crops(True), count_distinct_crops(False)) == (2, 1)


@given(st.integers(1, 3000), st.integers(1, 3000), st.integers())
def test_crop_box_is_inside_the_image(width, height, seed):
    left, top, right, bottom = sample_crop_box(width, height, (0.08, 1.0), random.Random(seed))
    assert 0 <= left < right <= width
    assert 0 <= top < bottom <= height


def test_crop_boxes_match_torchvision_distribution():
    torch.manual_seed(0)
    rng = random.Random(0)
    actual = np.array([sample_crop_box(*NOISE.size, (0.08, 1.0), rng) for _ in range(2000)])
    draws = [RandomResizedCrop.get_params(NOISE, (0.08, 1.0), (3 / 4, 4 / 3)) for _ in actual]
    expected = np.array([(left, top, left + w, top + h) for top, left, h, w in draws])
    assert min(ks_2samp(a, b).pvalue for a, b in zip(actual.T, expected.T)) > 0.01


def test_image_modified_during_a_run_is_rejected(tmp_path):
    NOISE.save(tmp_path / "a.png")
    source = ImageSource(str(tmp_path / "a.png"))
    assert source.decode_image().size == NOISE.size
    NOISE.rotate(90).save(tmp_path / "a.png")
    with pytest.raises(AptuneError, match="changed during the run"):
        source.decode_image()

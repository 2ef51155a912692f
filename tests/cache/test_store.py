from contextlib import closing
from dataclasses import replace
from typing import override

import pytest
import torch

from aptune.backbone.encoder import Encoder, View
from aptune.backbone.images import ImageSource
from aptune.backbone.views import Preprocessing
from aptune.cache import device
from aptune.cache import store as store_module
from aptune.cache.disk import FeatureCache
from aptune.cache.store import FeatureStore

pytestmark = pytest.mark.slow


class CountingEncoder(Encoder):
    count = 0

    @override
    def encode_views(self, views):
        self.count += len(views)
        return super().encode_views(views)


@pytest.fixture
def views(digits):
    return [View(ImageSource(i.impath, i.content), n) for i in digits.test[:5] for n in range(2)]


@pytest.fixture
def fetch_features(backbone, tmp_path):
    """A function that requests `views` twice, and returns their features and the encode count."""

    def fetch(views, outputs=("cls", "tokens"), cap=2**30, reused=True, **changes):
        encoder = CountingEncoder(backbone, replace(Preprocessing(), **changes), 2)
        with closing(FeatureStore(encoder, FeatureCache(tmp_path, cap), outputs)) as store:
            store.prepare_views(views, reused, "")
            return list(store.iter_batches([views, views], reused))[1], encoder.count

    return fetch


def has_equal_tensors(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def test_each_view_is_encoded_once_regardless_of_its_path(fetch_features, views):
    first, encoded = fetch_features(views)
    renamed = [View(replace(source, path="other"), view_id) for source, view_id in views]
    second, encoded_again = fetch_features(renamed)
    assert (encoded, encoded_again) == (10, 0)
    assert has_equal_tensors(first, second)


def test_features_do_not_depend_on_cache_contents(fetch_features, views):
    uncached, _ = fetch_features(views, cap=0)
    fetch_features(views[7:8])
    fetch_features(views[5:2:-1])
    assert has_equal_tensors(fetch_features(views)[0], uncached)


def test_only_requested_outputs_are_stored(fetch_features, views, tmp_path):
    fetch_features(views, outputs=["cls"])
    assert {path.stem.split("-")[-1] for path in tmp_path.glob("*/*.safetensors")} == {"cls"}


def test_keys_depend_on_preprocessing_but_center_crop_ignores_augmentation(fetch_features, views):
    fetch_features(views)
    assert fetch_features(views, flip=False)[1] == 5
    assert fetch_features(views, interpolation="bilinear")[1] == 10


def test_corrupt_entry_is_recomputed_and_rewritten(fetch_features, views, tmp_path):
    expected, _ = fetch_features(views)
    next(tmp_path.glob("*/*tokens.safetensors")).write_bytes(b"broken")
    features, encoded = fetch_features(views)
    assert has_equal_tensors(features, expected)
    assert (encoded, fetch_features(views)[1]) == (1, 0)


def test_without_disk_space_reused_views_stay_in_memory_and_others_stream(
    fetch_features, views, monkeypatch
):
    monkeypatch.setattr(device, "MAX_CPU_TABLE_BYTES", 0)
    from_memory, encoded_once = fetch_features(views, cap=0)
    streamed, encoded_twice = fetch_features(views, cap=0, reused=False)
    assert (encoded_once, encoded_twice) == (10, 20)
    assert has_equal_tensors(from_memory, streamed)


def test_views_that_exceed_disk_and_memory_are_encoded_on_each_use(
    fetch_features, views, monkeypatch
):
    expected, _ = fetch_features(views, cap=0)
    monkeypatch.setattr(store_module, "OVERFLOW_BYTES", 0)
    from_device, encoded_once = fetch_features(views, cap=0)
    monkeypatch.setattr(device, "MAX_CPU_TABLE_BYTES", 0)
    features, encoded = fetch_features(views, cap=0)
    assert has_equal_tensors(features, expected) and has_equal_tensors(from_device, expected)
    assert (encoded_once, encoded) == (10, 20)


def test_device_cache_matches_disk_cache_in_any_order(backbone, views, tmp_path):
    store = FeatureStore(
        Encoder(backbone, Preprocessing()), FeatureCache(tmp_path, 2**30), ["tokens"]
    )
    batches = [views[7:2:-1], views[:1] * 2]
    store.prepare_views(views, True, "")
    from_disk = list(store.iter_batches(batches, reused=False))
    store.cache.read = store.encoder.encode = None  # neither is needed any more
    from_device = store.iter_batches(batches, reused=True)
    assert list(map(has_equal_tensors, from_device, from_disk, strict=True)) == [True, True]

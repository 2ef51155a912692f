"""Prefetching into a feature cache that cannot hold the whole sweep."""

import threading

import pytest
import torch

from aptune.backbone.encoder import Encoder
from aptune.cache.disk import GIB, get_disk_size
from aptune.sweep.prefetch import FeaturePrefetcher
from tests.support.sweeps import plan_small_sweep

pytestmark = pytest.mark.slow
VIEWS_PER_RUN = 28


def test_runs_that_overflow_the_cache_are_serialized_and_keep_their_test_features(
    root, tmp_path, monkeypatch
):
    capacity = VIEWS_PER_RUN + 1
    monkeypatch.setenv("APTUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("APTUNE_CACHE_GIB", str(capacity * get_disk_size(torch.zeros(512)) / GIB))
    encoded, encode_views = [], Encoder.encode_views

    def record_views(encoder, views):
        encoded.extend(views)
        return encode_views(encoder, views)

    monkeypatch.setattr(Encoder, "encode_views", record_views)
    sweep = plan_small_sweep(root, [1, 2])
    first, second = sweep.runs.values()
    prefetchers = FeaturePrefetcher(sweep), FeaturePrefetcher(sweep)
    prefetchers[0].prefetch_features(first)
    thread = threading.Thread(target=prefetchers[1].prefetch_features, args=[second], daemon=True)
    thread.start()
    thread.join(2)
    assert thread.is_alive() and len(encoded) == VIEWS_PER_RUN
    prefetchers[0].release_reservation()
    thread.join()
    encoded_count, stored_count = len(encoded), len(list(tmp_path.glob("cache/bank/??/*")))
    assert len(set(encoded)) == encoded_count > capacity >= stored_count
    second.benchmark.run_fewshot(second.seed)
    assert len(encoded) == encoded_count

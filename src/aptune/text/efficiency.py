"""The time and memory that a variant of the layer costs."""

import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from aptune.methods.apa import build_window_mask
from aptune.report.study_tables import VARIANTS
from aptune.text.encoded_task import EncodedTask
from aptune.text.episodes import Episode
from aptune.text.model import TextAPA
from aptune.text.settings import TextSettings
from aptune.text.training import EpisodeConfig, build_model

_EPISODE_COUNT, _ROUND_COUNT = 10, 7
# A trained weight also has a gradient and AdamW's two moments, all in fp32.
_BYTES_PER_WEIGHT = 16


def measure_efficiency(
    data: EncodedTask, settings: TextSettings, config: EpisodeConfig, variants: Iterable[str]
) -> dict[str, dict[str, float]]:
    """Return each variant's milliseconds per sentence, and the MiB that a training step holds."""
    episodes = list(data.make_episodes("test", config.ways, 1, config.seed, _EPISODE_COUNT))
    batches = [data.corpus[episode.sentences] for episode in episodes]
    inputs = [(batch.tokens.float(), batch.mask) for batch in batches]
    texts = [[data.task.examples[i].text for i in episode.sentences] for episode in episodes]

    def run_layer(model: TextAPA) -> None:
        for x, mask in inputs:
            windows = build_window_mask(x.shape[1], model.layer.settings.window, x.device)
            with data.encoder.autocast():
                model.layer(x, x[: config.ways, 0], x[0, 0], windows, mask)

    def run_classifier(model: TextAPA) -> None:
        for episode in episodes:
            model(data.corpus, episode)

    def run_encoder() -> None:
        for batch in texts:
            data.encoder.encode_tokens(data.encoder.tokenize_texts(batch)["input_ids"])

    models = {v: build_model(data, replace(settings, layer=VARIANTS[v]), config) for v in variants}
    jobs: dict[Any, Any] = {run_encoder: run_encoder}
    for (name, model), job in product(models.items(), (run_layer, run_classifier)):
        jobs[name, job] = partial(job, model)
    timings = defaultdict(list)
    with torch.no_grad():
        for _ in range(_ROUND_COUNT):  # interleaved, so that a machine's drift affects all alike
            for key, job in jobs.items():
                start_time = time.perf_counter()
                job()
                if data.device.type == "cuda":
                    torch.cuda.synchronize()
                timings[key].append(time.perf_counter() - start_time)
    ms = {key: 1000 * min(seconds) / sum(map(len, texts)) for key, seconds in timings.items()}
    return {
        name: {
            "layer_ms": ms[name, run_layer],
            "classifier_ms": ms[name, run_classifier],
            "whole_ms": ms[name, run_classifier] + ms[run_encoder],
            "training_mib": _measure_training_bytes(model, data, episodes[0]) / 2**20,
        }
        for name, model in models.items()
    }


def _measure_training_bytes(model: TextAPA, data: EncodedTask, episode: Episode) -> int:
    saved_bytes: dict[int, int] = {}

    def record_tensor(tensor: Tensor) -> Tensor:
        saved_bytes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        model(data.corpus, episode)
    return sum(saved_bytes.values()) + _BYTES_PER_WEIGHT * sum(map(torch.numel, model.parameters()))

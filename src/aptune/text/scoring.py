"""Testing a model on episodes."""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import groupby, islice
from typing import Any, NamedTuple

import torch

from aptune.engine.seeding import seed_torch
from aptune.metrics.predictions import Predictions
from aptune.text.corpus import Corpus
from aptune.text.episodes import Episodes
from aptune.text.examples import OUTSIDE, Example
from aptune.text.model import TextAPA
from aptune.text.training import adapt_layer

#: The logit of a class that is not in the episode.
ABSENT_LOGIT = -1e4


class Probe(NamedTuple):
    """A further test of a trained model. `run_probe` says what `level` means for each `kind`."""

    kind: str
    ways: int
    shots: int
    episodes: int
    level: float = 0


@torch.no_grad()
def predict_episodes(
    model: TextAPA, corpus: Corpus, episodes: Episodes, adapt_steps: int = 0, **model_options: Any
) -> Predictions:
    """Return each query item's logits over all of the task's classes."""
    rows, targets = [], []
    with seed_torch(episodes.device, episodes.seed, "test"):
        for episode in episodes:
            with adapt_layer(model, corpus, episode, adapt_steps) if adapt_steps else nullcontext():
                logits, labels = model(corpus, episode, **model_options)
            row = torch.full((len(logits), len(episodes.task.classes)), ABSENT_LOGIT)
            rows.append(row.index_copy_(1, episode.classes, logits.float().cpu()))
            targets.append(episode.classes[labels.cpu()])
    return Predictions(torch.cat(rows).numpy(), torch.cat(targets).numpy())


def compute_accuracy(predictions: Predictions) -> float:
    return 100 * float(predictions.is_correct.mean())


def compute_entity_metrics(examples: Sequence[Example], tags: Sequence[str]) -> dict[str, float]:
    """Return entity-level F1 and the share of sentences with exactly their entities, in percent.

    `tags` has the prediction for each word. Consecutive words with one tag are one entity.
    """
    hits, total, exact, remaining_tags = 0, 0, 0, iter(tags)
    for example in examples:
        words = [span for span, _ in example.iter_words()]
        runs = groupby(zip(islice(remaining_tags, len(words)), words), lambda pair: pair[0])
        entities = [(tag, [span for _, span in run]) for tag, run in runs if tag != OUTSIDE]
        predicted = {(tag, (spans[0][0], spans[-1][1])) for tag, spans in entities}
        expected = set(zip(example.tags, example.spans))
        hits += len(predicted & expected)
        total += len(predicted) + len(expected)
        exact += predicted == expected
    return {"entity_f1": 200 * hits / max(total, 1), "exact_match": 100 * exact / len(examples)}


def run_probe(model: TextAPA, corpus: Corpus, probe: Probe, episodes: Episodes) -> dict[str, Any]:
    """Return the fields of `probe`, and the model's accuracy under it."""
    options: dict[str, Any] = {"is_baseline": probe.kind == "untrained"}
    if probe.kind == "stage two":
        options["adapt_steps"] = int(probe.level)
    elif probe.kind == "noise":  # of this standard deviation, on features whose own is 1
        options["corrupt"] = lambda x: x + probe.level * torch.randn_like(x)
    elif probe.kind == "masked":  # this fraction of the dimensions, the same throughout an episode
        width = corpus.tokens.shape[-1]
        count = probe.level * width
        options["corrupt"] = lambda x: x * (torch.randperm(width, device=x.device) >= count)
    predictions = predict_episodes(model, corpus, episodes, **options)
    return probe._asdict() | {"accuracy": compute_accuracy(predictions)}

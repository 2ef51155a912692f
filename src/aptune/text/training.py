"""The two stages: training across episodes, and adapting to one episode's support set."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from statistics import fmean
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from aptune.engine.loop import Event, Loop, StepDone, run_optimizer_step
from aptune.engine.optim import OptimizerSettings, Schedule
from aptune.engine.seeding import seed_torch
from aptune.io.files import read_json, write_json
from aptune.lifecycle.log import StepLog, print_log
from aptune.lifecycle.run import Run
from aptune.text.corpus import Corpus
from aptune.text.encoded_task import EncodedTask
from aptune.text.episodes import Episode
from aptune.text.model import TextAPA
from aptune.text.settings import TextSettings

_ADAMW = OptimizerSettings("adamw", weight_decay=0.01, momentum=0.0)
_LOG_INTERVAL = 25


class EpisodeConfig(NamedTuple):
    ways: int
    shots: int
    seed: int


def build_model(data: EncodedTask, settings: TextSettings, config: EpisodeConfig) -> TextAPA:
    with seed_torch(data.device, config.seed, "initial weights"):
        return TextAPA(data, settings, max(config.ways, settings.train_ways)).to(data.device).eval()


def train_model(model: TextAPA, data: EncodedTask, config: EpisodeConfig, run: Run) -> list[dict]:
    """Run stage one, restore the best epoch on val, and return each epoch's metrics."""
    settings, lr, named = model.settings, model.settings.lr, model.named_parameters()
    episodes = data.make_episodes("train", *config, settings.epoch_episodes)
    val_episodes = data.make_episodes("val", *config, settings.val_episodes)
    groups: list[dict] = [{"params": [p for name, p in named if not name.startswith("top.")]}]
    if model.top is not None:
        groups.append({"params": model.top.parameters(), "share": settings.tune_lr / lr})
    optimizer, losses = _ADAMW.build_optimizer(groups, lr), []
    step_log = StepLog(settings.epochs, len(episodes), _LOG_INTERVAL)
    history_path = run.directory.path / "history.json"

    def handle_event(event: Event) -> None:
        if isinstance(event, StepDone):
            step_log.add_step(event)
            losses.append(event.metrics["loss"])

    @torch.no_grad()
    def validate_model() -> float:
        corpus = encode_episodes(model.eval(), data, val_episodes)
        logits, labels = map(torch.cat, zip(*(model(corpus, e) for e in val_episodes)))
        accuracy = 100 * float((logits.argmax(1) == labels).float().mean())
        val_loss = float(torch.nn.functional.cross_entropy(logits, labels))
        history.append({"loss": fmean(losses), "val_loss": val_loss, "val_accuracy": accuracy})
        write_json(history_path, history)
        losses.clear()
        print_log(f"Validation after epoch {len(history)}: {accuracy:.1f}% correct")
        return accuracy

    schedule = Schedule(
        settings.epochs, lr, warmup_epochs=settings.warmup, warmup="linear", warmup_lr=lr / 10
    )
    loop = Loop(
        model,
        optimizer,
        episodes,
        schedule,
        lambda episode: _run_step(model, data.corpus, episode, optimizer),
        run.checkpoints,
        validate_model,
        handle_event,
        data.progress,
        early_stopping_epochs=settings.patience,
        lr_option="--lr",
    )
    run.resume_loop(loop)
    history = read_json(history_path)[: loop.completed_epochs] if loop.completed_epochs else []
    loop.run_epochs()
    best = run.checkpoints.read_for_testing()
    best.restore_into(model.eval())
    print_log(f"Finish training\nDeploy the model of epoch {best.epoch}, the best on val")
    return history


def _run_step(model: TextAPA, corpus: Corpus, episode: Episode, optimizer: Optimizer) -> Mapping:
    logits, labels = model(corpus, episode)
    return run_optimizer_step(logits, labels, optimizer, max_norm=1.0)


def encode_episodes(model: TextAPA, data: EncodedTask, episodes: Iterable[Episode]) -> Corpus:
    """Return the corpus with the tuned layers applied, once, to all that `episodes` read."""
    if model.top is None:
        return data.corpus
    indices = [i for e in episodes for i in (e.sentences, e.query + data.rotation_offset)]
    indices.append(model.description_offset + torch.arange(len(data.descriptions)))
    return data.corpus.apply_top_layers(model.top, torch.cat(indices).unique())


@contextmanager
def adapt_layer(model: TextAPA, corpus: Corpus, episode: Episode, steps: int) -> Iterator[None]:
    """Run stage two: tune the layer on the support set alone, and restore it after the block.

    Each step's queries are one shot of every class. A single shot is its own query, under dropout.
    """
    original = copy.deepcopy(model.layer.state_dict())
    optimizer = _ADAMW.build_optimizer(model.layer.parameters(), model.settings.adapt_lr)
    model.layer.train()
    with torch.enable_grad():
        for step in range(steps):
            shots = episode.support.roll(step, 1)
            support = shots[:, 1:] if shots.shape[1] > 1 else shots
            _run_step(model, corpus, Episode(episode.classes, support, shots[:, 0]), optimizer)
    model.layer.eval()
    try:
        yield
    finally:
        model.layer.load_state_dict(original)

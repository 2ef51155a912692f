"""A task with its splits and features: all that the runs on it share."""

import random
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from aptune.errors import require
from aptune.io.files import derive_seed
from aptune.progress import Progress, hide_progress
from aptune.text import augment
from aptune.text.corpus import Corpus, encode_corpus
from aptune.text.encoder import TextEncoder
from aptune.text.episodes import QUERIES_PER_CLASS, Episodes, clamp_episode_size
from aptune.text.examples import Example
from aptune.text.settings import TextSettings
from aptune.text.tasks import Task

# Queries per class in an episode of `train_ways` classes.
_TRAIN_WAYS_QUERIES = 2


@dataclass
class EncodedTask:
    """The corpus holds the task's examples, then descriptions, rotated problems and copies."""

    task: Task
    encoder: TextEncoder
    settings: TextSettings
    ways: int
    progress: Progress = hide_progress

    def __post_init__(self) -> None:
        require(self.ways >= 2, f"--ways must be at least 2, not {self.ways}")
        task, self.device = self.task, self.encoder.hardware.device
        self.splits = task.make_splits(self.ways, self.settings.split)
        is_described = self.settings.describe and set(task.classes) <= set(task.descriptions)
        self.descriptions = [
            Example(f"the description of {name}", task.descriptions[name], name)
            for name in (task.classes if is_described else [])
        ]
        is_multiple_choice = all(len(e.options) == len(task.classes) for e in task.examples)
        self.rotated = [augment.shift_options(e) for e in task.examples if is_multiple_choice]
        #: What to add to a problem's index to get it with rotated options; 0 in other tasks.
        self.rotation_offset = len(task.examples) + len(self.descriptions) if self.rotated else 0

    def make_episodes(self, split: str, ways: int, shots: int, seed: int, count: int) -> Episodes:
        task, indices, queries = self.task, self.splits[split], QUERIES_PER_CLASS
        seed = derive_seed(seed, self.settings.split, split)
        copies = self.copies if split == "train" else {}
        if split == "train" and self.settings.train_ways:
            ways, queries = self.settings.train_ways, _TRAIN_WAYS_QUERIES
        if split != "test":
            shots = 1 if self.settings.train_ways else shots
            indices, ways, shots = clamp_episode_size(task, indices, ways, shots)
        return Episodes(task, indices, ways, shots, seed, count, copies, queries, self.device)

    @cached_property
    def is_trainable(self) -> bool:
        """Whether train and val both allow 2-way 1-shot episodes."""
        splits = (self.splits["train"], self.splits["val"])
        return all(clamp_episode_size(self.task, split, 2, 1)[1] == 2 for split in splits)

    @cached_property
    def corpus(self) -> Corpus:
        task, settings, copies = self.task, self.settings, [copy for _, copy in self._augmented]
        sections = [task.examples, self.descriptions, self.rotated, copies]
        if settings.marks and task.examples[0].spans and not task.is_tagged:
            sections = [list(map(augment.mark_entities, section)) for section in sections]
        return encode_corpus(task, sections, self.encoder, settings.tune_layers, self.progress)

    @cached_property
    def copies(self) -> dict[int, list[int]]:
        """The indices of each example's augmented copies."""
        start = len(self.task.examples) + len(self.descriptions) + len(self.rotated)
        copies: dict[int, list[int]] = {}
        for index, (original, _) in enumerate(self._augmented, start):
            copies.setdefault(original, []).append(index)
        return copies

    @cached_property
    def _augmented(self) -> list[tuple[int, Example]]:
        settings, examples, train = self.settings, self.task.examples, self.splits["train"]
        pairs: list[tuple[int, Example | None]] = []
        if settings.synonyms and self.is_trainable:
            synonyms = augment.read_synonyms(Path(settings.synonyms).expanduser())
            pairs += [(i, augment.replace_synonyms(examples[i], synonyms)) for i in train]
        if settings.translator and self.is_trainable:
            chosen = random.Random(0).sample(train, min(len(train), settings.augmented))
            chosen.sort(key=lambda i: len(examples[i].text))
            texts = [examples[i].text for i in chosen]
            texts = augment.translate_round_trip(texts, settings, self.device, self.progress)
            pairs += [(i, augment.replace_text(examples[i], new)) for i, new in zip(chosen, texts)]
        held_out = {examples[i].normalized_text for i in self.splits["val"] + self.splits["test"]}
        kept = [(i, copy) for i, copy in pairs if copy and copy.normalized_text not in held_out]
        # A copy that has grown too long must not stop the run.
        ids = self.encoder.tokenize_texts([c.text for _, c in kept])["input_ids"] if kept else []
        return [pair for pair, row in zip(kept, ids) if 2 * len(row) < self.encoder.max_tokens]

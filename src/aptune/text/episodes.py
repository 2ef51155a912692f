"""N-way K-shot episodes."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from aptune.errors import require
from aptune.io.files import derive_seed
from aptune.text.tasks import Task

QUERIES_PER_CLASS = 5


class Episode(NamedTuple):
    """Indices of classes (N,), of support sentences (N, K) and of query sentences (Q,).

    In a tagging task the first class is O, which has no row in `support`.
    """

    classes: Tensor
    support: Tensor
    query: Tensor

    @property
    def sentences(self) -> Tensor:
        return torch.cat([self.support.flatten(), self.query])


@dataclass
class Episodes:
    """`count` episodes an epoch. Each depends only on `seed` and its index, so methods share it.

    `copies` are augmented versions of examples, which replace them half of the time.
    `query_offset` is added to the queries' indices.
    """

    task: Task
    indices: Sequence[int]
    ways: int
    shots: int
    seed: int
    count: int
    copies: Mapping[int, Sequence[int]] = field(default_factory=dict)
    queries: int = QUERIES_PER_CLASS
    device: torch.device = field(default=torch.device("cpu"))
    query_offset: int = 0
    epoch: int = 0

    def __post_init__(self) -> None:
        self.pools, examples = self.task.group_by_class(self.indices), self.task.examples
        file = examples[self.indices[0] if self.indices else 0].location.rpartition(", ")[0]
        available = len(self.pools) + self.task.is_tagged
        message = f"has {available} classes to test on, too few for {self.ways}-way episodes"
        require(self.ways <= available, f"{file} {message}")
        for name, pool in self.pools.items():
            require(
                len(pool) > self.shots,
                f"{examples[pool[0]].location}: the class {name} has {len(pool)} distinct "
                f"example(s), too few for {self.shots} shot(s) and a query",
            )
        self._filtered_pools: dict[frozenset[str], dict[str, list[int]]] = {}
        self._by_epoch: dict[int, list[Episode]] = {}

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Episode]:
        if self.epoch not in self._by_epoch:  # sampled once, however many passes read them
            indices = range(self.epoch * self.count, (self.epoch + 1) * self.count)
            self._by_epoch = {self.epoch: list(map(self._sample_episode, indices))}
        return iter(self._by_epoch[self.epoch])

    def _sample_episode(self, index: int) -> Episode:
        rng, task = random.Random(derive_seed(self.seed, self.ways, self.shots, index)), self.task
        names = rng.sample(list(self.pools), self.ways - task.is_tagged)
        pools = self._filter_pools(frozenset(names)) if task.is_tagged else self.pools
        used_texts: set[str] = set()

        def sample_unused(name: str, count: int) -> list[int]:
            """A sentence can hold several entities or relations, but serves an episode once."""
            sampled: list[int] = []
            for i in rng.sample(pools[name], min(len(pools[name]), 2 * count + len(used_texts))):
                if len(sampled) < count and task.examples[i].normalized_text not in used_texts:
                    used_texts.add(task.examples[i].normalized_text)
                    sampled.append(i)
            return sampled

        # Each class gets its minimum before any gets more, or a rare one could run out.
        minimum = {}
        for name in sorted(names, key=lambda name: len(pools[name])):
            minimum[name] = sample_unused(name, self.shots + 1)
            require(
                len(minimum[name]) > self.shots,
                f"{task.examples[self.pools[name][0]].location}: among {', '.join(names)}, too "
                f"few sentences have only the class {name} for {self.shots} shot(s) and a query",
            )
        support, query = [], []
        for name in names:
            row = [
                rng.choice(self.copies[i]) if i in self.copies and rng.random() < 0.5 else i
                for i in minimum[name] + sample_unused(name, self.queries - 1)
            ]
            support.append(row[: self.shots])
            query += [i + self.query_offset for i in row[self.shots :]]
        classes = [task.classes.index(name) for name in names]
        classes = [0, *classes] if task.is_tagged else classes
        return Episode(*map(torch.tensor, (classes, support, query)))

    def _filter_pools(self, names: frozenset[str]) -> dict[str, list[int]]:
        """Return the pools of `names`, without sentences that have an entity of another type."""
        if names not in self._filtered_pools:
            examples = self.task.examples
            self._filtered_pools[names] = {
                name: [i for i in self.pools[name] if examples[i].classes <= names]
                for name in names
            }
        return self._filtered_pools[names]


def clamp_episode_size(
    task: Task, indices: Sequence[int], ways: int, shots: int
) -> tuple[list[int], int, int]:
    """Return `indices` without classes that are too small, and the ways and shots that fit."""
    sizes = {name: len(pool) for name, pool in task.group_by_class(indices).items()}
    usable = {name: size for name, size in sizes.items() if size > shots}
    if len(usable) < 2:
        usable = {name: size for name, size in sizes.items() if size > 1}
    kept = [i for i in indices if task.examples[i].classes <= usable.keys()]
    max_shots = min(usable.values(), default=2) - 1
    return kept, min(ways, len(usable) + task.is_tagged), min(shots, max_shots)

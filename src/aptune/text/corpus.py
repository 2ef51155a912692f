"""Encoded sentences, and the items to classify in each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from aptune.errors import require
from aptune.progress import Progress
from aptune.text.encoder import TextEncoder, TopLayers, iter_length_chunks
from aptune.text.examples import Example, Span
from aptune.text.tasks import Task

#: The label that pads a sentence's items.
NO_ITEM = -1

type Section = list[Example]


class SentenceBatch(NamedTuple):
    """B sentences of up to n tokens and I items, each with G groups of tokens."""

    tokens: Tensor  # (B, n, d)
    mask: Tensor  # (B, n), false on padding
    pooling: Tensor  # (B, I, G, n), the weights that average each group
    labels: Tensor  # (B, I)


@dataclass(frozen=True)
class Corpus:
    """The packed tokens of S sentences. An item is a sentence, or in a tagging task a word.

    A relation has three groups of tokens (the sentence, the head and the tail), other items one.
    """

    tokens: Tensor  # (T, d)
    starts: Tensor  # (S,)
    lengths: Tensor  # (S,)
    ranges: Tensor  # (S, I, G, 2)
    labels: Tensor  # (S, I)
    has_top_layers_applied: bool = False

    def __getitem__(self, indices: Tensor) -> SentenceBatch:
        indices = indices.to(self.starts.device)
        token_indices, mask = self._get_token_indices(indices)
        labels = self.labels[indices]
        item_count = int((labels != NO_ITEM).sum(1).max())
        start, end = self.ranges[indices, :item_count, :, :, None].unbind(3)
        positions = torch.arange(mask.shape[1], device=mask.device)
        pooling = ((start <= positions) & (positions < end)) / (end - start).clamp_min(1)
        tokens = self.tokens.index_select(0, token_indices.flatten()).view(*mask.shape, -1)
        return SentenceBatch(tokens, mask, pooling, labels[:, :item_count])

    @torch.no_grad()
    def apply_top_layers(self, top: TopLayers, indices: Tensor) -> Self:
        """Return a copy in which the sentences `indices` have passed through `top`."""
        tokens, indices = self.tokens.clone(), indices.to(self.starts.device)
        with top.encoder.autocast():
            for chunk in iter_length_chunks(self.lengths[indices].tolist(), tokens.device):
                token_indices, mask = self._get_token_indices(indices[chunk])
                outputs = top(self.tokens[token_indices].float(), mask)
                tokens[token_indices[mask]] = outputs[mask].to(tokens)
        return replace(self, tokens=tokens, has_top_layers_applied=True)

    def _get_token_indices(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        lengths = self.lengths[indices, None]
        positions = torch.arange(int(lengths.max()), device=lengths.device)
        mask = positions < lengths
        return self.starts[indices, None] + positions * mask, mask


def encode_corpus(
    task: Task, sections: list[Section], encoder: TextEncoder, tune_layers: int, progress: Progress
) -> Corpus:
    """Encode the sentences of all `sections` in order. Each section is cached separately."""
    class_indices = {name: index for index, name in enumerate(task.classes)}
    group_count = 1 if task.is_tagged else 1 + len(task.examples[0].spans)
    section_ids, ranges, labels = [], [], []
    for examples in filter(None, sections):
        tokenized = encoder.tokenize_texts([example.text for example in examples])
        section_ids.append(tokenized["input_ids"])
        for example, offsets in zip(examples, tokenized["offset_mapping"]):
            spans, names = _list_items(example, group_count)
            token_ranges = _find_token_ranges(example, spans, np.array(offsets), encoder.max_tokens)
            ranges.append(token_ranges.view(-1, group_count, 2))
            labels.append(torch.tensor([class_indices[name] for name in names]))
    rows = [row for ids in section_ids for row in encoder.load_features(ids, tune_layers, progress)]
    lengths, device = torch.tensor([len(row) for row in rows]), encoder.hardware.device
    return Corpus(
        tokens=torch.cat(rows).to(device),
        starts=(lengths.cumsum(0) - lengths).to(device),
        lengths=lengths.to(device),
        ranges=pad_sequence(ranges, batch_first=True).to(device),
        labels=pad_sequence(labels, batch_first=True, padding_value=NO_ITEM).to(device),
    )


def _list_items(example: Example, group_count: int) -> tuple[Sequence[Span | None], Sequence[str]]:
    """Return the span of each item's groups (None for the whole text), and each item's class."""
    if example.label:
        return [None, *example.spans] if example.spans else [None] * group_count, [example.label]
    spans, tags = zip(*example.iter_words())
    return spans, tags


def _find_token_ranges(
    example: Example, spans: Sequence[Span | None], offsets: np.ndarray, max_tokens: int
) -> Tensor:
    ranges, location = [], example.location
    require(offsets.any(), f"{location}: the text is empty once it is tokenized")
    for span in spans:
        if span is None:
            ranges.append((0, len(offsets)))
            continue
        word = example.text[span[0] : span[1]]
        is_kept = len(offsets) < max_tokens or span[0] + len(word.rstrip()) <= offsets.max()
        require(is_kept, f"{location}: {word!r} is cut off by the limit of {max_tokens} tokens")
        inside = np.flatnonzero((offsets[:, 0] < span[1]) & (offsets[:, 1] > span[0]))
        require(len(inside), f"{location}: the encoder has no token for {word!r}")
        ranges.append((int(inside[0]), int(inside[-1]) + 1))
    return torch.tensor(ranges, dtype=torch.int16)

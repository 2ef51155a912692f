"""APA as a few-shot text classifier."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aptune.methods.apa import APALayer, APASettings, build_window_mask
from aptune.text.corpus import NO_ITEM, Corpus
from aptune.text.encoded_task import EncodedTask
from aptune.text.encoder import TopLayers
from aptune.text.episodes import Episode
from aptune.text.settings import TextSettings

_INITIAL_SCALE = 15.0
_CPU_CHUNK_SIZE = 12


class TextAPA(nn.Module):
    """The APA layer over support and query sentences alike, given the episode's prototypes.

    An item is the concatenation of its groups' pooled, normalized outputs. Its logits are a learned
    scale times its cosines to the classes' mean support items, plus any mapped class descriptions.
    """

    def __init__(self, data: EncodedTask, settings: TextSettings, ways: int) -> None:
        super().__init__()
        width, group_count = data.encoder.width, data.corpus.ranges.shape[2]
        self.settings, self.autocast = settings, data.encoder.autocast
        self.description_offset = len(data.task.examples) if data.descriptions else 0
        self.layer = APALayer(width, APASettings(**settings.layer), len(data.task.classes))
        self.log_scale = nn.Parameter(torch.tensor(math.log(_INITIAL_SCALE)))
        self.top = TopLayers(data.encoder, settings.tune_layers) if settings.tune_layers else None
        self.head = nn.Linear(group_count * width, ways) if settings.linear_head else None
        if data.descriptions:  # a description's linear map, and its weight
            self.describing = nn.Parameter(torch.zeros(group_count, width, width))
            self.described = nn.Parameter(torch.full((group_count, 1), 0.5))

    def forward(
        self,
        corpus: Corpus,
        episode: Episode,
        corrupt: Callable[[Tensor], Tensor] | None = None,
        is_baseline: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Return the query items' logits (Q, N), and their labels (Q,) within the episode.

        `corrupt` perturbs the token features. The baseline is plain prototypes, without the layer.
        """
        indices, support_count = episode.sentences, episode.support.numel()
        if uses_descriptions := self.description_offset and not is_baseline:
            indices = torch.cat([indices, self.description_offset + episode.classes])
        batch = corpus[indices]
        classes = episode.classes.to(batch.labels.device)
        rows, columns = (batch.labels != NO_ITEM).nonzero().T
        one_hot = (batch.labels[rows, columns, None] == classes).float()
        is_query = (rows >= support_count) & (rows < support_count + len(episode.query))
        mean_weights = F.normalize(one_hot * (rows < support_count)[:, None], 1, dim=0).T

        def pool_items(x: Tensor) -> Tensor:
            pooled = batch.pooling.flatten(1, 2) @ x
            return pooled.unflatten(1, batch.pooling.shape[1:3])[rows, columns]

        x = batch.tokens.float()
        if self.top is not None and not corpus.has_top_layers_applied:
            x = self._apply_by_length(self.top, x, batch.mask)
        x = F.layer_norm(x, x.shape[-1:])  # encoders differ in scale
        x = corrupt(x) if corrupt else x
        if not is_baseline:
            prototypes = mean_weights @ pool_items(x).mean(1)
            summary = prototypes.mean(0)
            self.last_summary = summary.detach()

            def apply_layer(tokens: Tensor, mask: Tensor) -> Tensor:
                length, width = tokens.shape[1], self.layer.settings.window
                windows = build_window_mask(length, width, tokens.device)
                return self.layer(tokens, prototypes, summary, windows, mask, classes)

            x = self._apply_by_length(apply_layer, x, batch.mask)
        items = F.normalize(pool_items(x), dim=-1)
        centers, queries = mean_weights @ items.flatten(1), F.normalize(items[is_query].flatten(1))
        if uses_descriptions:
            features = items[-len(classes) :, 0]
            mapped = torch.einsum("cd,gde->cge", features, self.describing)
            weight = episode.support.shape[1] ** -0.5  # more shots need the description less
            centers = centers + weight * (self.described * features[:, None] + mapped).flatten(1)
        logits = self.log_scale.exp() * queries @ F.normalize(centers).T
        if self.head is not None and not is_baseline:
            logits = self.head(queries)[:, : len(classes)]
        return logits, one_hot[is_query].argmax(1)

    def _apply_by_length(self, layer: Callable[..., Tensor], x: Tensor, mask: Tensor) -> Tensor:
        """A CPU gains from chunks with little padding, and a GPU more from a single call."""
        with self.autocast():
            if x.is_cuda:
                return layer(x, mask).float()
            lengths, outputs = mask.sum(1), torch.zeros_like(x)
            for rows in lengths.argsort(stable=True).split(_CPU_CHUNK_SIZE):
                length = int(lengths[rows[-1]])
                outputs[rows, :length] = layer(x[rows, :length], mask[rows, :length]).float()
            return outputs

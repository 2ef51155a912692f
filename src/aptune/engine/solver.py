"""Solving a closed-form method on the shots."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched

import torch

from aptune.backbone.encoder import View
from aptune.backbone.outputs import Features
from aptune.backbone.views import CENTER, MIRROR
from aptune.engine.checkpoints import Checkpoint, Checkpoints
from aptune.engine.loaders import TEST_BATCH_SIZE, Loader, TrainLoader
from aptune.engine.seeding import seed_torch
from aptune.methods import ClosedForm
from aptune.methods.state import allocate_state, track_state
from aptune.progress import Progress, hide_progress


def gather_features(
    loader: Loader, uses_mirror: bool, progress: Progress = hide_progress
) -> list[Features]:
    """Return the features of all center crops and, if `uses_mirror`, of their mirror images."""
    view_ids, store = (CENTER, MIRROR) if uses_mirror else (CENTER,), loader.store
    all_views = [View(image, view_id) for image in loader.images for view_id in view_ids]
    store.prepare_views(all_views, False, "Encoding views", progress)

    def concatenate_features(views: Sequence[View]) -> Features:
        batches = list(store.iter_batches(list(batched(views, TEST_BATCH_SIZE)), False))
        return Features({name: torch.cat([each[name] for each in batches]) for name in batches[0]})

    return [concatenate_features(all_views[i :: len(view_ids)]) for i in range(len(view_ids))]


@dataclass
class Solver:
    """The counterpart of `Loop` for a closed form. One solve stands for all `epoch_count`."""

    model: ClosedForm
    loader: TrainLoader
    uses_mirror: bool
    epoch_count: int
    checkpoints: Checkpoints
    notify: Callable[[str], None] = lambda line: None
    progress: Progress = hide_progress
    completed_epochs: int = 0
    best_result = None

    def resume_from(self, checkpoint: Checkpoint) -> None:
        allocate_state(self.model, checkpoint.state, self.loader.store.device)
        checkpoint.restore_into(self.model)
        self.completed_epochs = checkpoint.epoch

    def run_epochs(self) -> None:
        if not self.completed_epochs:
            views = gather_features(self.loader, self.uses_mirror, self.progress)
            labels = self.loader.labels.to(self.loader.store.device)
            self.model.mark_seen(labels)
            with seed_torch(labels.device, self.loader.seed, "fit"), track_state(self.model):
                message = self.model.fit(views, labels)
            if message:
                self.notify(message)
            self.completed_epochs = self.epoch_count
        path = self.checkpoints.save(self.model, None, self.completed_epochs, is_finished=True)
        self.notify(f"Checkpoint saved to {path}")

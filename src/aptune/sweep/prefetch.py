"""Prefetching a group's features: each view is encoded once, with every output that a run reads."""

import functools
import io
import time
import uuid
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing, nullcontext, redirect_stdout, suppress
from dataclasses import dataclass, field, replace
from itertools import batched

from aptune.backbone.clip import Backbone
from aptune.backbone.encoder import Encoder, View
from aptune.backbone.views import CENTER, MIRROR
from aptune.cache.disk import FeatureCache, get_disk_size
from aptune.cache.store import FeatureStore
from aptune.compare.differences import group_by
from aptune.engine.loaders import split_items
from aptune.errors import AptuneError
from aptune.experiments.jobs import build_trainer
from aptune.io.files import hash_values
from aptune.io.locks import acquire_lock, is_locked
from aptune.lifecycle.image_run import ImageRun
from aptune.methods import ClosedForm
from aptune.progress import show_progress
from aptune.sweep.plan import TRAINING_PROTOCOLS, Run, Sweep

_MAX_SHARDS = 16  # each costs a scan of the feature cache, and a padded batch
#: The optimizer's and methods' config keys that change which views a run reads.
_VIEW_KEYS = (".MAX_EPOCH", ".PREC", ".WITHOUT")


@dataclass(eq=False, slots=True)
class _Entry:
    encoder: Encoder
    view: View
    #: The bytes of each output that some run reads.
    sizes: dict[str, int] = field(default_factory=dict)


@dataclass
class PrefetchGroup:
    """Runs whose features, of `size` bytes, fit in the cache together; or else a single run."""

    runs: list[Run] = field(default_factory=list)
    size: int = 0


class FeaturePrefetcher:
    """One worker's reservation in the feature cache, which follows it from group to group."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep, self.capacity = sweep, FeatureCache.from_environment().cap_bytes
        self._entries_by_run: dict[str, list[_Entry]] = {}
        self._groups_by_run: dict[str, PrefetchGroup] = {}
        self._reserved_group: PrefetchGroup | None = None
        self._reservation = ExitStack()

    def prefetch_features(self, run: Run) -> None:
        """Encode and reserve the features of the group of `run`."""
        if not self.sweep.needs_features(run):
            return
        if run.name not in self._groups_by_run:
            self.release_reservation()
            runs = [each for each in self.sweep.unfinished.values() if each.group == run.group]
            self._list_entries(runs)
            self._partition_runs(runs)
        if (group := self._groups_by_run[run.name]) is not self._reserved_group:
            self.release_reservation()
            self._wait_for_space(group)
            if group.size <= self.capacity:
                self._encode_group(group)
            self._reserved_group = group

    def release_reservation(self) -> None:
        self._reservation.close()
        self._reserved_group = None

    def _list_entries(self, runs: Sequence[Run]) -> None:
        self._entries_by_run = {run.name: [] for run in runs}
        entries: dict[tuple[str, str], _Entry] = {}
        backbones: dict[str, Backbone] = {}  # so that one copy of the weights stays in memory
        get_encoder = functools.cache(Encoder)  # shared, so that their views fill batches

        def merge_entries(store: FeatureStore, views: Sequence[View]) -> list[_Entry]:
            backbone, preprocessing = store.encoder.backbone, store.encoder.preprocessing
            model = f"{backbone.image_digest} {backbone.hardware}"
            backbone = backbones.setdefault(model, backbone)
            encoder = get_encoder(backbone, preprocessing, store.encoder.workers)
            sizes = {key: get_disk_size(backbone.blank_features[key][0]) for key in store.outputs}
            view_ids = {view.view_id for view in views}
            digests = {n: hash_values(model, preprocessing.get_parameters(n)) for n in view_ids}
            keys = ((view.source.digest, digests[view.view_id]) for view in views)
            merged = [entries.setdefault(k, _Entry(encoder, view)) for k, view in zip(keys, views)]
            for entry in merged:
                entry.sizes.update(sizes)
            return merged

        kinds = group_by(runs, _describe_inputs).values()
        # A host's reader saves the shots that it draws; another worker would read half the file.
        host_lock = self.sweep.shared_directory / "host"
        with show_progress("Listing the sweep's views", len(kinds), "run") as bar:
            for kind in kinds:
                lock = acquire_lock(host_lock) if self.sweep.host else nullcontext()
                # The run raises any exception again, and is the one to fail.
                with suppress(Exception), lock, redirect_stdout(io.StringIO()):
                    # The last stage has every image of the earlier ones.
                    image_run = build_trainer(kind[0].build_config(-1)).image_run
                    if isinstance(store := image_run.data.store, FeatureStore):
                        merged = merge_entries(store, _list_views(kind[0], image_run))
                        self._entries_by_run.update({run.name: merged for run in kind})
                bar.update()

    def _partition_runs(self, runs: Sequence[Run]) -> None:
        self._groups_by_run = {}
        group, grouped = PrefetchGroup(), set[_Entry]()
        for run in runs:
            entries = set(self._entries_by_run[run.name])
            if group.size + _sum_sizes(entries - grouped) > self.capacity:
                group, grouped = PrefetchGroup(), set()
            group.runs.append(run)
            group.size += _sum_sizes(entries - grouped)
            grouped |= entries
            self._groups_by_run[run.name] = group

    def _wait_for_space(self, group: PrefetchGroup) -> None:
        """Wait until `group` fits beside the others, or its runs would encode on every step."""
        directory = self.sweep.shared_directory / "waves"
        name = hash_values([run.name for run in group.runs])[:20]
        while True:
            with acquire_lock(directory / "lock"):
                sizes = {}
                for path in directory.glob("*-*-*"):
                    if is_locked(path):
                        other_name, size, _ = path.name.split("-")
                        sizes[other_name] = int(size)
                    else:
                        path.unlink(missing_ok=True)
                if not sizes or name in sizes or sum(sizes.values()) + group.size <= self.capacity:
                    path = directory / f"{name}-{group.size}-{uuid.uuid4().hex}"
                    self._reservation.enter_context(acquire_lock(path))
                    return
            time.sleep(1)

    def _encode_group(self, group: PrefetchGroup) -> None:
        """Encode the unlocked shards, then wait for the others and reserve those too.

        Only the cache tells what is encoded, so an interrupted shard gets completed.
        """
        runs = filter(self.sweep.needs_features, group.runs)
        entries = dict.fromkeys(entry for run in runs for entry in self._entries_by_run[run.name])
        shard_count = min(self.sweep.worker_count, _MAX_SHARDS)
        shards = group_by(entries, lambda e: int(e.view.source.digest[:8], 16) % shard_count)
        cache = self._reservation.enter_context(closing(FeatureCache.from_environment()))
        for wait in (False, True):
            for index, shard in list(shards.items()):
                # Each kind of processor has its own cache entries.
                name = hash_values(shard[0].encoder.backbone.hardware.processor, index)[:20]
                with acquire_lock(self.sweep.shared_directory / "shares" / name, wait) as is_ours:
                    if is_ours and not _encode_entries(shards.pop(index), cache):
                        cache.close()  # leaves the remaining space to the runs
                        return


def _sum_sizes(entries: Iterable[_Entry]) -> int:
    return sum(sum(entry.sizes.values()) for entry in entries)


def _encode_entries(entries: Iterable[_Entry], cache: FeatureCache) -> bool:
    """Encode `entries`, and return whether `cache` had space for them."""
    for kind in group_by(entries, lambda e: (e.encoder, *sorted(e.sizes))).values():
        views = sorted((entry.view for entry in kind), key=lambda view: view.source.path)
        store = FeatureStore(kind[0].encoder, cache, sorted(kind[0].sizes))
        with suppress(AptuneError):  # a corrupt image fails only the runs that read it
            if store.prepare_views(views, False, "Encoding for the sweep", show_progress):
                return False
    return True


def _describe_inputs(run: Run) -> str:
    """Return a key that is equal for runs that read the same views, as most of a grid's do."""
    pairs, prefixes = batched(run.benchmark.opts, 2), ("OPTIM.", "TRAINER.")
    relevant = [(k, v) for k, v in pairs if not k.startswith(prefixes) or k.endswith(_VIEW_KEYS)]
    return repr((run.protocol, run.seed, replace(run.benchmark, opts=()), relevant))


def _list_views(run: Run, image_run: ImageRun) -> list[View]:
    """Return the views that `run` reads. Most are the center crops of `images`."""
    data, settings, method = image_run.data, image_run.settings, image_run.model.method
    images = [] if settings.skips_test else list(data.get_loader(settings.test_split).images)
    views: list[View] = []
    if run.protocol == "ood":
        _, items, _ = run.benchmark.ood_dataset.select_items(run.build_config())
        images += split_items([*items, *data.dataset.train_x] if image_run.learns else items)[0]
    if run.protocol in TRAINING_PROTOCOLS:
        images += [image for loader in image_run.calibrator.loaders for image in loader.images]
    if run.protocol in TRAINING_PROTOCOLS and image_run.learns:
        loader = data.train_loader_x
        if method.reads_shots or image_run.has_custom_data or loader.view_count:
            images += loader.images
        if settings.selects_best_epoch:
            images += data.get_loader("val").images
        if image_run.uses_mirror:
            views = [View(image, MIRROR) for image in loader.images]
        elif not isinstance(method, ClosedForm):
            views = loader.list_views(range(image_run.max_epoch))
    return [View(image, CENTER) for image in images] + views

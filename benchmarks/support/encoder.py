"""The cost of encoding once, which is the lower bound for a run."""

from collections.abc import Sequence

from aptune.backbone.encoder import View
from aptune.backbone.hardware import configure_allocator
from aptune.backbone.views import CENTER
from aptune.cache.store import open_store
from aptune.datasets.items import Item
from aptune.engine.loaders import split_items
from support.runner import time_call


def list_views(items: Sequence[Item], view_id: int = CENTER) -> list[View]:
    return [View(image, view_id) for image in split_items(items)[0]]


def time_encoding(views: Sequence[View], backbone_name: str = "ViT-B/16") -> float:
    """Return the seconds that aptune's warm encoder takes for `views`, without caching them."""
    configure_allocator()
    encoder = open_store(backbone_name, ["cls"]).encoder
    list(encoder.encode_views(views[:8]))
    return time_call(sum, (1 for _ in encoder.encode_views(views)))

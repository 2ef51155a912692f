"""Classes that an out-of-distribution dataset shares with a model's dataset."""

import re
import unicodedata
from collections.abc import Iterable

#: Caltech101's classes that fall within the domain of a fine-grained dataset. Model-labeled.
_CALTECH101_OVERLAPS = {
    "OxfordFlowers": ("lotus", "sunflower", "water_lilly"),
    "CUB200": ("emu", "flamingo", "flamingo_head", "ibis", "pigeon", "rooster"),
    "FGVCAircraft": ("airplane", "helicopter"),
    "OxfordPets": ("dalmatian",),
    "StanfordCars": ("car_side",),
}


def normalize_classname(name: str) -> str:
    """Return a spelling that is the same for `Water_Lily` and `water lily`."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()


def find_overlapping_classes(dataset: str, classnames: Iterable[str], ood_dataset: str) -> set[str]:
    """Return the normalized class names to exclude from `ood_dataset` for a model of `dataset`."""
    known = _CALTECH101_OVERLAPS.get(dataset, ()) if ood_dataset == "Caltech101" else ()
    return {normalize_classname(name) for name in (*classnames, *known)}

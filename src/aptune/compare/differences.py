"""The settings that a table must show to distinguish its experiments."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

from aptune.compare.header import UNSET
from aptune.compare.logs import VERSION_DEFAULTS
from aptune.compare.origins import CAVEATS, MODEL_DIR, Experiment

type ShownSettings = dict[Experiment, dict[str, str]]

# Shown even if the other experiments lack the key.
_NOTABLE_PREFIXES = ("APTUNE.VIEWS", "--load-epoch", "test ", *VERSION_DEFAULTS)


def group_by[T, K: Hashable](items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def find_differences(experiments: Iterable[Experiment]) -> ShownSettings:
    """Return each experiment's values of the settings that vary within its family."""
    shown: ShownSettings = {}
    for family in group_by(experiments, lambda experiment: experiment.family).values():
        distinct = {experiment.settings for experiment in family}
        varying = (frozenset.union(*distinct) - frozenset.intersection(*distinct)) | CAVEATS
        by_key = group_by(varying, lambda pair: pair[0])
        shown_pairs = frozenset(
            pair
            for key, pairs in by_key.items()
            if (len(pairs) > 1 and key != MODEL_DIR) or key.startswith(_NOTABLE_PREFIXES)
            for pair in pairs
        )
        defaults = {key: value for key, value in VERSION_DEFAULTS.items() if key in by_key}
        for experiment in family:
            shown[experiment] = defaults | dict(sorted(experiment.settings & shown_pairs))
        for ambiguous in group_by(family, lambda e: (*e[:-1], *shown[e].items())).values():
            if len(ambiguous) > 1:
                _add_distinguishing_keys(ambiguous, shown)
    return shown


def _add_distinguishing_keys(experiments: list[Experiment], shown: ShownSettings) -> None:
    """Show only as many keys as distinguish `experiments`: Dassl's versions differ in dozens."""
    values = {experiment: dict(experiment.settings) for experiment in experiments}
    signatures: dict[Experiment, tuple[str | None, ...]] = dict.fromkeys(experiments, ())
    keys = {key for settings in values.values() for key in settings}
    for key in sorted(keys, key=lambda key: (not key.startswith(("--", "TRAINER.")), key)):
        refined = {e: (*signatures[e], values[e].get(key)) for e in experiments}
        if len(set(refined.values())) > len(set(signatures.values())):
            signatures = refined
            for experiment in experiments:
                shown[experiment][key] = values[experiment].get(key, UNSET)

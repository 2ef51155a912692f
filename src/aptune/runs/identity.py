"""A run's identity: the values that decide its result, stored as `settings` in run.json."""

from collections.abc import Iterable, Mapping
from typing import Any

from aptune.errors import format_truncated_list

type Identity = Mapping[str, Any]

REVISION_KEY = "APTUNE.REVISION"
#: For a user's method: a digest for each of its definitions, by name.
SOURCE_KEY = "source"


def get_revision(identity: Identity) -> int:
    """Return the method's revision. Runs that record none are of the first."""
    return identity.get(REVISION_KEY) or 1


def describe_differences(
    stored: Identity, current: Identity, keys: Iterable[str] | None = None
) -> str:
    """Return the differences as text, or "". A key that only one side has is not compared."""
    stored, differences = {**stored, REVISION_KEY: get_revision(stored)}, []
    for key in current if keys is None else keys:
        if key not in stored or key not in current or stored[key] == current[key]:
            continue
        before, now = stored[key], current[key]
        if key == SOURCE_KEY:
            names = [name for name in before | now if before.get(name) != now.get(name)]
            differences.append(f"the source of {format_truncated_list(names, 3)} has changed")
        elif key.endswith(" images"):
            differences.append(f"the {key} have changed in content, labels or order")
        else:
            differences.append(f"{key} is {before!r} there and {now!r} here")
    return format_truncated_list(differences, 3)

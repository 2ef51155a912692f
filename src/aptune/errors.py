"""The user-facing error type, and helpers for its messages."""

from collections.abc import Collection, Iterable, Sequence
lazy from difflib import get_close_matches


class AptuneError(Exception):
    """Bad input or a bad environment. Commands print the message without a traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise AptuneError(message)


def make_choice_error(kind: str, name: object, choices: Iterable[str]) -> AptuneError:
    """Return the error for a `name` that is not in `choices`, with the closest match."""
    options = sorted(choices)
    matches = get_close_matches(str(name), options, n=1)
    hint = f" Did you mean {matches[0]}?" if matches else ""
    return AptuneError(f"unknown {kind} {name!r}.{hint} Choose from: {', '.join(options)}")


def format_truncated_list(names: Sequence[str], max_count: int = 5) -> str:
    rest = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + rest


def format_error(error: BaseException) -> str:
    """Return the first line of `error`, truncated for use inside another message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]


def check_choice(kind: str, name: object, choices: Collection[str]) -> None:
    if name not in choices:
        raise make_choice_error(kind, name, choices)


def check_range(name: str, value: float, minimum: int, maximum: int) -> None:
    message = f"{name} must be from {minimum} to {maximum:,}, not {value}"
    require(minimum <= value <= maximum, message)

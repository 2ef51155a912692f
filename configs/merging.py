"""Setting config values as yacs does, but with errors that name the key and the fix."""

from ast import literal_eval
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from functools import reduce
from typing import Any

from yacs.config import CfgNode

from aptune.errors import AptuneError, require
from aptune.runs.config import flatten_config

_TYPE_NAMES = {bool: "True or False", int: "a whole number", float: "a number", str: "text"}
# Dassl gives this one an integer as its default.
_FLOAT_KEYS = {"OPTIM.SGD_DAMPNING"}


def parse_pairs(arguments: Sequence[str]) -> dict[str, Any]:
    for argument in arguments[::2]:
        require(not argument.startswith("--"), f"{argument} must come before the KEY VALUE pairs")
    require(
        len(arguments) % 2 == 0, f"settings come as KEY VALUE pairs, but got: {' '.join(arguments)}"
    )
    return dict(zip(arguments[::2], arguments[1::2]))


def merge_values(cfg: CfgNode, values: Mapping[str, Any], origin: str = "") -> None:
    current = flatten_config(cfg)
    for key, value in values.items():
        *parents, name = key.split(".")
        if key not in current:
            similar = [known for known in current if known.endswith(f".{name.upper()}")]
            matches = get_close_matches(key.upper(), similar or current, 1, 0 if similar else 0.6)
            hint = f". Did you mean {matches[0]}?" if matches else ""
            raise AptuneError(f"unknown config key {key}{origin}{hint}")
        default = 0.0 if key in _FLOAT_KEYS and value != 0 else current[key]
        reduce(getattr, parents, cfg)[name] = _convert_value(f"{key}{origin}", value, default)


def _convert_value(key: str, given: Any, default: Any) -> Any:
    """Return `given`, parsed as a Python literal, with the type of `default`."""
    value = given
    if isinstance(given, str):
        try:
            value = literal_eval(given.capitalize() if isinstance(default, bool) else given)
        except ValueError, SyntaxError, TypeError:
            value = given
        if isinstance(default, str) and not isinstance(value, str):
            value = given
    if isinstance(default, (list, tuple)) and isinstance(value, (list, tuple)):
        is_numeric = default and isinstance(default[0], (int, float))
        return type(default)(
            _convert_value(key, part, default[0]) if is_numeric else part for part in value
        )
    if isinstance(default, float) and type(value) is int:
        return float(value)
    type_name = _TYPE_NAMES.get(type(default), "a list")
    require(
        default is None or type(value) is type(default), f"{key} must be {type_name}, not {given!r}"
    )
    return value

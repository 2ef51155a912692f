"""Config values as a flat mapping from dotted keys, which needs neither yacs nor Dassl."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import yaml

from aptune.errors import AptuneError, require
from aptune.io.files import read_text

type Config = Mapping[str, Any]


def flatten_config(node: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in node.items():
        if isinstance(value, Mapping):
            flat.update(flatten_config(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def read_config_file(path: Path) -> dict[str, Any]:
    require(path.is_file(), f"the config file {path} does not exist")
    try:
        content = yaml.safe_load(read_text(path))
    except yaml.YAMLError as error:
        raise AptuneError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    require(isinstance(content, dict), f"{path} holds no keys and values")
    return flatten_config(content)


def to_config(settings: Any, node: str) -> dict[str, Any]:
    """Return the fields of the dataclass `settings` under the keys NODE.FIELD."""
    config = {}
    for field in fields(settings):
        value, is_float = getattr(settings, field.name), field.type in (float, "float")
        config[f"{node}.{field.name}".upper()] = float(value) if is_float else value
    return config


def from_config[T](settings_class: type[T], config: Config, node: str) -> T:
    """Return the inverse of `to_config`. A field whose key is missing keeps its default."""
    keys = {name: f"{node}.{name}".upper() for name in asdict(settings_class())}  # type: ignore[call-overload]
    return settings_class(**{n: _freeze_lists(config[k]) for n, k in keys.items() if k in config})


def _freeze_lists(value: Any) -> Any:
    """Return `value` with tuples for lists, since YAML does not distinguish them."""
    return tuple(map(_freeze_lists, value)) if isinstance(value, list | tuple) else value


def select_values(config: Config, keys: Iterable[str]) -> dict[str, Any]:
    """Return the values of those `keys` that `config` has, as JSON would store them."""
    return json.loads(json.dumps({key: config[key] for key in keys if key in config}))

"""The registry of methods, built-in and users' alike."""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields, is_dataclass
from importlib import import_module

from aptune.errors import require
from aptune.methods.base import Method

_BUILT_IN_MODULES = ("apt", "aptplus", "apa_images", "gda", "coop", "cocoop", "vpt", "linear_probe")
_methods: dict[str, type[Method]] = {}
_listeners: list[Callable[[type[Method]], None]] = []


def register_method[M: type[Method]](method: M) -> M:
    """Class decorator: make `method` available under its `name`, by default the class's.

    A user's method replaces an earlier one of its name, so that a notebook cell can be rerun.
    """
    require(issubclass(method, Method), f"{method.__name__} must be a subclass of Method")
    name = method.name = vars(method).get("name") or method.__name__
    if not is_built_in(method):
        taken = {key.upper() for key, other in get_methods().items() if is_built_in(other)}
        require(name.upper() not in taken, f"{name} is the name of a built-in method")
    require(is_dataclass(method.Settings), f"{name}.Settings must be a dataclass")
    for field in fields(method.Settings):
        default = field.default if field.default_factory is MISSING else field.default_factory()
        require(
            type(default) in (bool, int, float, str, tuple, list, type(None)),
            f"{name}.Settings.{field.name} needs a default: a number, string, tuple or None",
        )
    _methods[name] = method
    for listener in _listeners:
        listener(method)
    return method


def get_methods() -> Mapping[str, type[Method]]:
    for module in _BUILT_IN_MODULES:
        import_module(f"aptune.methods.{module}")
    return _methods


def find_method(name: str) -> type[Method]:
    """Return the method `name`, or the base class, whose declaration serves a user's trainer."""
    return get_methods().get(name, Method)


def add_listener(listener: Callable[[type[Method]], None]) -> None:
    """Call `listener` with every registered method, now and on each later registration."""
    for method in get_methods().values():
        listener(method)
    _listeners.append(listener)


def is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("aptune.")

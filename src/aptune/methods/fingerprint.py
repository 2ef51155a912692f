"""A fingerprint of a user's code, so that a run can tell when its method has been edited."""

import ast
import dis
import inspect
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import partial
from importlib import import_module
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch

from aptune.io.files import hash_values
from aptune.methods.registry import is_built_in

_LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# A run records the effect of these, and of the fields of `Settings`, by config key.
_CONFIG_ATTRIBUTES = ("name", "defaults", "revision", "earlier_defaults")
_WRAPPED_ATTRIBUTES = ("__func__", "__wrapped__", "fget", "func")
_DEVICE_NAME = re.compile(r"cpu|mps|cuda(:\d+)?")
_first_contents: dict[int, tuple[object, list[Any]]] = {}


class Fingerprint:
    """The definitions of `classes`, and of the user's functions and constants that they use.

    Comments, formatting, unrelated definitions and the code of libraries do not count.
    """

    def __init__(self, classes: tuple[type, ...]) -> None:
        #: A digest for each definition, by name.
        self.digests: dict[str, str] = {}
        #: The words that the definitions contain, in upper case.
        self.identifiers: set[str] = set()
        self._packages = {cls.__module__.partition(".")[0] for cls in classes}
        self._settings_classes = [getattr(cls, "Settings", None) for cls in classes]
        self._visited: dict[int, object] = {}
        self._files = [getattr(inspect.getmodule(cls), "__file__", None) for cls in classes]
        for cls in classes:
            self._add_value(cls.__name__, cls)

    def _add_text(self, name: str, text: str) -> None:
        for file in filter(None, self._files):  # a path built on `__file__` moves with the file
            text = text.replace(f"'{os.path.dirname(file)}", "'")
        self.digests[name] = hash_values(self.digests.get(name), text)[:12]
        self.identifiers.update(re.findall(r"\w+", text.upper()))

    def _add_value(self, name: str, value: Any) -> None:
        if (text := _format_constant(value)) is not None:
            self._add_text(name, text)
            return
        # Which class or function the name is bound to, as in `activation = nn.ReLU`.
        if callable(value) and getattr(value, "__name__", "") not in ("", name.rpartition(".")[2]):
            self._add_text(name, value.__name__)
        if id(value) not in self._visited and not isinstance(value, ModuleType):
            self._visited[id(value)] = value
            for part in self._iter_parts(value):
                self._add_value(name, part)
            if isinstance(value, type) and self._is_user_module(value.__module__):
                self._add_class(value)
            # A library's decorator copies `__module__`, but not the globals.
            module_name = getattr(value, "__globals__", {}).get("__name__")
            if isinstance(value, FunctionType) and self._is_user_module(module_name):
                self._add_function(value)

    def _iter_parts(self, value: Any) -> Iterator[Any]:
        """Yield the items of a container, the state of an object, or what a decorator wraps."""
        wrapped = (getattr(value, key, None) for key in _WRAPPED_ATTRIBUTES)
        yield from filter(inspect.isroutine, wrapped)
        is_record = isinstance(value, SimpleNamespace | torch.nn.Module)
        if isinstance(value, tuple):
            yield from value
        elif isinstance(value, dict | list):
            items = value.items() if isinstance(value, dict) else value
            yield from _get_first_contents(value, items)
        elif isinstance(value, partial):
            yield from (value.func, value.args, value.keywords)
        elif not isinstance(value, type) and (
            is_record or self._is_user_module(type(value).__module__)
        ):
            attributes = _get_first_contents(value, getattr(value, "__dict__", {}).items())
            yield type(value)
            yield from (item for item in attributes if item[0][0] != "_" or item[0] == "_modules")

    def _add_class(self, cls: type) -> None:
        self._add_text(cls.__qualname__, " ".join(base.__name__ for base in cls.__bases__))
        for base in cls.__bases__:
            self._add_value(base.__name__, base)
        fields = vars(cls).get("__dataclass_fields__", ()) if cls in self._settings_classes else ()
        for key, member in _get_first_contents(cls, vars(cls).items()):
            is_internal = key[0] == key[-1] == "_" and not _is_handwritten(member)
            if not (is_internal or key in fields or key in _CONFIG_ATTRIBUTES):
                self._add_value(f"{cls.__qualname__}.{key}", member)

    def _add_function(self, function: FunctionType) -> None:
        name, instructions = function.__qualname__, list(_iter_instructions(function.__code__))
        self._add_text(name, _read_source(function.__code__))
        self._add_value(name, (function.__defaults__, function.__kwdefaults__))
        scope = dict(inspect.getclosurevars(function).nonlocals)
        for each in instructions:
            if each.opname == "LOAD_GLOBAL" and each.argval in function.__globals__:
                scope[each.argval] = function.__globals__[each.argval]
            elif each.opname == "IMPORT_NAME":
                with suppress(ImportError, ValueError):  # the function will report it if it runs
                    scope[each.argval] = import_module(each.argval)
        accesses = (each for each in instructions if each.opname in ("LOAD_ATTR", "IMPORT_FROM"))
        attributes = sorted({each.argval for each in accesses})
        variables = {each.argval for each in instructions if each.opname == "STORE_GLOBAL"}
        for key, value in scope.items():
            if not key.startswith("__") and key not in variables:
                self._add_reference(key, value, attributes)

    def _add_reference(self, name: str, value: Any, attributes: list[str]) -> None:
        """Add `value`, and those of its `attributes` that it has, through the user's modules."""
        self._add_value(name, value)
        is_library = isinstance(value, ModuleType) and not self._is_user_module(value.__name__)
        members = {} if is_library or callable(value) else getattr(value, "__dict__", {})
        for key in filter(members.__contains__, attributes):
            remaining = [other for other in attributes if other != key]
            self._add_reference(f"{name}.{key}", members[key], remaining)

    def _is_user_module(self, name: str | None) -> bool:
        package = (name or "builtins").partition(".")[0]
        module = sys.modules.get(name or "")
        path = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "")
        is_local = bool(path) and not path.startswith(_LIBRARY_DIRECTORIES)
        return package not in ("aptune", "dassl") and (package in self._packages or is_local)


def compute_fingerprint(*classes: type) -> Fingerprint:
    return Fingerprint(tuple(dict.fromkeys(cls for cls in classes if not is_built_in(cls))))


def _get_first_contents(owner: object, contents: Iterable[Any]) -> list[Any]:
    """Return what `owner` held when it was first seen. Training may mutate it, which is no edit."""
    return _first_contents.setdefault(id(owner), (owner, list(contents)))[1]


def _format_constant(value: Any) -> str | None:
    """Return a representation that is equal in every process, or None if `value` has none."""
    if isinstance(value, str) and _DEVICE_NAME.fullmatch(value):
        return "device"  # it varies with the machine
    if value is None or isinstance(value, int | float | str | bytes | range | Enum | torch.dtype):
        return repr(value)
    if isinstance(value, set | frozenset):
        return repr(sorted(map(str, map(_format_constant, value))))
    return repr(value.tolist()) if hasattr(type(value), "tolist") else None


def _is_handwritten(member: Any) -> bool:
    """Return whether a special `member` is a method that Python or a library did not generate."""
    name = getattr(getattr(inspect.unwrap(member), "__code__", None), "co_qualname", "")
    return "." in name and not re.search("__annotate__|__create_fn__", name)


def _read_source(code: CodeType) -> str:
    """Return the source in a canonical format without docstrings, or else the bytecode."""
    try:
        source = inspect.getsource(code)
        tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    except OSError, SyntaxError:
        return repr([(op.opname, _format_constant(op.argval)) for op in _iter_instructions(code)])
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return ast.unparse(tree)


def _iter_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_instructions(constant)

"""Importing users' methods: by `--import`, and by the entry point group `aptune.methods`."""

import linecache
import sys
import traceback
import warnings
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
lazy import tokenize
lazy from importlib.metadata import entry_points
lazy from importlib.util import find_spec

from aptune.errors import AptuneError, format_error, require

#: The imported plugins, by absolute path or module name, each with its source if it is a file.
_loaded: dict[str, str] = {}


def load_plugins(names: Sequence[str]) -> None:
    """Import each Python file or module in `names`."""
    for name in names:
        try:
            if name.endswith(".py") or "/" in name:
                _import_file(Path(name).expanduser().absolute())
            else:
                _extend_path(Path.cwd())
                import_module(name)
                _loaded[name] = ""
        except Exception as error:
            raise AptuneError(f"cannot import {name}: {_describe_failure(error)}") from error


def get_loaded_plugins() -> list[str]:
    """Return the names with which another process on the same `sys.path` loads the same plugins."""
    return list(_loaded)


@cache
def load_entry_points() -> None:
    """Import the installed plugins. A broken one must not disable the other methods."""
    for entry in entry_points(group="aptune.methods"):
        try:
            import_module(entry.module)
        except Exception as error:
            warnings.warn(f"cannot import {entry.module}: {_describe_failure(error)}", stacklevel=1)


def _import_file(path: Path) -> None:
    require(path.is_file(), "there is no such file")
    with tokenize.open(path) as file:
        source, filename = file.read(), str(path)
    if _loaded.get(filename) == source:
        return
    _extend_path(path.parent)
    name = path.stem.replace(".", "_")
    # A file such as clip.py must not replace the library of that name.
    spec = None if name in sys.modules else find_spec(name)
    if getattr(sys.modules.get(name), "__file__", spec and spec.origin) != filename:
        name = f"aptune_plugin_{len(_loaded)}_{name}"
    elif name in sys.modules and sys.modules[name].__spec__:  # another plugin has imported it
        _loaded[filename] = source
        return
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = filename
    # The fingerprint must describe the code that runs: bypass cached bytecode, pin the source.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    exec(compile(source, filename, "exec"), vars(module))
    _loaded[filename] = source


def _extend_path(directory: Path) -> None:
    if str(directory) not in sys.path:
        sys.path.append(str(directory))


def _describe_failure(error: Exception) -> str:
    if isinstance(error, AptuneError | SyntaxError):
        return format_error(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    location = "" if frame.filename.startswith("<") else f" ({frame.filename}, line {frame.lineno})"
    return f"{type(error).__name__}: {format_error(error)}{location}"

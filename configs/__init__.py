"""The shipped YAML files, aptune's config keys, and CoOp's merge order."""

from collections.abc import Sequence
from pathlib import Path

from aptune.errors import AptuneError, make_choice_error, require

DIRECTORY = Path(__file__).parent


def find_dataset_config(name: str, host: Path | None = None) -> Path:
    return _find_config("dataset", name, DIRECTORY / "datasets", host and host / "configs/datasets")


def find_dataset_source(name: str, host: Path | None = None) -> Path:
    """Return a dataset's config file or, if `name` is no dataset, custom data at that path."""
    try:
        return find_dataset_config(name, host)
    except AptuneError as error:
        path = Path(name).expanduser()
        require(name and path.exists(), f"{error}; or give the path of your own images")
        return path


def find_trainer_config(
    method: str, name: str, host_directory: Path | None = None, fallbacks: Sequence[str] = ("CoOp",)
) -> Path:
    """Return the YAML file `name`, or the config of that name in `host_directory` or among ours.

    A `method` that ships no configs takes those of the first of `fallbacks` that does.
    """
    if is_config(Path(name)):
        path = Path(name).expanduser()
        require(path.is_file(), f"the config file {name} does not exist")
        return path
    directories = (DIRECTORY / "trainers" / each for each in (method, *fallbacks) if each)
    directory = next(filter(Path.is_dir, directories))
    return _find_config(f"{method} config", name, directory, host_directory)


def is_config(path: Path) -> bool:
    return path.suffix in (".yaml", ".yml")


def _find_config(kind: str, name: str, directory: Path, host_directory: Path | None) -> Path:
    directories = filter(None, (directory, host_directory))  # the host's win
    files = {path.stem: path for each in directories for path in each.glob("*.yaml")}
    if path := files.get(name) or files.get(name.lower()):
        return path
    raise make_choice_error(kind, name, files)

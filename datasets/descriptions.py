"""Reading a user's descriptive prompts for a dataset's classes."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from aptune.datasets.overlaps import normalize_classname
from aptune.errors import AptuneError, format_truncated_list, make_choice_error, require
from aptune.io.files import read_json
from aptune.io.tables import read_table

_COLUMNS = {
    "class": ("class", "class name", "classname", "name", "label"),
    "prompt": ("prompt", "description", "text"),
}


def read_descriptions(path: Path, classnames: Sequence[str]) -> list[list[str]]:
    """Return each class's prompts. A prompt without the class name gets it as a prefix."""
    spellings = {normalize_classname(name): name.replace("_", " ") for name in classnames}
    prompts: dict[str, list[str]] = {key: [] for key in spellings}
    for source_location, name, text in _iter_prompts(path):
        key = normalize_classname(name)
        if key not in prompts:
            raise AptuneError(f"{source_location}: {make_choice_error('class', name, classnames)}")
        require(text.strip(), f"{source_location}: the prompt of {name} is empty")
        text = text.strip().replace("{}", spellings[key])
        has_name = re.search(rf"(?<!\w){re.escape(key)}(?!\w)", normalize_classname(text))
        prompts[key].append(text if has_name else f"{spellings[key]}, {text}")
    missing = [name for name in classnames if not prompts[normalize_classname(name)]]
    require(not missing, f"{path} has no prompt for {format_truncated_list(missing)}")
    return [prompts[normalize_classname(name)] for name in classnames]


def _iter_prompts(path: Path) -> Iterator[tuple[str, str, str]]:
    require(path.is_file(), f"{path} does not exist")
    if path.suffix.lower() != ".json":
        for source_location, cells in read_table(path, _COLUMNS):
            yield source_location, cells["class"], cells["prompt"]
        return
    content = read_json(path, object_pairs_hook=tuple)  # a dict would drop a duplicate name
    message = f"{path} must map each class name to a prompt, or to a list of prompts"
    require(isinstance(content, tuple), message)
    for name, value in content:
        for text in value if isinstance(value, list) else [value]:
            require(isinstance(text, str), f"{message}, but {name} has {text!r}")
            yield str(path), name, text

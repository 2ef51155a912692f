"""The text tasks, and their train, val and test splits."""

import random
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from aptune.errors import make_choice_error, require
from aptune.io.files import derive_seed, hash_values, read_json
from aptune.text.examples import OUTSIDE, Example
from aptune.text.readers import read_examples


class Source(NamedTuple):
    """A benchmark's files. `|` separates alternative names."""

    title: str
    train: str
    test: str = ""
    val: str = ""


#: By directory name.
SOURCES = {
    "fewrel": Source("FewRel", "train_wiki.json|train_wiki80.json", "val_wiki.json"),
    "huffpost": Source("HuffPost", "huffpost.json"),
    "cnc": Source("CNC", "train_subtask1.csv", "dev_subtask1.csv"),
    "conll2003": Source("CoNLL2003", "eng.train", "eng.testb", "eng.testa"),
    "aqua": Source("AQuA", "dev.json", "test.json"),
}
_ALIASES = {"conll": "conll2003", "news": "huffpost"}
_ENTITY_TYPES = {"PER": "person", "ORG": "organization", "LOC": "location"}
_DESCRIPTIONS = {
    "cnc": {"0": "an event, with no cause given", "1": "one event causes another"},
    "conll2003": _ENTITY_TYPES | {"MISC": "nationality or event", OUTSIDE: "the"},
}


@dataclass(frozen=True)
class Task:
    """`fixed_splits` has the split that each example's file or class prescribes, or ""."""

    name: str
    examples: list[Example]
    fixed_splits: list[str]
    descriptions: dict[str, str]
    shares_classes: bool

    @cached_property
    def is_tagged(self) -> bool:
        return not self.examples[0].label

    @cached_property
    def classes(self) -> list[str]:
        return self.list_classes(range(len(self.examples)))

    @cached_property
    def digest(self) -> str:
        rows = [(e.text, e.label, e.spans, e.tags) for e in self.examples]
        return hash_values(rows, self.fixed_splits, self.descriptions)[:16]

    def list_classes(self, indices: Sequence[int]) -> list[str]:
        names = list(self.group_by_class(indices))
        return [OUTSIDE, *names] if self.is_tagged else names

    def group_by_class(self, indices: Sequence[int]) -> dict[str, list[int]]:
        """Return each class's examples among `indices`, sorted by class name."""
        pools: dict[str, list[int]] = {}
        for index in indices:
            for name in self.examples[index].classes:
                pools.setdefault(name, []).append(index)
        return dict(sorted(pools.items()))

    def make_splits(self, ways: int, split_seed: int) -> dict[str, list[int]]:
        """Return each split's indices. None share a text, nor a class unless `shares_classes`."""
        rng, assigned = random.Random(derive_seed(self.name, split_seed)), self.fixed_splits
        if not self.shares_classes:
            by_class, rows = self._assign_classes(ways, rng), zip(assigned, self.examples)
            assigned = [split if split == "test" else by_class[e.label] for split, e in rows]
        elif "val" not in assigned:
            assigned = [split or ("val" if rng.random() < 1 / 3 else "") for split in assigned]
        splits, used_texts = {}, set[str]()
        for name in ("test", "val", "train"):
            indices = [i for i, split in enumerate(assigned) if (split or "train") == name]
            texts = {i: self.examples[i].normalized_text for i in indices}
            splits[name] = [i for i in indices if texts[i] not in used_texts]
            used_texts.update(texts.values())
        return splits

    def _assign_classes(self, ways: int, rng: random.Random) -> dict[str, str]:
        """Return each class's split. A class that has fixed test examples is otherwise unused."""
        pairs = list(zip((example.label for example in self.examples), self.fixed_splits))
        fixed = {label: split for label, split in pairs if split == "val"}
        fixed |= {label: "unused" for label, split in pairs if split == "test"}
        free = [name for name in self.classes if name not in fixed]
        rng.shuffle(free)
        test_count = 0 if "test" in self.fixed_splits else max(ways, len(free) // 3)
        remaining = max(len(free) - test_count, 0)
        has_val = list(fixed.values()).count("val") > 1
        val_count = 0 if has_val else min(max(remaining // 6, 5), remaining // 2)
        splits = ["test"] * test_count + ["val"] * val_count + ["train"] * len(free)
        return dict(zip(free, splits)) | fixed


def load_task(dataset: str, data_root: Path, test_file: Path | None = None) -> Task:
    """Return one of `SOURCES` or a user's file as a task. `test_file` replaces its test split."""
    key = _ALIASES.get(dataset.lower(), dataset.lower())
    if source := SOURCES.get(key):
        names = {"": source.train, "val": source.val, "test": "" if test_file else source.test}
        files = {split: _find_file(key, name, data_root) for split, name in names.items() if name}
    else:
        paths = list(filter(Path.is_file, (Path(dataset).expanduser(), data_root / dataset)))
        error = make_choice_error("task", dataset, SOURCES)
        require(paths, f"{dataset} is not a file, and is an {error}")
        files = {"": paths[0]}
    name = source.title if source else files[""].stem
    if test_file:
        files["test"], name = test_file, f"{name}-on-{test_file.stem}"
    rows: dict[object, tuple[Example, str]] = {}
    descriptions, kinds = dict(_DESCRIPTIONS.get(key, {})), {}
    for split, path in files.items():
        examples, file_descriptions = read_examples(path)
        descriptions |= file_descriptions
        kind = kinds[split] = _describe_kind(examples[0])
        require(kind == kinds[""], f"{path} holds {kind}, but {files['']} holds {kinds['']}")
        for example in examples:
            fixed = split or (_get_huffpost_split(example, test_file) if key == "huffpost" else "")
            # A duplicate row could be both support and query.
            rows.setdefault((fixed, replace(example, location="")), (example, fixed))
    indexes = filter(Path.is_file, (path.with_name("pid2name.json") for path in files.values()))
    relation_names: dict[str, list[str]] = next(map(read_json, indexes), {})
    examples = _merge_spellings([example for example, _ in rows.values()], relation_names)
    splits = [split for _, split in rows.values()]
    # These have too few classes to give each split its own.
    shares = key == "cnc" or bool(examples[0].options) or not examples[0].label
    if shares and "test" not in splits:
        splits = ["" if derive_seed(e.normalized_text) % 3 else "test" for e in examples]
    task = Task(name, examples, splits, {}, shares)
    return replace(task, descriptions=_describe_classes(task.classes, descriptions, relation_names))


def _describe_kind(example: Example) -> str:
    if not example.label or example.options:
        return "multiple-choice problems" if example.options else "tagged sentences"
    return "relations" if example.spans else "plain texts"


def _find_file(key: str, names: str, data_root: Path) -> Path:
    directories = (data_root / key, data_root / "text" / key, data_root)
    paths = [directory / name for directory in directories for name in names.split("|")]
    existing = list(filter(Path.is_file, paths))
    require(existing, f"{SOURCES[key].title} needs {paths[0]}: set DATA or --data to its directory")
    return existing[0]


def _get_huffpost_split(example: Example, test_file: Path | None) -> str:
    """Return the customary split of a numbered section: 0 to 4 validate, and 25 to 40 test."""
    section = int(example.label) if example.label.isdecimal() else -1
    if 25 <= section <= 40 and not test_file:
        return "test"
    return "val" if 0 <= section <= 4 else ""


def _merge_spellings(examples: list[Example], names: dict[str, list[str]]) -> list[Example]:
    """Merge `Sport` with `sport`, and a relation's id with its name, lest two splits share it."""
    ids = sorted({example.label for example in examples} & names.keys())
    first = {_normalize_label(names[label][0]): label for label in ids}
    labels = [first.setdefault(_normalize_label(e.label), e.label) for e in examples]
    return [replace(example, label=label) for example, label in zip(examples, labels)]


def _normalize_label(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().replace("_", " ").rstrip(".")


def _describe_classes(
    classes: list[str], given: dict[str, str], relation_names: dict[str, list[str]]
) -> dict[str, str]:
    """Return each class's given description, or else FewRel's, or else its name if in words."""
    given, descriptions = {_normalize_label(name): text for name, text in given.items()}, {}
    for name in classes:
        words = name.replace("_", " ") if sum(map(str.isalpha, name)) > 1 else ""
        if text := given.get(_normalize_label(name), ": ".join(relation_names.get(name, [words]))):
            descriptions[name] = text
    return descriptions

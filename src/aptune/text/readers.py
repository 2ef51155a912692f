"""Readers for files of labeled texts: tables, JSON and CoNLL columns."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from aptune.errors import AptuneError, require
from aptune.io.files import read_json, read_text
from aptune.io.tables import normalize_title, read_table
from aptune.text.examples import OUTSIDE, Example, Span

COLUMNS = {
    "text": ("text", "sentence", "raw", "headline"),
    "label": ("label", "class", "category", "relation"),
    "description": ("description",),
}
MAX_FILE_BYTES = 2**28
_TAG = re.compile(r"([BI])-(\S+)")


def read_examples(path: Path) -> tuple[list[Example], dict[str, str]]:
    """Return the file's examples, and the descriptions that it gives for its labels."""
    require(path.is_file(), f"{path} does not exist")
    require(path.stat().st_size <= MAX_FILE_BYTES, f"{path} exceeds the limit of 256 MiB")
    is_table = path.suffix.lower() in (".csv", ".tsv", ".tab")
    records = read_table(path, COLUMNS, ["description"]) if is_table else _read_json_records(path)
    examples: list[Example] = [] if records is not None else list(_read_conll(path))
    descriptions_by_label: dict[str, set[str]] = {}
    for location, record in records or []:
        require(isinstance(record, dict), f"{location}: expected an object with a text and a label")
        record = {normalize_title(key): value for key, value in record.items()}
        examples.append(example := _parse_record(location, record))
        is_uniform = len(example.spans) == len(examples[0].spans)
        require(is_uniform, f"{location}: either all rows or none must have the entities h and t")
        if record.get("description"):
            descriptions_by_label.setdefault(example.label, set()).add(str(record["description"]))
    require(examples, f"{path} holds no example")
    if any(len(texts) > 1 for texts in descriptions_by_label.values()):
        return examples, {}  # the column describes rows, and would leak one into its prototype
    return examples, {label: text for label, (text,) in descriptions_by_label.items()}


def _read_json_records(path: Path) -> list[tuple[str, Any]] | None:
    """Return the located records of JSON lines, a JSON list, or FewRel's lists by relation.

    The suffix only says whether the file must be JSON, since OpenNRE's JSON lines are in .txt and
    AQuA's in .json. If it need not be and is not, return None.
    """
    records = []
    try:
        for number, line in enumerate(read_text(path).split("\n"), 1):
            if content := line.strip("\ufeff \t"):  # concatenated files keep their BOMs
                records.append((f"{path}, line {number}", json.loads(content)))
    except json.JSONDecodeError as error:
        require(not records, f"{path} is not valid JSON at line {number}: {error.msg}")
        try:
            records = [(f"{path}, line {number}", read_json(path))]  # one value on several lines
        except AptuneError:
            if path.suffix.lower().startswith(".json"):
                raise
            return None
    match records:
        case [(_, list(rows))]:
            return [(f"{path}, row {number}", row) for number, row in enumerate(rows, 1)]
        case [(_, dict(groups))] if all(isinstance(rows, list) for rows in groups.values()):
            records = []
            for label, rows in groups.items():
                for number, row in enumerate(rows, 1):
                    record = row if isinstance(row, dict) else {"text": row}
                    records.append((f"{path}, row {number} of {label}", record | {"label": label}))
    return records


def _parse_record(location: str, record: dict[str, Any]) -> Example:
    if "question" in record and "options" in record:
        return _parse_problem(location, record)
    label = _get_field(location, record, "label")
    label = str(int(label) if isinstance(label, float) and label.is_integer() else label).strip()
    require(label, f"{location}: the label is empty")
    words, spans = record.get("tokens", record.get("token")), _parse_spans(location, record)
    if words is None and isinstance(record.get("text"), list):
        words = record["text"]
    if words is None:
        text = str(_get_field(location, record, "text"))
        return Example(location, text if spans else " ".join(text.split()), label, tuple(spans))
    require(isinstance(words, list), f"{location}: tokens must be a list of words")
    return _join_words(location, [str(word) for word in words], spans, label)


def _get_field(location: str, record: dict[str, Any], column: str) -> Any:
    titles = [title for title in COLUMNS[column] if title in record]
    require(titles, f"{location} has no {column}: expected one of {', '.join(COLUMNS[column])}")
    value = record[titles[0]]
    require(not isinstance(value, (list, dict)), f"{location}: the {column} must be a single value")
    return "" if value is None or value != value else value  # pandas saves a missing value as NaN


def _parse_spans(location: str, record: dict[str, Any]) -> list[Span]:
    """Return the entities' spans: of words, or of characters if `record` has no list of words."""

    def parse_span(key: str) -> Span:
        if key in ("subj", "obj"):  # TACRED includes the last word
            return int(record[f"{key} start"]), int(record[f"{key} end"]) + 1
        if isinstance(record[key], dict):  # OpenNRE
            start, end = record[key]["pos"]
            return int(start), int(end)
        return int(min(record[key][2][0])), int(max(record[key][2][0])) + 1  # FewRel

    keys = ("subj", "obj") if "subj start" in record else ("h", "t")
    try:
        return list(map(parse_span, keys)) if "subj start" in record or "h" in record else []
    except KeyError, IndexError, TypeError, ValueError:
        raise AptuneError(f"{location}: {' and '.join(keys)} must both have a position") from None


def _parse_problem(location: str, record: dict[str, Any]) -> Example:
    options, letter = record["options"], str(record.get("correct", "")).strip().upper()
    require(isinstance(options, list), f"{location}: options must be a list")
    require(letter in [*ascii_uppercase[: len(options)]], f"{location}: correct names no option")
    question = " ".join(str(record["question"] or "").split())
    require(question, f"{location}: the text is empty")
    options = tuple(re.sub(r"^\s*[A-Z]\s*\)", "", str(option)).strip() for option in options)
    return Example(location, question + format_options(options), letter, options=options)


def format_options(options: Sequence[str]) -> str:
    return "".join(f" {letter}) {option}" for letter, option in zip(ascii_uppercase, options))


def _read_conll(path: Path) -> Iterator[Example]:
    """Yield tagged sentences. B- or a change of type begins an entity, in IOB1 and IOB2 alike."""
    words: list[str] = []
    spans: list[Span] = []
    tags: list[str] = []
    for number, line in enumerate([*read_text(path).split("\n"), ""], 1):
        cells = line.split()
        if not cells or cells[0].upper() == "-DOCSTART-":
            if words:
                yield _join_words(f"{path}, line {number - len(words)}", words, spans, "", tags)
            words, spans, tags = [], [], []
            continue
        tag = _TAG.fullmatch(cells[-1].upper())
        require(
            cells[1:] and (tag or cells[-1].upper() == OUTSIDE),
            f"{path}, line {number}: expected a word and then a tag such as O, B-PER or I-PER. "
            "A table needs the suffix .csv or .tsv, and JSON the suffix .json or .jsonl",
        )
        if tag and tag[1] == "I" and spans and (spans[-1][1], tags[-1]) == (len(words), tag[2]):
            spans[-1] = (spans[-1][0], len(words) + 1)
        elif tag:
            spans.append((len(words), len(words) + 1))
            tags.append(tag[2])
        words.append(cells[0])


def _join_words(
    location: str, words: list[str], word_spans: list[Span], label: str, tags: Sequence[str] = ()
) -> Example:
    for start, end in word_spans:
        message = f"the entity span [{start}, {end}) lies outside its {len(words)} words"
        require(0 <= start < end <= len(words), f"{location}: {message}")
    offsets = list(accumulate((len(word) + 1 for word in words), initial=0))
    spans = tuple((offsets[start], offsets[end] - 1) for start, end in word_spans)
    return Example(location, " ".join(words), label, spans, tuple(tags))

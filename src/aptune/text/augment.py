"""Altered copies of examples, which keep their entities."""

import functools
import json
import random
import re
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from itertools import batched
from pathlib import Path

import torch

from aptune.cache.disk import FeatureCache, get_disk_size
from aptune.errors import require
from aptune.io.files import derive_seed, hash_values, read_text
from aptune.progress import Progress
from aptune.text.encoder import load_pretrained
from aptune.text.examples import Example, Span
from aptune.text.readers import format_options
from aptune.text.settings import TextSettings

#: By how many positions a problem's options are rotated to measure consistency.
ROTATION = 2
_REPLACED_FRACTION = 0.2
_BATCH_SIZE = 16


def read_synonyms(directory: Path) -> dict[str, list[str]]:
    """Return the other single words of each word's most common sense in WordNet's files."""

    def read_rows(name: str) -> list[list[str]]:
        hint = "On Debian and Ubuntu, the package wordnet-base installs it in /usr/share/wordnet"
        require((directory / name).is_file(), f"{directory} lacks WordNet's {name}. {hint}")
        lines = read_text(directory / name).splitlines()
        return [line.split() for line in lines if line[:1].strip()]

    synonyms: dict[str, list[str]] = {}
    for part in ("noun", "verb", "adj", "adv"):
        senses = {row[0]: row[4 : 4 + 2 * int(row[3], 16) : 2] for row in read_rows(f"data.{part}")}
        for lemma, _, sense_count, *rest in read_rows(f"index.{part}"):
            words = (word.partition("(")[0] for word in senses[rest[-int(sense_count)]])
            if others := [w for w in words if w.isalpha() and w.islower() and w != lemma]:
                synonyms.setdefault(lemma, others)
    return synonyms


def _has_overlap(span: Span, others: Iterable[Span]) -> bool:
    return any(start < span[1] and span[0] < end for start, end in others)


def replace_synonyms(example: Example, synonyms: dict[str, list[str]]) -> Example | None:
    """Replace a fifth of the longer lower-case words that have a synonym, and at least one."""
    rng, text, spans = random.Random(derive_seed(example.text)), example.text, example.spans
    words = re.finditer(r"(?<![\w'-])[a-z]{4,}(?![\w'-])", text)
    candidates = [w for w in words if w[0] in synonyms and not _has_overlap(w.span(), spans)]
    if not candidates or example.options:
        return None
    chosen = rng.sample(candidates, max(1, round(_REPLACED_FRACTION * len(candidates))))
    for word in sorted(chosen, key=lambda word: -word.start()):
        new = rng.choice(synonyms[word[0]])
        text, shift = text[: word.start()] + new + text[word.end() :], len(new) - len(word[0])
        spans = tuple((a + shift, b + shift) if a >= word.end() else (a, b) for a, b in spans)
    return replace(example, text=text, spans=spans)


def replace_text(example: Example, text: str) -> Example | None:
    """Return `example` with `text`, or None if that is unchanged or loses an entity or options."""
    if example.tags:  # punctuation marks are words in a tagged sentence
        text = " ".join(re.sub(r"(?<=\w)([.,;:!?])(?=\s|$)", r" \1", text).split())
    if not text.strip() or example.options:
        return None
    spans: list[Span] = []
    for start, end in example.spans:
        entity = r"\s*".join(map(re.escape, example.text[start:end].split()))
        matches = re.finditer(rf"(?<!\w){entity}(?!\w)", text, re.IGNORECASE)
        if not (unused := [m.span() for m in matches if not _has_overlap(m.span(), spans)]):
            return None
        spans.append(unused[0])
    copy = replace(example, text=text, spans=tuple(spans))
    return copy if copy.normalized_text != example.normalized_text else None


def mark_entities(example: Example) -> Example:
    """Put `*` around the head and `^` around the tail, so that a tuned encoder can find them."""
    text, pairs = example.text, list(zip(example.spans, "*^"))
    # At one position, a closing mark comes before an opening one.
    marks = [(a, 1, f"{m} ") for (a, _), m in pairs] + [(b, 0, f" {m}") for (_, b), m in pairs]
    for position, _, mark in sorted(marks, reverse=True):
        text = text[:position] + mark + text[position:]
    starts = [a + 2 * sum(mark[:2] < (a, 1) for mark in marks) for a, _ in example.spans]
    ends = [b + 2 * sum(mark[:2] <= (b, 0) for mark in marks) for _, b in example.spans]
    return replace(example, text=text, spans=tuple(zip(starts, ends)))


def shift_options(problem: Example) -> Example:
    options = problem.options[-ROTATION:] + problem.options[:-ROTATION]
    question = problem.text.removesuffix(format_options(problem.options))
    return replace(problem, text=question + format_options(options), options=options)


def translate_round_trip(
    texts: list[str], settings: TextSettings, device: torch.device, progress: Progress
) -> list[str]:
    """Translate there and back, with one T5 model or two one-way models. The results are cached."""
    names, language = [name.strip() for name in settings.translator.split(",")], settings.language
    require(len(names) <= 2, f"--translator takes one model or two, not {settings.translator}")
    t5_prefixes = (f"translate English to {language}: ", f"translate {language} to English: ")
    prefixes, results = t5_prefixes if len(names) == 1 else ("", ""), []
    load_translator = functools.cache(load_pretrained)

    def translate_batch(batch: Iterable[str], name: str, prefix: str) -> list[str]:
        tokenizer, model = load_translator("translator", name, "AutoModelForSeq2SeqLM")
        message = f"{name} is not a T5 model, so name both directions: --translator THERE,BACK"
        require(len(names) == 2 or "t5" in model.config.model_type, message)
        prompts = [prefix + text for text in batch]
        inputs = tokenizer(prompts, return_tensors="pt", padding=True, truncation=True).to(device)
        options = {"max_new_tokens": 2 * inputs["input_ids"].shape[1], "num_beams": 1}
        ids = model.to(device).generate(**inputs, **options, do_sample=False)
        return tokenizer.batch_decode(ids, skip_special_tokens=True)

    cache = FeatureCache.from_environment()
    with closing(cache), progress("Translating", len(texts), "text") as bar:
        for batch in batched(texts, _BATCH_SIZE):
            key = f"{hash_values(names, prefixes, batch)[:48]}-translation"
            if (entry := cache.read_entry(key)) is None:
                translated = translate_batch(batch, names[0], prefixes[0])
                content = json.dumps(translate_batch(translated, names[-1], prefixes[1])).encode()
                entry = torch.tensor(list(content), dtype=torch.uint8)
                cache.reserve_keys({key: get_disk_size(entry)})
                cache.write_entry(key, entry)
            results += json.loads(bytes(entry.tolist()))
            bar.update(len(batch))
    return results

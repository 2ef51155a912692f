"""Synonym replacement and back-translation."""

import pytest

from aptune.text.augment import read_synonyms, replace_synonyms, replace_text
from aptune.text.encoded_task import EncodedTask
from aptune.text.encoder import open_encoder
from aptune.text.examples import Example
from aptune.text.settings import TextSettings
from aptune.text.tasks import load_task
from tests.support.texts import get_entities


def test_synonyms_use_the_most_common_sense_and_keep_entities(write_file, tmp_path):
    for part in ("verb", "adj", "adv"):
        write_file(f"data.{part}", "")
        write_file(f"index.{part}", "")
    senses = "01 15 n 03 city 0 metropolis 0 urban_center 0\n02 15 n 02 city 0 people 0\n"
    write_file("data.noun", "  1 a license\n" + senses)
    write_file("index.noun", "city n 2 1 @ 2 1 01 02\n")
    synonyms = read_synonyms(tmp_path)
    assert synonyms == {"city": ["metropolis"]}
    copy = replace_synonyms(Example("", "a city near old city", "P1", ((0, 1), (12, 20))), synonyms)
    assert (copy.text, get_entities(copy)) == ("a metropolis near old city", ["a", "old city"])


def test_a_translation_that_loses_an_entity_is_discarded():
    example = Example("", "Ann lives in New York", "P1", ((0, 3), (13, 21)))
    assert get_entities(replace_text(example, "New York is where Ann lives")) == ["Ann", "New York"]
    assert replace_text(example, "Anna lives in New York") is None


@pytest.mark.slow
def test_back_translation_copies_only_training_sentences(tmp_path, topics):
    settings = TextSettings(translator="google/flan-t5-small", augmented=8)
    task = load_task(str(topics), tmp_path)
    data = EncodedTask(task, open_encoder(settings.encoder), settings, 2)
    assert data.copies
    assert set(data.copies) <= set(data.splits["train"])
    for original, (copy,) in data.copies.items():
        assert data.corpus.labels[copy] == data.corpus.labels[original]

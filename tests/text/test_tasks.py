"""Loading tasks, and keeping their splits disjoint."""

import json
from itertools import combinations

import pytest

from aptune.text.episodes import Episodes
from aptune.text.tasks import SOURCES, load_task
from tests.support.texts import make_table


def assert_disjoint_splits(task, ways, split_seed):
    """Check the sampled episodes, not only the indices that they are sampled from."""
    seen = []
    for indices in task.make_splits(ways, split_seed).values():
        sampled = []
        for episode in Episodes(task, indices, ways, 2, split_seed, 150):
            support, query = episode.support.flatten().tolist(), episode.query.tolist()
            sentences = [
                {task.examples[n].normalized_text for n in side} for side in (support, query)
            ]
            assert not sentences[0] & sentences[1]
            sampled += [task.examples[n] for n in support + query]
        seen.append(
            ({e.normalized_text for e in sampled}, {c.lower() for e in sampled for c in e.classes})
        )
    for (sentences, classes), (others, other_classes) in combinations(seen, 2):
        assert not sentences & others
        assert task.shares_classes or not classes & other_classes


def test_spellings_of_a_label_are_one_class(write_file, tmp_path):
    file = write_file("a.csv", "text,label\na,café\nb,CAFE\u0301\nc,Café.\nd,tea\n")
    assert load_task(str(file), tmp_path).classes == ["café", "tea"]


@pytest.mark.slow
@pytest.mark.parametrize("name", SOURCES)
def test_benchmark_splits_are_disjoint(real_data, name):
    task = load_task(name, real_data)
    assert task.shares_classes == (name in ("cnc", "conll2003", "aqua"))
    for split in (0, 1):
        assert_disjoint_splits(task, 2 if name == "cnc" else 5, split)


def test_a_test_files_classes_and_sentences_are_not_trained_on(write_file, tmp_path):
    duplicates = "TEXT 1  of 20,kind 3\nText 2 of 20,Kind 20\n"
    train = write_file("a.csv", make_table(range(14), 6) + duplicates)
    test = write_file("b.csv", make_table([12, 13, 20], 6).upper() + "text 2  of 20,kind 20\n")
    assert_disjoint_splits(load_task(str(train), tmp_path, test), 2, 0)


def test_a_relation_named_in_the_test_file_is_not_trained_on_by_its_id(real_data):
    task = load_task("fewrel", real_data, real_data / "text/wiki80/train_0.01.txt")
    splits = task.make_splits(5, 0)
    assert len(task.list_classes(splits["test"])) == 80
    assert splits["train"] == splits["val"] == []


def test_a_test_file_overrides_huffposts_val_classes(write_file, tmp_path):
    def make_rows(count, word):
        return [{"raw": f"{word} {n} {c}", "label": c} for c in range(count) for n in range(5)]

    write_file("huffpost.json", json.dumps(make_rows(41, "old")))
    assert_disjoint_splits(
        load_task("news", tmp_path, write_file("b.json", json.dumps(make_rows(8, "new")))), 2, 0
    )

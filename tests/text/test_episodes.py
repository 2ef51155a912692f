"""Sampling episodes."""

import pytest

from aptune.errors import AptuneError
from aptune.text.episodes import Episodes
from aptune.text.tasks import load_task
from tests.support.texts import make_table


def test_too_many_ways_or_shots_are_rejected(write_file, tmp_path):
    task = load_task(str(write_file("a.csv", make_table(range(3), 4))), tmp_path)
    with pytest.raises(AptuneError, match=r"a\.csv has 3 classes to test on, too few for 5-way"):
        Episodes(task, task.make_splits(5, 0)["test"], 5, 1, 1, 1)
    with pytest.raises(AptuneError, match=r"a\.csv, line 2: the class kind 0 has 4 .* 4 shot"):
        Episodes(task, task.make_splits(3, 0)["test"], 3, 4, 1, 1)


def test_episodes_are_sampled_once_and_determined_by_the_epoch(write_file, tmp_path):
    task = load_task(str(write_file("a.csv", make_table(range(3), 9))), tmp_path)
    episodes = Episodes(task, task.make_splits(3, 0)["test"], 3, 1, 1, 2)
    first = list(episodes)
    assert all(one is other for one, other in zip(first, episodes))
    episodes.epoch = 1
    longer = Episodes(task, task.make_splits(3, 0)["test"], 3, 1, 1, 4)
    assert [e.query.tolist() for e in (*first, *episodes)] == [e.query.tolist() for e in longer]

import pytest

from aptune.engine.optim import Schedule


def compute_learning_rates(schedule):
    return [schedule.compute_lr(epoch) for epoch in range(schedule.epochs)]


def test_cosine_decay_after_constant_warmup_matches_dassl():
    actual = compute_learning_rates(Schedule(10, 0.002, warmup_epochs=1, warmup_lr=1e-5))
    expected = [1e-5, 2e-3, 1.9511e-3, 1.8090e-3, 1.9098e-4]
    assert actual[:4] + actual[-1:] == pytest.approx(expected, rel=1e-4)


def test_linear_warmup_starts_at_warmup_lr():
    actual = compute_learning_rates(
        Schedule(5, 1.0, warmup_epochs=4, warmup="linear", warmup_lr=0.01)
    )
    assert actual == [0.01, 0.25, 0.5, 0.75, 1.0]


@pytest.mark.parametrize(
    ("decay", "milestones", "expected"),
    [
        ("single_step", (2,), [8, 8, 4, 4, 2]),
        ("single_step", (-1,), [8] * 5),
        ("multi_step", (-1,), [8] * 5),
        ("multi_step", (1, 4), [8, 4, 4, 4, 2]),
    ],
)
def test_step_decay_multiplies_the_learning_rate_by_gamma(decay, milestones, expected):
    assert compute_learning_rates(Schedule(5, 8.0, decay, milestones, gamma=0.5)) == expected

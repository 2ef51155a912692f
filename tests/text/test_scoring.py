"""Metrics of text tasks."""

from aptune.text.examples import Example
from aptune.text.scoring import compute_entity_metrics


def test_entity_f1_needs_the_whole_span_and_the_type():
    text = "Ann Lee saw New York"
    example = Example("", text, "", ((0, 7), (12, 20)), ("PER", "LOC"))
    tags = ["PER", "PER", "O", "LOC", "LOC", "PER", "PER", "O", "LOC", "ORG"]
    # 3 hits among 5 predicted and 4 true entities
    assert compute_entity_metrics([example] * 2, tags) == {"entity_f1": 600 / 9, "exact_match": 50}

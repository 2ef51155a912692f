"""Reading tables, JSON and CoNLL columns."""

import json

import pytest

from aptune.errors import AptuneError
from aptune.text.readers import read_examples
from tests.support.texts import get_entities

ROWS = [("Rain, then sun", "weather"), ("Zoë won 3:0", "sport")]
JSON_LINES = "\n".join(json.dumps({"text": text, "label": label}) for text, label in ROWS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,label\n"Rain, then sun",weather\nZoë won 3:0,sport\n'),
        (
            "a.CSV",
            "\ufeffNotes;\r\n\r\nLabel;Text\r\nweather;Rain, then sun\r\n;\r\nsport ;Zoë won 3:0",
        ),
        ("a.tsv", "id\tsentence\tclass\n1\tRain, then sun\tweather\n2\tZoë won 3:0\tsport\n"),
        ("a.jsonl", "\r\n\r\n".join(json.dumps({"Text": t, "label": c}) for t, c in ROWS)),
        # AQuA and HuffPost keep JSON lines in .json, and OpenNRE in .txt.
        ("a.json", JSON_LINES),
        ("a.txt", JSON_LINES),
        ("a.jsonl", JSON_LINES.replace("\n", "\n\ufeff")),
        ("a", json.dumps({label: [text] for text, label in ROWS}, indent=1)),
        ("a.json", json.dumps([{"text": t, "label": c} for t, c in ROWS], indent=1)),
    ],
)
def test_all_formats_give_the_same_examples(write_file, name, content):
    assert [(e.text, e.label) for e in read_examples(write_file(name, content))[0]] == ROWS


def test_iob1_and_iob2_give_the_same_entities(write_file):
    words = ["Ann", "Lee", "Bo", "saw", "New", "York", "Times"]
    for tags in ("I-PER I-PER B-PER O I-LOC I-LOC I-ORG", "B-PER I-PER B-PER O B-LOC I-LOC B-ORG"):
        lines = ["-DOCSTART- -X- O", "", *map(" NN ".join, zip(words, tags.split()))]
        ((example,), _) = read_examples(write_file("eng.train", "\n".join(lines)))
        assert get_entities(example) == ["Ann Lee", "Bo", "New York", "Times"]
        assert example.tags == ("PER", "PER", "LOC", "ORG")


def test_fewrels_opennres_and_tacreds_spans_agree(write_file):
    words = ["New", "York", "lies", "in", "America"]
    fewrel = {"P1": [{"tokens": words, "h": ["x", "Q", [[0, 1]]], "t": ["y", "Q", [[4]]]}]}
    opennre = {"token": words, "h": {"pos": [0, 2]}, "t": {"pos": [4, 5]}, "relation": "P1"}
    nyt = {"text": " ".join(words), "h": {"pos": [0, 8]}, "t": {"pos": [17, 24]}, "relation": "P1"}
    ends = {"subj_start": 0, "subj_end": 1, "obj_start": 4, "obj_end": 4}
    for content in (fewrel, opennre, nyt, {"token": words, "relation": "P1", **ends}):
        ((example,), _) = read_examples(write_file("a.json", json.dumps(content)))
        assert (example.label, get_entities(example)) == ("P1", ["New York", "America"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,kind\nhello,x\n", r"a\.csv needs a header row .* a column label"),
        ("a.csv", "text,label\nhello,x\n ,y\n", r"a\.csv, line 3: the text is empty"),
        ("a.csv", "text,label\nhello,\n", r"a\.csv, line 2: the label is empty"),
        ("a.csv", "text,label\nrain, sun,x\n", r"a\.csv, line 2 has more cells"),
        ("a.csv", 'text,label\n"open,x\nshut,y\n', r"a\.csv, line 2: .*quote"),
        ("a.csv", "text,label\nZoë,x\n".encode("cp1252"), r"a\.csv is not UTF-8"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b"}', r"a\.jsonl, line 2 has no label"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": ', r"a\.jsonl is not valid JSON.*line 2"),
        ("a.jsonl", '{"text": "a", "label": NaN}', r"a\.jsonl, line 1: the label is empty"),
        ("a.txt", '{"text": "a", "label": 1}\n{"text": ', r"a\.txt is not valid JSON.*line 2"),
        ("a.json", '[\n{"text": "a"},\n{"text" "b"}]', r"a\.json is not valid JSON.*line 3"),
        ("a.json", "[]", r"a\.json holds no example"),
        ("a.txt", "Ann I-PER\nsaw\n", r"a\.txt, line 2: expected a word and then a tag"),
        (
            "a.json",
            '{"P1": [{"tokens": ["a", "b"], "h": ["", "", [[0]]], "t": ["", "", [[2]]]}]}',
            r"a\.json, row 1 of P1: the entity span \[2, 3\) lies outside",
        ),
    ],
)
def test_bad_input_names_the_file_and_row(write_file, name, content, message):
    with pytest.raises(AptuneError, match=message):
        read_examples(write_file(name, content))


def test_a_description_for_each_row_does_not_describe_its_label(write_file):
    header = "text,label,description\n"
    assert read_examples(write_file("a.csv", header + "a,x,one\nb,x,\nc,x,one"))[1] == {"x": "one"}
    assert read_examples(write_file("a.csv", header + "a,x,one\nb,x,two"))[1] == {}


@pytest.mark.parametrize("word", ["[", "{", "1996", '"'])
def test_conll_may_begin_like_json(write_file, word):
    ((example,), _) = read_examples(write_file("a.txt", f"{word} O\nAnn B-PER\n"))
    assert (example.text, get_entities(example)) == (f"{word} Ann", ["Ann"])

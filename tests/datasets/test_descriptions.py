"""Reading descriptive prompts, and the table reader behind it."""

import json

import pytest

from aptune.datasets.descriptions import read_descriptions
from aptune.errors import AptuneError

CLASSNAMES = ["water_lily", "rose"]
VALID_CSV = 'class,prompt\nwater_lily,"a {}, afloat"\nrose,no primrose\nrose,a thorny rose\n'
PROMPTS = [["a water lily, afloat"], ["rose, no primrose", "a thorny rose"]]


@pytest.mark.parametrize(
    "name, text",
    [
        ("a.csv", VALID_CSV),
        ("a.CSV", "\ufeff" + VALID_CSV.replace("\n", "\r\n\r\n")),
        ("a.csv", "My flowers\n;;\nDescription;Class Name;\na {}, afloat;Water Lily;\n"),
        ("a.tsv", "id\tlabel\ttext\n1\twater lily\t a {}, afloat \n"),
        (
            "a.json",
            json.dumps({"Water lily": "a {}, afloat", "rose": ["no primrose", "a thorny rose"]}),
        ),
    ],
)
def test_prompts_are_read_from_each_file_format(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    count = 2 if "rose" in text else 1
    assert read_descriptions(tmp_path / name, CLASSNAMES[:count]) == PROMPTS[:count]


@pytest.mark.parametrize(
    "text, message",
    [
        ("a,b\nrose,red\n", "needs a header row with a column class"),
        ("class,prompt\n", "no rows"),
        ("class,prompt,prompt\nrose,a,b\n", "two columns named prompt"),
        (VALID_CSV + "rose,red, and tall\n", "line 5 has more cells"),
        (VALID_CSV + "roze,red\n", "line 5: unknown class 'roze'. Did you mean rose"),
        (VALID_CSV + "rose\n", "line 5: the prompt of rose is empty"),
        (VALID_CSV + 'rose,"red\nrose,tall\n', "line 5"),
        ("class,prompt\nrose,red\n", "no prompt for water_lily"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(AptuneError, match=message):
        read_descriptions(tmp_path / "a.csv", CLASSNAMES)

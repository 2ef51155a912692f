import pytest

TOPICS = {
    "fruit": "apple pear mango banana cherry",
    "animals": "dog horse rabbit tiger sheep",
    "vehicles": "truck car bus tram van",
    "music": "piano violin guitar flute drum",
    "weather": "rain snow storm fog hail",
    "tools": "hammer saw drill wrench chisel",
    "clothes": "shirt coat jacket dress skirt",
}


@pytest.fixture
def write_file(tmp_path):
    def write_content(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write_content


@pytest.fixture
def topics(tmp_path):
    rows = [
        f"{start} the {word},{label}\n"
        for label, words in TOPICS.items()
        for word in words.split()
        for start in ("I saw", "They like")
    ]
    (tmp_path / "topics.csv").write_text("text,label\n" + "".join(rows))
    return tmp_path / "topics.csv"

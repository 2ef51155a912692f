import json

import pytest

from aptune.cli import main
from tests.support.logs import make_log


@pytest.fixture
def write_log(tmp_path):
    """Write `text`, or else `make_log(accuracy, **settings)`, to tmp_path / output_dir / name."""

    def write_file(output_dir, accuracy, name="log.txt", text=None, **settings):
        path = tmp_path / output_dir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text or make_log(accuracy, output_dir=output_dir, **settings))

    return write_file


@pytest.fixture
def run_compare(tmp_path, capsys):
    """Run `aptune compare` on tmp_path, and return its stdout."""

    def run_command(*flags):
        assert main(["compare", str(tmp_path), *map(str, flags)]) == 0
        return capsys.readouterr().out

    return run_command


@pytest.fixture
def read_rows(run_compare):
    """Return the values of `keys` in each row of the comparison."""

    def select_columns(*keys, flags=()):
        table = json.loads(run_compare("--format", "json", "--published", *flags))
        return [tuple(row[key] for key in keys) for row in table["rows"]]

    return select_columns

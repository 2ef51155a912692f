"""Reading CSV files as spreadsheets save them, and escaping cells for output."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

from aptune.errors import AptuneError, format_error, require
from aptune.io.files import read_text

_DELIMITERS = ",;\t|"
_MAX_PREAMBLE_ROWS = 20

type _Rows = Iterator[tuple[int, list[str]]]
#: A source location (file and line, for messages) and the cells by column.
type TableRow = tuple[str, dict[str, str]]


def read_table(
    path: Path, columns: Mapping[str, Sequence[str]], optional: Sequence[str] = ()
) -> list[TableRow]:
    """Return the rows below the header. `columns` gives each column's titles, preferred first.

    The header is the first row that has every column not in `optional`, and it determines the
    delimiter. Empty rows and repeated headers are skipped, and cells are stripped.
    """
    require(path.is_file(), f"{path} does not exist")
    text, required = read_text(path), [name for name in columns if name not in optional]
    for delimiter in _DELIMITERS:
        for line, header in islice(_iter_rows(path, text, delimiter), _MAX_PREAMBLE_ROWS):
            titles = [normalize_title(cell) for cell in header]
            matches = {name: [t for t in columns[name] if t in titles] for name in columns}
            if all(matches[name] for name in required):
                used = {name: found[0] for name, found in matches.items() if found}
                rows = _iter_rows(path, text, delimiter, strict=True)
                return _parse_body(path, (row for row in rows if row[0] > line), titles, used)
    expected = " and ".join(f"a column {' or '.join(columns[name])}" for name in required)
    raise AptuneError(f"{path} needs a header row with {expected}")


def normalize_title(title: str) -> str:
    return re.sub(r"[\s_-]+", " ", title).strip("\ufeff ").casefold()


def _iter_rows(path: Path, text: str, delimiter: str, strict: bool = False) -> _Rows:
    """Yield non-empty rows with their line numbers. With `strict`, an unclosed quote raises."""
    rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in rows:
            if any(cell.strip() for cell in cells):
                yield line, [cell.strip() for cell in cells]
            line = rows.line_num + 1
    except csv.Error as error:
        hint = "a cell that begins with a quote must end with one, and double those inside it"
        raise AptuneError(f"{path}, line {line}: {format_error(error)}; {hint}") from error


def _parse_body(path: Path, rows: _Rows, titles: list[str], used: dict[str, str]) -> list[TableRow]:
    for title in used.values():
        require(titles.count(title) == 1, f"{path} has two columns named {title}")
    width = max(number for number, title in enumerate(titles, 1) if title)
    body = []
    for line, cells in rows:
        location = f"{path}, line {line}"
        if [normalize_title(cell) for cell in cells[:width]] == titles[:width]:
            continue
        hint = "put text that contains the delimiter in quotes"
        require(not any(cells[width:]), f"{location} has more cells than the header: {hint}")
        cells += [""] * width
        body.append((location, {name: cells[titles.index(t)] for name, t in used.items()}))
    require(body, f"{path} has no rows under its header")
    return body


def escape_unprintable(text: object) -> str:
    """Return `text` with line breaks and control characters escaped, for a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def escape_formula(value: object) -> object:
    """Return `value`, with an apostrophe in front if a spreadsheet would run it as a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value

"""A stream that copies standard output into log.txt."""

import io
from pathlib import Path
from typing import TextIO

from aptune.io.files import annotate_write_errors, write_atomically


class Tee(io.TextIOBase):
    """Writes to `console` and to the log, whose lines are buffered until `attach_log`.

    Lines that start with one of `hidden_prefixes` go to the log only.
    """

    def __init__(self, console: TextIO, hidden_prefixes: tuple[str, ...] = ()) -> None:
        self._console, self._hidden_prefixes = console, hidden_prefixes
        self._buffer = io.StringIO()
        self._log: TextIO = self._buffer
        self._path, self._partial_line = Path(), ""

    def attach_log(self, path: Path, header: str, prints_header: bool) -> None:
        """Append to `path`, since CoOp's parser must find a resumed run's result in log.txt."""
        if prints_header:
            self._console.write(header)
        # The last attempt may have stopped mid-line, and half a header would read as another run's.
        earlier = path.read_bytes() + b"\n" if path.exists() else b""
        text = header + self._buffer.getvalue()
        write_atomically(path, earlier + text.encode(errors="backslashreplace"))
        self._path = path
        self._log = path.open("a", buffering=1, encoding="utf-8", errors="backslashreplace")

    def write(self, text: str) -> int:
        *lines, self._partial_line = (self._partial_line + text).split("\n")
        with annotate_write_errors(self._path):  # one write, so that a kill cannot split a result
            self._log.write("".join(line + "\n" for line in lines))
        for line in lines:
            if not line.startswith(self._hidden_prefixes):
                print(line, file=self._console, flush=True)
        return len(text)

    def close(self) -> None:
        try:
            if self._partial_line:
                self.write("\n")
        finally:
            super().close()
            with annotate_write_errors(self._path):
                self._log.close()

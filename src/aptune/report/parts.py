"""The elements of the page, and the writer of its plots."""

import base64
import io
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

lazy from matplotlib.figure import Figure
lazy from PIL import Image

lazy from aptune.compare.plotting import save_figure

#: Saves a figure, given its file name and caption.
type PlotSaver = Callable[[Figure, str, str], Plot]


class Plot(NamedTuple):
    #: The path of its PNG and PDF relative to the page, without the suffix.
    stem: str
    webp_base64: str
    caption: str


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    #: The columns after these hold numbers.
    text_column_count: int = 1


@dataclass
class Block:
    title: str
    text: str = ""
    table: Table | None = None
    plots: list[Plot] = field(default_factory=list)
    notes: Sequence[str] = ()
    #: Whether the plots are legible at a smaller size.
    is_dense: bool = False


class Section(NamedTuple):
    title: str
    text: str = ""
    blocks: Sequence[Block] = ()


class PlotWriter:
    """Saves plots under the page's `directory`, with safe and unique file names."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._stem_counts: Counter[str] = Counter()

    def save_plot(self, group: str, figure: Figure, name: str, caption: str) -> Plot:
        slugs = (re.sub(r"[^a-z0-9]+", "-", s.lower()).strip("-")[:80] for s in (group, name))
        stem = "/".join(["figures", *(slug or "unnamed" for slug in slugs)])
        self._stem_counts[stem] += 1
        if self._stem_counts[stem] > 1:
            stem += f"_{self._stem_counts[stem]}"
        png, webp = io.BytesIO(save_figure(figure, self.directory / stem)), io.BytesIO()
        Image.open(png).convert("RGB").save(webp, "WEBP", quality=80, method=1)  # a tenth the size
        return Plot(stem, base64.b64encode(webp.getvalue()).decode(), caption)

"""The style, text escaping and file output that all plots share."""

import atexit
import io
import shutil
import tempfile
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib
from fontTools import subset
from fontTools.ttLib import TTFont
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontEntry, fontManager

from aptune.io.files import write_atomically

#: From Okabe and Ito's colorblind-safe palette.
BLUE, ORANGE, GRAY = "#0072b2", "#d55e00", "#666666"
# Matplotlib's own font has no Chinese, Japanese or Korean glyphs.
_CJK_FONTS = (
    *("Noto Sans CJK SC", "Noto Sans CJK JP", "WenQuanYi Micro Hei", "Droid Sans Fallback"),
    *("Arial Unicode MS", "PingFang SC", "Microsoft YaHei", "Malgun Gothic"),
)
_STYLE: dict[Any, Any] = {
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "text.usetex": False,
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
}
_MAX_LABEL_LENGTH = 40


@cache
def _register_latin_font() -> str:
    """Register a subset of DejaVu Sans: subsetting all of it per PDF is 40% of a report's time."""
    directory = tempfile.mkdtemp(prefix="aptune-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    options = subset.Options(legacy_kern=True, glyph_names=True, notdef_outline=True)
    options.drop_tables += ["GDEF", "GPOS", "GSUB", "MATH", "FFTM"]
    subsetter = subset.Subsetter(options)
    subsetter.populate(unicodes=[*range(0x20, 0x100), *map(ord, "→…\N{MINUS SIGN}")])
    entry = FontEntry(fname=f"{directory}/latin.ttf", name="DejaVu Latin", size="scalable")
    with TTFont(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")) as font:
        subsetter.subset(font)
        font.save(entry.fname)
    fontManager.ttflist.append(entry)
    return entry.name


def use_plot_style() -> AbstractContextManager[None]:
    installed = {font.name for font in fontManager.ttflist}
    fonts = [_register_latin_font(), "DejaVu Sans", *(f for f in _CJK_FONTS if f in installed)]
    return matplotlib.rc_context(_STYLE | {"font.family": fonts})


def create_figure(width: float = 4.2, height: float = 4.2) -> Figure:
    """Sizes are in inches. The default width fits a paper's column and a phone's screen."""
    return Figure(figsize=(width, height), layout="constrained")


def create_axes(width: float = 4.2, height: float = 4.2) -> tuple[Figure, Axes]:
    figure = create_figure(width, height)
    return figure, figure.add_subplot()


def escape_plot_text(text: str) -> str:
    """Escape `$`, which starts mathtext, and a leading `_`, which hides a legend's label."""
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")


def truncate_label(name: str) -> str:
    return name if len(name) <= _MAX_LABEL_LENGTH else f"{name[: _MAX_LABEL_LENGTH - 1]}…"


def format_label(name: str) -> str:
    return escape_plot_text(truncate_label(name))


def render_figure(figure: Figure, file_format: str, dpi: int = 200, **options: Any) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format=file_format, dpi=dpi, **options)
    return content.getvalue()


def save_figure(figure: Figure, stem: Path) -> bytes:
    """Write `stem`.png and `stem`.pdf, and return the PNG."""
    png = render_figure(figure, "png", pil_kwargs={"compress_level": 2})
    figure.set_layout_engine("none")  # the layout is half of the cost, and is already computed
    write_atomically(Path(f"{stem}.png"), png, durable=False)
    write_atomically(Path(f"{stem}.pdf"), render_figure(figure, "pdf"), durable=False)
    return png

"""The report's `index.html` and plots, from a list of paths."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from jinja2 import StrictUndefined, Template

from aptune import __version__
from aptune.compare.differences import group_by
from aptune.compare.grouping import compare_runs
from aptune.compare.log_discovery import read_tree
from aptune.compare.plots import format_title
from aptune.compare.plotting import use_plot_style
from aptune.compare.tables import format_settings
from aptune.errors import require
from aptune.io.files import write_atomically
from aptune.progress import Progress, hide_progress
from aptune.report.details import build_run_section
from aptune.report.overview import RowResults, build_overview
from aptune.report.parts import PlotWriter
from aptune.report.study import build_study_section
from aptune.report.study_tables import STUDY_FILE
from aptune.runs.directory import RunDirectory

_GENERATOR_TAG = b'<meta name="generator" content="aptune'


def write_report(
    paths: Sequence[str], directory: Path, max_details: int, progress: Progress = hide_progress
) -> Path:
    """Write the page and return its path. Up to `max_details` experiments get their own section."""
    page = directory / "index.html"
    require(not directory.is_file(), f"{directory} is a file: --output takes a directory")
    can_overwrite = not page.exists() or _GENERATOR_TAG in page.read_bytes()[:1000]
    require(can_overwrite, f"{page} is not an aptune report: choose another output directory")
    tree = read_tree(paths)
    # A study's hundreds of runs appear only in its own section.
    runs_by_study = group_by(tree.runs, lambda run: _find_study(Path(run.file)))
    tree.runs = runs_by_study.pop(None, [])
    studies = [RunDirectory(path).read_file(STUDY_FILE) or {} for path in runs_by_study if path]
    comparison = compare_runs(tree)
    results = [RowResults(row) for row in comparison.rows]
    candidates = _sort_by_priority([result for result in results if result.has_images])
    if len(candidates) > max_details:
        note = f"{max_details} of {len(candidates)} experiments have a section below."
        comparison.notes.append(f"{note} For others, pass their directories or raise --details.")
    selected, writer = sorted(candidates[:max_details], key=results.index), PlotWriter(directory)
    with use_plot_style(), progress("Drawing", 1 + len(selected), "section") as bar:
        sections = [build_overview(results, comparison.notes, writer)] if tree.runs else []
        sections += [build_study_section(study, writer) for study in studies]
        bar.update()
        for title, run in map(_select_seed, selected):
            sections.append(build_run_section(title, run, partial(writer.save_plot, title)))
            bar.update()
    source = Path(__file__).with_name("page.html").read_text("utf-8")
    template = Template(source, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    html = template.render(sections=sections, version=__version__)
    write_atomically(page, html.encode(errors="replace"))
    return page


def _find_study(log: Path) -> Path | None:
    return next((path for path in log.parents[:6] if (path / STUDY_FILE).is_file()), None)


def _sort_by_priority(results: Sequence[RowResults]) -> list[RowResults]:
    """Put each method and dataset at its most shots before any at its second most."""

    def get_shots(result: RowResults) -> float:
        shots = result.row.experiment.shots or 0
        return shots if shots >= 0 else math.inf

    ranks: dict[RowResults, int] = {}
    groups = group_by(results, lambda r: (r.row.experiment.family, format_title(r.row)))
    for group in groups.values():
        ranks |= {r: rank for rank, r in enumerate(sorted(group, key=get_shots, reverse=True))}
    return sorted(ranks, key=lambda result: ranks[result])


def _select_seed(result: RowResults) -> tuple[str, RunDirectory]:
    """Return the title and directory of the first seed with OOD results, or else of the first."""
    row, (method, backbone, _, shots, *_) = result.row, result.row.experiment
    seeds = {seed: directory for seed, directory in zip(row.seeds, result.directories) if directory}
    seed = max(seeds, key=lambda seed: (seeds[seed].path / "ood").is_dir())
    parts = [f"{method} on {format_title(row)}", backbone]
    parts.append({None: "", -1: "all shots", 0: "", 1: "1 shot"}.get(shots, f"{shots} shots"))
    parts += [format_settings(row.shown_settings), f"seed {seed}" if seed.isdigit() else ""]
    return ", ".join(filter(None, parts)), seeds[seed]

"""Values that one log leaves undetermined, inferred from the other logs."""

from collections.abc import Sequence
from os.path import dirname

from aptune.compare.logs import EPOCHS, EPOCHS_FROM_SHOTS, Run


def fill_undetermined_values(runs: Sequence[Run]) -> None:
    _restore_fixed_seeds(runs)
    _fill_epoch_counts(runs)
    _fill_versions(runs)


def _restore_fixed_seeds(runs: Sequence[Run]) -> None:
    """Treat a second seed that equals the run's as a setting if other seeds have that value."""
    if copies := {pair for run in runs for pair in run.seed_copies}:
        fixed = {pair for run in runs for pair in copies & run.settings}
        for run in runs:
            if restored := run.seed_copies & fixed:
                run.settings |= restored


def _fill_epoch_counts(runs: Sequence[Run]) -> None:
    """Give a run that stopped before its first epoch the epoch count of its next attempt."""
    if unresolved := [run for run in runs if EPOCHS_FROM_SHOTS in run.settings]:
        known = (run for run in runs if EPOCHS_FROM_SHOTS not in run.settings)
        counts = {(r.output_dir, r.shots): p for r in known for p in r.settings if p[0] == EPOCHS}
        for run in unresolved:
            if pair := counts.get((run.output_dir, run.shots)):
                run.settings = run.settings - {EPOCHS_FROM_SHOTS} | {pair}


def _fill_versions(runs: Sequence[Run]) -> None:
    """Give an unfinished attempt that logged no version that of the attempt that resumed it."""
    unresolved = [run for run in runs if not run.version]
    output_dirs = {run.output_dir for run in unresolved}
    retries = (run for run in runs if run.version and run.output_dir in output_dirs)
    versions = {(dirname(run.file), run.output_dir): run.version for run in retries}
    for run in unresolved:
        run.version = versions.get((dirname(run.file), run.output_dir), run.version)

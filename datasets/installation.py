"""Installing a benchmark dataset into the data root, atomically."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from aptune.datasets.archives import extract_archive
from aptune.datasets.spec import Location, Resource
from aptune.errors import AptuneError, require
from aptune.io.locks import acquire_lock
from aptune.progress import Progress
lazy from aptune.datasets.download import download_resource

# Both are in the data root. The user's manual downloads are never modified.
_MANUAL_DIRECTORY, _WORK_DIRECTORY = "downloads", ".aptune"

type Logger = Callable[[str], object]


def install_dataset(location: Location, progress: Progress, log: Logger) -> bool:
    """Add the paths that the dataset's directory lacks. Return whether there were any."""
    name = location.spec.config
    work = location.root / _WORK_DIRECTORY / name
    if not (location.list_missing_paths() or work.exists()):  # a read-only root allows no lock
        return False
    require(
        location.path.is_dir() or not os.path.lexists(location.path),
        f"{location.path} is a file or a broken link: move it away",
    )
    with acquire_lock(work.with_suffix(".lock"), wait=False) as is_acquired:
        if not is_acquired:
            log(f"Waiting for another process that is installing {name}")
    with acquire_lock(work.with_suffix(".lock")):
        missing = set(location.list_missing_paths())
        resources = [file for file in location.spec.resources if missing & set(file.provides)]
        if resources:
            log(f"Installing {name} into {location.path}")
            files = _fetch_resources(location, resources, work, progress)
            _install_files(location, files, work, progress)
        shutil.rmtree(work, ignore_errors=True)
        return bool(resources)


def install_if_missing(location: Location, progress: Progress, log: Logger) -> None:
    """Install a dataset that has no directory at all, as a run does."""
    # A data root without a parent is more likely a typo or an unmounted disk.
    if not os.path.lexists(location.path) and location.root.parent.is_dir() and _can_download():
        install_dataset(location, progress, log)


def _can_download() -> bool:
    value = (os.environ.get("APTUNE_DOWNLOAD") or "1").strip()
    require(value in ("0", "1"), f"APTUNE_DOWNLOAD must be 0 or 1, not {value!r}")
    return value == "1"


def _fetch_resources(
    location: Location, resources: list[Resource], work: Path, progress: Progress
) -> dict[Resource, Path]:
    """Return each resource's verified file: a manual download, or else one in `work`."""
    directories = (location.root / _MANUAL_DIRECTORY, location.path, work)
    files = {}
    for resource in resources:
        paths = [directory / resource.name for directory in directories]
        files[resource] = next(filter(Path.is_file, paths), work / resource.name)
    pending = [resource for resource in resources if not files[resource].is_file()]
    failures = {resource: "it has no public URL" for resource in pending if not resource.urls}
    if not _can_download():
        failures = dict.fromkeys(pending, "APTUNE_DOWNLOAD is 0") | failures
    _raise_on_failures(location, failures)
    for resource, path in files.items():
        if path.parent != work and (mismatch := resource.describe_mismatch(path)):
            hint = f"Remove it, or replace it with the one from {resource.source}"
            raise AptuneError(f"{path} is not the published file: {mismatch}. {hint}")
    work.mkdir(exist_ok=True)
    for resource in pending:
        try:
            download_resource(resource, files[resource], progress)
        except AptuneError as error:  # continue, so that one message lists every failure
            failures[resource] = str(error)
    _raise_on_failures(location, failures)
    return files


def _raise_on_failures(location: Location, failures: dict[Resource, str]) -> None:
    """Raise an error with the steps of a manual download, unless `failures` is empty."""
    pronoun = "them" if len(failures) > 1 else "it"
    steps = [f"get {resource.name} from {resource.source}" for resource in failures]
    steps.append(f"put {pronoun} in {location.root / _MANUAL_DIRECTORY}, not extracted")
    steps.append("run this command again")
    causes = "; ".join(f"{resource.name}: {cause}" for resource, cause in failures.items())
    manual = "; ".join(f"({number}) {step}" for number, step in enumerate(steps, 1))
    require(not failures, f"cannot download {location.spec.config} ({causes}). Manually: {manual}")


def _install_files(
    location: Location, files: dict[Resource, Path], work: Path, progress: Progress
) -> None:
    """Extract `files` into a staging directory, then rename the result into `location`."""
    is_update = location.path.exists()
    # A rename cannot cross file systems, and an existing directory may be a link to another.
    stage_root = location.path / _WORK_DIRECTORY if is_update else work / "stage"
    stage = Location(location.spec, stage_root)
    shutil.rmtree(stage_root, ignore_errors=True)  # left by a killed process
    try:
        stage.path.mkdir(parents=True)
        for resource, path in files.items():
            if resource.is_archive:
                extract_archive(resource, path, stage.path, progress)
            else:
                shutil.copyfile(path, stage.path / resource.name)
            if resource.postprocess:
                resource.postprocess(stage.path)
        missing = location.list_missing_paths()
        absent = ", ".join(name for name in stage.list_missing_paths() if name in missing)
        require(not absent, f"found no {absent} in {', '.join(file.name for file in files)}")
        if is_update:
            for name in missing:
                (location.path / name).parent.mkdir(exist_ok=True)
                (stage.path / name).rename(location.path / name)
        else:
            location.spec.read(stage)
            stage.path.rename(location.path)
    except AptuneError as error:
        cause = str(error).replace(f"{stage.path}{os.sep}", "")
        if any(path.parent == work for path in files.values()):
            cause += f"; the downloads are kept in {work}: delete it to download them again"
        raise AptuneError(f"{location.spec.config} was not installed: {cause}") from error
    finally:
        shutil.rmtree(stage_root, ignore_errors=True)

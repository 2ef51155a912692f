"""Extracting tar and zip archives. Only regular files are written, and only inside the target."""

import gzip
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO

from aptune.datasets.spec import Resource
from aptune.errors import AptuneError, format_error, require
from aptune.progress import Progress

_ARCHIVE_ERRORS = (
    *(AptuneError, tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError),
    KeyError,  # a hard link without a target
    RuntimeError,  # an encrypted zip, or an unknown compression
)


def extract_archive(resource: Resource, archive: Path, directory: Path, progress: Progress) -> None:
    """Extract `archive` into the dataset's `directory`, in the layout that `resource` declares."""
    prefix, file_count = PurePosixPath(resource.subdirectory), 0
    bar = progress(f"Extracting {resource.name}", archive.stat().st_size // 10**6, "MB")
    try:
        with bar, archive.open("rb") as file:
            for name, stream in _iter_members(file, resource.nested_glob):
                if prefix not in name.parents:
                    continue
                path = directory / resource.destination / name.relative_to(prefix)
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as target:
                    shutil.copyfileobj(stream, target)
                file_count += 1
                bar.update(max(0, file.tell() // 10**6 - bar.n))
    except _ARCHIVE_ERRORS as error:
        raise AptuneError(f"cannot extract {archive}: {format_error(error)}") from error
    require(file_count, f"{archive} has no file under {prefix}/")


def _iter_members(file: IO[bytes], nested_glob: str) -> Iterator[tuple[PurePosixPath, IO[bytes]]]:
    """Yield validated paths and streams. A nested `x.tar` appears as one directory `x`."""
    for text, stream in _iter_regular_files(file):
        windows = PureWindowsPath(text)  # splits at either slash, and recognizes drives
        require(not windows.anchor and ".." not in windows.parts, f"{text} points outside it")
        name = PurePosixPath(text)
        if "__MACOSX" in name.parts or name.name.startswith("._"):
            continue
        if not fnmatchcase(str(name), nested_glob):
            yield name, stream
            continue
        root = name.with_name(name.name.partition(".")[0])
        for inner, inner_stream in _iter_members(stream, ""):
            yield (root.parent if inner.parts[0] == root.name else root) / inner, inner_stream


def _iter_regular_files(file: IO[bytes]) -> Iterator[tuple[str, IO[bytes]]]:
    # Suffixes are unreliable: ImageNetV2's .tar.gz is uncompressed. Tar comes first because
    # `is_zipfile` also accepts a tar whose last member is a zip.
    if tarfile.is_tarfile(file):
        with tarfile.open(fileobj=file) as tar:
            for member in tar:
                if (member.isfile() or member.islnk()) and (stream := tar.extractfile(member)):
                    yield member.name, stream
        return
    require(zipfile.is_zipfile(file), "it is not a complete tar or zip archive")
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            if not entry.is_dir():
                with archive.open(entry) as stream:
                    yield entry.filename, stream

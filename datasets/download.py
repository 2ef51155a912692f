"""Downloading a dataset's file with gdown, from the first mirror that works."""

from contextlib import ExitStack
from pathlib import Path

import gdown
import requests

from aptune import __version__
from aptune.datasets.spec import Resource
from aptune.errors import AptuneError, format_error
from aptune.progress import Progress

_MEGABYTE = 10**6


def download_resource(resource: Resource, path: Path, progress: Progress) -> None:
    """Create `path` once the download is complete and has passed its checksum."""
    unverified, failures = path.with_name(f"{path.name}.unverified"), []
    for url in resource.urls:
        if not (failure := _try_mirror(resource, url, unverified, progress)):
            unverified.replace(path)
            return
        failures.append(f"{url}: {failure}")
    raise AptuneError(", and ".join(failures))


def _try_mirror(resource: Resource, url: str, path: Path, progress: Progress) -> str:
    """Download `url` to `path`. Return the cause of a failure, or "" on success."""
    can_restart = True
    while True:
        offset = _count_received_bytes(path)
        try:
            _run_gdown(url, path, progress)
            if not (failure := resource.describe_mismatch(path)):
                return ""
        except (gdown.DownloadError, requests.RequestException) as error:
            if _count_received_bytes(path) > offset:  # gdown's retry limit ignores progress
                continue
            failure = _format_failure(error)
            if "byte range" not in failure:  # a rejected resume has no exception type
                return failure
        # The bytes on disk are corrupt or not resumable. If they are old, start again from 0.
        for file in path.parent.glob(f"{path.name}*"):
            file.unlink()
        if not (offset and can_restart):
            return failure
        can_restart = False


def _run_gdown(url: str, path: Path, progress: Progress) -> None:
    with ExitStack() as stack:
        bar, title = None, f"Downloading {path.stem}"

        def update_bar(received: int, total: int | None) -> None:
            nonlocal bar
            done = received // _MEGABYTE
            if bar is None:  # the total arrives with the first chunk
                bar = stack.enter_context(progress(title, (total or 0) // _MEGABYTE, "MB", done))
            bar.update(done - bar.n)

        gdown.download(
            url,
            str(path),
            quiet=True,
            use_cookies=False,  # or it reads and writes ~/.cache/gdown/cookies.txt
            user_agent=f"aptune/{__version__}",
            resume=True,
            retries=2,
            timeout=30,
            progress=update_bar,
        )


def _count_received_bytes(path: Path) -> int:
    """Return the size of `path`, or of gdown's partial file, whose name extends it."""
    return sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))


def _format_failure(error: Exception) -> str:
    match error.__cause__ or error:
        case gdown.FileURLRetrievalError():
            return "Google Drive sent a web page instead of the file (moved, or over its quota)"
        case requests.HTTPError(response=requests.Response() as response):
            return f"HTTP {response.status_code} {response.reason}"
        case requests.exceptions.SSLError():
            return "the server's certificate could not be verified"
        case requests.RequestException() as cause:
            return f"the connection failed ({type(cause).__name__})"
    return format_error(error)

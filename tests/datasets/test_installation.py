"""`aptune data`, against a loopback server that mocks every publisher."""

import hashlib
import io
import json
import os
import random
import shutil
import subprocess
import sys
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from typing import override

import numpy as np
import pytest
import requests
from gdown.download import CHUNK_SIZE
from scipy.io import savemat

from aptune.cli import main
from aptune.datasets import catalog, installation
from aptune.datasets.installation import install_dataset
from aptune.datasets.spec import Location
from aptune.experiments.protocols import Benchmark
from aptune.io.files import hash_values
from aptune.progress import hide_progress, show_progress

PUBLISHED = [spec.config for spec in catalog.SPECS.values() if spec.resources]
REAL_RESOURCES = [resource for spec in catalog.SPECS.values() for resource in spec.resources]
DRIVE_URL = "https://drive.google.com"
IMAGE = b"P5 2 2 255\n\0\1\2\3"
ZIP, SPLIT = "caltech-101.zip", "split_zhou_Caltech101.json"


def make_tar(files, mode="w:gz"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def make_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def make_images(directory, names=("a/1.jpg", "a/2.jpg", "a/3.jpg")):
    return {f"{directory}/{name}": IMAGE for name in names}


def make_split(names=("a/1.jpg", "a/2.jpg", "a/3.jpg")):
    rows = {key: [[name, 0, "a"]] for key, name in zip(("train", "val", "test"), names)}
    return json.dumps(rows).encode()


def make_devkit():
    meta = io.BytesIO()
    rows = [(1, "n02", "two"), (2, "n01", "one")]
    savemat(meta, {"synsets": np.array(rows, [("ID", "O"), ("WNID", "O"), ("words", "O")])})
    files = {"meta.mat": meta.getvalue(), "ILSVRC2012_validation_ground_truth.txt": b"1\n2\n"}
    return make_tar({f"ILSVRC2012_devkit_t12/data/{name}": data for name, data in files.items()})


@pytest.fixture(scope="module")
def published_files():
    """Each published file, in its real layout, with two or three images."""
    wordnet = ("n01/1.jpg", "n02/1.jpg")
    aircraft = {f"images_variant_{s}.txt": b"%d A300" % n for n, s in enumerate(("train", "val"))}
    aircraft.update({"images_variant_test.txt": b"2 A300", "variants.txt": b"A300"})
    aircraft.update(make_images("images", ("0.jpg", "1.jpg", "2.jpg")))
    cub = {
        "images.txt": b"1 a/1.jpg\n2 a/2.jpg",
        "classes.txt": b"1 001.Auk",
        **make_images("images"),
    }
    cub.update({"image_class_labels.txt": b"1 1\n2 1", "train_test_split.txt": b"1 1\n2 0"})
    caltech = {
        "caltech-101/101_ObjectCategories.tar.gz": make_tar(make_images("101_ObjectCategories")),
        "caltech-101/Annotations.tar": bytes(4 * CHUNK_SIZE),
        "__MACOSX/caltech-101/._101_ObjectCategories.tar.gz": b"metadata",
    }
    v2 = make_images("imagenetv2-matched-frequency-format-val", ("0/1.jpeg", "1/1.jpeg"))
    return {
        **{f"split_zhou_{name}.json": make_split() for name in catalog.SPECS},
        ZIP: make_zip(caltech),
        "images.tar.gz": make_tar(make_images("images")),
        "cars_train.tgz": make_tar(make_images("cars_train", ("1.jpg", "2.jpg"))),
        "cars_test.tgz": make_zip(make_images("cars_test", ("1.jpg",))),
        "split_zhou_StanfordCars.json": make_split(
            ("cars_train/1.jpg", "cars_train/2.jpg", "cars_test/1.jpg")
        ),
        "102flowers.tgz": make_tar(make_images("jpg")),
        "food-101.tar.gz": make_tar(make_images("food-101/images")),
        "SUN397.tar.gz": make_tar(make_images("./SUN397")),
        "dtd-r1.0.1.tar.gz": make_tar(make_images("dtd/images")),
        "EuroSAT.zip": make_zip(make_images("2750")),
        "UCF-101-midframes.zip": make_zip(make_images("UCF-101-midframes")),
        "fgvc-aircraft-2013b.tar.gz": make_tar(
            {f"fgvc-aircraft-2013b/data/{name}": data for name, data in aircraft.items()}
        ),
        "classnames.txt": b"n01 one\nn02 two\n",
        "ILSVRC2012_img_train.tar": make_tar(
            {f"{name}.tar": make_tar({f"{name}_1.JPEG": IMAGE}, "w") for name in ("n01", "n02")},
            "w",
        ),
        "ILSVRC2012_img_val.tar": make_tar({"val_2.JPEG": IMAGE, "val_1.JPEG": IMAGE}, "w"),
        "ILSVRC2012_devkit_t12.tar.gz": make_devkit(),
        "imagenetv2-matched-frequency.tar.gz": make_tar(v2, "w"),
        "ImageNet-Sketch.zip": make_zip(make_images("sketch", wordnet)),
        "imagenet-a.tar": make_tar(make_images("imagenet-a", (*wordnet, "README.txt")), "w"),
        "imagenet-r.tar": make_tar(make_images("imagenet-r", wordnet), "w"),
        "CUB_200_2011.tgz": make_tar({f"CUB_200_2011/{name}": data for name, data in cub.items()}),
    }


class PublisherHandler(BaseHTTPRequestHandler):
    @override
    def do_GET(self):
        server = self.server
        path, _, query = self.path.partition("?")
        name = path.rpartition("/")[2]
        if name == "uc":  # a Drive URL, whose file id is the file name here
            name = query.removeprefix("id=")
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        server.requests.append((name, start))
        server.on_request()
        if name in server.pages and "confirm=t" not in query:
            return self.send_content(
                200, server.pages[name].encode(), {"Content-Type": "text/html"}
            )
        if name not in server.files or path in server.dead_paths:
            return self.send_content(404, b"gone", {})
        content = server.files[name]
        if not (start and server.supports_ranges):
            return self.send_content(200, content, {"Content-Disposition": "attachment"})
        if start >= len(content):
            return self.send_content(416, b"", {"Content-Range": f"bytes */{len(content)}"})
        span = f"bytes {start}-{len(content) - 1}/{len(content)}"
        return self.send_content(206, content[start:], {"Content-Range": span})

    def send_content(self, status, content, headers):
        self.send_response(status)
        for header in {**headers, "Content-Length": len(content)}.items():
            self.send_header(*header)
        self.end_headers()
        limit = self.server.byte_limits.pop(0) if self.server.byte_limits else None
        with suppress(ConnectionError):  # to resume, gdown first abandons a full response
            self.wfile.write(content[:limit])

    @override
    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(published_files, monkeypatch):
    """Enable downloads, with every URL of the catalog redirected to a loopback server."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), PublisherHandler)
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.files, server.pages, server.supports_ranges = dict(published_files), {}, True
    server.requests, server.byte_limits, server.dead_paths, server.on_request = (
        [],
        [],
        set(),
        lambda: None,
    )

    def mock_resource(resource):
        kind, content = resource.checksum.partition(":")[0], published_files[resource.name]
        if kind == "json":
            resource = replace(resource, checksum=f"json:{hash_values(json.loads(content))}")
        elif kind:
            resource = replace(
                resource, checksum=f"{kind}:{hashlib.new(kind, content).hexdigest()}"
            )
        urls = [f"{server.url}/{index}/{resource.name}" for index in range(len(resource.urls))]
        if resource.page.startswith(DRIVE_URL):  # gdown recognizes Drive by its host name
            urls = [f"{DRIVE_URL}/uc?id={resource.name}"]
        return replace(resource, urls=tuple(urls))

    def get_from_loopback(session, url, **options):
        url = url.replace(DRIVE_URL, server.url)
        assert url.startswith(f"{server.url}/")
        return session.request("GET", url, **options)

    for name, spec in catalog.SPECS.items():
        resources = tuple(map(mock_resource, spec.resources))
        monkeypatch.setitem(catalog.SPECS, name, replace(spec, resources=resources))
    monkeypatch.setattr(requests.Session, "get", get_from_loopback)
    monkeypatch.setattr(random, "uniform", lambda *_: 0)  # gdown's retry delay
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("APTUNE_DOWNLOAD", "1")
    threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("DATA", str(tmp_path / "my data"))
    return tmp_path / "my data"


@pytest.fixture
def write_file(data, published_files):
    def write(name, content=None, directory="downloads"):
        path = data / directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(published_files[name] if content is None else content)
        return path

    return write


def run_get(*names):
    assert main(["data", "get", *names]) == 0


def list_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.suffix != ".lock")
    return sorted(path.relative_to(directory).as_posix() for path in paths)


CALTECH_FILES = [*make_images("caltech-101/101_ObjectCategories"), f"caltech-101/{SPLIT}"]


@pytest.mark.parametrize("name", PUBLISHED)
def test_every_dataset_installs_in_the_layout_of_its_reader(name, data, write_file, capsys):
    for resource in catalog.get_spec(name).resources:
        if not resource.urls:
            write_file(resource.name)
    run_get(name)
    assert catalog.load_dataset(name, data).test
    assert main(["data", "check", name]) == 0
    assert "note:" not in capsys.readouterr().out


def test_only_the_dataset_remains_and_a_second_get_sends_no_request(server, data, capsys):
    run_get("caltech101")
    run_get("Caltech101")
    assert list_files(data) == CALTECH_FILES
    assert server.requests == [(ZIP, 0), (SPLIT, 0)]
    assert capsys.readouterr().out.endswith("caltech101: already installed, 3 images\n")


def test_split_checksums_match_the_real_files(real_data):
    copies = {path.name: path for path in real_data.glob("splits/split_*")}
    copies[SPLIT] = real_data / "images/caltech-101" / SPLIT
    pinned = [resource for resource in REAL_RESOURCES if resource.checksum.startswith("json")]
    mismatches = {r.name: r.describe_mismatch(copies[r.name]) for r in pinned}
    assert mismatches == dict.fromkeys(copies, "")


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_interrupted_download_is_resumed_by_the_next_command(
    server, data, write_file, run_failing_command, supports_ranges
):
    write_file(SPLIT, directory=".aptune/caltech101")
    server.byte_limits = [CHUNK_SIZE] + [0] * 20
    assert "the connection failed" in run_failing_command("data", "get", "caltech101")
    assert not (data / "caltech-101").exists()
    server.requests, server.byte_limits, server.supports_ranges = [], [], supports_ranges
    run_get("caltech101")
    restart = [] if supports_ranges else [(ZIP, 0)]
    assert server.requests == [(ZIP, 0), (ZIP, CHUNK_SIZE), *restart]
    assert list_files(data) == CALTECH_FILES


def test_download_continues_while_attempts_make_progress(server, data):
    server.byte_limits = [CHUNK_SIZE] * 5
    run_get("caltech101")
    offsets = [start for name, start in server.requests if name == ZIP and start]
    assert offsets == [n * CHUNK_SIZE for n in range(1, 5)]


@pytest.mark.parametrize(
    ("suffix", "modify", "request_count"),
    [
        ("", lambda content: content, 1),
        ("", lambda content: b"junk", 2),
        ("12345678.gdown.part", lambda content: content, 3),
        ("12345678.gdown.part", lambda content: b"junk", 3),
        ("12345678.gdown.part", lambda content: content + b"more", 3),
    ],
)
def test_complete_or_corrupt_partial_file(server, data, write_file, suffix, modify, request_count):
    write_file(f"{ZIP}.unverified{suffix}", modify(server.files[ZIP]), ".aptune/caltech101")
    run_get("caltech101")
    assert [name for name, _ in server.requests].count(ZIP) == request_count
    assert list_files(data) == CALTECH_FILES


@pytest.mark.parametrize(("name", "content"), [(ZIP, make_zip({})), (SPLIT, make_split("abc"))])
def test_wrong_checksum_installs_nothing(server, data, run_failing_command, name, content):
    server.files[name] = content
    assert "checksum is" in run_failing_command("data", "get", "caltech101")
    assert not any(name in file or file.startswith("caltech") for file in list_files(data))


def test_reformatted_split_file_passes_its_checksum(server, data):
    server.files[SPLIT] = json.dumps(json.loads(make_split()), indent=4, sort_keys=True).encode()
    run_get("caltech101")
    assert list_files(data) == CALTECH_FILES


def test_drive_confirmation_is_followed_and_its_quota_page_is_not_saved(
    server, data, run_failing_command
):
    name = "UCF-101-midframes.zip"
    server.pages[name] = '<p class="uc-error-subcaption">Too many users</p>'
    assert "a web page instead of the file" in run_failing_command("data", "get", "ucf101")
    server.pages[name] = (
        f'<form id="download-form" action="{server.url}/{name}">'
        '<input type="hidden" name="confirm" value="t"></form>'
    )
    run_get("ucf101")
    assert len(catalog.load_dataset("ucf101", data).test) == 1


def test_web_page_from_another_publisher_fails_the_checksum(server, data, run_failing_command):
    assert all(r.checksum for r in REAL_RESOURCES if r.urls and not r.page.startswith(DRIVE_URL))
    server.pages[ZIP] = "<p>Moved</p>"
    assert "checksum is" in run_failing_command("data", "get", "caltech101")
    assert not any(ZIP in file for file in list_files(data))


def test_download_prints_only_its_bar_and_saves_no_cookies(
    server, data, tmp_path, monkeypatch, capfd
):
    cookies = tmp_path / "cookies.txt"
    monkeypatch.setattr(import_module("gdown.download"), "DEFAULT_COOKIES_FILE", str(cookies))
    location = Location(catalog.get_spec("caltech101"), data)
    install_dataset(location, hide_progress, lambda _: None)
    assert capfd.readouterr() == ("", "")
    assert not cookies.exists()
    shutil.rmtree(data)
    install_dataset(location, show_progress, print)
    assert f"Downloading {ZIP}: 100%" in capfd.readouterr().err


def test_tar_that_ends_with_a_zip_is_read_as_a_tar(server, data):
    files = {**make_images("UCF-101-midframes"), "extras.zip": make_zip({"notes.txt": b""})}
    server.files["UCF-101-midframes.zip"] = make_tar(files, "w")
    run_get("ucf101")
    assert catalog.load_dataset("ucf101", data).test


def test_second_mirror_replaces_a_dead_one(server):
    server.dead_paths.add("/0/EuroSAT.zip")
    run_get("eurosat")
    assert server.requests[:2] == [("EuroSAT.zip", 0)] * 2


def test_manual_download_steps_work_and_the_users_file_is_kept(
    server, data, write_file, run_failing_command
):
    del server.files[ZIP]
    message = run_failing_command("data", "get", "caltech101", "dtd")
    assert "HTTP 404" in message
    assert f"(1) get {ZIP} from {server.url}/0/{ZIP}; (2) put it in {data / 'downloads'}" in message
    assert (data / "dtd").is_dir()
    corrupt = write_file(ZIP, b"half")
    assert f"{corrupt} is not the published file" in run_failing_command(
        "data", "get", "caltech101"
    )
    assert corrupt.read_bytes() == b"half"
    write_file(ZIP)
    run_get("caltech101")
    assert list_files(data / "downloads") == [ZIP]


def test_imagenet_requires_manual_archives_and_groups_val_by_the_devkit(
    server, data, write_file, run_failing_command
):
    message = run_failing_command("data", "get", "imagenet")
    assert "after registering" in message
    assert not server.requests
    for name in ("img_train.tar", "img_val.tar", "devkit_t12.tar.gz"):
        assert f"get ILSVRC2012_{name} from" in message
        write_file(f"ILSVRC2012_{name}")
    run_get("imagenet")
    assert list_files(data / "imagenet") == [
        "classnames.txt",
        *make_images("images/train", ("n01/n01_1.JPEG", "n02/n02_1.JPEG")),
        *make_images("images/val", ("n01/val_2.JPEG", "n02/val_1.JPEG")),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (make_tar({"UCF-101-midframes/../../out.jpg": IMAGE}), "points outside it"),
        (make_zip({"/out.jpg": IMAGE}), "points outside it"),
        (
            make_tar({**make_images("UCF-101-midframes"), "UCF-101-midframes/a/1.jpg": "2.jpg"}),
            "missing",
        ),
        (make_zip(make_images("UCF-101-midframes"))[:-30], "cannot extract"),
        (make_tar(make_images("UCF-101-midframes"))[:-60], "cannot extract"),
        (b"neither tar nor zip", "cannot extract"),
        (make_zip(make_images("other")), "no file under UCF-101-midframes/"),
    ],
    ids=[
        "parent",
        "absolute",
        "link",
        "truncated zip",
        "truncated tar",
        "no archive",
        "other directory",
    ],
)
def test_invalid_archive_without_a_checksum_is_rejected(
    server, data, tmp_path, run_failing_command, content, message
):
    server.files["UCF-101-midframes.zip"] = content
    assert message in run_failing_command("data", "get", "ucf101")
    assert {os.path.dirname(file) for file in list_files(tmp_path)} == {"my data/.aptune/ucf101"}


def test_killed_get_leaves_no_dataset_and_the_next_one_finishes(server, data):
    extract = installation.extract_archive
    child = os.fork()
    if not child:
        try:
            installation.extract_archive = lambda *arguments: (extract(*arguments), os._exit(9))
            run_get("caltech101")
        finally:
            os._exit(1)
    assert os.WEXITSTATUS(os.waitpid(child, 0)[1]) == 9
    assert not (data / "caltech-101").exists()
    run_get("caltech101")
    assert list_files(data) == CALTECH_FILES
    assert len(server.requests) == 2


def test_concurrent_installs_download_once(server, data):
    downloading, waiting = threading.Event(), threading.Event()
    server.on_request = lambda: (downloading.set(), waiting.wait(10))
    location = Location(catalog.get_spec("caltech101"), data)

    def log(message):
        if message.startswith("Waiting"):
            waiting.set()

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(install_dataset, location, hide_progress, log)
        assert downloading.wait(10)
        second = install_dataset(location, hide_progress, log)
    assert waiting.is_set()
    assert (first.result(), second) == (True, False)
    assert (len(server.requests), list_files(data)) == (2, CALTECH_FILES)


def test_get_adds_missing_paths_and_replaces_nothing(server, data, write_file, run_failing_command):
    variants = write_file("variants.txt", b"A300\n\n", "fgvc_aircraft")
    write_file("fgvc-aircraft-2013b.tar.gz", directory="fgvc_aircraft")
    (data / "fgvc_aircraft/images").mkdir()
    run_get("fgvc_aircraft")
    assert variants.read_bytes() == b"A300\n\n"
    (data / "fgvc_aircraft/images/1.jpg").unlink()
    assert "`get` replaces no file" in run_failing_command("data", "get", "fgvc_aircraft")
    assert not server.requests


def test_broken_link_at_the_dataset_path_is_kept(data, run_failing_command):
    data.mkdir()
    (data / "dtd").symlink_to("unmounted")
    assert "broken link" in run_failing_command("data", "get", "dtd")


def test_disabled_downloads_use_only_manual_files(
    server, write_file, run_failing_command, monkeypatch
):
    monkeypatch.setenv("APTUNE_DOWNLOAD", "never")
    assert "must be 0 or 1" in run_failing_command("data", "get", "caltech101")
    monkeypatch.setenv("APTUNE_DOWNLOAD", "0")
    assert f"(2) get {SPLIT} from" in run_failing_command("data", "get", "caltech101")
    write_file(ZIP)
    write_file(SPLIT)
    run_get("caltech101")
    assert not server.requests


@pytest.fixture
def run_arguments(data, tmp_path, monkeypatch):
    """`aptune run` with protocols that read the data and train nothing."""

    def read_dataset(benchmark, seed):
        return {"accuracy": len(catalog.load_dataset(benchmark.dataset, data).test)}

    monkeypatch.setattr(Benchmark, "run_fewshot", read_dataset)
    return ["run", "caltech101", "--seeds", "1", "--output", str(tmp_path / "out")]


def test_run_installs_a_missing_dataset(run_arguments, data):
    assert main(run_arguments) == 0
    assert list_files(data) == CALTECH_FILES


def test_ood_run_installs_its_ood_dataset(run_arguments, data, run_failing_command, monkeypatch):
    monkeypatch.setattr(Benchmark, "run_ood", lambda self, seed: {"auroc": 50})
    run_failing_command(
        *run_arguments, "--protocol", "ood", "--against", "dtd"
    )  # there is no run to report on
    assert catalog.load_dataset("dtd", data).test


def test_cases_in_which_a_run_downloads_nothing(
    server, run_arguments, data, run_failing_command, monkeypatch
):
    assert "unknown config key" in run_failing_command(*run_arguments, "OPTIM.RATE", "1")
    run_failing_command(*run_arguments, "--data", data / "unmounted")
    (data / "caltech-101").mkdir(parents=True)
    assert "aptune data get caltech101" in run_failing_command(*run_arguments)
    (data / "caltech-101").rmdir()
    monkeypatch.setenv("APTUNE_DOWNLOAD", "0")
    assert "needs the directory" in run_failing_command(*run_arguments)
    assert (server.requests, os.listdir(data)) == ([], [])


@pytest.mark.parametrize("name", ["caltech101", "fgvc_aircraft", "cub200"])
def test_check_lists_a_missing_and_an_unreadable_image_together(name, data, capsys):
    run_get(name)
    deleted, truncated, *_ = sorted(data.rglob("*.jpg"))
    deleted.unlink()
    truncated.write_bytes(IMAGE[:-2])
    assert main(["data", "check"]) == 1
    output = capsys.readouterr().out
    assert f"missing: {deleted}\ncannot read the image {truncated}" in output
    assert output.endswith(" 2 error(s)\n")


def test_check_lists_every_file_and_notes_an_unofficial_split(root, capsys):
    images = root / "caltech-101/101_ObjectCategories"
    (images / "digits").rename(images / "other")
    assert main(["data", "check"]) == 1
    output = capsys.readouterr().out
    assert output.count("missing: ") == 40
    assert "is not the published split" in output


def test_check_reports_an_invalid_or_missing_split_file(data, run_failing_command, capsys):
    assert "there is no dataset in" in run_failing_command("data", "check")
    assert "Did you mean dtd?" in run_failing_command("data", "check", "dtdd")
    run_get("caltech101")
    path = data / "caltech-101" / SPLIT
    for corrupt, message in (
        (lambda: path.write_text("{"), "not valid JSON"),
        (path.unlink, SPLIT),
    ):
        corrupt()
        assert main(["data", "check", "caltech101"]) == 1
        assert message in capsys.readouterr().out


def test_list_shows_status_and_source(data, capsys):
    run_get("caltech101", "dtd")
    (data / "caltech-101" / SPLIT).unlink()
    assert main(["data", "list"]) == 0
    lines = {" ".join(line.split()) for line in capsys.readouterr().out.splitlines()}
    assert lines > {
        f"caltech101 caltech-101 lacks {SPLIT} download",
        "dtd dtd present download",
        "imagenet imagenet missing manual: `get` gives the steps",
        "digits present comes with scikit-learn",
    }


@pytest.mark.slow
def test_data_commands_do_not_import_torch(monkeypatch):
    run_get("dtd")
    monkeypatch.setenv("APTUNE_DOWNLOAD", "0")  # the child has the real URLs
    code = (
        "import sys, aptune.datasets.download; from aptune.cli import main;"
        "codes = [main(['data', *w.split()]) for w in ('list', 'get dtd', 'check')];"
        "print(codes, 'torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.endswith("[0, 0, 0] False\n")

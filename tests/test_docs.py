"""Runs the README's commands and the manual's examples, and checks its links and flags."""

import argparse
import os
import re
import shlex
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from aptune.cli import COMMANDS, main
from tests.support.datasets import write_small_dataset
from tests.support.photos import PHOTOS, crop_photo

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
MANUAL_PAGES = sorted(ROOT.glob("docs/*.md"))
PAGES = [README, ROOT / "CHANGELOG.md", *MANUAL_PAGES]
CODE_FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

FAST_BACKBONE = "--backbone ViT-B/32"
# For each README command: the arguments that shorten it, and a pattern that it must print.
# They run in the README's order in one directory, with one seed and a Caltech101 of 40 images.
EXECUTED_COMMANDS = {
    "bash scripts/apt/main.sh digits 16": (
        f"{FAST_BACKBONE} OPTIM.MAX_EPOCH 2 APTUNE.VIEWS 1 "
        "DATASET.SUBSAMPLE_CLASSES base TEST.SPLIT val",
        r"\* accuracy: [\d.]+% \+- ",
    ),
    "aptune fit birds/ -o run": (FAST_BACKBONE, "Estimated from 4 images by leave-one-out"),
    "aptune predict run new.jpg": ("", r"\nwren .* new\.jpg"),
    "bash scripts/apt/main.sh caltech101 16 plus": (
        FAST_BACKBONE,
        r"== APTPlus, fewshot, caltech101",
    ),
    "aptune sweep caltech101 --trainers APTPlus GDA --shots 1 16": (
        FAST_BACKBONE,
        r"\nCaltech101 +GDA ",
    ),
    "aptune compare output --published": ("", r"\nCaltech101 +APTPlus .* 1: \d"),
}
SKIPPED_COMMANDS = {
    "bash scripts/test.sh": "it runs this test",
    "source .venv/bin/activate": ".ci/run creates that environment and runs these tests in it",
}


def read_code_blocks(page, language):
    blocks = CODE_FENCE.findall(page.read_text())
    return [code for block_language, code in blocks if block_language == language]


def read_commands(page):
    """Return the commands in the bash blocks of `page`, each on one line without its comment."""
    lines = "".join(read_code_blocks(page, "bash")).replace("\\\n", " ").splitlines()
    return list(filter(None, (" ".join(re.sub(r"(^|\s)#.*", "", line).split()) for line in lines)))


def read_prose(page):
    return CODE_FENCE.sub("", page.read_text())


def read_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


# The tests of users' methods run the example in extending.md.
EXAMPLE_PAGES = [
    page for page in PAGES if page.name != "extending.md" and read_code_blocks(page, "python")
]


@pytest.fixture
def run_program(tmp_path, digits):
    """Return a function that runs a program beside the files that the docs name."""
    for name in ("scripts", "src"):
        (tmp_path / name).symlink_to(ROOT / name)
    write_small_dataset(tmp_path / "data", digits)
    # scikit-learn's two photographs serve as the two bird classes.
    for classname, photo in zip(("robin", "wren"), PHOTOS):
        class_directory = tmp_path / "birds" / classname
        class_directory.mkdir(parents=True)
        for index in (0, 2):
            crop_photo(photo, index).save(class_directory / f"{index}.jpg")
    (tmp_path / "more").mkdir()
    for name in ("new.jpg", "more/other.jpg"):
        crop_photo("pagoda", 1).save(tmp_path / name)
    env = {**os.environ, "PYTHON": sys.executable, "SEEDS": "1"}

    def capture_stdout(*argv):
        result = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert result.returncode == 0, f"{argv[-1]}\n{result.stderr}"
        return result.stdout

    return capture_stdout


def test_every_readme_command_is_executed_or_skipped():
    assert sorted(read_commands(README)) == sorted([*EXECUTED_COMMANDS, *SKIPPED_COMMANDS])


@pytest.mark.slow
def test_readme_commands_run(run_program):
    for command in filter(EXECUTED_COMMANDS.get, read_commands(README)):
        extra_arguments, expected = EXECUTED_COMMANDS[command]
        script = f'aptune() {{ "$PYTHON" -m aptune "$@"; }}; {command} {extra_arguments}'
        assert re.search(expected, run_program("bash", "-c", script)), command


@pytest.mark.slow
@pytest.mark.parametrize("page", EXAMPLE_PAGES, ids=lambda page: page.name)
def test_python_examples_run_unmodified(page, run_program):
    """A page's examples form one program, so a later one may use an earlier one's names."""
    stdout = run_program(sys.executable, "-c", "\n".join(read_code_blocks(page, "python")))
    if page.name == "custom-data.md":
        assert stdout.startswith("more/other.jpg wren ")


def test_links_resolve_to_files_and_headings():
    broken_links = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", read_prose(page)):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in read_anchors(target)):
                broken_links.append(f"{page.name}: {link}")
    assert not broken_links


def test_readme_lists_every_page():
    prose = read_prose(README)
    assert not [page.name for page in MANUAL_PAGES if f"](docs/{page.name}) |" not in prose]


def test_documented_scripts_exist():
    text = "".join(page.read_text() for page in PAGES)
    paths = re.findall(r"\b(?:scripts|benchmarks|tests)/[\w/]+\.(?:sh|py)\b", text)
    assert paths and not [path for path in paths if not (ROOT / path).is_file()]


def test_documented_flags_exist(capsys):
    """This also covers partial commands in inline code."""
    for page in PAGES:
        for line in (*read_commands(page), *re.findall(r"`([^`]+)`", read_prose(page))):
            words, flags = line.split(), re.findall(r"(?<![\w-])--[a-z][\w-]*", line)
            if words[:1] != ["aptune"] or not flags or words[1] in ("host", *flags):
                continue  # the flags of `aptune host` are the checkout's
            with pytest.raises(SystemExit):
                main([*words[1 : 3 if words[1] in ("data", "text") else 2], "--help"])
            known_flags = re.findall(r"--[\w-]+", capsys.readouterr().out)
            assert set(flags) <= set(known_flags), f"{page.name}: {line}"


class ParsingFinished(BaseException):
    """Stops a command once its arguments are parsed."""


@pytest.mark.parametrize(
    "line",
    [
        line
        for page in PAGES
        for line in read_commands(page)
        if line.startswith("aptune ") and "[" not in line
    ],
)
def test_documented_commands_parse(line, monkeypatch):
    def wrap_parser(parse):
        def parse_and_stop(*arguments):
            parse(*arguments)
            raise ParsingFinished

        return parse_and_stop

    for name in ("parse_args", "parse_intermixed_args"):
        parse = getattr(argparse.ArgumentParser, name)
        monkeypatch.setattr(argparse.ArgumentParser, name, wrap_parser(parse))
    _, command, *arguments = shlex.split(re.split(r" [|&>]", line)[0])
    assert command in COMMANDS
    with pytest.raises(ParsingFinished):
        import_module(f"aptune.cli.{command}").main(arguments)

"""Each feature's command line in each interface, for interfaces.py."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from aptune import configs
from aptune.methods.registry import get_methods
from aptune.text.settings import TextSettings
from support.runner import APTUNE, ROOT, make_script_command
from support.workload import Workload

#: A placeholder for the command's own output directory.
OUTPUT = "{output}"
_EPOCHS = 2
_PYTHON = "import sys; from aptune import Classifier; "
_FIT = _PYTHON + "Classifier({!r}, backbone={!r}, shots={}, options={}).fit(sys.argv[1])"
_PREDICT = _PYTHON + "list(Classifier.load(sys.argv[1]).classify(sys.argv[2]))"
# These run CLIP on every step, so they get one shot and one epoch.
_SLOW_TRAINERS = ("CoCoOp", "VPT")


class Feature(NamedTuple):
    """`baseline` is the number of images that it reads, or else the arguments of baselines.py.

    It reads the output of `dependency`, or if `extends_dependency`, starts from a copy of that.
    """

    name: str
    baseline: int | Sequence[Any]
    commands: Mapping[str, Sequence[Any]]
    dependency: str = ""
    extends_dependency: bool = False


def iter_features(workload: Workload, host: Path | None) -> Iterator[Feature]:
    yield from (_build_training(workload, n) for n in get_methods() if n != "ZeroshotCLIP2")
    images, backbone = workload.images, ("--backbone", workload.backbone)
    commands = {
        "command": [*APTUNE, "fit", images, "-o", OUTPUT, *backbone],
        "Python": [sys.executable, "-c", _FIT.format("APTPlus", backbone[1], None, {}), images],
    }
    yield Feature("fit", workload.image_count, commands)
    inputs = workload.get_output("fit"), images / "test"
    commands = {
        "command": [*APTUNE, "predict", *inputs],
        "Python": [sys.executable, "-c", _PREDICT, *inputs],
    }
    yield Feature("predict", workload.test_count, commands, "fit")
    grid = ["--trainers", "APTPlus", "GDA", "--shots", 1, workload.size.shots, "--seeds", 1, 2]
    commands = {"command": [*APTUNE, "sweep", "caltech101", *grid, *backbone]}
    yield Feature("sweep", workload.image_count, commands)
    yield from _iter_protocols(workload, host)
    commands = {"command": [*APTUNE, "analyze", "caltech101", "--output", OUTPUT, *backbone]}
    yield Feature("analyze", workload.test_count, commands)
    texts, flags = workload.root / "texts.csv", ["--epochs", _EPOCHS, "--episodes", 100]
    commands = {
        "command": [*APTUNE, "text", "run", texts, "--ways", 5, "--shots", 1, *flags],
        "script": make_script_command("apa/text.sh", texts, 5, 1, *flags),
    }
    baseline = ["encode_texts", TextSettings().encoder, texts.with_suffix(".txt")]
    yield Feature("text run", baseline, commands)
    yield from _iter_readers(workload)


def _build_training(workload: Workload, name: str) -> Feature:
    size, method = workload.size, get_methods()[name]
    shots, epochs = (1, 1) if name in _SLOW_TRAINERS else (size.shots, _EPOCHS)
    config = method.configs_by_shots[-1][1]
    options = ["--backbone", workload.backbone, "OPTIM.MAX_EPOCH", epochs]
    scripts = {
        "APT": ["apt/main.sh", "caltech101", shots],
        "APTPlus": ["apt/main.sh", "caltech101", shots, "plus"],
        "CoOp": ["coop/main.sh", "caltech101", config, "end", 16, shots, False],
        "ZeroshotCLIP": ["coop/zeroshot.sh", "caltech101", config],
        **{n: [f"{n.lower()}/main.sh", "caltech101", shots] for n in ("APA", *_SLOW_TRAINERS)},
    }
    flags = ["--root", workload.data, "--output-dir", OUTPUT, "--trainer", f"Aptune{name}"]
    flags += ["--seed", 1, "--dataset-config-file", configs.find_dataset_config("caltech101")]
    flags += ["--config-file", configs.find_trainer_config(name, config)]
    fit = _FIT.format(name, workload.backbone, shots, {"OPTIM.MAX_EPOCH": epochs})
    commands = {
        "command": [*APTUNE, "run", "caltech101", "--trainer", name, "--shots", shots, *options],
        "Python": [sys.executable, "-c", fit, workload.images],
        "host": [*APTUNE, "host", "train.py", *flags, *options, "DATASET.NUM_SHOTS", shots],
    }
    if name in scripts:
        commands["script"] = make_script_command(*scripts[name], *options)
    labeled_count = size.classes * (shots + size.val) if method.learns else 0
    return Feature(name, workload.test_count + labeled_count, commands)


def _iter_protocols(workload: Workload, host: Path | None) -> Iterator[Feature]:
    """Yield the protocols with APTPlus, whose own cost hides theirs least."""

    def build_commands(protocol: str, dataset: str, script: list[Any], *flags: Any) -> dict:
        flags = ("--shots", workload.size.shots, "--backbone", workload.backbone, *flags)
        command = [*APTUNE, "run", dataset, "--trainer", "APTPlus", "--protocol", protocol, *flags]
        script_command = make_script_command(*script, "plus", *flags)
        return {"command": command, "script": script_command, "host": [*command, "--host", host]}

    total, tests = workload.image_count, workload.test_count
    for protocol, image_count, flags in (
        ("base2new", tests + (total - tests) // 2, []),
        ("calibration", total, []),
        ("ood", total + tests, ["--against", "oxford_pets"]),
    ):
        script = [f"apt/{protocol}.sh", "caltech101"]
        yield Feature(protocol, image_count, build_commands(protocol, "caltech101", script, *flags))
    script = ["apt/xd_test.sh", "oxford_pets", "1"]
    commands = build_commands("transfer", "oxford_pets", script, "--source", "caltech101")
    yield Feature("transfer", tests, commands, "sweep", extends_dependency=True)


def _iter_readers(workload: Workload) -> Iterator[Feature]:
    runs = workload.get_output("sweep")
    commands = {"command": [*APTUNE, "report", runs, "--output", OUTPUT]}
    yield Feature("report", ["read_files", runs, "*"], commands, "sweep")
    commands = {"command": [*APTUNE, "compare", runs]}
    yield Feature("compare", ["read_files", runs, "log.txt"], commands, "sweep")
    arguments = [runs / "caltech101" / "APTPlus", "--multi-exp"]
    commands = {
        "command": [*APTUNE, "parse", *arguments],
        "script": [sys.executable, ROOT / "parse_test_res.py", *arguments],
    }
    yield Feature("parse", ["read_files", runs, "log.txt"], commands, "sweep")
    commands = {"command": [*APTUNE, "data", "check", "caltech101"]}
    yield Feature("data check", ["read_files", workload.images, "*"], commands)

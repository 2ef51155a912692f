"""The run directory: its files, and which run it belongs to."""

import io
import json
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np

from aptune import __version__
from aptune.errors import AptuneError, format_error, format_truncated_list, require
from aptune.io.files import PARTIAL_SUFFIX, read_json, read_text, write_atomically, write_json
from aptune.io.locks import acquire_lock
from aptune.metrics.assessment import Assessment
from aptune.metrics.predictions import Predictions, Sample
from aptune.runs.identity import Identity, describe_differences

#: The version of everything that a run stores, checkpoints included.
FORMAT_VERSION = 1
#: CoOp's name for the trained module, and so for the checkpoint directory.
MODEL_NAME = "prompt_learner"
#: What a run on a custom dataset adds, for predicting.
CLASSIFIER_FILE, CLASSIFIER_TENSORS_FILE = "classifier.json", "classifier.safetensors"
#: The `split` of a leave-one-out result.
LEAVE_ONE_OUT_SPLIT = "left_out"
LOCK_FILE = ".lock"
# Everything that a run writes, ending with the file that marks it as finished.
_ENTRIES = (
    *("run.json", "config.yaml", "log.txt", MODEL_NAME, "calibration.json", "predictions.jsonl"),
    *("logits.npy", "mc_logits.npy", "cmat.pt", "samples", "ood", "tensorboard"),
    *(CLASSIFIER_TENSORS_FILE, CLASSIFIER_FILE, "metrics.json"),
)
# A replacement is staged here, in a subdirectory whose name is its state: being written,
# complete while the old entries move out, and moving in.
_STAGING = ".replacing"
_WRITING, _READY, _MOVING = "new", "ready", "moving"
# Holds the run that --force displaced.
_BACKUP = ".previous"


def check_format(record: Any, path: Path) -> None:
    version = record.get("format") if isinstance(record, dict) else None
    require(isinstance(version, int), f"{path} was not written by aptune")
    require(version == FORMAT_VERSION, f"{path} has format {version}, which needs a newer aptune")


def check_model_is_apart(model_path: str | Path | None, output_path: str | Path) -> None:
    is_inside = model_path and Path(model_path).resolve().is_relative_to(
        Path(output_path).resolve()
    )
    require(not is_inside, "--force would displace the model to test: name another --output-dir")


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.log = path / "log.txt"
        self.is_claimed = False

    @classmethod
    def open_finished(cls, path: Path) -> Self:
        directory = cls(path)._recover_replacement()
        require(path.is_dir(), f"the run directory {path} does not exist")
        if not directory.read_record():
            nested = next(path.rglob("run.json"), None)
            hint = f", such as {nested.parent}" if nested else ""
            raise AptuneError(f"{path} is not a run directory of aptune's: name one seed's{hint}")
        require(directory.read_metrics(), f"the run in {path} is not finished")
        return directory

    @classmethod
    def open_usable(cls, path: Path) -> Self:
        """Return a run that can predict, for which it needs no test result."""
        directory = cls(path)._recover_replacement()
        is_usable = directory.read_record() and directory.is_fitted()
        return directory if is_usable else cls.open_finished(path)

    @classmethod
    def from_log(cls, log: str) -> Self | None:
        """Return the finished aptune run that `log` belongs to, if any."""
        directory = cls(Path(log).parent)
        names = ("run.json", "metrics.json", "predictions.jsonl", "logits.npy")
        return directory if all((directory.path / name).is_file() for name in names) else None

    def is_fitted(self) -> bool:
        """Return whether the run is finished. A fit on too few images has no metrics."""
        metadata = self.read_file(CLASSIFIER_FILE)
        has_no_result = metadata and not (metadata.get("tested") or metadata.get("left_out"))
        return bool(self.read_metrics() or has_no_result)

    def read_file(self, name: str) -> dict[str, Any] | None:
        """Return the content of a versioned JSON file, or None if it does not exist."""
        path = self.path / name
        if not path.exists():
            return None
        content = read_json(path)
        check_format(content, path)
        return content

    def write_file(self, name: str, content: Mapping[str, Any]) -> None:
        write_json(self.path / name, {"format": FORMAT_VERSION, **content})

    def read_record(self) -> dict[str, Any] | None:
        """Return run.json: the `seed`, and the identity as `settings`."""
        return self.read_file("run.json")

    def read_identity(self) -> Identity:
        return (self.read_record() or {}).get("settings", {})

    def read_metrics(self) -> dict[str, Any] | None:
        return self.read_file("metrics.json")

    def read_calibration(self) -> dict[str, Any] | None:
        return self.read_file("calibration.json")

    def read_predictions(self) -> Predictions:
        rows = self._read_rows("predictions.jsonl")
        require(rows, f"{self.path / 'predictions.jsonl'} is damaged: it is empty")
        labels = np.array([row["label"] for row in rows])
        logits = self._read_array("logits.npy", len(rows))
        if "mutual_information" not in rows[0]:
            return Predictions(logits, labels)
        information = np.array([row["mutual_information"] for row in rows])
        mc_logits = self._read_array("mc_logits.npy", len(rows))
        return Predictions(logits, labels, mc_logits, information)

    def read_assessment(self) -> Assessment:
        return Assessment.from_metrics(self.read_predictions(), self.read_metrics() or {})

    def read_samples(self) -> list[Sample]:
        rows = {int(row.pop("index")): row for row in self._read_rows("samples/evidence.jsonl")}
        return [
            Sample(index, (self.path / f"samples/{index}.jpg").read_bytes(), evidence)
            for index, evidence in rows.items()
        ]

    def read_ood_results(self) -> list[dict[str, Any]]:
        names = sorted(path.name for path in self.path.glob("ood/*.json"))
        return list(filter(None, (self.read_file(f"ood/{name}") for name in names)))

    def write_results(
        self,
        description: Mapping[str, Any],
        image_paths: Sequence[str],
        assessment: Assessment,
        samples: Sequence[Sample],
    ) -> None:
        """Write the predictions and samples, and last metrics.json with `description` in it."""
        predictions = assessment.predictions
        columns: dict[str, Any] = {
            "path": image_paths,
            "label": predictions.labels.tolist(),
            "prediction": predictions.predicted.tolist(),
            "confidence": predictions.confidence.round(6).tolist(),
        }
        if predictions.mutual_information is not None:
            information = predictions.mutual_information.tolist()
            columns["mutual_information"] = [float(f"{value:.6g}") for value in information]
        if assessment.sets is not None:
            columns["set"] = (np.flatnonzero(row).tolist() for row in assessment.sets)
        # A run that is tested again counts as unfinished until all its files agree.
        for outdated in ("metrics.json", "mc_logits.npy"):
            (self.path / outdated).unlink(missing_ok=True)
        rows = (dict(zip(columns, row)) for row in zip(*columns.values()))
        self._write_rows("predictions.jsonl", rows)
        for name, array in (("logits", predictions.logits), ("mc_logits", predictions.mc_logits)):
            if array is not None:
                buffer = io.BytesIO()
                np.save(buffer, array)
                write_atomically(self.path / f"{name}.npy", buffer.getvalue())
        for sample in samples:
            write_atomically(self.path / f"samples/{sample.index}.jpg", sample.thumbnail)
        evidence = ({"index": sample.index, **sample.evidence} for sample in samples)
        self._write_rows("samples/evidence.jsonl", evidence)
        metrics = {"aptune": __version__, **assessment.metrics, **description}
        self.write_file("metrics.json", metrics)

    @contextmanager
    def claim_for(
        self, identity: Identity, seed: int, config_text: str, writes_log: bool
    ) -> Iterator[None]:
        """Lock the directory for the run `identity`, unless that would mix two runs.

        `writes_log` is false in a host, which has begun log.txt itself.
        """
        with self._acquire_lock():
            is_continued = self._is_continued_by(identity, writes_log)
            for subdirectory in ("", MODEL_NAME, "samples"):  # first, since they may fill the disk
                for partial in (self.path / subdirectory).glob(f".*{PARTIAL_SUFFIX}"):
                    partial.unlink()
            if not is_continued:
                if writes_log and self.log.exists():
                    self.log.rename(self.path / time.strftime(".log.txt-%Y-%m-%d-%H-%M-%S"))
                self.write_file("run.json", {"seed": seed, "settings": identity})
            if self.read_metrics() is None:
                write_atomically(self.path / "config.yaml", config_text)
            self.is_claimed = True
            try:
                yield
            finally:
                self.is_claimed = False

    def move_to_backup(self) -> None:
        """Free the directory for a rerun. An earlier backup moves into the new one."""
        if self.read_record() and self._has_results():
            with self._acquire_lock():
                target = Path(tempfile.mkdtemp(prefix=_BACKUP, dir=self.path))
                _move_entries((_BACKUP, "history.json", *reversed(_ENTRIES)), self.path, target)
                shutil.copymode(self.path, target.rename(self.path / _BACKUP))

    def check_available(self, overwrite: bool) -> None:
        """Refuse a finished run unless `overwrite`, and always a directory of other files."""
        path = self.path
        require(path.is_dir() or not path.exists(), f"{path} is a file, not a run directory")
        if self._recover_replacement().read_record():
            require(
                overwrite or not self.is_fitted(),
                f"{path} already holds a run: choose another directory, or replace it with "
                "--overwrite (in Python, overwrite=True)",
            )
        elif path.is_dir():
            names = [entry.name for entry in path.iterdir() if not entry.name.startswith(".")]
            listing = format_truncated_list(names, 3)
            require(not names, f"{path} holds {listing}, and no run: name a new directory")

    @contextmanager
    def stage_replacement(self) -> Iterator[Path]:
        """Yield a path for a new run, which replaces this one if the block succeeds.

        Other files stay. If the swap is killed, the next process to open the run completes it.
        """
        staging = self.path / _STAGING
        with self._acquire_lock():
            staging.mkdir()
            try:
                yield staging / _WRITING
                (staging / _WRITING).rename(staging / _READY)
            finally:
                self._finish_replacement()

    def copy_to(self, target: Path) -> None:
        target.mkdir(parents=True)
        for path in filter(Path.exists, (self.path / name for name in _ENTRIES)):
            path.copy_into(target)

    @contextmanager
    def _acquire_lock(self) -> Iterator[None]:
        with acquire_lock(self.path / LOCK_FILE, wait=False) as is_acquired:
            require(is_acquired, f"another process is running in {self.path}")
            self._finish_replacement()
            yield

    def _has_results(self) -> bool:
        patterns = ("metrics.json", CLASSIFIER_FILE, f"{MODEL_NAME}/model*")
        return any(any(self.path.glob(pattern)) for pattern in patterns)

    def _is_continued_by(self, identity: Identity, writes_log: bool) -> bool:
        """Return whether the run `identity` is already here. Raise if another has left results."""
        stored = self.read_identity()
        has_results = self._has_results()
        if not stored:
            has_files = (writes_log and self.log.exists()) or (self.path / "config.yaml").exists()
            is_foreign, advice = has_results or has_files, "choose another directory, or delete it"
            require(not is_foreign, f"{self.path} holds a run that is not aptune's: {advice}")
            return False
        differences = describe_differences(stored, identity)
        require(
            not (differences and has_results),
            f"{self.path} holds a run with other settings or data: {differences}. "
            "Choose another output directory, or rerun with --force",
        )
        return not differences

    def _finish_replacement(self) -> None:
        """Move in a complete replacement and delete any other. Every step is idempotent."""
        staging = self.path / _STAGING
        if (staging / _READY).exists():
            _move_entries(reversed(_ENTRIES), self.path, staging)
            (staging / _READY).rename(staging / _MOVING)
        _move_entries(_ENTRIES, staging / _MOVING, self.path)
        if staging.exists():
            shutil.rmtree(staging)

    def _recover_replacement(self) -> Self:
        if any((self.path / _STAGING / state).exists() for state in (_READY, _MOVING)):
            with self._acquire_lock():
                pass
        return self

    def _read_rows(self, name: str) -> list[dict[str, Any]]:
        path = self.path / name
        try:
            return [json.loads(line) for line in read_text(path).splitlines() if line.strip()]
        except ValueError as error:
            raise AptuneError(f"{path} is damaged: {format_error(error)}") from error

    def _write_rows(self, name: str, rows: Iterable[Any]) -> None:
        write_atomically(self.path / name, "".join(json.dumps(row) + "\n" for row in rows))

    def _read_array(self, name: str, row_count: int) -> np.ndarray:
        path = self.path / name
        try:
            array = np.load(path)
        except (ValueError, EOFError) as error:
            raise AptuneError(f"{path} is damaged: {format_error(error)}") from error
        require(len(array) == row_count, f"{path} and predictions.jsonl differ in length")
        return array


def _move_entries(names: Iterable[str], source: Path, target: Path) -> None:
    for name in names:
        if (source / name).exists():
            (source / name).rename(target / name)

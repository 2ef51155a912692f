"""Reading what a run has written."""

import numpy as np

from aptune.runs.directory import RunDirectory


def read_logits(run):
    return np.load(run / "logits.npy")


def read_metrics(run):
    return RunDirectory(run).read_metrics()


def read_files(directory):
    """Return the content of every file under `directory`, by path."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}

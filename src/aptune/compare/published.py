"""Published accuracies for the rows that follow the same protocol."""

import csv
from collections.abc import Iterable
from pathlib import Path
from statistics import harmonic_mean

from aptune.compare.grouping import HARMONIC_MEAN, Row
from aptune.compare.header import OUR_APT_KEY
from aptune.compare.origins import CAVEATS, normalize_name
from aptune.runs.naming import strip_alias_prefix

PUBLISHED_FILE = Path(__file__).with_name("published.tsv")
_PROTOCOLS = {"all": ["fewshot"], "base": ["base"], "new": ["new"], HARMONIC_MEAN: ["base", "new"]}


def add_published(rows: Iterable[Row]) -> None:
    records = {}
    for record in csv.DictReader(PUBLISHED_FILE.read_text("utf-8").splitlines(), delimiter="\t"):
        names = normalize_name(record["method"]), normalize_name(record["dataset"])
        records[record["protocol"], names, record["backbone"], record["shots"]] = record
    for row in rows:
        method, backbone, dataset, shots, _, _, settings = row.experiment
        is_other_apt = method == "APT" and OUR_APT_KEY not in dict(settings)
        if row.trained_on or row.classes not in _PROTOCOLS or CAVEATS & settings or is_other_apt:
            continue
        names = normalize_name(strip_alias_prefix(method)), normalize_name(dataset)
        keys = [(protocol, names, backbone, str(shots)) for protocol in _PROTOCOLS[row.classes]]
        if all(key in records for key in keys):
            row.published = harmonic_mean([float(records[key]["accuracy"]) for key in keys])
            row.citation = "; ".join(dict.fromkeys(records[key]["source"] for key in keys))

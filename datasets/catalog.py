"""Looking up and loading benchmark datasets."""

from pathlib import Path

from aptune.datasets.items import Dataset
from aptune.datasets.sampling import sample_shots, subsample_classes
from aptune.datasets.sources import SPECS
from aptune.datasets.spec import Location, Spec
from aptune.errors import format_truncated_list, make_choice_error, require


def find_spec(name: str) -> Spec | None:
    """Return the dataset with this registered name or config name, ignoring case."""
    return next((s for s in SPECS.values() if name.lower() in (s.name.lower(), s.config)), None)


def get_spec(name: str) -> Spec:
    if spec := find_spec(name):
        return spec
    raise make_choice_error("dataset", name, (spec.config for spec in SPECS.values()))


def load_dataset(
    name: str, root: Path, shots: int = -1, seed: int = 0, classes: str = "all"
) -> Dataset:
    """Read a dataset, sample `shots` per class (all if below 1), then subsample `classes`."""
    spec = get_spec(name)
    dataset = spec.read(Location(spec, root.expanduser().absolute()))
    require(dataset.num_classes, f"the training split of {spec.name} is empty")
    # Class names come from the training split, so a gap would shift every later name.
    labels = {item.label for item in dataset.all_items} | set(range(dataset.num_classes))
    gaps = format_truncated_list([str(label) for label in sorted(labels - set(dataset.lab2cname))])
    require(not gaps, f"{spec.name} has no training image with label {gaps}: labels start at 0")
    if spec.test_only:
        return dataset
    if shots >= 1:
        dataset = sample_shots(dataset, shots, seed)
    return subsample_classes(dataset, classes)

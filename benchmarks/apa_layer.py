"""APA's time per sentence against standard attention, on FewRel's episodes."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from aptune.text import efficiency
from aptune.text.encoded_task import EncodedTask
from aptune.text.encoder import open_encoder
from aptune.text.settings import TextSettings
from aptune.text.tasks import load_task
from aptune.text.training import EpisodeConfig
from support.runner import Target, make_parser, run_benchmark


def measure_layer(arguments: Namespace, scratch: Path) -> Iterator[Target]:
    task, settings = load_task("fewrel", arguments.data), TextSettings()
    encoded = EncodedTask(task, open_encoder(settings.encoder), settings, 5)
    costs = efficiency.measure_efficiency(
        encoded, settings, EpisodeConfig(5, 1, 1), ["standard", "APA"]
    )
    standard, apa = costs.values()
    for key in ("layer_ms", "classifier_ms", "whole_ms"):
        print(f"{key}: {standard[key]:.3f} against {apa[key]:.3f}, {apa[key] / standard[key]:.2f}x")
    ratio = apa["classifier_ms"] / standard["classifier_ms"]
    yield Target("APA / standard attention, without the encoder", ratio, maximum=1.25)


if __name__ == "__main__":
    run_benchmark(measure_layer, make_parser(__doc__))

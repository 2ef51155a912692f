"""One text run, in a run directory with CoOp's log."""

import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, override

import yaml

from aptune.errors import require
from aptune.lifecycle import log
from aptune.lifecycle.run import Run
from aptune.methods.apa import APASettings
from aptune.metrics.assessment import Assessment
from aptune.metrics.calibration import Calibration, UncertaintySettings
from aptune.metrics.predictions import Predictions
from aptune.runs.identity import REVISION_KEY, Identity
from aptune.text import scoring
from aptune.text.augment import ROTATION
from aptune.text.corpus import NO_ITEM, Corpus
from aptune.text.encoded_task import EncodedTask
from aptune.text.model import TextAPA
from aptune.text.settings import TextSettings
from aptune.text.training import EpisodeConfig, build_model, encode_episodes, train_model

#: Increment whenever a code change alters the result of a run with the same settings.
REVISION = 1


@dataclass
class TextRun(Run):
    """Trains and tests one seed. A run `in_study` prints nothing and keeps no checkpoints."""

    data: EncodedTask
    settings: TextSettings
    config: EpisodeConfig
    path: Path
    probes: Sequence[scoring.Probe] = ()
    in_study: bool = False
    force: bool = False

    def __post_init__(self) -> None:
        config_text = yaml.safe_dump(self._config_tree)
        super().__init__(self.path, self.config.seed, config_text, self.data.task.classes)
        self.episodes = self.data.make_episodes("test", *self.config, self.settings.episodes)

    @cached_property
    @override
    def identity(self) -> Identity:
        tree = self._config_tree
        return {
            **tree["TEXT"],
            **tree["TRAINER"]["APA"],
            **self.config._asdict(),
            "the texts' digest": self.data.task.digest,
            "ENCODER": self.data.encoder.digest,
            "probes": [list(probe) for probe in self.probes],
            REVISION_KEY: REVISION,
        }

    @override
    def check_inputs(self) -> None:
        require(
            self.data.task.shares_classes or not self.settings.layer.get("learned"),
            "--learned needs the same classes in training and test, as CoNLL, CNC and AQuA have",
        )
        if self.force or not self.is_finished():
            list(self.episodes)  # sampling checks the class sizes
            self.data.corpus  # noqa: B018 (encoding checks the spans)

    def ensure_finished(self) -> dict[str, Any]:
        """Start, resume or skip the run, and return its metrics."""
        flags = {"output_dir": self.path, "seed": self.seed}
        versions = f"with transformers {self.data.encoder.version}"
        header = log.format_header(flags, _format_like_yacs(self._config_tree), versions, "APA")
        with log.capture_stdout(hidden_prefixes=("",) if self.in_study else ("epoch [",)) as tee:
            self.execute_job(self._train_and_test, tee, header, force=self.force)
        return self.directory.read_metrics() or {}

    def _train_and_test(self) -> None:
        data, settings, task, start_time = self.data, self.settings, self.data.task, time.time()
        model, history = build_model(data, settings, self.config), []
        _print_data_summary(data)
        if data.is_trainable and settings.epochs:
            history = train_model(model, data, self.config, self)
        else:
            too_few = "that needs four classes besides the test classes, two of them for validation"
            log.print_log(f"Nothing is trained: {too_few if settings.epochs else '--epochs is 0'}")
            log.print_log("Finish training")
        probes = {
            p: data.make_episodes("test", p.ways, p.shots, self.seed, p.episodes)
            for p in self.probes
        }
        corpus = encode_episodes(model, data, chain(self.episodes, *probes.values()))
        log.print_log("Evaluate on the *test* set")
        predictions = scoring.predict_episodes(model, corpus, self.episodes, settings.adapt_steps)
        assessment = Assessment(predictions, Calibration(), UncertaintySettings.ece_bins)
        gate = model.layer.compute_branch_weights(model.last_summary).tolist()
        queries = [index for episode in self.episodes for index in episode.query.tolist()]
        metrics = self._compute_task_metrics(model, corpus, predictions, queries)
        log.print_log(log.format_results({**assessment.metrics, **metrics}))
        description = {
            **{"trainer": "APA", "dataset": task.name, "split": "test", **self.config._asdict()},
            **{"backbone": settings.encoder, "weights": data.encoder.digest},
            **{"split_digest": task.digest, "classnames": task.classes, **metrics},
            "parameters": sum(parameter.numel() for parameter in model.parameters()),
            **{"gate": gate, "history": history},
            "probes": [scoring.run_probe(model, corpus, *pair) for pair in probes.items()],
        }
        log.print_log(f"Elapsed: {log.format_duration(time.time() - start_time)}")
        item_counts = (corpus.labels[queries] != NO_ITEM).sum(1).tolist()
        locations = [Path(task.examples[index].location).name for index in queries]
        paths = [location for location, count in zip(locations, item_counts) for _ in range(count)]
        self.directory.write_results(description, paths, assessment, [])
        if self.in_study:
            shutil.rmtree(self.checkpoints.directory, ignore_errors=True)

    def _compute_task_metrics(
        self, model: TextAPA, corpus: Corpus, predictions: Predictions, queries: list[int]
    ) -> dict[str, float]:
        """Return the baselines' accuracy, and the metrics that only some tasks have."""
        data, task, episodes, metrics = self.data, self.data.task, self.episodes, {}
        if data.rotation_offset and (predictions.logits > scoring.ABSENT_LOGIT).all():
            shifted = replace(episodes, query_offset=data.rotation_offset)
            rotated = scoring.predict_episodes(model, corpus, shifted, self.settings.adapt_steps)
            expected = (predictions.predicted + ROTATION) % len(task.classes)
            metrics["consistency"] = 100 * float((rotated.predicted == expected).mean())
        if model.top is not None:  # the baseline reads the pretrained top layers
            model = build_model(data, self.settings, self.config)
            corpus = encode_episodes(model, data, episodes)
        baseline = scoring.predict_episodes(model, corpus, episodes, is_baseline=True)
        metrics |= {"untrained": scoring.compute_accuracy(baseline), "chance": 100 / episodes.ways}
        if task.is_tagged:
            metrics["chance"] = 100 * float((predictions.labels == 0).mean())  # always O
            for prefix, source in (("", predictions), ("untrained_", baseline)):
                tags = [task.classes[label] for label in source.predicted]
                scores = scoring.compute_entity_metrics([task.examples[i] for i in queries], tags)
                metrics |= {prefix + name: value for name, value in scores.items()}
        return metrics

    @cached_property
    def _config_tree(self) -> dict[str, Any]:
        """The settings, under CoOp's keys where it has them, for `aptune compare`."""
        text, (ways, shots, seed) = asdict(self.settings), self.config
        layer = asdict(APASettings(**text.pop("layer")))
        return {
            "DATASET": {"NAME": f"{self.data.task.name}-{ways}way", "NUM_SHOTS": shots},
            "MODEL": {"BACKBONE": {"NAME": text.pop("encoder")}},
            "OUTPUT_DIR": str(self.path),
            "SEED": seed,
            "TEXT": {key.upper(): value for key, value in text.items()},
            "TRAINER": {"APA": {key.upper(): value for key, value in layer.items()}, "NAME": "APA"},
        }


def _format_like_yacs(config: Mapping[str, Any], indent: str = "") -> str:
    return "\n".join(
        f"{indent}{key}:\n{_format_like_yacs(value, indent + '  ')}"
        if isinstance(value, dict)
        else f"{indent}{key}: {value}"
        for key, value in sorted(config.items())
    )


def _print_data_summary(data: EncodedTask) -> None:
    for name, indices in reversed(data.splits.items()):
        class_count = len(data.task.list_classes(indices))
        log.print_log(f"{name}: {len(indices):,} sentences of {class_count:,} classes")
    if count := int((data.corpus.lengths == data.encoder.max_tokens).sum()):
        log.print_log(f"{count:,} texts are truncated to {data.encoder.max_tokens} tokens")
    if data.settings.synonyms or data.settings.translator:
        log.print_log(f"{sum(map(len, data.copies.values())):,} augmented copies")
    if data.settings.describe and not data.descriptions:
        log.print_log("No descriptions are used: some labels have neither one nor a name in words")

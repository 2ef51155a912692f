"""The benchmark protocols, for any trainer, in CoOp's output directories."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import harmonic_mean

from aptune import configs
from aptune.configs.merging import parse_pairs
from aptune.datasets import custom
from aptune.datasets.sampling import count_base_classes
from aptune.errors import require
from aptune.experiments import jobs
from aptune.experiments.jobs import Job
from aptune.experiments.loading import restore_run
from aptune.experiments.ood import OODDataset, evaluate_ood
from aptune.methods import Method
from aptune.metrics.assessment import VARIANTS
from aptune.metrics.predictions import Predictions
from aptune.runs.directory import MODEL_NAME, RunDirectory
from aptune.runs.identity import REVISION_KEY, get_revision
from aptune.runs.naming import format_config_label
from aptune.runs.summary import Metrics
from aptune.trainers.config import complete_config

# A test may set these without the model having been trained with them.
_TEST_TIME_KEYS = (".PREC", "APTUNE.PRECISION", "APTUNE.TEMPLATE")
_COOP_TAGS = {"nctx": "N_CTX", "csc": "CSC", "ctp": "CLASS_TOKEN_POSITION"}


@dataclass(frozen=True)
class Benchmark:
    """One trainer and config on one dataset. `source` is the dataset that `transfer` trains on.

    A protocol consists of stages, each one run: `fewshot`, `evaluation`, `train_base`,
    `test_new`, `test_all` and `test_base`.
    """

    dataset: str
    shots: int
    trainer: str
    data: str
    output: Path
    config: str = ""
    backbone: str = ""
    opts: Sequence[str] = ()
    source: str = "imagenet"
    host: Path | None = None
    ood_dataset: OODDataset = OODDataset("caltech101")  # noqa: RUF009 (it is frozen)
    force: bool = False

    def run_protocol(self, protocol: str, seed: int) -> Metrics:
        return getattr(self, f"run_{protocol}")(seed)

    def run_fewshot(self, seed: int) -> Metrics:
        return _read_accuracy(self._run_job(self.build_job("fewshot", seed)))

    def run_calibration(self, seed: int) -> Metrics:
        metrics = self._run_job(self.build_job("fewshot", seed)).read_metrics() or {}
        names = ("accuracy", *(f"{prefix}ece" for prefix in VARIANTS))
        return {name: metrics[name] for name in names if name in metrics}

    def run_ood(self, seed: int) -> Metrics:
        self.ood_dataset.select_items(self._changed_job.build_config())  # fail before training
        path = self._run_job(self.build_job("fewshot", seed)).path
        result = evaluate_ood(restore_run(path, self.data, {}), self.ood_dataset)
        return {f"{name}_auroc": metrics["auroc"] for name, metrics in result["figures"].items()}

    def run_transfer(self, seed: int) -> Metrics:
        """Test the few-shot model of `source` on `dataset`: cross-dataset and domain shift."""
        if not self.learns:
            return self.run_fewshot(seed)
        source, job = self.source_benchmark, self.build_job("evaluation", seed)
        model = source.find_trained("fewshot", seed).get_directory("fewshot", seed)
        return _read_accuracy(source._evaluate_model(job, model, f"train on {self.source} first"))

    def run_base2new_train(self, seed: int) -> Metrics:
        return _read_accuracy(self._run_job(self.build_job("train_base", seed)), "base")

    def run_base2new_test(self, seed: int) -> Metrics:
        model = self.find_trained("train_base", seed).get_directory("train_base", seed)

        def evaluate_classes(subset: str) -> RunDirectory:
            job = self.build_job(f"test_{subset}", seed)
            return self._evaluate_model(job, model, "train on the base classes first")

        new_run, together = evaluate_classes("new"), evaluate_classes("all").read_predictions()
        require(
            len(new_run.read_predictions().labels) < len(together.labels),
            f"{self.dataset} is not divided into base and new classes",
        )
        # A foreign checkpoint, or one tested with other settings, has no base result yet.
        base_run = RunDirectory(model)
        if model != self.get_directory("train_base", seed) or not base_run.read_metrics():
            base_run = evaluate_classes("base")
        metrics = {**_read_accuracy(base_run, "base"), **_read_accuracy(new_run, "new")}
        metrics["harmonic_mean"] = harmonic_mean(metrics.values())
        return {**metrics, **_compute_joint_accuracy(together)}

    def run_base2new(self, seed: int) -> Metrics:
        self.run_base2new_train(seed)
        return self.run_base2new_test(seed)

    def build_job(self, stage: str, seed: int) -> Job:
        """Return the job of `stage`. That of a test still lacks its model."""
        directory = self.get_directory(stage, seed)
        if stage == "evaluation":
            job = self.source_benchmark._make_job(directory, seed, shots=-1)
            return replace(job, dataset_config_file=self._default_job.dataset_config_file)
        if stage == "fewshot" and not self.learns:
            return self._make_job(directory, -1, shots=-1)
        return self._make_job(directory, seed, self.shots, classes=stage.partition("_")[2])

    def get_directory(self, stage: str, seed: int) -> Path:
        """Return the run directory. It is tagged with the revision if another has CoOp's name."""
        experiment = self._get_experiment_directory(stage, "")
        if self._method.revision > 1:
            tagged = self._get_experiment_directory(stage, f"_revision-{self.revision}")
            if tagged.exists() or _read_revisions(experiment).keys() - {self.revision}:
                experiment = tagged
        is_seedless = stage == "fewshot" and not self.learns
        return experiment if is_seedless else experiment / f"seed{seed}"

    def get_report_directory(self, protocol: str) -> Path:
        names = (protocol, self._dataset_name, self._trainer_name, self._format_label())
        return self.output.joinpath("reports", *names)

    def select_revision(self, protocol: str) -> Benchmark:
        """Return this benchmark under the revision of the method that `protocol` should run.

        That is the latest, unless only an earlier one has runs to test or to finish.
        """
        if self._method.revision == 1 or self.force or REVISION_KEY in self.opts:
            return self
        stage = "train_base" if protocol.startswith("base2new") else "fewshot"
        for revision in range(self._method.revision, 0, -1):
            pinned = replace(self, opts=[*self.opts, REVISION_KEY, str(revision)])
            trained = pinned.source_benchmark if protocol == "transfer" else pinned
            path = trained.get_directory(stage, 0)
            if runs := _read_revisions(path.parent if self.learns else path).get(revision):
                only_tests = protocol in ("transfer", "base2new_test")
                return pinned if only_tests or not all(r.is_fitted() for r in runs) else self
        return self

    def find_trained(self, stage: str, seed: int) -> Benchmark:
        """Return the benchmark whose model a test loads: this, or one without test-time keys."""
        pairs = parse_pairs(self.opts).items()
        opts = [part for pair in pairs if not pair[0].endswith(_TEST_TIME_KEYS) for part in pair]
        is_own = len(opts) == 2 * len(pairs) or self.get_directory(stage, seed).is_dir()
        return self if is_own else replace(self, opts=opts)

    def select_seeds(self, seeds: Sequence[int]) -> Sequence[int]:
        """Return `seeds`, or only the first for a zero-shot method, which is deterministic."""
        return seeds if self.learns else seeds[:1]

    @cached_property
    def source_benchmark(self) -> Benchmark:
        return replace(self, dataset=self.source)

    @property
    def learns(self) -> bool:
        return self._method.learns

    @cached_property
    def revision(self) -> int:
        job = Job(trainer=self._trainer_name, opts=self.opts)
        return job.build_config().APTUNE.REVISION or self._method.revision

    @cached_property
    def _trainer_name(self) -> str:
        return jobs.resolve_trainer_name(self.trainer)

    @cached_property
    def _method(self) -> type[Method]:
        return jobs.get_method_class(self._trainer_name)

    @cached_property
    def _dataset_name(self) -> str:
        path = configs.find_dataset_source(self.dataset, self.host)
        is_custom = not configs.is_config(path)
        return custom.derive_name(custom.make_absolute(path)) if is_custom else path.stem

    @cached_property
    def _default_job(self) -> Job:
        """The job without the user's changes."""
        trainer = jobs.get_trainer_class(self._trainer_name)
        # A host's baselines are ours, so their configs apply; a host's own APT is another method.
        name = self._trainer_name if trainer.method == "APT" else trainer.method
        host_configs = self.host and self.host / "configs" / "trainers" / name
        shots = 1 if self._dataset_name == "imagenet" else self.shots  # CoOp's shortest schedule
        job = Job(
            root=self.data,
            trainer=self._trainer_name,
            dataset_config_file=str(configs.find_dataset_source(self.dataset, self.host)),
            config_file=str(jobs.find_config(self._trainer_name, self.config, shots, host_configs)),
        ).add_values({REVISION_KEY: self.revision})
        # A run's own config.yaml sets both, and would put another run under this one's name.
        cfg, expected = job.build_config(), replace(job, config_file="").build_config()
        require(
            cfg.DATASET.NAME == expected.DATASET.NAME and not cfg.RESUME,
            f"{job.config_file} sets another DATASET.NAME, or RESUME: take that out of it",
        )
        return job

    @cached_property
    def _changed_job(self) -> Job:
        job = replace(self._default_job, backbone=self.backbone, opts=self.opts)
        return job.add_values({REVISION_KEY: self.revision})

    @cached_property
    def _changes(self) -> dict[str, object]:
        return self._changed_job.compare_config(self._default_job)

    def _format_label(self, excluded_keys: Sequence[str] = ()) -> str:
        changes = {key: value for key, value in self._changes.items() if key not in excluded_keys}
        return format_config_label(Path(self._default_job.config_file).stem, changes)

    def _get_experiment_directory(self, stage: str, tag: str) -> Path:
        """Return the directory of all seeds of `stage`, with `tag` after the config's label."""
        dataset, trainer, label = self._dataset_name, self._trainer_name, self._format_label() + tag
        if stage == "fewshot" and self.learns:
            return self.output / dataset / self._format_run_name(tag)
        if stage == "fewshot":
            return self.output / trainer / label / dataset
        if stage == "evaluation":
            source = self.source_benchmark
            suffix = "" if source._dataset_name == "imagenet" else f"_{source._dataset_name}"
            return self.output / f"{stage}{suffix}" / source._format_run_name(tag) / dataset
        return self.output / "base2new" / stage / dataset / f"shots_{self.shots}" / trainer / label

    def _format_run_name(self, tag: str) -> Path:
        if self._method.name != "CoOp":
            return Path(self._trainer_name, f"{self._format_label()}{tag}_{self.shots}shots")
        label = self._format_label([f"TRAINER.COOP.{key}" for key in _COOP_TAGS.values()])
        node = self._changed_job.build_config().TRAINER.COOP
        context = "_".join(f"{short}{node[key]}" for short, key in _COOP_TAGS.items())
        return Path(self._trainer_name, f"{label}{tag}_{self.shots}shots", context)

    def _make_job(self, directory: Path, seed: int, shots: int, classes: str = "") -> Job:
        values: dict[str, object] = {"DATASET.NUM_SHOTS": shots}
        if classes:
            key = "DATASET.SUBSAMPLE_CLASSES"
            require(key not in self.opts, f"base-to-new sets {key} itself")
            values[key] = classes
        return replace(self._changed_job, output_dir=str(directory), seed=seed).add_values(values)

    def _run_job(self, job: Job) -> RunDirectory:
        return jobs.run_job(job, is_brief=True, force=self.force)

    def _evaluate_model(self, job: Job, model: Path, advice: str) -> RunDirectory:
        cfg = job.build_config()
        if cfg.APTUNE.COVERAGE and not (self.learns and cfg.DATASET.SUBSAMPLE_CLASSES == "base"):
            print("This test gets no conformal sets: no val image of its kind may be read")
            job = job.add_values({"APTUNE.COVERAGE": 0})
        if not self.learns:
            return self._run_job(replace(job, eval_only=True))
        require((model / MODEL_NAME).is_dir(), f"there is no trained model in {model}: {advice}")
        training_job = self._make_job(model, job.seed, self.shots)
        cfg = complete_config(training_job.build_config(), self._method)
        # The epoch is explicit, since a foreign best model may have been chosen on test data.
        epoch = cfg.OPTIM.MAX_EPOCH if cfg.TEST.FINAL_MODEL == "last_step" else None
        return self._run_job(replace(job, eval_only=True, model_dir=str(model), load_epoch=epoch))


def _read_revisions(experiment: Path) -> dict[int, list[RunDirectory]]:
    """Return the runs in the directory `experiment`, by revision."""
    runs: dict[int, list[RunDirectory]] = {}
    for run in map(RunDirectory, (experiment, *experiment.glob("seed*"))):
        if identity := run.read_identity():
            runs.setdefault(get_revision(identity), []).append(run)
    return runs


def _read_accuracy(directory: RunDirectory, name: str = "accuracy") -> Metrics:
    metrics = directory.read_metrics()
    return {name: metrics["accuracy"]} if metrics else {}


def _compute_joint_accuracy(predictions: Predictions) -> Metrics:
    """Return the accuracy on all, base and new images when all classes compete."""
    is_base = predictions.labels < count_base_classes(predictions.logits.shape[1])
    hits = predictions.is_correct
    subsets = {"together": hits, "together_base": hits[is_base], "together_new": hits[~is_base]}
    return {name: 100 * float(subset.mean()) for name, subset in subsets.items()}

"""A job is one run of an experiment. Its outcome is stored under a fingerprint of its inputs."""

from __future__ import annotations

import io
import json
import os
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from importlib.metadata import version
from itertools import accumulate
from pathlib import Path
from platform import python_version
from typing import Any, NamedTuple, Self

import numpy as np
from recbole.config import Config

from recbole_spectral.config.options import MetricKey, get_report_k
from recbole_spectral.config.train_mode import remove_implicit_keys
from recbole_spectral.config.values import is_full_ranking
from recbole_spectral.evaluation.results import Metrics
from recbole_spectral.experiments.execution.custom_code import CustomCode
from recbole_spectral.experiments.pipeline import Curve
from recbole_spectral.experiments.results import RunResult
from recbole_spectral.io.atomic_writes import write_file
from recbole_spectral.io.fingerprint import compute_fingerprint, compute_package_fingerprint
from recbole_spectral.io.schema import SCHEMA_FILE_NAME
from recbole_spectral.recbole_plugin.config.building import serialize_config
from recbole_spectral.recbole_plugin.config.unused_keys import is_other_model_key
from recbole_spectral.recbole_plugin.data.fingerprints import (
    compute_split_fingerprint,
    list_dataset_files,
)
from recbole_spectral.recbole_plugin.evaluation.metrics import get_metric_sign
from recbole_spectral.version import __version__

# These keys do not change a result. The content under `data_path` has its own fingerprint.
_KEYS_WITHOUT_EFFECT = {
    "show_progress",
    "state",
    "wandb_project",
    "loss_decimal_place",
    "data_path",
    "save_dataset",
    "dataset_save_path",
    "save_dataloaders",
    "dataloaders_save_path",
}
TRAINING_KEY_LENGTH = 14  # The number of hexadecimal digits of `Job.training_key`.
_RESULT_FIELDS = {  # Maps a key in the JSON of a stored outcome to its field of RunResult.
    "valid": "best_valid_result",
    "test": "test_result",
    "chosen": "chosen",
    "gains": "gains",
    "scoring": "scoring",
    "train_mode": "train_mode",
    "novelty": "novelty",
    "segments": "segments",
}


@cache
def get_library_versions() -> dict[str, str]:
    """Return the versions that identify a result, and the fingerprint of this package's source.

    A local version suffix such as "+cpu" is dropped, so that a CPU client can use GPU workers.
    """
    names = "recbole", "torch", "numpy", "scipy", "pandas"
    return {
        "recbole-spectral": __version__,
        "source": compute_package_fingerprint()[:12],
        "python": python_version(),
        **{name: version(name).partition("+")[0] for name in names},
    }


def compute_best_scores(curve: Curve, metric_sign: int) -> dict[int, float]:
    """Return the running maximum of `metric_sign * score`, by epoch."""
    best_scores = accumulate((metric_sign * score for _, score in curve), max)
    return {epoch: best for (epoch, _), best in zip(curve, best_scores, strict=True)}


def _list_metric_keys(names: Iterable[str], topk: Sequence[int]) -> list[str]:
    """Return each possible result key of the metrics: "name", and "name@K" for each K."""
    return [str(MetricKey(name, k)) for name in names for k in (None, *topk)]


@dataclass(frozen=True)
class Job:
    """Everything that a worker needs to execute one run.

    Attributes:
        label: The model's label in the results.
        settings: The serialized config.
        split_fingerprint: The fingerprint of the dataset and its split.
        file_fingerprint: The fingerprint of the other files that the model may read.
        custom_code: The user-defined model and metrics.
        process_settings: The keys that configure a process, which `settings` does not contain.
        dataset: The dataset's label in the results.
        versions: The library versions that the worker must have.
        splits: The splits to evaluate.
        keeps_checkpoint: Whether the checkpoint outlives the run.
        parameters: The values of the swept or searched keys.
        entry_settings: The keys of the model's plan entry and the tuned keys, for the report.
        tuned_settings: The values that `compare --tune` selected.
        pruning_thresholds: By epoch, the score that a trial must have reached to continue. None
            unless the job is a trial that Optuna has proposed.
        inner_grid: Values of `rank` and `beta_tilde`. The worker runs the combination with the best
            `valid_metric`, and returns it in `RunResult.chosen`.
        popularity_groups: The argument of `assign_popularity_groups`.
    """

    label: str
    settings: dict[str, Any]
    split_fingerprint: str
    file_fingerprint: str
    custom_code: CustomCode
    process_settings: dict[str, Any]
    dataset: str
    versions: dict[str, str] = field(default_factory=get_library_versions)
    splits: tuple[str, ...] = ("valid", "test")
    keeps_checkpoint: bool = False
    parameters: dict[str, Any] = field(default_factory=dict)
    entry_settings: dict[str, Any] = field(default_factory=dict)
    tuned_settings: dict[str, Any] = field(default_factory=dict)
    pruning_thresholds: dict[int, float] | None = None
    inner_grid: dict[str, list[Any]] = field(default_factory=dict)
    popularity_groups: Sequence[float] = ()

    @classmethod
    def from_config(cls, label: str, config: Config, dataset: str = "", **job_fields: Any) -> Self:
        """Create a job. `dataset` defaults to the dataset's name."""
        settings = {
            key: value
            for key, value in serialize_config(config).items()
            if not is_other_model_key(key, config)
        }
        custom_code = CustomCode.from_config(config)
        # A string value may be the path of a file that the model reads. Unlike `Path.is_file`
        # before Python 3.14, `os.path.isfile` does not raise for a string that is too long.
        files = {
            key: Path(value)
            for key, value in settings.items()
            if key not in _KEYS_WITHOUT_EFFECT and isinstance(value, str) and os.path.isfile(value)  # noqa: PTH113
        }
        if custom_code.model or custom_code.metrics:  # Such code may read any file of the dataset.
            files |= {path.name: path for path in list_dataset_files(config)}
        schema_path = Path(config["data_path"], SCHEMA_FILE_NAME)
        if job_fields.get("keeps_checkpoint") and schema_path.is_file():
            files[schema_path.name] = schema_path  # The checkpoint stores the schema.
        return cls(
            label,
            settings,
            split_fingerprint=compute_split_fingerprint(config),
            file_fingerprint=compute_fingerprint(files),
            custom_code=custom_code,
            process_settings={key: config[key] for key in ("gpu_id", "trust_pickle", "log_wandb")},
            dataset=dataset or config["dataset"],
            **job_fields,
        )

    @property
    def sets_mask_history(self) -> bool:
        """Whether `mask_history` is set, as it is for a sequential model among general ones."""
        return self.settings["mask_history"] is not None

    @cached_property
    def training_key(self) -> str:
        """The fingerprint of all inputs except the metrics that are only reported.

        Jobs with the same value fit the same model, and differ at most in `metrics` and `topk`.
        """
        ignored_keys = {*_KEYS_WITHOUT_EFFECT, "metrics", "topk"}
        if is_full_ranking(self.settings):
            ignored_keys.add("eval_batch_size")
        if not self.keeps_checkpoint:
            ignored_keys.add("checkpoint_dir")
        valid_metric = MetricKey.parse(self.settings["valid_metric"])
        settings = remove_implicit_keys(self.settings)
        settings = {key: value for key, value in settings.items() if key not in ignored_keys}
        fingerprint = compute_fingerprint(
            settings | {"valid_metric": valid_metric},
            get_report_k(self.settings) if self.settings["topk"] else None,
            self.split_fingerprint,
            self.file_fingerprint,
            self.custom_code.model_fingerprint,
            self.custom_code.metric_fingerprints.get(valid_metric.name),
            self.versions,
            self.splits,
            self.keeps_checkpoint,
            self.pruning_thresholds is None,
            self.inner_grid,
            list(self.popularity_groups),
        )
        return fingerprint[:TRAINING_KEY_LENGTH]

    @cached_property
    def key(self) -> str:
        """The ID of the run: `training_key`, followed by a fingerprint of the reported metrics."""
        metrics = list(self.custom_code.metric_fingerprints.items())
        return self.training_key + compute_fingerprint(metrics, self.settings["topk"])[:6]

    def select_metrics(self, outcome: JobOutcome) -> JobOutcome | None:
        """Return a copy of `outcome` with only this job's metrics, or None if it lacks any of them.

        `outcome` must belong to a job with the same `training_key`.
        """
        metrics = self.custom_code.metric_fingerprints
        topk = list(self.settings["topk"] or ())
        if not (metrics.items() <= outcome.metrics.items() and set(topk) <= set(outcome.topk)):
            return None
        stored_keys = list(outcome.result.test_result or outcome.valid or ())
        known_keys = _list_metric_keys(outcome.metrics, outcome.topk)
        # A custom metric may return any result key, which cannot be attributed to a metric or a K.
        if not set(stored_keys) <= set(known_keys):
            return None
        keys = _list_metric_keys(metrics, topk)

        def select_keys(values: Any) -> Any:
            return values and {key: values[key] for key in ("user", *keys) if key in values}

        result = replace(
            outcome.result,
            best_valid_result=select_keys(outcome.valid),
            test_result=select_keys(outcome.result.test_result),
        )
        return replace(
            outcome,
            result=result,
            per_user=select_keys(outcome.per_user),
            metrics=metrics,
            topk=topk,
        )

    def should_prune(self, curve: Curve) -> bool:
        """Return whether the best score so far was ever worse than its epoch's threshold."""
        sign = get_metric_sign(self.settings["valid_metric"])
        thresholds = self.pruning_thresholds or {}
        return any(
            epoch in thresholds and best_score < sign * thresholds[epoch]
            for epoch, best_score in compute_best_scores(curve, sign).items()
        )

    def can_reuse_outcome(self, outcome: JobOutcome) -> bool:
        """Return whether the stored `outcome` can replace running this job.

        It cannot if this job's thresholds would prune it at another point, or if its local
        checkpoint file has been deleted.
        """
        if (
            self.should_prune(outcome.curve[:-1])
            or self.should_prune(outcome.curve) != outcome.pruned
        ):
            return False
        checkpoint = outcome.result.checkpoint
        return not checkpoint or outcome.elsewhere or Path(checkpoint).is_file()

    @property
    def setting_name(self) -> str:
        """The label and the parameters, such as "PSGE rank=20"."""
        return self.label + "".join(f" {key}={value}" for key, value in self.parameters.items())

    def __str__(self) -> str:
        return f"{self.setting_name}, seed {self.settings['seed']}"


@dataclass
class JobOutcome:
    """A job's `RunResult`, with what an experiment records about its execution.

    Attributes:
        result: Empty if the job failed. After `load`, it has only the fields that reports read.
        error: The message of a failure.
        traceback: The traceback of a failure.
        fit_seconds: The time for building and fitting the model. Like the next two fields, it is
            divided by the number of jobs that shared the fit.
        eval_seconds: The time for evaluating the test split, or else the validation split.
        seconds: The total time.
        peak_memory_mb: The peak memory of the process.
        elsewhere: Whether the checkpoint is on a cluster's disk, which this machine cannot read.
        sizes: The numbers of users, of items, and of each split's rows.
        warnings: The messages that were logged.
        pruned: Whether tuning stopped the training.
        curve: The (epoch, score) of each validation.
        is_deterministic: Whether the seed affects the result only through the split.
        groups: The test metrics by item popularity and by user activity.
        has_default_groups: Whether the job's `popularity_groups` is empty.
        response: The model's spectral response curves.
        metrics: The fingerprint of each metric's code, by name.
        topk: The values of K.
        test_fingerprint: The fingerprint of the test data.
        per_user: An array of user indices under "user", and an array of the corresponding values
            under the key of each test metric.
    """

    result: RunResult = field(default_factory=RunResult)
    error: str | None = None
    traceback: str | None = None
    fit_seconds: float = 0.0
    eval_seconds: float = 0.0
    seconds: float = 0.0
    peak_memory_mb: float = 0.0
    elsewhere: bool = False
    sizes: dict[str, int] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    pruned: bool = False
    curve: Curve = field(default_factory=list)
    is_deterministic: bool = False
    groups: dict[str, list[float]] = field(default_factory=dict)
    has_default_groups: bool = True
    response: dict[str, list[float]] = field(default_factory=dict)
    metrics: dict[str, str] = field(default_factory=dict)
    topk: list[int] = field(default_factory=list)
    test_fingerprint: str | None = None
    per_user: Mapping[str, np.ndarray] = field(default_factory=dict)

    @property
    def valid(self) -> Metrics | None:
        """The validation metrics, which tuning optimizes."""
        return self.result.best_valid_result

    def save(self, path: Path) -> None:
        """Write an .npz file with the arrays of `per_user`, and all else as one JSON object."""
        values = {
            attribute.name: getattr(self, attribute.name)
            for attribute in fields(self)
            if attribute.name not in ("result", "per_user")
        }
        values |= {key: getattr(self.result, name) for key, name in _RESULT_FIELDS.items()}
        values |= {
            "checkpoint": self.result.checkpoint or None,
            "protocol": self.result.protocol_counts,
        }
        file = io.BytesIO()
        np.savez(file, outcome=json.dumps(values), **self.per_user)  # type: ignore[arg-type]
        write_file(path, file.getvalue())

    @classmethod
    def load(cls, path: Path) -> JobOutcome | None:
        """Return None if the file is missing or unreadable, so that the job runs again."""
        try:
            arrays = dict(np.load(io.BytesIO(path.read_bytes())))
            values = json.loads(arrays.pop("outcome").item())
            last_split = "test" if values["test"] else "valid"
            result = RunResult(
                checkpoint=values.pop("checkpoint") or "",
                protocol={last_split: values.pop("protocol", None)},
                **{name: values.pop(key) for key, name in _RESULT_FIELDS.items() if key in values},
            )
            return cls(result, **values, per_user=arrays)
        except (OSError, ValueError, EOFError, KeyError, TypeError, zipfile.BadZipFile):
            return None


class FinishedJob(NamedTuple):
    """A job with its outcome, which may be a failure."""

    job: Job
    outcome: JobOutcome

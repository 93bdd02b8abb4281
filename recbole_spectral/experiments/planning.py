"""Create validated, mutually comparable jobs from the entries of a plan."""

import logging
import math
from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import product
from typing import Any

import scipy.sparse as sp
from recbole.config import Config
from recbole.utils import ModelType

from recbole_spectral.config.keys import PROCESS_KEYS, get_root_key, merge_settings
from recbole_spectral.config.options import MetricKey
from recbole_spectral.config.train_mode import (
    EXPLICIT_KEYS,
    MINI_BATCH,
    MINI_BATCH_KEYS,
    is_full_batch,
)
from recbole_spectral.config.values import Settings, is_full_ranking, overlay_settings
from recbole_spectral.errors import SpectralError
from recbole_spectral.evaluation.protocol import GroundTruth
from recbole_spectral.experiments.execution import worker
from recbole_spectral.experiments.execution.jobs import Job
from recbole_spectral.experiments.plans import MAX_RUNS, PlanEntry
from recbole_spectral.recbole_plugin.config import unused_keys
from recbole_spectral.recbole_plugin.config.building import build_config
from recbole_spectral.recbole_plugin.data.atomic_files import require_dataset_files
from recbole_spectral.recbole_plugin.data.fingerprints import DATASET_KEYS
from recbole_spectral.recbole_plugin.evaluation.metrics import format_metric_label

logger = logging.getLogger(__name__)
# Two runs are comparable if they have the same split and agree on these keys.
_COMPARISON_KEYS = ("metrics", "topk", "refit")
# For these keys, the experiment's shared settings take precedence over an entry's config files.
_EXPERIMENT_KEYS = {
    *_COMPARISON_KEYS,
    *DATASET_KEYS,
    *PROCESS_KEYS,
    "dataset",
    "data_path",
    "eval_args",
}
_LEAVE_ONE_OUT = {"order": "TO", "group_by": "user", "split": {"LS": "valid_and_test"}}
_GROUND_TRUTH_HINT = (
    "use eval_args {order: TO, split: {LS: valid_and_test}} with mode full, on a single file "
    "with at least three rows per user (user_inter_num_interval '[3,inf)')"
)
# The values to try for each config key. An empty sequence stands for a continuous range.
type Grid = Mapping[str, Sequence[Any]]


def merge_entry_settings(entry: PlanEntry, shared_settings: Settings) -> Settings:
    """Merge the settings of an entry with those that the experiment passes to every run.

    In ascending precedence: the shared settings, the entry's config files, the shared keys that
    keep the runs comparable, and the entry's keys.
    """
    experiment_settings = {
        key: value
        for key, value in shared_settings.items()
        if get_root_key(key) in _EXPERIMENT_KEYS
    }
    return overlay_settings(
        shared_settings, entry.file_settings, experiment_settings, entry.settings
    )


def build_entry_config(
    entry: PlanEntry,
    shared_settings: Settings,
    seed: int | None = None,
    parameters: Settings | None = None,
) -> Config:
    """Build the config of one run of an entry.

    Args:
        entry: The model.
        shared_settings: The settings that the experiment passes to every run.
        seed: If set, it overrides the key `seed`.
        parameters: The values of the swept keys.

    Raises:
        SpectralError: If the config is invalid, or a key of `entry` or `parameters` has no effect.
    """
    parameters = parameters or {}
    settings = overlay_settings(
        merge_entry_settings(entry, shared_settings),
        parameters,
        {} if seed is None else {"seed": seed},
    )
    try:
        settings |= select_search_mode(settings, parameters)
        config = build_job_config(settings)
        if is_full_ranking(config.final_config_dict):  # Add the metric Nov for the figures.
            config = build_job_config(settings, MetricKey("nov"))
        entry_keys = [key for key in unused_keys.list_changed_keys(config) if key in entry.settings]
        unused_keys.create_run_validator(config).validate([*parameters, *entry_keys])
    except SpectralError as error:
        raise SpectralError(f"{entry.label}: {error}") from error
    return config


def select_search_mode(settings: Settings, varied_keys: Iterable[str]) -> Settings:
    """Return `train_mode: mini_batch` if a graph model's search varies a key of that mode.

    Otherwise the run with that key's default value would be the only one in full-batch mode. The
    result is empty for all other searches, and if `train_mode` is explicit.
    """
    sampling_keys = ("train_neg_sample_args.sample_num", "train_neg_sample_args.dynamic")
    if not any(key in sampling_keys or get_root_key(key) in MINI_BATCH_KEYS for key in varied_keys):
        return {}
    values = build_job_config(settings).final_config_dict
    is_default_mode = is_full_batch(values) and "train_mode" not in values[EXPLICIT_KEYS]
    return {"train_mode": MINI_BATCH} if is_default_mode else {}


def warn_unused_keys(
    shared_settings: Settings, runs: Sequence[tuple[Config, Container[str]]]
) -> None:
    """Log a warning for each key of `shared_settings` that no run uses.

    Args:
        shared_settings: The settings that the experiment passes to every run.
        runs: Each run's config, and the keys for which the run overrides the shared value.
    """
    changed_keys = {key for config, _ in runs for key in unused_keys.list_changed_keys(config)}
    unused = [key for key in shared_settings if key in changed_keys]
    # These keys never have an effect, because an experiment caches each split in memory.
    cache_keys = ("save_dataset", "save_dataloaders")
    for config, overrides in runs:
        validator = unused_keys.create_run_validator(config)
        unused = [
            key
            for key in unused
            if key in cache_keys or key in overrides or validator.explain_unused(key)
        ]
    for key in unused:
        logger.warning("no run of this experiment uses %s; the key is ignored", key)


def build_job_config(settings: Settings, *required_metrics: MetricKey) -> Config:
    """Build the config of a job, extending `metrics` and `topk` to include `required_metrics`."""
    config = build_config(settings, is_shared=True)
    require_dataset_files(config)
    metrics = list(config["metrics"])
    topk = list(config["topk"])
    for name, k in required_metrics:
        if name not in map(str.lower, metrics):
            metrics.append(format_metric_label(name))
        if k and k not in topk:
            topk.append(k)
    if metrics == config["metrics"] and topk == config["topk"]:
        return config
    return build_config(settings | {"metrics": metrics, "topk": topk}, is_shared=True)


def require_comparable(jobs: Sequence[Job]) -> None:
    """Raise SpectralError unless all jobs of a seed have the same split, metrics and `refit`.

    Jobs that set `mask_history` are sequential, so their splits are only compared with each other.
    `align_ground_truth` checks them against the general models.
    """
    first_jobs: dict[int, Job] = {}
    fingerprints: dict[tuple[int, bool], str] = {}
    for job in jobs:
        seed = job.settings["seed"]
        first_job = first_jobs.setdefault(seed, job)
        fingerprint = fingerprints.setdefault((seed, job.sets_mask_history), job.split_fingerprint)
        differing_keys = [
            key for key in _COMPARISON_KEYS if job.settings[key] != first_job.settings[key]
        ]
        if differing_keys or job.split_fingerprint != fingerprint:
            difference = ", ".join(differing_keys) or "the data, the split or the model type"
            raise SpectralError(
                f"{job.label} and {first_job.label} cannot be compared: they differ in {difference}"
            )


def align_ground_truth(
    entries: Sequence[PlanEntry], shared_settings: Settings
) -> tuple[list[PlanEntry], Settings]:
    """Make sequential models follow the evaluation protocol of the general models.

    If both types are present, the split defaults to leave-one-out by time, and the sequential
    models mask each user's history unless `repeatable` is set.

    Returns:
        The adjusted entries and shared settings.

    Raises:
        SpectralError: If the two types would have different relevant or masked items.
    """
    is_sequential = [_is_sequential(entry, shared_settings) for entry in entries]
    if len(set(is_sequential)) < 2:
        return list(entries), shared_settings
    if not {"eval_args", "benchmark_filename"} & set(map(get_root_key, shared_settings)):
        logger.info("a model is sequential, so all models are tested on each user's last item")
        shared_settings = overlay_settings({"eval_args": _LEAVE_ONE_OUT}, shared_settings)
    is_repeatable = merge_settings(shared_settings).get("repeatable")
    overrides = {"repeatable": True, "mask_history": not is_repeatable}
    entries = [
        entry._replace(settings=entry.settings | overrides) if sequential else entry
        for entry, sequential in zip(entries, is_sequential, strict=True)
    ]
    general_entry = entries[is_sequential.index(False)]
    sequential_entry = entries[is_sequential.index(True)]
    expected = _load_ground_truth(general_entry, shared_settings)
    actual = _load_ground_truth(sequential_entry, shared_settings)
    if not (
        expected
        and actual
        and _is_equal(expected.relevant, actual.relevant)
        and _is_equal(expected.masked, actual.masked)
    ):
        raise SpectralError(
            f"{general_entry.label} and {sequential_entry.label} cannot be compared, "
            f"because their ground truth differs: {_GROUND_TRUTH_HINT}"
        )
    return entries, shared_settings


def _is_sequential(entry: PlanEntry, shared_settings: Settings) -> bool:
    # Omit `repeatable`, because RecBole rejects `repeatable: False` for a sequential model.
    settings = {key: value for key, value in shared_settings.items() if key != "repeatable"}
    return build_entry_config(entry, settings)["MODEL_TYPE"] == ModelType.SEQUENTIAL


def _load_ground_truth(entry: PlanEntry, shared_settings: Settings) -> GroundTruth | None:
    """Return the ground truth of the test split, or None if it cannot be compared across types.

    That is the case with sampled items, and for a sequential model with several rows per user.
    """
    config = build_entry_config(entry, shared_settings, shared_settings.get("seed"))
    if not is_full_ranking(config.final_config_dict):
        return None
    loader = worker.get_loaders(config).test
    ground_truth = loader.ground_truth
    if loader.is_sequential and len(loader.dataset) != ground_truth.compute_counts(None)["users"]:
        return None
    return ground_truth


def _is_equal(first: sp.csr_array, second: sp.csr_array) -> bool:
    return first.shape == second.shape and (first != second).nnz == 0


def count_grid_points(grid: Grid) -> float:
    """Return the number of value combinations, which is infinite with a continuous range."""
    return math.prod(len(values) or math.inf for values in grid.values())


def list_grid_points(grid: Grid) -> list[Settings]:
    """Return each combination of values. The last key varies fastest."""
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]


def validate_run_count(run_count: float) -> None:
    """Raise SpectralError if an experiment has more than `MAX_RUNS` runs."""
    if run_count > MAX_RUNS:
        raise SpectralError(f"an experiment must have at most {MAX_RUNS:,} runs, got {run_count:,}")


def create_jobs(
    variants: Sequence[tuple[PlanEntry, Settings]],
    shared_settings: Settings,
    seeds: Sequence[int],
    **job_fields: Any,
) -> list[Job]:
    """Create a job for each seed and variant, ordered by seed.

    Args:
        variants: Pairs of a model and the values of its swept keys.
        shared_settings: The settings that the experiment passes to every run.
        seeds: The seeds of the runs.
        **job_fields: Fields of `Job` that are the same for all jobs.
    """
    runs = [
        (entry, parameters, build_entry_config(entry, shared_settings, seed, parameters))
        for seed in seeds
        for entry, parameters in variants
    ]
    first_seed_runs = runs[: len(variants)]
    warn_unused_keys(
        shared_settings,
        [(config, entry.settings | parameters) for entry, parameters, config in first_seed_runs],
    )
    jobs = [
        Job.from_config(entry.label, config, parameters=parameters, **job_fields)
        for entry, parameters, config in runs
    ]
    require_comparable(jobs)
    return jobs

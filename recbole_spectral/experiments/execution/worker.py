"""Execute jobs in this process, reusing the data split and the SVDs of earlier jobs."""

import dataclasses
import logging
import os
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, override

from recbole.config import Config

from recbole_spectral.config.novelty_options import NoveltyOptions
from recbole_spectral.config.options import MetricKey, get_report_k
from recbole_spectral.config.registry import find_bundled_spec
from recbole_spectral.config.values import is_full_ranking
from recbole_spectral.errors import ANSI_COLOR_PATTERN, SpectralError, describe_error
from recbole_spectral.experiments.execution.jobs import Job, JobOutcome, get_library_versions
from recbole_spectral.experiments.pipeline import PhaseTimer, Pipeline
from recbole_spectral.math.svd_cache import SVDCache, use_svd_cache
from recbole_spectral.models.base import SpectralModel
from recbole_spectral.models.rank_search import evaluate_grid
from recbole_spectral.recbole_plugin.config.building import build_config, get_builtin_name
from recbole_spectral.recbole_plugin.data.fingerprints import (
    compute_split_fingerprint,
    compute_test_fingerprint,
)
from recbole_spectral.recbole_plugin.data.item_features import should_add_cold_items
from recbole_spectral.recbole_plugin.data.preparation import Loaders, create_loaders, load_data
from recbole_spectral.recbole_plugin.data.splits import DatasetSplits
from recbole_spectral.recbole_plugin.evaluation.breakdowns import (
    compute_group_metrics,
    compute_per_user_metrics,
)
from recbole_spectral.recbole_plugin.training.model_building import create_model
from recbole_spectral.recbole_plugin.training.tensorboard import redirect_tensorboard
from recbole_spectral.runtime.executors import GPU_ENVIRONMENT_VARIABLE
from recbole_spectral.runtime.memory import track_peak_memory

_DETERMINISTIC_BUILTIN_MODELS = ("ADMMSLIM", "AsymKNN", "EASE", "ItemKNN", "Pop")

_run_lock = threading.Lock()  # Concurrent runs would share the process's random generators.
_split_cache: dict[tuple[str, bool], DatasetSplits] = {}  # The most recent split.
_svd_cache: SVDCache = {}


def clear_caches() -> None:
    """Free the cached split and SVDs."""
    _split_cache.clear()
    _svd_cache.clear()


def get_loaders(config: Config) -> Loaders:
    """Return loaders over the cached split, so that the data is read once per seed."""
    fingerprint = compute_split_fingerprint(config), should_add_cold_items(config)
    if fingerprint not in _split_cache:
        clear_caches()
        _split_cache[fingerprint] = load_data(config).splits
    return create_loaders(_split_cache[fingerprint], config)


def has_spectrum(job: Job) -> bool:
    """Return whether the job's model is a bundled one that is computed from an SVD."""
    spec = find_bundled_spec(job.settings["model"])
    return spec is not None and spec.model_class.has_spectrum


def can_reuse_fit(job: Job) -> bool:
    """Return whether one fit can serve jobs that differ from `job` only in `novelty_price`."""
    return (
        job.settings["novelty_price"] is not None
        and job.settings["pru_target"] is None
        and job.splits == ("test",)
        and not job.keeps_checkpoint
    )


def can_reuse_scores(job: Job) -> bool:
    """Return whether one scoring pass can serve jobs that differ only in `beta_tilde`."""
    settings = job.settings
    return (
        has_spectrum(job)
        and settings["beta_tilde"] is not None
        and not NoveltyOptions.from_config(settings).get_explicit_values()
        and not settings["max_per_category"]
        and is_full_ranking(settings)
        and "gauc" not in map(str.lower, settings["metrics"])  # GAUC needs all scores.
        and not job.keeps_checkpoint
        and not job.inner_grid
    )


@contextmanager
def capture_warnings() -> Iterator[list[str]]:
    """Collect the messages that are logged at level WARNING or above, without suppressing them."""
    messages: list[str] = []

    class CapturingHandler(logging.Handler):
        @override
        def emit(self, record: logging.LogRecord) -> None:
            messages.append(ANSI_COLOR_PATTERN.sub("", record.getMessage()))
            # If logging is not configured, print the record through `lastResort`. The logging
            # module does that only while there is no handler, and this one counts.
            if logging.root.handlers == [self] and logging.lastResort:
                logging.lastResort.handle(record)

    handler = CapturingHandler(logging.WARNING)
    logging.root.addHandler(handler)
    try:
        yield messages
    finally:
        logging.root.removeHandler(handler)


def run_jobs(jobs: Sequence[Job], output_directory: Path) -> list[JobOutcome]:
    """Run jobs that share one fit, and return the outcome of each instead of raising.

    After an error each job is retried alone, so that one invalid value fails only its job.
    """
    try:
        return _run_batch(jobs, output_directory)
    except Exception as error:
        if len(jobs) == 1:
            return [JobOutcome(error=describe_error(error), traceback=traceback.format_exc())]
    return [run_jobs([job], output_directory)[0] for job in jobs]


def _run_batch(jobs: Sequence[Job], output_directory: Path) -> list[JobOutcome]:
    job = jobs[0]
    for name, expected in job.versions.items():
        actual = get_library_versions().get(name)
        if actual != expected:
            raise SpectralError(f"the worker must have {name} {expected}, got {actual}")
    with _run_lock, use_svd_cache(_svd_cache), TemporaryDirectory() as temp_directory:
        run_directory = (
            output_directory / "runs" / job.key if job.keeps_checkpoint else Path(temp_directory)
        )
        config = _build_worker_config(job, run_directory)
        with (
            redirect_tensorboard(run_directory),
            track_peak_memory() as peak_memory,
            capture_warnings() as warnings,
        ):
            outcomes = _run_pipeline(jobs, config, get_loaders(config))
    for outcome in outcomes:
        outcome.peak_memory_mb = round(peak_memory.byte_count / 1e6, 1)
        outcome.warnings = list(dict.fromkeys(warnings))
    return outcomes


def _build_worker_config(job: Job, run_directory: Path) -> Config:
    """Build the job's config for this process, and check that it yields the client's split."""
    gpu_id = os.environ.get(GPU_ENVIRONMENT_VARIABLE, job.process_settings["gpu_id"])
    job.custom_code.register()
    config = build_config(job.process_settings | {"gpu_id": gpu_id}, stored=job.settings)
    is_default_directory = config["checkpoint_dir"] == config.internal_config_dict["checkpoint_dir"]
    if is_default_directory or not job.keeps_checkpoint:
        config["checkpoint_dir"] = str(run_directory)
    if compute_split_fingerprint(config) != job.split_fingerprint:
        raise SpectralError(
            f"{config['data_path']} is missing on the worker, or differs from the client's data"
        )
    return config


def _compute_dataset_sizes(loaders: Loaders) -> dict[str, int]:
    dataset = loaders.splits.full_dataset
    row_counts = {name: len(loader.dataset) for name, loader in loaders._asdict().items()}
    if dataset.uid_field is None:
        return row_counts
    # Subtract the padding index, which RecBole includes in `user_num` and `item_num`.
    return {"users": dataset.user_num - 1, "items": dataset.item_num - 1} | row_counts


def _search_inner_grid(job: Job, config: Config, loaders: Loaders) -> dict[str, Any]:
    """Return the best values of `job.inner_grid` on the validation split."""
    ranks = job.inner_grid.get("rank", [config["rank"]])
    config["rank"] = min(ranks)
    accuracies = evaluate_grid(
        create_model(config, loaders.splits),
        loaders.valid.ground_truth,
        ranks,
        job.inner_grid.get("beta_tilde", [None]),
        MetricKey.parse(config["valid_metric"]),
    )
    rank, beta_tilde = max(accuracies, key=accuracies.__getitem__)
    best_values = {"rank": rank, "beta_tilde": beta_tilde}
    return {key: best_values[key] for key in job.inner_grid}


def _is_deterministic(model: object, config: Config) -> bool:
    if isinstance(model, SpectralModel):
        return model.is_deterministic
    return get_builtin_name(config) in _DETERMINISTIC_BUILTIN_MODELS


def _run_pipeline(jobs: Sequence[Job], config: Config, loaders: Loaders) -> list[JobOutcome]:
    job = jobs[0]
    timer = PhaseTimer()
    with timer.measure_phase("fit"):
        inner_values = _search_inner_grid(job, config, loaders) if job.inner_grid else {}
    config.final_config_dict.update(inner_values)
    pipeline = Pipeline(
        config,
        loaders,
        timer,
        job.splits,
        job.keeps_checkpoint,
        should_prune=job.should_prune,
        verbose=False,
    )
    if can_reuse_fit(job):
        pipeline.novelty_weights = [variant.settings["novelty_price"] for variant in jobs]
    elif len(jobs) > 1:
        pipeline.beta_tildes = [variant.settings["beta_tilde"] for variant in jobs]
    results = pipeline.run()
    results[0].chosen.update(inner_values)
    is_tested = "test" in job.splits
    if is_tested and results[0].test_result is None:
        raise SpectralError("the test split has no relevant items")
    model = pipeline.trainer.model
    template = JobOutcome(
        fit_seconds=(timer["build"] + timer["fit"]) / len(jobs),
        eval_seconds=timer.get("test", timer.get("valid", 0)) / len(jobs),
        sizes=_compute_dataset_sizes(loaders),
        seconds=sum(timer.values()) / len(jobs),
        pruned=pipeline.is_pruned,
        curve=pipeline.curve,
        is_deterministic=_is_deterministic(model, config),
        has_default_groups=not job.popularity_groups,
        response=model.compute_response_curves() if isinstance(model, SpectralModel) else {},
        metrics=job.custom_code.metric_fingerprints,
        topk=list(job.settings["topk"] or ()),
        test_fingerprint=compute_test_fingerprint(loaders.test) if is_tested else None,
    )
    outcomes = [dataclasses.replace(template, result=result) for result in results]
    if is_tested and pipeline.has_details:
        for outcome, test in zip(outcomes, pipeline.test_results, strict=True):
            outcome.per_user = compute_per_user_metrics(
                test, pipeline.trainer.evaluator, loaders.test
            )
            outcome.groups = compute_group_metrics(
                test, loaders.test, get_report_k(config), job.popularity_groups
            )
    return outcomes

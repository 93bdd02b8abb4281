"""The jobs that time more than one epoch of training, and the plot of their convergence.

This module is also imported in unpatched RecBole, so the plugin is imported only inside functions.
"""

import itertools
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from recbole.trainer import Trainer

from benchmarks.jobs import Experiment, Job, K, Settings, create_experiment

_PAPER_KEYS: dict[str, Settings] = {
    "AdjNormLightGCN": {"r": 0.5},
    "AdjNormSGL": {"r": 0.5, "ssl_tau": 0.2, "ssl_weight": 0.1, "drop_ratio": 0.1},
}
# By model and dataset, the model keys that were selected on validation data.
_SELECTED_KEYS: dict[tuple[str, str], Settings] = {
    ("AdjNormLightGCN", "yelp2018"): {"reg_weight": 2e-4},
    ("AdjNormSGL", "yelp2018"): {"reg_weight": 3e-3},
}
_NDCG = f"ndcg@{K}"
_PUBLISHED_METRICS = {
    ("AdjNormLightGCN", "gowalla"): {"recall@20": 0.1830, "ndcg@20": 0.1554},
    ("AdjNormLightGCN", "yelp2018"): {"recall@20": 0.0639, "ndcg@20": 0.0525},
    ("AdjNormSGL", "yelp2018"): {"recall@20": 0.0675, "ndcg@20": 0.0555},
}
_EVALUATION_FRACTIONS = 2.0 ** np.arange(-6, 1)  # Of the time budget: 1/64, 1/32, ..., 1.
_TIMED_EPOCH_COUNT = 11


def _create_paper_experiment(settings: Settings, model: str, **overrides: Any) -> Experiment:
    model_keys = _PAPER_KEYS.get(model, {}) | _SELECTED_KEYS.get((model, settings["dataset"]), {})
    return create_experiment(settings, model, **model_keys, **overrides)


def _read_clock() -> float:
    """Return the time in seconds, after all queued GPU operations have finished."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _format_metrics(metrics: dict[str, float], model: str, dataset: str) -> str:
    published = _PUBLISHED_METRICS.get((model, dataset))
    return ", ".join(
        f"{name} {value:.4f}"
        + (f" ({value / published[name]:.1%} of published)" if published else "")
        for name, value in metrics.items()
    )


def create_training_job(settings: Settings, model: str) -> Job:
    """Time a fit with the default training keys and no validation data, and then test the model."""
    experiment = _create_paper_experiment(settings, model)
    trainer = experiment.create_trainer()

    def run_job() -> dict[str, Any]:
        start = _read_clock()
        trainer.fit(experiment.train_loader, verbose=False, saved=False)
        seconds = _read_clock() - start
        metrics = trainer.evaluate(experiment.test_loader, load_best_model=False)
        summary = _format_metrics(metrics, model, settings["dataset"])
        epoch_count = experiment.model.epoch_counts[-1]
        return {"seconds": seconds, "details": f"{epoch_count} epochs, {summary}"}

    return run_job


def create_early_stopping_job(settings: Settings, **overrides: Any) -> Job:
    """Time a run of AdjNormLightGCN that stops early on validation data, and report its test."""
    from recbole_spectral import run

    if (
        "benchmark_filename" in settings
    ):  # The validation split is then a holdout of the first file.
        settings = settings | {"benchmark_filename": ["train", "test"]}
    metric_settings: Settings = {"metrics": ["NDCG", "Nov"], "topk": [K], "valid_metric": _NDCG}

    def run_job() -> dict[str, Any]:
        result = run(
            "AdjNormLightGCN",
            refit=False,
            show_progress=False,
            **settings | metric_settings | overrides,
        )
        seconds = result.seconds["fit"] + result.seconds["valid"]
        return {"seconds": seconds, "details": str(result.test_result)}

    return run_job


def create_step_job(settings: Settings) -> Job:
    """Measure the median time between the optimizer steps of consecutive full-batch epochs."""
    from recbole_spectral.math.rowwise_adam import RowwiseAdam

    epoch_count = _TIMED_EPOCH_COUNT + 1
    experiment = create_experiment(
        settings, "AdjNormLightGCN", train_mode="full_batch", epochs=epoch_count
    )
    end_times = []

    class TimedOptimizer(RowwiseAdam):
        def step(self, learning_rates: Any) -> None:
            super().step(learning_rates)
            end_times.append(_read_clock())

    def run_job() -> dict[str, Any]:
        end_times.clear()
        trainer = experiment.create_trainer()
        weight_decay = experiment.config["weight_decay"]
        trainer.optimizer = TimedOptimizer(experiment.model.parameters(), weight_decay)
        trainer.fit(experiment.train_loader, verbose=False, saved=False)
        return {"seconds": float(np.median(np.diff(end_times)))}

    return run_job


def _iter_training(experiment: Experiment, trainer: Trainer) -> Iterator[object]:
    """Train indefinitely, and yield whenever the model can be evaluated.

    That is after a full-batch stage, a mini-batch epoch, or a step of unpatched RecBole, whose
    epoch can exceed the time budget.
    """
    loader = experiment.train_loader
    if experiment.config["train_mode"] == "full_batch":
        from recbole_spectral.config.train_mode import FullBatchOptions
        from recbole_spectral.recbole_plugin.training.trainers import configure_train_mode
        from recbole_spectral.training.full_batch import FullBatchTrainer

        configure_train_mode(trainer)
        options = FullBatchOptions.from_config(experiment.config)
        stages = FullBatchTrainer(experiment.model, trainer.optimizer, options, show_progress=False)
        return stages.iter_stages(0, sys.maxsize)
    epochs = itertools.count()
    if experiment.config["train_mode"] == "mini_batch":
        return (trainer._train_epoch(loader, epoch) for epoch in epochs)
    return (trainer._train_epoch([batch], epoch) for epoch in epochs for batch in loader)


def create_convergence_job(
    settings: Settings, model: str, budget_seconds: float, **overrides: Any
) -> Job:
    """Train for at least `budget_seconds`, and report a "curve" of (seconds, test NDCG) points.

    The seconds exclude the evaluations, whose results do not affect training.
    """
    experiment = _create_paper_experiment(settings, model, **overrides)
    loader = experiment.create_test_loader(users_per_batch=128)
    trainer = experiment.create_trainer()

    def run_job() -> dict[str, Any]:
        curve = []
        seconds = 0.0
        start = _read_clock()
        training = _iter_training(experiment, trainer)
        for deadline in budget_seconds * _EVALUATION_FRACTIONS:
            if seconds >= deadline:
                continue
            for _ in training:
                if seconds + _read_clock() - start >= deadline:
                    break
            seconds += _read_clock() - start
            curve.append((seconds, trainer.evaluate(loader, load_best_model=False)[_NDCG]))
            start = _read_clock()
        points = ", ".join(f"{ndcg:.4f} at {elapsed:.3g} s" for elapsed, ndcg in curve)
        return {"seconds": seconds, "curve": curve, "details": f"{_NDCG} {points}"}

    return run_job


def plot_convergence(runs: dict[str, dict[str, Any]], dataset: str, path: Path) -> None:
    """Save a plot of the "curve" of each labeled run, with LightGCN's published NDCG if known."""
    from matplotlib.figure import Figure

    figure = Figure((5.5, 3.5), layout="constrained")
    axes = figure.subplots()
    for label, run in runs.items():
        axes.plot(*np.transpose(run["curve"]), "o-", label=label)
    if published := _PUBLISHED_METRICS.get(("AdjNormLightGCN", dataset)):
        axes.axhline(published[_NDCG], color="gray", linestyle="--", label="published")
    axes.set(xscale="log", xlabel="training seconds", ylabel=f"test NDCG@{K}", title=dataset)
    axes.legend(fontsize="small")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)

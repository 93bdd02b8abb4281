"""Propose trials with Optuna's samplers, and prune them by the median rule."""

from __future__ import annotations

__lazy_modules__ = ["optuna"]  # An exhaustive search does not need it.

import math
import statistics
import warnings
from collections.abc import Sequence
from typing import Any

import optuna

from recbole_spectral.config.values import Settings
from recbole_spectral.experiments.execution.jobs import JobOutcome, compute_best_scores
from recbole_spectral.experiments.pipeline import Curve
from recbole_spectral.experiments.plans import MetricConstraint
from recbole_spectral.recbole_plugin.config.search_spaces import SearchDimension
from recbole_spectral.recbole_plugin.evaluation.metrics import get_metric_sign

_STARTUP_TRIALS = 5  # No trial is pruned until this many trials are complete.
_WARMUP_VALIDATIONS = 5  # No trial is pruned during this many initial validations.
# The difference between the sampler seeds of consecutive trials. It is large, so that searches
# whose `seed` differs by a little do not share sampler seeds.
_SEED_STRIDE = 7919
# A sampler's model starts from this many trials: the defaults, and random ones. With Optuna's
# default of 10, a small search would be entirely random.
_INITIAL_TRIALS = 3
# A proposal that repeats a trial is drawn again: this many times by the search's method, and then
# at random. The limit is only reached if a continuous range is a single point.
_METHOD_ATTEMPTS = 3
_MAX_ATTEMPTS = 1000


class OptunaSearch:
    """An Optuna study that seeds each proposal by its number, so that resuming is reproducible.

    No two trials have the same values.

    Args:
        space: The search dimension of each key.
        metrics: The result keys of the objectives.
        constraint: An absolute limit that feasible trials satisfy.
        method: "gp" (a Gaussian process), "tpe" or "random".
        seed: The seed of the first proposal.
        defaults: The values of the first trial. If `space` lacks them, the study records the
            trial's score at the nearest point of `space`.
    """

    def __init__(
        self,
        space: dict[str, SearchDimension],
        metrics: list[str],
        constraint: MetricConstraint | None,
        method: str,
        seed: int,
        defaults: Settings,
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._space = space
        self._metrics = metrics
        self._constraint = constraint
        self._seed = seed
        self._method = method
        self._defaults = defaults
        self._proposals: list[Settings] = []
        self._study = optuna.create_study(
            directions=["maximize" if get_metric_sign(key) > 0 else "minimize" for key in metrics]
        )

    def ask(self, stored_params: dict[str, Any] | None) -> tuple[optuna.Trial, Settings]:
        """Start a trial, and return it with its config values.

        Args:
            stored_params: The `Trial.params` to repeat when a search is resumed.
        """
        if self._proposals:
            trial, values = self._propose_new_values(stored_params)
        else:
            nearest_params = {
                key: _find_nearest_param(self._defaults[key], dimension)
                for key, dimension in self._space.items()
            }
            trial, _ = self._draw_trial(nearest_params, attempt=0)
            values = self._defaults
        self._proposals.append(values)
        return trial, values

    def _propose_new_values(self, params: dict[str, Any] | None) -> tuple[optuna.Trial, Settings]:
        trial, values = self._draw_trial(params, attempt=0)
        for attempt in range(1, _MAX_ATTEMPTS):
            if params or values not in self._proposals:
                break
            self._study.tell(trial, state=optuna.trial.TrialState.FAIL)  # Samplers ignore it.
            trial, values = self._draw_trial(None, attempt)
        return trial, values

    def _draw_trial(
        self, params: dict[str, Any] | None, attempt: int
    ) -> tuple[optuna.Trial, Settings]:
        if params:
            self._study.enqueue_trial(params)
        seed = (self._seed + _SEED_STRIDE * len(self._proposals) + attempt) % 2**32
        method = self._method if attempt < _METHOD_ATTEMPTS else "random"
        self._study.sampler = _create_sampler(method, seed)
        trial = self._study.ask()
        return trial, {
            key: _suggest_value(trial, key, dimension) for key, dimension in self._space.items()
        }

    def tell(self, trial: optuna.Trial, outcome: JobOutcome) -> None:
        """Report a trial as failed, pruned or complete."""
        if outcome.valid is None:
            self._study.tell(trial, state=optuna.trial.TrialState.FAIL)
        elif outcome.pruned:
            trial.report(outcome.valid[self._metrics[0]], step=outcome.curve[-1][0])
            self._study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        else:
            if self._constraint:
                trial.set_constraint("limit", self._constraint.compute_violation(outcome.valid))
            self._study.tell(trial, [outcome.valid[key] for key in self._metrics])


def _create_sampler(method: str, seed: int) -> optuna.samplers.BaseSampler:
    if method == "gp":
        # Without `deterministic_objective`, it would keep proposing the best trial again.
        with warnings.catch_warnings(
            action="ignore", category=optuna.exceptions.ExperimentalWarning
        ):
            return optuna.samplers.GPSampler(
                seed=seed, n_startup_trials=_INITIAL_TRIALS, deterministic_objective=True
            )
    if method == "tpe":
        return optuna.samplers.TPESampler(seed=seed, n_startup_trials=_INITIAL_TRIALS)
    return optuna.samplers.RandomSampler(seed)


def _is_numeric(values: Sequence[object]) -> bool:
    return all(isinstance(value, int | float) for value in values)


def _find_nearest_param(value: Any, dimension: SearchDimension) -> float:
    """Invert `_suggest_value`. A value that is neither a number nor a choice maps to the middle."""
    choices = dimension.list_values()
    if choices is None:
        low, high = dimension.values
        if not _is_numeric([value]):
            return (low + high) / 2
        if dimension.distribution == "loguniform":
            value = math.log(value) if value > 0 else low
        return min(max(value, low), high)
    if not _is_numeric(choices):
        return choices.index(value) if value in choices else len(choices) // 2
    if not _is_numeric([value]):
        return len(choices) // 2
    distances = [abs(choice - value) for choice in sorted(choices)]
    return distances.index(min(distances))


def _suggest_value(trial: optuna.Trial, key: str, dimension: SearchDimension) -> Any:
    choices = dimension.list_values()
    if choices is None:  # A continuous range. The bounds of "loguniform" are natural logarithms.
        value = trial.suggest_float(key, *dimension.values)
        return math.exp(value) if dimension.distribution == "loguniform" else value
    if _is_numeric(choices):
        # An ordinal parameter lets the sampler exploit that adjacent values score similarly.
        return sorted(choices)[trial.suggest_int(key, 0, len(choices) - 1)]
    return choices[trial.suggest_categorical(key, range(len(choices)))]


def compute_pruning_thresholds(
    curves: Sequence[Curve], metric_sign: int, warmup_epochs: int = 0
) -> dict[int, float]:
    """Compute the thresholds of the median rule.

    The rule prunes a trial whose best score so far is worse than the median of the complete trials
    at the same epoch. The thresholds are computed before a trial starts, so that a worker needs no
    connection to the study.

    Args:
        curves: The validation scores of the complete trials.
        metric_sign: 1 if a higher score is better, or else -1.
        warmup_epochs: This many epochs have no threshold, but at most half of the longest trial.

    Returns:
        For each epoch, the median over the trials of the best score up to that epoch. A trial that
        stopped earlier counts with its final best score.
    """
    best_curves = [compute_best_scores(curve, metric_sign) for curve in curves if curve]
    if len(best_curves) < _STARTUP_TRIALS:
        return {}
    epochs = sorted({epoch for curve in best_curves for epoch in curve})
    return {
        epoch: metric_sign
        * statistics.median(curve.get(epoch, curve[max(curve)]) for curve in best_curves)
        for epoch in epochs[_WARMUP_VALIDATIONS:]
        if epoch >= min(warmup_epochs, epochs[-1] / 2)
    }

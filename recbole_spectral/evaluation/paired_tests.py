"""Paired significance tests over users and training seeds.

The mean difference between two models has two sources of error: the sample of users, and the
randomness of training. Each has a standard error with its own degrees of freedom. A confidence
interval has the half-width sqrt(sum (t_k se_k)^2), where t_k is the t quantile of source k
(Banerjee, 1961). Unlike Welch's approximation, it keeps its level with only two or three seeds.
"""

import math
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import optimize, stats

# Arrays with one element per evaluated row. The key "user" holds the user of each row, and every
# other key, such as "ndcg@10", holds the values of that metric.
PerUserMetrics = Mapping[str, np.ndarray]

_COLUMNS = ["model", "baseline", "metric", "users", "difference", "ci_low", "ci_high", "p"]
SIGNIFICANCE_LEVEL = 0.05
_MIN_LEVEL = 1e-100  # The t quantile of a much lower level can overflow.
_ROUNDING_TOLERANCE = 1e-12  # Two metric values that are this close count as equal.


def _to_indexed_series(run: PerUserMetrics, metric: str) -> pd.Series:
    """Index a metric by user and by the row's number within that user."""
    values = pd.Series(run[metric], pd.Index(run["user"], name="user"))
    row_numbers = values.groupby("user").cumcount().to_numpy()
    return values.set_axis(pd.MultiIndex.from_arrays([values.index, row_numbers]))


class StandardError(NamedTuple):
    """One source's standard error of a mean. It is unknown if `degrees_of_freedom` is 0."""

    value: float
    degrees_of_freedom: int

    @classmethod
    def from_sample(cls, observations: np.ndarray) -> "StandardError":
        """Estimate it from independent observations."""
        if len(observations) < 2:
            return cls(math.nan, 0)
        is_constant = np.ptp(observations) <= _ROUNDING_TOLERANCE
        return cls(0 if is_constant else stats.sem(observations), len(observations) - 1)


class Difference(NamedTuple):
    """The mean difference of a metric between a model and a baseline.

    Attributes:
        mean: The mean over the evaluated rows and the seeds.
        user_count: The number of users for whom both have a value.
        user_error: The standard error from the sample of users.
        seed_error: The standard error from the variation between the seeds.
    """

    mean: float
    user_count: int
    user_error: StandardError
    seed_error: StandardError


def compute_difference(
    pairs: Sequence[tuple[PerUserMetrics, PerUserMetrics]], metric: str
) -> Difference:
    """Subtract the baseline from the model in each row, and estimate the errors of the mean.

    The rows of one user are correlated, so each user is one observation: the overall mean plus
    the user's deviation from it, weighted by the user's relative number of rows. This yields the
    cluster-robust standard error. A user has one row per seed, unless the model is sequential.

    Args:
        pairs: The values of the model and of the baseline, for each seed.
        metric: The key of the values.
    """
    differences_by_seed = {
        index: _to_indexed_series(model, metric) - _to_indexed_series(baseline, metric)
        for index, (model, baseline) in enumerate(pairs)
    }
    differences = pd.concat(differences_by_seed, names=["seed"]).dropna()
    row_counts = differences.groupby(["user", "seed"]).size().groupby("user").mean().to_numpy()
    user_means = differences.groupby("user").mean().to_numpy()
    mean = np.average(user_means, weights=row_counts) if len(user_means) else math.nan
    deviations = (user_means - mean) * row_counts * len(row_counts) / max(1, row_counts.sum())
    return Difference(
        float(mean),
        len(user_means),
        StandardError.from_sample(deviations),
        StandardError.from_sample(differences.groupby("seed").mean().to_numpy()),
    )


def run_paired_test(mean: float, errors: Sequence[StandardError]) -> dict[str, float]:
    """Test whether a mean difference is 0. With one source of error, this is the paired t-test.

    Returns:
        The difference, its 95% confidence interval and the two-sided p-value. The last two are NaN
        if an error is unknown. If all errors are 0, the p-value is 1 for a difference that is zero
        up to rounding, and 0 otherwise.
    """
    if not all(error.degrees_of_freedom for error in errors):
        return {"difference": mean, "ci_low": math.nan, "ci_high": math.nan, "p": math.nan}
    errors = [error for error in errors if error.value]

    def compute_half_width(level: float) -> float:
        return math.hypot(
            *(error.value * stats.t.isf(level / 2, error.degrees_of_freedom) for error in errors)
        )

    # The p-value is the level whose interval ends at 0. Each source alone gives a lower bound.
    bounds = (2 * stats.t.sf(abs(mean) / error.value, error.degrees_of_freedom) for error in errors)
    p = max(bounds, default=float(abs(mean) <= _ROUNDING_TOLERANCE))
    lower_bound = max(p, _MIN_LEVEL)
    if len(errors) > 1 and compute_half_width(lower_bound) > abs(mean):
        p = math.exp(
            optimize.brentq(
                lambda log_level: compute_half_width(math.exp(log_level)) - abs(mean),
                math.log(lower_bound),
                0,
            )
        )
    half_width = compute_half_width(SIGNIFICANCE_LEVEL)
    return {"difference": mean, "ci_low": mean - half_width, "ci_high": mean + half_width, "p": p}


def apply_holm_correction(p_values: np.ndarray) -> np.ndarray:
    """Adjust p-values by Holm's step-down method. A NaN does not count as a test."""
    order = np.argsort(p_values)[: np.isfinite(p_values).sum()]
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1)


def compare_with_baseline(
    runs: Mapping[str, Mapping[int, PerUserMetrics]],
    baseline: str,
    deterministic_labels: Container[str],
) -> pd.DataFrame:
    """Test each model against the baseline on each metric, over the seeds that both have.

    Args:
        runs: The per-user metrics by model label, then by seed.
        baseline: The label of the baseline.
        deterministic_labels: The models that have no training variance. A comparison with any
            other model needs at least two seeds.

    Returns:
        One row per model and metric, with the results of `run_paired_test`. The column `p_holm`
        treats all rows as one family of tests.
    """
    baseline_runs = runs.get(baseline, {})
    rows = []
    for label, runs_by_seed in runs.items():
        pairs = [
            (run, baseline_runs[seed])
            for seed, run in runs_by_seed.items()
            if seed in baseline_runs
        ]
        if label == baseline or not pairs:
            continue
        metrics = [key for key in pairs[0][0] if key != "user"]
        is_deterministic = label in deterministic_labels and baseline in deterministic_labels
        for metric in metrics:
            mean, user_count, user_error, seed_error = compute_difference(pairs, metric)
            errors = [user_error] if is_deterministic else [user_error, seed_error]
            rows.append(
                {"model": label, "baseline": baseline, "metric": metric, "users": user_count}
                | run_paired_test(mean, errors)
            )
    frame = pd.DataFrame(rows, columns=_COLUMNS)
    return frame.assign(p_holm=apply_holm_correction(frame["p"].to_numpy(float)))

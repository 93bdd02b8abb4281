"""Test a paper's claims on the finished runs of an experiment."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from statistics import fmean, variance
from typing import Any

from recbole_spectral.evaluation.paired_tests import (
    PerUserMetrics,
    StandardError,
    compute_difference,
    run_paired_test,
)
from recbole_spectral.experiments.execution.jobs import FinishedJob, JobOutcome

type _OutcomesBySeed = dict[int, JobOutcome]

REPRODUCED = "reproduced"
PARTLY_REPRODUCED = "partly reproduced"
NOT_REPRODUCED = "not reproduced"
INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True)
class Contrast:
    """The statement that a test metric is higher for one row of a table than for another.

    Attributes:
        metric: A result key, such as "ndcg@20".
        higher: The name of a row, as `Job.setting_name` gives it.
        lower: The name of the other row.
        factor: The value of `lower` is multiplied by this. 0.99 states a loss of less than 1%.
    """

    metric: str
    higher: str
    lower: str
    factor: float = 1


def list_ascending_contrasts(metric: str, rows: Iterable[str]) -> list[Contrast]:
    """State that `metric` increases from each of `rows` to the next."""
    return [Contrast(metric, higher, lower) for lower, higher in pairwise(rows)]


@dataclass(frozen=True)
class Claim:
    """A statement of a paper, which holds if all its contrasts do."""

    text: str
    contrasts: Sequence[Contrast]


def _group_outcomes(runs: Iterable[FinishedJob]) -> dict[str, _OutcomesBySeed]:
    rows: dict[str, _OutcomesBySeed] = defaultdict(dict)
    for job, outcome in runs:
        rows[job.setting_name][job.settings["seed"]] = outcome
    return dict(rows)


def _estimate_seed_error(runs: Sequence[FinishedJob], metric: str) -> StandardError:
    """Estimate the error of a difference between two single runs, from rows with several seeds.

    The variance between the seeds is pooled over those rows, so it is assumed to be the same for
    all settings.
    """
    samples = [
        [_get_metric(outcome, metric) for outcome in outcomes.values()]
        for outcomes in _group_outcomes(runs).values()
        if len(outcomes) > 1
    ]
    weights = [len(sample) - 1 for sample in samples]
    pooled_variance = fmean(map(variance, samples), weights) if samples else 0
    return StandardError((2 * pooled_variance) ** 0.5, sum(weights))


def _get_metric(outcome: JobOutcome, metric: str) -> float:
    assert outcome.result.test_result
    return outcome.result.test_result[metric]


def _test_contrast(
    contrast: Contrast,
    higher: _OutcomesBySeed,
    lower: _OutcomesBySeed,
    reference_runs: Sequence[FinishedJob],
) -> dict[str, Any]:
    metric = contrast.metric
    seeds = [seed for seed in higher if seed in lower]

    def scale_values(values: PerUserMetrics) -> PerUserMetrics:
        return {"user": values["user"], metric: contrast.factor * values[metric]}

    pairs = [(higher[seed].per_user, scale_values(lower[seed].per_user)) for seed in seeds]
    difference = compute_difference(pairs, metric)
    errors = [difference.user_error]
    if not all(outcomes[seeds[0]].is_deterministic for outcomes in (higher, lower)):
        has_several_seeds = len(seeds) > 1
        errors.append(
            difference.seed_error
            if has_several_seeds
            else _estimate_seed_error(reference_runs, metric)
        )
    return {
        "higher_value": fmean(_get_metric(higher[seed], metric) for seed in seeds),
        "lower_value": fmean(_get_metric(lower[seed], metric) for seed in seeds),
        "seeds": len(seeds),
        **run_paired_test(difference.mean, errors),
    }


def decide_verdict(intervals: Sequence[tuple[float, float]]) -> str:
    """Return a claim's verdict from the confidence interval of each contrast's difference.

    An interval above 0 supports the claim, and one below 0 contradicts it. One contradiction
    refutes the claim. Without any, it is reproduced if all intervals support it, partly reproduced
    if some do, and inconclusive if none does.
    """
    if any(high < 0 for _, high in intervals):
        return NOT_REPRODUCED
    support_count = sum(low > 0 for low, _ in intervals)
    if support_count:
        return REPRODUCED if support_count == len(intervals) else PARTLY_REPRODUCED
    return INCONCLUSIVE


def evaluate_claim(
    claim: Claim, runs: Sequence[FinishedJob], reference_runs: Sequence[FinishedJob] = ()
) -> list[dict[str, Any]]:
    """Return a row of claims.csv for each contrast. Its values are NaN if `runs` lacks a row.

    Args:
        claim: The claim to test.
        runs: The runs of one experiment on one dataset.
        reference_runs: Runs with several seeds on that dataset. They provide the variance of
            training for a contrast of stochastic models that has only one seed.
    """
    outcomes = _group_outcomes(runs)
    rows = []
    for contrast in claim.contrasts:
        values = dict.fromkeys(("difference", "ci_low", "ci_high"), math.nan)
        if contrast.higher in outcomes and contrast.lower in outcomes:
            values = _test_contrast(
                contrast, outcomes[contrast.higher], outcomes[contrast.lower], reference_runs
            )
        rows.append(asdict(contrast) | values)
    verdict = decide_verdict([(row["ci_low"], row["ci_high"]) for row in rows])
    return [{"claim": claim.text, "verdict": verdict} | row for row in rows]

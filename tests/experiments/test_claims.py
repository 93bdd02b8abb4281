"""Verdicts on simulated results with a known answer."""

from types import SimpleNamespace

import numpy as np
import pytest

from recbole_spectral.experiments.execution.jobs import FinishedJob, JobOutcome
from recbole_spectral.experiments.reproduction.claims import Claim, Contrast, evaluate_claim
from recbole_spectral.experiments.results import RunResult

USER_VALUES = np.random.default_rng(0).uniform(0.2, 0.4, 500)
EFFECTS = {"base": 0, "copy": 0, "better": 0.03, "worse": -0.03}


def simulate_runs(seed_count, seed_deviation=0.001, is_deterministic=False):
    random = np.random.default_rng(1)
    runs = []
    for name, effect in EFFECTS.items():
        for seed in range(seed_count):
            values = USER_VALUES + effect + random.normal(0, seed_deviation)
            values += random.normal(0, 0.01, len(values))
            outcome = JobOutcome(
                RunResult(test_result={"ndcg": values.mean()}),
                is_deterministic=is_deterministic,
                per_user={"user": np.arange(len(values)), "ndcg": values},
            )
            job = SimpleNamespace(setting_name=name, settings={"seed": seed})
            runs.append(FinishedJob(job, outcome))
    return runs


def create_claim(*rows, factor=1):
    return Claim("claim", [Contrast("ndcg", row, "base", factor) for row in rows])


@pytest.mark.parametrize(
    ("claim", "expected"),
    [
        (create_claim("better"), "reproduced"),
        (create_claim("worse"), "not reproduced"),
        (create_claim("copy"), "inconclusive"),
        (create_claim("better", "worse"), "not reproduced"),
        (create_claim("better", "copy"), "partly reproduced"),
        (create_claim("copy", "worse"), "not reproduced"),
        (create_claim("copy", factor=0.95), "reproduced"),
        (create_claim("better", factor=1.2), "not reproduced"),  # The true factor is 1.1.
        (create_claim("better", "absent"), "partly reproduced"),
        (create_claim("absent"), "inconclusive"),
    ],
)
def test_verdict_matches_true_effects(claim, expected):
    assert {row["verdict"] for row in evaluate_claim(claim, simulate_runs(3))} == {expected}


def test_interval_contains_true_difference():
    (row,) = evaluate_claim(create_claim("better"), simulate_runs(3))

    assert 0.02 < row["ci_low"] < 0.03 < row["ci_high"] < 0.04
    assert row["difference"] == pytest.approx(row["higher_value"] - row["lower_value"])


@pytest.mark.parametrize(
    ("reference_runs", "is_deterministic", "expected"),
    [
        ([], True, "reproduced"),
        ([], False, "inconclusive"),
        (simulate_runs(3), False, "reproduced"),
        (simulate_runs(3, seed_deviation=0.05), False, "inconclusive"),
    ],
    ids=["deterministic", "unknown_variance", "small_variance", "large_variance"],
)
def test_single_seed_uses_variance_of_reference_runs(reference_runs, is_deterministic, expected):
    runs = simulate_runs(1, is_deterministic=is_deterministic)

    (row,) = evaluate_claim(create_claim("better"), runs, reference_runs)

    assert row["verdict"] == expected

"""Statistics of sequential models, which have several test rows per user."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from recbole_spectral import compare
from recbole_spectral.evaluation.paired_tests import compare_with_baseline
from recbole_spectral.experiments.execution.jobs import JobOutcome
from tests.datasets import INTER_HEADER, write_dataset


@pytest.mark.parametrize("seeds", [[1], [1, 2]], ids=["one_seed", "two_seeds"])
def test_paired_test_equals_cluster_robust_regression(seeds):
    random = np.random.default_rng(0)
    users = random.permutation(np.repeat(np.arange(12), np.arange(1, 13)))
    baseline = random.random(len(users))
    differences = random.normal(size=len(users)) + 0.1 * users
    runs = {
        label: {seed: {"user": users, "ndcg": values} for seed in seeds}
        for label, values in {"model": baseline + differences, "baseline": baseline}.items()
    }

    (row,) = compare_with_baseline(runs, "baseline", deterministic_labels=runs).to_dict("records")

    mean = differences.mean()
    residual_sums = np.bincount(users, differences - mean)
    standard_error = np.sqrt(12 / 11 * np.sum(residual_sums**2)) / len(users)
    assert row["users"] == 12
    assert row["difference"] == pytest.approx(mean)
    assert row["p"] == pytest.approx(2 * stats.t.sf(abs(mean) / standard_error, 11))
    assert row["ci_high"] == pytest.approx(mean + stats.t.ppf(0.975, 11) * standard_error)


def test_comparison_averages_rows_and_groups_users():
    random = np.random.default_rng(0)
    rows = [
        (user, item, timestamp)
        for user in range(9)
        for timestamp, item in enumerate(random.permutation(50)[: 6 + 5 * user])
    ]
    settings = write_dataset(rows, header=f"{INTER_HEADER}\ttimestamp:float")
    settings |= {"eval_args": {"split": {"RS": [0.6, 0.2, 0.2]}, "order": "TO"}}
    settings |= {"epochs": 1, "metric_decimal_place": 10, "MAX_ITEM_LIST_LENGTH": 3}

    table = compare(["GRU4Rec", "NARM"], out="out", **settings)

    difference = pd.read_csv("out/significance.csv").set_index("metric")["difference"]["ndcg@10"]
    assert difference == pytest.approx(table["ndcg@10"][0] - table["ndcg@10"][1], abs=1e-5)
    outcome = JobOutcome.load(Path(f"out/runs/{table['run'][0]}.npz"))
    # Activity increases with the user index, which starts at 1, so each tercile has 3 of 9 users.
    activity_groups = (outcome.per_user["user"] - 1) // 3
    expected = pd.Series(outcome.per_user["ndcg@10"]).groupby(activity_groups).mean()
    assert outcome.groups["ndcg_by_activity"] == pytest.approx(list(expected))

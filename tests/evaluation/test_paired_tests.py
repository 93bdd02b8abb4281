"""Paired tests over users and seeds, and Holm's correction."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from recbole_spectral.evaluation.paired_tests import (
    StandardError,
    apply_holm_correction,
    compare_with_baseline,
    run_paired_test,
)

RNG = np.random.default_rng(0)
BASELINE_VALUES = RNG.random(80)
BETTER_VALUES = BASELINE_VALUES + 0.1 + 0.1 * RNG.normal(size=80)


def create_run(users, values):
    return {"user": np.array(users), "ndcg": np.array(values)}


@pytest.fixture(scope="module", params=[[1], [1, 2, 3]], ids=["one_seed", "repeated_seeds"])
def comparison(request):
    """Compare a better and an equal model with the baseline. Every seed has the same values."""
    values = {"better": BETTER_VALUES, "equal": BASELINE_VALUES, "baseline": BASELINE_VALUES}
    runs = {
        label: dict.fromkeys(request.param, create_run(range(80), values[label]))
        for label in values
    }
    return (
        compare_with_baseline(runs, "baseline", deterministic_labels=runs)
        .set_index("model")
        .to_dict("index")
    )


def test_result_matches_scipy_paired_t_test(comparison):
    expected = stats.ttest_rel(BETTER_VALUES, BASELINE_VALUES)

    row = comparison["better"]

    assert row["users"] == 80
    assert row["p"] == pytest.approx(expected.pvalue, rel=1e-9, abs=0)
    assert (row["ci_low"], row["ci_high"]) == pytest.approx(tuple(expected.confidence_interval()))


def test_holm_correction_spans_all_models_except_baseline(comparison):
    row = comparison["better"]

    assert list(comparison) == ["better", "equal"]
    assert row["p_holm"] == 2 * row["p"]
    assert row["p_holm"] < 1e-6


def test_equal_model_has_p_value_one(comparison):
    row = comparison["equal"]

    assert (row["difference"], row["p"], row["p_holm"]) == (0, 1, 1)


@pytest.mark.parametrize(
    ("model_value", "expected_p"), [(0.1 + 0.2, 1), (0.4, 0)], ids=["rounding_error", "real_gain"]
)
def test_constant_difference_is_significant_unless_it_is_rounding_error(model_value, expected_p):
    runs = {
        "model": {1: create_run([1, 2], [model_value, model_value])},
        "baseline": {1: create_run([1, 2], [0.3, 0.3])},
    }

    assert (
        compare_with_baseline(runs, "baseline", deterministic_labels=runs)["p"].item() == expected_p
    )


def test_rows_are_paired_by_seed_and_user_id():
    runs = {
        "model": {1: create_run([7, 8, 6], [1.0, 5.0, np.nan]), 2: create_run([8, 9], [4.0, 9.0])},
        "baseline": {
            1: create_run([8, 7, 6], [2.0, 0.0, 3.0]),
            2: create_run([8, 9], [3.0, 3.0]),
            3: create_run([0], [9.0]),
        },
    }

    (row,) = compare_with_baseline(runs, "baseline", deterministic_labels=runs).to_dict("records")

    assert row["users"] == 3
    assert row["difference"] == (1 + 2 + 6) / 3  # The mean differences of users 7, 8 and 9.


@given(st.lists(st.floats(0, 1), max_size=8))
def test_holm_correction_matches_definition_and_ignores_nan(p_values):
    # Holm's method multiplies the k-th smallest of m p-values by m - k, where k starts at 0. The
    # adjusted p is the largest such product among the p-values up to p, capped at 1.
    products = [(p, (len(p_values) - k) * p) for k, p in enumerate(sorted(p_values))]
    expected = [
        min(1, max(product for other_p, product in products if other_p <= p)) for p in p_values
    ]

    adjusted = apply_holm_correction(np.array([*p_values, np.nan]))

    np.testing.assert_allclose(adjusted, [*expected, np.nan])


def simulate_p_values(seed_count, seed_deviation, user_deviation, repeat_count, effect=0):
    """Test models whose difference has a random term per seed, per user and per (seed, user)."""
    random = np.random.default_rng(0)
    p_values = []
    for _ in range(repeat_count):
        differences = (
            effect
            + seed_deviation * random.normal(size=(seed_count, 1))
            + user_deviation * random.normal(size=100)
            + 0.1 * random.normal(size=(seed_count, 100))
        )
        errors = [StandardError.from_sample(differences.mean(axis)) for axis in (0, 1)]
        p_values.append(run_paired_test(differences.mean(), errors)["p"])
    return np.array(p_values)


@pytest.mark.parametrize(
    ("seed_count", "seed_deviation", "user_deviation"),
    [(2, 0.05, 0), (3, 0.02, 0.2), (5, 0, 0.3)],
    ids=["seeds_dominate", "both", "users_dominate"],
)
def test_equal_stochastic_models_are_significant_in_at_most_5_percent(
    seed_count, seed_deviation, user_deviation
):
    p_values = simulate_p_values(seed_count, seed_deviation, user_deviation, repeat_count=200)

    assert (p_values < 0.05).mean() <= 0.05


def test_difference_of_five_standard_errors_is_detected_with_five_seeds():
    p_values = simulate_p_values(5, 0.02, 0, effect=0.05, repeat_count=50)

    assert (p_values < 0.05).mean() > 0.8


def test_interval_combines_t_intervals_of_users_and_seeds():
    random = np.random.default_rng(1)
    differences = 0.3 + random.normal(size=(4, 1)) / 10 + random.normal(size=(4, 30))
    runs = {
        "model": {seed: create_run(range(30), row) for seed, row in enumerate(differences)},
        "baseline": dict.fromkeys(range(4), create_run(range(30), np.zeros(30))),
    }

    (row,) = compare_with_baseline(runs, "baseline", ["baseline"]).to_dict("records")

    def compute_half_width(level):
        tests = (stats.ttest_1samp(differences.mean(axis), 0) for axis in (0, 1))
        return np.hypot(*(np.ptp(test.confidence_interval(1 - level)) / 2 for test in tests))

    assert row["ci_high"] - row["difference"] == pytest.approx(compute_half_width(0.05))
    assert compute_half_width(row["p"]) == pytest.approx(differences.mean())


def test_stochastic_model_with_one_seed_has_no_p_value():
    runs = {
        "model": {1: create_run(range(80), BETTER_VALUES)},
        "baseline": {1: create_run(range(80), BASELINE_VALUES)},
    }

    (row,) = compare_with_baseline(runs, "baseline", ["baseline"]).to_dict("records")

    assert row["difference"] > 0
    assert np.isnan([row["p"], row["p_holm"], row["ci_low"]]).all()

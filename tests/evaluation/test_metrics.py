"""The metrics match dense references, worked examples and unpatched RecBole."""

import inspect

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from recbole.evaluator import metrics_dict

from recbole_spectral.evaluation.metrics import ACCURACY_METRICS, find_pareto_front
from recbole_spectral.ranking.top_k import PADDING
from recbole_spectral.recbole_plugin.evaluation.metrics import PRU, Nov
from tests import reference

CONFIG = {"topk": [1], "device": "cpu", "metric_decimal_place": 9}


def compute_nov(recommendations, item_degrees, user_count):
    return Nov(CONFIG).overall(np.array(recommendations), np.ones(user_count), item_degrees)


def compute_pru(recommendations, item_degrees):
    return PRU(CONFIG).overall(np.array(recommendations), None, item_degrees)


@given(seed=st.integers(0, 9999), k=st.integers(1, 12), user_count=st.integers(2, 30))
def test_popularity_metrics_match_reference_with_ties_and_padding(seed, k, user_count):
    rng = np.random.default_rng(seed)
    history = rng.random((user_count, 20)) < 0.3
    history[:2, 1] = True
    item_degrees = history.sum(0)
    recommendations = np.array([1 + rng.permutation(19)[:k] for _ in range(6)])
    list_lengths = rng.integers(k + 1, size=(5, 1))
    recommendations[1:][np.arange(k) >= list_lengths] = PADDING

    pru = compute_pru(recommendations, item_degrees)
    nov = compute_nov(recommendations, item_degrees, history.any(1).sum())

    assert pru == pytest.approx(reference.compute_pru(recommendations, item_degrees))
    assert nov == pytest.approx(reference.compute_novelty(recommendations, history))


def test_nov_is_mean_normalized_self_information():
    nov = compute_nov([[1, 2, 3]], np.array([0, 16, 4, 0]), user_count=16)

    assert nov == pytest.approx((0 + 0.5 + 1) / 3)


def test_pru_is_one_when_items_are_sorted_by_popularity():
    assert compute_pru([[1, 2, 3]], np.array([0, 16, 4, 0])) == pytest.approx(1)


def test_nov_is_zero_without_recommendations():
    assert compute_nov([[PADDING] * 3] * 2, np.array([0, 2, 2]), user_count=5) == 0


@pytest.mark.parametrize(
    "recommendations", [[[PADDING] * 3] * 2, [[1, 2]]], ids=["empty", "equal_degrees"]
)
def test_pru_is_zero_when_correlation_is_undefined(recommendations):
    assert compute_pru(recommendations, np.array([0, 2, 2])) == 0


@pytest.mark.parametrize("name", ACCURACY_METRICS)
@given(seed=st.integers(0, 9999), k=st.integers(1, 12))
def test_accuracy_metric_matches_unpatched_recbole(name, seed, k):
    rng = np.random.default_rng(seed)
    hits = rng.random((30, k)) < rng.random((30, 1))
    relevant_counts = hits.sum(1) + rng.integers(1, 3, size=30)
    arguments = (hits, relevant_counts) if name in ("ndcg", "map", "recall") else (hits,)
    expected = inspect.unwrap(metrics_dict[name].metric_info)(None, *arguments)

    np.testing.assert_array_equal(ACCURACY_METRICS[name](hits, relevant_counts), expected)


def test_pareto_front_contains_nondominated_points_and_their_duplicates():
    points = np.array([[1, 3], [2, 2], [1, 2], [3, 1], [2, 2], [0, 0]])

    assert find_pareto_front(points).tolist() == [True, True, False, True, True, False]

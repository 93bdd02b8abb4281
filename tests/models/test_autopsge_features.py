"""AutoPSGE's history features and item statistics match their formulas."""

import itertools

import numpy as np
import pytest

from recbole_spectral.data.csr import normalize_by_degrees, select_users, to_binary_matrix
from recbole_spectral.data.interactions import Interactions
from recbole_spectral.data.temporal import TimeScale
from recbole_spectral.math.sparse import SparseMatrix
from recbole_spectral.models.autopsge.history_features import (
    HistoryFeatures,
    compute_transitions,
    compute_trends,
)
from recbole_spectral.models.autopsge.neighbors import ItemNeighbors

USER_COUNT = 9
ITEM_COUNT = 12
ROW_COUNT = 90
TIME_SCALE = TimeScale(span=1.0, now=1.0, median_weight=1.0)


@pytest.fixture(scope="module")
def log():
    random = np.random.default_rng(0)
    users = random.integers(1, USER_COUNT, ROW_COUNT)
    items = random.integers(1, ITEM_COUNT, ROW_COUNT)
    return Interactions(users, items, (USER_COUNT, ITEM_COUNT), random.random(ROW_COUNT))


def list_items_by_time(log, user):
    rows = log[log.users == user]
    return rows.items[np.argsort(rows.times)].tolist()


def compute_pair_features(log, user):
    rows = select_users(log, np.array([user]))
    return HistoryFeatures.from_interactions(rows, TIME_SCALE, ["recency", "counts"]).features


def test_recency_decays_with_position_of_last_occurrence(log):
    for user in range(1, USER_COUNT):
        newest_first = list_items_by_time(log, user)[::-1]
        positions = np.array([newest_first.index(item) for item in np.unique(newest_first)])

        recency = compute_pair_features(log, user)["recency"]

        np.testing.assert_allclose(recency[:, 1], np.exp(-positions / 3), rtol=1e-5)


def test_counts_are_log_row_counts(log):
    for user in range(1, USER_COUNT):
        _, row_counts = np.unique(list_items_by_time(log, user), return_counts=True)

        counts = compute_pair_features(log, user)["counts"]

        np.testing.assert_allclose(counts[:, 0], np.log(row_counts), rtol=1e-5)


def test_transitions_decay_with_distance(log):
    counts = np.zeros((ITEM_COUNT, ITEM_COUNT))
    for user in range(1, USER_COUNT):
        items = list_items_by_time(log, user)
        for source, target in itertools.combinations(range(len(items)), 2):
            if target - source <= 8 and items[source] != items[target]:
                counts[items[source], items[target]] += np.exp((source - target) / 2.5)
    factors = np.bincount(log.items).clip(1) ** -0.4

    transitions = compute_transitions(log).toarray()

    np.testing.assert_allclose(transitions, np.outer(factors, factors) * counts, rtol=1e-5)


def test_trends_compare_decayed_and_total_row_counts(log):
    decays = np.exp(-(1 - log.times) / 0.1)
    recent = np.array([decays[log.items == item].sum() for item in range(ITEM_COUNT)])
    expected = np.log((recent + 0.5) / (np.bincount(log.items) * recent.sum() / ROW_COUNT + 0.5))

    trends = compute_trends(log, TIME_SCALE, counts_repeats=True)

    np.testing.assert_allclose(trends[:, 2], expected, atol=1e-6)


def test_neighbors_are_sorted_off_diagonal_gram_entries(log):
    matrix = normalize_by_degrees(to_binary_matrix(log), 0.3, 0.4)
    gram = (matrix.T @ matrix).toarray() * (1 - np.eye(ITEM_COUNT))

    neighbors = ItemNeighbors.from_matrix(SparseMatrix(matrix))

    entries = np.take_along_axis(gram, neighbors.items.numpy(), 1)
    np.testing.assert_allclose(neighbors.similarities, -np.sort(-gram), rtol=1e-5)
    np.testing.assert_allclose(entries, neighbors.similarities, rtol=1e-5)

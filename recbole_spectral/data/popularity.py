"""Item popularity that decays with age, and the selection of its half-life."""

import math
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from recbole_spectral.data.csr import compute_degrees
from recbole_spectral.data.holdouts import MAX_HOLDOUT_COUNT, HoldoutStrategy, iter_holdouts
from recbole_spectral.data.interactions import Interactions
from recbole_spectral.data.temporal import TimeScale, factorize_pairs

# The candidates, as fractions of the log's time span. The first of equally good ones is selected.
_HALF_LIVES = (math.inf, *(2.0**-exponent for exponent in range(11)))
_MAX_ROW_COUNT = 2_000_000  # A larger log is subsampled by user for the selection.
_MIN_NEW_USER_COUNT = 30  # A holdout with fewer new users is evaluated on all its users.
_SUFFICIENT_USER_COUNT = 2000  # No further holdout is drawn after this many evaluated users.
_CUTOFF = 20  # The K of the NDCG@K that the selection maximizes.
# The weight of an item's degree, which only orders the items whose decayed popularity underflows.
_TIE_WEIGHT = 1e-20


def compute_pair_ages(
    interactions: Interactions, counts_repeats: bool
) -> tuple[NDArray, NDArray[np.float64]]:
    """Return the item of each distinct pair, and the age of its newest row.

    Args:
        interactions: Rows with timestamps.
        counts_repeats: As in `TimeScale.from_interactions`. Ages are fractions of that time span.
    """
    assert interactions.times is not None
    time_scale = TimeScale.from_interactions(interactions, True, counts_repeats)
    pair_keys, pair_indices = factorize_pairs(interactions)
    newest_times = np.full(len(pair_keys), -np.inf)
    np.maximum.at(newest_times, pair_indices, interactions.times)
    ages = (time_scale.now - newest_times).clip(0) / time_scale.span
    return pair_keys % interactions.shape[1], ages


def sum_decayed_pairs(items: NDArray, ages: NDArray, half_life: float, item_count: int) -> NDArray:
    """Compute each item's sum of `0.5^(age / half_life)` over its pairs."""
    return np.bincount(items, 0.5 ** (ages / half_life), item_count)


def select_half_life(interactions: Interactions) -> float:
    """Return the half-life under which popularity best predicts the items of new users.

    Each holdout is the newest tenth of the rows before the previous one. The result is infinite if
    decay does not help, or if the log has no timestamps.
    """
    if interactions.times is None:
        return math.inf
    stride = math.ceil(len(interactions) / _MAX_ROW_COUNT)
    sample = interactions[interactions.users % stride == 0] if stride > 1 else interactions
    discounts = 1 / np.log2(np.arange(_CUTOFF) + 2)
    ndcg_sums = np.zeros(len(_HALF_LIVES))
    user_count = 0
    for holdout in islice(iter_holdouts(sample, HoldoutStrategy("future"), 0), MAX_HOLDOUT_COUNT):
        relevant_counts = compute_degrees(holdout.test_matrix)[0]
        users = np.flatnonzero(relevant_counts * (compute_degrees(holdout.train_matrix)[0] == 0))
        if len(users) < _MIN_NEW_USER_COUNT:
            users = np.flatnonzero(relevant_counts)
        ideal_dcg = discounts.cumsum()[relevant_counts[users].clip(max=_CUTOFF) - 1]
        gains = holdout.test_matrix[users].T @ (1 / ideal_dcg)  # By item, summed over the users.
        items, ages = compute_pair_ages(holdout.train_interactions, counts_repeats=True)
        for index, half_life in enumerate(_HALF_LIVES):
            popularity = sum_decayed_pairs(items, ages, half_life, len(gains))
            top_items = np.argsort(-popularity, kind="stable")[:_CUTOFF]
            ndcg_sums[index] += gains[top_items] @ discounts[: len(top_items)]
        user_count += len(users)
        if user_count >= _SUFFICIENT_USER_COUNT:
            break
    return _HALF_LIVES[ndcg_sums.argmax()]


def compute_recent_popularity(interactions: Interactions, degrees: NDArray) -> NDArray:
    """Compute each item's number of users, decayed with the half-life of `select_half_life`.

    Args:
        interactions: The training rows.
        degrees: The item degrees of those rows, which are the result without decay.
    """
    half_life = select_half_life(interactions)
    if half_life == math.inf:
        return degrees
    items, ages = compute_pair_ages(interactions, counts_repeats=True)
    return sum_decayed_pairs(items, ages, half_life, len(degrees)) + _TIE_WEIGHT * degrees

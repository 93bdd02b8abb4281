"""Temporal order, time scales and repeated pairs of interactions.

Durations are fractions of the log's time span, so that no constant is specific to one dataset.
"""

import math
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recbole_spectral.data.csr import to_binary_matrix
from recbole_spectral.data.interactions import Interactions
from recbole_spectral.data.time_ranges import OUTLIER_FRACTION


class TimeScale(NamedTuple):
    """The scales that normalize the timestamps and weights of a log.

    Attributes:
        span: The duration of the log, in the unit of its timestamps. It is 1 if the log has no
            timestamps, or if the duration is 0.
        now: The end of the log, from which the age of a row is measured. NaN means that each
            user's last interaction is that user's current time.
        median_weight: The median of the positive weights, or 1 without weights.
    """

    span: float
    now: float
    median_weight: float

    @classmethod
    def from_interactions(
        cls, interactions: Interactions, has_global_now: bool, counts_repeats: bool = False
    ) -> "TimeScale":
        """Estimate the scales of a log.

        The start and the end of the log are quantiles that exclude `OUTLIER_FRACTION` of the
        timestamps at each end, so that a few mistyped dates do not change them.

        Args:
            interactions: Rows in any order.
            has_global_now: Whether the end of the log is the current time of all users.
            counts_repeats: Whether the quantiles are over all rows. By default they are over the
                distinct (user, item) pairs, so that one user's repeats cannot move them.
        """
        first_rows = last_rows = interactions
        if not counts_repeats and (
            interactions.times is not None or interactions.weights is not None
        ):
            first_rows = drop_repeats(interactions, keep="first")
            last_rows = drop_repeats(interactions)
        start = 0 if first_rows.times is None else np.quantile(first_rows.times, OUTLIER_FRACTION)
        end = 1 if last_rows.times is None else np.quantile(last_rows.times, 1 - OUTLIER_FRACTION)
        weights = np.ones(1) if last_rows.weights is None else last_rows.weights
        weights = weights[weights > 0]
        median_weight = float(np.median(weights)) if len(weights) else 1.0
        return cls(
            span=float(end - start) or 1.0,
            now=float(end) if has_global_now else math.nan,
            median_weight=median_weight,
        )

    def compute_ages(self, interactions: Interactions) -> NDArray:
        """Compute `max(now - time, 0) / span` for each row."""
        assert interactions.times is not None
        return (self.now - interactions.times).clip(0) / self.span


def _compute_pair_keys(interactions: Interactions) -> NDArray[np.int64]:
    return interactions.users.astype(np.int64) * interactions.shape[1] + interactions.items


def factorize_pairs(interactions: Interactions) -> tuple[NDArray, NDArray]:
    """Encode the distinct (user, item) pairs.

    Returns:
        The distinct keys `user * n_items + item` in ascending order, which is the order of the
        entries of the binary matrix, and each row's index into those keys.
    """
    return np.unique(_compute_pair_keys(interactions), return_inverse=True)


def count_pair_rows(interactions: Interactions) -> NDArray:
    """For each row, count the rows that have its user and its item."""
    if to_binary_matrix(interactions).nnz == len(interactions):
        return np.ones(len(interactions), dtype=int)
    pair_indices = factorize_pairs(interactions)[1]
    return np.bincount(pair_indices)[pair_indices]


def drop_repeats(
    interactions: Interactions, keep: Literal["first", "last"] = "last"
) -> Interactions:
    """Keep one row of each (user, item) pair, in the original row order.

    Args:
        interactions: Rows in any order. On equal or absent timestamps the later row is newer.
        keep: Whether a pair's oldest or newest row is kept.
    """
    if to_binary_matrix(interactions).nnz == len(interactions):
        return interactions
    order = argsort_by_user_and_time(interactions)
    if keep == "last":
        order = order[::-1]
    pair_keys = _compute_pair_keys(interactions)[order]
    return interactions[np.sort(order[np.unique(pair_keys, return_index=True)[1]])]


def argsort_by_user_and_time(interactions: Interactions) -> NDArray:
    """Return the indices that sort the rows by user, then by time, then by row order."""
    if interactions.times is None:
        return np.argsort(interactions.users, kind="stable")
    return np.lexsort((interactions.times, interactions.users))


def compute_recency_ranks(interactions: Interactions) -> NDArray[np.int32]:
    """Rank each user's interactions from newest to oldest.

    Args:
        interactions: Rows in any order. On equal timestamps the later row is newer.

    Returns:
        Ranks of shape (row_count,), where 0 is a user's newest interaction.
    """
    order = argsort_by_user_and_time(interactions)
    last_index_by_user = np.bincount(interactions.users).cumsum() - 1
    ranks = np.empty(len(order), dtype=np.int32)
    ranks[order] = last_index_by_user[interactions.users[order]] - np.arange(len(order))
    return ranks

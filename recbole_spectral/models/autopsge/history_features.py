"""Features that are derived from timestamps, repeats and weights.

Ages are fractions of the log's time span. A decay scale is the distance at which a weight falls
to 1/e. A visit is a user's rows of one timestamp. The relative weight of a (user, item) pair is
the sum of its rows' weights divided by the median weight, or its row count without weights.

The group "trend" describes an item's recent popularity (see `compute_trends`). Each other group
has columns for every pair of a history. Three groups weight the pair in the filter's input:

- "counts" is the log of the pair's row count.
- "weights" is log1p of the relative weight, and the same minus the user's mean.
- "recency" has 3 decays by the pair's position from the end of the history, and 2 by its age.

One group scores the items that follow or precede the pair's item in the histories of all users:

- "transitions" is the first 2 columns of "recency", so that the last few items count most.

Two groups score the items whose features are similar to those of the pair's item:

- "content" is a constant 1.
- "recent_content" is the first 2 columns of "recency".

Two groups score the pair's own item, for data in which users return to an item:

- "repeats" is a constant 1, the log of the row count, and log1p of the relative weight.
- "habits" describes how recently and regularly the user returns. It has row counts that decay by
  age or by the number of later visits, both decays of the newest row, and the rows per visit.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray
from torch import Tensor

from recbole_spectral.data.csr import (
    build_binary_matrix,
    compute_degree_power,
    expand_row_indices,
    to_binary_matrix,
    with_values,
)
from recbole_spectral.data.interactions import Interactions
from recbole_spectral.data.temporal import (
    TimeScale,
    argsort_by_user_and_time,
    compute_recency_ranks,
    count_pair_rows,
    factorize_pairs,
)

SHORT_TERM_COLUMNS = slice(2)  # The columns of "recency" that cover only the last few items.
CONTENT_GROUPS = ("content", "recent_content")
_RECENCY_POSITION_SCALES = (0.7, 3, 15)
_RECENCY_AGE_SCALES = (0.02, 0.1)
_HABIT_AGE_SCALES = (0.02, 0.1, 0.4)
_HABIT_LAST_AGE_SCALE = 0.05
_HABIT_VISIT_SCALES = (3, 10)
_TREND_AGE_SCALES = (0.003, 0.02, 0.1)
_TRANSITION_DISTANCE_SCALE = 2.5  # In positions of a user's history.
_MAX_TRANSITION_DISTANCE = 8
_TRANSITION_DEGREE_EXPONENT = -0.4
_MAX_TRANSITION_ROW_COUNT = 3_000_000  # Only the newest rows are counted, to bound the memory.


@dataclass(frozen=True)
class HistoryFeatures:
    """The histories of a batch of users, with the features of their pairs.

    Attributes:
        matrix: The binary histories, shape (users, items).
        features: By group, an array of shape (entries of `matrix`, columns of the group).
    """

    matrix: sp.csr_array
    features: dict[str, NDArray]

    @classmethod
    def from_interactions(
        cls, interactions: Interactions, time_scale: TimeScale, groups: Collection[str]
    ) -> Self:
        """Compute the pair features of the batch.

        Args:
            interactions: All rows of the users in the batch.
            time_scale: The units of ages and weights.
            groups: The feature groups, in the order of `features`. "trend" is ignored.
        """
        matrix = to_binary_matrix(interactions)
        pair_groups = [group for group in groups if group != "trend"]
        if not pair_groups:
            return cls(matrix, {})
        columns = _compute_columns(interactions, expand_row_indices(matrix), time_scale, groups)
        return cls(
            matrix, {group: np.stack(columns[group], 1, dtype="f4") for group in pair_groups}
        )

    def get_excluded_pairs(self, repeatable: bool) -> sp.csr_array:
        """Return the pairs that must not be candidates: the histories, or none if `repeatable`."""
        return build_binary_matrix([], [], self.matrix.shape) if repeatable else self.matrix

    def with_weights(self, weights: NDArray) -> sp.csr_array:
        """Return `matrix` with one of `weights` as the value of each entry."""
        return with_values(self.matrix, weights)


def _compute_columns(
    interactions: Interactions, pair_users: NDArray, time_scale: TimeScale, groups: Collection[str]
) -> dict[str, list[NDArray]]:
    """Compute the columns of at least `groups`. Like `pair_users`, each has shape (pairs,)."""
    _, pair_indices = factorize_pairs(interactions)

    def sum_by_pair(values: NDArray | None) -> NDArray:
        return np.bincount(pair_indices, values, len(pair_users))

    def minimize_by_pair(values: NDArray) -> NDArray:
        minima = np.full(len(pair_users), np.inf)
        np.minimum.at(minima, pair_indices, values.astype(float))
        return minima

    row_counts = sum_by_pair(None)
    weights = (
        row_counts * time_scale.median_weight
        if interactions.weights is None
        else sum_by_pair(interactions.weights)
    )
    log_weights = np.log1p(weights / time_scale.median_weight)
    user_means = (
        np.bincount(pair_users, log_weights)[pair_users] / np.bincount(pair_users)[pair_users]
    )
    columns = {"counts": [np.log(row_counts)], "weights": [log_weights, log_weights - user_means]}
    columns["content"] = [np.ones(len(pair_users))]
    row_ages = _compute_row_ages(interactions, time_scale)
    ages = minimize_by_pair(row_ages)
    if not {"recency", "transitions", "recent_content"}.isdisjoint(groups):
        positions = minimize_by_pair(compute_recency_ranks(interactions))
        columns["recency"] = [
            *(np.exp(-positions / scale) for scale in _RECENCY_POSITION_SCALES),
            *(np.exp(-ages / scale) for scale in _RECENCY_AGE_SCALES),
        ]
        columns["transitions"] = columns["recent_content"] = columns["recency"][SHORT_TERM_COLUMNS]
    if "repeats" in groups:
        columns["repeats"] = [np.ones(len(pair_users)), *columns["counts"], log_weights]
    if "habits" in groups:
        visit_ranks = _compute_visit_ranks(interactions)
        oldest_rank_by_user = np.zeros(interactions.shape[0])
        np.maximum.at(oldest_rank_by_user, interactions.users, visit_ranks)
        columns["habits"] = [
            *(np.log1p(sum_by_pair(np.exp(-row_ages / scale))) for scale in _HABIT_AGE_SCALES),
            np.exp(-ages / _HABIT_LAST_AGE_SCALE),
            np.exp(-minimize_by_pair(visit_ranks)),
            *(np.log1p(sum_by_pair(np.exp(-visit_ranks / scale))) for scale in _HABIT_VISIT_SCALES),
            row_counts / (oldest_rank_by_user[pair_users] + 2),  # Rows / (visits + 1).
        ]
    return columns


def _compute_row_ages(interactions: Interactions, time_scale: TimeScale) -> NDArray:
    """Measure ages from the global current time or the user's newest row, whichever is later."""
    if interactions.times is None:
        return np.zeros(len(interactions))
    now_by_user = np.full(interactions.shape[0], np.nan_to_num(time_scale.now, nan=-np.inf))
    np.maximum.at(now_by_user, interactions.users, interactions.times)
    return (now_by_user[interactions.users] - interactions.times) / time_scale.span


def _compute_visit_ranks(interactions: Interactions) -> NDArray:
    """Count the later visits of each row's user. A visit is a user's rows of one timestamp."""
    ranks = np.zeros(len(interactions))
    if interactions.times is not None:
        order = argsort_by_user_and_time(interactions)
        users = interactions.users[order]
        visit_indices = np.r_[0, np.diff(interactions.times[order]) != 0].cumsum()
        last_rows = np.bincount(users).cumsum()[users] - 1
        ranks[order] = visit_indices[last_rows] - visit_indices
    return ranks


def compute_trends(
    interactions: Interactions, time_scale: TimeScale, counts_repeats: bool = False
) -> NDArray:
    """Compare each item's recent popularity with its overall popularity.

    With n_i the item's count, c_i its count after decay by age, and N and C their sums, the trend
    at one decay scale is log((c_i + 0.5) / (n_i C / N + 0.5)). The pseudocount 0.5 keeps it near 0
    for a rare item.

    Args:
        interactions: Rows with timestamps.
        time_scale: The current time and the unit of ages.
        counts_repeats: Whether every row counts. By default each user of an item counts once,
            with the mean decay of their rows.

    Returns:
        Shape (items, 4): the trends at three scales, and log n_i.
    """
    weights = np.ones(len(interactions)) if counts_repeats else 1 / count_pair_rows(interactions)
    counts = np.bincount(interactions.items, weights, interactions.shape[1])
    ages = time_scale.compute_ages(interactions)
    trends = []
    for scale in _TREND_AGE_SCALES:
        recent = np.bincount(interactions.items, weights * np.exp(-ages / scale), len(counts))
        trends.append(np.log((recent + 0.5) / (counts * recent.sum() / counts.sum() + 0.5)))
    return np.stack([*trends, np.log(counts.clip(1))], 1, dtype="f4")


def compute_trend_factors(trends: Tensor, weights: Tensor) -> Tensor:
    """Compute `exp(trends @ weights)`, clamped so that the square of a score is finite."""
    return (trends @ weights).clamp(-30, 30).exp()


def compute_transitions(interactions: Interactions) -> sp.csr_array:
    """Count how often item j follows item i in a history.

    Returns:
        Shape (items, items). Each occurrence decays with the distance between the two items, and
        entry (i, j) is multiplied by (n_i n_j)^-0.4, where n counts an item's rows.
    """
    times = interactions.times
    if times is not None and len(times) > _MAX_TRANSITION_ROW_COUNT:
        cutoff = np.partition(times, -_MAX_TRANSITION_ROW_COUNT)[-_MAX_TRANSITION_ROW_COUNT]
        interactions = interactions[times >= cutoff]
    rows = interactions[argsort_by_user_and_time(interactions)]
    item_count = interactions.shape[1]
    counts = sp.csr_array((item_count, item_count), dtype="f4")
    for distance in range(1, _MAX_TRANSITION_DISTANCE + 1):
        sources = rows.items[:-distance]
        targets = rows.items[distance:]
        mask = (rows.users[:-distance] == rows.users[distance:]) & (sources != targets)
        weights = np.full(mask.sum(), np.exp(-distance / _TRANSITION_DISTANCE_SCALE), dtype="f4")
        counts += sp.csr_array((weights, (sources[mask], targets[mask])), counts.shape)
    row_counts = np.bincount(rows.items, minlength=item_count)
    factors = compute_degree_power(row_counts, _TRANSITION_DEGREE_EXPONENT).astype("f4")
    return (sp.diags_array(factors) @ counts @ sp.diags_array(factors)).tocsr()

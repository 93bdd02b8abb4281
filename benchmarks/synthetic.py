"""Generate interaction logs with communities, power-law degrees and temporal trends."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

# The probabilities that a row's item is drawn from all items, from the user's cluster, and from
# the user's community.
_LEVEL_PROBABILITIES = (0.1, 0.25, 0.65)
# The probability that a row is drawn from the groups of the user's second anchor item.
_SECONDARY_ANCHOR_PROBABILITY = 0.2
_ITEMS_PER_COMMUNITY = 150
_SECONDS_PER_YEAR = 365 * 86400
_START_YEAR = 50  # Years since 1970.
_CHUNK_SIZE = 1 << 22  # Rows. It bounds the memory of the intermediate arrays.


def _sample_boundaries(group_count: int, length: int, random: np.random.Generator) -> NDArray:
    """Partition `range(length)` into at most `group_count` ranges with heavy-tailed sizes."""
    sizes = 0.3 + random.pareto(1.3, group_count).clip(0, group_count / 4)
    return np.unique(np.r_[0, sizes.cumsum() / sizes.sum() * length].round().astype(np.int64))


def _sample_items(
    anchors: NDArray,
    boundaries_by_level: list[NDArray],
    cumulative_popularity: NDArray,
    random: np.random.Generator,
) -> NDArray:
    """Draw one item per anchor item, in proportion to popularity.

    A random level selects the candidates: all items, the anchor's cluster, or its community.
    """
    levels = random.choice(len(boundaries_by_level), len(anchors), p=_LEVEL_PROBABILITIES)
    low, high = np.empty((2, len(anchors)))
    for level, boundaries in enumerate(boundaries_by_level):
        has_level = levels == level
        group_ends = boundaries.searchsorted(anchors[has_level], "right")
        low[has_level] = cumulative_popularity[boundaries[group_ends - 1]]
        high[has_level] = cumulative_popularity[boundaries[group_ends]]
    return (cumulative_popularity.searchsorted(random.uniform(low, high)) - 1).clip(0)


def _sample_timestamps(release_times: NDArray, random: np.random.Generator) -> NDArray:
    """Draw half of the times shortly after the item's release, and half uniformly in one year."""
    row_count = len(release_times)
    trending_times = (release_times + random.exponential(0.1, row_count)) % 1
    years = np.where(random.random(row_count) < 0.5, trending_times, random.random(row_count))
    return _SECONDS_PER_YEAR * (_START_YEAR + years)


def generate_log(n_users: int, n_items: int, row_count: int, seed: int = 0) -> pd.DataFrame:
    """Return the columns `user_id`, `item_id` and `timestamp`, sorted by time.

    Items are partitioned into communities, and communities into clusters. Each user has two anchor
    items, whose communities and clusters provide most of the user's rows. The IDs are shuffled, so
    that they do not reveal this structure.
    """
    random = np.random.default_rng(seed)
    communities = _sample_boundaries(max(2, n_items // _ITEMS_PER_COMMUNITY), n_items, random)
    cluster_count = max(2, int(len(communities) ** 0.6))
    clusters = communities[_sample_boundaries(cluster_count, len(communities) - 1, random)]
    boundaries_by_level = [np.array([0, n_items]), clusters, communities]
    cumulative_popularity = np.r_[0, (0.4 + random.pareto(1.7, n_items)).cumsum()]
    activity = (0.4 + random.pareto(2.0, n_users)).clip(0, 100)
    user_degrees = random.multinomial(row_count, activity / activity.sum())
    users = np.arange(n_users, dtype=np.int32).repeat(user_degrees)
    user_anchors = random.integers(n_items, size=(n_users, 2))
    release_times = random.random(n_items)

    items = np.empty(row_count, np.int32)
    times = np.empty(row_count, np.int64)
    for start in range(0, row_count, _CHUNK_SIZE):
        rows = slice(start, start + _CHUNK_SIZE)
        is_secondary = random.random(len(users[rows])) < _SECONDARY_ANCHOR_PROBABILITY
        anchors = user_anchors[users[rows], is_secondary.astype(int)]
        items[rows] = _sample_items(anchors, boundaries_by_level, cumulative_popularity, random)
        times[rows] = _sample_timestamps(release_times[items[rows]], random)

    order = times.argsort()
    return pd.DataFrame(
        {
            "user_id": random.permutation(n_users).astype(np.int32)[users[order]],
            "item_id": random.permutation(n_items).astype(np.int32)[items[order]],
            "timestamp": times[order],
        }
    )

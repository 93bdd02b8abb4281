"""Metrics of recommendations: (users, K) item IDs, in which PADDING marks an empty slot."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray

from recbole_spectral.data.csr import build_fixed_width_matrix
from recbole_spectral.ranking.top_k import PADDING
from recbole_spectral.runtime.devices import CPU
from recbole_spectral.runtime.jit import CsrArrays, compile_kernel


def compute_slot_mean(recommendations: NDArray, item_values: NDArray) -> float:
    """Average `item_values` over all recommended (user, item) pairs, or return 0 without any."""
    items = recommendations[recommendations != PADDING]
    return float(item_values[items].mean()) if len(items) else 0.0


def compute_list_means(recommendations: NDArray, item_values: NDArray) -> NDArray:
    """Average `item_values` over each user's recommendations. An empty list yields NaN."""
    is_filled = recommendations != PADDING
    with np.errstate(invalid="ignore"):
        return (item_values[recommendations] * is_filled).sum(1) / is_filled.sum(1)


def compute_popularity_correlations(
    recommendations: NDArray, item_degrees: NDArray, device: torch.device = CPU
) -> NDArray:
    """Compute each user's PRU (popularity-rank correlation for users).

    PRU is the negated Spearman correlation of list position and item degree, so it is 1 for a
    list in descending order of popularity. It is NaN for a list with fewer than two distinct
    degrees.
    """
    items = torch.as_tensor(recommendations, device=device)
    is_filled = items != PADDING
    degrees = torch.as_tensor(item_degrees, device=device).double()[items]
    degrees.masked_fill_(~is_filled, torch.inf)
    sorted_degrees = degrees.sort().values
    # Equal degrees occupy the ranks from `tie_starts` to `tie_ends - 1`, and get their mean.
    tie_starts = torch.searchsorted(sorted_degrees, degrees)
    tie_ends = torch.searchsorted(sorted_degrees, degrees, right=True)
    mean_rank = (is_filled.sum(1, keepdim=True).double() - 1) / 2
    ranks = ((tie_starts + tie_ends - 1).double() / 2 - mean_rank) * is_filled
    positions = (torch.arange(items.shape[1], device=device) - mean_rank) * is_filled
    variance_products = ranks.square().sum(1) * positions.square().sum(1)
    return (-(ranks * positions).sum(1) / variance_products.sqrt()).cpu().numpy()


def compute_mean_pru(recommendations: NDArray, item_degrees: NDArray) -> float:
    """Average PRU over the users for whom it is defined, or return 0 without any."""
    values = compute_popularity_correlations(recommendations, item_degrees)
    return 0.0 if np.isnan(values).all() else float(np.nanmean(values))


def compute_intra_list_diversity(recommendations: NDArray, features: sp.csr_array) -> NDArray:
    """Compute 1 minus the mean cosine between two items of each list.

    Args:
        recommendations: Shape (users, K).
        features: A row of norm 1 for each item with features. The other items are ignored, and a
            list with fewer than two items with features yields NaN.
    """
    has_features = np.diff(features.indptr) > 0
    counts = has_features[recommendations].sum(1)
    ones = np.ones(recommendations.shape, "f4")
    sums = build_fixed_width_matrix(recommendations, ones, features.shape[0]) @ features
    pair_counts = np.where(counts > 1, counts * (counts - 1), np.nan)
    return 1 - (sums.power(2).sum(1) - counts) / pair_counts


@compile_kernel
def compute_rank_sums(scores: NDArray, relevant: CsrArrays) -> NDArray:
    """Compute the inputs of RecBole's GAUC by counting, without sorting the scores.

    Args:
        scores: Shape (users, items), with -inf for masked items.
        relevant: The relevant items, as a matrix of the same shape.

    Returns:
        Shape (users, 3): the sum of the relevant items' ranks, which start at 1 and are averaged
        over ties; the number of scores above the row's minimum, which is RecBole's count of the
        unmasked items; the number of relevant items.
    """
    offsets, items, _ = relevant
    result = np.zeros((len(scores), 3), np.float32)
    for user in range(len(scores)):
        row = scores[user]
        rank_sum = 0.0
        # The casts keep the counters in 32 bits, which doubles the SIMD width.
        for item in items[offsets[user] : offsets[user + 1]]:
            score = row[item]
            # The mean rank among ties is (1 + count of greater + count of greater or equal) / 2.
            doubled_rank = np.int32(1)
            for index in range(len(row)):
                doubled_rank = np.int32(
                    doubled_rank + np.int32(row[index] > score) + np.int32(row[index] >= score)
                )
            rank_sum += doubled_rank / 2
        # The padding item is usually masked, and its score of -inf then saves the search.
        min_score = row[PADDING] if row[PADDING] == -np.inf else row.min()
        ranked_count = np.int32(0)
        for index in range(len(row)):
            ranked_count = np.int32(ranked_count + np.int32(row[index] > min_score))
        result[user, 0] = rank_sum
        result[user, 1] = ranked_count
        result[user, 2] = offsets[user + 1] - offsets[user]
    return result


def _create_ranks(hits: NDArray) -> NDArray:
    return np.arange(1, hits.shape[1] + 1)


def _compute_normalizers(ideal_values: NDArray, relevant_counts: NDArray) -> NDArray:
    """Return the (users, K) denominators of a metric: `ideal_values` at min(k, relevant count).

    `ideal_values[k - 1]` is the unnormalized value of a list whose first k items are all hits.
    """
    counts, rows = np.unique(relevant_counts, return_inverse=True)
    return ideal_values[np.minimum(np.arange(len(ideal_values)), counts[:, None] - 1)][rows]


def _compute_ndcg(hits: NDArray, relevant_counts: NDArray) -> NDArray:
    """Divide sum_(r <= k) hit_r / log2(r + 1) by its value for an ideal list."""
    discounts = 1 / np.log2(_create_ranks(hits) + 1)
    ndcg = hits * discounts
    ndcg.cumsum(1, out=ndcg)
    return np.divide(ndcg, _compute_normalizers(discounts.cumsum(), relevant_counts), out=ndcg)


def _compute_average_precision(hits: NDArray, relevant_counts: NDArray) -> NDArray:
    """Divide sum_(r <= k) hit_r precision@r by min(k, relevant count)."""
    ranks = _create_ranks(hits)
    precisions = hits.cumsum(1) / ranks
    return (precisions * hits).cumsum(1) / _compute_normalizers(ranks, relevant_counts)


# Each function takes the (users, K) hits and each user's number of relevant items. It returns a
# (users, K) array whose column k - 1 is the metric of the first k items.
ACCURACY_METRICS: dict[str, Callable[[NDArray, Any], NDArray]] = {
    "ndcg": _compute_ndcg,
    "recall": lambda hits, relevant_counts: hits.cumsum(1) / relevant_counts[:, None],
    "map": _compute_average_precision,
    "mrr": lambda hits, _: np.maximum.accumulate(hits / _create_ranks(hits), axis=1),
    "hit": lambda hits, _: hits.cumsum(1) > 0,
    "precision": lambda hits, _: hits.cumsum(1) / _create_ranks(hits),
}


def find_pareto_front(points: NDArray) -> NDArray:
    """Return the mask of the nondominated rows of (points, objectives). Higher is better."""
    return np.array([not ((points >= row).all(1) & (points > row).any(1)).any() for row in points])

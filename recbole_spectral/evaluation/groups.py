"""Break an evaluation down by item popularity, by user activity, and for cold users and items."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from recbole_spectral.evaluation.metrics import compute_slot_mean
from recbole_spectral.evaluation.results import LabeledItems
from recbole_spectral.ranking.top_k import PADDING

POPULARITY_GROUPS = ("head", "middle", "tail")
ACTIVITY_GROUPS = ("light", "medium", "heavy")
_MIN_COLD_FRACTION = 0.01


def name_popularity_groups(group_count: int) -> list[str]:
    """Return the names of the groups, from the most to the least popular."""
    head, middle, tail = POPULARITY_GROUPS
    if group_count == len(POPULARITY_GROUPS):
        return [head, middle, tail]
    return [head, *(f"{middle}{number}" for number in range(1, group_count - 1)), tail]


def assign_popularity_groups(item_degrees: NDArray, boundaries: Sequence[float] = ()) -> NDArray:
    """Return the index of each item's group, where group 0 has the highest degrees.

    Args:
        item_degrees: The degrees in the training data. Index 0 is padding, in the last group.
        boundaries: Ascending fractions of the items at which the groups end, so [0.2] separates
            the top 20% from the rest. Ties break by item index. By default, there are three groups
            that each have about a third of the interactions.
    """
    order = 1 + np.argsort(-item_degrees[1:], kind="stable")
    last_group = len(boundaries) or len(POPULARITY_GROUPS) - 1
    groups = np.full(len(item_degrees), last_group)
    if boundaries:
        ends = np.round(np.multiply(boundaries, len(order)))
        groups[order] = np.searchsorted(ends, np.arange(len(order)), side="right")
    else:
        preceding_degrees = item_degrees[order].cumsum() - item_degrees[order]
        groups[order] = len(POPULARITY_GROUPS) * preceding_degrees // item_degrees.sum()
    return groups.clip(max=last_group)


def compute_popularity_metrics(
    recommendations: LabeledItems,
    relevant_items: NDArray,
    item_degrees: NDArray,
    boundaries: Sequence[float],
) -> dict[str, list[float]]:
    """Return the recall and the exposure of each popularity group.

    A group's "recall" is the fraction of its relevant pairs that are recommended. Its "exposure"
    is the fraction of all recommended (user, item) pairs whose item is in the group, and its
    "training_fraction" is the same for the training pairs.

    Args:
        recommendations: The top-K items.
        relevant_items: The item of each relevant pair in the split.
        item_degrees: The degrees in the training data.
        boundaries: As in `assign_popularity_groups`.
    """
    groups = assign_popularity_groups(item_degrees, boundaries)

    def count_by_group(items: NDArray) -> NDArray:
        return np.bincount(groups[items], minlength=groups[PADDING] + 1)

    items = recommendations.items.numpy()
    hit_counts = count_by_group(items[recommendations.hits.numpy()])
    slot_counts = count_by_group(items[items != PADDING])
    return {
        "recall": (hit_counts / count_by_group(relevant_items).clip(1)).tolist(),
        "exposure": (slot_counts / max(int(slot_counts.sum()), 1)).tolist(),
        "training_fraction": (np.bincount(groups, item_degrees) / item_degrees.sum()).tolist(),
    }


def compute_ndcg_by_activity(
    recommendations: LabeledItems, user_by_row: NDArray, user_degrees: NDArray
) -> list[float]:
    """Return the mean NDCG of each third of the users, from the least to the most active.

    Args:
        recommendations: The top-K items. A sequential model can have several rows per user.
        user_by_row: The user of each row. Elements beyond the last row are ignored.
        user_degrees: The degree of each user, which measures the activity.
    """
    ndcg = recommendations.compute_accuracy("ndcg")
    user_by_row = user_by_row[: len(ndcg)]
    users = np.unique(user_by_row)
    users = users[np.argsort(user_degrees[users], kind="stable")]
    values_by_group = (
        ndcg[np.isin(user_by_row, group)] for group in np.array_split(users, len(ACTIVITY_GROUPS))
    )
    return [float(values.sum() / max(len(values), 1)) for values in values_by_group]


def compute_segment_metrics(
    recommendations: LabeledItems,
    relevant_items: NDArray,
    is_unknown_user: NDArray[np.bool_],
    is_cold_item: NDArray[np.bool_],
) -> dict[str, dict[str, float]]:
    """Return the accuracy for known and unknown users, and for the cold items.

    Args:
        recommendations: The top-K items.
        relevant_items: The item of each relevant pair, in the order of the rows.
        is_unknown_user: By row, whether the user has no training interaction.
        is_cold_item: By item, whether it has no training interaction.

    Returns:
        If there are unknown users, "known_users" and "unknown_users" with their "count", NDCG and
        Recall. If cold items are recommended or have 1% of the relevant pairs, "cold_items" with
        their "relevant_fraction" and their "exposure", and with the NDCG and Recall of the same
        lists if only cold items count as relevant, over the "count" users who have one.
    """
    k = recommendations.items.shape[1]

    def summarize_rows(labeled: LabeledItems, is_selected: NDArray) -> dict[str, float]:
        rows = labeled.select_rows(is_selected)
        metrics = ("ndcg", "recall") if is_selected.any() else ()
        return {"count": int(is_selected.sum())} | {
            f"{name}@{k}": round(float(rows.compute_accuracy(name).mean()), 4) for name in metrics
        }

    segments = {}
    if is_unknown_user.any():
        segments["known_users"] = summarize_rows(recommendations, ~is_unknown_user)
        segments["unknown_users"] = summarize_rows(recommendations, is_unknown_user)
    items = recommendations.items.numpy()
    exposure = compute_slot_mean(items, is_cold_item)
    is_cold_pair = is_cold_item[relevant_items]
    if exposure or is_cold_pair.mean() >= _MIN_COLD_FRACTION:
        pair_rows = np.arange(len(items)).repeat(recommendations.relevant_counts)
        cold_counts = np.bincount(pair_rows[is_cold_pair], minlength=len(items))
        cold_hits = recommendations.hits & torch.from_numpy(is_cold_item[items])
        cold_labels = LabeledItems(recommendations.items, cold_hits, cold_counts)
        segments["cold_items"] = summarize_rows(cold_labels, cold_counts > 0) | {
            f"exposure@{k}": round(exposure, 4),
            "relevant_fraction": round(float(is_cold_pair.mean()), 4),
        }
    return segments

"""Exclude the padding index from RecBole's metrics.

If a user has fewer than K candidates, the remaining slots contain `PADDING`. RecBole's metrics
would count it as a recommended item.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from recbole.evaluator import metrics
from recbole.evaluator.base_metric import AbstractMetric
from recbole.evaluator.collector import DataStruct

from recbole_spectral.evaluation.metrics import compute_slot_mean
from recbole_spectral.ranking.top_k import PADDING
from recbole_spectral.recbole_plugin.patching import AnyCallable, patch


@patch(metrics.ItemCoverage, "get_coverage")
@patch(metrics.GiniIndex, "get_gini")
@patch(metrics.ShannonEntropy, "get_entropy")
def _ignore_empty_slots(
    original: AnyCallable, metric: AbstractMetric, item_matrix: NDArray, *args: int
) -> float:
    """Compute the metric on the slots that contain an item, or return 0 if there is none."""
    items = item_matrix[item_matrix != PADDING]
    return original(metric, items[:, None], *args) if len(items) else 0.0


@patch(metrics.ItemCoverage, "used_info")
@patch(metrics.GiniIndex, "used_info")
def _exclude_padding_from_catalog(
    original: AnyCallable, metric: AbstractMetric, dataobject: DataStruct
) -> tuple[NDArray, int]:
    """Return the number of items without the padding index, which `data.num_items` includes."""
    recommendations, index_count = original(metric, dataobject)
    return recommendations, index_count - 1


def _compute_value_means(
    metric: AbstractMetric, recommendations: NDArray, value_by_item: Mapping[int, int]
) -> dict[str, float]:
    """Return the mean of `value_by_item` over the recommended items, for each K.

    An item that is missing from `value_by_item` has the value 0.
    """
    values = np.zeros(max([recommendations.max(), *value_by_item]) + 1)
    values[list(value_by_item)] = list(value_by_item.values())
    name = type(metric).__name__.lower()
    means = {k: compute_slot_mean(recommendations[:, :k], values) for k in metric.topk}
    return {f"{name}@{k}": round(mean, metric.decimal_place) for k, mean in means.items()}


@patch(metrics.AveragePopularity, "calculate_metric")
def _compute_average_popularity(
    _original: AnyCallable, metric: metrics.AveragePopularity, dataobject: DataStruct
) -> dict[str, float]:
    """Average over the slots that contain an item; RecBole divides by K."""
    return _compute_value_means(metric, *metric.used_info(dataobject))


@patch(metrics.TailPercentage, "calculate_metric")
def _compute_tail_percentage(
    _original: AnyCallable, metric: metrics.TailPercentage, dataobject: DataStruct
) -> dict[str, float]:
    """Return the fraction of the non-empty slots that contain a tail item; RecBole divides by K.

    As in RecBole, a `tail_ratio` above 1 is the maximum number of training rows of a tail item.
    Otherwise it is the fraction of the items, least popular first, that form the tail.
    """
    recommendations, counts = metric.used_info(dataobject)
    if metric.tail > 1:
        tail_items = [item for item, count in counts.items() if count <= metric.tail]
    else:
        ascending_items = sorted(counts, key=lambda item: (counts[item], item))
        tail_items = ascending_items[: max(int(len(counts) * metric.tail), 1)]
    return _compute_value_means(metric, recommendations, dict.fromkeys(tail_items, 1))

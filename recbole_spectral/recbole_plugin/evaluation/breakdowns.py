"""The metrics of an evaluation by user and by group."""

import copy
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from recbole.data.dataloader import AbstractDataLoader
from recbole.evaluator import Evaluator
from recbole.evaluator.base_metric import TopkMetric
from recbole.evaluator.collector import DataStruct
from recbole.evaluator.metrics import AveragePopularity

from recbole_spectral.evaluation.groups import (
    compute_ndcg_by_activity,
    compute_popularity_metrics,
    compute_segment_metrics,
)
from recbole_spectral.evaluation.metrics import compute_list_means
from recbole_spectral.evaluation.results import EvaluationResult
from recbole_spectral.recbole_plugin.evaluation.adapter import apply_metrics
from recbole_spectral.recbole_plugin.evaluation.metrics import DEGREES_KEY, ListMetric
from recbole_spectral.recbole_plugin.evaluation.recommender import supports_batch_ranking


def list_relevant_items(loader: AbstractDataLoader) -> NDArray:
    """Return the item of each relevant pair."""
    if loader.is_sequential:
        return loader.dataset.inter_feat[loader.dataset.iid_field].numpy()
    return loader.ground_truth.relevant.indices


def compute_per_user_metrics(
    result: EvaluationResult, evaluator: Evaluator, loader: AbstractDataLoader
) -> dict[str, NDArray]:
    """Return the user indices under "user", and each per-user metric under its result key.

    A metric that has no value per user, such as ItemCoverage, is omitted.
    """
    users = _list_evaluated_users(loader)

    def compute_columns(data: DataStruct) -> dict[str, NDArray]:
        columns = {"user": users}
        for name, metric in evaluator.metric_class.items():
            if isinstance(metric, TopkMetric):
                columns |= _disable_averaging(metric).calculate_metric(data)
            elif isinstance(metric, ListMetric | AveragePopularity):
                columns |= {
                    f"{name}@{k}": _compute_list_metric(metric, data, k) for k in metric.topk
                }
        return {key: column for key, column in columns.items() if np.shape(column) == users.shape}

    return dict(apply_metrics(result, compute_columns))


def compute_group_metrics(
    result: EvaluationResult, loader: AbstractDataLoader, k: int, boundaries: Sequence[float]
) -> dict[str, list[float]]:
    """Return NDCG by user activity, and recall and exposure by item popularity."""
    recommendations = result.items_by_k[k]
    user_degrees, item_degrees = result.resources[DEGREES_KEY]
    ndcg = compute_ndcg_by_activity(recommendations, _list_evaluated_users(loader), user_degrees)
    return {"ndcg_by_activity": ndcg} | compute_popularity_metrics(
        recommendations, list_relevant_items(loader), item_degrees, boundaries
    )


def compute_segments(
    result: EvaluationResult, loader: AbstractDataLoader, k: int
) -> dict[str, dict[str, float]]:
    """Return `compute_segment_metrics`, or {} unless `result` is from full ranking with degrees."""
    has_details = k in result.items_by_k and DEGREES_KEY in result.resources
    if not (has_details and supports_batch_ranking(loader)):
        return {}
    user_degrees, item_degrees = result.resources[DEGREES_KEY]
    recommendations = result.items_by_k[k]
    users = _list_evaluated_users(loader)
    if len(users) != len(recommendations.items):  # In distributed evaluation, it has only a part.
        return {}
    return compute_segment_metrics(
        recommendations, list_relevant_items(loader), user_degrees[users] == 0, item_degrees == 0
    )


def _list_evaluated_users(loader: AbstractDataLoader) -> NDArray:
    """Return the user index of each recommendation list, in the order of evaluation.

    A general model has one list per user. A sequential model has one per interaction of the
    evaluated split, so a user can appear several times.
    """
    interaction_users = loader.dataset.inter_feat[loader.dataset.uid_field]
    return np.asarray(getattr(loader, "uid_list", interaction_users))


def _compute_list_metric(
    metric: ListMetric | AveragePopularity, data: DataStruct, k: int
) -> NDArray:
    """Return the metric's value at `k` for each user."""
    items = data.get("rec.items").numpy()[:, :k]
    user_degrees, item_degrees = data.get(DEGREES_KEY)
    if isinstance(metric, ListMetric):
        return np.asarray(metric.per_user(items, user_degrees, item_degrees), dtype=float)
    # AveragePopularity uses each item's number of training interactions. Unlike the item's degree,
    # that number includes a user's repeated interactions with it.
    counter = data.get("data.count_items")
    interaction_counts = np.zeros(len(item_degrees))
    interaction_counts[list(counter)] = list(counter.values())
    return compute_list_means(items, interaction_counts)


def _disable_averaging(metric: TopkMetric) -> TopkMetric:
    """Return a copy of `metric` whose results are arrays with a value per user."""
    metric = copy.copy(metric)
    metric.topk_result = lambda name, values: {
        f"{name}@{k}": 1.0 * values[:, k - 1] for k in metric.topk
    }
    return metric

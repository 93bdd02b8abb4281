"""Select the rank and the popularity exponent of an SVD model, from a single SVD."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from recbole_spectral.config.model_options import RANK_GRID
from recbole_spectral.config.options import MetricKey
from recbole_spectral.data.holdouts import iter_holdouts, resolve_strategy
from recbole_spectral.evaluation.protocol import GroundTruth
from recbole_spectral.math.svd_cache import use_svd_cache
from recbole_spectral.models.base import compute_item_scale
from recbole_spectral.models.validation import ValidationData
from recbole_spectral.ranking.request import TopKRequest
from recbole_spectral.runtime.memory import measure_available_memory

if TYPE_CHECKING:
    from recbole_spectral.models.psge import PSGE

type GridPoint = tuple[int, float | None]  # A rank, and a `beta_tilde` or None for the model's.

_MAX_USER_COUNT = 8192  # The size of the sample of users on which a grid is evaluated.
_AUTO_METRIC = MetricKey("ndcg", 20)
# `select_rank_on_holdout` computes an SVD for each of these ranks in turn, until the best rank is
# not among the `_RANK_MARGIN` largest that it has evaluated.
_RANK_LIMITS = (128, 512, RANK_GRID[-1])
_RANK_MARGIN = 2


def list_default_ranks(full_rank: int, ranks: Sequence[int] = RANK_GRID) -> list[int]:
    """List those of `ranks` that are searched by default, which are at most half of `full_rank`."""
    return [rank for rank in ranks if 2 * rank <= full_rank] or [1]


def evaluate_grid(
    model: PSGE,
    ground_truth: GroundTruth,
    ranks: Sequence[int],
    beta_tildes: Sequence[float | None],
    metric: MetricKey,
) -> dict[GridPoint, float]:
    """Evaluate each combination of `ranks` and `beta_tildes` on a sample of the users.

    The smaller ranks truncate the SVD of the largest, and the exponents share a rank's scores. A
    rank other than the smallest is skipped if its SVD does not fit in memory.

    Args:
        model: Provides the training data and the other options. It is not modified.
        ground_truth: Pairs that are not in the training data.
        ranks: The ranks to evaluate.
        beta_tildes: The popularity exponents to evaluate.
        metric: An accuracy metric with its K.

    Returns:
        The mean of `metric` at each point, by ascending rank. It is 0 without any user to evaluate.
    """
    assert metric.k
    users = ValidationData(model, ground_truth).list_users()
    users = np.sort(np.random.default_rng(model.seed).permutation(users)[:_MAX_USER_COUNT])
    available_bytes = measure_available_memory(model.device)
    smallest_rank, *larger_ranks = sorted(ranks)
    affordable_ranks = [
        rank for rank in larger_ranks if model.estimate_memory(rank) <= available_bytes
    ]
    requests = [TopKRequest(metric.k, compute_item_scale(model, value)) for value in beta_tildes]
    accuracies = {
        (rank, value): 0.0 for rank in (smallest_rank, *affordable_ranks) for value in beta_tildes
    }
    if not len(users):
        return accuracies
    with use_svd_cache():
        for rank in (*reversed(affordable_ranks), smallest_rank):
            data = ValidationData(model.copy_with_rank(rank), ground_truth)
            recommendations = data.recommend_items(users, requests)
            for value, items in zip(beta_tildes, recommendations, strict=True):
                accuracies[rank, value] = float(items.compute_accuracy(metric.name).mean())
    return accuracies


def select_rank_on_holdout(model: PSGE) -> int:
    """Return the rank with the best NDCG@20 on a holdout of the model's training data."""
    strategy = resolve_strategy(model.interactions, model.holdout_strategy)
    holdout = next(iter_holdouts(model.interactions, strategy, model.seed))
    ground_truth = GroundTruth(holdout.test_matrix, holdout.train_matrix, strategy.repeatable)
    holdout_model = model.copy_with_rank(1)
    holdout_model.replace_history(holdout.train_interactions)
    remaining_ranks = list_default_ranks(holdout_model.full_rank)
    accuracies: dict[int, float] = {}
    best_rank = remaining_ranks[0]
    for limit in _RANK_LIMITS:
        ranks = [rank for rank in remaining_ranks if rank <= limit]
        remaining_ranks = remaining_ranks[len(ranks) :]
        grid = evaluate_grid(holdout_model, ground_truth, ranks, [None], _AUTO_METRIC)
        accuracies |= {rank: accuracy for (rank, _), accuracy in grid.items()}
        best_rank = max(accuracies, key=accuracies.__getitem__)
        is_near_limit = best_rank in list(accuracies)[-_RANK_MARGIN:]
        is_out_of_memory = len(grid) < len(ranks)
        if is_out_of_memory or not (is_near_limit and remaining_ranks):
            break
    return best_rank

"""Forward selection of AutoPSGE's feature groups, and the fit of their weights.

`history_features` defines the groups, and `scoring` defines how they enter a score.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray
from torch import Tensor

from recbole_spectral.data.csr import to_binary_matrix
from recbole_spectral.data.holdouts import HoldoutStrategy
from recbole_spectral.data.interactions import Interactions
from recbole_spectral.math.sparse import add_sparse
from recbole_spectral.models.autopsge.history_features import (
    SHORT_TERM_COLUMNS,
    HistoryFeatures,
    compute_trend_factors,
)
from recbole_spectral.models.autopsge.local import PoolSelector
from recbole_spectral.models.autopsge.objective import (
    HoldoutSample,
    LabeledCandidates,
    NdcgGain,
    SmoothNdcg,
    minimize_loss,
)
from recbole_spectral.models.autopsge.scoring import PAIR_WEIGHT_GROUPS, FeatureWeights, mask_scores
from recbole_spectral.models.autopsge.statistics import InteractionStatistics
from recbole_spectral.ranking.top_k import select_top_k

_RIDGE_WEIGHT = 0.5  # The penalty is this times the sum of the squared weights / hit count.
_MAX_ITERATIONS = 20  # The iteration limit of L-BFGS.
# The standard deviation of a normalized feature, by default 1 like that of the filter's scores.
# It is larger for the groups that score the items of the user's own history, because those items
# may have to outrank all items that the filter scores highly.
_TARGET_DEVIATIONS = {"trend": 0.5, "repeats": 2, "habits": 2}
# These weights select the candidates before the fit, so that the candidates include items that
# the fitted weights are likely to favor. They do not enter the final scores.
_TYPICAL_TREND_WEIGHTS = (0.1, 0.3, 0.3, 0)
_TYPICAL_TRANSITION_WEIGHTS = np.full((2, 2), 0.02, dtype="f4")


class _TrainingSet(NamedTuple):
    """Holdout users' candidates, with the inputs of their linear scores.

    Attributes:
        labels: The labels of the candidates.
        filter_scores: Shape (users, candidates).
        features: By group, shape (users, candidates, features of the group).
    """

    labels: LabeledCandidates
    filter_scores: Tensor
    features: dict[str, Tensor]

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Concatenate batches, removing each group from them so that it is not stored twice."""
        features = {
            group: torch.cat([batch.features.pop(group) for batch in batches])
            for group in list(batches[0].features)
        }
        labels = LabeledCandidates.concatenate(batch.labels for batch in batches)
        return cls(labels, torch.cat([batch.filter_scores for batch in batches]), features)

    def select_rows(self, rows: Tensor) -> Self:
        features = {group: values[rows] for group, values in self.features.items()}
        return type(self)(self.labels.select_rows(rows), self.filter_scores[rows], features)

    def compute_scores(self, weights: FeatureWeights) -> Tensor:
        additive = (self.features[group] @ weights[group] for group in weights if group != "trend")
        scores = sum(additive, self.filter_scores)
        if "trend" in weights:
            return scores * compute_trend_factors(self.features["trend"], weights["trend"])
        return scores


def list_feature_groups(
    interactions: Interactions, strategy: HoldoutStrategy, has_features: bool = False
) -> list[str]:
    """List the groups that apply to the data and the holdout strategy, in the order of trial."""
    is_temporal = strategy.holdout_type != "random"
    is_applicable = {
        "repeats": strategy.repeatable,
        "habits": strategy.repeatable and is_temporal,
        "trend": strategy.holdout_type == "future",
        "recency": is_temporal,
        "transitions": is_temporal,
        "counts": to_binary_matrix(interactions).nnz < len(interactions),
        "weights": interactions.weights is not None,
        "content": has_features,
        "recent_content": has_features and is_temporal,
    }
    return [group for group in is_applicable if is_applicable[group]]


def fit_feature_weights(
    samples: Sequence[HoldoutSample],
    statistics_by_sample: Iterable[InteractionStatistics],
    repeatable: bool,
) -> tuple[FeatureWeights, dict[str, NdcgGain]]:
    """Select feature groups by two-fold cross-validation over users, and fit their weights.

    Args:
        samples: The users of the fit, by holdout.
        statistics_by_sample: The statistics of each holdout's training data. Their `groups` are
            tried in order, each in addition to those selected before it.
        repeatable: Whether the items of a user's history can be relevant.

    Returns:
        The weights of the selected groups, and the gain of every group that was tried.
    """
    batches = [
        batch
        for sample, statistics in zip(samples, statistics_by_sample, strict=False)
        for batch in _iter_training_batches(sample, statistics, repeatable)
    ]
    if not batches:  # No user has a hit.
        return {}, {}
    training_set = _TrainingSet.concatenate(batches)
    batches.clear()  # Frees the second copy of the labels and the filter scores.
    fold_masks = [training_set.labels.users % 2 == fold for fold in (0, 1)]
    if not all(mask.any() for mask in fold_masks):
        return {}, {}
    feature_scales = _normalize_features(training_set)
    initial_weights, gains = _select_groups([training_set.select_rows(mask) for mask in fold_masks])
    weights = _fit_weights(training_set, initial_weights) if initial_weights else {}
    return {group: weights[group] * feature_scales[group] for group in weights}, gains


def fit_additive_weights(labels: LabeledCandidates, scores: Tensor, features: Tensor) -> Tensor:
    """Return the w that maximizes the smooth NDCG of `scores + features @ w`.

    Args:
        labels: The labels of the candidates.
        scores: Shape (users, candidates).
        features: Shape (users, candidates, features).
    """
    training_set = _TrainingSet(labels, scores.clone(), {"all": features.clone()})
    scales = _normalize_features(training_set)["all"]
    return scales * _fit_weights(training_set, {"all": torch.zeros_like(scales)})["all"]


def _normalize_features(training_set: _TrainingSet) -> dict[str, Tensor]:
    """Rescale the filter scores and the features in place, in two steps.

    Each user's values are divided by the standard deviation of that user's filter scores. Then
    each feature is scaled to the standard deviation in `_TARGET_DEVIATIONS`.

    Returns:
        By group, the factor that was applied to each feature in the second step.
    """
    user_scales = training_set.filter_scores.std(1, keepdim=True).clamp_min(1e-20)
    user_scales = user_scales.clamp_min(0.01 * user_scales.median())
    training_set.filter_scores.div_(user_scales)
    feature_scales = {}
    for group, features in training_set.features.items():
        if group != "trend":  # The trend is a factor, which is independent of the user's scale.
            features /= user_scales[..., None]
        deviations = features.std(1).mean(0) / _TARGET_DEVIATIONS.get(group, 1)
        feature_scales[group] = torch.where(deviations > 1e-6, 1 / deviations, 0)
        features *= feature_scales[group]
    return feature_scales


def _select_groups(folds: Sequence[_TrainingSet]) -> tuple[FeatureWeights, dict[str, NdcgGain]]:
    """Return the two folds' mean weights of the selected groups, and the gains of all groups."""
    labels = LabeledCandidates.concatenate(fold.labels for fold in folds)

    def compute_out_of_fold_ndcg(weights_by_fold: list[FeatureWeights]) -> Tensor:
        """Compute each user's NDCG under the weights that were fitted on the other fold."""
        folds_with_weights = zip(folds, reversed(weights_by_fold), strict=True)
        return torch.cat(
            [
                fold.labels.compute_ndcg(fold.compute_scores(weights))
                for fold, weights in folds_with_weights
            ]
        )

    selected: list[FeatureWeights] = [{}, {}]
    gains = {}
    for group, features in folds[0].features.items():
        # "habits" refines the scores of "repeats", and is applied only together with it.
        if group == "habits" and "repeats" not in selected[0]:
            continue
        trial = [
            _fit_weights(fold, weights | {group: features.new_zeros(features.shape[2])})
            for fold, weights in zip(folds, selected, strict=True)
        ]
        gains[group] = NdcgGain.from_ndcg(
            labels, compute_out_of_fold_ndcg(selected), compute_out_of_fold_ndcg(trial)
        )
        if gains[group].is_selected:
            selected = trial
    return {group: (selected[0][group] + selected[1][group]) / 2 for group in selected[0]}, gains


def _fit_weights(training_set: _TrainingSet, initial_weights: FeatureWeights) -> FeatureWeights:
    """Maximize the smooth NDCG with a ridge penalty, over the groups of `initial_weights`."""
    ndcg = SmoothNdcg(training_set.labels)
    parameters = torch.cat(list(initial_weights.values())).requires_grad_()
    sizes = [len(weights) for weights in initial_weights.values()]

    def decode_parameters() -> FeatureWeights:
        return dict(zip(initial_weights, parameters.clamp(-30, 30).split(sizes), strict=True))

    def compute_loss() -> Tensor:
        penalty = _RIDGE_WEIGHT * parameters.square().sum() / ndcg.hit_count
        return penalty - ndcg(training_set.compute_scores(decode_parameters()))

    minimize_loss(compute_loss, parameters, _MAX_ITERATIONS)
    return {group: weights.detach() for group, weights in decode_parameters().items()}


def _iter_training_batches(
    sample: HoldoutSample, statistics: InteractionStatistics, repeatable: bool
) -> Iterator[_TrainingSet]:
    trend = None
    if "trend" in statistics.groups:
        trend = compute_trend_factors(
            statistics.trends, statistics.to_tensor(_TYPICAL_TREND_WEIGHTS)
        )
    selector = statistics.create_pool_selector(trend)

    def build_batch(users: NDArray) -> _TrainingSet | None:
        histories = statistics.build_histories(users)
        if selector:
            candidates = _select_pools(selector, statistics, histories, repeatable)
            filter_scores = statistics.graph_filter.compute_scores_at(histories.matrix, candidates)
        else:
            candidates, filter_scores = _select_candidates(statistics, histories, repeatable, trend)
        labels, has_hit = LabeledCandidates.from_candidates(
            sample.get_relevant_items(repeatable), users, candidates
        )
        if not has_hit.any():
            return None
        histories = statistics.build_histories(users[has_hit.cpu().numpy()])
        features = {
            group: _compute_group_features(statistics, histories, group, candidates[has_hit])
            for group in statistics.groups
        }
        return _TrainingSet(labels, filter_scores[has_hit], features)

    return statistics.map_batches(build_batch, sample.users, "AutoPSGE features")


def _sum_short_term_recency(histories: HistoryFeatures) -> NDArray:
    return histories.features["recency"][:, SHORT_TERM_COLUMNS].sum(1)


def _compute_repeat_scores(histories: HistoryFeatures) -> sp.csr_array:
    """Score each history's own items by the sum of their "habits" or else "repeats" features."""
    features = histories.features.get("habits", histories.features["repeats"])
    return histories.with_weights(features.sum(1))


def _select_pools(
    selector: PoolSelector,
    statistics: InteractionStatistics,
    histories: HistoryFeatures,
    repeatable: bool,
) -> Tensor:
    """Select the candidates of local scoring, with plausible weights for all groups."""
    weighted = histories.matrix
    if "recency" in histories.features:
        weighted = histories.with_weights(1 + _sum_short_term_recency(histories))
    addend = sp.csr_array(weighted.shape, dtype="f4")
    if "transitions" in histories.features:
        addend += statistics.compute_successor_scores(histories, _TYPICAL_TRANSITION_WEIGHTS)
    if repeatable:
        addend += _compute_repeat_scores(histories)
    return selector.select_pools(weighted, histories.get_excluded_pairs(repeatable), addend)


def _select_candidates(
    statistics: InteractionStatistics,
    histories: HistoryFeatures,
    repeatable: bool,
    trend: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Select the candidates of exact scoring: the top items of the filter and of each group.

    Returns:
        The item indices and their filter scores, both of shape (users, candidates).
    """
    filter_scores = statistics.graph_filter.compute_scores(histories.matrix)
    # -inf at the items that are excluded or already selected, and 0 elsewhere.
    mask = mask_scores(torch.zeros_like(filter_scores), histories.get_excluded_pairs(repeatable))
    factors = 1 if trend is None else trend
    top_items = []

    def add_top_items(scores: Tensor, count: int) -> None:
        _, items = select_top_k(scores + mask, count)
        mask.scatter_(1, items, -torch.inf)
        top_items.append(items)

    def to_dense(scores: sp.csr_array) -> Tensor:
        return add_sparse(torch.zeros_like(filter_scores), scores)

    add_top_items(filter_scores, count=64)
    add_top_items(filter_scores * factors, count=96)
    if "recency" in histories.features:
        recent_items = histories.with_weights(_sum_short_term_recency(histories))
        add_top_items(statistics.graph_filter.compute_scores(recent_items) * factors, count=48)
    if "transitions" in histories.features:
        successors = statistics.compute_successor_scores(histories, np.ones((2, 2), dtype="f4"))
        add_top_items(to_dense(successors) * factors, count=16)
    if "content" in histories.features:
        add_top_items(statistics.compute_content_scores(histories.matrix) * factors, count=16)
    if repeatable:
        add_top_items(to_dense(_compute_repeat_scores(histories)) * factors, count=64)
    candidates = torch.cat(top_items, 1)
    return candidates, filter_scores.gather(1, candidates)


def _compute_group_features(
    statistics: InteractionStatistics, histories: HistoryFeatures, group: str, candidates: Tensor
) -> Tensor:
    """Compute the features of one group, shape (users, candidates, features of the group)."""
    if group == "trend":
        return statistics.trends[candidates]
    if group not in PAIR_WEIGHT_GROUPS:
        return statistics.compute_additive_features(histories, group, candidates)
    # Each feature is the filter's output for the histories weighted by one column of the group.
    # The filter is linear, so a weighted sum of these outputs equals its output for that sum.
    filter_scores = [
        statistics.graph_filter.compute_scores_at(histories.with_weights(column.copy()), candidates)
        for column in histories.features[group].T
    ]
    return torch.stack(filter_scores, 2)

"""Fit the scores of the cold items, on a holdout in which some items are hidden.

The ridge penalty and the direction of the weights maximize NDCG among the cold items. The scale of
the weights then maximizes NDCG in one list of cold and warm items.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray
from torch import Tensor

from recbole_spectral.data.csr import compute_degrees, to_binary_matrix
from recbole_spectral.data.holdouts import Holdout
from recbole_spectral.math.content import find_cold_items
from recbole_spectral.models.autopsge.cold_items import (
    TERM_COUNT,
    ColdItemFit,
    ColdItemScorer,
    predict_filter_vectors,
)
from recbole_spectral.models.autopsge.feature_selection import fit_additive_weights
from recbole_spectral.models.autopsge.objective import HoldoutSample, LabeledCandidates
from recbole_spectral.models.autopsge.scoring import ScoringPipeline
from recbole_spectral.ranking.top_k import PADDING

# Items are hidden until the cold items have this fraction of the held-out pairs.
_COLD_PAIR_FRACTION = 0.1
_RIDGE_PENALTIES = (2.0, 0.5, 8.0)
_COLD_USER_COUNT = 2000  # The users with a relevant cold item on whom the direction is fitted.
_SCALE_USER_COUNT = 4000
_CANDIDATE_COUNT = 30  # The cold candidates per user under each term.
# The scales that are tried. At 1, the median user's best cold item ties with the last warm item of
# the list. The first is kept unless another is better by two standard errors.
_RELATIVE_SCALES = (0.6, 0.2, 0.4, 0.7, 0.85, 1, 1.2)
_LIST_LENGTH = 10


def hide_items(holdout: Holdout, features: sp.csr_array, seed: int) -> Holdout:
    """Remove the training rows of random items that have features.

    The items that first occur in the held-out rows are cold already, so a temporal holdout may
    need no hidden item.
    """
    degrees = compute_degrees(holdout.train_matrix)[1]
    pair_counts = compute_degrees(holdout.test_matrix)[1]
    has_features = np.diff(features.indptr) > 0
    missing_count = (
        _COLD_PAIR_FRACTION * pair_counts.sum() - pair_counts[has_features & (degrees == 0)].sum()
    )
    items = np.random.default_rng(seed).permutation(np.flatnonzero(has_features * degrees))
    hidden_count = min(
        np.count_nonzero(pair_counts[items].cumsum() < missing_count), len(items) // 3
    )
    if not hidden_count:
        return holdout
    rows = holdout.train_interactions
    rows = rows[~np.isin(rows.items, items[:hidden_count])]
    matrix = to_binary_matrix(rows)
    users = holdout.users[compute_degrees(matrix)[0][holdout.users] > 0]
    return replace(holdout, train_interactions=rows, train_matrix=matrix, users=users)


def _generate_cold_candidates(
    pipeline: ScoringPipeline, scorer: ColdItemScorer, users: NDArray
) -> tuple[Tensor, Tensor]:
    """Select the top cold items under each term.

    Returns:
        The items, of shape (users, candidates), and each term under each weighting, of shape
        (users, candidates, TERM_COUNT x weightings).
    """

    def generate_batch(batch: NDArray) -> tuple[Tensor, Tensor]:
        histories = pipeline.statistics.build_histories(batch)
        terms_by_weighting = [
            scorer.compute_terms(histories, np.tile(column[:, None], TERM_COUNT))
            for column in pipeline.build_weightings(histories).T
        ]
        columns = scorer.items.new_empty(len(batch), 0)
        for term in terms_by_weighting[0]:
            count = min(_CANDIDATE_COUNT, len(scorer.items) - columns.shape[1])
            new_columns = term.scatter(1, columns, -torch.inf).topk(count).indices
            columns = torch.cat([columns, new_columns], 1)
        terms = [term.gather(1, columns) for term in chain(*zip(*terms_by_weighting, strict=True))]
        return scorer.items[columns], torch.stack(terms, 2)

    return _concatenate_batches(pipeline, generate_batch, users)


def _concatenate_batches(
    pipeline: ScoringPipeline, function: Callable[[NDArray], tuple[Tensor, Tensor]], users: NDArray
) -> tuple[Tensor, Tensor]:
    batches = pipeline.statistics.map_batches(function, users, "AutoPSGE cold items")
    items, values = map(torch.cat, zip(*batches, strict=True))
    return items, values


class _UnscaledWeights(NamedTuple):
    """The unscaled weights for one ridge penalty, with their summed NDCG among the cold items."""

    ndcg: float
    penalty: float
    scorer: ColdItemScorer
    weights: Tensor


def _fit_unscaled_weights(
    pipeline: ScoringPipeline, relevant_items: sp.csr_array, users: NDArray, penalty: float
) -> _UnscaledWeights:
    statistics = pipeline.statistics
    vectors = predict_filter_vectors(statistics, pipeline.trend, penalty)
    scorer = ColdItemScorer(statistics, vectors, pipeline.trend, ColdItemFit(None, penalty))
    items, terms = _generate_cold_candidates(pipeline, scorer, users)
    labels, has_hit = LabeledCandidates.from_candidates(relevant_items, users, items)
    terms = terms[has_hit]
    weights = terms.new_ones(terms.shape[2])
    if not has_hit.any():
        return _UnscaledWeights(0, penalty, scorer, weights)
    weights[1:] = fit_additive_weights(labels, terms[..., 0], terms[..., 1:])
    return _UnscaledWeights(
        float(labels.compute_ndcg(terms @ weights).sum()), penalty, scorer, weights
    )


def fit_cold_items(holdout: Holdout, pipeline: ScoringPipeline) -> ColdItemFit | None:
    """Fit the weights, or return None if no cold candidate is relevant.

    Args:
        holdout: A result of `hide_items`.
        pipeline: The pipeline of that holdout's training data, without a cold item scorer.
    """
    statistics = pipeline.statistics
    relevant_items = HoldoutSample(holdout, holdout.users).get_relevant_items(pipeline.repeatable)
    cold_items = find_cold_items(statistics.feature_matrix, holdout.train_matrix)
    cold_counts = compute_degrees(relevant_items[:, cold_items])[0]
    users = holdout.users[cold_counts[holdout.users] > 0][:_COLD_USER_COUNT]
    if not len(users):
        return None
    candidates = map(
        partial(_fit_unscaled_weights, pipeline, relevant_items, users), _RIDGE_PENALTIES
    )
    best = max(candidates, key=lambda candidate: candidate.ndcg)
    if not best.ndcg:
        return None

    def generate_warm_batch(batch: NDArray) -> tuple[Tensor, Tensor]:
        scored = pipeline.generate_candidates(statistics.build_histories(batch))
        items = scored.candidate_items[:, :_LIST_LENGTH]
        warm_items = items.masked_fill(torch.isin(items, best.scorer.items), PADDING)
        return warm_items, scored.candidate_scores[:, :_LIST_LENGTH]

    users = holdout.users[:_SCALE_USER_COUNT]
    warm_items, warm_scores = _concatenate_batches(pipeline, generate_warm_batch, users)
    items, terms = _generate_cold_candidates(pipeline, best.scorer, users)
    labels, has_hit = LabeledCandidates.from_candidates(
        relevant_items, users, torch.cat([warm_items, items], 1)
    )
    cold_scores = terms @ best.weights
    reference_score = warm_scores.amin(1).median().clamp_min(0)
    unit = float(reference_score / cold_scores.amax(1).median().clamp_min(1e-20)) or 1.0
    scale = unit * _select_scale(labels, warm_scores[has_hit], unit * cold_scores[has_hit])
    return ColdItemFit((scale * best.weights).view(TERM_COUNT, -1).cpu(), best.penalty)


def _select_scale(labels: LabeledCandidates, warm_scores: Tensor, cold_scores: Tensor) -> float:
    """Return the one of `_RELATIVE_SCALES` with the best NDCG, after the margin for noise."""
    ndcg = torch.stack(
        [
            labels.compute_ndcg(torch.cat([warm_scores, scale * cold_scores], 1), _LIST_LENGTH)
            for scale in _RELATIVE_SCALES
        ]
    )
    gains = ndcg - ndcg[0]
    return _RELATIVE_SCALES[int((gains.sum(1) - 2 * gains.norm(dim=1)).argmax())]

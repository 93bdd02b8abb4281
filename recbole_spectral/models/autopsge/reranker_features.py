"""The input features of AutoPSGE's reranker.

`response` defines the graph filter and its bands, which are ranges of consecutive singular vectors.
`history_features` defines the feature groups, such as "trend" and "habits". The linear score is
AutoPSGE's score before reranking.

A checkpoint stores the reranker's weights by feature position, so the order must not change.
"""

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding

from recbole_spectral.data.csr import build_fixed_width_matrix, expand_row_indices, with_values
from recbole_spectral.math.row_products import (
    compute_dot_products_at,
    compute_product_at,
    compute_top_k_product,
)
from recbole_spectral.models.autopsge.history_features import CONTENT_GROUPS, HistoryFeatures
from recbole_spectral.models.autopsge.response import compute_band_edges
from recbole_spectral.models.autopsge.statistics import LEADING_BAND_COUNTS, InteractionStatistics
from recbole_spectral.ranking.top_k import PADDING

_LOG_NORM_COLUMNS = slice(len(LEADING_BAND_COUNTS))  # Of `InteractionStatistics.item_features`.
_LOG_DEGREE_COLUMN = len(LEADING_BAND_COUNTS)
# A user's scale is the mean absolute linear score of this many top candidates.
_SCALE_CANDIDATE_COUNT = 20
_SIMILAR_USER_COUNT = 128


def compute_reranker_features(
    statistics: InteractionStatistics,
    histories: HistoryFeatures,
    weightings: NDArray,
    trend: Tensor | None,
    candidates: Tensor,
    approximate_scores: Tensor,
) -> Tensor:
    """Compute the features of a batch of users' candidates.

    Args:
        statistics: Its `groups` must be the selected feature groups.
        histories: The histories of the batch.
        weightings: The result of `ScoringPipeline.build_weightings`.
        trend: The factor on each item's score, if the group "trend" is selected.
        candidates: Item indices by descending score, shape (users, candidates).
        approximate_scores: Their linear scores under only the first
            `statistics.approximate_band_count` bands.

    Returns:
        Shape (users, candidates, features). Feature 0 is -log(rank), and feature 1 is the linear
        score under all bands, divided by the user's scale.
    """
    graph_filter = statistics.graph_filter
    pair_weights = weightings[:, 0].copy()
    user_vectors = [
        graph_filter.compute_user_vectors(histories.with_weights(weights.copy()))
        for weights in weightings.T
    ]
    band_edges = compute_band_edges(user_vectors[0].shape[1])
    band_scores_by_weighting = compute_dot_products_at(
        torch.stack(user_vectors, 1), graph_filter.item_vectors, candidates, band_edges
    )
    band_scores = band_scores_by_weighting[:, :, 0]

    omitted_scores = band_scores[..., statistics.approximate_band_count :].sum(2)
    if trend is not None:
        omitted_scores *= trend[candidates]
    scores = (approximate_scores + omitted_scores).masked_fill_(candidates == PADDING, 0)
    user_scales = scores[:, :_SCALE_CANDIDATE_COUNT].abs().mean(1, keepdim=True) + 1e-20
    normalized_scores = scores / user_scales

    item_features = embedding(candidates, statistics.item_features)
    item_scales = graph_filter.output_scale[candidates][..., None]
    user_features = _compute_user_features(statistics, histories, user_scales)
    blocks = [
        torch.stack([_compute_negative_log_ranks(scores, candidates), normalized_scores], 2),
        item_features,
        band_scores / user_scales[..., None],
        _compute_cosines(band_scores, user_vectors[0], item_features, item_scales),
        band_scores_by_weighting[:, :, 1:].sum(3),
        statistics.basis.neighbors.compute_features(
            histories.matrix,
            candidates,
            normalized_scores,
            weightings,
            statistics.basis.degree_scale,
        ),
        _compute_similar_user_votes(statistics, histories.with_weights(pair_weights), candidates)
        * item_scales,
        user_features[:, None].expand(-1, candidates.shape[1], -1),
        *(
            statistics.compute_additive_features(histories, group, candidates)
            for group in ("transitions", "repeats", "habits", *CONTENT_GROUPS)
            if group in statistics.groups
        ),
    ]
    if trend is not None:
        blocks += [
            embedding(candidates, statistics.trends[:, :-1]),  # Omits the item's log count.
            embedding(candidates, statistics.item_log_ages),
        ]
    return torch.cat(blocks, 2)


def _compute_negative_log_ranks(scores: Tensor, candidates: Tensor) -> Tensor:
    masked_scores = scores.masked_fill(candidates == PADDING, -torch.inf)
    order = masked_scores.argsort(dim=1, descending=True, stable=True)
    sorted_values = -torch.arange(1, order.shape[1] + 1).to(scores).log().expand_as(scores)
    return torch.empty_like(scores).scatter_(1, order, sorted_values)


def _compute_cosines(
    band_scores: Tensor, user_vectors: Tensor, item_features: Tensor, item_scales: Tensor
) -> Tensor:
    """Compute the user-item cosines in the first n bands, for each n in `LEADING_BAND_COUNTS`."""
    edges = compute_band_edges(user_vectors.shape[1])
    scores = [band_scores[..., :count].sum(2) for count in LEADING_BAND_COUNTS]
    user_norms = [user_vectors[:, : edges[count]].norm(dim=1) for count in LEADING_BAND_COUNTS]
    item_norms = item_features[..., _LOG_NORM_COLUMNS].exp()
    norm_products = torch.stack(user_norms, 1)[:, None] * item_norms * item_scales
    return torch.stack(scores, 2) / (norm_products + 1e-20)


def _compute_similar_user_votes(
    statistics: InteractionStatistics, histories: sp.csr_array, candidates: Tensor
) -> Tensor:
    """Score the candidates by the training users who are most similar to each history.

    A vote is a weighted sum of those users' entries for the candidate in the normalized matrix.
    The weights are the similarity to the powers 1, 2 and 4. With the group "trend", a fourth
    column sums the entries after decay by age.

    Returns:
        Shape (users, candidates, 3 or 4).
    """
    basis = statistics.basis
    matrix = basis.gram.matrix
    queries = with_values(histories, histories.data / basis.degree_scale[histories.indices])
    similar_users, similarities = compute_top_k_product(
        queries, matrix.T.scipy_matrix, _SIMILAR_USER_COUNT, max_row_entries=basis.max_row_entries
    )
    # The similarities are divided by the mean of the 2nd to 10th largest. The largest is omitted,
    # because for a training user it is usually the similarity to the same user.
    reference_similarities = similarities[:, 1:10].mean(1, keepdims=True) + 1e-20
    similarities = (similarities / reference_similarities).clip(0, 2)
    voters = build_fixed_width_matrix(similar_users, similarities, matrix.shape[0])
    weights = similarities.reshape(-1, 1)
    weighted_matrices = [(np.hstack([weights, weights**2, weights**4]), matrix.scipy_matrix)]
    if "trend" in statistics.groups:
        weighted_matrices.append((weights, statistics.recent_matrix))
    votes = [
        compute_product_at(voters, voter_weights, entries, candidates, basis.max_row_entries)
        for voter_weights, entries in weighted_matrices
    ]
    return torch.cat(votes, 2)


def _compute_user_features(
    statistics: InteractionStatistics, histories: HistoryFeatures, user_scales: Tensor
) -> Tensor:
    """Compute the features that are equal for all candidates of a user, shape (users, features).

    They are the log of the user's scale, the log of the history's length, and means over the
    history's items: of the log degree, and of each column of every group, except for the
    transitions and the content.
    """
    matrix = histories.matrix
    columns = [statistics.item_features[matrix.indices, _LOG_DEGREE_COLUMN].cpu().numpy()]
    for group, features in histories.features.items():
        if group not in ("transitions", *CONTENT_GROUPS):
            columns.extend(features.T)
    lengths = np.diff(matrix.indptr).clip(1)
    users = expand_row_indices(matrix)
    means = [np.bincount(users, column, len(lengths)) / lengths for column in columns]
    history_features = statistics.to_tensor(np.stack([np.log(lengths), *means], 1))
    return torch.cat([user_scales.log(), history_features], 1)

"""AutoPSGE's scores of cold items, which have features but no interaction.

    score = (H_a history_vectors) cold_vectors^T + H_b F F_cold^T + regression(H_c D_I^-beta N)

The first term is the low-rank part of the graph filter, with item vectors that are predicted from
the feature matrix F. The second is the content similarity to the history. The third is a
`ColdScoreRegression` of the scores that the history gives its neighbors N. H_a, H_b and H_c are the
history under three fitted combinations of the weightings of `build_weightings`.
"""

from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray
from torch import Tensor

from recbole_spectral.data.csr import with_values
from recbole_spectral.math.content import (
    RIDGE_PENALTY,
    ColdScoreRegression,
    ContentSimilarity,
    find_cold_items,
    predict_cold_vectors,
)
from recbole_spectral.math.dense import DotProducts
from recbole_spectral.models.autopsge.history_features import HistoryFeatures
from recbole_spectral.models.autopsge.statistics import InteractionStatistics

TERM_COUNT = 3


class ColdItemFit(NamedTuple):
    """The fitted parameters of the scores. Checkpoints store the fields by position.

    Attributes:
        weights: Shape (TERM_COUNT, weightings): the combination of the weightings in each term.
            None selects only the first term, under the filter's own weighting.
        ridge_penalty: The penalty of the regression on F.
    """

    weights: Tensor | None = None
    ridge_penalty: float = RIDGE_PENALTY


def predict_filter_vectors(
    statistics: InteractionStatistics, trend: Tensor | None, penalty: float
) -> Tensor:
    """Predict the cold items' rows of the filter's item vectors, including the factors `trend`."""
    vectors = statistics.graph_filter.item_vectors
    if trend is not None:
        vectors = vectors * trend[:, None]
    assert statistics.feature_matrix is not None
    return predict_cold_vectors(
        statistics.feature_matrix, statistics.basis.history, vectors, penalty
    )


@dataclass(frozen=True)
class ColdItemScorer:
    """Scores the cold items.

    Attributes:
        statistics: The filter and the feature matrix.
        vectors: The result of `predict_filter_vectors`.
        trend: The factor on each item's score, if the group "trend" is selected.
        fit: The fitted parameters.
    """

    statistics: InteractionStatistics
    vectors: Tensor
    trend: Tensor | None
    fit: ColdItemFit

    def _combine_weightings(self, weightings: NDArray) -> NDArray:
        """Return the pair weights of the terms, of shape (pairs, TERM_COUNT)."""
        if self.fit.weights is None:
            return np.pad(weightings[:, :1], ((0, 0), (0, TERM_COUNT - 1)))
        return weightings @ self.fit.weights.cpu().numpy().T

    @cached_property
    def items(self) -> Tensor:
        """The ascending indices of the cold items."""
        features = self.statistics.content.features.scipy_matrix
        items = find_cold_items(features, self.statistics.basis.history)
        return torch.from_numpy(items).to(self.vectors.device)

    @cached_property
    def _products(self) -> DotProducts:
        return DotProducts(self.vectors, self.statistics.batch_size)

    @cached_property
    def _similarity(self) -> ContentSimilarity:
        return ContentSimilarity(self.statistics.content.features, self.items.cpu().numpy())

    @cached_property
    def _regression(self) -> ColdScoreRegression:
        statistics = self.statistics
        return ColdScoreRegression(
            statistics.content.features, statistics.basis.history, self.fit.ridge_penalty
        )

    @cached_property
    def _neighbors(self) -> sp.csr_array:
        return self.statistics.basis.neighbors.to_csr()

    def _compute_neighbor_term(self, histories: sp.csr_array) -> Tensor:
        input_scale = self.statistics.basis.degree_scale[histories.indices]
        scores = with_values(histories, histories.data / input_scale) @ self._neighbors
        if self.trend is not None:
            scores.data *= self.trend.cpu().numpy()[scores.indices]
        return self._regression.compute_scores(scores)

    def compute_terms(self, histories: HistoryFeatures, weights: NDArray) -> list[Tensor]:
        """Compute the terms, of shape (users, cold items), from (pairs, TERM_COUNT) weights."""
        filter_input, content_input, neighbor_input = (
            histories.with_weights(column.copy()) for column in weights.T
        )
        return [
            self._products(self.statistics.graph_filter.compute_user_vectors(filter_input)),
            self._similarity.compute_scores(content_input),
            self._compute_neighbor_term(neighbor_input),
        ]

    def compute_scores(self, histories: HistoryFeatures, weightings: NDArray) -> Tensor:
        """Compute scores of shape (users, cold items)."""
        terms = self.compute_terms(histories, self._combine_weightings(weightings))
        return reduce(Tensor.add_, terms)

    def compute_contributions(
        self, history: HistoryFeatures, weightings: NDArray, item: int
    ) -> Tensor:
        """Compute what each item of one history adds to the score of the cold `item`."""
        statistics = self.statistics
        history_items = history.matrix.indices
        single_items = sp.eye_array(history.matrix.shape[1], format="csr")[history_items]
        cold_index = int(torch.searchsorted(self.items, item))
        terms = [
            statistics.graph_filter.history_vectors[history_items] @ self.vectors[cold_index],
            statistics.content.compute_contributions(history_items, item),
            self._compute_neighbor_term(single_items)[:, cold_index],
        ]
        return (
            torch.stack(terms, 1) * statistics.to_tensor(self._combine_weightings(weightings))
        ).sum(1)

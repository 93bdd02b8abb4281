"""Scores from the feature matrix F, which has a row of norm 1 for each item with features."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray
from torch import Tensor

from recbole_spectral.data.csr import compute_degrees, with_values
from recbole_spectral.math.ridge import MAX_DENSE_FEATURE_COUNT, compute_gram, solve_ridge
from recbole_spectral.math.sparse import SparseMatrix
from recbole_spectral.runtime.jit import CsrArrays, compile_kernel

RIDGE_PENALTY = 2.0


def find_cold_items(features: sp.csr_array, history: sp.csr_array) -> NDArray[np.int64]:
    """Return the ascending indices of the items that have features but no interaction."""
    return np.flatnonzero((np.diff(features.indptr) > 0) & (compute_degrees(history)[1] == 0))


def _mask_cold_rows(features: sp.csr_array, history: sp.csr_array) -> sp.csr_array:
    is_warm = compute_degrees(history)[1] > 0
    return with_values(features, features.data * is_warm.repeat(np.diff(features.indptr)))


def predict_cold_vectors(
    features: sp.csr_array, history: sp.csr_array, vectors: Tensor, penalty: float = RIDGE_PENALTY
) -> Tensor:
    """Predict the vectors of the cold items, by a regression on the items with interactions.

        F_cold (F_warm^T F_warm + penalty I)^-1 F_warm^T vectors_warm

    Args:
        features: F, of shape (items, features).
        history: The binary (users, items) matrix.
        vectors: Shape (items, dimension).
        penalty: The weight of the squared coefficients.

    Returns:
        A row for each item of `find_cold_items`.
    """
    cold_features = features[find_cold_items(features, history)]
    if not cold_features.nnz:
        return vectors[:0].clone()
    design = SparseMatrix(_mask_cold_rows(features, history), vectors.device, vectors.dtype)
    return design.create_like(cold_features) @ solve_ridge(design, vectors, penalty)


def _sum_features(item_weights: sp.csr_array, features: SparseMatrix) -> Tensor:
    """Compute `(item_weights F)^T`, of shape (features, users)."""
    profiles = (item_weights.astype("f4") @ features.scipy_matrix).toarray(order="F").T
    return torch.from_numpy(profiles).to(features.weights)


class ColdScoreRegression:
    """Predicts each user's scores of the cold items from sparse scores S of the warm items.

        S F_warm (F_warm^T F_warm + penalty I)^-1 F_cold^T

    The inverse is dense, so only the `MAX_DENSE_FEATURE_COUNT` most frequent features are used.

    Args:
        features: F.
        history: The binary (users, items) matrix.
        penalty: The weight of the squared coefficients.
    """

    def __init__(self, features: SparseMatrix, history: sp.csr_array, penalty: float) -> None:
        matrix = features.scipy_matrix
        frequencies = compute_degrees(matrix)[1]
        frequent = matrix[:, np.argsort(-frequencies, kind="stable")[:MAX_DENSE_FEATURE_COUNT]]
        self._warm_features = features.create_like(_mask_cold_rows(frequent, history))
        self._cold_features = features.create_like(frequent[find_cold_items(matrix, history)])
        self._inverse = torch.linalg.inv(compute_gram(self._warm_features, penalty))

    def compute_scores(self, warm_scores: sp.csr_array) -> Tensor:
        """Compute a (users, cold items) view, with the columns of `find_cold_items`."""
        coefficients = self._inverse @ _sum_features(warm_scores, self._warm_features)
        return (self._cold_features @ coefficients).T


@dataclass(frozen=True)
class ContentSimilarity:
    """Computes `H F F^T`: each item's summed cosine similarity to the items of the histories H.

    Attributes:
        features: F.
        items: The indices of the only items that `compute_scores` scores. The default is all.
    """

    features: SparseMatrix
    items: NDArray | None = None

    @cached_property
    def _scored_features(self) -> SparseMatrix:
        if self.items is None:
            return self.features
        return self.features.create_like(self.features.scipy_matrix[self.items])

    def compute_scores(self, histories: sp.csr_array) -> Tensor:
        """Compute a (users, items) view, for histories that may be weighted."""
        return (self._scored_features @ _sum_features(histories, self.features)).T

    def compute_scores_at(self, histories: sp.csr_array, weights: NDArray, items: Tensor) -> Tensor:
        """Compute the scores of some items, for several weightings of the histories.

        Args:
            histories: Shape (users, all items). Only its sparsity pattern is used.
            weights: Shape (histories.nnz, weightings).
            items: Item indices of shape (users, count).

        Returns:
            Shape (users, count, weightings).
        """
        scores = np.zeros((weights.shape[1], *items.shape), np.float32)
        features = self.features.scipy_matrix
        for column, output in zip(weights.T, scores, strict=True):
            weighted = with_values(histories, column)
            _fill_similarities(weighted, features, features.shape[1], items, output)
        return torch.from_numpy(scores).to(self.features.weights).permute(1, 2, 0)

    def compute_contributions(self, history: NDArray, item: int) -> Tensor:
        """Compute the cosine of `item` with each item of `history`."""
        features = self.features.scipy_matrix
        return self.features.weights.new_tensor(features[history] @ features[[item]].toarray()[0])


@compile_kernel
def _fill_similarities(
    histories: CsrArrays, features: CsrArrays, feature_count: int, items: NDArray, scores: NDArray
) -> None:
    """Sum each user's features in a dense profile, and multiply it with the rows of `items`."""
    history_offsets, history_items, history_weights = histories
    offsets, columns, values = features
    profile = np.zeros(feature_count, np.float32)
    for user in range(len(items)):
        history_entries = range(history_offsets[user], history_offsets[user + 1])
        for entry in history_entries:
            item = history_items[entry]
            for index in range(offsets[item], offsets[item + 1]):
                profile[columns[index]] += history_weights[entry] * values[index]
        for position, item in enumerate(items[user]):
            total = np.float32(0)
            for index in range(offsets[item], offsets[item + 1]):
                total += profile[columns[index]] * values[index]
            scores[user, position] = total
        for entry in history_entries:
            item = history_items[entry]
            for index in range(offsets[item], offsets[item + 1]):
                profile[columns[index]] = 0

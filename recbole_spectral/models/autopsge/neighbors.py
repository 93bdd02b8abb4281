"""The nearest items of each item, and the reranker features that are derived from them."""

from typing import NamedTuple, Self

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray
from torch import Tensor

from recbole_spectral.data.csr import build_fixed_width_matrix
from recbole_spectral.math.row_products import NO_LIMIT, compute_top_k_product
from recbole_spectral.math.sparse import SparseMatrix
from recbole_spectral.runtime.jit import compile_kernel

_NEIGHBOR_COUNT = 192  # The number of neighbors that are stored per item.
_CANDIDATE_NEIGHBOR_COUNT = 48  # The number of a candidate's own neighbors that its features use.
_FIXED_FEATURE_COUNT = 12  # The features that do not depend on the pair weights.


class ItemNeighbors(NamedTuple):
    """The neighbor matrix N: the largest off-diagonal entries in each row of the Gram matrix G.

    The tensors are on the CPU. Checkpoints store the fields by position.

    Attributes:
        items: int32 indices by descending similarity, shape (items, neighbors), with padding.
        similarities: The corresponding entries of G.
    """

    items: Tensor
    similarities: Tensor

    @classmethod
    def from_matrix(cls, matrix: SparseMatrix, max_row_entries: int = NO_LIMIT) -> Self:
        """Compute N from the normalized matrix, using at most `max_row_entries` items per user."""
        item_count = matrix.shape[1]
        items, similarities = compute_top_k_product(
            matrix.T.scipy_matrix,
            matrix.scipy_matrix,
            min(_NEIGHBOR_COUNT, item_count),
            excluded=sp.eye_array(item_count, format="csr", dtype="f4"),
            max_row_entries=max_row_entries,
        )
        return cls(torch.from_numpy(items), torch.from_numpy(similarities))

    def to_csr(self) -> sp.csr_array:
        """Return N as an (items, items) matrix."""
        return build_fixed_width_matrix(
            self.items.numpy(), self.similarities.numpy(), len(self.items)
        )

    def compute_features(
        self,
        histories: sp.csr_array,
        candidates: Tensor,
        scores: Tensor,
        pair_weights: NDArray,
        degree_scale: NDArray,
    ) -> Tensor:
        """Describe how each candidate c is connected to the history and to the other candidates.

        With s the similarity, r the zero-based rank among the neighbors and D = `degree_scale`,
        the features, each followed by its column in parentheses, are aggregates over

        - the history items i that have c as a neighbor: the count (0), the sums of s^2 (1),
          sqrt(s) (2) and 1 / (r + 3) (3), the maxima of s (4), s D_c / D_i (5) and s D_i / D_c (6),
          and for each column w of `pair_weights` the sum of w s / D_i (12 and above);
        - the closest neighbors of c, whose similarities sum to S: for those in the history, the
          sums of 1 / (r + 3) (7) and s / S (8); for candidates with a score y > 0, the sums of
          y s / S (9) and y^2 s (10); and log S (11).

        The offset in the rank weight 1 / (r + 3) keeps the first neighbors from dominating a sum.

        Args:
            histories: Shape (users, items).
            candidates: Item indices, shape (users, candidates).
            scores: The normalized score of each candidate.
            pair_weights: Shape (entries of `histories`, weightings).
            degree_scale: d_i^beta, shape (items,).

        Returns:
            Shape (users, candidates, 12 + weightings).
        """
        features = _compute_neighbor_features(
            self.items, self.similarities, histories, candidates, scores, pair_weights, degree_scale
        )
        return torch.from_numpy(features).to(scores)


@compile_kernel
def _compute_neighbor_features(  # noqa: C901, RUF100
    neighbors: NDArray,
    similarities: NDArray,
    histories: tuple[NDArray, NDArray, NDArray],
    candidates: NDArray,
    scores: NDArray,
    pair_weights: NDArray,
    degree_scale: NDArray,
) -> NDArray:
    """Implement `ItemNeighbors.compute_features`. The inner loops avoid branches for speed."""
    offsets, history_items, _ = histories
    item_count, neighbor_count = neighbors.shape
    all_features = np.zeros(
        (*candidates.shape, _FIXED_FEATURE_COUNT + pair_weights.shape[1]), np.float32
    )
    # Two lookups by item for the current user. Both are 0 for all other items.
    slots = np.zeros(item_count, np.uint16)  # 1 + the column of a candidate.
    markers = np.zeros(item_count, np.float32)  # max(score, 0) of a candidate; -1 in the history.
    matching_ranks = np.empty(neighbor_count + 1, np.uint32)
    rank_weights = np.empty(neighbor_count, np.float32)
    for rank in range(neighbor_count):
        rank_weights[rank] = 1 / (rank + 3)
    zero = np.float32(0)
    for user in range(len(candidates)):
        history = history_items[offsets[user] : offsets[user + 1]]
        features = all_features[user]
        for column, item in enumerate(candidates[user]):
            slots[item] = column + 1
            markers[item] = max(scores[user, column], zero)
        slots[0] = 0  # The padding item is no candidate.

        # From the history items to the candidates among their neighbors.
        for position, item in enumerate(history):
            markers[item] = -1
            match_count = 0
            for rank in range(neighbor_count):
                matching_ranks[np.uint64(match_count)] = rank
                match_count += slots[neighbors[item, rank]] > 0
            inverse_scale = np.float32(1) / degree_scale[item]
            for rank in matching_ranks[:match_count]:
                similarity = similarities[item, rank]
                target = np.uint64(slots[neighbors[item, rank]] - 1)
                features[target, 0] += 1
                features[target, 1] += similarity * similarity
                features[target, 2] += np.sqrt(similarity)
                features[target, 3] += rank_weights[rank]
                features[target, 4] = max(features[target, 4], similarity)
                features[target, 5] = max(features[target, 5], similarity * inverse_scale)
                features[target, 6] = max(features[target, 6], similarity * degree_scale[item])
                for weighting in range(pair_weights.shape[1]):
                    features[target, _FIXED_FEATURE_COUNT + weighting] += (
                        pair_weights[offsets[user] + position, weighting]
                        * similarity
                        * inverse_scale
                    )

        # From the candidates to the history items and candidates among their neighbors.
        markers[0] = 0
        for column, item in enumerate(candidates[user]):
            history_rank_sum = history_sum = score_sum = squared_score_sum = similarity_sum = zero
            for rank in range(min(_CANDIDATE_NEIGHBOR_COUNT, neighbor_count)):
                similarity = similarities[item, rank]
                marker = markers[neighbors[item, rank]]
                score = max(marker, zero)
                is_in_history = score - marker
                history_rank_sum += is_in_history * rank_weights[rank]
                history_sum += is_in_history * similarity
                score_sum += score * similarity
                squared_score_sum += score * score * similarity
                similarity_sum += similarity
            similarity_sum += np.float32(1e-20)
            features[column, 5] *= degree_scale[item]
            features[column, 6] /= degree_scale[item]
            features[column, 7] = history_rank_sum
            features[column, 8] = history_sum / similarity_sum
            features[column, 9] = score_sum / similarity_sum
            features[column, 10] = squared_score_sum
            features[column, 11] = np.log(similarity_sum)

        for marked_items in (candidates[user], history):
            for item in marked_items:
                slots[item] = markers[item] = 0
    return all_features

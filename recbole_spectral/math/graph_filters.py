"""Graph filters: functions of the item Gram matrix G = N^T N, applied to user histories.

N is the normalized (users, items) interaction matrix: each entry is divided by powers of the
degrees of its user and its item. A filter is the sum of a Chebyshev polynomial of G, which needs
only sparse products with N, and a low-rank term. G is never formed.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray
from torch import Tensor

from recbole_spectral.math.dense import DotProducts
from recbole_spectral.math.row_products import compute_dot_products_at
from recbole_spectral.math.sparse import SparseMatrix, get_transposed_indices
from recbole_spectral.runtime.threads import make_slices

_USERS_PER_BLOCK = 64  # An (items, users) block of this width stays in the CPU cache.


def compute_layer_mean_response(eigenvalues: NDArray, n_layers: int) -> NDArray:
    """Compute LightGCN's spectral response: the mean of lambda^l over l = 0, ..., `n_layers`."""
    return np.polyval(np.full(n_layers + 1, 1 / (n_layers + 1)), eigenvalues)


@dataclass(frozen=True)
class ShiftedGram:
    """The operator A = 2 G / max_eigenvalue - I.

    Its spectrum is in [-1, 1], the interval on which the Chebyshev polynomials T_k are bounded.

    Attributes:
        matrix: The normalized interaction matrix N, of shape (users, items).
        max_eigenvalue: An upper bound on the eigenvalues of G.
    """

    matrix: SparseMatrix
    max_eigenvalue: float

    @cached_property
    def _scaled_transpose(self) -> SparseMatrix:
        """N^T times 4 / max_eigenvalue, so that `multiply_doubled` need not scale a dense block."""
        return self.matrix.create_like(self.matrix.T.scipy_matrix * (4 / self.max_eigenvalue))

    def multiply_doubled(self, block: Tensor) -> Tensor:
        """Compute `2 A @ block` for an (items, any) block."""
        return (self._scaled_transpose @ (self.matrix @ block)).sub_(block, alpha=2)

    def iter_chebyshev_terms(self, block: Tensor, degree: int) -> Iterator[Tensor]:
        """Yield `T_k(A) @ block` for k = 1, ..., `degree`, by T_(k+1) = 2 A T_k - T_(k-1)."""
        previous = block
        current = self.multiply_doubled(block).mul_(0.5)
        yield current
        for _ in range(degree - 1):
            previous, current = current, self.multiply_doubled(current).sub_(previous)
            yield current


@dataclass(frozen=True)
class GraphFilter:
    """A linear map from (users, items) histories H, which may be weighted, to item scores.

        scores = sum_k H diag(input_weights[k]) T_k(A) diag(output_scale)
                 + H history_vectors item_vectors^T

    Attributes:
        gram: The operator A.
        input_weights: Shape (degree + 1, items): each history item's coefficient of each T_k.
        output_scale: Shape (items,): the multiplier of each scored item's polynomial term.
        history_vectors: Shape (items, rank): what each history item adds to a user's factors.
        item_vectors: Shape (items, rank): the factors of each scored item.
    """

    gram: ShiftedGram
    input_weights: Tensor
    output_scale: Tensor
    history_vectors: Tensor
    item_vectors: Tensor

    @cached_property
    def _item_dot_products(self) -> DotProducts:
        return DotProducts(self.item_vectors, 4 * _USERS_PER_BLOCK)

    def compute_scores(self, histories: sp.csr_array) -> Tensor:
        """Compute the scores of all items, of shape (users, items)."""
        low_rank_scores = self._item_dot_products(self.compute_user_vectors(histories))
        return self.add_polynomial(low_rank_scores, histories)

    def compute_user_vectors(self, histories: sp.csr_array) -> Tensor:
        """Compute the user factors of the low-rank term, of shape (users, rank)."""
        return self.gram.matrix.create_like(histories) @ self.history_vectors

    def compute_scores_at(self, histories: sp.csr_array, items: Tensor) -> Tensor:
        """Compute the scores of `items`. Both have shape (users, any)."""
        low_rank_scores = compute_dot_products_at(
            self.compute_user_vectors(histories)[:, None], self.item_vectors, items
        )
        return low_rank_scores[..., 0, 0].add_(self.compute_polynomial_at(histories, items))

    def compute_polynomial_at(self, histories: sp.csr_array, items: Tensor) -> Tensor:
        """Compute the polynomial term of the scores of `items`. Both have shape (users, any)."""
        scores = self.output_scale.new_zeros(histories.shape)
        return self.add_polynomial(scores, histories).gather(1, items)

    def add_polynomial(self, scores: Tensor, histories: sp.csr_array) -> Tensor:
        """Add the polynomial term to the (users, items) `scores` in place, and return them."""
        block_size = _USERS_PER_BLOCK if scores.device.type == "cpu" else max(1, len(scores))
        for rows in make_slices(len(scores), block_size):
            scores[rows].addcmul_(self._evaluate_polynomial(histories[rows]).T, self.output_scale)
        return scores

    def _evaluate_polynomial(self, histories: sp.csr_array) -> Tensor:
        """Compute the (items, users) block sum_k T_k(A) x_k, x_k = diag(input_weights[k]) H^T.

        Clenshaw's recurrence b_k = x_k + 2 A b_(k+1) - b_(k+2) needs one product per degree even
        though each term has a different input. The sum is x_0 + A b_1 - b_2.
        """
        indices = get_transposed_indices(histories, self.output_scale.device)
        inputs = self.input_weights[:, indices[0]] * self.input_weights.new_tensor(histories.data)
        previous = self.output_scale.new_zeros(len(self.output_scale), histories.shape[0])
        current = previous.index_put(indices, inputs[-1])
        for order in reversed(range(len(inputs) - 1)):
            block = self.gram.multiply_doubled(current)
            if order == 0:
                block.mul_(0.5)
            block.sub_(previous).index_put_(indices, inputs[order], accumulate=True)
            previous, current = current, block
        return current

    def compute_contributions(self, history: Tensor, item: int) -> Tensor:
        """Compute what each item in `history`, a vector of indices, adds to the score of `item`."""
        low_rank_contributions = self.history_vectors[history] @ self.item_vectors[item]
        return self._compute_polynomial_contributions(history, item) + low_rank_contributions

    def _compute_polynomial_contributions(self, history: Tensor, item: int) -> Tensor:
        """Compute what each item in `history` adds to the polynomial term of `item`'s score.

        T_k(A) is symmetric, so one product with the one-hot vector of `item` covers all items.
        """
        one_hot = torch.zeros_like(self.output_scale)[:, None]
        one_hot[item] = self.output_scale[item]
        degree = len(self.input_weights) - 1
        terms = torch.cat([one_hot, *self.gram.iter_chebyshev_terms(one_hot, degree)], 1)
        return (terms[history] * self.input_weights.T[history]).sum(1)

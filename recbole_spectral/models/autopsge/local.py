"""Local scoring: an approximate filter whose cost per user depends only on the user's history.

The exact filter (see `response`) is the sum of a low-rank part, the bands, and a polynomial in the
item-item Gram matrix G. The local filter keeps the bands, and replaces the polynomial with a single
product `histories @ N`. The neighbor matrix N has only the largest off-diagonal entries in each row
of G, so this product, called a hop, scores just the nearest neighbors of a history's items.

A user is scored only on a pool: the items with the highest values in that product.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import override

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from recbole_spectral.data.csr import with_values
from recbole_spectral.math.graph_filters import GraphFilter
from recbole_spectral.math.row_products import compute_product_at, compute_top_k_product
from recbole_spectral.math.sparse import add_sparse
from recbole_spectral.models.autopsge.response import (
    POLYNOMIAL_DEGREE,
    FilterBasis,
    get_filter_weights,
)

POOL_SIZE = 256  # The number of items in a user's pool, including the padding item.


@dataclass(frozen=True)
class LocalFilter(GraphFilter):
    """A filter in which `(histories * input_weights[0]) @ N` replaces the polynomial."""

    neighbor_matrix: sp.csr_array

    def _compute_hop_weights(self, histories: sp.csr_array) -> NDArray:
        return self.input_weights[0, histories.indices].cpu().numpy() * histories.data

    @override
    def add_polynomial(self, scores: Tensor, histories: sp.csr_array) -> Tensor:
        hop = with_values(histories, self._compute_hop_weights(histories)) @ self.neighbor_matrix
        scaled_values = hop.data * self.output_scale.cpu().numpy()[hop.indices]
        return add_sparse(scores, with_values(hop, scaled_values))

    @override
    def compute_polynomial_at(self, histories: sp.csr_array, items: Tensor) -> Tensor:
        weights = self._compute_hop_weights(histories)[:, None]
        hop = compute_product_at(histories, weights, self.neighbor_matrix, items)
        return hop[..., 0] * self.output_scale[items]

    @override
    def _compute_polynomial_contributions(self, history: Tensor, item: int) -> Tensor:
        hop = self.neighbor_matrix[history.cpu().numpy()][:, [item]].toarray()[:, 0]
        weights = self.input_weights[0, history] * self.output_scale[item]
        return weights * self.output_scale.new_tensor(hop)


@dataclass(frozen=True)
class LocalBasis(FilterBasis):
    """The basis of a `LocalFilter`.

    Of the response's polynomial weights, it uses only that of the linear Chebyshev term. That
    term is 2 G / max_eigenvalue, with N in place of G.
    """

    max_row_entries = 400  # See `FilterBasis`. It bounds the time of the neighbor search.

    @cached_property
    def neighbor_matrix(self) -> sp.csr_array:
        """The neighbor matrix N, shape (items, items)."""
        return self.neighbors.to_csr()

    @override
    def build_filter(self, response: Tensor, beta_tilde: float) -> LocalFilter:
        linear_weights = get_filter_weights(response)[:, :1].T @ self.channel_weights
        exact_filter = super().build_filter(response, beta_tilde)
        return LocalFilter(
            self.gram,
            input_weights=linear_weights * (2 / self.gram.max_eigenvalue),
            output_scale=exact_filter.output_scale,
            history_vectors=exact_filter.history_vectors,
            item_vectors=exact_filter.item_vectors,
            neighbor_matrix=self.neighbor_matrix,
        )

    @override
    def _compute_polynomial_features(self, histories: sp.csr_array, candidates: Tensor) -> Tensor:
        weights = self.channel_weights.T[histories.indices].cpu().numpy() * (
            2 / self.gram.max_eigenvalue
        )
        hop = compute_product_at(histories, weights, self.neighbor_matrix, candidates)
        return pad(hop.to(self.z_scores)[..., None], (0, POLYNOMIAL_DEGREE - 1))


class PoolSelector:
    """Selects each user's pool: the items with the highest preliminary scores.

    With H as the weighted histories, the preliminary scores are

        (H D_I^-beta N / max_eigenvalue + addend) * d_i^beta * trend

    If too few items have a positive score, the most popular items complete the pool.

    Args:
        basis: The source of N and of the degrees.
        trend: A factor on each item's score and popularity, shape (items,).
    """

    def __init__(self, basis: LocalBasis, trend: Tensor | None = None) -> None:
        factors = 1 if trend is None else trend.cpu().numpy()
        popularity = factors * basis.item_degrees
        self._basis = basis
        self._item_scale = factors * basis.degree_scale
        self._items_by_popularity = 1 + np.argsort(-popularity[1:], kind="stable").astype("i4")

    def select_pools(
        self,
        histories: sp.csr_array,
        excluded: sp.csr_array,
        addend: sp.csr_array | None = None,
    ) -> Tensor:
        """Select the pools of a batch of users.

        Args:
            histories: Weighted histories, shape (users, items).
            excluded: The pairs that must not enter a pool.
            addend: The term of that name in the class's formula, shape (users, items).

        Returns:
            Item indices of shape (users, min(POOL_SIZE, items)).
            Each row is sorted, and starts with the padding index 0.
        """
        basis = self._basis
        weights = basis.channel_weights[0, histories.indices].cpu().numpy() * histories.data
        items, _ = compute_top_k_product(
            with_values(histories, weights / basis.gram.max_eigenvalue),
            basis.neighbor_matrix,
            min(POOL_SIZE, histories.shape[1]) - 1,
            addend=addend,
            scale=self._item_scale,
            excluded=excluded,
            fallback_columns=self._items_by_popularity,
        )
        pools = np.sort(np.pad(items, ((0, 0), (1, 0))))
        return torch.from_numpy(pools).to(basis.z_scores.device).long()

"""AutoPSGE's family of graph filters.

    scores = (X g(G) + (X * z) h(G)) D_I^beta_tilde,    X = R D_I^-beta

R is the binary history matrix, R~ = D_U^-alpha R D_I^-beta its normalization by the user and item
degrees, and G = R~^T R~. z is the z-score of each item's log degree, so the popular and the rare
items of a history are filtered differently. X and X * z are called the two channels.

g and h each consist of a weighted sum of the Chebyshev polynomials T_k that is 0 at eigenvalue 0,
and a weight for each band of consecutive singular vectors of R~. Each band also has a coefficient
called its tilt: the band's contribution to an item's score is multiplied by 1 + tilt z.

A response is the vector of all coefficients: the polynomial and band weights of g, those of h,
and the tilt of each band.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from recbole_spectral.data.csr import (
    compute_degree_power,
    compute_degrees,
    normalize_by_degrees,
    with_values,
)
from recbole_spectral.math.graph_filters import GraphFilter, ShiftedGram
from recbole_spectral.math.row_products import NO_LIMIT, compute_dot_products_at
from recbole_spectral.math.sparse import SparseMatrix, get_transposed_indices
from recbole_spectral.math.svd import TruncatedSVD
from recbole_spectral.models.autopsge.neighbors import ItemNeighbors
from recbole_spectral.runtime.threads import make_slices

POLYNOMIAL_DEGREE = 4
BAND_COUNT = 6
WEIGHT_COUNT = 2 * (POLYNOMIAL_DEGREE + BAND_COUNT)  # The coefficients of g and h, without tilts.
COEFFICIENT_COUNT = WEIGHT_COUNT + BAND_COUNT
# The weights of g before a fit: those of T_1 to T_4, and then those of the six bands.
_INITIAL_G_WEIGHTS = (0.5, 0, 0, 0, 1, 1, 0.8, 0.6, 0.4, 0.2)
_USERS_PER_BLOCK = 32  # With two channels, a block has 64 columns and stays in the CPU cache.


def compute_band_edges(rank: int) -> list[int]:
    """Compute the BAND_COUNT + 1 boundaries of the bands: 0, rank // 32, ..., rank // 2, rank."""
    return [0, *(rank >> shift for shift in reversed(range(BAND_COUNT)))]


def get_filter_weights(response: Tensor) -> Tensor:
    """Return a view of the weights of g and h, shape (2, POLYNOMIAL_DEGREE + BAND_COUNT)."""
    return response[:WEIGHT_COUNT].view(2, -1)


def compute_feature_coefficients(response: Tensor) -> Tensor:
    """Compute C, shape (WEIGHT_COUNT, 2), with score = features @ C @ (1, z) * d_i^beta_tilde."""
    weights = get_filter_weights(response)
    tilts = pad(response[WEIGHT_COUNT:], (POLYNOMIAL_DEGREE, 0))
    return torch.stack([weights, weights * tilts], 2).flatten(0, 1)


def _compute_vector_weights(response: Tensor, rank: int) -> Tensor:
    """Compute each singular vector's weight in g, weight in h and tilt, shape (3, rank)."""
    band_weights = get_filter_weights(response)[:, POLYNOMIAL_DEGREE:]
    band_widths = torch.tensor(np.diff(compute_band_edges(rank)), device=response.device)
    return torch.cat([band_weights, response[None, WEIGHT_COUNT:]]).repeat_interleave(
        band_widths, 1
    )


def _compute_chebyshev_coefficients(response: Tensor) -> Tensor:
    """Compute the coefficients of T_0 to T_4 in g and h, shape (2, POLYNOMIAL_DEGREE + 1).

    The coefficient of T_0 is chosen so that the polynomial is 0 at eigenvalue 0, where
    T_k = (-1)^k.
    """
    weights = get_filter_weights(response)[:, :POLYNOMIAL_DEGREE]
    signs = response.new_tensor([(-1) ** k for k in range(POLYNOMIAL_DEGREE)])
    return torch.cat([weights @ signs[:, None], weights], 1)


def _compute_eigenvalue_bound(singular_values: Tensor) -> float:
    """Return the largest eigenvalue of G plus a margin of 1% for the error of the SVD.

    The Chebyshev polynomials would grow rapidly at an eigenvalue beyond this bound.
    """
    return 1.01 * float(singular_values[0]) ** 2


def evaluate_response_curves(response: Tensor, singular_values: Tensor) -> dict[str, list[float]]:
    """Evaluate g and h at each singular value, and at 50 points from the smallest one to 0.

    Args:
        response: Shape (COEFFICIENT_COUNT,).
        singular_values: Those of R~, in descending order.

    Returns:
        The curves "g" and "h" over "sigma", which is relative to the largest singular value.
    """
    values = singular_values.double().cpu().numpy()
    sigma = np.concatenate([values, np.linspace(values[-1], 0, 50)])
    shifted_eigenvalues = 2 * sigma**2 / _compute_eigenvalue_bound(singular_values) - 1
    coefficients = _compute_chebyshev_coefficients(response).T.cpu().numpy()
    curves = np.polynomial.chebyshev.chebval(shifted_eigenvalues, coefficients)
    curves[:, : len(values)] += _compute_vector_weights(response, len(values))[:2].cpu().numpy()
    return {"sigma": (sigma / values[0]).tolist(), "g": curves[0].tolist(), "h": curves[1].tolist()}


def resolve_response(response: Tensor | None, svd: TruncatedSVD) -> Tensor:
    """Return `response`, or else the initial response on the device of `svd`.

    The initial response is the starting point of the fit, and is similar to GF-CF: g is linear in
    G plus a smooth low-pass filter, and h and the tilts are 0.
    """
    if response is None:
        response = svd.values.new_zeros(COEFFICIENT_COUNT)
        get_filter_weights(response)[0] = response.new_tensor(_INITIAL_G_WEIGHTS)
    return response


@dataclass(frozen=True)
class FilterBasis:
    """The inputs of a filter that do not depend on the response, for one R, alpha and beta.

    Attributes:
        history: R.
        beta: The exponent of the item degrees.
        gram: G, shifted to the domain of the Chebyshev polynomials.
        svd: The truncated SVD of R~.
        z_scores: z, shape (items,).
        channel_weights: d_i^-beta and d_i^-beta z, shape (2, items).
        stored_neighbors: The value of `neighbors`, if it is known from a checkpoint.
        max_row_entries: The most items of one user, or users of one item, that a search for
            neighbors or similar users reads.
    """

    history: sp.csr_array
    beta: float
    gram: ShiftedGram
    svd: TruncatedSVD
    z_scores: Tensor
    channel_weights: Tensor
    stored_neighbors: ItemNeighbors | None = None
    max_row_entries: ClassVar[int] = NO_LIMIT

    @classmethod
    def from_svd(
        cls, history: sp.csr_array, matrix: SparseMatrix, beta: float, svd: TruncatedSVD
    ) -> Self:
        """Create the basis of R.

        Args:
            history: R.
            matrix: R~.
            beta: The exponent of the item degrees in `matrix`.
            svd: The truncated SVD of `matrix`.
        """
        degrees = compute_degrees(history)[1]
        log_degrees = np.log(degrees.clip(1))
        # The mean and the deviation are taken over pairs, so each item counts d_i times.
        by_pair = log_degrees[history.indices]
        z_scores = (log_degrees - by_pair.mean()) / max(by_pair.std(), 0.1)
        weights = compute_degree_power(degrees, -beta)
        return cls(
            history,
            beta,
            ShiftedGram(matrix, _compute_eigenvalue_bound(svd.values)),
            svd,
            z_scores=svd.right_vectors.new_tensor(z_scores),
            channel_weights=svd.right_vectors.new_tensor(np.stack([weights, weights * z_scores])),
        )

    def with_history(self, history: sp.csr_array, alpha: float) -> Self:
        """Return the basis of a similar R, with this SVD as an approximation of its own."""
        matrix = self.gram.matrix.create_like(normalize_by_degrees(history, alpha, self.beta))
        return self.from_svd(history, matrix, self.beta, self.svd)

    @cached_property
    def neighbors(self) -> ItemNeighbors:
        """The nearest items of each item under G."""
        return self.stored_neighbors or ItemNeighbors.from_matrix(
            self.gram.matrix, self.max_row_entries
        )

    @cached_property
    def item_degrees(self) -> NDArray:
        """The degree d_i of each item."""
        return compute_degrees(self.history)[1]

    @cached_property
    def degree_scale(self) -> NDArray:
        """The factor max(d_i, 1)^beta of each item."""
        return (self.item_degrees.clip(1) ** self.beta).astype("f4")

    def build_filter(self, response: Tensor, beta_tilde: float) -> GraphFilter:
        """Build the filter for a response and a popularity exponent."""
        vectors = self.svd.right_vectors
        output_scale = vectors.new_tensor(compute_degree_power(self.item_degrees, beta_tilde))
        vector_weights = _compute_vector_weights(response, vectors.shape[1])
        tilt_factors = self.z_scores.outer(vector_weights[2]).add_(1)
        return GraphFilter(
            self.gram,
            input_weights=_compute_chebyshev_coefficients(response).T @ self.channel_weights,
            output_scale=output_scale,
            history_vectors=(self.channel_weights.T @ vector_weights[:2]).mul_(vectors),
            item_vectors=tilt_factors.mul_(output_scale[:, None]).mul_(vectors),
        )

    def compute_features(self, users: NDArray, candidates: Tensor) -> Tensor:
        """Compute the score that each weight of g and h yields alone, at a value of 1.

        Args:
            users: Row indices of R.
            candidates: Item indices, shape (users, candidates).

        Returns:
            Shape (users, candidates, WEIGHT_COUNT).
        """
        histories = self.history[users]
        vectors = self.svd.right_vectors
        channels = (
            self.gram.matrix.create_like(with_values(histories, weights))
            for weights in self.channel_weights[:, histories.indices].cpu().numpy()
        )
        user_vectors = torch.stack([channel @ vectors for channel in channels], 1)
        band_features = compute_dot_products_at(
            user_vectors, vectors, candidates, compute_band_edges(vectors.shape[1])
        )
        polynomial_features = self._compute_polynomial_features(histories, candidates)
        return torch.cat([polynomial_features, band_features], 3).flatten(2)

    def _compute_polynomial_features(self, histories: sp.csr_array, candidates: Tensor) -> Tensor:
        """Apply T_1 to T_4 to both channels, shape (users, candidates, 2, POLYNOMIAL_DEGREE)."""
        device = self.z_scores.device
        features = self.z_scores.new_empty(*candidates.shape, 2, POLYNOMIAL_DEGREE)
        for rows in make_slices(len(candidates), _USERS_PER_BLOCK):
            items, users = get_transposed_indices(histories[rows], device)
            user_count = len(candidates[rows])
            block = self.z_scores.new_zeros(len(self.z_scores), user_count, 2)
            block[items, users] = self.channel_weights.T[items]
            user_offsets = torch.arange(user_count, device=device)[:, None]
            flat_indices = candidates[rows] * user_count + user_offsets
            terms = self.gram.iter_chebyshev_terms(block.flatten(1), POLYNOMIAL_DEGREE)
            for order, term in enumerate(terms):
                features[rows, :, :, order] = term.view(-1, 2)[flat_indices]
        return features

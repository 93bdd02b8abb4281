"""PSGE, and its special cases SGMC and PureSVD."""

import copy
import logging
from typing import ClassVar, Self, override

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from recbole_spectral.config.model_options import AUTO_RANK, PSGEOptions, SVDOptions
from recbole_spectral.config.options import Options
from recbole_spectral.data.csr import (
    compute_degree_power,
    compute_degrees,
    normalize_by_degrees,
    scale_matrix,
)
from recbole_spectral.errors import SpectralError
from recbole_spectral.math.content import predict_cold_vectors
from recbole_spectral.math.sparse import SparseMatrix
from recbole_spectral.math.svd import compute_truncated_svd, estimate_svd_memory
from recbole_spectral.math.svd_cache import compute_cached_svd
from recbole_spectral.models.base import ClosedFormModel
from recbole_spectral.models.rank_search import select_rank_on_holdout
from recbole_spectral.runtime.memory import require_memory

logger = logging.getLogger(__name__)
_LINEARITY_TOLERANCE = 1e-3  # Relative, and well above the rounding error of a float32 sum.


class PSGE(ClosedFormModel):
    """Pure spectral graph embeddings: a truncated SVD of the degree-normalized interactions.

    With Q as the top `rank` right singular vectors of `D_U^-alpha R D_I^-beta`,

        scores = R D_I^-beta Q Q^T D_I^beta_tilde

    The popularity exponent `beta_tilde` defaults to `beta`. A lower value increases novelty, and
    needs no new SVD. `rank="auto"` selects the rank on a holdout of the training data.

    With item features, the factors of a cold item are predicted from its features, by a ridge
    regression on the factors `D_I^beta Q` of the items that have interactions.

    Args:
        interactions: The training rows.
        options: The keys `rank`, `alpha`, `beta` and `beta_tilde`.
        device: The device of the SVD.
        seed: The seed of the SVD's initial vectors.

    Attributes:
        singular_values: Shape (rank,), in descending order.
        item_vectors: Q, of shape (n_items, rank).
        cold_vectors: The predicted factors of each item of `list_cold_items`, or None without
            features.
    """

    options_class: ClassVar[type[Options]] = PSGEOptions
    checkpoint_attributes = ClosedFormModel.checkpoint_attributes | {"cold_vectors": "cold_vectors"}
    has_spectrum = True
    scores_from_features = True
    # The values of alpha and beta, in a subclass that does not have them as options.
    fixed_exponents: ClassVar[tuple[float, float] | None] = None
    singular_values: Tensor
    item_vectors: Tensor
    cold_vectors: Tensor | None = None

    @override
    def build(self) -> None:
        """Register the buffers `singular_values` and `item_vectors`.

        Raises:
            SpectralError: `rank` is too large for the data or the available memory, or a power of
                a degree is beyond float32 range.
        """
        super().build()
        user_count, item_count = map(int, map(np.count_nonzero, compute_degrees(self.history)))
        rank = self.select_rank(min(user_count, item_count))
        if rank >= min(user_count, item_count):
            raise SpectralError(
                f"rank {rank} is too large: it must be below the number of users ({user_count}) "
                f"and of items ({item_count}) in the training data"
            )
        self.validate_exponents(*self.get_configured_exponents())
        job = f"{type(self).__name__} at rank {rank}"
        require_memory(self.estimate_memory(rank), self.device, job, "lower rank")
        self.register_buffer("singular_values", torch.zeros(rank))
        self.register_buffer("item_vectors", torch.zeros(self.n_items, rank))
        self.other_parameter_name.append("cold_vectors")
        self.register_load_state_dict_pre_hook(PSGE._resize_to_stored_rank)

    def _resize_to_stored_rank(self, state: dict[str, Tensor], prefix: str, *_: object) -> None:
        """If the fit selects the rank, resize the buffers to that of the state being loaded."""
        if self.options.rank in (None, AUTO_RANK):
            self._resize_buffers(len(state.get(f"{prefix}singular_values", self.singular_values)))

    def _resize_buffers(self, rank: int) -> None:
        self.singular_values = self.singular_values.new_zeros(rank)
        self.item_vectors = self.item_vectors.new_zeros(self.n_items, rank)

    @property
    def full_rank(self) -> int:
        """The smaller of the numbers of users and of items that have interactions."""
        return min(int(np.count_nonzero(degrees)) for degrees in compute_degrees(self.history))

    @property
    @override
    def selected_options(self) -> dict[str, float]:
        return {"rank": len(self.singular_values)} if self.options.rank == AUTO_RANK else {}

    def copy_with_rank(self, rank: int) -> Self:
        """Return an unfitted copy that shares the training data.

        Args:
            rank: The copy's value of the key `rank`.
        """
        model = copy.copy(self)
        model._buffers = {name: getattr(self, name).clone() for name in self._buffers}
        model.options = self.options.model_copy(update={"rank": rank})
        model._resize_buffers(rank)
        model.fitted.fill_(False)
        return model

    def estimate_memory(self, rank: int) -> float:
        """Estimate the peak memory of the fit, in bytes.

        Args:
            rank: The number of singular vectors.
        """
        return estimate_svd_memory(self.history, rank)

    def select_rank(self, full_rank: int) -> int:
        """Return the rank of the buffers. With `rank="auto"` it is 1, until the fit resizes them.

        Args:
            full_rank: The smaller of the numbers of users and of items that have interactions.
        """
        return 1 if self.options.rank == AUTO_RANK else self.options.rank

    def get_exponents(self) -> tuple[float, float]:
        """Return alpha and beta."""
        return self.fixed_exponents or (self.options.alpha, self.options.beta)

    def get_configured_exponents(self) -> tuple[float, float]:
        """Return the values of alpha and beta that are validated before the fit."""
        return self.get_exponents()

    def get_default_beta_tilde(self) -> float:
        """Return the popularity exponent that applies if the key `beta_tilde` is unset."""
        return self.get_exponents()[1]

    @property
    def beta_tilde(self) -> float:
        """The popularity exponent of the scores."""
        explicit_value = self.options.beta_tilde
        return self.get_default_beta_tilde() if explicit_value is None else explicit_value

    @property
    @override
    def tunable_beta_tilde(self) -> float | None:
        return self.beta_tilde if self.options.beta_tilde is None else None

    def build_normalized_matrix(self, alpha: float, beta: float) -> SparseMatrix:
        """Build D_U^-alpha R D_I^-beta on the model's device.

        Args:
            alpha: The exponent of the user degrees.
            beta: The exponent of the item degrees.
        """
        return self.to_sparse_matrix(normalize_by_degrees(self.history, alpha, beta))

    def get_warm_start_vectors(self) -> Tensor | None:
        """Return `previous_model`'s item vectors, or None if users or pairs were removed.

        The iterative SVD stops at a tolerance, so a warm start would retain information about the
        removed data.
        """
        has_removed_users = len(self.previous_user_rows) < self.previous_model.n_users
        if has_removed_users or self.history.nnz < self.previous_model.history.nnz:
            return None
        return self.previous_model.item_vectors

    @override
    def solve(self) -> None:
        """Store the truncated SVD of the normalized matrix in `singular_values` and `item_vectors`.

        Raises:
            SpectralError: The solver did not converge.
        """
        if self.options.rank == AUTO_RANK:
            self._resize_buffers(self._resolve_auto_rank())
        rank = len(self.singular_values)
        matrix = self.build_normalized_matrix(*self.get_exponents())
        if self.previous_model:
            svd = compute_truncated_svd(
                matrix, rank, self.seed, initial_vectors=self.get_warm_start_vectors()
            )
        else:
            svd = compute_cached_svd(matrix, rank, self.seed)
        self.singular_values.copy_(svd.values[:rank])
        self.item_vectors.copy_(svd.right_vectors[:, :rank])

    @override
    def predict_cold_factors(self) -> None:
        factors = self.item_vectors * self.compute_degree_scale(self.get_exponents()[1])[:, None]
        self.cold_vectors = predict_cold_vectors(self.feature_matrix, self.history, factors)

    def insert_cold_vectors(self, vectors: Tensor, scale: Tensor | float) -> Tensor:
        """Write `cold_vectors * scale` into the cold items' rows of `vectors`, and return it.

        Args:
            vectors: Shape (n_items, rank).
            scale: A scalar, or shape (rank,).
        """
        if self.cold_vectors is not None:
            vectors[self.list_cold_items()] = self.cold_vectors.to(vectors) * scale
        return vectors

    def _compute_cold_degree(self) -> float:
        """Return the degree that `beta_tilde` applies to a cold item: the geometric mean of all."""
        degrees = compute_degrees(self.history)[1]
        return float(np.exp(np.log(degrees[degrees > 0]).mean()))

    def _resolve_auto_rank(self) -> int:
        """Search the rank. An update keeps that of `previous_model`, if the data allows it."""
        if self.previous_model:
            return min(len(self.previous_model.singular_values), self.full_rank - 1)
        rank = select_rank_on_holdout(self)
        logger.info("%s selected rank %d on a holdout", type(self).__name__, rank)
        return rank

    def compute_degree_scale(self, exponent: float) -> Tensor:
        """Compute d_i^exponent, of shape (n_items,), on the model's device.

        Args:
            exponent: Any real number. An item of degree 0 gets the value 0.
        """
        return self.item_vectors.new_tensor(
            compute_degree_power(compute_degrees(self.history)[1], exponent)
        )

    @override
    def compute_factors(self) -> tuple[Tensor, Tensor]:
        """Compute the user factors `R D_I^-beta Q` and the item factors `D_I^beta_tilde Q`.

        Returns:
            Tensors of shapes (n_users, rank) and (n_items, rank).
        """
        item_factors = self.item_vectors * self.compute_degree_scale(self.beta_tilde)[:, None]
        cold_scale = self._compute_cold_degree() ** (self.beta_tilde - self.get_exponents()[1])
        return self.embed_histories(self.history), self.insert_cold_vectors(
            item_factors, cold_scale
        )

    @override
    def embed_histories(self, histories: sp.csr_array) -> Tensor:
        """Compute the user factors `H D_I^-beta Q`, with the degrees of the training data.

        Args:
            histories: H, a binary matrix of shape (history_count, n_items).

        Returns:
            Factors of shape (history_count, rank).
        """
        item_weights = self.get_or_compute(
            "history_weights",
            lambda: compute_degree_power(
                compute_degrees(self.history)[1], -self.get_exponents()[1]
            ),
        )
        weighted_histories = scale_matrix(histories, np.ones(histories.shape[0]), item_weights)
        return self.to_sparse_matrix(weighted_histories) @ self.item_vectors

    @override
    def compute_contributions(self, history: np.ndarray, item: int) -> Tensor:
        _, item_factors = self.get_factors()
        one_hot_histories = sp.eye_array(self.n_items, format="csr", dtype=np.float32)[history]
        summands = self.fold_in(one_hot_histories)
        user_factor = self.fold_in(sp.csr_array(one_hot_histories.sum(0)[None]))[0]
        tolerance = _LINEARITY_TOLERANCE * summands.norm(dim=1).sum()
        # If a subclass's factors are not linear in the history, the base class raises the error.
        if (summands.sum(0) - user_factor).norm() > tolerance:
            return super().compute_contributions(history, item)
        return summands @ item_factors[item]

    @override
    def compute_popularity_scale(self, beta_tilde: float) -> Tensor:
        SVDOptions.from_config({"beta_tilde": beta_tilde})  # Validates the value.
        item_degrees = compute_degrees(self.history)[1].clip(1).astype(float)
        item_degrees[self.list_cold_items()] = self._compute_cold_degree()
        return self.item_vectors.new_tensor(
            compute_degree_power(item_degrees, beta_tilde - self.beta_tilde)
        )


class SGMC(PSGE):
    """PSGE with the symmetric normalization, alpha = beta = 0.5.

    With Q of shape (n_items, rank) as the top right singular vectors of `D_U^-1/2 R D_I^-1/2`,

        scores = R D_I^-1/2 Q Q^T D_I^beta_tilde

    Args:
        interactions: The training rows.
        options: The keys `rank` and `beta_tilde`, which defaults to 0.5.
        device: The device of the SVD.
        seed: The seed of the SVD's initial vectors.
    """

    options_class = SVDOptions
    fixed_exponents = (0.5, 0.5)


class PureSVD(PSGE):
    """PSGE without normalization, alpha = beta = 0.

    With Q of shape (n_items, rank) as the top right singular vectors of R,

        scores = R Q Q^T D_I^beta_tilde

    Args:
        interactions: The training rows.
        options: The keys `rank` and `beta_tilde`, which defaults to 0.
        device: The device of the SVD.
        seed: The seed of the SVD's initial vectors.
    """

    options_class = SVDOptions
    fixed_exponents = (0.0, 0.0)

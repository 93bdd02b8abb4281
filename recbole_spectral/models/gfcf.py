"""GF-CF, and the base class of the models that score with a graph filter."""

from typing import override

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from recbole_spectral.config.model_options import GFCFOptions
from recbole_spectral.math.graph_filters import GraphFilter, ShiftedGram
from recbole_spectral.models.psge import PSGE
from recbole_spectral.ranking.scorer import FunctionScorer, Scorer, compute_batch_size


class GraphFilterModel(PSGE):
    """A model that adds a sparse filter to PSGE's low-rank one, and therefore has no factors."""

    has_vectors = False

    @override
    def compute_factors(self) -> tuple[Tensor, Tensor]:
        raise NotImplementedError("a graph filter has no factors")

    @override
    def compute_similarity_vectors(self) -> Tensor:
        return self.insert_cold_vectors(
            self.item_vectors * self.singular_values, self.singular_values
        )


class GFCF(GraphFilterModel):
    """GF-CF (Shen et al., 2021): the sum of a linear graph filter and an ideal low-pass filter.

    With `R~ = D_U^-1/2 R D_I^-1/2`, Q of shape (n_items, rank) as its top right singular vectors,
    and w as `low_pass_weight`,

        scores = R (R~^T R~ + w D_I^-1/2 Q Q^T D_I^1/2) D_I^(beta_tilde - 1/2)

    The scores are not dot products of factors, so a subclass must not override `compute_factors`
    or `embed_histories`.

    Args:
        interactions: The training rows.
        options: The keys `rank`, `low_pass_weight` and `beta_tilde`, which defaults to 0.5.
        device: The device of the SVD and of the filter.
        seed: The seed of the SVD's initial vectors.
    """

    options_class = GFCFOptions
    fixed_exponents = (0.5, 0.5)
    scores_from_features = False

    def _get_filter(self) -> GraphFilter:
        self.fit()
        return self.get_or_compute("filter", self._build_filter, self._get_tensor_versions())

    def _build_filter(self) -> GraphFilter:
        input_scale = self.compute_degree_scale(-0.5)[:, None]
        return GraphFilter(
            ShiftedGram(self.build_normalized_matrix(0.5, 0.5), max_eigenvalue=1),
            # The filter is a sum of Chebyshev polynomials T_k of S = 2 R~^T R~ - I. As T_0 = I and
            # T_1 = S, two weights of 0.5 yield R~^T R~.
            input_weights=self.item_vectors.new_full((2, self.n_items), 0.5),
            output_scale=self.compute_degree_scale(self.beta_tilde - 0.5),
            history_vectors=self.options.low_pass_weight * self.item_vectors * input_scale,
            item_vectors=self.item_vectors * self.compute_degree_scale(self.beta_tilde)[:, None],
        )

    @override
    def create_history_scorer(self, histories: sp.csr_array) -> Scorer:
        graph_filter = self._get_filter()
        return FunctionScorer(
            lambda rows: graph_filter.compute_scores(histories[rows]),
            compute_batch_size(self.n_items, self.item_vectors.device),
        )

    @override
    def create_user_scorer(self, users: Tensor) -> Scorer:
        return self.create_history_scorer(self.history[users.cpu().numpy()])

    @override
    def compute_contributions(self, history: np.ndarray, item: int) -> Tensor:
        return self._get_filter().compute_contributions(
            torch.from_numpy(history).to(self.item_vectors.device), item
        )

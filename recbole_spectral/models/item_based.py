"""Implementations of RecBole's EASE and ItemKNN that do not depend on RecBole."""

from typing import Any, override

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from recbole_spectral.config.model_options import EASEOptions, ItemKNNOptions
from recbole_spectral.data.csr import to_count_matrix
from recbole_spectral.data.interactions import Interactions
from recbole_spectral.math.item_weights import (
    compute_ease_weights,
    compute_knn_weights,
    estimate_ease_memory,
)
from recbole_spectral.math.sparse import SparseMatrix
from recbole_spectral.models.base import ClosedFormModel, Explanation
from recbole_spectral.ranking.scorer import FunctionScorer, Scorer, compute_batch_size
from recbole_spectral.runtime.devices import CPU
from recbole_spectral.runtime.memory import require_memory
from recbole_spectral.runtime.threads import make_slices


class ItemBasedModel(ClosedFormModel):
    """A model whose scores are X W, where W is a matrix of item-to-item weights.

    X[u, i] is the number of interactions of user u with item i.

    Attributes:
        weights: W, of shape (n_items, n_items), as the tensors that a checkpoint stores. They stay
            on the CPU, as in RecBole.
    """

    checkpoint_attributes = ClosedFormModel.checkpoint_attributes | {"weights": "weights"}
    has_vectors = False
    weights: Any = None

    @override
    def build(self) -> None:
        super().build()
        self.other_parameter_name.append("weights")

    @override
    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        # Ignore the `state_dict`, and only mark the model as fitted: W is restored separately, as
        # the attribute `weights`. In a checkpoint written by `run`, the `state_dict` is that of
        # RecBole's class, and contains only a placeholder parameter that this class does not have.
        return self.fitted.fill_(True)

    def multiply_by_weights(self, counts: sp.csr_array) -> Tensor:
        """Compute `counts @ W` for a matrix of shape (row_count, n_items)."""
        raise NotImplementedError

    def _create_scorer(self, counts: sp.csr_array, row_indices: np.ndarray) -> Scorer:
        self.fit()
        return FunctionScorer(
            lambda rows: self.multiply_by_weights(counts[row_indices[rows]]),
            compute_batch_size(self.n_items, CPU),
        )

    @override
    def create_user_scorer(self, users: Tensor) -> Scorer:
        counts = self.get_or_compute("counts", lambda: to_count_matrix(self.interactions))
        return self._create_scorer(counts, users.cpu().numpy())

    @override
    def create_interaction_scorer(self, interactions: Interactions) -> Scorer:
        return self._create_scorer(to_count_matrix(interactions), np.arange(interactions.shape[0]))

    @override
    def create_similarity_scorer(self, items: Tensor) -> Scorer:
        """Create a scorer that returns the rows of W for `items`."""
        return self._create_scorer(
            sp.eye_array(self.n_items, format="csr", dtype=np.float32), items.cpu().numpy()
        )

    @override
    def explain_score(self, interactions: Interactions, item: int) -> Explanation:
        counts = to_count_matrix(interactions)  # `Recommender.explain` rejects an empty history.
        scorer = self.create_similarity_scorer(torch.from_numpy(counts.indices))
        batches = make_slices(counts.nnz, scorer.batch_size)
        weights = torch.cat([scorer.compute_scores(rows)[:, item] for rows in batches])
        return Explanation(weights * torch.from_numpy(counts.data))


class EASE(ItemBasedModel):
    """The embarrassingly shallow autoencoder (Steck, 2019).

    W minimizes |X - X W|^2 + reg_weight |W|^2 subject to diag(W) = 0. `weights` is a dense tensor.
    """

    options_class = EASEOptions

    @override
    def build(self) -> None:
        super().build()
        hint = "keep fewer items with item_inter_num_interval"
        require_memory(estimate_ease_memory(self.history), CPU, "EASE", hint)

    @override
    def solve(self) -> None:
        self.weights = torch.from_numpy(
            compute_ease_weights(to_count_matrix(self.interactions), self.options.reg_weight)
        )

    @override
    def multiply_by_weights(self, counts: sp.csr_array) -> Tensor:
        return SparseMatrix(counts) @ self.weights.cpu()


class ItemKNN(ItemBasedModel):
    """Item-based nearest neighbors.

    W has the cosine similarities of each item's `k` nearest neighbors. `weights` is the list of its
    CSR arrays: data, indices and indptr.
    """

    options_class = ItemKNNOptions

    @override
    def solve(self) -> None:
        matrix = compute_knn_weights(
            to_count_matrix(self.interactions), self.options.k, self.options.shrink
        )
        self.weights = list(map(torch.from_numpy, (matrix.data, matrix.indices, matrix.indptr)))

    def get_weight_matrix(self) -> sp.csr_array:
        """Return W, which shares its memory with `weights`."""
        # The cache entry references `weights`, so that no later list can have the same `id`.
        matrix, _ = self.get_or_compute(
            "weight_matrix", lambda: (self._build_weight_matrix(), self.weights), id(self.weights)
        )
        return matrix

    def _build_weight_matrix(self) -> sp.csr_array:
        matrix = sp.csr_array(
            tuple(tensor.numpy() for tensor in self.weights), shape=(self.n_items, self.n_items)
        )
        matrix.check_format()  # The indices may come from a corrupt checkpoint.
        return matrix

    @override
    def multiply_by_weights(self, counts: sp.csr_array) -> Tensor:
        return torch.from_numpy((counts @ self.get_weight_matrix()).toarray())

"""The content-based baseline."""

from typing import override

import numpy as np
import scipy.sparse as sp
from torch import Tensor

from recbole_spectral.errors import SpectralError
from recbole_spectral.math.content import ContentSimilarity
from recbole_spectral.models.base import ClosedFormModel
from recbole_spectral.ranking.scorer import FunctionScorer, Scorer, compute_batch_size


class ContentCosine(ClosedFormModel):
    """A baseline that scores an item by its summed cosine similarity to the user's items.

        scores = R F F^T

    F has the encoded item features, such as TF-IDF weights, in rows of norm 1. The model treats
    cold and warm items alike.

    Args:
        interactions: The training rows.
        options: The model has no keys.
        device: The device of the scores.
        seed: Has no effect, as the model is deterministic.
    """

    has_vectors = False
    scores_from_features = True

    @override
    def solve(self) -> None:
        """Require item features.

        Raises:
            SpectralError: The data has no item features.
        """
        if self.feature_matrix is None:
            raise SpectralError(
                "ContentCosine needs item features: set item_features, or list the columns of "
                "the .item file in load_col"
            )

    def _get_similarity(self) -> ContentSimilarity:
        self.fit()
        return self.get_or_compute(
            "similarity", lambda: ContentSimilarity(self.to_sparse_matrix(self.feature_matrix))
        )

    @override
    def create_history_scorer(self, histories: sp.csr_array) -> Scorer:
        similarity = self._get_similarity()
        return FunctionScorer(
            lambda rows: similarity.compute_scores(histories[rows]).contiguous(),
            compute_batch_size(self.n_items, self.placeholder.device),
        )

    @override
    def create_user_scorer(self, users: Tensor) -> Scorer:
        return self.create_history_scorer(self.history[users.cpu().numpy()])

    @override
    def create_similarity_scorer(self, items: Tensor) -> Scorer:
        return self.create_history_scorer(
            sp.eye_array(self.n_items, format="csr")[items.cpu().numpy()]
        )

    @override
    def compute_contributions(self, history: np.ndarray, item: int) -> Tensor:
        return self._get_similarity().compute_contributions(history, item)

"""The popularity baseline."""

from typing import Any, override

import numpy as np
import scipy.sparse as sp
from torch import Tensor

from recbole_spectral.config.model_options import MostPopOptions
from recbole_spectral.data.csr import compute_degrees
from recbole_spectral.data.popularity import compute_pair_ages, sum_decayed_pairs
from recbole_spectral.errors import SpectralError
from recbole_spectral.models.base import ClosedFormModel


class MostPop(ClosedFormModel):
    """A baseline that scores each item by its number of users, identically for all users.

    With `half_life`, each pair decays with the age of its newest row, as a fraction of the log's
    time span:

        score_i = d_i                                      without half_life
        score_i = sum_u R_ui 0.5^(age_ui / half_life)      with half_life

    Args:
        interactions: The training rows. `half_life` requires their timestamps.
        options: The key `half_life`.
        device: The device of the scores.
        seed: Has no effect, as the model is deterministic.
    """

    options_class = MostPopOptions
    checkpoint_attributes = ClosedFormModel.checkpoint_attributes | {
        "counts_repeats": "counts_repeats"
    }
    # Whether the time span is estimated from all rows, instead of one row per (user, item) pair.
    counts_repeats = False

    @override
    def build(self) -> None:
        """Validate the options against the data.

        Raises:
            SpectralError: `half_life` is set, and the interactions have no timestamps.
        """
        super().build()
        self.other_parameter_name.append("counts_repeats")
        if self.options.half_life and self.interactions.times is None:
            raise SpectralError("half_life needs a timestamp for every row, but the data has none")

    @override
    def load_other_parameter(self, stored: dict[str, Any] | None) -> None:
        # Checkpoints of formats 1 and 2 lack the key, and were fitted with repeats counted.
        super().load_other_parameter({"counts_repeats": True} | (stored or {}))
        self.clear_factor_cache()

    @property
    @override
    def uses_timestamps(self) -> bool:
        return self.options.half_life is not None

    def compute_popularity(self) -> np.ndarray:
        """Compute the score of each item, of shape (n_items,)."""
        if not self.uses_timestamps or self.interactions.times is None:
            return compute_degrees(self.history)[1]
        items, ages = compute_pair_ages(self.interactions, self.counts_repeats)
        return sum_decayed_pairs(items, ages, self.options.half_life, self.n_items)

    @override
    def compute_factors(self) -> tuple[Tensor, Tensor]:
        """Compute one-dimensional factors: 1 for each user, and the score for each item.

        Returns:
            Tensors of shapes (n_users, 1) and (n_items, 1).
        """
        popularity = self.placeholder.new_tensor(self.compute_popularity())
        return self.embed_histories(self.history), popularity[:, None]

    @override
    def embed_histories(self, histories: sp.csr_array) -> Tensor:
        """Return the same factor for every history.

        Args:
            histories: A binary matrix of shape (history_count, n_items).

        Returns:
            Ones of shape (history_count, 1).
        """
        return self.placeholder.new_ones(histories.shape[0], 1)

    @override
    def compute_similarity_vectors(self) -> Tensor:
        raise SpectralError("MostPop does not model item similarity")

"""The baseline that recommends a user's own items again."""

from typing import override

import numpy as np
import scipy.sparse as sp
from torch import Tensor

from recbole_spectral.config.model_options import PersonalFrequencyOptions
from recbole_spectral.data.csr import compute_degrees, select_users, with_values
from recbole_spectral.data.interactions import Interactions
from recbole_spectral.data.popularity import compute_recent_popularity
from recbole_spectral.data.temporal import TimeScale
from recbole_spectral.errors import SpectralError
from recbole_spectral.math.sparse import add_sparse
from recbole_spectral.models.base import ClosedFormModel
from recbole_spectral.ranking.scorer import FunctionScorer, Scorer, UserRows, compute_batch_size


class PersonalFrequency(ClosedFormModel):
    """A "buy again" baseline for `repeatable` data: the user's most frequent items come first.

        score_ui = sum over the rows (u, i) of 0.5^(age / half_life) + popularity_weight p_i

    The age of a row is measured from the user's newest row, as a fraction of the log's time span.
    Without timestamps, each row counts 1. p is the popularity by which unknown users are ranked,
    divided by its maximum. It breaks ties, and fills the list of a user with few items.

    Args:
        interactions: The training rows.
        options: The keys `half_life` and `popularity_weight`.
        device: The device of the scores.
        seed: Has no effect, as the model is deterministic.

    Attributes:
        popularity: p, of shape (n_items,).
        time_span: The duration of the log, as a scalar.
    """

    options_class = PersonalFrequencyOptions
    has_vectors = False
    popularity: Tensor
    time_span: Tensor

    @override
    def build(self) -> None:
        """Register the buffers `popularity` and `time_span`."""
        super().build()
        self.register_buffer("popularity", self.placeholder.new_zeros(self.n_items))
        self.register_buffer("time_span", self.placeholder.new_ones(()))

    @property
    @override
    def uses_timestamps(self) -> bool:
        return self.interactions.times is not None

    @override
    def solve(self) -> None:
        """Compute the buffers."""
        popularity = compute_recent_popularity(self.interactions, compute_degrees(self.history)[1])
        self.popularity.copy_(self.popularity.new_tensor(popularity / popularity.max()))
        self.time_span.fill_(TimeScale.from_interactions(self.interactions, False).span)

    def _compute_scores(self, rows: Interactions) -> Tensor:
        weights = np.ones(len(rows))
        if rows.times is not None and self.options.half_life:
            newest_times = np.full(rows.shape[0], -np.inf)
            np.maximum.at(newest_times, rows.users, rows.times)
            ages = (newest_times[rows.users] - rows.times) / float(self.time_span)
            weights = 0.5 ** (ages / self.options.half_life)
        counts = sp.csr_array((weights, (rows.users, rows.items)), rows.shape)
        scores = (self.options.popularity_weight * self.popularity).repeat(rows.shape[0], 1)
        return add_sparse(scores, with_values(counts, counts.data.astype("f4")))

    def _create_scorer(self, interactions: Interactions, users: np.ndarray) -> Scorer:
        self.fit()

        def compute_scores(rows: UserRows) -> Tensor:
            return self._compute_scores(select_users(interactions, users[rows]))

        batch_size = compute_batch_size(self.n_items, self.popularity.device)
        return FunctionScorer(compute_scores, batch_size)

    @override
    def create_user_scorer(self, users: Tensor) -> Scorer:
        return self._create_scorer(self.interactions, users.cpu().numpy())

    @override
    def create_interaction_scorer(self, interactions: Interactions) -> Scorer:
        return self._create_scorer(interactions, np.arange(interactions.shape[0]))

    @override
    def compute_similarity_vectors(self) -> Tensor:
        raise SpectralError("PersonalFrequency does not model item similarity")

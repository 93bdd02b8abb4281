"""Rank by popularity for cold users, who have no training interactions."""

from dataclasses import dataclass

import torch
from torch import Tensor

from recbole_spectral.data.csr import build_binary_matrix
from recbole_spectral.ranking.scorer import (
    FunctionScorer,
    Scorer,
    Shortlist,
    UserRows,
    compute_batch_size,
)

# Cold users are ranked among this many most popular items. If too many of those are masked for a
# user, that user is ranked on all items.
_SHORTLIST_SIZE = 512


@dataclass(frozen=True)
class PopularityFallback:
    """Replaces the scores of cold users with item popularity.

    Attributes:
        is_cold: By user, whether the fallback applies.
        popularity: By item, its number of users in the training data, which may decay with age.
    """

    is_cold: Tensor
    popularity: Tensor

    def overwrite_scores(self, scores: Tensor, users: Tensor) -> None:
        """Write popularity into the cold rows of (users, items) `scores`, except where -inf."""
        rows = self.is_cold[users.cpu()].nonzero()[:, 0]
        if len(rows):
            is_masked = scores[rows] == -torch.inf
            scores[rows] = torch.where(is_masked, -torch.inf, self.popularity.to(scores))

    def create_scorer(self, device: torch.device) -> Scorer:
        """Return the scorer of the cold users."""
        popularity = self.popularity.float().to(device)
        items = popularity.argsort(descending=True, stable=True)[:_SHORTLIST_SIZE].sort().values
        cold_users = self.is_cold.nonzero()[:, 0]

        def compute_scores(rows: UserRows) -> Tensor:
            return popularity.repeat(len(cold_users[rows]), 1)

        def create_shortlist(rows: UserRows) -> Shortlist:
            row_count = len(cold_users[rows])
            return Shortlist(
                popularity[items].expand(row_count, -1),
                items.expand(row_count, -1),
                build_binary_matrix([], [], (row_count, len(popularity))),
            )

        batch_size = compute_batch_size(len(popularity), device)
        return FunctionScorer(compute_scores, batch_size, create_shortlist)

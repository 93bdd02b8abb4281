"""Data that a model has not been fitted on, for calibration and model selection."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from recbole_spectral.data.csr import compute_degrees
from recbole_spectral.errors import SpectralError
from recbole_spectral.evaluation.protocol import GroundTruth
from recbole_spectral.evaluation.results import LabeledItems
from recbole_spectral.models.base import SpectralModel
from recbole_spectral.ranking.batch import BatchRecommender
from recbole_spectral.ranking.mask import Mask
from recbole_spectral.ranking.request import TopKRequest
from recbole_spectral.ranking.scorer import Scorer

_MAX_SAMPLE_SIZE = 30_000  # Users. It bounds the time and memory of the novelty search.


def sample_user_indices(user_count: int, seed: int) -> NDArray:
    """Return the ascending indices of the users on which novelty is calibrated."""
    return np.sort(np.random.default_rng(seed).permutation(user_count)[:_MAX_SAMPLE_SIZE])


@dataclass
class ValidationData:
    """A fitted model, and ground truth that it has not seen."""

    model: SpectralModel
    ground_truth: GroundTruth

    def list_users(self) -> NDArray:
        """Return the users that have both a history and a relevant item."""
        relevant_counts = compute_degrees(self.ground_truth.relevant)[0]
        return np.flatnonzero(relevant_counts * compute_degrees(self.model.history)[0])

    def compute_degrees(self) -> tuple[NDArray, NDArray]:
        """Return the user and item degrees of the model's training data."""
        return compute_degrees(self.model.history)

    def create_scorer(self, users: torch.Tensor) -> Scorer:
        """Return the scorer with which the model is evaluated."""
        return self.model.eval().create_user_scorer(users)

    @torch.no_grad()
    def recommend_items(
        self, users: NDArray, requests: Sequence[TopKRequest]
    ) -> list[LabeledItems]:
        """Return the labeled recommendations of `users` for each request."""
        device = self.model.device
        scorer = self.create_scorer(torch.from_numpy(users).to(device))
        recommender = BatchRecommender(scorer, Mask(self.ground_truth.masked, users), device)
        return [
            LabeledItems.from_matrix(items, self.ground_truth.relevant, users)
            for items in recommender.recommend_items(requests)
        ]

    def sample_recommendations(self, requests: Sequence[TopKRequest]) -> list[LabeledItems]:
        """Return the labeled recommendations of a random sample of users for each request."""
        users = self.list_users()
        if not len(users):
            raise SpectralError(
                "the data is too small to calibrate novelty, as no user has both training and "
                "validation interactions: set novelty_price instead"
            )
        sample = users[sample_user_indices(len(users), self.model.seed)]
        return self.recommend_items(sample, requests)

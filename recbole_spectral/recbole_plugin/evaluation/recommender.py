"""A `BatchRecommender` for the users of an evaluation loader, with any RecBole model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import scipy.sparse as sp
import torch
from recbole.data.dataloader import AbstractDataLoader, FullSortEvalDataLoader
from recbole.data.interaction import Interaction
from recbole.model.abstract_recommender import AbstractRecommender
from recbole.model.general_recommender import BPR, NGCF, SGL, LightGCN, MultiVAE, Random
from recbole.trainer import Trainer
from torch import Tensor

from recbole_spectral.ranking.batch import BatchRecommender
from recbole_spectral.ranking.candidates import ScoreCallback
from recbole_spectral.ranking.fallback import PopularityFallback
from recbole_spectral.ranking.mask import Mask
from recbole_spectral.ranking.request import TopKRequest
from recbole_spectral.ranking.scorer import FunctionScorer, Scorer, UserRows, compute_batch_size
from recbole_spectral.recbole_plugin.acceleration.baselines.item_based import has_delegate
from recbole_spectral.recbole_plugin.data.loaders import ItemsByUser
from recbole_spectral.recbole_plugin.models import RecBoleModel

# The maximum number of scores per batch for a model that RecBole's code scores. It is low, because
# such a model may allocate a hidden vector for each (user, item) pair.
_MAX_BUILTIN_SCORE_COUNT = 1 << 21
# The builtin models that allocate only one number per pair, so they can use larger batches.
_SCALAR_SCORE_MODELS = BPR, LightGCN, MultiVAE, NGCF, SGL


def supports_batch_ranking(loader: AbstractDataLoader) -> bool:
    """Return whether `loader` is a non-empty full-ranking loader with one row per user."""
    return bool(loader) and isinstance(getattr(loader, "uid2history_item", None), ItemsByUser)


@dataclass
class LoaderRecommender:
    """Recommends to a loader's users. It has no reference to the trainer, so it can be pickled.

    Attributes:
        model: The model, in evaluation mode.
        device: The model's device.
        requests: The rankings to compute.
        users: The indices of the loader's users.
        masked: The masked items, of shape (n_users, n_items).
        fallback: The popularity fallback, indexed like the rows of `masked`.
        user_features: The ID and the features of each of `users`, for `full_sort_predict`.
        item_features: The ID and the features of every item, for a model that only has `predict`.
        eval_batch_size: The maximum number of pairs per call of `predict`.
    """

    model: AbstractRecommender
    device: torch.device
    requests: Sequence[TopKRequest]
    users: Tensor
    masked: sp.csr_array
    fallback: PopularityFallback | None
    user_features: Interaction
    item_features: Interaction
    eval_batch_size: int

    @classmethod
    def from_trainer(
        cls, trainer: Trainer, loader: FullSortEvalDataLoader, requests: Sequence[TopKRequest]
    ) -> Self:
        """Create a recommender for a loader that satisfies `supports_batch_ranking`."""
        return cls(
            trainer.model.eval(),
            trainer.device,
            requests,
            loader.uid_list,
            loader.uid2history_item.matrix,
            trainer.eval_collector.fallback,
            loader.user_df,
            loader.dataset.get_item_feature(),
            trainer.test_batch_size,
        )

    def move_to(self, device: torch.device) -> None:
        """Move the model and all later computation to `device`."""
        self.model.to(device)
        self.model.device = self.device = device

    def __call__(
        self, rows: UserRows, show_progress: bool = False, on_scores: ScoreCallback | None = None
    ) -> list[Tensor]:
        """Return the item indices for `users[rows]`, for each request."""
        users = self.users[rows]
        fallback = None
        if self.fallback:
            fallback = PopularityFallback(self.fallback.is_cold[users], self.fallback.popularity)
        recommender = BatchRecommender(
            self._create_scorer(rows),
            Mask(self.masked, users.numpy()),
            self.device,
            fallback=fallback,
            on_scores=on_scores,
            show_progress=show_progress,
        )
        return recommender.recommend_items(self.requests)

    def _create_scorer(self, rows: UserRows) -> Scorer:
        if type(self.model).full_sort_predict is RecBoleModel.full_sort_predict:
            return self.model.create_user_scorer(self.users[rows].to(self.device))
        if has_delegate(self.model):
            return self.model.delegate.create_user_scorer(self.users[rows])
        return self._create_builtin_scorer(self.user_features[rows])

    def _create_builtin_scorer(self, user_features: Interaction) -> Scorer:
        """Score with RecBole's code, on a trainer that has only the attributes it reads."""
        item_count = len(self.item_features)
        trainer = Trainer.__new__(Trainer)
        trainer.model = self.model
        trainer.device = self.device
        trainer.test_batch_size = self.eval_batch_size
        trainer.tot_item_num = item_count
        trainer.item_tensor = self.item_features.to(self.device)
        if type(self.model) in _SCALAR_SCORE_MODELS:
            batch_size = compute_batch_size(item_count, self.device)
        elif isinstance(self.model, Random):
            # Random draws one ranking per batch, so its results depend on RecBole's batch size.
            batch_size = self.eval_batch_size // item_count
        else:
            batch_size = _MAX_BUILTIN_SCORE_COUNT // item_count

        def compute_scores(rows: UserRows) -> Tensor:
            batch = user_features[rows], None, None, None  # without masked and relevant items
            return trainer._full_sort_batch_eval(batch)[1]

        return FunctionScorer(compute_scores, max(1, batch_size), is_thread_safe=False)

"""The loss of one full-batch step: an unbiased estimate of the objective that uses every pair.

The users are divided into fixed groups. Each step assigns the items at random to the
groups, and a group's items are the negatives of all its users. So every user and every item is
scored in one batched dense product. An item of the user's history gets the weight 0.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import override

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, softplus

from recbole_spectral.data.csr import compute_degrees
from recbole_spectral.math.dense import is_cpu_float32
from recbole_spectral.math.history_losses import GroupedTriples, HistoryPairs, sum_bpr_losses
from recbole_spectral.math.losses import sum_block_info_nce, sum_row_penalties
from recbole_spectral.models.base import TrainableModel
from recbole_spectral.models.objective import Embeddings, ScoredPairs, TrainingBatch
from recbole_spectral.training.sampling import compute_negative_weights, require_negatives

NEGATIVES_PER_USER = 128
# Each positive is compared with one slice of its user's negatives, and consecutive positives use
# different slices.
NEGATIVES_PER_POSITIVE = 32
_SLICE_COUNT = NEGATIVES_PER_USER // NEGATIVES_PER_POSITIVE
_INFO_NCE_BLOCK_SIZE = 512


class FullBatchEstimator:
    """The probabilities and indices that all steps on a model's history share.

    Args:
        model: The model, already on its device.
        negative_exponent: A negative j has a probability proportional to d_j to this power. None is
            uniform over all items.

    Raises:
        SpectralError: No user has a negative item.
    """

    def __init__(self, model: TrainableModel, negative_exponent: float | None) -> None:
        history = model.history
        like = next(model.parameters())
        self.model = model
        self.pairs = HistoryPairs(history, like)
        self.group_count = math.ceil(model.n_items / NEGATIVES_PER_USER)
        group_size = math.ceil(model.n_users / self.group_count)

        degrees = compute_degrees(history)[0]
        item_weights = compute_negative_weights(history, negative_exponent)
        negative_totals = item_weights.sum() - history @ item_weights  # By user.
        is_eligible = (degrees > 0) & (negative_totals > 0)
        require_negatives(is_eligible.sum())
        user_weights = is_eligible * (1 if model.options.train_sampling == "user" else degrees)
        user_probabilities = user_weights / user_weights.sum()
        # P(u, i) is positive_scales[u], and P(u, j) is negative_scales[u] * item_weights[j].
        positive_scales = user_probabilities / degrees.clip(1)
        negative_scales = user_probabilities / negative_totals.clip(1)
        positive_probabilities = positive_scales @ history
        negative_probabilities = item_weights * (negative_scales.sum() - negative_scales @ history)
        item_probabilities = positive_probabilities + negative_probabilities

        # User u is member u // group_count of group u % group_count. Padding fills the groups.
        members = np.arange(self.group_count * group_size).reshape(group_size, -1).T
        members[members >= model.n_users] = 0
        to_indices = partial(torch.as_tensor, device=like.device)
        self.group_users = to_indices(members.copy())
        self.pair_groups = (self.pairs.users % self.group_count).int()
        # By pair, the row of its user in the negatives' (groups * group_size, negatives) matrices.
        self.pair_user_rows = self.pair_groups * group_size + self.pairs.users // self.group_count

        self.positive_weights = like.new_tensor(positive_scales)[self.pairs.users]
        # A triple's weight is the product of this and the weight of its negative.
        self.triple_weights = like.new_tensor(_SLICE_COUNT / degrees.clip(1))[self.pairs.users]
        # An item is assigned to a user's group with probability 1 / group_count.
        self.group_user_weights = like.new_tensor(self.group_count * negative_scales)[
            self.group_users[:, :, None]
        ]
        self.item_weights = like.new_tensor(item_weights)
        self.node_probabilities = [
            like.new_tensor(user_probabilities),
            like.new_tensor(positive_probabilities),
        ]
        self._penalty_weights = [
            like.new_tensor(model.options.reg_weight * probabilities)
            for probabilities in (user_probabilities, item_probabilities)
        ]

    @cached_property
    def pair_slices(self) -> Tensor:
        """By pair, its row in a (slices, NEGATIVES_PER_POSITIVE) view of the negatives."""
        rows = self.pair_user_rows
        slices = torch.arange(len(rows), device=rows.device) % _SLICE_COUNT
        return (rows * _SLICE_COUNT + slices).int()

    def compute_loss(self, generator: torch.Generator) -> Tensor:
        """Return the objective plus the L2 penalty, with draws from the CPU `generator`."""
        self.model.clear_factor_cache()
        embeddings, weights = self.model.embed_training_nodes((None, None))
        loss = self.model.compute_objective(_FullBatch(self, embeddings, generator))
        return sum(map(sum_row_penalties, weights, self._penalty_weights), start=loss)


class _FullBatch(TrainingBatch):
    """All positives, and negatives of shape (groups, group_size, NEGATIVES_PER_USER)."""

    def __init__(
        self, estimator: FullBatchEstimator, embeddings: Embeddings, generator: torch.Generator
    ) -> None:
        self._estimator = estimator
        self._generator = generator
        self.embeddings = embeddings
        self._triples = self._sample_triples()

    def _permute(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator).to(self.embeddings[0].device)

    def _sample_triples(self) -> GroupedTriples:
        estimator = self._estimator
        item_count = len(estimator.item_weights)
        slot_count = estimator.group_count * NEGATIVES_PER_USER
        item_slots = self._permute(slot_count)[:item_count]
        items = item_slots.new_zeros(slot_count)  # An unused slot has the padding item.
        items[item_slots] = torch.arange(item_count, device=items.device)
        items = items.view(-1, NEGATIVES_PER_USER)

        weights = estimator.group_user_weights * estimator.item_weights[items][:, None]
        item_groups = (item_slots // NEGATIVES_PER_USER).int()
        # These pairs' items are among the negatives of their own user.
        is_collision = item_groups.index_select(0, estimator.pairs.items) == estimator.pair_groups
        collisions = is_collision.nonzero().flatten()
        columns = item_slots[estimator.pairs.items[collisions]] % NEGATIVES_PER_USER
        weights.view(-1, NEGATIVES_PER_USER)[estimator.pair_user_rows[collisions], columns] = 0
        return GroupedTriples(
            estimator.pairs,
            estimator.group_users,
            items,
            NEGATIVES_PER_POSITIVE,
            estimator.triple_weights,
            weights,
        )

    @cached_property
    @override
    def positives(self) -> ScoredPairs:
        users = self._estimator.pairs.users
        items = self._estimator.pairs.items
        scores = self._estimator.pairs.compute_scores(*self.embeddings)
        return ScoredPairs(users, items, scores, self._estimator.positive_weights, users, items)

    @cached_property
    @override
    def negatives(self) -> ScoredPairs:
        triples = self._triples
        user_blocks, item_blocks = (
            matrix.index_select(0, indices.flatten()).unflatten(0, indices.shape)
            for matrix, indices in zip(self.embeddings, (triples.users, triples.items), strict=True)
        )
        users = triples.users[:, :, None]
        items = triples.items[:, None, :]
        scores = user_blocks @ item_blocks.mT
        return ScoredPairs(users, items, scores, triples.negative_weights, users, items)

    def _select_slices(self, values: Tensor) -> Tensor:
        """Map a value for each negative to a (pairs, NEGATIVES_PER_POSITIVE) matrix."""
        return values.reshape(-1, NEGATIVES_PER_POSITIVE).index_select(
            0, self._estimator.pair_slices
        )

    def _sum_losses(
        self, function: Callable[[Tensor, Tensor], Tensor], triples: GroupedTriples
    ) -> Tensor:
        losses = function(
            self.positives.scores[:, None], self._select_slices(self.negatives.scores)
        )
        weighted_losses = losses * self._select_slices(triples.negative_weights)
        return weighted_losses.sum(1) @ triples.positive_weights

    @override
    def compute_pairwise_loss(self, function: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        return self._sum_losses(function, self._triples)

    def _sum_bpr_losses(self, triples: GroupedTriples) -> Tensor:
        if is_cpu_float32(self.embeddings[0]):
            return sum_bpr_losses(triples, *self.embeddings)
        return self._sum_losses(lambda positive, negative: softplus(negative - positive), triples)

    @override
    def compute_bpr_loss(self, offsets: tuple[Tensor, Tensor] | None = None) -> Tensor:
        triples = self._triples
        if offsets is None:
            return self._sum_bpr_losses(triples)
        # A triple's weight must be a product, and (1 + a_ui) - a_uj is a difference of two.
        minuend = replace(triples, positive_weights=triples.positive_weights * (1 + offsets[0]))
        subtrahend = replace(triples, negative_weights=triples.negative_weights * offsets[1])
        return self._sum_bpr_losses(minuend) - self._sum_bpr_losses(subtrahend)

    @override
    def compute_info_nce(
        self, anchors: Embeddings, targets: Embeddings, temperature: float
    ) -> Tensor:
        losses = []
        for side, probabilities in enumerate(self._estimator.node_probabilities):
            nodes = self._permute(len(probabilities) - 1) + 1  # Index 0 is padding, not a node.
            losses.append(
                sum_block_info_nce(
                    normalize(anchors[side].index_select(0, nodes)) / temperature,
                    normalize(targets[side].index_select(0, nodes)),
                    probabilities[nodes],
                    _INFO_NCE_BLOCK_SIZE,
                )
            )
        return losses[0] + losses[1]

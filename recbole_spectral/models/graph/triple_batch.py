"""The `TrainingBatch` of mini-batch training: a list of (user, positive, negative) triples."""

from collections.abc import Callable
from typing import NamedTuple, Self, override

import torch
from torch import Tensor
from torch.nn.functional import normalize, softplus

from recbole_spectral.math.losses import compute_log_partition, compute_pair_scores
from recbole_spectral.math.propagation import NodeRows
from recbole_spectral.models.objective import Embeddings, ScoredPairs, TrainingBatch


class _BatchNodes(NamedTuple):
    """The users or the items of a batch, deduplicated so that each is embedded only once.

    The batch's indices equal `rows[inverse_indices]`.

    Attributes:
        rows: The indices of the nodes to embed, or None for all nodes.
        inverse_indices: For each entry of the batch, its position in `rows`.
    """

    rows: Tensor | None
    inverse_indices: Tensor

    @classmethod
    def from_indices(cls, indices: Tensor, node_count: int) -> Self:
        """Select the distinct `indices` on the CPU, and a superset of fixed size on a GPU.

        A CUDA graph requires fixed shapes. The superset is the batch itself, or all nodes except
        the padding if there are fewer of those.
        """
        if indices.device.type == "cpu":
            return cls(*indices.unique(return_inverse=True))
        if len(indices) < node_count:
            return cls(indices, torch.arange(len(indices), device=indices.device))
        return cls(torch.arange(1, node_count, device=indices.device), indices - 1)

    @classmethod
    def from_indices_or_all(cls, indices: Tensor, node_count: int) -> Self:
        """Select all nodes if the batch is so large that gathering its rows would be slower."""
        is_large = 2 * len(indices) > node_count
        return cls(None, indices) if is_large else cls.from_indices(indices, node_count)

    def compute_fractions(self, embeddings: Tensor) -> Tensor:
        """Compute the fraction of the batch that refers to each row of `embeddings`."""
        increments = embeddings.new_full(self.inverse_indices.shape, 1 / len(self.inverse_indices))
        return embeddings.new_zeros(len(embeddings)).index_add_(0, self.inverse_indices, increments)


class TripleBatch(TrainingBatch):
    """Equally weighted triples. Only their nodes are embedded.

    Args:
        users: The indices u, of shape (batch_size,).
        items: The indices i and j, of shape (2, batch_size).
        shape: The numbers of users and of items.
        embed_rows: Returns the final and the layer-0 embeddings of the selected nodes.
    """

    def __init__(
        self,
        users: Tensor,
        items: Tensor,
        shape: tuple[int, int],
        embed_rows: Callable[[NodeRows], tuple[Embeddings, Embeddings]],
    ) -> None:
        self._user_nodes = _BatchNodes.from_indices_or_all(users, shape[0])
        self._item_nodes = _BatchNodes.from_indices_or_all(items.flatten(), shape[1])
        self.embeddings, self._weights = embed_rows((self._user_nodes.rows, self._item_nodes.rows))
        user_rows = self._user_nodes.inverse_indices
        item_rows = self._item_nodes.inverse_indices.view_as(items)
        scores = compute_pair_scores(*self.embeddings, user_rows, item_rows)
        self._positives, self._negatives = (
            ScoredPairs(users, items[index], scores[index], None, user_rows, item_rows[index])
            for index in range(2)
        )

    @property
    @override
    def positives(self) -> ScoredPairs:
        return self._positives

    @property
    @override
    def negatives(self) -> ScoredPairs:
        return self._negatives

    def compute_l2_penalty(self) -> Tensor:
        """Compute the mean of (|e_u|^2 + |e_i|^2 + |e_j|^2) / 2 for the layer-0 embeddings e."""
        user_penalty, item_penalty = (
            (layer.square().sum(1) * nodes.compute_fractions(layer)).sum()
            for layer, nodes in zip(
                self._weights, (self._user_nodes, self._item_nodes), strict=True
            )
        )
        # The mean over positives and negatives already includes the factor 1/2.
        return user_penalty / 2 + item_penalty

    @override
    def compute_pairwise_loss(self, function: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        return function(self.positives.scores, self.negatives.scores).mean()

    @override
    def compute_bpr_loss(self, offsets: tuple[Tensor, Tensor] | None = None) -> Tensor:
        losses = softplus(self.negatives.scores - self.positives.scores)
        if offsets is not None:
            losses = losses * (1 + offsets[0] - offsets[1])
        return losses.mean()

    @override
    def compute_info_nce(
        self, anchors: Embeddings, targets: Embeddings, temperature: float
    ) -> Tensor:
        user_loss = _compute_info_nce(self.positives.users, anchors[0], targets[0], temperature)
        item_loss = _compute_info_nce(self.positives.items, anchors[1], targets[1], temperature)
        return user_loss + item_loss


def _compute_info_nce(
    indices: Tensor, anchors: Tensor, targets: Tensor, temperature: float
) -> Tensor:
    """Compute the mean InfoNCE loss of the nodes `indices` against all rows of `targets`."""
    nodes = _BatchNodes.from_indices(indices, len(anchors))
    assert nodes.rows is not None
    anchors = normalize(anchors.index_select(0, nodes.rows)) / temperature
    targets = normalize(targets[1:])  # Row 0 is padding, not a node.
    fractions = nodes.compute_fractions(anchors)
    positive_logits = (anchors * targets.index_select(0, nodes.rows - 1)).sum(1)
    return (
        compute_log_partition(anchors, targets, fractions, max_logit=1 / temperature)
        - (positive_logits * fractions).sum()
    )

"""The interface between a model's embeddings and its training loss.

A loss is an expectation over triples (u, i, j): a user, a positive item from their history, and a
negative item outside it. A `TrainingBatch` estimates such expectations, so one `Objective` serves
both the mini-batch and the full-batch trainer.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

type Embeddings = tuple[Tensor, Tensor]  # One matrix for the users, and one for the items.


@dataclass(frozen=True)
class ScoredPairs:
    """The positive or the negative (user, item) pairs of a batch.

    The shapes depend on the trainer, but all tensors broadcast to the shape of `scores`.

    Attributes:
        users: The user indices.
        items: The item indices.
        scores: The dot products of their final embeddings, which are differentiable.
        weights: The weight of each pair in a mean, or None if all are equal.
        user_rows: For each of `users`, its row in the batch's `embeddings`.
        item_rows: The same for `items`.
    """

    users: Tensor
    items: Tensor
    scores: Tensor
    weights: Tensor | None
    user_rows: Tensor
    item_rows: Tensor

    def compute_mean(self, values: Tensor) -> Tensor:
        """Estimate the expectation of a function of the pair.

        Args:
            values: The function's values, which broadcast to the shape of `scores`.
        """
        return values.mean() if self.weights is None else (values * self.weights).sum()


class TrainingBatch(Protocol):
    """The sample of triples (u, i, j) of one optimizer step.

    Attributes:
        embeddings: The final user and item embeddings of at least the nodes in the batch.
    """

    embeddings: Embeddings

    @property
    def positives(self) -> ScoredPairs:
        """The pairs (u, i)."""

    @property
    def negatives(self) -> ScoredPairs:
        """The pairs (u, j)."""

    def compute_pairwise_loss(self, function: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Estimate the expectation of `function(y_ui, y_uj)`, where y is the score.

        Args:
            function: An elementwise function of positive and negative scores, which broadcast.
        """

    def compute_bpr_loss(self, offsets: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """Estimate the expectation of `softplus(y_uj - y_ui)`, with a fused kernel.

        Args:
            offsets: Constants a_ui and a_uj, with the shapes of the positive and of the negative
                scores. If they are passed, a triple has the weight `1 + a_ui - a_uj`.
        """

    def compute_info_nce(
        self, anchors: Embeddings, targets: Embeddings, temperature: float
    ) -> Tensor:
        """Estimate the expectation of `InfoNCE(u) + InfoNCE(i)`.

        With z' and z'' as the L2-normalized rows of `anchors` and `targets`, and m ranging over all
        nodes of the same type as n,

            InfoNCE(n) = log sum_m exp(z'_n . z''_m / temperature) - z'_n . z''_n / temperature

        Args:
            anchors: The first view's embeddings of all users and of all items.
            targets: The second view's embeddings, with the same shapes.
            temperature: A positive number. A lower one emphasizes the most similar nodes.
        """


class Objective(Protocol):
    """Maps a batch to its loss. The L2 penalty on the weights is added to it."""

    def compute_objective(self, batch: TrainingBatch) -> Tensor:
        """Return the loss of `batch`, as a differentiable scalar."""

"""Scores and the BPR loss for all pairs of the history matrix R at once."""

from dataclasses import dataclass
from typing import Any, override

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray
from torch import Tensor

from recbole_spectral.data.csr import expand_row_indices, with_values
from recbole_spectral.math.sparse import SparseMatrix
from recbole_spectral.runtime.jit import CsrArrays, compile_kernel
from recbole_spectral.runtime.threads import make_slices, map_in_threads

_ROWS_PER_TASK = 1024  # Users or items. The scores and embeddings of a task stay in the CPU cache.
# A user's scores are shifted so that the largest negative is 0, and clamped to keep their
# exponentials in float32 range. With these bounds, that changes a sigmoid by at most e^-20.
_MIN_NEGATIVE = -50
_MAX_POSITIVE = 30  # In magnitude. A lower positive needs an exponential for each negative.
_MIN_LOSS_TRIPLES = 1 << 15  # The noise of a smaller sample's loss can look like divergence.


class HistoryPairs:
    """The (user, item) pairs of R, in CSR order, on the device and in the dtype of `like`.

    Attributes:
        users: The user index of each pair.
        items: The item index of each pair.
        matrix: The structure of R. Its values are a buffer for gradients.
    """

    def __init__(self, history: sp.csr_array, like: Tensor) -> None:
        self.users = torch.as_tensor(expand_row_indices(history), device=like.device)
        self.items = torch.as_tensor(history.indices, dtype=torch.int64, device=like.device)
        self.matrix = SparseMatrix(history, like.device, like.dtype)
        transposed = with_values(history, np.arange(history.nnz, dtype=np.int32)).T.tocsr()
        self._transposed = self.matrix.create_like(transposed)
        self._transposed_order = torch.as_tensor(transposed.data, device=like.device)

    def compute_scores(self, user_embeddings: Tensor, item_embeddings: Tensor) -> Tensor:
        """Compute the dot product of each pair's embeddings, differentiably."""
        return _HistoryScores.apply(self, user_embeddings, item_embeddings)

    def multiply_transposed(self, values: Tensor, user_embeddings: Tensor) -> Tensor:
        """Compute C^T `user_embeddings`, where C is R with `values` as its entries."""
        torch.index_select(values, 0, self._transposed_order, out=self._transposed.weights)
        return self._transposed @ user_embeddings


class _HistoryScores(torch.autograd.Function):
    """With the scores' gradients as a sparse matrix C, the gradients are C V and C^T U."""

    @staticmethod
    @override
    def forward(ctx: Any, pairs: HistoryPairs, users: Tensor, items: Tensor) -> Tensor:
        ctx.pairs = pairs
        ctx.save_for_backward(users, items)
        pairs.matrix.weights.zero_()
        return torch.sparse.sampled_addmm(pairs.matrix.to_tensor(), users, items.T).values().clone()

    @staticmethod
    @override
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, Tensor]:
        users, items = ctx.saved_tensors
        ctx.pairs.matrix.weights.copy_(gradient)
        return None, ctx.pairs.matrix @ items, ctx.pairs.multiply_transposed(gradient, users)


@dataclass(frozen=True)
class GroupedTriples:
    """Weighted triples in which each group of users shares its negative items.

    A group's negatives consist of slices of `slice_size` items. Pair p of R, as the positive, forms
    a triple with each item of slice `p % slice_count` of its user's group.

    Attributes:
        pairs: The positives.
        users: Shape (groups, users per group). Each user occurs once, and 0 is padding.
        items: Shape (groups, items per group). Each item occurs once, and 0 is padding.
        slice_size: A divisor of the number of items per group.
        positive_weights: Shape (pairs,).
        negative_weights: Shape (groups, users per group, items per group), with 0 for padding. The
            weight of a triple is the product of both weights.
    """

    pairs: HistoryPairs
    users: Tensor
    items: Tensor
    slice_size: int
    positive_weights: Tensor
    negative_weights: Tensor


def sum_bpr_losses(triples: GroupedTriples, users: Tensor, items: Tensor) -> Tensor:
    """Compute the weighted sum of softplus(y_uj - y_ui) from float32 embeddings on the CPU.

    The gradient is exact. The value is an unbiased estimate from a subset of each slice, because
    logarithms for all triples would take longer than the gradient. Small data uses all triples.
    """
    return _GroupedBprLoss.apply(triples, users, items)


class _GroupedBprLoss(torch.autograd.Function):
    """The forward pass computes the scores, the loss and its gradients, a few groups at a time."""

    @staticmethod
    @override
    def forward(ctx: Any, triples: GroupedTriples, users: Tensor, items: Tensor) -> Tensor:
        items = items.contiguous()
        user_gradient = torch.empty_like(users)
        item_gradient = torch.empty_like(items)
        positive_gradient = torch.empty_like(triples.positive_weights)

        def process_groups(groups: slice) -> float:
            user_indices = triples.users[groups].flatten()
            item_indices = triples.items[groups].flatten()
            weights = triples.negative_weights[groups]
            user_blocks = users.index_select(0, user_indices).unflatten(0, (len(weights), -1))
            item_blocks = items.index_select(0, item_indices).unflatten(0, (len(weights), -1))
            # sigmoid(y_uj - y_ui) is e^y_uj / (e^y_uj + e^y_ui), with one exponential per score.
            negatives = user_blocks @ item_blocks.mT
            shifts = negatives.amax(2, keepdim=True)
            exponentials = negatives.sub_(shifts).clamp_min(_MIN_NEGATIVE).exp_()
            negative_gradient = torch.zeros_like(negatives)
            block_gradient = torch.zeros_like(user_blocks)
            loss = _accumulate_bpr_gradients(
                triples.pairs.matrix.scipy_matrix,
                user_indices,
                user_blocks.flatten(0, 1),
                items,
                shifts.flatten(),
                negatives.view(-1, triples.slice_size),
                exponentials.view(-1, triples.slice_size),
                weights.view(-1, triples.slice_size),
                triples.positive_weights,
                min(triples.slice_size, 1 + _MIN_LOSS_TRIPLES // len(positive_gradient)),
                positive_gradient,
                negative_gradient.view(-1, triples.slice_size),
                block_gradient.flatten(0, 1),
            )
            block_gradient.baddbmm_(negative_gradient, item_blocks)
            user_gradient.numpy()[user_indices] = block_gradient.flatten(0, 1).numpy()
            item_blocks = negative_gradient.mT @ user_blocks
            item_gradient.numpy()[item_indices] = item_blocks.flatten(0, 1).numpy()
            return loss

        group_size = max(triples.negative_weights.shape[1:])
        tasks = make_slices(len(triples.users), max(1, _ROWS_PER_TASK // group_size))
        loss = sum(map_in_threads(process_groups, tasks, warm_up=False))
        item_gradient += triples.pairs.multiply_transposed(positive_gradient, users)
        ctx.save_for_backward(user_gradient, item_gradient)
        return users.new_tensor(loss)

    @staticmethod
    @override
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if gradient == 1:
            return None, *ctx.saved_tensors
        return None, *(gradient * tensor for tensor in ctx.saved_tensors)


@compile_kernel
def _accumulate_bpr_gradients(
    history: CsrArrays,
    users: NDArray,
    user_embeddings: NDArray,
    item_embeddings: NDArray,
    shifts: NDArray,
    negatives: NDArray,
    negative_exponentials: NDArray,
    negative_weights: NDArray,
    positive_weights: NDArray,
    loss_column_count: int,
    positive_gradient: NDArray,
    negative_gradient: NDArray,
    user_gradient: NDArray,
) -> float:
    """Fill the last three arguments, and return the estimated loss.

    `user_embeddings`, `shifts` and `user_gradient` have a row for each of `users`. `negatives`,
    which holds y_uj - shift, and its exponentials, weights and gradient have a row for each slice.
    The gradients are with respect to the scores; `user_gradient` gets only the positives' part.
    """
    offsets, items, _ = history
    slice_count = len(negatives) // len(users)
    slice_size = negatives.shape[1]
    limit = np.float32(_MAX_POSITIVE)
    buffer = np.empty(slice_size, np.float32)
    loss = 0.0
    for member, user in enumerate(users):
        user_vector = user_embeddings[member]
        vector_gradient = user_gradient[member]
        # The loss uses different columns for different users, which lowers its variance.
        first_column = member % (slice_size - loss_column_count + 1)
        # A separate loop lets the processor overlap its random reads.
        for pair in range(offsets[user], offsets[user + 1]):
            item_vector = item_embeddings[items[pair]]
            score = np.float32(0)
            for feature in range(len(user_vector)):
                score += user_vector[feature] * item_vector[feature]
            positive_gradient[pair] = score - shifts[member]
        for pair in range(offsets[user], offsets[user + 1]):
            score = positive_gradient[pair]
            weight = positive_weights[pair]
            row = member * slice_count + np.uint32(pair) % np.uint32(slice_count)
            positive = np.exp(min(score, limit))
            exponentials = negative_exponentials[row]
            if score < -limit:  # Shift by the positive instead.
                positive = np.float32(1)
                exponentials = buffer
                for column in range(slice_size):
                    buffer[column] = np.exp(min(negatives[row, column] - score, limit))
            weights = negative_weights[row]
            slopes = negative_gradient[row]
            total = np.float32(0)
            for column in range(slice_size):
                sigmoid = exponentials[column] / (exponentials[column] + positive)
                slope = weight * weights[column] * sigmoid
                slopes[column] += slope
                total += slope
            positive_gradient[pair] = -total
            item_vector = item_embeddings[items[pair]]
            for feature in range(len(user_vector)):
                vector_gradient[feature] -= total * item_vector[feature]
            for column in range(first_column, first_column + loss_column_count):
                difference = negatives[row, column] - score  # It can exceed the clamp.
                softplus = np.log(np.float32(1) + exponentials[column] / positive)
                loss += weight * weights[column] * max(softplus, difference)
    return loss * slice_size / loss_column_count

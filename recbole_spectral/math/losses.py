"""Training losses, and fused autograd functions for their expensive terms."""

import math
from functools import reduce
from itertools import pairwise
from typing import Any, override

import scipy.sparse as sp
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from recbole_spectral.math.dense import DotProducts, is_cpu_float32, matmul
from recbole_spectral.math.sparse import SparseMatrix
from recbole_spectral.runtime.threads import make_slices, map_in_threads

_PAIRS_PER_BLOCK = 1024  # The gathered embeddings of a block stay in the CPU cache.
# The number of anchors is padded to a multiple of this, because oneDNN compiles a kernel per shape.
_ANCHOR_ALIGNMENT = 64
_GPU_ANCHORS_PER_BLOCK = 4096
_MAX_LOGITS_PER_BLOCK = 1 << 27  # 512 MB of float32
_MAX_UNSHIFTED_LOGIT = 25  # The exponentials of such logits neither overflow nor vanish in float32.
_LOG2_E = math.log2(math.e)


def compute_pair_scores(
    users: Tensor, items: Tensor, user_rows: Tensor, item_rows: Tensor
) -> Tensor:
    """Compute scores[s, b] = users[user_rows[b]] . items[item_rows[s, b]], differentiably.

    Args:
        users: Factors of shape (users, dimension).
        items: Factors of shape (items, dimension).
        user_rows: Indices of shape (batch,).
        item_rows: Indices of shape (items per user, batch), such as positives and negatives.

    Returns:
        Scores with the shape of `item_rows`.
    """
    if is_cpu_float32(users) and len(user_rows) > 2 * _PAIRS_PER_BLOCK:
        return _PairScores.apply(users, items, user_rows, item_rows)
    return _gather_and_score(users, items, user_rows, item_rows)


def _gather_and_score(users: Tensor, items: Tensor, user_rows: Tensor, item_rows: Tensor) -> Tensor:
    item_factors = items.index_select(0, item_rows.flatten()).unflatten(0, item_rows.shape)
    return (users.index_select(0, user_rows) * item_factors).sum(2)


class _PairScores(torch.autograd.Function):
    """`compute_pair_scores` for a large batch, without a (batch, dimension) temporary.

    The forward pass gathers one block at a time. The backward pass accumulates the gradients of
    the scores in a sparse (users, items) matrix C, and returns C @ items and C^T @ users.
    """

    @staticmethod
    @override
    def forward(ctx: Any, users: Tensor, items: Tensor, *rows: Tensor) -> Tensor:
        ctx.save_for_backward(users, items, *rows)
        blocks = zip(*(indices.split(_PAIRS_PER_BLOCK, -1) for indices in rows), strict=True)
        return torch.cat([_gather_and_score(users, items, *block) for block in blocks], 1)

    @staticmethod
    @override
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        users, items, *rows = ctx.saved_tensors
        pairs = [indices.flatten().int().numpy() for indices in torch.broadcast_tensors(*rows)]
        entries = gradient.flatten().numpy(), pairs
        matrix = SparseMatrix(sp.csr_array(entries, shape=(len(users), len(items))))
        return matrix @ items, matrix.T @ users, None, None


def sum_row_penalties(matrix: Tensor, weights: Tensor) -> Tensor:
    """Compute sum_n weights[n] |matrix[n]|^2 / 2, differentiably in `matrix`."""
    return _RowPenalties.apply(matrix, weights)


class _RowPenalties(torch.autograd.Function):
    """Passes over the matrix once in each direction, where autograd would need five passes."""

    @staticmethod
    @override
    def forward(ctx: Any, matrix: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(matrix, weights)
        return torch.linalg.vector_norm(matrix, dim=1).square_() @ weights / 2

    @staticmethod
    @override
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        matrix, weights = ctx.saved_tensors
        return matrix * (gradient * weights)[:, None], None


def compute_squared_correlation(
    first: Tensor, second: Tensor, weights: Tensor | None = None
) -> Tensor:
    """Compute the squared Pearson correlation of two vectors, or 0 if either is constant.

    Args:
        first: Shape (count,).
        second: Shape (count,).
        weights: The probability of each element. The default is uniform.
    """

    def standardize(values: Tensor) -> Tensor:
        if weights is None:
            return normalize(values - values.mean(), dim=0)
        # Without this shift, the rounding error of the mean would make a constant look variable.
        values = values - values[0].detach()
        return normalize((values - values @ weights) * weights.sqrt(), dim=0)

    return (standardize(first) * standardize(second)).sum().square()


def compute_log_partition(
    anchors: Tensor, nodes: Tensor, weights: Tensor, max_logit: float = math.inf
) -> Tensor:
    """Compute sum_a weights[a] logsumexp(nodes @ anchors[a]), the normalizer of a softmax loss.

    Args:
        anchors: Shape (anchors, dimension): the embeddings that each have one softmax.
        nodes: Shape (nodes, dimension): the embeddings that each softmax ranges over.
        weights: Shape (anchors,). They receive no gradient.
        max_logit: A bound on the magnitude of the logits, such as 1 / temperature in InfoNCE. If
            it is small, the subtraction of each row's maximum is skipped.

    Returns:
        A scalar that is differentiable in `anchors` and `nodes`.
    """
    padding = -len(anchors) % _ANCHOR_ALIGNMENT
    with torch.autocast(anchors.device.type, enabled=False):
        return _LogPartition.apply(
            pad(anchors, (0, 0, 0, padding)), nodes, pad(weights, (0, padding)), max_logit
        )


def _compute_anchors_per_block(nodes: Tensor) -> int:
    """Return a block size that amortizes the update of the (dimension, nodes) gradient."""
    node_count, dimension = nodes.shape
    cpu_size = max(2 * _ANCHOR_ALIGNMENT, dimension - _ANCHOR_ALIGNMENT)
    size = cpu_size if nodes.device.type == "cpu" else _GPU_ANCHORS_PER_BLOCK
    size = min(size, _MAX_LOGITS_PER_BLOCK // node_count)
    return _ANCHOR_ALIGNMENT * max(1, size // _ANCHOR_ALIGNMENT)


class _LogPartition(torch.autograd.Function):
    """`compute_log_partition` without storing the (anchors, nodes) logits.

    With P = softmax(anchors @ nodes^T), the gradients are diag(weights) P nodes for the anchors
    and P^T diag(weights) anchors for the nodes. The forward pass computes both together with the
    value, one block of anchors at a time, so the backward pass only scales them. P is not
    normalized explicitly: dividing its small products by the row sums saves a pass over it.
    """

    @staticmethod
    @override
    def forward(
        ctx: Any, anchors: Tensor, nodes: Tensor, weights: Tensor, max_logit: float
    ) -> Tensor:
        block_size = _compute_anchors_per_block(nodes)
        compute_logits = DotProducts(nodes, block_size)
        sum_weighted_nodes = DotProducts(nodes.T, block_size)
        log_partitions = torch.empty_like(weights)
        expected_nodes = torch.empty_like(anchors)  # P @ nodes

        def process_blocks(blocks: list[slice]) -> Tensor:
            """Fill the rows of both outputs, and return their (dimension, nodes) gradient."""
            gradient = nodes.new_zeros(nodes.shape[::-1])
            for rows in blocks:
                scores = compute_logits(anchors[rows] * _LOG2_E)  # exp2 is faster than exp.
                shift = anchors.new_zeros(())
                if max_logit > _MAX_UNSHIFTED_LOGIT:
                    shift = scores.amax(1)
                    scores -= shift[:, None]
                sums = scores.exp2_().sum(1)
                log_partitions[rows] = sums.log() + shift / _LOG2_E
                expected_nodes[rows] = sum_weighted_nodes(scores) / sums[:, None]
                gradient += matmul((anchors[rows].T * (weights[rows] / sums)).contiguous(), scores)
                del scores  # The next block reuses its memory.
            return gradient

        # Each thread accumulates a separate gradient over a fixed subset, so sums are reproducible.
        blocks = make_slices(len(anchors), block_size)
        thread_count = torch.get_num_threads() if anchors.device.type == "cpu" else 1
        tasks = [blocks[first::thread_count] for first in range(min(thread_count, len(blocks)))]
        node_gradient = reduce(
            Tensor.add_, map_in_threads(process_blocks, tasks, anchors.device, warm_up=False)
        )
        ctx.save_for_backward(expected_nodes * weights[:, None], node_gradient.T.contiguous())
        return log_partitions @ weights

    @staticmethod
    @override
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        anchor_gradient, node_gradient = ctx.saved_tensors
        return gradient * anchor_gradient, gradient * node_gradient, None, None


def sum_block_info_nce(
    anchors: Tensor, targets: Tensor, weights: Tensor, max_block_size: int
) -> Tensor:
    """Estimate sum_n weights[n] (logsumexp(targets @ anchors[n]) - targets[n] . anchors[n]).

    The rows, which must be in random order, are divided into consecutive blocks. An anchor's sum
    over the other targets is extrapolated from those of its block. That estimate is unbiased, but
    its logarithm is not. The result is exact if there is one block.

    Args:
        anchors: Shape (nodes, dimension).
        targets: Shape (nodes, dimension).
        weights: Shape (nodes,). They receive no gradient.
        max_block_size: The maximum number of rows in a block.
    """
    return _BlockInfoNce.apply(anchors, targets, weights, max_block_size)


class _BlockInfoNce(torch.autograd.Function):
    """The forward pass also computes the gradients, while a block's logits are in the cache."""

    @staticmethod
    @override
    def forward(
        ctx: Any, anchors: Tensor, targets: Tensor, weights: Tensor, max_block_size: int
    ) -> Tensor:
        node_count = len(anchors)
        anchor_gradient = torch.empty_like(anchors)
        target_gradient = torch.empty_like(targets)

        def process_block(rows: slice) -> Tensor:
            logits = matmul(anchors[rows] * _LOG2_E, targets[rows].T)  # exp2 is faster than exp.
            # Lowering the positive's logit is equivalent to scaling up all other terms.
            fraction = max(1, len(logits) - 1) / max(1, node_count - 1)
            positive_logits = logits.diagonal().add_(math.log2(fraction)).clone()
            shifts = logits.amax(1)
            sums = logits.sub_(shifts[:, None]).exp2_().sum(1)
            logits.diagonal().sub_(sums)  # Row n is now sums[n] times its gradient.
            scales = (weights[rows] / sums)[:, None]
            torch.mul(matmul(logits, targets[rows]), scales, out=anchor_gradient[rows])
            target_gradient[rows] = matmul((anchors[rows] * scales).T.contiguous(), logits).T
            return (sums.log() + (shifts - positive_logits) / _LOG2_E) @ weights[rows]

        block_count = math.ceil(node_count / max_block_size)
        bounds = [node_count * index // block_count for index in range(block_count + 1)]
        blocks = [slice(*pair) for pair in pairwise(bounds)]
        losses = list(map_in_threads(process_block, blocks, anchors.device, warm_up=False))
        ctx.save_for_backward(anchor_gradient, target_gradient)
        return torch.stack(losses).sum()

    @staticmethod
    @override
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient * tensor for tensor in ctx.saved_tensors), None, None

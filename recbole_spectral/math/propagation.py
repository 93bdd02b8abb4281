"""The r-AdjNorm graph S = D^-r A D^-(1-r), its random subgraphs, and propagation over it.

A is the adjacency matrix of the bipartite user-item graph, and D is its degree matrix. Embeddings
and row selections are pairs that are indexed by a side, `USERS` or `ITEMS`.
"""

__lazy_modules__ = ["scipy.optimize"]

from collections.abc import Callable, Sequence
from typing import Any, Self, override

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray
from scipy.optimize import brentq
from torch import Tensor

from recbole_spectral.data.csr import (
    compute_degrees,
    expand_row_indices,
    filter_entries,
    scale_matrix,
)
from recbole_spectral.errors import ConvergenceError
from recbole_spectral.math.reordering import ReorderedMatrix, compute_node_orders, should_reorder
from recbole_spectral.math.sparse import RowSelection, SparseMatrix, add_to_rows, select_rows
from recbole_spectral.runtime.devices import CPU

USERS, ITEMS = range(2)
NodeRows = tuple[Tensor | None, Tensor | None]  # Indices by side. None selects all nodes.

_ALL_ROWS: NodeRows = (None, None)
# Layers alternate between these orders, so each begins with the block of S that is still cached.
_SIDE_ORDERS = ((USERS, ITEMS), (ITEMS, USERS))
_MAX_ROOT_ITERATIONS = 200
_EDGE_COUNT_TOLERANCE = 1e-3  # The limit on the error in the expected number of kept edges.


class Graph:
    """The matrix S, stored by blocks so that a product reads only one side's embeddings.

    Args:
        history: The binary (users, items) matrix.
        compute_normalization: Maps the degrees of one side to its diagonals of the left and the
            right normalization, such as `degrees ** -r` and `degrees ** (r - 1)`.
        self_loops: Whether A includes the identity matrix.
        device: The device of the products.
        dtype: The precision of the products.
        keep_probabilities: By item, the weight of each of its edges. The default is 1.

    Attributes:
        blocks: By side, the off-diagonal block that maps the other side's embeddings to it.
        diagonal: By side, the diagonal of S with shape (nodes, 1). Empty without self-loops.
    """

    def __init__(
        self,
        history: sp.csr_array,
        compute_normalization: Callable[[NDArray], tuple[NDArray, NDArray]],
        self_loops: bool = False,
        device: torch.device = CPU,
        dtype: torch.dtype = torch.float32,
        keep_probabilities: NDArray | None = None,
    ) -> None:
        weights = (1, 1 if keep_probabilities is None else keep_probabilities)
        left, right = zip(
            *(
                compute_normalization(degrees + self_loops)
                for degrees in compute_weighted_degrees(history, keep_probabilities)
            ),
            strict=True,
        )
        self.blocks = [
            SparseMatrix(
                scale_matrix(
                    edges, weights[side] * left[side], weights[1 - side] * right[1 - side]
                ),
                device,
                dtype,
            )
            for side, edges in enumerate((history, history.T.tocsr()))
        ]
        if should_reorder(history.shape, device):
            user_order, item_order = compute_node_orders(history)
            self.blocks = [
                ReorderedMatrix(self.blocks[USERS], user_order, item_order),
                ReorderedMatrix(self.blocks[ITEMS], item_order, user_order),
            ]
        self.diagonal = [
            torch.tensor((left[side] * right[side])[:, None], device=device, dtype=dtype)
            for side in (USERS, ITEMS)
            if self_loops
        ]

    @classmethod
    def from_adjacency(cls, matrix: sp.csr_array, n_users: int, like: Tensor) -> Self:
        """Wrap a normalized adjacency matrix, on the device and in the dtype of `like`.

        The first `n_users` nodes of `matrix` are the users, and it has no self-loops.
        """
        graph = cls.__new__(cls)
        graph.blocks = [
            SparseMatrix(block, like.device, like.dtype)
            for block in (matrix[:n_users, n_users:], matrix[n_users:, :n_users])
        ]
        graph.diagonal = []
        return graph


def compute_weighted_degrees(
    history: sp.csr_array, keep_probabilities: NDArray | None
) -> tuple[NDArray, NDArray]:
    """Compute the expected user and item degrees if edges are kept with a probability by item."""
    user_degrees, item_degrees = compute_degrees(history)
    if keep_probabilities is None:
        return user_degrees, item_degrees
    return history @ keep_probabilities, item_degrees * keep_probabilities


def compute_keep_probabilities(item_degrees: NDArray, ratio: float) -> NDArray:
    """Compute the probability that `drop_edges` with weights 1 / d_i keeps an edge of item i.

    d_i is the degree of item i, and `ratio` is the fraction of the edges to drop. `drop_edges`
    draws an exponential arrival time with mean d_i for each edge, and keeps the earliest edges.
    The time t of the last kept edge has little variance, so the probability is 1 - exp(-t / d_i),
    with t chosen such that the expected number of kept edges equals the actual number.

    Raises:
        ConvergenceError: The root finder did not determine t.
    """
    edge_count = item_degrees.sum()
    keep_count = int(edge_count * (1 - ratio))
    if keep_count in (0, edge_count):
        return np.full(len(item_degrees), float(keep_count > 0))
    mean_times = item_degrees.clip(1)
    # This is an upper bound on t: the expected number of edges that arrive later is at most 0.5.
    max_time = mean_times.max() * np.log(2 * edge_count)

    def compute_residual(time: float) -> float:
        return item_degrees @ -np.expm1(-time / mean_times) - keep_count

    time = brentq(compute_residual, 0, max_time, maxiter=_MAX_ROOT_ITERATIONS, disp=False)
    residual = abs(compute_residual(time))
    if residual > _EDGE_COUNT_TOLERANCE:
        raise ConvergenceError(
            f"DegDrop's edge probabilities did not converge within {_MAX_ROOT_ITERATIONS} "
            f"iterations: the residual is {residual:.1e} edges and the tolerance is "
            f"{_EDGE_COUNT_TOLERANCE:.1e}"
        )
    return -np.expm1(-time / mean_times)


def drop_edges(
    history: sp.csr_array,
    ratio: float,
    weights: NDArray | None = None,
    generator: torch.Generator | None = None,
) -> sp.csr_array:
    """Return a random subgraph, whose edges are sampled without replacement.

    Args:
        history: The binary (users, items) matrix.
        ratio: The fraction of the edges to drop.
        weights: By edge, the sampling weight for keeping it. The default is uniform.
        generator: The source of randomness. The default is torch's global generator.
    """
    keep_count = int(history.nnz * (1 - ratio))
    if weights is None:
        order = torch.randperm(history.nnz, generator=generator).numpy()
    else:
        # Each edge gets an exponential arrival time whose rate is its weight. Keeping the earliest
        # edges is equivalent to weighted sampling without replacement.
        times = torch.empty(history.nnz).exponential_(generator=generator).numpy()
        order = (times / weights).argpartition(keep_count - 1)
    keep_mask = np.zeros(history.nnz, dtype=bool)
    keep_mask[order[:keep_count]] = True
    return filter_entries(history, keep_mask)


def drop_nodes(
    history: sp.csr_array, ratio: float, generator: torch.Generator | None = None
) -> sp.csr_array:
    """Return the subgraph without a random fraction `ratio` of the users and of the items."""
    user_mask, item_mask = (np.ones(count, dtype=bool) for count in history.shape)
    for keep_mask in (user_mask[1:], item_mask[1:]):  # Index 0 is padding, not a node.
        drop_count = int(len(keep_mask) * ratio)
        keep_mask[torch.randperm(len(keep_mask), generator=generator)[:drop_count].numpy()] = False
    return filter_entries(
        history, user_mask[expand_row_indices(history)] & item_mask[history.indices]
    )


def propagate(
    graphs: Sequence[Graph], users: Tensor, items: Tensor, rows: NodeRows = _ALL_ROWS
) -> tuple[list[Tensor], list[Tensor]]:
    """Compute the layers E_l = S_l E_(l-1) for l = 1, ..., L, differentiably.

    Args:
        graphs: S_1 to S_L.
        users: The users' rows of E_0, of shape (users, dimension).
        items: The items' rows of E_0, of shape (items, dimension).
        rows: The users and the items to return.

    Returns:
        The selected rows of E_0 to E_L, for the users and for the items.
    """
    layers = _Propagation.apply(users, items, graphs, rows)
    return list(layers[USERS::2]), list(layers[ITEMS::2])


class _Propagation(torch.autograd.Function):
    """`propagate`, with the layers' outputs flattened: users and items alternate.

    The last layer is computed only at the selected rows. The map is linear, so no embeddings are
    saved. With g_l as the gradient of output l, the backward pass is Horner's rule on S^T:
    h_L = g_L, h_(l-1) = S_l^T h_l + g_(l-1), and h_0 is the gradient of E_0.
    """

    @staticmethod
    @override
    def forward(
        ctx: Any, users: Tensor, items: Tensor, graphs: Sequence[Graph], rows: NodeRows
    ) -> tuple[Tensor, ...]:
        ctx.rows = rows
        ctx.shapes = users.shape, items.shape
        ctx.operators = []
        embeddings = [users.detach(), items.detach()]
        outputs = list(map(select_rows, embeddings, rows))
        for depth, graph in enumerate(graphs, 1):
            is_last = depth == len(graphs)
            computed_rows = rows if is_last else _ALL_ROWS
            blocks = list(map(RowSelection, graph.blocks, computed_rows))
            diagonal = list(map(select_rows, graph.diagonal, computed_rows))
            ctx.operators.append((blocks, diagonal))
            diagonal_inputs = outputs[-2:] if is_last else embeddings
            next_embeddings = list(embeddings)
            with torch.autocast(users.device.type, enabled=False):
                for side in _SIDE_ORDERS[depth % 2]:
                    next_embeddings[side] = blocks[side].multiply(embeddings[1 - side])
                    if diagonal:
                        next_embeddings[side].addcmul_(diagonal[side], diagonal_inputs[side])
            embeddings = next_embeddings
            outputs += map(select_rows, embeddings, _ALL_ROWS if is_last else rows)
        return tuple(outputs)

    @staticmethod
    @override
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        layer_count = len(ctx.operators)
        totals = list(gradients[-2:])  # h_l by side. h_L has only the selected rows.
        if layer_count == 0:
            totals = [
                add_to_rows(total.new_zeros(ctx.shapes[side]), ctx.rows[side], total)
                for side, total in enumerate(totals)
            ]
        for depth in range(layer_count, 0, -1):
            blocks, diagonal = ctx.operators[depth - 1]
            next_totals = list(totals)
            for side in _SIDE_ORDERS[depth % 2]:
                rows = ctx.rows[side]
                total = blocks[1 - side].multiply_transposed(totals[1 - side])
                if diagonal and depth == layer_count:
                    add_to_rows(total, rows, diagonal[side] * totals[side])
                elif diagonal:
                    total.addcmul_(diagonal[side], totals[side])
                next_totals[side] = add_to_rows(total, rows, gradients[2 * (depth - 1) + side])
            totals = next_totals
        return totals[USERS], totals[ITEMS], None, None

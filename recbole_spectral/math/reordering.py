"""Reorder the nodes of a large bipartite graph so that neighbors have nearby indices.

A sparse product is limited by its random reads of the dense operand. Once that operand exceeds
the CPU cache, an order with such locality roughly halves their cost.
"""

__lazy_modules__ = ["scipy.cluster.hierarchy"]

from functools import cached_property
from typing import override

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray
from scipy.cluster.hierarchy import leaves_list, linkage
from torch import Tensor
from torch.nn.functional import normalize

from recbole_spectral.data.csr import with_values
from recbole_spectral.math.sparse import SparseMatrix

# Only a graph with more nodes is reordered. At this size, 64-dimensional embeddings take 50 MB.
_MIN_NODE_COUNT = 200_000
_EMBEDDING_SIZE = 32
_SMOOTHING_ITERATIONS = 6
_CLUSTER_COUNT = 2048
_VECTORS_PER_BLOCK = 512  # The similarities of a block to all centroids stay in the CPU cache.


def should_reorder(shape: tuple[int, int], device: torch.device) -> bool:
    """Return whether reordering speeds up the products of a sparse matrix of this shape."""
    return device.type == "cpu" and sum(shape) > _MIN_NODE_COUNT


def _assign_clusters(vectors: Tensor, centroids: Tensor) -> NDArray:
    """Return the index of the most similar centroid for each vector."""
    blocks = vectors.split(_VECTORS_PER_BLOCK)
    return np.concatenate([(block @ centroids.T).numpy().argmax(1) for block in blocks])


def compute_node_orders(matrix: sp.csr_array) -> tuple[NDArray, NDArray]:
    """Return permutations of the rows and of the columns that group connected nodes.

    Random vectors are smoothed over the graph, so that neighbors get similar embeddings. One
    iteration of spherical k-means clusters those, and the nodes are sorted by cluster.
    """
    adjacency = SparseMatrix(with_values(matrix, np.ones(matrix.nnz, np.float32)))
    generator = torch.Generator().manual_seed(0)
    row_vectors = torch.randn(matrix.shape[0], _EMBEDDING_SIZE, generator=generator)
    for _ in range(_SMOOTHING_ITERATIONS):
        # Centering keeps the vectors from converging to a single direction.
        column_vectors = normalize(adjacency.T @ row_vectors.sub_(row_vectors.mean(0)))
        row_vectors = normalize(adjacency @ column_vectors.sub_(column_vectors.mean(0)))
    centroids = normalize(
        column_vectors[torch.randperm(len(column_vectors), generator=generator)[:_CLUSTER_COUNT]]
    )
    clusters = torch.from_numpy(_assign_clusters(column_vectors, centroids))
    centroids = normalize(centroids.index_add_(0, clusters, column_vectors))
    # In the leaf order of a dendrogram, similar clusters are adjacent.
    centroids = centroids[leaves_list(linkage(centroids.numpy(), "average"))]
    return (
        _assign_clusters(row_vectors, centroids).argsort(kind="stable"),
        _assign_clusters(column_vectors, centroids).argsort(kind="stable"),
    )


def permute_matrix(matrix: sp.csr_array, row_order: NDArray, column_order: NDArray) -> sp.csr_array:
    """Return `matrix[row_order][:, column_order]` with sorted indices."""
    new_columns = column_order.argsort().astype(matrix.indices.dtype)
    matrix = matrix[row_order]
    matrix = sp.csr_array((matrix.data, new_columns[matrix.indices], matrix.indptr), matrix.shape)
    matrix.sort_indices()
    return matrix


class ReorderedMatrix(SparseMatrix):
    """A `SparseMatrix` that computes the rows of a product in `row_order`, for cache locality.

    The result is in the original order. Columns are not permuted, so every sum is bit-identical;
    `column_order` is the row order of the transpose.
    """

    def __init__(self, matrix: SparseMatrix, row_order: NDArray, column_order: NDArray) -> None:
        super().__init__(matrix.scipy_matrix, matrix.weights.device, matrix.weights.dtype)
        self._permuted_matrix = matrix.create_like(matrix.scipy_matrix[row_order])
        self._transposed_orders = column_order, row_order
        self._inverse_order = torch.from_numpy(row_order.argsort())

    @cached_property
    @override
    def T(self) -> SparseMatrix:
        transpose = self.create_like(self.scipy_matrix.T.tocsr())
        return ReorderedMatrix(transpose, *self._transposed_orders)

    @override
    def __matmul__(self, block: Tensor) -> Tensor:
        return (self._permuted_matrix @ block).index_select(0, self._inverse_order)

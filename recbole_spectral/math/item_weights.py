"""The (items, items) weight matrices of EASE and ItemKNN, as RecBole defines them.

X denotes the (users, items) matrix of interaction counts, and x_j its column for item j. EASE
inverts either the item Gram matrix X^T X or the user Gram matrix X X^T, whichever is cheaper.
"""

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray
from scipy.linalg import lapack

from recbole_spectral.data.csr import expand_row_indices
from recbole_spectral.errors import SpectralError
from recbole_spectral.math.sparse import SparseMatrix
from recbole_spectral.runtime.threads import make_slices, map_in_threads

_BLOCK_SIZE = 512  # Rows per sparse product, which limits the size of temporaries.
# The time of one sparse multiply-add, in a unit in which inverting an (n, n) matrix takes n**3.
_SPARSE_COST = 48
# If |x_j|^2 / reg_weight reaches this value for any item, the user Gram matrix is not used, because
# the subtraction in the Woodbury identity would lose too many digits.
_MAX_CANCELLATION = 1e7


def _is_user_gram_cheaper(counts: sp.csr_array) -> bool:
    """Return whether the user Gram matrix needs less time and memory than the item Gram matrix.

    The user Gram matrix is inverted in float64 instead of float32, which doubles its costs.
    """
    user_count, item_count = counts.shape
    cost = 2 * user_count**3 + _SPARSE_COST * counts.nnz * (user_count + item_count)
    return 2 * user_count <= item_count and cost < item_count**3


def estimate_ease_memory(history: sp.csr_array) -> float:
    """Estimate the peak bytes of `compute_ease_weights` for a (users, items) matrix."""
    user_count, item_count = history.shape
    weight_bytes = 4.2 * item_count**2  # float32 weights, plus 5% for temporaries.
    return weight_bytes + 8 * user_count**2 if _is_user_gram_cheaper(history) else weight_bytes


def compute_ease_weights(counts: sp.csr_array, reg_weight: float) -> NDArray[np.float32]:
    """Compute EASE's B_ij = -P_ij / P_jj with B_jj = 0, where P = (X^T X + reg_weight I)^-1.

    With few users, the same weights are derived from the inverse of the smaller user Gram matrix.

    Raises:
        SpectralError: `reg_weight` is too small for a Cholesky factorization.
    """
    is_well_conditioned = counts.power(2).sum(0).max() < _MAX_CANCELLATION * reg_weight
    if is_well_conditioned and _is_user_gram_cheaper(counts):
        weights = _compute_weights_from_user_gram(counts, reg_weight)
    else:
        weights = _compute_inverse_gram(counts.T.tocsr(), reg_weight, np.float32)
        weights /= -weights.diagonal()
    np.fill_diagonal(weights, 0)
    return weights


def _compute_inverse_gram(matrix: sp.csr_array, reg_weight: float, dtype: type) -> NDArray:
    """Compute (M M^T + reg_weight I)^-1 in a single dense array."""
    matrix = matrix.astype(dtype, copy=False)
    transposed = matrix.T.tocsr()
    gram: NDArray = np.zeros((matrix.shape[0],) * 2, dtype)
    blocks = make_slices(len(gram), _BLOCK_SIZE)
    for rows in blocks:
        (matrix[rows] @ transposed).toarray(out=gram[rows])
    np.fill_diagonal(gram, gram.diagonal() + reg_weight)
    # The transpose of the symmetric matrix is in Fortran order, so LAPACK works in place.
    factorize, invert = lapack.get_lapack_funcs(("potrf", "potri"), dtype=dtype)
    factor, error_code = factorize(gram.T, clean=False, overwrite_a=True)
    if error_code:
        raise SpectralError(
            f"reg_weight must be large enough to make EASE's Gram matrix positive definite, "
            f"got {reg_weight}"
        )
    inverse = invert(factor, overwrite_c=True)[0].T
    # Only the lower triangle is set. Mirroring it by blocks avoids a second dense array.
    for rows in blocks:
        inverse[rows, rows] = np.tril(inverse[rows, rows]) + np.tril(inverse[rows, rows], -1).T
        for columns in make_slices(rows.start, _BLOCK_SIZE):
            inverse[columns, rows] = inverse[rows, columns].T
    return inverse


def _compute_weights_from_user_gram(counts: sp.csr_array, reg_weight: float) -> NDArray[np.float32]:
    """Compute the off-diagonal weights B from the user Gram matrix, by the Woodbury identity.

    With M = X^T (X X^T + reg I)^-1 X, P is (I - M) / reg, so B_ij = M_ij / (1 - M_jj). These
    terms cancel for an item with large counts, and are therefore computed in float64.
    """
    inverse = _compute_inverse_gram(counts, reg_weight, np.float64)
    counts_by_item = counts.T.tocsr()
    item_matrix = SparseMatrix(counts_by_item, dtype=torch.float64)
    weights = np.empty((counts.shape[1],) * 2, np.float32)
    for items in make_slices(len(weights), _BLOCK_SIZE):
        solution = counts_by_item[items] @ inverse
        solution /= 1 - counts_by_item[items].multiply(solution).sum(1)[:, None]
        block = torch.from_numpy(np.ascontiguousarray(solution.T))
        weights[:, items] = (item_matrix @ block).numpy()
    return weights


def compute_knn_weights(counts: sp.csr_array, k: int, shrink: float) -> sp.csr_array:
    """Compute ItemKNN's similarities W_ij = x_i . x_j / (|x_i| |x_j| + shrink + 1e-6).

    Column j keeps its `k` largest values with i != j. As in RecBole, 1e-6 prevents division by 0.
    """
    item_count = counts.shape[1]
    counts_by_item = counts.T.tocsr()
    norms = np.sqrt(counts_by_item.power(2).sum(1))

    def compute_block(rows: slice) -> sp.csr_array:
        block = counts_by_item[rows] @ counts
        row_indices = expand_row_indices(block) + rows.start
        block.data *= 1 / (norms[row_indices] * norms[block.indices] + shrink + 1e-6)
        block.data[block.indices == row_indices] = 0
        for row in np.flatnonzero(np.diff(block.indptr) > k):
            entries = slice(*block.indptr[row : row + 2])
            similarities = block.data[entries]
            similarities *= _select_neighbors(similarities, block.indices[entries], k, item_count)
        block.eliminate_zeros()
        return block.copy()  # Releases the buffers of the unpruned block.

    blocks = map_in_threads(compute_block, make_slices(item_count, _BLOCK_SIZE))
    return sp.vstack(list(blocks)).T.tocsr()


def _select_neighbors(similarities: NDArray, items: NDArray, k: int, item_count: int) -> NDArray:
    """Return the mask of the `k` largest `similarities` of one sparse row."""
    threshold = np.partition(similarities, -k)[-k]
    keep_mask = similarities >= threshold
    if threshold == 0 or np.count_nonzero(keep_mask) <= k:
        return keep_mask
    # A tie for rank k must break as in RecBole, which partitions the negated dense row.
    dense_row = np.zeros(item_count, np.float32)
    dense_row[items] = -similarities
    is_neighbor = np.zeros(item_count, bool)
    is_neighbor[dense_row.argpartition(k - 1)[:k]] = True
    return is_neighbor[items]

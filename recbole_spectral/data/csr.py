"""Binary interaction matrices in CSR format, and their degree scalings."""

import dataclasses

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike, NDArray

from recbole_spectral.data.interactions import Interactions
from recbole_spectral.errors import SpectralError

# A power of a degree must be between 1e-18 and 1e18, so that the product of two fits in float32.
_MAX_LOG10_SCALE = 18


def build_binary_matrix(
    rows: ArrayLike, columns: ArrayLike, shape: tuple[int, int]
) -> sp.csr_array:
    """Build a boolean matrix with sorted int32 indices. A repeated (row, column) counts once."""
    coordinates = np.asarray(rows, dtype=np.int32), np.asarray(columns, dtype=np.int32)
    return sp.csr_array((np.ones(len(coordinates[0]), dtype=bool), coordinates), shape=shape)


def compute_degrees(matrix: sp.csr_array) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Count the stored entries of each row and of each column."""
    row_degrees = np.diff(matrix.indptr).astype(np.int64)
    return row_degrees, np.bincount(matrix.indices, minlength=matrix.shape[1])


def expand_row_indices(matrix: sp.csr_array) -> NDArray[np.int64]:
    """Return the row index of each entry, in the order of `matrix.indices`."""
    return np.repeat(np.arange(matrix.shape[0], dtype=np.int64), np.diff(matrix.indptr))


def locate_row_entries(offsets: NDArray, rows: NDArray) -> tuple[NDArray, NDArray]:
    """Locate the entries of selected rows of a CSR matrix.

    Args:
        offsets: The matrix's `indptr`.
        rows: The indices of the selected rows, in any order.

    Returns:
        For each entry of those rows, the position of its row in `rows`, and its index into the
        matrix's `indices` and `data`.
    """
    ends = offsets[rows + 1]
    counts = ends - offsets[rows]
    row_positions = np.repeat(np.arange(len(rows), dtype=np.int64), counts)
    shifts = ends - counts.cumsum(dtype=np.int64)
    return row_positions, np.arange(len(row_positions)) + shifts[row_positions]


def gather_row_entries(
    matrix: sp.csr_array, rows: NDArray
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return `matrix[rows].nonzero()` without building the submatrix."""
    row_positions, entry_indices = locate_row_entries(matrix.indptr, rows)
    return row_positions, matrix.indices[entry_indices].astype(np.int64)


def with_values(matrix: sp.csr_array, values: NDArray) -> sp.csr_array:
    """Return a matrix that shares the index arrays of `matrix` and has `values` as its data."""
    return sp.csr_array((values, matrix.indices, matrix.indptr), shape=matrix.shape)


def filter_entries(matrix: sp.csr_array, keep_mask: NDArray[np.bool_]) -> sp.csr_array:
    """Return a boolean copy of `matrix` with only the entries for which `keep_mask` is true."""
    result = sp.csr_array((keep_mask, matrix.indices, matrix.indptr), shape=matrix.shape, copy=True)
    result.eliminate_zeros()
    return result


def compute_degree_power(degree: NDArray, exponent: float) -> NDArray[np.float64]:
    """Compute `degree ** exponent`, with 0 for a zero degree under any exponent.

    Raises:
        SpectralError: If the product of two such powers could overflow or underflow float32.
    """
    if abs(exponent) * np.log10(degree.max(initial=1)) > _MAX_LOG10_SCALE:
        raise SpectralError(
            f"the degree {degree.max()} to the power {exponent:g} is beyond float32 range: "
            "set the exponent (r, alpha, beta or beta_tilde) closer to 0"
        )
    return np.power(degree, float(exponent), out=np.zeros(degree.shape), where=degree > 0)


def scale_matrix(matrix: sp.csr_array, left: NDArray, right: NDArray) -> sp.csr_array:
    """Compute diag(left) R diag(right) for a binary matrix R."""
    return with_values(matrix, np.repeat(left, np.diff(matrix.indptr)) * right[matrix.indices])


def normalize_by_degrees(matrix: sp.csr_array, alpha: float, beta: float) -> sp.csr_array:
    """Compute D_U^-alpha R D_I^-beta for the binary (user, item) matrix R.

    D_U and D_I are the diagonal matrices of the user degrees and the item degrees of R.
    """
    user_degrees, item_degrees = compute_degrees(matrix)
    return scale_matrix(
        matrix,
        compute_degree_power(user_degrees, -alpha),
        compute_degree_power(item_degrees, -beta),
    )


def to_binary_matrix(interactions: Interactions) -> sp.csr_array:
    """Return the binary (user, item) matrix R."""
    return build_binary_matrix(interactions.users, interactions.items, interactions.shape)


def to_count_matrix(interactions: Interactions) -> sp.csr_array:
    """Return the float32 matrix of the number of rows of each (user, item) pair."""
    coordinates = interactions.users.astype(np.int32), interactions.items.astype(np.int32)
    return sp.csr_array((np.ones(len(interactions), np.float32), coordinates), interactions.shape)


def select_users(interactions: Interactions, users: NDArray) -> Interactions:
    """Return the rows of `users`, with each user renumbered to its position in `users`."""
    sorted_rows, offsets = interactions.sorted_by_user
    row_positions, entry_indices = locate_row_entries(offsets, users)
    return dataclasses.replace(
        sorted_rows[entry_indices], users=row_positions, shape=(len(users), interactions.shape[1])
    )


def build_fixed_width_matrix(columns: NDArray, values: NDArray, width: int) -> sp.csr_array:
    """Build a matrix with the same number of entries in each row, without copying the arrays.

    Args:
        columns: Column indices of shape (row_count, entries_per_row).
        values: The entries, with the same shape.
        width: The number of columns of the matrix.
    """
    offsets = np.arange(0, columns.size + 1, columns.shape[1], dtype=np.int32)
    return sp.csr_array((values.ravel(), columns.ravel(), offsets), (len(columns), width))

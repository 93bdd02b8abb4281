"""Matrix products that are evaluated only at each row's top-K or requested columns.

No function forms the dense product, so the cost of a row is independent of the number of columns.
Column 0 is padding. The kernels cast indices to unsigned integers, because numba tests a signed
index for wraparound at every access.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding

from recbole_spectral.data.csr import filter_entries, with_values
from recbole_spectral.math.dense import is_cpu_float32
from recbole_spectral.runtime.jit import CsrArrays, compile_kernel
from recbole_spectral.runtime.threads import make_slices, map_in_threads

NO_LIMIT = 1 << 30  # A `max_row_entries` that no row exceeds.
_ROWS_PER_TASK = 1024
_BIN_COUNT = 1024  # The size of the histogram of scores from which the top-K threshold is read.
_BIN_SHIFT = 18  # A float32 has 23 mantissa bits, so there are 32 bins per power of 2.
_MAX_GATHERED_ELEMENTS = 1 << 26  # 256 MB of float32


def compute_top_k_product(
    left: sp.csr_array,
    right: sp.csr_array,
    count: int,
    *,
    addend: sp.csr_array | None = None,
    scale: Tensor | NDArray | None = None,
    excluded: sp.csr_array | None = None,
    fallback_columns: Tensor | NDArray | None = None,
    max_row_entries: int = NO_LIMIT,
) -> tuple[NDArray, NDArray]:
    """Find the largest positive entries in each row of `(left @ right + addend) * scale`.

    Args:
        left: Shape (rows, inner).
        right: Shape (inner, columns).
        count: The number of entries per row. Ties break by ascending column.
        addend: Shape (rows, columns).
        scale: Shape (columns,).
        excluded: Shape (rows, columns). Its entries are never selected.
        fallback_columns: A row with too few positive entries is filled with these columns, in
            order, and then with column 0. Their values are 0.
        max_row_entries: A longer row of `right` is subsampled at a constant stride.

    Returns:
        The columns and the values in descending order of value, both of shape (rows, count).
    """
    row_count = left.shape[0]
    columns = np.zeros((row_count, count), np.int32)
    values = np.zeros((row_count, count), np.float32)
    empty_matrix = sp.csr_array((row_count, 1), dtype=np.float32)
    if scale is None:
        scale = np.ones(right.shape[1], np.float32)

    def fill_rows(rows: slice) -> None:
        _fill_top_k_rows(
            left,
            right,
            empty_matrix if addend is None else addend,
            empty_matrix if excluded is None else excluded,
            scale,
            np.zeros(0, np.int32) if fallback_columns is None else fallback_columns,
            max_row_entries,
            rows.start,
            columns[rows],
            values[rows],
        )

    list(map_in_threads(fill_rows, make_slices(row_count, _ROWS_PER_TASK), warm_up=False))
    return columns, values


@compile_kernel
def _fill_top_k_rows(  # noqa: C901, RUF100
    left: CsrArrays,
    right: CsrArrays,
    addend: CsrArrays,
    excluded: CsrArrays,
    scale: NDArray,
    fallback_columns: NDArray,
    max_row_entries: int,
    first_row: int,
    top_columns: NDArray,
    top_values: NDArray,
) -> None:
    """Write the rows of `compute_top_k_product` from `first_row` into zero-filled outputs."""
    left_offsets, left_columns, left_values = left
    right_offsets, right_columns, right_values = right
    addend_offsets, addend_columns, addend_values = addend
    excluded_offsets, excluded_columns, _ = excluded
    k = top_columns.shape[1]
    # These two arrays are indexed by column, and are reset to zero after each row.
    sums = np.zeros(len(scale), np.float32)
    is_visited = np.zeros(len(scale), np.uint8)
    # These arrays have one element per visited column. An append always writes and only
    # conditionally advances, which avoids a branch and needs one spare element.
    visited_columns = np.empty(len(scale) + 1, np.uint32)
    scores = np.empty(len(scale) + 1, np.float32)
    score_bits = scores.view(np.int32)  # Positive floats have the same order as their bits.
    sort_keys = np.empty(len(scale) + 1, np.int64)
    histogram = np.zeros(_BIN_COUNT, np.int32)
    for output_row in range(len(top_columns)):
        # 1. Accumulate the sparse row in a dense vector (Gustavson's algorithm).
        row = first_row + output_row
        visited_count = 0
        for entry in range(left_offsets[row], left_offsets[row + 1]):
            weight = left_values[entry]
            position = np.uint64(right_offsets[left_columns[entry]])
            end = np.uint64(right_offsets[left_columns[entry] + 1])
            length = np.int64(end - position)
            stride = np.uint64(1 if length <= max_row_entries else -(-length // max_row_entries))
            while position < end:
                column = right_columns[position]
                visited_columns[np.uint64(visited_count)] = column
                visited_count += 1 - is_visited[column]
                is_visited[column] = 1
                sums[column] += weight * right_values[position]
                position += stride
        for entry in range(addend_offsets[row], addend_offsets[row + 1]):
            column = addend_columns[entry]
            visited_columns[visited_count] = column
            visited_count += 1 - is_visited[column]
            is_visited[column] = 1
            sums[column] += addend_values[entry]
        masked_columns = excluded_columns[excluded_offsets[row] : excluded_offsets[row + 1]]
        for column in masked_columns:
            sums[column] = 0

        # 2. Gather the scores, and reset the accumulator.
        max_bits = 0
        for index in range(visited_count):
            column = visited_columns[index]
            scores[index] = max(sums[column] * scale[column], np.float32(0))
            sums[column] = is_visited[column] = 0
            max_bits = max(max_bits, score_bits[index])

        # 3. Find a threshold that at least k scores exceed, by a histogram below the maximum.
        histogram[:] = 0
        for index in range(visited_count):
            distance = max_bits - max(score_bits[index], 0)
            histogram[np.uint64(min(distance >> _BIN_SHIFT, _BIN_COUNT - 1))] += 1
        end_bin = cumulative_count = 0
        while end_bin < _BIN_COUNT and cumulative_count < k:
            cumulative_count += histogram[end_bin]
            end_bin += 1
        threshold = max(max_bits - (end_bin << _BIN_SHIFT), 0) if end_bin < _BIN_COUNT else 0

        # 4. Sort only those scores, by keys that pack the negated bits and the column.
        count = 0
        for index in range(visited_count):
            key = (-np.int64(score_bits[index]) << 32) + visited_columns[index]
            sort_keys[np.uint64(count)] = key
            count += score_bits[index] > threshold
        sort_keys[:count].sort()
        count = min(count, k)
        for index in range(count):
            top_columns[output_row, index] = sort_keys[index] & 0xFFFFFFFF
            score_bits[index] = -(sort_keys[index] >> 32)
            top_values[output_row, index] = scores[index]

        # 5. Fill a short row with fallback columns that are not masked, selected or padding.
        if count < k and len(fallback_columns):
            for unavailable_columns in (masked_columns, top_columns[output_row]):
                for column in unavailable_columns:
                    is_visited[column] = 1
            for column in fallback_columns[: len(masked_columns) + k]:
                if count < k and not is_visited[column]:
                    top_columns[output_row, count] = column
                    count += 1
            for unavailable_columns in (masked_columns, top_columns[output_row]):
                for column in unavailable_columns:
                    is_visited[column] = 0
            is_visited[0] = 0


def keep_largest_entries(matrix: sp.csr_array, count: int) -> sp.csr_array:
    """Return the `count` largest entries of each row, and all that tie with the last of them."""
    row_lengths = np.diff(matrix.indptr)
    thresholds = np.full(matrix.shape[0], -np.inf, np.float32)
    for row in np.flatnonzero(row_lengths > count):
        values = matrix.data[matrix.indptr[row] : matrix.indptr[row + 1]]
        thresholds[row] = np.partition(values, -count)[-count]
    keep_mask = matrix.data >= thresholds.repeat(row_lengths)
    return with_values(filter_entries(matrix, keep_mask), matrix.data[keep_mask])


def compute_product_at(
    left: sp.csr_array,
    weights: NDArray,
    right: sp.csr_array,
    columns: Tensor,
    max_row_entries: int = NO_LIMIT,
) -> Tensor:
    """Evaluate `left @ right` at the requested columns, for several sets of values of `left`.

    Args:
        left: Shape (rows, inner). Only its sparsity pattern is used.
        weights: Shape (left.nnz, channels). Each channel is one set of values of `left`.
        right: Shape (inner, all columns).
        columns: Indices of shape (rows, count), distinct in each row except for padding, and with
            a count below 65,536. The result for padding is 0.
        max_row_entries: A longer row of `right` is subsampled at a constant stride.

    Returns:
        Shape (rows, count, channels), on the device of `columns`.
    """
    sums = _accumulate_product(
        left, weights.astype("f4", copy=False), right, right.shape[1], columns, max_row_entries
    )
    return torch.from_numpy(sums).to(columns.device)


@compile_kernel
def _accumulate_product(
    left: CsrArrays,
    weights: NDArray,
    right: CsrArrays,
    column_count: int,
    columns: NDArray,
    max_row_entries: int,
) -> NDArray:
    left_offsets, left_columns, _ = left
    right_offsets, right_columns, right_values = right
    sums = np.zeros((*columns.shape, weights.shape[1]), np.float32)
    slots = np.zeros(column_count, np.uint16)  # 1 + a column's index in `columns[row]`, or 0
    matches = np.empty(column_count + 1, np.uint32)  # The entries of `right` that have a slot.
    for row in range(len(columns)):
        for slot, column in enumerate(columns[row]):
            slots[column] = slot + 1
        slots[0] = 0
        for entry in range(left_offsets[row], left_offsets[row + 1]):
            position = np.uint64(right_offsets[left_columns[entry]])
            end = np.uint64(right_offsets[left_columns[entry] + 1])
            length = np.int64(end - position)
            stride = np.uint64(1 if length <= max_row_entries else -(-length // max_row_entries))
            match_count = 0
            while position < end:  # The append is branchless, because matches are unpredictable.
                matches[np.uint64(match_count)] = position
                match_count += slots[right_columns[position]] > 0
                position += stride
            for channel in range(weights.shape[1]):
                weight = weights[entry, channel]
                for match in matches[:match_count]:
                    index = np.uint64(slots[right_columns[match]] - 1)
                    sums[row, index, channel] += weight * right_values[match]
        for column in columns[row]:
            slots[column] = 0
    return sums


def compute_dot_products_at(
    vectors: Tensor, item_vectors: Tensor, columns: Tensor, band_edges: Sequence[int] = ()
) -> Tensor:
    """Compute the dot products of each row's vectors with the vectors of its requested items.

    Args:
        vectors: Shape (rows, channels, dimension).
        item_vectors: Shape (items, dimension).
        columns: Item indices of shape (rows, count).
        band_edges: Ascending boundaries that split the dimension into bands, each of which has a
            separate dot product. The default is one band.

    Returns:
        Shape (rows, count, channels, bands).
    """
    dimension = item_vectors.shape[1]
    band_edges = band_edges or (0, dimension)
    if is_cpu_float32(item_vectors):  # The kernel gathers no rows, and is several times faster.
        return torch.from_numpy(_sum_bands(vectors, item_vectors, columns, np.array(band_edges)))
    block_size = max(1, _MAX_GATHERED_ELEMENTS // columns.shape[1] // dimension)
    bands = [slice(start, end) for start, end in pairwise(band_edges)]
    blocks = []
    for rows in make_slices(len(columns), block_size):
        left = embedding(columns[rows], item_vectors)
        right = vectors[rows].transpose(1, 2)
        blocks.append(torch.stack([left[..., band] @ right[:, band] for band in bands], 3))
    return torch.cat(blocks)


@compile_kernel
def _sum_bands(
    vectors: NDArray, item_vectors: NDArray, columns: NDArray, band_edges: NDArray
) -> NDArray:
    products = np.empty((*columns.shape, vectors.shape[1], len(band_edges) - 1), np.float32)
    for row in range(len(columns)):
        for slot, column in enumerate(columns[row]):
            for channel in range(vectors.shape[1]):
                for band in range(len(band_edges) - 1):
                    total = np.float32(0)
                    for index in range(
                        np.uint64(band_edges[band]), np.uint64(band_edges[band + 1])
                    ):
                        total += vectors[row, channel, index] * item_vectors[column, index]
                    products[row, slot, channel, band] = total
    return products

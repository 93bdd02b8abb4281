"""Products of CSR matrices with dense blocks on a CPU or GPU, and indexing by their entries."""

import os
import shutil
import sysconfig
import warnings
from collections.abc import Callable
from functools import cache, cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, override

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from recbole_spectral.data.csr import expand_row_indices, with_values
from recbole_spectral.math.dense import is_cpu_float32
from recbole_spectral.runtime.devices import CPU

_MIN_ENTRIES_FOR_BALANCING = 200_000  # A smaller product gains nothing from load balancing.
_ROW_OVERHEAD = 2  # Each row of a product takes as much additional time as this many entries.


def has_entries(matrix: sp.csr_array, rows: NDArray, columns: Tensor) -> Tensor:
    """Test whether each (rows[r], columns[r, c]) is an entry of the boolean `matrix`.

    Returns:
        A boolean tensor with the shape and the device of `columns`.
    """
    if columns.device.type == "cpu":
        is_entry = matrix[rows.repeat(columns.shape[1]), columns.numpy().ravel()]
        return torch.from_numpy(is_entry).view_as(columns)
    flat_entries = columns.new_tensor(expand_row_indices(matrix) * matrix.shape[1] + matrix.indices)
    return torch.isin(columns.new_tensor(rows)[:, None] * matrix.shape[1] + columns, flat_entries)


@cache
def _supports_triton(device: torch.device) -> bool:
    """Check for Triton, and for the Ampere GPU, C compiler and Python headers that it needs."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    compilers = os.environ.get("CC", "gcc"), "clang"
    header = Path(sysconfig.get_path("include"), "Python.h")
    return bool(find_spec("triton") and any(map(shutil.which, compilers)) and header.is_file())


class SparseMatrix:
    """A CSR matrix on a device. `matrix @ block` multiplies a dense block outside autograd.

    Attributes:
        scipy_matrix: The matrix on the host. On a CPU, the tensors share its memory.
        shape: The numbers of rows and columns.
        offsets: Its `indptr`, on the device.
        columns: Its `indices`, on the device.
        weights: Its `data` on the device, in float32 unless `dtype` is float64.
    """

    def __init__(
        self, matrix: sp.csr_array, device: torch.device = CPU, dtype: torch.dtype = torch.float32
    ) -> None:
        weights = matrix.data.astype("f8" if dtype == torch.float64 else "f4", copy=False)
        self.scipy_matrix = with_values(matrix, weights)
        self.shape: tuple[int, int] = matrix.shape
        self.offsets = torch.from_numpy(self.scipy_matrix.indptr).to(device)
        self.columns = torch.from_numpy(self.scipy_matrix.indices).to(device)
        self.weights = torch.from_numpy(self.scipy_matrix.data).to(device)
        self._balanced_offsets: dict[int, Tensor] = {}  # By thread count.

    def create_like(self, matrix: sp.csr_array) -> "SparseMatrix":
        """Wrap `matrix` with the device and the dtype of this matrix."""
        return SparseMatrix(matrix, self.weights.device, self.weights.dtype)

    @cached_property
    def T(self) -> "SparseMatrix":  # noqa: N802
        """The transpose, as a separate CSR matrix."""
        return self.create_like(self.scipy_matrix.T.tocsr())

    @cached_property
    def _triton_product(self) -> Callable[[Tensor], Tensor]:
        from recbole_spectral.math.sparse_triton import SegmentedProduct

        return SegmentedProduct(self.scipy_matrix.indptr, self.columns, self.weights)

    def _get_balanced_offsets(self, thread_count: int) -> Tensor:
        """Return `offsets`, preceded by empty rows that balance the load of the threads.

        `embedding_bag` assigns each thread an equal number of consecutive rows. Users and items are
        numbered in order of first appearance, so the first rows tend to be the longest. Empty rows
        leave fewer of those to the first thread. Paddings from 0% to 50% of the rows are compared
        in steps of 2%, and the one that minimizes the load of the busiest thread is used.
        """
        if thread_count == 1 or self.scipy_matrix.nnz < _MIN_ENTRIES_FOR_BALANCING:
            return self.offsets
        if thread_count not in self._balanced_offsets:
            paddings = np.linspace(0, self.shape[0] // 2, 26, dtype=int)[:, None]
            boundaries = (self.shape[0] + paddings) * np.arange(thread_count + 1) // thread_count
            entry_boundaries = self.scipy_matrix.indptr[(boundaries - paddings).clip(0)]
            max_loads = np.diff(entry_boundaries + _ROW_OVERHEAD * boundaries).max(1)
            padding = int(paddings[max_loads.argmin(), 0])
            self._balanced_offsets[thread_count] = pad(self.offsets, (padding, 0))
        return self._balanced_offsets[thread_count]

    def __matmul__(self, block: Tensor) -> Tensor:
        block = block.detach()
        if is_cpu_float32(block):  # `embedding_bag` is twice as fast as torch's CSR product.
            offsets = self._get_balanced_offsets(torch.get_num_threads())
            return embedding_bag(
                self.columns,
                block.contiguous(),
                offsets,
                mode="sum",
                per_sample_weights=self.weights,
                include_last_offset=True,
            )[len(offsets) - len(self.offsets) :]
        if block.dtype == torch.float32 and len(self.weights) and _supports_triton(block.device):
            return self._triton_product(block)
        return self.to_tensor() @ block

    def to_tensor(self) -> Tensor:
        """Return a sparse CSR tensor that shares the memory of this matrix."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
            return torch.sparse_csr_tensor(
                self.offsets, self.columns, self.weights, self.shape, check_invariants=False
            )


class _SparseProduct(torch.autograd.Function):
    @staticmethod
    @override
    def forward(ctx: Any, matrix: SparseMatrix, block: Tensor) -> Tensor:
        ctx.matrix = matrix
        with torch.autocast(block.device.type, enabled=False):
            return (matrix @ block).detach()

    @staticmethod
    @override
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, ctx.matrix.T @ gradient


def multiply_sparse(matrix: SparseMatrix, block: Tensor) -> Tensor:
    """Compute `matrix @ block`, differentiably in `block`."""
    return _SparseProduct.apply(matrix, block.to(matrix.weights.dtype))


class RowSelection:
    """The linear operator `matrix[rows]`, where `rows=None` selects all rows.

    On a CPU, the selected rows are copied to a smaller matrix if together they have less than a
    third of the entries. Otherwise the full product is computed and its rows are selected. A GPU
    always computes the full product, because CUDA graphs need static shapes.
    """

    def __init__(self, matrix: SparseMatrix, rows: Tensor | None) -> None:
        self.matrix = matrix
        self.rows = rows
        if rows is not None and rows.device.type == "cpu":
            entry_count = int((matrix.offsets[rows + 1] - matrix.offsets[rows]).sum())
            if 3 * entry_count < matrix.scipy_matrix.nnz:
                self.matrix = matrix.create_like(matrix.scipy_matrix[rows.numpy()])
                self.rows = None

    def multiply(self, block: Tensor) -> Tensor:
        """Compute `matrix[rows] @ block`."""
        return select_rows(self.matrix @ block, self.rows)

    def multiply_transposed(self, block: Tensor) -> Tensor:
        """Compute `matrix[rows].T @ block`."""
        if self.rows is not None:
            zeros = block.new_zeros(self.matrix.shape[0], block.shape[1])
            block = add_to_rows(zeros, self.rows, block)
        return self.matrix.T @ block


def select_rows(tensor: Tensor, rows: Tensor | None) -> Tensor:
    """Return `tensor[rows]`, or `tensor` itself if `rows` is None."""
    return tensor if rows is None else tensor.index_select(0, rows)


def add_to_rows(tensor: Tensor, rows: Tensor | None, values: Tensor) -> Tensor:
    """Accumulate `values` into `tensor[rows]` in place. This is the adjoint of `select_rows`."""
    return tensor.add_(values) if rows is None else tensor.index_add_(0, rows, values)


def get_transposed_indices(histories: sp.csr_array, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the item and the user of each entry, as an index into an (items, users) block."""
    items = torch.from_numpy(histories.indices).long()
    return items.to(device), torch.from_numpy(expand_row_indices(histories)).to(device)


def add_sparse(scores: Tensor, matrix: sp.csr_array) -> Tensor:
    """Add `matrix` to the dense `scores` of the same shape in place, and return them."""
    items, users = get_transposed_indices(matrix, scores.device)
    scores[users, items] += scores.new_tensor(matrix.data)
    return scores

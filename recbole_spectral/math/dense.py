"""Dense matrix products outside autograd, on the fastest available float32 kernel.

`torch.mm` calls MKL, which has half of oneDNN's throughput on AMD processors. Large float32
products on an x86 CPU therefore call oneDNN directly.
"""

import platform
from dataclasses import dataclass
from functools import cached_property
from typing import override

import torch
from torch import Tensor

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
_MIN_ONEDNN_MULTIPLY_ADDS = 1 << 24  # A smaller product does not repay oneDNN's call overhead.
# Some oneDNN kernels sum the inner dimension in one float32 accumulator, so their relative error
# grows with its size: 1.7e-5 at 30,000. MKL sums in blocks and stays below 1e-6.
_MAX_ONEDNN_INNER_SIZE = 2048


def is_cpu_float32(tensor: Tensor) -> bool:
    """Return whether the specialized CPU kernels support `tensor`."""
    return tensor.device.type == "cpu" and tensor.dtype == torch.float32


def _should_use_onednn(row_count: int, right: Tensor) -> bool:
    is_large = row_count * right.numel() >= _MIN_ONEDNN_MULTIPLY_ADDS
    return _HAS_ONEDNN and is_large and is_cpu_float32(right)


def _multiply_with_onednn(left: Tensor, weight: Tensor) -> Tensor:
    """Compute `left @ weight.T` as a linear layer without bias or activation."""
    return torch.ops.mkldnn._linear_pointwise(left, weight, None, "none", [], "")


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Compute `left @ right`, accurately for any inner size. `left` should be contiguous."""
    if len(right) > _MAX_ONEDNN_INNER_SIZE or not _should_use_onednn(len(left), right):
        return left @ right
    return _multiply_with_onednn(left, right.T if right.is_contiguous() else right.T.contiguous())


@dataclass(eq=False)
class DotProducts:
    """The function `batch @ matrix.T`, which converts `matrix` to oneDNN's layout only once.

    Attributes:
        matrix: Shape (vectors, dimension).
        batch_size: The typical number of rows in a batch, for which the layout is optimized.
    """

    matrix: Tensor
    batch_size: int

    @override
    def __reduce__(self) -> tuple[type, tuple[Tensor, int]]:
        # A tensor in oneDNN's layout cannot be pickled.
        return DotProducts, (self.matrix, self.batch_size)

    @cached_property
    def _packed_matrix(self) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(self.matrix.contiguous(), self.batch_size)

    def __call__(self, batch: Tensor) -> Tensor:
        """Map a (rows, dimension) batch to its (rows, vectors) dot products."""
        if _should_use_onednn(self.batch_size, self.matrix):
            return _multiply_with_onednn(batch, self._packed_matrix)
        return batch @ self.matrix.T

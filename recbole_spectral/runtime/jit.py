"""Compile loops with numba, where vectorized torch code would need large dense temporaries."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray
from torch import Tensor

CsrArrays = tuple[NDArray, NDArray, NDArray]  # A kernel's view of a matrix: indptr, indices, data.


def _convert_argument(value: Any) -> object:
    """Convert a tensor, an array or a CSR matrix to contiguous float32 or uint32 arrays."""
    if sp.issparse(value):
        arrays = value.indptr, value.indices, value.data.astype(np.float32, copy=False)
        return tuple(map(_convert_argument, arrays))
    if isinstance(value, Tensor):
        value = value.detach().cpu().numpy()
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.kind == "f":
        return np.ascontiguousarray(value, np.float32)
    # Integers become unsigned, because numba checks at every access if a signed index is negative.
    return np.ascontiguousarray(value, np.int32).view(np.uint32)


def compile_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function so that numba compiles it at the first call, and caches it on disk.

    The kernel runs on the host without the GIL. It receives tensors and arrays as contiguous
    float32 or uint32 arrays, and CSR matrices as `CsrArrays`, so it is compiled for one signature.
    An output argument must be a contiguous float32 or int32 array. Any other array is copied, so
    the caller would not see what the kernel writes.
    """

    @cache
    def get_dispatcher() -> Callable[..., Any]:
        import numba

        options: Any = {"nogil": True, "fastmath": {"reassoc", "contract"}, "error_model": "numpy"}
        try:
            return numba.njit(function, cache=True, **options)
        except RuntimeError:  # No cache directory is writable.
            return numba.njit(function, **options)

    return wraps(function)(lambda *arguments: get_dispatcher()(*map(_convert_argument, arguments)))

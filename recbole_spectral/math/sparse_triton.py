"""The product of a CSR matrix and a dense block as a Triton kernel. Import it only on a GPU.

With one warp per row, the row of a popular item would delay the entire launch. Rows are therefore
split into segments of bounded length, with one warp each. The segments of a long row write partial
sums to extra rows of the output, which a second launch adds. No sum is atomic, so the result is
deterministic.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

_ENTRIES_PER_SEGMENT = 64
_ENTRIES_PER_LOAD = 16
_FEATURES_PER_LOAD = 64  # Columns of the dense block.


class _Segments(NamedTuple):
    """The leading arguments of the kernel: a CSR matrix with one row per segment.

    Attributes:
        offsets: Segment s contains the entries `offsets[s]:offsets[s + 1]`.
        output_rows: By segment, the row that receives its sum.
        columns: By entry, the row of the dense block.
        weights: By entry, its value.
    """

    offsets: Tensor
    output_rows: Tensor
    columns: Tensor
    weights: Tensor


# One program sums one segment for one range of features. `width` is the number of features.
@triton.jit
def _sum_segments(  # type: ignore[no-untyped-def]
    offsets, output_rows, columns, weights, block, output, width,  # noqa: ANN001
    entries_per_load: tl.constexpr, features_per_load: tl.constexpr,
) -> None:  # fmt: skip
    segment = tl.program_id(0)
    features = tl.program_id(1) * features_per_load + tl.arange(0, features_per_load)
    end = tl.load(offsets + segment + 1)
    sums = tl.zeros((entries_per_load, features_per_load), tl.float32)
    for start in range(tl.load(offsets + segment), end, entries_per_load):
        entries = start + tl.arange(0, entries_per_load)
        rows = tl.load(columns + entries, entries < end, 0).to(tl.int64)
        in_bounds = (entries < end)[:, None] & (features < width)[None, :]
        values = tl.load(block + rows[:, None] * width + features[None, :], in_bounds, 0.0)
        sums += tl.load(weights + entries, entries < end, 0.0)[:, None] * values
    output_row = tl.load(output_rows + segment).to(tl.int64)
    tl.store(output + output_row * width + features, tl.sum(sums, 0), features < width)


def _launch_kernel(segments: _Segments, block: Tensor, output: Tensor) -> None:
    width = output.shape[1]
    grid = len(segments.output_rows), -(-width // _FEATURES_PER_LOAD)
    _sum_segments[grid](
        *segments, block, output, width, _ENTRIES_PER_LOAD, _FEATURES_PER_LOAD, num_warps=1
    )


class SegmentedProduct:
    """The function `matrix @ block` for a float32 CSR matrix on a GPU.

    Args:
        offsets: The matrix's `indptr`, on the host.
        columns: Its `indices`, on the GPU.
        weights: Its `data`, on the GPU.
    """

    def __init__(self, offsets: NDArray, columns: Tensor, weights: Tensor) -> None:
        # An empty row has one segment, which writes its zeros.
        segment_counts = np.maximum(1, -(-np.diff(offsets) // _ENTRIES_PER_SEGMENT))
        self.row_count = len(segment_counts)
        rows = np.repeat(np.arange(self.row_count), segment_counts)  # By segment.
        indices_in_row = np.arange(len(rows)) - (segment_counts.cumsum() - segment_counts)[rows]
        starts = offsets[rows] + _ENTRIES_PER_SEGMENT * indices_in_row
        # By segment: whether its row has other segments, so that it computes only a partial sum.
        has_partial_sum = segment_counts[rows] > 1
        self.extra_row_count = int(has_partial_sum.sum())
        extra_rows = self.row_count + np.arange(self.extra_row_count)
        rows[has_partial_sum] = extra_rows
        self.segments = _Segments(
            columns.new_tensor(np.append(starts, offsets[-1])),
            columns.new_tensor(rows),
            columns,
            weights,
        )
        long_rows = np.flatnonzero(segment_counts > 1)
        self.reduction = _Segments(
            columns.new_tensor(np.append(0, segment_counts[long_rows].cumsum())),
            columns.new_tensor(long_rows),
            columns.new_tensor(extra_rows),
            weights.new_ones(self.extra_row_count),
        )

    def __call__(self, block: Tensor) -> Tensor:
        """Map a (columns, width) block to the (rows, width) product."""
        output = block.new_empty(self.row_count + self.extra_row_count, block.shape[1])
        with torch.cuda.device(block.device):
            _launch_kernel(self.segments, block.contiguous(), output)
            if self.extra_row_count:
                _launch_kernel(self.reduction, output, output)
        return output[: self.row_count].detach()

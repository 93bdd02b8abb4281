"""Select the top-K items of dense score matrices. Ties break by ascending item ID.

`_select_by_lanes` and `_select_by_blocks` both partition a row into groups of items: a lane is
every n-th item, and a block is a range of consecutive items. The top K scores are all in the
groups whose maximum is at least the K-th largest group maximum. Computing the maxima is one
vectorized pass, after which only about K groups are read again.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from recbole_spectral.errors import SpectralError
from recbole_spectral.math.dense import is_cpu_float32

PADDING = 0  # The ID of no item. It fills the rows that have fewer than K candidates.
_BLOCK_SIZE = 64  # Consecutive items per group in `_select_by_blocks`.
# In a matrix with fewer scores, a row index, an item ID and a float32 score fit in one int64.
_MAX_PACKED_SCORES = 1 << 30


class RankedItems(NamedTuple):
    """Each user's items in rank order, and their scores. Both have shape (users, K)."""

    scores: Tensor
    items: Tensor


def select_top_k(scores: Tensor, k: int) -> RankedItems:
    """Return the `k` highest of each row of (users, items) `scores`, in descending order.

    A masked item has the score -inf. It is returned as PADDING.

    Raises:
        SpectralError: A score is NaN or +inf.
    """
    row_count, item_count = scores.shape
    k = min(k, item_count)
    # Lanes skip too little of a short row, and their fixed cost exceeds the gain for a single row.
    is_large = item_count > max(8 * k, 128) and row_count > 1
    if is_cpu_float32(scores) and is_large and scores.numel() < _MAX_PACKED_SCORES:
        return _select_by_lanes(scores.detach().contiguous(), k)
    # `topk` breaks ties arbitrarily. One extra score reveals a tie for rank k.
    values, items = _select_by_blocks(scores, min(k + 1, item_count), stable=False)
    is_final = (values.diff() < 0).all(1) & (values.abs().amax(1) < math.inf)
    values = values[:, :k]
    items = items[:, :k]
    if is_final.all():
        return RankedItems(values, items)
    # Only rows with a tie or a masked item need the slower stable sort. NaN and +inf rank first.
    require_finite(values[:, 0].clamp_min(0))
    rows = (~is_final).nonzero().squeeze(1)
    items[rows] = _select_by_blocks(scores.index_select(0, rows), k, stable=True).items
    return RankedItems(values, items.masked_fill(values == -math.inf, PADDING))


def require_finite(scores: Tensor) -> None:
    """Raise a SpectralError if any of `scores` is NaN or infinite."""
    if not scores.isfinite().all():
        raise SpectralError(
            "the model returned a NaN or infinite score, so no metric is computed; "
            "if training diverged, lower learning_rate"
        )


def _select_by_lanes(scores: Tensor, k: int) -> RankedItems:
    """Select from contiguous float32 CPU scores, with one sort of all rows' candidates.

    Each candidate is packed into an int64 key: its row, then its score in descending order, then
    its item. Sorting the keys orders the rows and breaks ties, faster than a stable argsort.
    """
    row_count, item_count = scores.shape
    rows, items, values = _find_lane_candidates(scores, k)
    bits = (values + np.float32(0)).view(np.int32).astype(np.int64)  # The sum turns -0 into +0.
    # Map the sign-magnitude bits to a 32-bit unsigned integer that decreases with the score.
    score_keys = np.where(bits < 0, bits + (1 << 32), (1 << 31) - 1 - bits)
    item_bits = item_count.bit_length()
    padding_key = (1 << 63) - (1 << item_bits)  # It sorts last, and its item is PADDING.
    keys = np.sort(np.append((rows << 32 | score_keys) << item_bits | items, padding_key))
    row_offsets = rows.searchsorted(np.arange(row_count + 1))
    positions = row_offsets[:-1, None] + np.arange(k)
    is_filled = positions < row_offsets[1:, None]
    items = keys[np.where(is_filled, positions, -1)] & ((1 << item_bits) - 1)
    values = np.where(is_filled, np.take_along_axis(scores.numpy(), items, 1), -np.inf)
    return RankedItems(torch.from_numpy(values), torch.from_numpy(items))


def _find_lane_candidates(scores: Tensor, k: int) -> tuple[NDArray, NDArray, NDArray]:
    """Return the ascending rows, the items and the scores of a superset of the unmasked top `k`.

    The groups are lanes: item i is in lane i % lane_count. Their maxima are then elementwise
    maxima of contiguous runs, which vectorize without horizontal reductions. The lane count,
    about 1.6 sqrt(k * items), balances partitioning the maxima against reading k lanes again.
    """
    array = scores.numpy()
    item_count = scores.shape[1]
    lane_count = 32 * math.ceil((k * item_count) ** 0.5 / 20)
    lane_length, remainder = divmod(item_count, lane_count)  # `remainder` lanes are 1 longer.
    tail_start = item_count - remainder
    maxima = scores[:, :tail_start].unflatten(1, (lane_length, lane_count)).amax(1).numpy()
    np.maximum(maxima[:, :remainder], array[:, tail_start:], out=maxima[:, :remainder])
    if not maxima.max(initial=0) < math.inf:
        require_finite(scores.clamp_min(0))
    # The threshold is finite, so that no masked item reaches it.
    thresholds = np.partition(maxima, -k)[:, -k, None].clip(np.finfo(np.float32).min)
    rows, lanes = np.divmod(np.flatnonzero(maxima >= thresholds), lane_count)
    lane_scores = array.take(
        (rows * item_count + lanes)[:, None] + np.arange(0, item_count, lane_count), mode="clip"
    )
    if remainder:  # The last element of a shorter lane was read from beyond its row.
        lane_scores[lanes >= remainder, -1] = -np.inf
    candidates = np.flatnonzero(lane_scores >= thresholds[rows])
    indices, depths = np.divmod(candidates, lane_scores.shape[1])
    return rows[indices], lanes[indices] + depths * lane_count, lane_scores.take(candidates)


def _select_by_blocks(scores: Tensor, k: int, stable: bool) -> RankedItems:
    """Select on any device, from the `k` blocks with the largest maxima and the partial block."""
    row_count, item_count = scores.shape
    block_count = item_count // _BLOCK_SIZE
    if block_count < 2 * k or (row_count == 1 and not stable):
        return _select_directly(scores, k, stable)
    tail_start = block_count * _BLOCK_SIZE
    blocks = scores[:, :tail_start].unflatten(1, (block_count, _BLOCK_SIZE))
    # In ascending order, so that a stable selection still breaks ties by item ID.
    block_ids = _select_directly(blocks.amax(2), k, stable).items.sort().values
    candidates = blocks.gather(1, block_ids[:, :, None].expand(-1, -1, _BLOCK_SIZE)).flatten(1)
    values, indices = _select_directly(
        torch.cat([candidates, scores[:, tail_start:]], 1), k, stable
    )
    block_ids = pad(block_ids, (0, 1), value=block_count)
    items = block_ids.gather(1, indices // _BLOCK_SIZE) * _BLOCK_SIZE + indices % _BLOCK_SIZE
    return RankedItems(values, items)


def _select_directly(scores: Tensor, k: int, stable: bool) -> RankedItems:
    if not stable:
        return RankedItems(*scores.topk(k))
    values, indices = scores.sort(descending=True, stable=True)
    return RankedItems(values[:, :k], indices[:, :k])

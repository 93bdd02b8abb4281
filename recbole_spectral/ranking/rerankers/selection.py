"""Select the K items of a list, for novelty and under category caps.

Each of a user's top max(300, 3K) candidates has the utility

    (rank + 3)^-0.8 + weight * novelty(item),

where ranks start at 1. The first term is the rank utility. It depends only on the rank, so a weight
means the same for models whose scores have different scales. Items are selected by descending
utility, and an item that would exceed a cap is skipped. If that leaves the list short, it is filled
from the later candidates in their order, and if all candidates leave it short, by `packing`.
"""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray
from torch import Tensor

from recbole_spectral.data.item_features import CategoryCaps
from recbole_spectral.ranking.rerankers.packing import solve_packing
from recbole_spectral.ranking.top_k import PADDING
from recbole_spectral.runtime.jit import CsrArrays, compile_kernel

# The rank utility is (rank + _RANK_OFFSET)^-_RANK_EXPONENT. The exponent sets how fast it decays,
# and the offset flattens the decay over the first ranks.
_RANK_OFFSET = 3
_RANK_EXPONENT = 0.8
_NO_CAPS = CategoryCaps(sp.csr_array((0, 0), dtype="f4"), np.zeros(0, int))


def count_utility_candidates(k: int) -> int:
    """Return the number of a user's candidates that have a utility."""
    return max(300, 3 * k)


def compute_rank_utility(count: int) -> NDArray:
    """Return the rank utility of the first `count` candidates."""
    return (np.arange(1, count + 1) + _RANK_OFFSET) ** -_RANK_EXPONENT


def compute_item_novelty(
    user_degrees: NDArray, item_degrees: NDArray, dtype: type = np.float32
) -> NDArray:
    """Return each item's novelty, -log2(max(d_i, 1) / |U|) / log2 |U|, as in the metric Nov.

    d_i is the degree of item i, and |U| is the number of users with a positive degree. With a
    single user, every item has novelty 1.
    """
    user_count = max(int(np.count_nonzero(user_degrees)), 2)
    return (1 - np.log2(np.maximum(item_degrees, 1)) / np.log2(user_count)).astype(dtype)


@dataclass(frozen=True)
class UtilitySelector:
    """A `Reranker` that selects items, and leaves them in the order of their scores.

    Attributes:
        weight: The value of the config key `novelty_price`.
        item_novelty: The result of `compute_item_novelty`.
        caps: The limits on the items of one category.
    """

    weight: float
    item_novelty: NDArray[np.float32]
    caps: CategoryCaps | None = None

    def count_candidates(self, k: int) -> int:
        """Return the number of candidates from which `k` items are selected."""
        return count_utility_candidates(k) if self.weight or self.caps else k

    def rerank(self, items: Tensor, k: int) -> Tensor:
        """Return ascending columns of `items`, followed by -1 for each empty slot."""
        columns = np.full((len(items), k), -1, np.int32)
        rank_utility = compute_rank_utility(min(items.shape[1], count_utility_candidates(k)))
        weight = np.float32(self.weight)
        _select_columns(
            items, self.item_novelty, rank_utility, weight, *self.caps or _NO_CAPS, columns
        )
        if self.caps:
            self._fill_short_lists(items.cpu().numpy(), columns, self.caps)
        return torch.from_numpy(columns).to(items.device).long()

    def _fill_short_lists(self, items: NDArray, columns: NDArray, caps: CategoryCaps) -> None:
        """Replace the rows of `columns` that are short although they have no further candidate."""
        k = columns.shape[1]
        is_exhaustive = (items.shape[1] >= len(self.item_novelty)) | (items[:, -1] == PADDING)
        has_k_candidates = items[:, k - 1] != PADDING
        for row in np.flatnonzero((columns[:, -1] < 0) & is_exhaustive & has_k_candidates):
            candidates = items[row][items[row] != PADDING]
            utility = compute_rank_utility(len(candidates))
            top = slice(count_utility_candidates(k))
            utility[top] += self.weight * self.item_novelty[candidates[top]]
            solution = solve_packing(candidates, utility, columns[row][columns[row] >= 0], caps, k)
            if solution is not None:
                columns[row] = solution


@compile_kernel
def _select_columns(  # noqa: C901, RUF100
    items: NDArray,
    item_novelty: NDArray,
    rank_utility: NDArray,
    weight: float,
    categories: CsrArrays,
    limits: NDArray,
    columns: NDArray,
) -> None:
    offsets, category_indices, _ = categories
    k = columns.shape[1]
    utility = np.empty(len(rank_utility), np.float32)
    # Positive floats have the same order as their bits, and an integer maximum is vectorized.
    utility_bits = utility.view(np.int32)
    counts = np.zeros(len(limits), np.uint32)
    for user in range(len(items)):
        row = items[user]
        item_count = len(row)
        while item_count and not row[item_count - 1]:  # PADDING is 0, and only ends a row.
            item_count -= 1
        utility_count = min(item_count, len(utility)) if weight else 0
        for column in range(utility_count):
            utility[column] = rank_utility[column] + weight * item_novelty[row[column]]
        selected_count = 0
        for step in range(item_count):
            column = step
            if step < utility_count:
                best_bits = np.int32(0)
                for index in range(utility_count):
                    best_bits = max(best_bits, utility_bits[index])
                column = 0
                while utility_bits[column] != best_bits:
                    column += 1
                utility_bits[column] = 0
            is_allowed = True
            if len(limits):
                item_categories = category_indices[offsets[row[column]] : offsets[row[column] + 1]]
                for category in item_categories:
                    is_allowed &= counts[category] < limits[category]
                for category in item_categories:
                    counts[category] += is_allowed
            if is_allowed:
                slot = selected_count
                while slot and columns[user, slot - 1] > column:
                    columns[user, slot] = columns[user, slot - 1]
                    slot -= 1
                columns[user, slot] = column
                selected_count += 1
                if selected_count == k:
                    break
        if len(limits):
            for column in columns[user, :selected_count]:
                for entry in range(offsets[row[column]], offsets[row[column] + 1]):
                    counts[category_indices[entry]] = 0

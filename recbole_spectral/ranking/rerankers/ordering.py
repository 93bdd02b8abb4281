"""Order the selected items of a list, to limit its PRU.

Novel items have low scores, so in the order of the scores they end the list, which raises PRU. The
items are instead ordered by

    rank utility + order weight * (rank of the item's novelty within the list) / K

The order weight is either the same for all users, which loses the least accuracy for a mean PRU, or
"auto". Each user then gets the smallest one, found by bisection, at which the list's PRU is at most
that of the user's base list, which is the list without novelty reranking. That needs no
calibration. The order has no effect on Recall or Nov.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from recbole_spectral.ranking.rerankers.base import Reranker
from recbole_spectral.ranking.rerankers.selection import compute_rank_utility
from recbole_spectral.runtime.jit import compile_kernel

type OrderWeight = float | Literal["auto"]

_BISECTION_STEPS = 7
_MIN_ORDER_WEIGHT = 1e-3
_MAX_ORDER_WEIGHT_PER_ITEM = 0.7  # At K times this value, the order depends on the novelty alone.


@dataclass(frozen=True)
class PruOrderReranker:
    """A `Reranker` that orders the items which another one has selected.

    Attributes:
        selector: Selects the items.
        base_selector: Selects the base list.
        item_degrees: The degree of each item.
        order_weight: A positive number, or "auto".
    """

    selector: Reranker
    base_selector: Reranker
    item_degrees: NDArray
    order_weight: OrderWeight

    def count_candidates(self, k: int) -> int:
        """Return the number of candidates that the selector needs."""
        return self.selector.count_candidates(k)

    def rerank(self, items: Tensor, k: int) -> Tensor:
        """Return the selector's columns in their new order, with empty slots last."""
        columns = self.selector.rerank(items, k).int().cpu().numpy()
        rank_utility = compute_rank_utility(items.shape[1])
        if self.order_weight == "auto":
            base_columns = self.base_selector.rerank(items, k)
            _order_columns(items, self.item_degrees, rank_utility, base_columns, 0.0, columns)
        else:
            weight = float(self.order_weight)
            _order_columns(items, self.item_degrees, rank_utility, columns, weight, columns)
        return torch.from_numpy(columns).to(items.device).long()


@compile_kernel
def _order_columns(  # noqa: C901, RUF100
    items: NDArray,
    degrees: NDArray,
    rank_utility: NDArray,
    base_columns: NDArray,
    fixed_weight: float,
    columns: NDArray,
) -> None:
    """Reorder each row of `columns` in place, by `fixed_weight` or, if it is 0, for the base PRU.

    Ranks are counted, which vectorizes better than a sort.
    """
    k = columns.shape[1]
    values = np.empty(k, np.float32)
    popularity_ranks = np.empty(k, np.float32)  # Centered, and averaged over ties.
    utility = np.empty(k, np.float32)
    positions = np.empty(k, np.int32)
    original_columns = np.empty(k, np.uint32)

    def gather_degrees(row: NDArray, row_columns: NDArray) -> int:
        """Copy the degrees of a list into `values`, and return its length."""
        count = 0
        # The -1 of an empty slot has become the largest unsigned integer.
        while count < k and row_columns[count] < len(row):
            values[count] = degrees[row[row_columns[count]]]
            count += 1
        return count

    def rank_popularity(count: int) -> float:
        """Rank the degrees in `values`, and return the denominator of Spearman's correlation."""
        square_sum = 0.0
        for index in range(count):
            difference = np.int32(0)
            for other in range(count):
                is_greater = np.int32(values[index] > values[other])
                difference = np.int32(
                    difference + is_greater - np.int32(values[index] < values[other])
                )
            popularity_ranks[index] = difference / 2
            square_sum += difference * difference / 4
        return np.sqrt(square_sum * count * (count * count - 1) / 12)

    def compute_order(count: int, order_weight: float) -> float:
        """Fill `positions`, and return the numerator of PRU."""
        for index in range(count):
            values[index] = utility[index] - order_weight / count * popularity_ranks[index]
        numerator = 0.0
        for index in range(count):
            position = np.int32(0)
            for other in range(count):
                is_tie = (values[other] == values[index]) & (other < index)
                position = np.int32(position + np.int32((values[other] > values[index]) | is_tie))
            positions[index] = position
            numerator -= position * popularity_ranks[index]
        return numerator

    def compute_pru(count: int) -> float:
        """Return the PRU of the list whose degrees are in `values`, or 0 if it is undefined."""
        denominator = rank_popularity(count)
        pru = 0.0
        for index in range(count if denominator else 0):
            pru -= index * popularity_ranks[index] / denominator
        return pru

    def search_weight(count: int, max_numerator: float) -> float:
        """Return about the smallest order weight whose PRU has at most this numerator."""
        if compute_order(count, 0.0) <= max_numerator:
            return 0.0
        low = _MIN_ORDER_WEIGHT
        high = _MAX_ORDER_WEIGHT_PER_ITEM * count
        for _ in range(_BISECTION_STEPS):
            order_weight = np.sqrt(low * high)
            if compute_order(count, order_weight) <= max_numerator:
                high = order_weight
            else:
                low = order_weight
        return high

    for user in range(len(items)):
        base_pru = 0.0
        if not fixed_weight:
            base_pru = compute_pru(gather_degrees(items[user], base_columns[user]))
        count = gather_degrees(items[user], columns[user])
        for index in range(count):
            original_columns[index] = columns[user, index]
            utility[index] = rank_utility[columns[user, index]]
        max_numerator = (base_pru + 1e-6) * rank_popularity(count)
        compute_order(count, fixed_weight if fixed_weight else search_weight(count, max_numerator))
        for index in range(count):
            columns[user, positions[index]] = original_columns[index]

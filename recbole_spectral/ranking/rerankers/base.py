"""The interface of a reranker."""

from typing import Protocol

from torch import Tensor


class Reranker(Protocol):
    """Derives each user's list from that user's highest-scoring candidates."""

    def count_candidates(self, k: int) -> int:
        """Return the number of candidates per user that `rerank` needs."""

    def rerank(self, items: Tensor, k: int) -> Tensor:
        """Return (users, k) column indices of `items`, in the order of each list.

        Each row of `items` is in descending order of score, and can end with PADDING. A list with
        fewer than `k` items ends with -1. The caller may then pass more candidates of that user.
        """


def gather_columns(values: Tensor, columns: Tensor, fill_value: float) -> Tensor:
    """Return `values` at the result of `Reranker.rerank`, with `fill_value` in empty slots."""
    return values.gather(1, columns.clamp_min(0)).masked_fill_(columns < 0, fill_value)

"""The specification of a top-K list."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from numpy.typing import NDArray
from torch import Tensor

from recbole_spectral.ranking.rerankers.base import Reranker, gather_columns
from recbole_spectral.ranking.scorer import UserRows
from recbole_spectral.ranking.top_k import PADDING, RankedItems, select_top_k

# Returns a number of top items, from the scores of all items, for some rows of a batch.
ItemRanker = Callable[[NDArray, int], RankedItems]
_DEPTH_FACTOR = 8  # Each attempt to fill a short list has this many times more candidates.


@dataclass(frozen=True, eq=False)
class TopKRequest:
    """How to derive a top-K list from a user's scores.

    Attributes:
        k: The length of the list.
        item_scale: By item, a positive factor on the scores.
        reranker: Without one, the list contains the `k` items with the highest scaled scores.
        min_candidates: A user whose shortlist has fewer unmasked items than this is scored on all
            items instead. The default is `k`.
    """

    k: int
    item_scale: Tensor | None = None
    reranker: Reranker | None = None
    min_candidates: int | None = None

    @property
    def candidate_count(self) -> int:
        """The number of candidates that `select_items` needs."""
        return self.reranker.count_candidates(self.k) if self.reranker else self.k

    def select_items(self, candidates: RankedItems, rank_all_items: ItemRanker) -> RankedItems:
        """Return the list, from candidates that are sorted by their scaled scores.

        Args:
            candidates: At least `candidate_count` per user, if there are as many items.
            rank_all_items: Provides more candidates for the lists that the reranker leaves short.
        """
        k = min(self.k, candidates.items.shape[1])
        if not self.reranker:
            return RankedItems(candidates.scores[:, :k], candidates.items[:, :k])
        lists = self._rerank(candidates, k)
        # A list that is as long as its candidates has not skipped any.
        lengths = (lists.items != PADDING).sum(1)
        rows = ((lengths < k) & (lengths < (candidates.items != PADDING).sum(1))).nonzero()[:, 0]
        count = candidates.items.shape[1]
        while len(rows):
            count *= _DEPTH_FACTOR
            deeper_candidates = rank_all_items(rows.cpu().numpy(), count)
            filled_lists = self._rerank(deeper_candidates, k)
            lists.scores[rows] = filled_lists.scores
            lists.items[rows] = filled_lists.items
            items = deeper_candidates.items
            has_more_items = (items[:, -1] != PADDING) & (items.shape[1] == count)
            rows = rows[has_more_items & (filled_lists.items[:, -1] == PADDING)]
        return lists

    def _rerank(self, candidates: RankedItems, k: int) -> RankedItems:
        assert self.reranker
        columns = self.reranker.rerank(candidates.items, k)
        return RankedItems(
            gather_columns(candidates.scores, columns, -math.inf),
            gather_columns(candidates.items, columns, PADDING),
        )


def select_scaled_top_k(scores: Tensor, scale: Tensor | None, k: int) -> RankedItems:
    """Return the top `k` of `scores` times the item `scale`, without changing `scores`."""
    return select_top_k(scores if scale is None else scores * scale.to(scores), k)


def rank_scores(scores: Tensor, requests: Sequence[TopKRequest]) -> list[RankedItems]:
    """Return the list of each request from masked (users, items) scores, which stay unchanged."""

    def rank_all_items(scale: Tensor | None, rows: UserRows, count: int) -> RankedItems:
        return select_scaled_top_k(scores[rows], scale, count)

    count = max(request.candidate_count for request in requests)
    candidates = {
        key: rank_all_items(scale, slice(None), count)
        for key, scale in get_distinct_scales(requests).items()
    }
    return [
        request.select_items(
            candidates[id(request.item_scale)], partial(rank_all_items, request.item_scale)
        )
        for request in requests
    ]


def get_distinct_scales(requests: Sequence[TopKRequest]) -> dict[int, Tensor | None]:
    """Return the item scales by their `id`. Requests with the same scale share candidates."""
    return {id(request.item_scale): request.item_scale for request in requests}

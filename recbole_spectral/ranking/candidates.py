"""Generate the highest-scoring unmasked items of a batch of users."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from recbole_spectral.ranking.mask import Mask
from recbole_spectral.ranking.request import select_scaled_top_k
from recbole_spectral.ranking.scorer import Scorer, UserRows, compute_batch_size
from recbole_spectral.ranking.top_k import PADDING, RankedItems, select_top_k
from recbole_spectral.runtime.threads import make_slices

ScoreCallback = Callable[[UserRows, Tensor], None]  # Receives a batch and its masked scores.


@dataclass(frozen=True)
class CandidateGenerator:
    """Scores a batch once, and selects its candidates under each of several item scales.

    If the scorer can create a `Shortlist`, which is a subset of each user's items, the candidates
    are selected from it. Otherwise all items are scored.

    Attributes:
        scorer: Scores the users of `mask`, in the same order.
        mask: The items that must not be candidates.
        device: The device of `item_scales` and of the candidates.
        item_scales: Each element is an (items,) tensor of positive multipliers of the scores, or
            None for the unscaled scores.
        count: The number of candidates per user, at most the number of items.
        min_count: The number of unmasked items that a user's shortlist must have. A user with
            fewer is scored on all items.
        on_scores: Called with the masked scores of each batch, multiplied by the last item scale.
            It needs the scores of all items, so the scorer's shortlist is then not used.
    """

    scorer: Scorer
    mask: Mask
    device: torch.device
    item_scales: Sequence[Tensor | None]
    count: int
    min_count: int
    on_scores: ScoreCallback | None = None

    @property
    def batch_size(self) -> int:
        """The number of users per call of `generate_candidates`."""
        if self.scorer.create_shortlist and not self.on_scores:
            return self.scorer.batch_size
        return min(self.scorer.batch_size, compute_batch_size(self.mask.item_count, self.device))

    def generate_candidates(self, rows: slice) -> list[RankedItems]:
        """Return the candidates of the users in `rows`, for each item scale."""
        if not self.scorer.create_shortlist or self.on_scores:
            return self._rank_all_items(rows)
        shortlist = self.scorer.create_shortlist(rows)
        mask = self.mask[rows]
        padding = (0, max(0, self.count - shortlist.items.shape[1]))
        items = pad(shortlist.items, padding)
        is_masked = mask.is_masked(items)
        scores = pad(shortlist.scores, padding).masked_fill(is_masked, -math.inf)
        rankings = [self._rank_shortlist(scores, items, scale) for scale in self.item_scales]

        # A user is scored on all items if the shortlist has too few unmasked items, or if it omits
        # an item that may score higher and is not excluded.
        has_too_few = ((~is_masked).sum(1) < self.min_count).cpu().numpy()
        omits_candidates = np.diff((shortlist.omitted > mask.excluded[mask.rows]).indptr) > 0
        incomplete_rows = np.flatnonzero(has_too_few | omits_candidates)
        dense_batch_size = compute_batch_size(self.mask.item_count, self.device)
        for batch in make_slices(len(incomplete_rows), dense_batch_size):
            indices = incomplete_rows[batch]
            exact_rankings = self._rank_all_items(rows.start + indices)
            for ranking, exact in zip(rankings, exact_rankings, strict=True):
                ranking.scores[indices] = exact.scores
                ranking.items[indices] = exact.items
        return rankings

    def _rank_shortlist(self, scores: Tensor, items: Tensor, scale: Tensor | None) -> RankedItems:
        if scale is not None:
            scores = scores * scale[items]
        top_scores, indices = select_top_k(scores, self.count)
        top_items = items.gather(1, indices).masked_fill_(top_scores == -math.inf, PADDING)
        return RankedItems(top_scores, top_items)

    def rank_rows(
        self, batch: slice, scale: Tensor | None, rows: NDArray, count: int
    ) -> RankedItems:
        """Return the top `count` of all items, for the users at `rows` of `batch`."""
        rankings = []
        for part in make_slices(len(rows), compute_batch_size(self.mask.item_count, self.device)):
            scores = self._compute_masked_scores(batch.start + rows[part])
            rankings.append(select_scaled_top_k(scores, scale, count))
        return RankedItems(*map(torch.cat, zip(*rankings, strict=True)))

    def _compute_masked_scores(self, rows: UserRows) -> Tensor:
        scores = self.scorer.compute_scores(rows).to(self.device).reshape(-1, self.mask.item_count)
        return self.mask[rows].apply(scores.contiguous())

    def _rank_all_items(self, rows: UserRows) -> list[RankedItems]:
        scores = self._compute_masked_scores(rows)
        rankings = [
            select_top_k(scores if ratio is None else scores.mul_(ratio), self.count)
            for ratio in self._scale_ratios
        ]
        if self.on_scores:
            self.on_scores(rows, scores)
        return rankings

    @cached_property
    def _scale_ratios(self) -> list[Tensor | None]:
        """Each scale divided by the previous one, to rescale one score matrix in place."""
        ratios = []
        for previous, scale in pairwise([None, *self.item_scales]):
            if previous is None:
                ratios.append(scale)
            else:
                ratios.append(1 / previous if scale is None else scale / previous)
        return ratios

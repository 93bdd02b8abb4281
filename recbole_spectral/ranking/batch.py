"""Batched top-K recommendation, for evaluation, calibration and serving."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from recbole_spectral.progress import track_progress
from recbole_spectral.ranking.candidates import CandidateGenerator, ScoreCallback
from recbole_spectral.ranking.fallback import PopularityFallback
from recbole_spectral.ranking.mask import Mask
from recbole_spectral.ranking.request import TopKRequest, get_distinct_scales
from recbole_spectral.ranking.scorer import Scorer, UserRows
from recbole_spectral.ranking.top_k import PADDING, RankedItems
from recbole_spectral.runtime.threads import make_slices, map_in_threads

# Stores the recommendations of one batch: (request index, user rows, their ranking).
_BatchWriter = Callable[[int, UserRows, RankedItems], None]


@dataclass(frozen=True)
class BatchRecommender:
    """Scores, masks, selects and reranks items for a sequence of users, in batches.

    Attributes:
        scorer: Scores the users at `scored_rows`.
        mask: The masked items of all users, including those that are not scored. The results
            have one row for each user of the mask.
        device: The device of the results.
        scored_rows: The indices of the scorer's users. The default is all users.
        fallback: Ranks the cold users among those of `mask` by popularity. A request's reranker
            applies to them, but its item scale does not. A user who is neither scored nor cold
            gets an empty list.
        on_scores: Called with the masked scores of each batch of `scorer`, in order. The scores
            are multiplied by the last distinct item scale of the requests, unless that is None.
        show_progress: Whether to display a progress bar.
    """

    scorer: Scorer
    mask: Mask
    device: torch.device
    scored_rows: NDArray | None = None
    fallback: PopularityFallback | None = None
    on_scores: ScoreCallback | None = None
    show_progress: bool = False

    def recommend(self, request: TopKRequest) -> RankedItems:
        """Return the items of one request, with their scores."""
        scores = self._allocate_output(request, torch.float32)
        items = self._allocate_output(request, torch.int64)

        def write_batch(_: int, rows: UserRows, ranking: RankedItems) -> None:
            scores[rows] = ranking.scores.float()
            items[rows] = ranking.items

        self._process_requests([request], write_batch)
        return RankedItems(scores, items)

    def recommend_items(self, requests: Sequence[TopKRequest]) -> list[Tensor]:
        """Return int32 item IDs of shape (users, k) for each request, scoring each user once."""
        outputs = [self._allocate_output(request, torch.int32) for request in requests]

        def write_batch(index: int, rows: UserRows, ranking: RankedItems) -> None:
            outputs[index][rows] = ranking.items.int()

        self._process_requests(requests, write_batch)
        return outputs

    def _allocate_output(self, request: TopKRequest, dtype: torch.dtype) -> Tensor:
        """Return a (users, k) tensor that is filled with PADDING.

        The output is allocated once, because small per-batch results would fragment the heap and
        prevent the reuse of freed score matrices.
        """
        shape = (len(self.mask.rows), min(request.k, self.mask.item_count))
        return torch.full(shape, PADDING, dtype=dtype, device=self.device)

    def _process_requests(self, requests: Sequence[TopKRequest], write_batch: _BatchWriter) -> None:
        """Rank the scorer's users, then overwrite the rows of the cold users."""
        self._rank_batches(requests, write_batch)
        if self.fallback and self.fallback.is_cold.any():
            scorer = self.fallback.create_scorer(self.device)
            cold_rows = np.flatnonzero(self.fallback.is_cold.numpy())
            unscaled = [replace(request, item_scale=None) for request in requests]
            recommender = BatchRecommender(scorer, self.mask, self.device, cold_rows)
            recommender._rank_batches(unscaled, write_batch)

    def _rank_batches(self, requests: Sequence[TopKRequest], write_batch: _BatchWriter) -> None:
        scales = get_distinct_scales(requests)
        candidate_count = max(request.candidate_count for request in requests)
        min_count = max(request.min_candidates or request.k for request in requests)
        generator = CandidateGenerator(
            self.scorer,
            self.mask if self.scored_rows is None else self.mask[self.scored_rows],
            self.device,
            [None if scale is None else scale.to(self.device) for scale in scales.values()],
            min(candidate_count, self.mask.item_count),
            min(min_count, self.mask.item_count),
            self.on_scores,
        )

        def rank_batch(batch: slice) -> None:
            candidates = dict(zip(scales, generator.generate_candidates(batch), strict=True))
            rows = batch if self.scored_rows is None else self.scored_rows[batch]
            for index, request in enumerate(requests):
                scale = request.item_scale
                rank_all_items = partial(generator.rank_rows, batch, scale)
                write_batch(
                    index, rows, request.select_items(candidates[id(scale)], rank_all_items)
                )

        batches = make_slices(len(generator.mask.rows), generator.batch_size)
        if self.scorer.is_thread_safe and not self.on_scores:
            steps = map_in_threads(rank_batch, batches, self.device)
        else:
            steps = map(rank_batch, batches)
        # The iterators are lazy: consuming them ranks the batches.
        list(track_progress(steps, "Evaluate", len(batches)) if self.show_progress else steps)

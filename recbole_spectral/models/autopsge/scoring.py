"""AutoPSGE's scores.

    linear score = (filter(weighted history) + transitions + content + repeats + habits) * trend

The weight of a pair in the history is 1 + recency + counts + weights. Each name stands for the dot
product of a feature group with its fitted weights, or 0 if the group is not selected; trend is the
exponential of that product. The reranker then permutes the scores of the top candidates.
`cold_items` defines the scores of the items without interactions.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray
from torch import Tensor

from recbole_spectral.data.csr import with_values
from recbole_spectral.math.sparse import add_sparse, get_transposed_indices
from recbole_spectral.models.autopsge.cold_items import ColdItemScorer
from recbole_spectral.models.autopsge.history_features import (
    CONTENT_GROUPS,
    SHORT_TERM_COLUMNS,
    HistoryFeatures,
    compute_trend_factors,
)
from recbole_spectral.models.autopsge.local import PoolSelector
from recbole_spectral.models.autopsge.reranker import MlpReranker
from recbole_spectral.models.autopsge.reranker_features import compute_reranker_features
from recbole_spectral.models.autopsge.statistics import InteractionStatistics
from recbole_spectral.ranking.scorer import Shortlist
from recbole_spectral.ranking.top_k import PADDING, select_top_k

CANDIDATE_COUNT = 160  # Reranked per user under exact scoring.
_LOCAL_CANDIDATE_COUNT = 96  # Reranked per user under local scoring.
# Under local scoring, the scores in a user's pool are raised to at least this value, and those
# outside it are made negative. The pool therefore ranks first under any positive item scale.
MIN_POOL_SCORE = 2.0**-40
_COLD_POOL_SIZE = 64  # The number of cold items that are added to each pool.
PAIR_WEIGHT_GROUPS = ("recency", "counts", "weights")  # They weight the filter's input.
_REPEAT_GROUPS = ("repeats", "habits")  # They score the items of the user's history.

FeatureWeights = dict[str, Tensor]  # The weight vector of each selected feature group.


def mask_scores(scores: Tensor, excluded: sp.csr_array) -> Tensor:
    """Set `scores` to -inf in place, at the padding item and at the entries of `excluded`."""
    scores[:, PADDING] = -torch.inf
    scores[_to_indices(excluded, scores.device)] = -torch.inf
    return scores


def _to_indices(matrix: sp.csr_array, device: torch.device) -> tuple[Tensor, ...]:
    """Return the row and column indices of the entries."""
    return get_transposed_indices(matrix, device)[::-1]


@dataclass(frozen=True)
class ScoredCandidates:
    """The linear scores of a batch of users, and the candidates for the reranker.

    Attributes:
        scores: Shape (users, items) under the leading bands only, or (users, pool size).
        pools: Under local scoring, the item index of each entry of `scores`.
        columns: The candidates' columns in `scores` by descending score, shape (users, candidates).
    """

    scores: Tensor
    pools: Tensor | None
    columns: Tensor

    @property
    def candidate_items(self) -> Tensor:
        """The item indices of the candidates."""
        return self.columns if self.pools is None else self.pools.gather(1, self.columns)

    @property
    def candidate_scores(self) -> Tensor:
        """A copy of the scores of the candidates."""
        return self.scores.gather(1, self.columns)


@dataclass(frozen=True)
class ScoringPipeline:
    """Maps histories to scores.

    Attributes:
        statistics: The filter and the statistics of the training data.
        weights: The weights of the selected feature groups.
        repeatable: Whether the items of a user's history can be candidates.
        reranker: None if the linear scores are final.
        cold_scorer: None if no item is scored from its features alone.
    """

    statistics: InteractionStatistics
    weights: FeatureWeights
    repeatable: bool
    reranker: MlpReranker | None = None
    cold_scorer: ColdItemScorer | None = None

    @cached_property
    def trend(self) -> Tensor | None:
        """The factor on each item's scores, or None if the group "trend" is not selected."""
        if "trend" not in self.weights:
            return None
        return compute_trend_factors(self.statistics.trends, self.weights["trend"])

    @cached_property
    def _pool_selector(self) -> PoolSelector | None:
        return self.statistics.create_pool_selector(self.trend)

    def compute_scores(self, histories: HistoryFeatures) -> Tensor:
        """Compute the final scores, shape (users, items)."""
        if self._pool_selector:
            return self._compute_local_scores(histories)
        if self.reranker:
            return self._insert_cold_scores(self._rerank_candidates(histories).scores, histories)
        return self._insert_cold_scores(self._compute_linear_scores(histories), histories)

    def _insert_cold_scores(self, scores: Tensor, histories: HistoryFeatures) -> Tensor:
        """Overwrite the cold items' columns of (users, items) `scores` in place."""
        if self.cold_scorer:
            cold_scores = self.cold_scorer.compute_scores(
                histories, self.build_weightings(histories)
            )
            scores.index_copy_(1, self.cold_scorer.items, cold_scores)
        return scores

    def build_weightings(self, histories: HistoryFeatures) -> NDArray:
        """Return the weightings of the histories' pairs, shape (pairs, 1 or 3).

        The first is the filter's input. With the group "recency", the other two are near 0 for all
        but the last few items of a history.
        """
        recency = histories.features.get("recency", np.empty((histories.matrix.nnz, 0), "f4"))
        pair_weights = self._compute_pair_weights(histories)
        return np.column_stack([pair_weights, recency[:, SHORT_TERM_COLUMNS]])

    def create_shortlist(self, histories: HistoryFeatures) -> Shortlist:
        """Compute the final scores of each user's pool. Requires local scoring."""
        scored = self._rerank_candidates(histories)
        assert scored.pools is not None
        scores = scored.scores
        items = scored.pools
        if self.cold_scorer:
            cold_items = self.cold_scorer.items
            cold_scores = self.cold_scorer.compute_scores(
                histories, self.build_weightings(histories)
            )
            top_scores, columns = cold_scores.topk(min(_COLD_POOL_SIZE, len(cold_items)))
            warm_items = items.masked_fill(self._is_cold[items], PADDING)
            items, order = torch.cat([warm_items, cold_items[columns]], 1).sort(stable=True)
            scores = torch.cat([scores, top_scores], 1).gather(1, order)
        excluded = histories.get_excluded_pairs(self.repeatable)
        return Shortlist(scores.clamp_min_(MIN_POOL_SCORE), items, excluded)

    @cached_property
    def _is_cold(self) -> Tensor:
        return self.statistics.to_tensor(self.statistics.basis.item_degrees) == 0

    def generate_candidates(self, histories: HistoryFeatures) -> ScoredCandidates:
        """Select the items with the highest linear scores as the reranker's candidates."""
        weighted = histories.with_weights(self._compute_pair_weights(histories))
        if self._pool_selector:
            return self._generate_pool_candidates(self._pool_selector, histories, weighted)
        graph_filter = self.statistics.graph_filter
        products = self.statistics.approximate_products
        user_vectors = graph_filter.compute_user_vectors(weighted)
        scores = products(user_vectors[:, : products.matrix.shape[1]].contiguous())
        scores = self._apply_features(graph_filter.add_polynomial(scores, weighted), histories)
        # Masking in place and restoring the history's scores avoids a copy of all scores.
        history_indices = _to_indices(histories.matrix, scores.device)
        history_scores = scores[history_indices]
        mask_scores(scores, histories.get_excluded_pairs(self.repeatable))
        _, candidates = select_top_k(scores, CANDIDATE_COUNT)
        scores[history_indices] = history_scores
        scores[:, PADDING] = 0
        return ScoredCandidates(scores, None, candidates)

    def compute_features(
        self, histories: HistoryFeatures, candidates: Tensor, approximate_scores: Tensor
    ) -> Tensor:
        """Compute the reranker's features, shape (users, candidates, features).

        Args:
            histories: The histories of the batch.
            candidates: `ScoredCandidates.candidate_items` of those users.
            approximate_scores: `ScoredCandidates.candidate_scores` of those users.
        """
        weightings = self.build_weightings(histories)
        return compute_reranker_features(
            self.statistics, histories, weightings, self.trend, candidates, approximate_scores
        )

    def compute_contributions(self, history: HistoryFeatures, item: int) -> Tensor:
        """Compute what each item of one history adds to the score of `item`, before the trend."""
        if self.cold_scorer and item in self.cold_scorer.items:
            weightings = self.build_weightings(history)
            return self.cold_scorer.compute_contributions(history, weightings, item)
        statistics = self.statistics
        history_items = history.matrix.indices
        contributions = statistics.graph_filter.compute_contributions(
            torch.from_numpy(history_items).long().to(statistics.response.device), item
        )
        contributions *= statistics.to_tensor(self._compute_pair_weights(history))
        one_item_per_row = sp.csr_array(
            (history.matrix.data, history_items, np.arange(len(history_items) + 1)),
            (len(history_items), history.matrix.shape[1]),
        )
        for scores in self._iter_additive_scores(
            HistoryFeatures(one_item_per_row, history.features)
        ):
            contributions += statistics.to_tensor(scores[:, [item]].toarray()[:, 0])
        if self._has_content:
            similarities = statistics.content.compute_contributions(history_items, item)
            weights = statistics.to_tensor(self._sum_groups(history, CONTENT_GROUPS))
            contributions += similarities * weights * statistics.graph_filter.output_scale[item]
        return contributions

    @property
    def _has_content(self) -> bool:
        return not self.weights.keys().isdisjoint(CONTENT_GROUPS)

    def _sum_groups(self, histories: HistoryFeatures, groups: Sequence[str]) -> NDArray:
        """Sum the weighted features of each pair over the selected ones of `groups`."""
        products = (
            histories.features[group] @ self.weights[group].cpu().numpy()
            for group in groups
            if group in self.weights
        )
        return sum(products, np.zeros(histories.matrix.nnz, dtype="f4"))

    def _compute_pair_weights(self, histories: HistoryFeatures) -> NDArray:
        return 1 + self._sum_groups(histories, PAIR_WEIGHT_GROUPS)

    def _iter_additive_scores(self, histories: HistoryFeatures) -> Iterator[sp.csr_array]:
        """Yield the sparse (users, items) scores that are added to those of the filter."""
        if "transitions" in self.weights:
            weights = self.weights["transitions"].view(2, -1).cpu().numpy()
            yield self.statistics.compute_successor_scores(histories, weights)
        if "repeats" in self.weights:
            yield histories.with_weights(self._sum_groups(histories, _REPEAT_GROUPS))

    def _apply_features(self, scores: Tensor, histories: HistoryFeatures) -> Tensor:
        """Turn the filter's (users, items) scores into linear scores, in place."""
        for additive_scores in self._iter_additive_scores(histories):
            add_sparse(scores, additive_scores)
        if self._has_content:
            weighted = histories.with_weights(self._sum_groups(histories, CONTENT_GROUPS))
            scores += self.statistics.compute_content_scores(weighted)
        return scores if self.trend is None else scores.mul_(self.trend)

    def _compute_linear_scores(self, histories: HistoryFeatures) -> Tensor:
        weighted = histories.with_weights(self._compute_pair_weights(histories))
        return self._apply_features(
            self.statistics.graph_filter.compute_scores(weighted), histories
        )

    def _compute_local_scores(self, histories: HistoryFeatures) -> Tensor:
        """Score all items, and shift the scores of those outside the pool below 0.

        The history items that were barred from the pool keep their linear scores, so that a
        request without `exclude_known` can still rank them.
        """
        scores = self._insert_cold_scores(self._compute_linear_scores(histories), histories)
        shortlist = self.create_shortlist(histories)
        excluded_indices = _to_indices(shortlist.omitted, scores.device)
        excluded_scores = scores[excluded_indices]
        scores -= 2 * scores.amax(1, keepdim=True).clamp_min(MIN_POOL_SCORE)
        scores[excluded_indices] = excluded_scores
        return scores.scatter_(1, shortlist.items, shortlist.scores)

    def _generate_pool_candidates(
        self, selector: PoolSelector, histories: HistoryFeatures, weighted: sp.csr_array
    ) -> ScoredCandidates:
        statistics = self.statistics
        additive = sum(
            self._iter_additive_scores(histories), sp.csr_array(weighted.shape, dtype="f4")
        )
        # Divide by d_i^beta, because `select_pools` multiplies the addend by it.
        addend = with_values(
            additive, additive.data / statistics.basis.degree_scale[additive.indices]
        )
        pools = selector.select_pools(
            weighted, histories.get_excluded_pairs(self.repeatable), addend
        )
        scores = statistics.graph_filter.compute_scores_at(weighted, pools)
        if additive.nnz:
            scores += statistics.gather_entries(additive, additive.data[:, None], pools)[..., 0]
        for group in filter(self.weights.__contains__, CONTENT_GROUPS):
            scores += (
                statistics.compute_additive_features(histories, group, pools) @ self.weights[group]
            )
        if self.trend is not None:
            scores *= self.trend[pools]
        masked_scores = scores.masked_fill(pools == PADDING, -torch.inf)
        _, columns = select_top_k(masked_scores, _LOCAL_CANDIDATE_COUNT)
        return ScoredCandidates(scores, pools, columns)

    def _rerank_candidates(self, histories: HistoryFeatures) -> ScoredCandidates:
        """Permute the candidates' scores into the reranker's order, which preserves their scale."""
        scored = self.generate_candidates(histories)
        if self.reranker:
            sorted_scores = scored.candidate_scores
            logits = self.reranker(
                self.compute_features(histories, scored.candidate_items, sorted_scores)
            )
            logits.masked_fill_(scored.columns == PADDING, -torch.inf)
            order = logits.argsort(dim=1, descending=True, stable=True)
            scored.scores.scatter_(1, scored.columns.gather(1, order), sorted_scores)
        return scored

"""`BatchRecommender` masks, selects and reranks the scores of each batch."""

import numpy as np
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st

from recbole_spectral.ranking.batch import BatchRecommender
from recbole_spectral.ranking.fallback import PopularityFallback
from recbole_spectral.ranking.mask import Mask
from recbole_spectral.ranking.request import TopKRequest
from recbole_spectral.ranking.scorer import FunctionScorer
from recbole_spectral.ranking.top_k import PADDING
from recbole_spectral.runtime.devices import CPU
from tests import reference


@given(
    item_count=st.sampled_from([5, 64, 700, 1024, 3001]),
    k=st.integers(1, 22),
    distinct_count=st.sampled_from([1, 3, 500, 10**7]),
    masked_fraction=st.sampled_from([0.0, 0.3, 0.999, 1.0]),
    batch_size=st.integers(1, 9),
)
def test_recommendations_match_stable_sort(
    item_count, k, distinct_count, masked_fraction, batch_size
):
    rng = np.random.default_rng(item_count * k)
    scores = (rng.integers(distinct_count, size=(7, item_count)) - distinct_count // 2).astype("f4")
    is_excluded = rng.random(scores.shape) < masked_fraction
    masked_scores = np.where(is_excluded, -np.inf, scores)
    masked_scores[:, PADDING] = -np.inf
    scorer = FunctionScorer(lambda rows: torch.tensor(scores[rows]), batch_size)
    recommender = BatchRecommender(scorer, Mask(sp.csr_array(is_excluded), np.arange(7)), CPU)

    ranking = recommender.recommend(TopKRequest(k))

    np.testing.assert_array_equal(ranking.items, reference.select_top_k(masked_scores, k))
    np.testing.assert_array_equal(ranking.scores, -np.sort(-masked_scores)[:, :k])


class ReversingReranker:
    def count_candidates(self, k):
        return 3

    def rerank(self, items, k):
        return torch.arange(items.shape[1]).flip(0)[:k].expand(len(items), k)


def recommend_with_and_without_reranker(scored_batches):
    """Return two top-2 lists for a cold user, a scored user and a user who is neither."""

    def compute_scores(rows):
        scored_batches.append(rows)
        return torch.arange(5.0)[None]

    recommender = BatchRecommender(
        FunctionScorer(compute_scores, batch_size=8),
        Mask(sp.csr_array((3, 5), dtype=bool), np.arange(3)),
        CPU,
        scored_rows=np.array([1]),
        fallback=PopularityFallback(
            is_cold=torch.tensor([True, False, False]), popularity=torch.tensor([0, 9, 8, 7, 6])
        ),
    )
    item_scale = torch.tensor([1.0, 1, 10, 1, 1])
    return recommender.recommend_items(
        [TopKRequest(2), TopKRequest(2, item_scale, ReversingReranker())]
    )


def test_multiple_requests_score_each_user_once():
    scored_batches = []

    recommend_with_and_without_reranker(scored_batches)

    assert len(scored_batches) == 1


def test_fallback_is_reranked_but_not_scaled():
    baseline, reranked = recommend_with_and_without_reranker([])

    assert baseline.tolist() == [[1, 2], [4, 3], [PADDING, PADDING]]
    assert reranked.tolist() == [[3, 2], [3, 4], [PADDING, PADDING]]

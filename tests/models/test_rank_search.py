"""The search over ranks and popularity exponents, and `rank: auto`."""

import numpy as np
import pandas as pd
import pytest

from recbole_spectral import Recommender, SpectralError, evaluate, run
from recbole_spectral.config.options import MetricKey
from recbole_spectral.data.csr import build_binary_matrix
from recbole_spectral.evaluation.protocol import GroundTruth
from recbole_spectral.models import rank_search
from tests.datasets import write_dataset

COMMUNITY_COUNT = 16
COMMUNITY_SIZE = 12


def generate_communities():
    """Return pairs in which each user has 7 items of one community, so the best rank is known."""
    random = np.random.default_rng(0)
    return [
        (user, user % COMMUNITY_COUNT * COMMUNITY_SIZE + item)
        for user in range(20 * COMMUNITY_COUNT)
        for item in random.choice(COMMUNITY_SIZE, 7, replace=False)
    ]


LOG = pd.DataFrame(generate_communities(), columns=["user", "item"])


def test_grid_matches_dense_formula():
    random = np.random.default_rng(1)
    history = (random.random((41, 31)) < 0.3).astype(float)
    history[0] = history[:, 0] = 0
    users, items = history.nonzero()
    log = pd.DataFrame({"user": users, "item": items}).sort_values(["item", "user"])
    model = Recommender.fit(log, "PSGE", rank=2, alpha=0.2, beta=0.6).model
    history = model.history.toarray()[1:, 1:].astype(float)
    relevant = (random.random(history.shape) < 0.2) & (history == 0)
    relevant_pairs = build_binary_matrix(*np.add(relevant.nonzero(), 1), model.history.shape)
    degrees = history.sum(0)
    vectors = np.linalg.svd(history / history.sum(1)[:, None] ** 0.2 / degrees**0.6)[2].T

    def compute_recall(rank, beta_tilde):
        scores = history / degrees**0.6 @ vectors[:, :rank] @ vectors[:, :rank].T
        top_items = (scores * degrees**beta_tilde - 1e9 * history).argsort(1)[:, -5:]
        hit_counts = np.take_along_axis(relevant, top_items, 1).sum(1)
        return (hit_counts / relevant.sum(1).clip(1))[relevant.any(1)].mean()

    accuracies = rank_search.evaluate_grid(
        model,
        GroundTruth(relevant_pairs, model.history, False),
        [3, 9],
        [0, 1],
        MetricKey("recall", 5),
    )

    assert accuracies == pytest.approx(
        {(rank, value): compute_recall(rank, value) for rank in (3, 9) for value in (0, 1)}
    )
    assert model.item_vectors.shape[1] == 2


@pytest.mark.parametrize("model", ["PSGE", "SGMC", "PureSVD"])
def test_auto_rank_finds_number_of_communities(model):
    recommender = Recommender.fit(LOG, model, rank="auto")

    assert recommender.model.selected_options == {"rank": COMMUNITY_COUNT}


def test_search_continues_only_while_best_rank_is_near_limit(monkeypatch):
    monkeypatch.setattr(rank_search, "_RANK_LIMITS", (12, 32, 96))
    searched_ranks = []
    evaluate_grid = rank_search.evaluate_grid

    def record_ranks(model, ground_truth, ranks, *args):
        searched_ranks.append(ranks)
        return evaluate_grid(model, ground_truth, ranks, *args)

    monkeypatch.setattr(rank_search, "evaluate_grid", record_ranks)

    Recommender.fit(LOG, "PSGE", rank="auto")

    assert searched_ranks == [[8, 12], [16, 24, 32]]


@pytest.mark.parametrize("model", ["PSGE", "GFCF"])
def test_auto_rank_equals_explicit_rank_and_is_restored_from_checkpoint(model):
    settings = write_dataset(generate_communities())

    result = run(model, rank="Auto", **settings)

    assert result.test_result == run(model, rank=result.chosen["rank"], **settings).test_result
    loaded = evaluate(result.checkpoint)
    assert (loaded.chosen, loaded.test_result) == (result.chosen, result.test_result)


def test_update_keeps_selected_rank(monkeypatch):
    Recommender.fit(LOG, "PSGE", rank="auto").save("model.pth")
    recommender = Recommender.load("model.pth")
    monkeypatch.delattr(rank_search, "evaluate_grid")

    recommender.update(pd.DataFrame({"user": [999], "item": [3]}))

    assert recommender.model.selected_options == {"rank": COMMUNITY_COUNT}


def test_auto_rank_works_without_holdout_users():
    log = pd.DataFrame({"user": list("abc"), "item": [1, 2, 3]})

    assert Recommender.fit(log, "PSGE", rank="auto").model.selected_options == {"rank": 1}


@pytest.mark.parametrize("rank", ["automatic", 0, True])
def test_invalid_rank_is_rejected(rank):
    with pytest.raises(SpectralError, match=r"^rank must "):
        Recommender.fit(LOG, "PSGE", rank=rank)

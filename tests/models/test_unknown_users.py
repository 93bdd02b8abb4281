"""Recent popularity for unknown users, and the personal-frequency baseline."""

import math

import numpy as np
import pandas as pd
import pytest

from recbole_spectral import Recommender, run
from recbole_spectral.data.popularity import select_half_life
from tests.datasets import INTER_HEADER, write_dataset


def generate_log(has_trend):
    """Return a log of successive users. With `has_trend`, each item sells for a short time."""
    random = np.random.default_rng(0)
    users = np.arange(1000).repeat(4)
    items = np.minimum(random.geometric(0.05, len(users)), 99)
    if has_trend:
        items = users // 20 + random.integers(12, size=len(users))
    return pd.DataFrame({"user_id": users, "item_id": items, "timestamp": 1.7e9 + 1000 * users})


@pytest.mark.parametrize(("has_trend", "low", "high"), [(True, 0, 0.1), (False, 0.2, math.inf)])
def test_half_life_matches_log(has_trend, low, high):
    interactions = Recommender.fit(generate_log(has_trend), "MostPop").model.interactions

    assert low < select_half_life(interactions) <= high


def test_unknown_user_gets_decayed_popularity():
    log = generate_log(has_trend=True)
    recommender = Recommender.fit(log, "PSGE", rank=4)
    recommender.save("model.pth")

    result = Recommender.load("model.pth").recommend("new", k=5, on_unknown="popular")

    start, end = log["timestamp"].quantile([0.001, 0.999])
    pairs = log.drop_duplicates(["user_id", "item_id"])
    half_life = select_half_life(recommender.model.interactions) * (end - start)
    weights = 0.5 ** ((end - pairs["timestamp"]).clip(0) / half_life)
    expected = weights.groupby(pairs["item_id"]).sum().nlargest(5)
    assert result["item_id"].tolist() == expected.index.tolist()
    np.testing.assert_allclose(result["score"], expected, rtol=0.05)


@pytest.mark.parametrize("model", ["MostPop", "ItemKNN"])
def test_evaluation_reports_unknown_users_separately(model):
    log = generate_log(has_trend=True)
    log.loc[log.index[-400::8], "user_id"] -= 500  # Some test users are known.
    settings = write_dataset(log.astype(int).to_numpy(), header=f"{INTER_HEADER}\ttimestamp:float")

    result = run(model, eval_args={"order": "TO", "group_by": "none"}, refit=True, **settings)

    known, unknown = (result.segments[name] for name in ("known_users", "unknown_users"))
    assert unknown["count"] == result.protocol["test"]["users_without_training"]
    assert unknown["ndcg@10"] > 0.2  # The items with the most users no longer sell.
    mean = np.average(
        [known["ndcg@10"], unknown["ndcg@10"]], weights=[known["count"], unknown["count"]]
    )
    assert mean == pytest.approx(result.test_result["ndcg@10"], abs=2e-4)
    assert f"unknown users ({unknown['count']} users)" in str(result)


def test_personal_frequency_matches_formula():
    log = pd.DataFrame(
        {"user": list("aaaabbb"), "item": list("xxxyyzy"), "time": [0, 0, 0, 100, 0, 50, 100]}
    )
    keys = {"repeatable": True, "half_life": 0.5, "popularity_weight": 0.1}
    recommender = Recommender.fit(log, "PersonalFrequency", **keys)
    popularity = dict(
        zip(recommender.items, recommender.model.popularity[1:].tolist(), strict=True)
    )

    result = recommender.recommend("a", k=3)

    assert result["item_id"].tolist() == ["y", "x", "z"]
    expected = np.array([1, 0.75, 0]) + 0.1 * result["item_id"].map(popularity)
    np.testing.assert_allclose(result["score"], expected, rtol=0.01)
    assert recommender.recommend_for({"new": ["z", "x", "z"]}, k=1)["item_id"].item() == "z"

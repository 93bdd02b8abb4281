"""The rerankers against brute-force references, and category caps in every entry point."""

import itertools
from collections import Counter
from io import StringIO

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import rankdata, spearmanr

from recbole_spectral import Recommender, SpectralError, evaluate, run
from recbole_spectral.data.item_features import CategoryCaps
from recbole_spectral.ranking.request import TopKRequest, rank_scores
from recbole_spectral.ranking.rerankers.ordering import PruOrderReranker
from recbole_spectral.ranking.rerankers.selection import UtilitySelector
from recbole_spectral.ranking.top_k import PADDING
from tests.datasets import INTER_HEADER, generate_catalog, write_dataset

LOG, ITEMS = generate_catalog()
ITEMS = ITEMS.assign(tags=[f"a{item % 5}|b{item % 7}" for item in ITEMS["item_id"]])
seeds = st.integers(0, 999)
weights = st.sampled_from([0, 0.05, 0.3, 50])


def compute_utility(items, novelty, weight):
    return (np.arange(1, len(items) + 1) + 3.0) ** -0.8 + weight * novelty[items]


@given(seed=seeds, k=st.integers(1, 4), weight=weights, candidate_count=st.integers(0, 9))
def test_selection_maximizes_utility_over_all_subsets(seed, k, weight, candidate_count):
    rng = np.random.default_rng(seed)
    novelty = rng.integers(4, size=12) / 4
    items = 1 + rng.permutation(11)[:9]
    items[candidate_count:] = PADDING
    utility = compute_utility(items, novelty, weight)
    subsets = itertools.combinations(range(candidate_count), min(k, candidate_count))
    expected = max(subsets, key=lambda subset: utility[list(subset)].sum())

    columns = UtilitySelector(weight, novelty).rerank(torch.tensor(items[None]), k)[0].tolist()

    assert columns == [*expected, *[-1] * (k - len(expected))]


@given(seed=seeds, weight=weights, limit=st.integers(1, 3), density=st.sampled_from([0.2, 0.9]))
def test_caps_match_greedy_selection_over_all_items(seed, weight, limit, density):
    rng = np.random.default_rng(seed)
    item_count = 3000
    membership = rng.random((item_count, 4)) < density
    membership[:, 3] |= rng.random(item_count) < 0.995  # Few items avoid this category.
    novelty = rng.integers(8, size=item_count) / 8
    scores = torch.tensor(rng.permutation(item_count)[None], dtype=torch.float32)
    scores[0, PADDING] = -torch.inf
    caps = CategoryCaps(sp.csr_array(membership), np.full(4, limit))

    (result,) = rank_scores(
        scores, [TopKRequest(8, reranker=UtilitySelector(weight, novelty, caps))]
    )

    ranking = scores[0].argsort(descending=True).numpy()[:-1]
    order = np.argsort(-compute_utility(ranking[:300], novelty, weight), kind="stable")
    expected = []
    for item in [*ranking[order], *ranking[300:]]:
        if len(expected) < 8 and membership[[*expected, item]].sum(0).max() <= limit:
            expected.append(item)
    actual = sorted(set(result.items[0].tolist()) - {PADDING})
    assert membership[actual].sum(0).max() <= limit
    assert actual == sorted(expected) or len(expected) < len(actual) == 8


@given(seed=seeds, k=st.integers(2, 4), weight=weights)
def test_list_is_full_if_any_subset_satisfies_caps(seed, k, weight):
    rng = np.random.default_rng(seed)
    membership = rng.random((10, 5)) < 0.45
    novelty = rng.random(10)
    items = np.r_[1 + rng.permutation(9), PADDING]
    selector = UtilitySelector(
        weight, novelty, CategoryCaps(sp.csr_array(membership), np.ones(5, int))
    )

    columns = selector.rerank(torch.tensor(items[None]), k)[0].numpy()

    subsets = map(list, itertools.combinations(items[:-1], k))
    is_feasible = any(membership[subset].sum(0).max() <= 1 for subset in subsets)
    assert (columns >= 0).all() == is_feasible
    assert membership[items[columns[columns >= 0]]].sum(0).max() <= 1


def test_item_with_two_categories_does_not_shorten_list():
    log = pd.DataFrame({"user": [1, 2, 3, 1, 2, 1, 4], "item": [1, 1, 1, 2, 2, 3, 4]})
    items = pd.DataFrame({"item": [1, 2, 3, 4], "tags": ["A|B", "A", "B", "A"]})
    recommender = Recommender.fit(log, "MostPop", item_features=items)

    lists = recommender.recommend(4, k=2, max_per_category={"tags": 1})

    assert lists["item_id"].tolist() == [2, 3]


def compute_pru(degrees):
    return -spearmanr(np.arange(len(degrees)), degrees).statistic


@given(seed=seeds, k=st.integers(3, 12), weight=weights, fixed_weight=st.sampled_from([None, 0.13]))
def test_order_has_fixed_weight_or_first_that_keeps_pru(seed, k, weight, fixed_weight):
    rng = np.random.default_rng(seed)
    degrees = 1 + rng.permutation(60).astype("f4") // 2
    items = torch.tensor(1 + rng.permutation(59)[None])
    categories = sp.eye_array(6, format="csr")[np.arange(60) % 6]
    caps = CategoryCaps(categories, np.full(6, 2)) if seed % 2 else None
    selector = UtilitySelector(weight, 1 - degrees / 31, caps)
    base_selector = UtilitySelector(0, 1 - degrees / 31, caps)
    reranker = PruOrderReranker(selector, base_selector, degrees, fixed_weight or "auto")
    selected = selector.rerank(items, k)[0].numpy()
    candidate_degrees = degrees[items[0]]

    columns = reranker.rerank(items, k)[0].numpy()

    def compute_order(order_weight):
        keys = (selected + 4.0) ** -0.8 - order_weight * rankdata(candidate_degrees[selected]) / k
        return selected[np.argsort(-keys, kind="stable")]

    limit = compute_pru(candidate_degrees[base_selector.rerank(items, k)[0]]) + 1e-5
    grid = [0, *np.geomspace(1e-3, 0.7 * k, 129)[1:]]
    orders = list(map(compute_order, grid))
    expected = next(
        (order for order in orders if compute_pru(candidate_degrees[order]) <= limit), orders[-1]
    )
    assert columns.tolist() == (compute_order(fixed_weight) if fixed_weight else expected).tolist()


def count_most_frequent_category(lists, column):
    values = ITEMS.set_index("item_id")[column].astype(str).str.split("|")
    lists = lists.assign(value=lists["item_id"].astype(int).map(values)).explode("value")
    return max(Counter(zip(lists["user_id"], lists["value"], strict=True)).values())


@pytest.mark.usefixtures("short_autopsge_fit")
@pytest.mark.parametrize(
    ("model", "keys"),
    [
        ("PSGE", {"rank": 8, "novelty_cost": 0.3}),
        ("AutoPSGE", {"rank": 8, "scoring": "local"}),
        ("ItemKNN", {}),
        ("AdjNormLightGCN", {"epochs": 1, "novelty_price": 0.3}),
    ],
)
def test_served_lists_are_full_and_within_caps(model, keys):
    caps = {"category": 2, "tags": 3}
    recommender = Recommender.fit(LOG, model, item_features=ITEMS, max_per_category=caps, **keys)
    recommender.save("model.pth")
    users = [*recommender.users, "unknown"]

    lists = Recommender.load("model.pth").recommend(users, deny=range(20), on_unknown="popular")

    assert len(lists) == 10 * len(users)
    assert lists["item_id"].min() >= 20
    assert count_most_frequent_category(lists, "category") == 2
    assert count_most_frequent_category(lists, "tags") <= 3
    assert (
        count_most_frequent_category(
            recommender.recommend(recommender.users, max_per_category={}), "category"
        )
        > 2
    )
    assert len(recommender.recommend(0, allow=range(0, 120, 6), exclude_known=False)) == 2


def write_run_data():
    ITEMS.to_csv("items.csv", index=False)
    settings = write_dataset(LOG.to_numpy(), header=f"{INTER_HEADER}\ttimestamp:float")
    metrics = ["NDCG", "IntraListDiversity"]
    return settings | {"item_features": "items.csv", "metrics": metrics, "metric_decimal_place": 8}


def test_evaluation_matches_serving(run_cli):
    result = run("PSGE", rank=8, max_per_category="category=2", **write_run_data())
    recommender = Recommender.load(result.checkpoint)
    test_rows = recommender.snapshot.splits["test"]
    known = recommender.snapshot.get_known_items(["train", "valid"])
    users = np.unique(test_rows.users[~known.toarray()[test_rows.users, test_rows.items]])

    lists = recommender.recommend(
        recommender.snapshot.users.get_raw_ids(users), exclude_known=["train", "valid"]
    )

    indices = recommender.snapshot.items.get_indices(lists["item_id"].tolist()).reshape(-1, 10)
    vectors = recommender.model.feature_matrix.toarray()[indices]
    cosines = (vectors @ vectors.transpose(0, 2, 1))[:, ~np.eye(10, dtype=bool)]
    assert result.test_result["intralistdiversity@10"] == pytest.approx(
        1 - cosines.mean(), abs=1e-5
    )
    stdout = run_cli(
        "recommend", result.checkpoint, "--all", "--max_per_category", "category=3"
    ).stdout
    assert count_most_frequent_category(pd.read_csv(StringIO(stdout)), "category") == 3


@pytest.mark.parametrize(
    ("model", "keys"), [("BPR", {}), ("GRU4Rec", {"MAX_ITEM_LIST_LENGTH": 4, "hidden_size": 8})]
)
def test_caps_apply_to_builtin_model(model, keys):
    baseline = run(model, epochs=1, **keys, **write_run_data())

    capped = evaluate(baseline.checkpoint, max_per_category={"category": 2})

    key = "intralistdiversity@10"
    assert capped.test_result[key] > baseline.test_result[key]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"max_per_category": {"tags": 1}}, "max_per_category requires item_features"),
        ({"max_per_category": {"price": 1}, "item_features": ITEMS}, "must name a categorical"),
        ({"max_per_category": {"tags": 0}, "item_features": ITEMS}, "tags must be at least 1"),
        ({"max_per_category": "tags=1,category", "item_features": ITEMS}, "COLUMN=LIMIT"),
        ({"max_per_category": "tags=1,tags=2", "item_features": ITEMS}, "COLUMN=LIMIT"),
        ({"max_per_category": "tags", "item_features": ITEMS}, "COLUMN=LIMIT"),
    ],
)
def test_invalid_caps_are_rejected(keywords, message):
    with pytest.raises(SpectralError, match=message):
        Recommender.fit(LOG, "MostPop", **keywords)


@pytest.mark.parametrize("value", [0, False, [], 3, pd.Series({"tags": 1})], ids=repr)
def test_invalid_caps_of_request_are_rejected(value):
    recommender = Recommender.fit(LOG, "MostPop", item_features=ITEMS)

    with pytest.raises(SpectralError, match="max_per_category"):
        recommender.recommend(0, max_per_category=value)


def test_new_caps_repeat_calibration():
    settings = write_run_data() | {"metrics": ["NDCG", "Nov", "PRU"], "valid_metric": "NDCG@10"}
    settings |= {"rank": 8, "novelty_target": 0.45, "pru_target": 0}
    capped = run("PSGE", max_per_category="category=2", **settings)

    uncapped = evaluate(capped.checkpoint, max_per_category={})

    assert uncapped.novelty == run("PSGE", **settings).novelty != capped.novelty
    loaded = Recommender.load(capped.checkpoint, max_per_category={})
    assert loaded.novelty.items() <= uncapped.novelty.items()
    assert -0.05 < capped.best_valid_result["pru@10"] <= 0


def test_items_that_are_cold_only_in_holdout_do_not_affect_calibration():
    log = LOG.assign(timestamp=LOG["timestamp"].where(LOG["item_id"] < 108, 1e12))
    log["timestamp"] = log["timestamp"].rank()

    with_features, without_features = (
        Recommender.fit(log, "PSGE", rank=8, novelty_price=0.5, pru_target=0, item_features=items)
        for items in (ITEMS, None)
    )

    assert with_features.novelty == without_features.novelty

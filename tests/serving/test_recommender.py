"""Fitting and loading a `Recommender`, and the results of its requests."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from recbole.utils.case_study import full_sort_topk

from recbole_spectral import Recommender, SpectralError, evaluate, run
from tests import reference
from tests.datasets import generate_pairs, list_raw_pairs, write_dataset
from tests.model_helpers import (
    BUNDLED_MODELS,
    COLLABORATIVE_MODELS,
    build_model,
    fit_trainer,
    get_small_settings,
)

PAIRS = pd.DataFrame(generate_pairs(), columns=["user_id", "item_id"])
USER_COUNT = 60
ITEM_COUNT = 50
LINEAR_MODELS = [name for name in COLLABORATIVE_MODELS if not name.startswith("AdjNorm")]
TIMED_PAIRS = PAIRS.assign(Date="2024-01-02 00:00:01", at="01/02/2024", quantity=2)


@pytest.fixture(scope="module")
def psge_snapshot():
    return Recommender.fit(PAIRS, rank=6).snapshot


@pytest.fixture
def psge(psge_snapshot):
    """A recommender whose titles do not leak into other tests."""
    return Recommender(psge_snapshot)


def group_items(frame):
    """Return the list of `item_id` values of each `user_id`."""
    return frame.groupby("user_id", sort=False)["item_id"].agg(list).to_dict()


def list_top_items(recommender, user, **keywords):
    return recommender.recommend(user, **keywords)["item_id"].tolist()


@pytest.mark.parametrize("refit", [False, True], ids=["no_refit", "refit"])
@pytest.mark.parametrize("name", BUNDLED_MODELS)
@pytest.mark.usefixtures("short_autopsge_fit")
def test_checkpoint_reproduces_evaluator_and_full_sort_topk(toy_settings, name, refit):
    trainer, loaders = fit_trainer(name, refit=refit, **toy_settings, **get_small_settings(name))
    trainer.evaluate(loaders.test)
    shutil.rmtree("dataset")
    dataset = loaders.splits.full_dataset
    users = dataset.id2token("user_id", loaders.test.uid_list)

    recommender = Recommender.load(trainer.saved_model_file)
    frame = recommender.recommend(users, exclude_known=["train", "valid"])

    scores, items = full_sort_topk(loaders.test.uid_list.tolist(), trainer.model, loaders.test, 10)
    assert list(frame.columns) == ["user_id", "item_id", "rank", "score"]
    assert list(frame["rank"]) == list(range(1, 11)) * USER_COUNT
    assert torch.equal(items, trainer.recommend_items(loaders.test, False)[0])
    assert list(frame["item_id"]) == dataset.id2token("item_id", items).ravel().tolist()
    np.testing.assert_allclose(frame["score"], scores.ravel(), atol=1e-6)
    # By default, the items of all splits are excluded, and no other item is.
    assert recommender.recommend(users, k=ITEM_COUNT).merge(PAIRS).empty
    assert len(recommender.recommend(users, k=10**9)) == USER_COUNT * ITEM_COUNT - len(PAIRS)


@pytest.fixture(scope="module", params=LINEAR_MODELS)
def linear_recommender(request):
    return Recommender.fit(PAIRS, request.param, **get_small_settings(request.param))


@pytest.mark.parametrize("beta_tilde", [None, 0.0])
def test_fold_in_of_linear_model_is_exact(linear_recommender, beta_tilde):
    shuffled_pairs = PAIRS.sample(frac=1, random_state=0)

    frame = linear_recommender.recommend_for(shuffled_pairs, beta_tilde=beta_tilde)

    expected = linear_recommender.recommend(linear_recommender.users, beta_tilde=beta_tilde)
    assert group_items(frame) == group_items(expected)


@pytest.mark.parametrize("beta_tilde", [None, 0.0])
def test_contributions_of_history_items_sum_to_score(linear_recommender, beta_tilde):
    recommendations = linear_recommender.recommend(["u0", "u1"], beta_tilde=beta_tilde)
    items_by_user = group_items(PAIRS)

    for user, item, _, score in recommendations[:15].itertuples(index=False):
        explanation = linear_recommender.explain(user, item, beta_tilde=beta_tilde)

        history = linear_recommender.history(user)
        assert set(explanation["item_id"]) == set(history) == set(items_by_user[user])
        assert explanation["contribution"].sum() == pytest.approx(score, rel=5e-5, abs=1e-5)
        assert explanation["contribution"].is_monotonic_decreasing
        assert explanation.equals(linear_recommender.explain(history, item, beta_tilde=beta_tilde))


def test_fit_on_sparse_matrix_matches_dense_formula():
    R = (np.random.default_rng(0).random((30, 25)) < 0.3).astype(float)
    recommender = Recommender.fit(sp.csr_matrix(5 * R), rank=4)

    frame = recommender.recommend(range(30), k=25, exclude_known=False, beta_tilde=0.1)

    expected = reference.compute_psge_scores(R, 4, 0.3, 0.4, 0.1)
    np.testing.assert_allclose(
        frame["score"], expected[frame["user_id"], frame["item_id"]], atol=1e-5
    )
    assert len(frame) == R.size


@pytest.fixture(scope="module", params=["AdjNormLightGCN", "AdjNormLRGCCF"])
def graph_recommender(request):
    """A one-layer graph model in which the embedding of user u3 is zero."""
    name = request.param
    recommender = Recommender.fit(PAIRS, name, n_layers=1, **get_small_settings(name))
    with torch.no_grad():
        recommender.model.item_embedding.weight *= 10
        recommender.model.user_embedding.weight[recommender.users.index("u3") + 1] = 0
    return recommender


def test_graph_model_folds_in_user_with_zero_embedding(graph_recommender):
    frame = graph_recommender.recommend_for({"u3": graph_recommender.history("u3")})

    pd.testing.assert_frame_equal(frame, graph_recommender.recommend("u3"), atol=1e-5)


def test_graph_model_rejects_explain(graph_recommender):
    with pytest.raises(SpectralError, match="cannot explain"):
        graph_recommender.explain("u3", "i1")


def test_graph_model_rejects_beta_tilde(graph_recommender):
    with pytest.raises(SpectralError, match="has no beta_tilde"):
        graph_recommender.recommend("u3", beta_tilde=0)


@pytest.mark.parametrize("name", ["PSGE", "AdjNormSGL", "MostPop"])
def test_checkpoint_of_fit_preserves_integer_ids(name):
    log = PAIRS.map(lambda raw_id: int(raw_id[1:])).set_axis(["account", "article"], axis=1)
    recommender = Recommender.fit(
        log, name, user="account", item="article", **get_small_settings(name)
    )
    assert not list(Path().iterdir())

    recommender.save("model.pth")
    Recommender.load("model.pth").save("copy.pth")
    frame = Recommender.load("copy.pth").recommend([7, "7", 7.0], k=3)

    assert torch.load("copy.pth", weights_only=True)["item_ids"][1] == log["article"][0]
    assert list(frame["user_id"][::3]) == [7, "7", 7.0]
    assert list(frame["item_id"]) == list_top_items(recommender, 7, k=3) * 3
    assert frame["item_id"].dtype == np.int64
    with pytest.raises(SpectralError, match="no dataset"):
        evaluate("model.pth")


def test_allow_restricts_items_and_deny_overrides_it(psge, caplog):
    ranked = list_top_items(psge, "u1", k=ITEM_COUNT)
    allowed = [*ranked[3:6], *psge.history("u1"), "absent"]

    items = list_top_items(psge, "u1", allow=allowed, deny=ranked[4])

    assert items == [ranked[3], ranked[5]]
    assert "1 unknown items in allow are ignored: 'absent'" in caplog.text


def test_denied_items_are_replaced_by_next_best(psge):
    ranked = list_top_items(psge, "u1", k=ITEM_COUNT)

    assert list_top_items(psge, "u1", k=2, deny=ranked[:2]) == ranked[2:4]


def test_empty_allow_list_returns_no_rows(psge):
    assert psge.recommend("u1", allow=[]).empty


def test_empty_user_list_returns_no_rows(psge):
    assert psge.recommend([]).empty


def test_allow_and_deny_apply_per_user(psge):
    users = ["u1", "u2", "u3", "unknown"]
    ranked = group_items(psge.recommend(users, ITEM_COUNT, on_unknown="popular"))
    allow = {"u1": ranked["u1"][4:7], "u3": [], "unknown": ranked["unknown"][2:5]}
    deny = pd.DataFrame({"user": ["u1", "u2"], "item": [ranked["u1"][5], ranked["u2"][0]]})
    keywords = {"k": 3, "allow": allow, "deny": deny, "on_unknown": "popular"}
    histories = group_items(PAIRS[:54]) | {"u0": [], "unknown": []}

    by_user = group_items(psge.recommend(users, **keywords))
    by_history = group_items(psge.recommend_for(histories, **keywords))

    expected = {"u1": ranked["u1"][4:7:2], "u2": ranked["u2"][1:4], "unknown": allow["unknown"]}
    assert by_user == expected
    assert by_history["u1"] == expected["u1"]


def test_unknown_users_are_skipped_on_request(psge):
    frame = psge.recommend(["nobody", "u1", "[PAD]"], on_unknown="skip")

    assert group_items(frame) == group_items(psge.recommend("u1"))


def test_unknown_users_get_popular_items_on_request(psge):
    users = ["nobody", "u1", "[PAD]"]
    degrees = PAIRS["item_id"].value_counts()

    frame = psge.recommend(users, k=2, on_unknown="popular", deny=degrees.index[0], beta_tilde=0)

    assert list(group_items(frame)) == users
    assert list(frame["score"][:2]) == list(degrees[1:3])


def test_unknown_history_items_are_ignored_and_reported(psge):
    frame = psge.recommend_for({"a": ["i1", "x", "i1"], "b": ["y"]}, on_unknown="skip")

    assert frame.attrs["unknown_items"] == ["x", "y"]
    assert group_items(frame) == group_items(psge.recommend_for({"a": "i1"}))


def test_empty_matrix_row_is_unknown_user():
    R = (np.random.default_rng(0).random((30, 25)) < np.linspace(0.1, 0.6, 25)).astype(float)
    R[4] = 0

    recommender = Recommender.fit(sp.csr_array(R), rank=4)

    assert recommender.users_without_training == [4]
    assert 4 not in recommender.users
    with pytest.raises(SpectralError, match="unknown users: '4'"):
        recommender.recommend(4)
    popular_items = list(np.argsort(-R.sum(0), kind="stable")[:3])
    assert list_top_items(recommender, 4, k=3, on_unknown="popular") == popular_items


def test_repeatable_model_excludes_known_items_only_on_request():
    recommender = Recommender.fit(PAIRS, rank=6, repeatable=True)
    history = group_items(PAIRS)["u1"]

    for recommend, users in (
        (recommender.recommend, "u1"),
        (recommender.recommend_for, {"u1": history}),
    ):
        assert len(recommend(users, ITEM_COUNT)) == ITEM_COUNT
        assert len(recommend(users, ITEM_COUNT, exclude_known=True)) == ITEM_COUNT - len(history)


@pytest.mark.parametrize("name", ["PSGE", "AdjNormLRGCCF"])
def test_exported_vectors_reproduce_scores_and_similarities(name):
    recommender = Recommender.fit(PAIRS, name, **get_small_settings(name))

    recommender.export("vectors.npz")

    arrays = np.load("vectors.npz")
    user_vectors = pd.DataFrame(arrays["user_vectors"], arrays["user_ids"])
    item_vectors = pd.DataFrame(arrays["item_vectors"], arrays["item_ids"])
    frame = recommender.recommend("u2")
    dot_products = item_vectors.loc[frame["item_id"]] @ user_vectors.loc["u2"]
    np.testing.assert_allclose(frame["score"], dot_products, atol=1e-6)
    unit_vectors = item_vectors.div(np.linalg.norm(item_vectors, axis=1), axis=0)
    top_cosines = (unit_vectors @ unit_vectors.loc["i4"]).drop("i4").nlargest(5)
    similar = recommender.similar_items("i4", k=5)
    assert list(similar["item_id"]) == list(top_cosines.index)
    np.testing.assert_allclose(similar["score"], top_cosines, atol=1e-6)


def test_similar_items_of_all_items_match_single_query(psge):
    psge.set_titles({"i4": "Up"})

    frame = psge.similar_items(k=ITEM_COUNT - 1)

    rows = frame[frame["similar_to"] == "i7"].reset_index(drop=True)
    pd.testing.assert_frame_equal(psge.similar_items(["i7"], ITEM_COUNT - 1), rows, atol=1e-6)
    assert "i7" not in set(rows["item_id"])


def test_frame_of_titles_selects_most_frequent_title(psge):
    log = pd.DataFrame({"item": ["i4", "i4", "i4", "i5"], "name": ["Up", "damaged", "Up", None]})

    frame = psge.set_titles(log).similar_items(k=ITEM_COUNT - 1)

    assert list(frame) == ["similar_to", "item_id", "rank", "score", "title"]
    assert set(frame["title"][frame["item_id"] == "i4"]) == {"Up"}
    assert set(frame["title"]) == {"Up", ""}


def test_new_titles_replace_earlier_ones(psge):
    psge.set_titles({"i1": "Up"}).set_titles({"i1": "Heat"})

    assert psge.recommend_for({"a": "i2"}, allow="i1")["title"][0] == "Heat"


@pytest.mark.parametrize(
    ("method", "argument", "keywords", "message"),
    [
        pytest.param("recommend", "u1", {"k": 0}, "k must be .* at least 1, got 0", id="k"),
        pytest.param("recommend", "u1", {"on_unknown": "x"}, "on_unknown must be", id="policy"),
        pytest.param("recommend", "u1", {"beta_tilde": np.nan}, "finite", id="beta_tilde"),
        pytest.param(
            "recommend",
            ["nobody", "u1", "[PAD]"],
            {},
            r"unknown users: 'nobody', '\[PAD\]'",
            id="unknown_users",
        ),
        pytest.param("similar_items", "x", {}, "unknown item 'x'", id="unknown_item"),
        pytest.param("recommend_for", ["i1"], {}, "must be a dict", id="history_list"),
        pytest.param("recommend_for", {"b": []}, {}, "without a known item: 'b'", id="no_history"),
        pytest.param("recommend_for", {"a": {"i1": 50}}, {}, "not accept counts", id="counts"),
    ],
)
def test_invalid_request_is_rejected(psge, method, argument, keywords, message):
    with pytest.raises(SpectralError, match=message):
        getattr(psge, method)(argument, **keywords)


@pytest.mark.parametrize(
    ("data", "keywords", "message"),
    [
        pytest.param(PAIRS, {"model": "BPR"}, "cannot be served", id="builtin_model"),
        pytest.param(PAIRS, {"rnak": 3}, "did you mean rank", id="misspelled_key"),
        pytest.param(PAIRS[:0], {}, "no interactions", id="empty"),
        pytest.param(PAIRS.replace("i1", None), {}, "rows have no item_id", id="missing_item"),
        pytest.param(
            PAIRS.set_axis(["a", "b"], axis=1),
            {},
            "user= accepts one of: a, b",
            id="unknown_labels",
        ),
        pytest.param([[1, 2]], {}, "got list", id="list"),
        pytest.param(
            TIMED_PAIRS, {"rank": 3, "time": "at"}, "day or the month first", id="ambiguous_date"
        ),
        pytest.param(TIMED_PAIRS, {"weight": "quantity"}, "not accept weight", id="psge_weight"),
        pytest.param(
            TIMED_PAIRS,
            {"model": "AdjNormLightGCN", "weight": "quantity"},
            "not accept weight",
            id="graph_model_weight",
        ),
    ],
)
def test_invalid_fit_is_rejected(data, keywords, message):
    with pytest.raises(SpectralError, match=message):
        Recommender.fit(data, **keywords)


def test_pickled_builtin_checkpoint_is_rejected(toy_settings):
    checkpoint = run("BPR", epochs=1, **toy_settings).checkpoint

    with pytest.raises(SpectralError, match="cannot be served"):
        Recommender.load(checkpoint)


def test_integer_id_equals_decimal_spelling():
    frame = pd.DataFrame({"user": ["196", "196.0", "7"], "item": ["a", "b", "a"]})

    recommender = Recommender.fit(frame, "MostPop")

    assert recommender.users == ["196", "7"]
    assert recommender.history(196) == ["a", "b"]


@pytest.mark.parametrize(
    ("keywords", "expected_time"),
    [({}, 1704153601), ({"time": "at", "time_format": "%m/%d/%Y"}, 1704153600)],
    ids=["detected", "explicit"],
)
def test_fit_reads_time_column(keywords, expected_time):
    recommender = Recommender.fit(TIMED_PAIRS, rank=3, **keywords)

    assert set(recommender.model.interactions.times) == {expected_time}


@settings(max_examples=15)
@given(st.integers(0, 999), st.sampled_from([None, "first", "last"]), st.integers(0, 4))
def test_fit_filters_match_recbole(seed, deduplication, min_degree):
    random = np.random.default_rng(seed)
    bounds = {"user_id": 25, "item_id": 20, "rating": 5, "timestamp": 10**6}
    frame = pd.DataFrame({name: random.integers(bound, size=400) for name, bound in bounds.items()})
    filters = {
        "rm_dup_inter": deduplication,
        "val_interval": {"rating": "[1,2];(3,inf)"},
        "user_inter_num_interval": f"[{min_degree},inf)",
        "item_inter_num_interval": f"[{min_degree},inf)",
    }
    dataset = write_dataset(frame.to_numpy(), header="\t".join(bounds)) | {"load_col.inter": "*"}
    _, loaders, _ = build_model("MostPop", **dataset, **filters)

    recommender = Recommender.fit(frame, "MostPop", **filters)

    pairs = {
        (str(user), str(item)) for user in recommender.users for item in recommender.history(user)
    }
    assert pairs == {pair for loader in loaders for pair in list_raw_pairs(loader.dataset)}

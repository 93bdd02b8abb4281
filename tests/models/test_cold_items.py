"""Items that occur only in the item features."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from recbole_spectral import Recommender, SpectralError, compare, evaluate, run
from tests.datasets import generate_catalog, write_dataset
from tests.model_helpers import compute_all_scores, fit_trainer

LOG, ITEMS = generate_catalog()
COLD_ITEMS = list(range(108, 120))
WARM_LOG = LOG[~LOG["item_id"].isin(COLD_ITEMS)]
AUTO_KEYS = {"rank": 8, "alpha": 0.3, "beta": 0.4}
CASES = {
    "PSGE": ("PSGE", {"rank": 8}),
    "exact": ("AutoPSGE", AUTO_KEYS),
    "local": ("AutoPSGE", AUTO_KEYS | {"scoring": "local"}),
    "ContentCosine": ("ContentCosine", {}),
}

pytestmark = pytest.mark.usefixtures("short_autopsge_fit")


def fit_case(case, log=WARM_LOG, items=ITEMS, **overrides):
    model, keys = CASES[case]
    return Recommender.fit(log, model, item_features=items, **keys | overrides)


def predict_dense(model, vectors, penalty):
    features = model.feature_matrix.toarray().astype(float)
    is_warm = model.history.sum(0) > 0
    warm = features[is_warm]
    gram = warm.T @ warm + penalty * np.eye(warm.shape[1])
    return features[model.list_cold_items()] @ np.linalg.solve(gram, warm.T @ vectors[is_warm])


def test_psge_matches_dense_formula():
    model = fit_case("PSGE").model
    history = model.history.toarray().astype(float)
    item_scale = history.sum(0).clip(1) ** 0.4
    normalized = history / history.sum(1, keepdims=True).clip(1) ** 0.3 / item_scale
    vectors = np.linalg.svd(normalized)[2][:8].T

    scores = compute_all_scores(model).numpy()

    expected_factors = item_scale[:, None] * vectors
    expected_factors[model.list_cold_items()] = predict_dense(model, expected_factors, penalty=2)
    assert len(model.list_cold_items()) == len(COLD_ITEMS)
    np.testing.assert_allclose(
        scores, history / item_scale @ vectors @ expected_factors.T, atol=1e-3
    )


def test_autopsge_matches_dense_formula():
    model = fit_case("exact", time=False).model
    pipeline = model.get_scoring_pipeline()
    graph_filter = pipeline.statistics.graph_filter
    weights, penalty = model.components.cold_items
    cold_items = model.list_cold_items()
    features = model.feature_matrix.toarray().astype(float)

    scores = compute_all_scores(model).numpy()[:, cold_items]

    vectors = predict_dense(model, graph_filter.item_vectors.double().numpy(), penalty)
    item_weights = float(weights[0]) * graph_filter.history_vectors.double().numpy() @ vectors.T
    item_weights += float(weights[1]) * features @ features[cold_items].T
    history = model.history.toarray().astype(float)
    item_scale = history.sum(0).clip(1) ** -0.4
    normalized = history * history.sum(1, keepdims=True).clip(1) ** -0.3 * item_scale
    neighbors = normalized.T @ normalized * (1 - np.eye(model.n_items))  # There are under 192.
    item_weights += float(weights[2]) * predict_dense(model, neighbors * item_scale, penalty).T
    assert weights.all()
    assert "counts" not in pipeline.weights
    np.testing.assert_allclose(scores, model.history @ item_weights, atol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_cold_item_is_served_like_warm_one(case):
    recommender = fit_case(case)
    recommender.save("model.pth")

    best_cold = recommender.recommend(recommender.users, k=1, allow=COLD_ITEMS)
    one_list = recommender.recommend(recommender.users, k=20)

    assert (best_cold["item_id"] % 6 == best_cold["user_id"] % 6).mean() > 0.9
    assert 0 < one_list["item_id"].isin(COLD_ITEMS).mean() < 0.5
    assert not one_list.duplicated(["user_id", "item_id"]).any()
    loaded = Recommender.load("model.pth")
    pd.testing.assert_frame_equal(loaded.recommend(loaded.users, k=20), one_list)
    assert loaded.feature_types == {"category": "categorical", "price": "numeric"}
    assert (loaded.similar_items(110, k=3)["item_id"] % 6 == 110 % 6).all()
    for row in one_list.groupby(one_list["item_id"].isin(COLD_ITEMS)).head(3).itertuples():
        explanation = loaded.explain(row.user_id, row.item_id)
        assert explanation["contribution"].sum() == pytest.approx(row.score, rel=1e-3)
        assert explanation["fraction"].sum() == pytest.approx(1, rel=1e-4)


@pytest.mark.parametrize("case", ["PSGE", "exact"])
def test_beta_tilde_of_request_matches_that_of_load(case):
    fit_case(case).save("model.pth")
    recommender = Recommender.load("model.pth")

    result = recommender.recommend(0, k=5, allow=COLD_ITEMS, beta_tilde=0.1)

    expected = Recommender.load("model.pth", beta_tilde=0.1).recommend(0, k=5, allow=COLD_ITEMS)
    pd.testing.assert_frame_equal(result, expected, rtol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_update_adds_recommendable_item(case, run_cli):
    fit_case(case).save("model.pth")
    Path("new.csv").write_text("Item ID;Category;Price\n900;2;0,5\n")

    status, stdout, _ = run_cli("update", "model.pth", "--item_features", "new.csv")

    recommender = Recommender.load("model.pth")
    lists = recommender.recommend(recommender.users, k=20)
    assert status == 0
    assert "1 new items" in stdout
    assert (lists.loc[lists["item_id"] == 900, "user_id"] % 6).mode().tolist() == [2]
    assert recommender.update(LOG.tail(1).assign(item_id=901)).similar_items(900).shape[0] == 10


def test_encoding_applies_to_feature_file():
    ITEMS.to_csv("items.txt", sep="\t", index=False, encoding="utf-16")

    recommender = fit_case("PSGE", items="items.txt", encoding="utf-16")

    expected = fit_case("PSGE").recommend(0, k=50)
    recommender.update(item_features="items.txt", encoding="utf-16")
    pd.testing.assert_frame_equal(recommender.recommend(0, k=50), expected, atol=1e-3)


def test_first_features_of_update_are_fitted():
    recommender = Recommender.fit(WARM_LOG, "AutoPSGE", **AUTO_KEYS)

    recommender.update(item_features=ITEMS)

    assert recommender.model.components.cold_items.weights is not None
    assert recommender.recommend(2, k=1, allow=COLD_ITEMS)["item_id"].item() % 6 == 2


@pytest.mark.parametrize("scoring", ["exact", "local"])
def test_content_similarity_is_selected_for_sparse_log(scoring):
    log, items = generate_catalog(user_count=400, item_count=2400, category_count=80)

    recommender = fit_case(scoring, log, items, time=False, head=False)

    assert recommender.model.gains["content"]["admitted"]
    row = recommender.recommend(0, k=1, allow=log["item_id"].unique()).iloc[0]
    contributions = recommender.explain(0, row["item_id"])["contribution"]
    assert contributions.sum() == pytest.approx(row["score"], rel=1e-3)


def test_other_model_stores_features_without_effect(caplog):
    expected = Recommender.fit(WARM_LOG, "EASE")

    recommender = Recommender.fit(WARM_LOG, "EASE", item_features=ITEMS)

    assert "EASE does not score from item_features" in caplog.text
    assert list(recommender.feature_types) == ["category", "price"]
    pd.testing.assert_frame_equal(recommender.recommend(0, k=200), expected.recommend(0, k=200))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"item_features": ITEMS.assign(item_id=ITEMS["item_id"] + 500)}, "no item ID in common"),
        ({"feature_types": {"price": "text"}}, "feature_types requires item_features"),
        ({"item_features": ITEMS, "feature_types": {"price": "number"}}, "price must be"),
        ({}, "ContentCosine needs item features"),
    ],
)
def test_invalid_features_are_rejected(keywords, message):
    with pytest.raises(SpectralError, match=message):
        Recommender.fit(WARM_LOG, "ContentCosine", **keywords)


def write_splits(test_rows):
    ITEMS.to_csv("items.csv", index=False)
    pairs = list(WARM_LOG[["user_id", "item_id"]].itertuples(index=False))
    return write_dataset(pairs[10:], pairs[:10], test_rows)


@pytest.mark.parametrize("case", ["PSGE", "exact"])
def test_test_rows_of_cold_items_do_not_affect_scores(case):
    def compute_scores(test_rows):
        model, keys = CASES[case]
        settings = write_splits(test_rows) | keys
        trainer, loaders = fit_trainer(model, item_features="items.csv", **settings)
        item_ids = loaders.splits.raw_ids[1]
        return compute_all_scores(trainer.model)[:, np.argsort(item_ids)]

    scores = compute_scores([(user, 108) for user in range(1, 200)])

    torch.testing.assert_close(compute_scores([(5, 108), (7, 109)]), scores, rtol=0, atol=1e-6)


@pytest.mark.usefixtures("skip_figures")
def test_features_do_not_change_run_of_other_model():
    settings = write_splits([(user, user % 100) for user in range(1, 200)]) | {"epochs": 1}
    models = [{"model": "PSGE", "rank": 8}, "AdjNormLightGCN"]

    results = compare(models, item_features="items.csv", out="out", **settings)

    expected = run("AdjNormLightGCN", **settings).test_result
    assert results.loc[1, list(expected)].to_dict() == expected
    assert results.loc[0, "cold_items_exposure@10"] > 0


def test_filtered_items_do_not_return_as_cold_items():
    recommender = fit_case("PSGE", item_inter_num_interval="[18,inf)")

    counts = WARM_LOG["item_id"].value_counts()
    assert set(recommender.items) == set(counts.index[counts >= 18])


def test_item_without_shared_value_is_reported(caplog):
    fit_case("PSGE").update(
        item_features=pd.DataFrame({"item": [900], "category": 77, "price": None})
    )

    assert "so their scores are 0: '900'" in caplog.text


def test_item_file_matches_key():
    settings = write_splits([(user, 108 + user % 6) for user in range(1, 200)]) | {"rank": 8}
    header = ["item_id:token", "category:token", "price:float", "unused:token"]
    ITEMS.assign(unused=ITEMS["item_id"] % 5).to_csv(
        "dataset/toy/toy.item", sep="\t", index=False, header=header
    )
    load_col = {"inter": ["user_id", "item_id"], "item": ["item_id", "category", "price"]}

    result = run("PSGE", load_col=load_col, topk=20, **settings)

    assert result.segments["cold_items"]["recall@20"] > 0.5
    assert run("PSGE", item_features="items.csv", topk=20, **settings).segments == result.segments
    assert evaluate(result.checkpoint).test_result == result.test_result
    assert (
        Recommender.load(result.checkpoint).similar_items(110, k=1)["item_id"].astype(int).item()
        % 6
        == 2
    )


@pytest.mark.usefixtures("skip_figures")
def test_changed_feature_file_invalidates_stored_run():
    settings = write_splits([(1, 109)]) | {"item_features": "items.csv", "out": "out"}
    first_results = compare("ContentCosine", **settings)
    ITEMS.assign(category=ITEMS["item_id"] % 5).to_csv("items.csv", index=False)

    assert compare("ContentCosine", **settings)["run"][0] != first_results["run"][0]
    assert "cold_items_exposure@10" in first_results

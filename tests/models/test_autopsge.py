"""AutoPSGE selects the components that match the pattern of a synthetic log, and no others."""

from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch

from recbole_spectral import Recommender, SpectralError, compare, evaluate, run
from recbole_spectral.models.autopsge import fit
from recbole_spectral.models.autopsge.feature_selection import _fit_weights, _TrainingSet
from recbole_spectral.models.autopsge.objective import LabeledCandidates
from recbole_spectral.models.autopsge.reranker import fit_reranker
from tests.datasets import write_dataset
from tests.model_helpers import build_model, compute_all_scores
from tests.models.autopsge_helpers import (
    FAST_SETTINGS,
    TEMPORAL_SPLIT_SETTINGS,
    TIMESTAMP_HEADER,
    generate_log,
    get_selected_groups,
    write_log,
)

TEMPORAL_GROUPS = {"trend", "recency", "transitions", "habits"}
LEAVE_ONE_OUT_SETTINGS = {"eval_args": {"order": "TO", "split": {"LS": "valid_and_test"}}}


def assert_histories_score_like_fitted_users(recommender, recommendations):
    rows = recommender.model.interactions
    log = pd.DataFrame(
        {
            "user": recommender.snapshot.users.get_raw_ids(rows.users),
            "item": recommender.snapshot.items.get_raw_ids(rows.items),
            "time": rows.times,
        }
    )
    histories = log[log["user"].isin(recommendations["user_id"])].sort_values("user", kind="stable")
    actual = recommender.recommend_for(histories, exclude_known=False, beta_tilde=0.1)
    pd.testing.assert_frame_equal(actual, recommendations, rtol=1e-4)


def assert_explanations_match_scores(recommender, recommendations, gains):
    adjustments = {f"[{name}]" for name in get_selected_groups(gains) & {"trend", "head"}}
    for user, item, _, score in recommendations.itertuples(index=False):
        explanation = recommender.explain(user, item, beta_tilde=0.1)
        assert explanation["contribution"].sum() == pytest.approx(score, rel=1e-3)
        assert set(explanation["item_id"]) == {*recommender.history(user), *adjustments}


@pytest.mark.parametrize(
    ("pattern", "split_settings", "expected_groups"),
    [
        ("trend", TEMPORAL_SPLIT_SETTINGS, {"trend"}),
        ("order", LEAVE_ONE_OUT_SETTINGS, {"recency"}),
        ("habit", TEMPORAL_SPLIT_SETTINGS | {"repeatable": True}, {"repeats", "habits"}),
    ],
    ids=["trend", "order", "habit"],
)
@pytest.mark.usefixtures("short_autopsge_fit")
def test_pattern_is_learned_and_served(pattern, split_settings, expected_groups):
    settings = write_log(generate_log(pattern)) | split_settings | FAST_SETTINGS | {"refit": True}

    result = run("AutoPSGE", **settings)
    baseline = run("AutoPSGE", hold_out="random", head=False, **settings)

    assert expected_groups <= get_selected_groups(result.gains)
    # A trend requires a global current time, which a leave-one-out split does not have.
    assert ("trend" in result.gains) == (pattern != "order")
    assert TEMPORAL_GROUPS.isdisjoint(baseline.gains)
    assert result.test_result["ndcg@10"] > 1.05 * baseline.test_result["ndcg@10"]
    assert evaluate(result.checkpoint).test_result == result.test_result
    assert f"{min(expected_groups)} +" in str(result)

    recommender = Recommender.load(result.checkpoint)
    recommendations = recommender.recommend(["3", "8"], exclude_known=False, beta_tilde=0.1)
    assert_histories_score_like_fitted_users(recommender, recommendations)
    assert_explanations_match_scores(recommender, recommendations[::4], result.gains)

    without_reranker = Recommender.load(run("AutoPSGE", head=False, **settings).checkpoint)
    user, item, _, score = without_reranker.recommend("3").iloc[2]
    contributions = without_reranker.explain(user, item)["contribution"]
    assert contributions.sum() == pytest.approx(score, rel=1e-3)


@pytest.mark.usefixtures("short_autopsge_fit")
def test_transitions_predict_next_item(monkeypatch):
    monkeypatch.setattr(fit, "list_feature_groups", lambda *_: ["transitions"])
    history = [0, 7, 14]

    recommender = Recommender.fit(
        generate_log("order"), "AutoPSGE", hold_out="last_item", head=False, **FAST_SETTINGS
    )

    _, item, _, score = recommender.recommend_for({"a": history}).iloc[0]
    assert get_selected_groups(recommender.model.gains) == {"transitions"}
    assert item == 21
    assert recommender.explain(history, 21)["contribution"].sum() == pytest.approx(score, rel=1e-4)


@pytest.mark.parametrize("pattern", ["trend", "order", None])
@pytest.mark.usefixtures("short_autopsge_fit")
def test_shuffled_timestamps_select_no_temporal_group(pattern):
    log = generate_log(pattern)
    log["time"] = np.random.default_rng(1).permutation(log["time"])

    gains = Recommender.fit(log, "AutoPSGE", head=False, **FAST_SETTINGS).model.gains

    assert {"trend", "recency", "transitions"} <= set(gains)
    assert TEMPORAL_GROUPS.isdisjoint(get_selected_groups(gains))


@pytest.mark.usefixtures("short_autopsge_fit")
def test_fit_does_not_depend_on_valid_and_test_splits():
    log = generate_log("trend")[["user", "item", "time"]]
    train = log[:4800]
    valid = log[4800:5400]
    test = log[5400:]
    changed_valid = valid.assign(time=valid["time"] * 9)
    changed_test = test.assign(item=test["item"][::-1].array, time=5)

    scores = []
    for splits in ((train, valid, test), (train, changed_valid, changed_test)):
        rows_by_split = (split.itertuples(index=False) for split in splits)
        settings = write_dataset(*rows_by_split, header=TIMESTAMP_HEADER)
        _, _, model = build_model("AutoPSGE", **settings, **FAST_SETTINGS)
        scores.append(compute_all_scores(model)[: train["user"].nunique() + 1])
        assert "trend" in get_selected_groups(model.gains)

    assert torch.equal(*scores)


def test_feature_fit_recovers_from_trend_weights_that_overflow():
    generator = torch.Generator().manual_seed(0)
    hits = torch.eye(20).bool()
    labels = LabeledCandidates(
        users=torch.arange(20),
        relevant_counts=torch.ones(20).long(),
        is_valid=torch.ones_like(hits),
        hits=hits,
    )
    features = {"trend": 3 * torch.randn(20, 20, 4, generator=generator)}
    training_set = _TrainingSet(labels, torch.rand(20, 20, generator=generator), features)

    weights = _fit_weights(training_set, {"trend": torch.full((4,), 25.0)})

    assert weights["trend"].abs().max() < 5


@pytest.fixture(scope="module")
def weighted_log():
    """A log in which the noise of weight 1 occurs only in the first half of the time span."""
    log = generate_log("weights", n_users=900, length=8)
    return log[log["weight"].gt(1) | log["time"].lt(5e5)]


def test_weights_determine_recommendations_before_and_after_update(weighted_log, monkeypatch):
    # Recency also separates the noise here. With both feature groups the objective has many
    # nearly equal optima, and rounding decides how much of the signal the weights receive.
    monkeypatch.setattr(fit, "list_feature_groups", lambda *_: ["weights"])

    recommender = Recommender.fit(
        weighted_log, "AutoPSGE", weight="weight", head=False, **FAST_SETTINGS
    )

    # Item 1 is in the cluster 0 to 49, and item 60 in the cluster 50 to 99.
    assert "weights" in get_selected_groups(recommender.model.gains)
    assert recommender.recommend_for({"a": {1: 50, 60: 1}}, 5)["item_id"].lt(50).all()
    assert recommender.recommend_for({"a": {1: 1, 60: 50}}, 5)["item_id"].between(50, 99).all()

    recommender.update(pd.DataFrame({"user": -1, "item": [1, 60], "time": 1e6, "weight": [1, 50]}))

    assert recommender.recommend(-1, 5)["item_id"].between(50, 99).all()


def test_negative_weights_raise(weighted_log):
    with pytest.raises(SpectralError, match="negative or no weight"):
        Recommender.fit(weighted_log.assign(weight=-1), "AutoPSGE", weight="weight")


@pytest.mark.usefixtures("short_autopsge_fit")
def test_run_tries_weights_of_weight_field(weighted_log):
    result = run("AutoPSGE", WEIGHT_FIELD="weight", **write_log(weighted_log), **FAST_SETTINGS)

    assert "weights" in result.gains


@pytest.mark.parametrize("is_learnable", [True, False], ids=["nonlinear_signal", "rank_only"])
def test_reranker_is_selected_only_for_learnable_signal(is_learnable):
    user_count = 1500
    ranks = torch.arange(1.0, 31)
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(user_count, len(ranks), 4, generator=generator)
    features[..., 0] = -ranks.log()
    features[..., 1] = 1
    signal_columns = (features[..., 2] * features[..., 3]).argmax(1)
    random_columns = torch.multinomial(1 / ranks, user_count, True, generator=generator)
    hit_columns = signal_columns if is_learnable else random_columns
    hits = torch.arange(len(ranks)) == hit_columns[:, None]
    labels = LabeledCandidates(
        users=torch.arange(user_count),
        relevant_counts=torch.ones(user_count).long(),
        is_valid=torch.ones_like(hits),
        hits=hits,
    )

    reranker, gain = fit_reranker(features.clone(), labels, seed=0)

    accuracy = (reranker(features).argmax(1) == signal_columns).float().mean()
    assert gain.is_selected == is_learnable
    assert (accuracy > 0.4) == is_learnable


@pytest.mark.usefixtures("skip_figures", "short_autopsge_fit")
def test_refit_reuses_reranker_without_new_search(monkeypatch):
    fit_components = Mock(wraps=fit.fit_components)
    monkeypatch.setattr("recbole_spectral.models.autopsge.model.fit_components", fit_components)
    # On this log the reranker gains 7 or more standard errors; selection requires 2.
    log = generate_log("trend", n_users=1200, n_items=400)
    settings = write_log(log) | TEMPORAL_SPLIT_SETTINGS | FAST_SETTINGS
    models = ["AutoPSGE", {"model": "AutoPSGE", "label": "linear", "head": False}]

    results = compare(models, refit=True, out="out", **settings)

    checkpoint = torch.load(results["checkpoint"][0], weights_only=True)
    assert fit_components.call_count == len(models)
    assert results["gain_head"][0] > 0
    assert results["ndcg@10"][0] > results["ndcg@10"][1]
    assert "head +" in Path("out/report.html").read_text()
    assert checkpoint["other_parameter"]["learned"]["head"]


@pytest.mark.usefixtures("short_autopsge_fit")
def test_single_visit_per_user_falls_back_to_random_holdout(caplog):
    log = generate_log(None, n_users=100)

    without_times = Recommender.fit(log[["user", "item"]], "AutoPSGE", **FAST_SETTINGS).model
    single_visit = Recommender.fit(log.assign(time=log["user"]), "AutoPSGE", **FAST_SETTINGS).model

    assert torch.equal(compute_all_scores(single_visit), compute_all_scores(without_times))
    assert "too few users have interactions on both sides" in caplog.text

"""AutoPSGE's local scoring."""

import numpy as np
import pandas as pd
import pytest

from recbole_spectral import Recommender, evaluate, run
from recbole_spectral.data.csr import normalize_by_degrees
from recbole_spectral.models.autopsge import fit, local
from recbole_spectral.models.autopsge import model as model_module
from recbole_spectral.models.autopsge.reranker import fit_reranker
from tests.model_helpers import compute_all_scores
from tests.models.autopsge_helpers import (
    FAST_SETTINGS,
    TEMPORAL_SPLIT_SETTINGS,
    generate_log,
    get_selected_groups,
    write_log,
)


def compute_dense_local_scores(model):
    """Apply the local filter of a model with `FAST_SETTINGS`, with all items as neighbors."""
    history = model.history.toarray().astype(float)
    degrees = history.sum(0).clip(1)
    normalized = normalize_by_degrees(model.history, 0.3, 0.4).toarray()
    max_eigenvalue = 1.01 * float(model.singular_values[0]) ** 2
    hop = normalized.T @ normalized * (1 - np.eye(model.n_items)) * 2 / max_eigenvalue
    pair_log_degrees = np.log(degrees)[model.history.indices]
    z_scores = (np.log(degrees) - pair_log_degrees.mean()) / max(pair_log_degrees.std(), 0.1)
    g_weights, h_weights, tilts = np.split(model.response.numpy(), [10, 20])
    # At rank 8, the six bands have 0, 0, 1, 1, 2 and 4 singular vectors.
    band_by_vector = np.repeat(range(6), [0, 0, 1, 1, 2, 4])
    vectors = model.item_vectors.numpy()
    tilted_vectors = vectors * (1 + np.outer(z_scores, tilts[band_by_vector]))

    def build_filter(weights):
        return weights[0] * hop + vectors * weights[4:][band_by_vector] @ tilted_vectors.T

    inputs = history * degrees**-0.4
    scores = inputs @ build_filter(g_weights) + (inputs * z_scores) @ build_filter(h_weights)
    return scores * degrees**model.beta_tilde


@pytest.mark.usefixtures("short_autopsge_fit")
def test_local_scores_match_dense_formula():
    log = generate_log(None, n_users=300, n_items=180)[["user", "item"]]
    model = Recommender.fit(log, "AutoPSGE", scoring="local", head=False, **FAST_SETTINGS).model

    scores = compute_all_scores(model).numpy()

    expected = compute_dense_local_scores(model)
    np.testing.assert_allclose(scores[:, 1:].clip(0), expected[:, 1:].clip(0), rtol=1e-5, atol=1e-5)


def fit_selected_reranker(*args):
    reranker, gain = fit_reranker(*args)
    return reranker, gain._replace(is_selected=True)


def assert_shortlists_match_full_scores(recommender):
    """Compare the top 8, which come from a pool of 32, with the top 60, which need all scores."""
    users = recommender.users[:50]
    for options in (
        {},
        {"beta_tilde": -0.5},
        {"exclude_known": False},
        {"allow": recommender.items[::9]},
    ):
        top_8 = recommender.recommend(users, 8, **options)
        top_60 = recommender.recommend(users, 60, **options)
        expected = top_60[top_60["rank"] <= 8].reset_index(drop=True)
        pd.testing.assert_frame_equal(top_8, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("pattern", "extra_settings", "expected_groups"),
    [("trend", {}, {"trend", "head"}), ("habit", {"repeatable": True}, {"repeats"})],
    ids=["trend", "habit"],
)
@pytest.mark.usefixtures("short_autopsge_fit")
def test_local_model_is_accurate_and_serves_consistently(
    pattern, extra_settings, expected_groups, monkeypatch
):
    monkeypatch.setattr(model_module, "_MAX_EXACT_WORK", 1e6)
    monkeypatch.setattr(local, "POOL_SIZE", 32)
    # Force the reranker's selection, because its gain on this log is within the sampling noise.
    if pattern == "trend":
        monkeypatch.setattr(fit, "fit_reranker", fit_selected_reranker)
    settings = write_log(generate_log(pattern, n_users=1000))
    settings |= TEMPORAL_SPLIT_SETTINGS | FAST_SETTINGS | extra_settings

    result = run("AutoPSGE", **settings)
    exact_result = run("AutoPSGE", scoring="exact", head=False, **settings)

    assert result.scoring == "local"
    assert exact_result.scoring == "exact"
    assert get_selected_groups(result.gains) >= expected_groups
    assert result.test_result["ndcg@10"] > 0.95 * exact_result.test_result["ndcg@10"]

    # A checkpoint keeps its scoring method under any threshold. GAUC requires all scores.
    monkeypatch.setattr(model_module, "_MAX_EXACT_WORK", 1e20)
    full_result = evaluate(result.checkpoint, metrics=["NDCG", "GAUC"])
    assert full_result.test_result["ndcg@10"] == result.test_result["ndcg@10"]

    recommender = Recommender.load(result.checkpoint)
    assert_shortlists_match_full_scores(recommender)
    recommendations = recommender.recommend(recommender.users[0], 60)
    for user, item, _, score in recommendations[::12].itertuples(index=False):
        contributions = recommender.explain(user, item)["contribution"]
        assert contributions.sum() == pytest.approx(score, abs=1e-4)

    new_rows = {"user_id": ["new"], "item_id": recommender.items[:1], "timestamp": 1e6}
    recommender.update(pd.DataFrame(new_rows))
    assert recommender.model.is_local
    assert len(recommender.recommend("new")) == 10


@pytest.mark.usefixtures("short_autopsge_fit")
def test_update_beyond_size_threshold_keeps_exact_scoring_and_rank(monkeypatch):
    log = generate_log(None, n_users=100)[["user", "item"]]
    recommender = Recommender.fit(log, "AutoPSGE", alpha=0.3, beta=0.4)
    monkeypatch.setattr(model_module, "_MAX_EXACT_WORK", 1)
    monkeypatch.setattr(model_module, "_MAX_LOCAL_RANK", 4)

    model = recommender.update(log[:1].assign(item=3)).model

    assert model.scoring_method == "exact"
    assert len(model.singular_values) == 25

"""The graph filters of GF-CF and AutoPSGE match their dense formulas, and rank accurately."""

import numpy as np
import pytest
import torch

from recbole_spectral import Recommender, SpectralError, run
from recbole_spectral.data.csr import build_binary_matrix
from recbole_spectral.models.autopsge.response import (
    compute_feature_coefficients,
    evaluate_response_curves,
)
from tests import reference
from tests.datasets import generate_pairs, write_dataset
from tests.model_helpers import build_model, compute_all_scores, fit_trainer

# AutoPSGE's filter coefficients: 10 weights of g, 10 weights of h, and the tilts of the 6 bands.
RESPONSE = np.random.default_rng(0).normal(size=26).tolist()


@pytest.fixture
def multi_block_settings():
    """The settings of a dataset with several blocks of users, repeated rows and isolated nodes."""
    pairs = generate_pairs(150, 70)
    return write_dataset(pairs + pairs[:9], [("u1", "cold")], [("cold_user", "i3")])


def test_gfcf_scores_match_reference(multi_block_settings):
    _, loaders, model = build_model("GFCF", rank=9, low_pass_weight=0.7, **multi_block_settings)
    history = reference.to_dense_matrix(loaders.train.dataset)

    scores = compute_all_scores(model)

    np.testing.assert_allclose(scores, reference.compute_gfcf_scores(history, 9, 0.7), atol=1e-5)


@pytest.mark.parametrize(
    "explicit_values",
    [
        {},
        {"rank": 33, "alpha": 0.15, "beta": 0.55, "beta_tilde": 0.1, "response": RESPONSE},
        {"beta": 0},
    ],
    ids=["all_fitted", "all_explicit", "explicit_beta"],
)
@pytest.mark.usefixtures("short_autopsge_fit")
def test_autopsge_scores_match_reference(multi_block_settings, explicit_values):
    _, loaders, model = build_model(
        "AutoPSGE", head=False, **multi_block_settings, **explicit_values
    )
    history = reference.to_dense_matrix(loaders.train.dataset)

    scores = compute_all_scores(model)

    alpha, beta = model.get_exponents()
    fitted_values = {
        "rank": len(model.singular_values),
        "alpha": alpha,
        "beta": beta,
        "beta_tilde": model.beta_tilde,
        "response": model.response.tolist(),
    }
    expected = reference.compute_autopsge_scores(history, **fitted_values | explicit_values)
    np.testing.assert_allclose(scores, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.usefixtures("short_autopsge_fit")
def test_response_features_and_curves_match_filter(multi_block_settings):
    _, _, model = build_model("AutoPSGE", **multi_block_settings)
    basis = model.build_basis(model.history, 0.3, 0.4, 33)
    response = torch.tensor(RESPONSE)
    users = np.arange(1, 100)
    histories = model.history[users]
    unseen_items = torch.from_numpy(np.argsort(histories.toarray(), kind="stable")[:, 1:20])

    features = basis.compute_features(users, unseen_items)

    intercepts, slopes = (features @ compute_feature_coefficients(response)).unbind(2)
    expected = basis.build_filter(response, 0).compute_scores(histories).gather(1, unseen_items)
    scores = intercepts + slopes * basis.z_scores[unseen_items]
    torch.testing.assert_close(scores, expected, atol=1e-4, rtol=0)

    response[10:] = 0  # Only g remains, whose eigenvectors are the singular vectors.
    items = np.arange(model.n_items)
    identity = build_binary_matrix(items, items, (model.n_items, model.n_items))
    input_scale = basis.channel_weights[0].clamp_min(1e-9)[:, None]
    filter_matrix = basis.build_filter(response, 0).compute_scores(identity) / input_scale
    eigenvalues = (basis.svd.right_vectors.T @ filter_matrix @ basis.svd.right_vectors).diagonal()

    curves = evaluate_response_curves(response, basis.svd.values)

    np.testing.assert_allclose(eigenvalues, curves["g"][:33], atol=1e-3)


@pytest.mark.usefixtures("short_autopsge_fit")
def test_autopsge_fit_is_independent_of_test_split():
    pairs = generate_pairs(150, 70)
    train_pairs = [pair for index, pair in enumerate(pairs) if index % 5 > 1]

    first_state, second_state = (
        fit_trainer("AutoPSGE", **write_dataset(train_pairs, test_pairs))[0].model.state_dict()
        for test_pairs in (pairs[::5], pairs[1::5])
    )

    torch.testing.assert_close(first_state, second_state, atol=0, rtol=0)


@pytest.mark.parametrize(("size", "cluster_count"), [(20, 2), (60, 2), (60, 5), (200, 2)])
@pytest.mark.parametrize("seed", [1, 2])
def test_autopsge_recovers_clusters_despite_small_holdouts(size, cluster_count, seed):
    pairs = [
        (user, item)
        for user in range(size)
        for item in range(size)
        if (user - item) % cluster_count == 0 and user != item
    ]
    history = build_binary_matrix(*zip(*pairs, strict=True), (size, size))

    recommendations = Recommender.fit(history, "AutoPSGE", seed=seed).recommend(range(size), 1)

    assert (recommendations["user_id"] == recommendations["item_id"]).all()


def test_default_autopsge_outperforms_psge_and_gfcf_on_ml_100k():
    ndcg = {
        name: run(name, "ml-100k").test_result["ndcg@10"] for name in ("AutoPSGE", "PSGE", "GFCF")
    }

    assert ndcg["AutoPSGE"] > max(ndcg["PSGE"], ndcg["GFCF"]) + 0.02


@pytest.mark.parametrize(
    "pairs",
    [[(0, 0), (1, 1)], [(user, item) for user in range(9) for item in range(9)]],
    ids=["disconnected_pairs", "complete_graph"],
)
def test_autopsge_serves_degenerate_data(pairs):
    history = build_binary_matrix(*zip(*pairs, strict=True), (10, 10))

    recommender = Recommender.fit(history, "AutoPSGE")

    assert np.isfinite(recommender.recommend(0)["score"]).all()
    with pytest.raises(SpectralError, match="has no vectors"):
        recommender.export("vectors.npz")

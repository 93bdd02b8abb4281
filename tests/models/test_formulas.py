"""Scores, losses and gradients match the dense formulas and RecBole's builtin models."""

import numpy as np
import pytest
import torch

from tests import reference
from tests.model_helpers import build_model, compute_all_scores, get_edge_matrix, sample_triples
from tests.numerics import assert_relatively_close


def compute_gradient(model, loss):
    """Return the gradient of the layer-0 embeddings, with one row per node."""
    weights = (model.user_embedding.weight, model.item_embedding.weight)
    return torch.cat(torch.autograd.grad(loss, weights))


def compute_view_adjacencies(view, r):
    return [reference.compute_adjacency(get_edge_matrix(graph), r) for graph in view]


def compute_contrastive_loss(model, weights, users, positives):
    """Return the reference InfoNCE loss of the users plus that of the positives' nodes."""
    views = [
        reference.compute_embeddings(weights, compute_view_adjacencies(view, model.options.r))
        for view in model.get_views()
    ]
    return reference.compute_contrastive_losses(
        views, model.n_users, users, positives, model.options.ssl_tau
    ).mean()


@pytest.mark.parametrize(
    ("name", "settings", "exponents"),
    [
        pytest.param("PSGE", {}, (0.3, 0.4, 0.4), id="defaults"),
        pytest.param("PSGE", {"alpha": 0.8, "beta": -0.2}, (0.8, -0.2, -0.2), id="negative_beta"),
        pytest.param("PSGE", {"beta_tilde": -0.5}, (0.3, 0.4, -0.5), id="negative_beta_tilde"),
        pytest.param("PSGE", {"beta_tilde": 0}, (0.3, 0.4, 0), id="zero_beta_tilde"),
        pytest.param("SGMC", {}, (0.5, 0.5, 0.5), id="SGMC"),
        pytest.param("PureSVD", {}, (0, 0, 0), id="PureSVD"),
    ],
)
def test_psge_scores_match_reference(cold_start_settings, name, settings, exponents):
    _, loaders, model = build_model(name, rank=9, **cold_start_settings, **settings)
    history = reference.to_dense_matrix(loaders.train.dataset)
    expected = reference.compute_psge_scores(history, 9, *exponents)

    np.testing.assert_allclose(compute_all_scores(model), expected, atol=1e-5)


def test_psge_scores_match_reference_with_iterative_solver(monkeypatch):
    monkeypatch.setattr("recbole_spectral.math.svd._MAX_DENSE_SIZE", 0)
    _, loaders, model = build_model("PSGE", dataset="ml-100k", use_gpu=False)
    history = reference.to_dense_matrix(loaders.train.dataset)
    expected = reference.compute_psge_scores(history, 80, 0.3, 0.4, 0.4)

    np.testing.assert_allclose(compute_all_scores(model), expected, atol=2e-4)


def test_most_pop_scores_are_item_degrees(cold_start_settings):
    _, loaders, model = build_model("MostPop", **cold_start_settings)
    item_degrees = reference.to_dense_matrix(loaders.train.dataset).sum(0)

    assert (compute_all_scores(model).numpy() == item_degrees).all()


@pytest.mark.parametrize("r", [-0.5, 0.5, 1, 1.25])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        pytest.param("AdjNormLightGCN", {"n_layers": 0}, id="lightgcn_0_layers"),
        pytest.param("AdjNormLightGCN", {"n_layers": 1}, id="lightgcn_1_layer"),
        pytest.param("AdjNormLightGCN", {}, id="lightgcn"),
        pytest.param("AdjNormLRGCCF", {"n_layers": 1}, id="lrgccf_1_layer"),
        pytest.param("AdjNormLRGCCF", {}, id="lrgccf"),
        pytest.param("AdjNormSGL", {"type": "ED"}, id="sgl_edge_dropout"),
        pytest.param("AdjNormSGL", {"type": "nd", "ssl_tau": 0.01}, id="sgl_node_dropout"),
        pytest.param("AdjNormSGL", {"type": "RW", "n_layers": 2}, id="sgl_random_walk"),
    ],
)
def test_adjnorm_scores_loss_and_gradient_match_reference(cold_start_settings, name, settings, r):
    _, loaders, model = build_model(
        name, r=r, reg_weight=0.3, embedding_size=6, **cold_start_settings, **settings
    )
    history = reference.to_dense_matrix(loaders.train.dataset)
    n_users = model.n_users
    is_lrgccf = name == "AdjNormLRGCCF"
    graphs = [reference.compute_adjacency(history, r, is_lrgccf)] * model.options.n_layers

    # float32 runs the CPU kernels, and float64 runs the sparse product that a GPU uses.
    for dtype, tolerance in ((torch.float32, 2e-4), (torch.float64, 1e-10)):
        model.to(dtype)
        weights = torch.cat([model.user_embedding.weight, model.item_embedding.weight])
        weights = weights.detach().double().requires_grad_()
        embeddings = reference.compute_embeddings(weights, graphs, concatenate=is_lrgccf)
        expected_scores = embeddings[:n_users] @ embeddings[n_users:].T
        assert_relatively_close(compute_all_scores(model), expected_scores, tolerance)

        # Each batch size takes another code path: the last layer is computed only for the batch's
        # nodes; their rows are gathered from full layers; or full matrices are scored in blocks.
        for batch_size in (4, 20, 2100):
            batch = sample_triples(model, batch_size)
            users = batch["user_id"]
            positives = batch["item_id"] + n_users
            negatives = batch["neg_item_id"] + n_users
            expected_loss = reference.compute_bpr_loss(
                embeddings, weights, users, positives, negatives, reg_weight=0.3
            )
            if name == "AdjNormSGL":
                expected_loss += 0.05 * compute_contrastive_loss(model, weights, users, positives)
            (expected_gradient,) = torch.autograd.grad(expected_loss, weights, retain_graph=True)

            loss = model.calculate_loss(batch)

            assert_relatively_close(loss, expected_loss, tolerance)
            assert_relatively_close(compute_gradient(model, loss), expected_gradient, tolerance)


@pytest.mark.parametrize(("view_type", "graphs_per_view"), [("ED", 1), ("ND", 1), ("RW", 3)])
def test_sgl_resamples_views_at_drop_ratio_each_epoch(toy_settings, view_type, graphs_per_view):
    _, _, model = build_model("AdjNormSGL", type=view_type, drop_ratio=0.2, **toy_settings)
    history = model.history.toarray()
    distinct_graphs = set()

    for _ in range(2):
        views = model.train().get_views()

        assert model.get_views() is views
        for edges in map(get_edge_matrix, views[0] + views[1]):
            distinct_graphs.add(edges.tobytes())
            assert (edges <= history).all()
            if view_type == "ND":
                user_mask = edges.any(1)
                item_mask = edges.any(0)
                assert (edges == history * np.outer(user_mask, item_mask)).all()
                assert user_mask.sum() == 48
                assert item_mask.sum() == 40
            else:
                assert edges.sum() == int(0.8 * history.sum())
    assert len(distinct_graphs) == 4 * graphs_per_view


def test_symmetric_adjnorm_lightgcn_matches_builtin_lightgcn(cold_start_settings):
    settings = {"n_layers": 3, "reg_weight": 0.1, **cold_start_settings}
    _, _, model = build_model("AdjNormLightGCN", r=0.5, **settings)
    _, _, builtin = build_model("LightGCN", require_pow=True, **settings)
    batch = sample_triples(model, 100)

    assert builtin.norm_adj_matrix._nnz() == 2 * model.history.nnz > 0
    torch.testing.assert_close(model.state_dict(), builtin.state_dict())
    torch.testing.assert_close(compute_all_scores(model), compute_all_scores(builtin))

    loss = model.calculate_loss(batch)
    expected_loss = builtin.calculate_loss(batch).sum()

    torch.testing.assert_close(loss, expected_loss)
    torch.testing.assert_close(
        compute_gradient(model, loss), compute_gradient(builtin, expected_loss)
    )


@pytest.mark.parametrize("view_type", ["ED", "ND", "RW"])
def test_symmetric_adjnorm_sgl_matches_builtin_sgl(toy_settings, view_type):
    _, _, model = build_model("AdjNormSGL", r=0.5, type=view_type, reg_weight=0, **toy_settings)
    _, _, builtin = build_model("SGL", type=view_type, reg_weight=0, **toy_settings)
    torch.testing.assert_close(compute_all_scores(model), compute_all_scores(builtin))

    builtin.sub_graph1, builtin.sub_graph2 = (
        [adjacency.float().to_sparse() for adjacency in compute_view_adjacencies(view, 0.5)]
        for view in model.get_views()
    )
    first_users, first_items = builtin.forward(builtin.sub_graph1)
    second_users, second_items = builtin.forward(builtin.sub_graph2)
    batch = sample_triples(model, 100)
    users, positives, negatives = batch.interaction.values()
    bpr_loss = builtin.calc_bpr_loss(
        *builtin.forward(builtin.train_graph), users, positives, negatives
    )
    # RecBole's InfoNCE counts the padding rows as nodes, so they are removed from its arguments.
    ssl_loss = builtin.calc_ssl_loss(
        users - 1,
        positives - 1,
        first_users[1:],
        second_users[1:],
        first_items[1:],
        second_items[1:],
    )
    expected_loss = (bpr_loss + ssl_loss).sum() / len(users)

    loss = model.calculate_loss(batch)

    torch.testing.assert_close(loss, expected_loss)
    torch.testing.assert_close(
        compute_gradient(model, loss), compute_gradient(builtin, expected_loss)
    )

"""Ridge regression and content similarity, against dense float64 formulas."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
import torch

from recbole_spectral import SpectralError
from recbole_spectral.data.csr import build_binary_matrix
from recbole_spectral.data.ids import IdMap
from recbole_spectral.data.item_features import FeatureColumn, ItemFeatures
from recbole_spectral.math import content, ridge
from recbole_spectral.math.content import ContentSimilarity, predict_cold_vectors
from recbole_spectral.math.sparse import SparseMatrix

FEATURES = sp.random_array((90, 70), density=0.1, format="csr", rng=0, dtype="f4")
TARGETS = np.random.default_rng(0).normal(size=(90, 67))


@pytest.mark.parametrize("dense_limit", [0, 70], ids=["iterative", "direct"])
def test_ridge_matches_normal_equations(dense_limit, monkeypatch):
    monkeypatch.setattr(ridge, "MAX_DENSE_FEATURE_COUNT", dense_limit)
    dense = FEATURES.toarray().astype(float)
    targets = np.c_[TARGETS, np.zeros(90)]

    result = ridge.solve_ridge(SparseMatrix(FEATURES), torch.tensor(targets).float(), 0.5)

    expected = np.linalg.solve(dense.T @ dense + 0.5 * np.eye(70), dense.T @ targets)
    np.testing.assert_allclose(result, expected, atol=0.01)


def test_iteration_limit_reports_residual(monkeypatch):
    monkeypatch.setattr(ridge, "MAX_DENSE_FEATURE_COUNT", 0)
    monkeypatch.setattr(ridge, "_MAX_ITERATIONS", 1)

    with pytest.raises(SpectralError, match=r"residual is 0\.\d+ and the tolerance is 0\.001"):
        ridge.solve_ridge(SparseMatrix(FEATURES), torch.tensor(TARGETS).float(), 0.5)


@pytest.mark.parametrize("feature_count", [70, 25], ids=["all_features", "frequent_features"])
def test_score_regression_matches_dense_formula(feature_count, monkeypatch):
    monkeypatch.setattr(content, "MAX_DENSE_FEATURE_COUNT", feature_count)
    history = build_binary_matrix(np.arange(80) % 5, np.arange(80), (5, 90))
    warm_scores = sp.random_array((5, 90), density=0.3, format="csr", rng=1)
    regression = content.ColdScoreRegression(SparseMatrix(FEATURES), history, 0.5)

    scores = regression.compute_scores(warm_scores)

    dense = FEATURES.toarray().astype(float)
    dense = dense[:, np.argsort(-(dense > 0).sum(0), kind="stable")[:feature_count]]
    gram = dense[:80].T @ dense[:80] + 0.5 * np.eye(feature_count)
    expected = warm_scores.toarray()[:, :80] @ dense[:80] @ np.linalg.solve(gram, dense[80:].T)
    np.testing.assert_allclose(scores, expected, atol=1e-4)


def test_similarity_matches_dense_product():
    histories = sp.random_array((5, 90), density=0.2, format="csr", rng=1)
    items = torch.tensor(np.random.default_rng(0).integers(90, size=(5, 8)))
    similarity = ContentSimilarity(SparseMatrix(FEATURES))

    scores_at = similarity.compute_scores_at(histories, histories.data[:, None] * [1, 2], items)

    expected = histories.toarray() @ FEATURES.toarray() @ FEATURES.toarray().T
    np.testing.assert_allclose(similarity.compute_scores(histories), expected, atol=1e-5)
    expected_at = np.take_along_axis(expected, items.numpy(), 1)[..., None] * [1, 2]
    np.testing.assert_allclose(scores_at, expected_at, atol=1e-5)


def test_memory_is_linear_in_nonzero_features():
    item_count = 500_000
    token_count = 100_000
    tokens = np.random.default_rng(0).integers(token_count, size=3 * item_count)
    rows = np.arange(1, item_count + 1).repeat(3)
    counts = build_binary_matrix(rows, tokens, (item_count + 1, token_count)).astype("f4")
    items = IdMap(list(map(str, range(item_count))))
    column = FeatureColumn("multi_valued", counts, list(map(str, range(token_count))))
    warm_items = np.arange(1, item_count, 2)
    history = build_binary_matrix(warm_items * 0, warm_items, (1, item_count + 1))

    matrix = ItemFeatures(items, {"tags": column}).encode_items(items)
    tracemalloc.start()
    vectors = predict_cold_vectors(matrix, history, torch.ones(item_count + 1, 4))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert matrix.nnz <= counts.nnz
    assert vectors.shape == (item_count // 2, 4)
    assert 0.3 < vectors.mean() < 1  # The penalty shrinks the prediction of the constant 1.
    assert peak_bytes < 60 * counts.nnz

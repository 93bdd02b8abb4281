"""The truncated SVD matches a dense float64 reference, or raises ConvergenceError."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st

from recbole_spectral.data.csr import normalize_by_degrees
from recbole_spectral.errors import ConvergenceError
from recbole_spectral.math import dense, svd
from recbole_spectral.math.sparse import SparseMatrix


def create_power_law_matrix(row_count=700, column_count=900):
    row_weights = np.arange(5, row_count + 5) ** -0.5
    column_weights = np.arange(5, column_count + 5) ** -0.5
    probabilities = 4 * np.outer(row_weights, column_weights)
    return sp.csr_array(np.random.default_rng(0).random(probabilities.shape) < probabilities)


def normalize_matrix(matrix, alpha=0.3, beta=0.4):
    return normalize_by_degrees(sp.csr_array(matrix), alpha, beta)


def compute_svd(matrix, rank, seed=0):
    return svd.compute_truncated_svd(SparseMatrix(matrix), rank, seed)


def assert_is_svd(result, matrix, rank):
    """Check the singular values, the orthonormality of the vectors and their residuals."""
    array = matrix.toarray()
    vectors = result.right_vectors.double().numpy()
    expected = np.linalg.svd(array, compute_uv=False)[:rank]
    expected[expected < 1e-6 * expected[0]] = 0
    np.testing.assert_allclose(result.values, expected, rtol=1e-4, atol=1e-6 * expected[0])
    np.testing.assert_allclose(vectors.T @ vectors, np.diag(expected > 0), atol=1e-3)
    residuals = np.linalg.norm(array.T @ (array @ vectors) - vectors * expected**2, axis=0)
    assert (residuals <= 3 * svd.TOLERANCE * expected**2 + 1e-5 * expected[0] ** 2).all()


def add_relative_error(function, size=2e-5):
    generator = torch.Generator().manual_seed(0)

    def compute_inaccurately(*arguments):
        result = function(*arguments)
        return result * (1 + size * torch.randn(result.shape, generator=generator))

    return compute_inaccurately


@pytest.fixture
def disable_dense_solver(monkeypatch):
    monkeypatch.setattr(svd, "_MAX_DENSE_SIZE", 0)
    monkeypatch.setattr(svd, "_compute_dense_eigenpairs", None)


@pytest.mark.usefixtures("disable_dense_solver")
@pytest.mark.parametrize("shape", [(700, 900), (900, 700)], ids=["wide", "tall"])
@pytest.mark.parametrize(
    ("alpha", "beta"), [(0, 0), (0.3, 0.4), (0.5, 0.5), (1, 1), (-0.5, -0.5)], ids=str
)
def test_subspace_matches_dense_svd(shape, alpha, beta):
    matrix = normalize_matrix(create_power_law_matrix(*shape), alpha, beta)
    _, values, right_vectors = np.linalg.svd(matrix.toarray())
    gap = 1 - values[40] / values[39]

    result = compute_svd(matrix, 40)

    assert_is_svd(result, matrix, 40)
    if gap > 1e-4:  # Without a spectral gap, the leading subspace is not unique.
        vectors = result.right_vectors.double().numpy()
        expected_projector = right_vectors[:40].T @ right_vectors[:40]
        tolerance = min(svd.TOLERANCE / gap + 2e-5, 1e-3)
        np.testing.assert_allclose(vectors @ vectors.T, expected_projector, atol=tolerance)


@pytest.mark.usefixtures("disable_dense_solver")
@pytest.mark.parametrize("rank", [30, 150, 190])
def test_repeated_value_is_found_with_full_multiplicity(rank):
    # Each of the 151 connected components has the singular value 1.
    components = [create_power_law_matrix(500, 600), *[np.ones((2, 3))] * 150]
    matrix = normalize_matrix(sp.block_diag(components), 0.5, 0.5)

    assert_is_svd(compute_svd(matrix, rank), matrix, rank)


@pytest.mark.usefixtures("disable_dense_solver")
@pytest.mark.parametrize("matrix_rank", [1, 7])
def test_vectors_beyond_matrix_rank_are_zero(matrix_rank):
    blocks = [
        sp.csr_array(np.ones((700 // matrix_rank, 560 // matrix_rank + index)))
        for index in range(matrix_rank)
    ]
    matrix = normalize_matrix(sp.block_diag(blocks))

    result = compute_svd(matrix, 20)

    assert_is_svd(result, matrix, 20)
    assert not result.right_vectors[:, matrix_rank:].any()


@pytest.mark.usefixtures("disable_dense_solver")
def test_solver_converges_on_identity_matrix():
    matrix = sp.csr_array(sp.eye_array(600))

    assert_is_svd(compute_svd(matrix, 10), matrix, 10)


@pytest.mark.usefixtures("disable_dense_solver")
def test_solver_converges_with_extreme_degree_exponents():
    matrix = normalize_matrix(create_power_law_matrix(), 4, 4)

    assert_is_svd(compute_svd(matrix, 40), matrix, 40)


@pytest.mark.usefixtures("disable_dense_solver")
def test_solver_converges_when_float32_row_sums_exceed_tolerance():
    user_count = 150_000  # Every user has item 0 and one other item.
    other_items = 1 + (199 * np.random.default_rng(0).random(user_count) ** 3).astype(int)
    users = np.tile(np.arange(user_count), 2)
    items = np.concatenate([np.zeros(user_count, dtype=int), other_items])
    matrix = sp.csr_array((np.ones(len(users)), (users, items)))
    expected = np.linalg.eigvalsh((matrix.T @ matrix).toarray())[::-1][:5] ** 0.5

    np.testing.assert_allclose(compute_svd(matrix, 5).values, expected, rtol=1e-3)


def test_solver_converges_on_cluster_wider_than_subspace(monkeypatch):
    monkeypatch.setattr(svd, "_MAX_DENSE_SIZE", 0)
    values = np.concatenate([1 - 2e-5 * np.arange(300), np.linspace(0.9, 0, 400)])
    matrix = sp.csr_array(sp.diags_array(values))

    assert_is_svd(compute_svd(matrix, 10), matrix, 10)


@given(st.integers(2, 12), st.integers(2, 12), st.integers(0, 999), st.data())
def test_tiny_graph_matches_dense_svd(row_count, column_count, seed, data):
    adjacency = np.random.default_rng(seed).random((row_count, column_count)) < 0.4
    adjacency[0, 0] = True
    matrix = normalize_matrix(adjacency)
    rank = data.draw(st.integers(1, min(row_count, column_count) - 1))

    assert_is_svd(compute_svd(matrix, rank), matrix, rank)


@pytest.mark.usefixtures("disable_dense_solver")
def test_seed_determines_result_without_global_generator():
    matrix = normalize_matrix(create_power_law_matrix())
    generator_state = torch.get_rng_state()

    first = compute_svd(matrix, 20, seed=1)
    second = compute_svd(matrix, 20, seed=1)

    assert torch.equal(first.right_vectors, second.right_vectors)
    assert torch.equal(generator_state, torch.get_rng_state())


@pytest.mark.usefixtures("disable_dense_solver")
def test_result_is_accurate_with_inaccurate_dense_kernel(monkeypatch):
    monkeypatch.setattr(svd, "matmul", add_relative_error(dense.matmul))
    matrix = normalize_matrix(create_power_law_matrix())

    assert_is_svd(compute_svd(matrix, 40), matrix, 40)


@pytest.mark.usefixtures("disable_dense_solver")
def test_error_reports_residual_and_tolerance_if_every_product_is_inaccurate(monkeypatch):
    monkeypatch.setattr(svd, "matmul", add_relative_error(dense.matmul))
    monkeypatch.setattr(torch, "matmul", add_relative_error(torch.matmul))
    monkeypatch.setattr(svd, "_MIN_WIDTH_LIMIT", 0)
    matrix = normalize_matrix(create_power_law_matrix())
    message = r"subspace of 256 vectors: the relative residual is \d.* tolerance is 1.0e-05"

    with pytest.raises(ConvergenceError, match=message):
        compute_svd(matrix, 40)


@pytest.mark.usefixtures("disable_dense_solver")
def test_nan_in_product_raises_convergence_error(monkeypatch):
    monkeypatch.setattr(svd._Subspace, "multiply_gram", lambda _, block: block * torch.nan)
    monkeypatch.setattr(svd, "_MIN_WIDTH_LIMIT", 0)
    matrix = normalize_matrix(create_power_law_matrix())

    with pytest.raises(ConvergenceError, match="residual is inf"):
        compute_svd(matrix, 10)

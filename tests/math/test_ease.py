"""EASE's weights are exact, whether it inverts the item or the user Gram matrix."""

import numpy as np
import pytest
import scipy.sparse as sp

from recbole_spectral.math import item_weights


def create_counts(user_count, item_count):
    """Return counts with a padding user and item, and an item that users repeat very often."""
    counts = np.random.default_rng(0).poisson(0.1, (user_count, item_count)).astype("f4")
    counts[:, 5] *= 2000
    counts[0] = counts[:, 0] = 0
    return counts


@pytest.mark.parametrize("shape", [(20, 200), (60, 90), (90, 40)], ids=str)
@pytest.mark.parametrize("reg_weight", [1.0, 250.0])
def test_weights_equal_dense_formula(shape, reg_weight, monkeypatch):
    monkeypatch.setattr(item_weights, "_BLOCK_SIZE", 16)
    counts = create_counts(*shape)
    inverse = np.linalg.inv(counts.T.astype(float) @ counts + reg_weight * np.eye(shape[1]))
    expected = np.eye(shape[1]) - inverse / inverse.diagonal()

    weights = item_weights.compute_ease_weights(sp.csr_array(counts), reg_weight)

    assert weights.dtype == np.float32
    assert (abs(weights - expected).max(0) <= 1e-4 * abs(expected).max(0)).all()


@pytest.mark.parametrize("shape", [(20, 200), (200, 20)], ids=["few_users", "few_items"])
def test_smaller_gram_matrix_is_inverted(shape, monkeypatch):
    sizes = []
    compute_inverse_gram = item_weights._compute_inverse_gram

    def record_size(matrix, *args):
        sizes.append(matrix.shape[0])
        return compute_inverse_gram(matrix, *args)

    monkeypatch.setattr(item_weights, "_compute_inverse_gram", record_size)

    item_weights.compute_ease_weights(sp.csr_array(create_counts(*shape)), 250)

    assert sizes == [20]


def test_memory_estimate_includes_user_gram_matrix():
    history = sp.csr_array((3000, 8000))
    weight_bytes = 4 * 8000**2  # (items, items) in float32
    user_gram_bytes = 8 * 3000**2  # (users, users) in float64

    assert item_weights.estimate_ease_memory(history) >= weight_bytes + user_gram_bytes

"""Partial matrix products match the corresponding entries of dense products."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st

from recbole_spectral.math.row_products import (
    compute_dot_products_at,
    compute_product_at,
    compute_top_k_product,
)


def generate_integer_matrix(random, shape):
    """Generate mostly zeros and small integers, whose products are exact and have many ties."""
    return random.integers(-1, 4, shape) * (random.random(shape) < 0.3)


@given(seed=st.integers(0, 999), count=st.integers(1, 30))
def test_top_k_product_matches_sorted_dense_product(seed, count):
    random = np.random.default_rng(seed)
    left = generate_integer_matrix(random, (5, 9))
    right = generate_integer_matrix(random, (9, 25))
    addend = generate_integer_matrix(random, (5, 25))
    excluded = generate_integer_matrix(random, (5, 25))
    scale = 2.0 ** random.integers(-40, 3, 25)
    fallback_columns = 1 + random.permutation(24)

    columns, values = compute_top_k_product(
        sp.csr_array(left),
        sp.csr_array(right),
        count,
        addend=sp.csr_array(addend),
        scale=scale,
        excluded=sp.csr_array(excluded),
        fallback_columns=fallback_columns,
    )

    for row, scores in enumerate((left @ right + addend) * scale * (excluded == 0)):
        order = np.argsort(-scores, kind="stable")
        top_columns = [column for column in order if scores[column] > 0][:count]
        fallbacks = [
            column
            for column in fallback_columns
            if column not in top_columns and not excluded[row, column]
        ]
        np.testing.assert_array_equal(values[row, : len(top_columns)], scores[top_columns])
        assert list(columns[row]) == (top_columns + fallbacks + [0] * count)[:count]


@given(seed=st.integers(0, 999))
def test_product_at_columns_matches_dense_product(seed):
    random = np.random.default_rng(seed)
    left = sp.csr_array(generate_integer_matrix(random, (5, 9)))
    right = generate_integer_matrix(random, (9, 25))
    columns = np.stack([1 + random.permutation(24)[:6] for _ in range(5)])
    weights = np.outer(left.data, [1, 2])

    products = compute_product_at(left, weights, sp.csr_array(right), torch.tensor(columns))

    expected = 2 * np.take_along_axis(left @ right, columns, 1)
    np.testing.assert_array_equal(products[..., 1], expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
def test_dot_products_are_summed_by_band(dtype):
    user_vectors = torch.randn(4, 2, 70, dtype=dtype)
    item_vectors = torch.randn(9, 70, dtype=dtype)
    items = torch.randint(9, (4, 5))
    products = user_vectors[:, None] * item_vectors[items][:, :, None]
    expected = torch.stack([band.sum(3) for band in products.split([0, 3, 67], 3)], 3)

    actual = compute_dot_products_at(user_vectors, item_vectors, items, [0, 0, 3, 70])

    torch.testing.assert_close(actual, expected)

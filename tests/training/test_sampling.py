"""The distributions of `TripleSampler`."""

from functools import partial

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from scipy.stats import chisquare

from recbole_spectral import SpectralError
from recbole_spectral.data.csr import build_binary_matrix, expand_row_indices
from recbole_spectral.runtime.devices import CPU
from recbole_spectral.training.sampling import TripleSampler

R = np.array(
    [
        [0, 0, 0, 0, 0, 0, 0],  # Padding.
        [0, 1, 0, 0, 1, 0, 0],
        [0, 0, 0, 0, 0, 0, 0],
        [0, 1, 1, 0, 1, 1, 1],  # One negative item.
        [0, 1, 1, 1, 1, 1, 1],  # No negative item.
        [0, 0, 1, 0, 0, 0, 1],
    ]
)
USER_WITHOUT_NEGATIVE = 4


def assert_proportional_frequencies(samples, weights):
    counts = np.bincount(samples, minlength=len(weights))
    assert not counts[weights == 0].any()
    expected = weights[weights > 0] / weights.sum() * len(samples)
    if len(expected) > 1:
        assert chisquare(counts[weights > 0], expected).pvalue > 1e-3


@pytest.mark.parametrize("degree_exponent", [None, 1.0, -0.5, 0.0])
@pytest.mark.parametrize("user", [1, 3, 5])
def test_negatives_are_proportional_to_weights_outside_history(degree_exponent, user):
    sampler = TripleSampler(sp.csr_array(R), CPU, degree_exponent)
    users = torch.full((20_000,), user)

    negatives = sampler.sample_negatives(users, torch.Generator().manual_seed(0))

    weights = np.r_[0, R.sum(0)[1:] ** float(degree_exponent or 0)]
    assert_proportional_frequencies(negatives, weights * (1 - R[user]))


def test_sample_by_user_is_uniform_over_users_then_items():
    sampler = TripleSampler(sp.csr_array(R), CPU)
    generator = torch.Generator().manual_seed(0)

    epochs = [sampler.sample_by_user(generator) for _ in range(1000)]

    assert {len(users) for users, _ in epochs} == {R.sum()}
    pair_indices = torch.cat([users * R.shape[1] + items for users, items in epochs])
    probabilities = R / np.maximum(R.sum(1, keepdims=True), 1)
    probabilities[USER_WITHOUT_NEGATIVE] = 0
    assert_proportional_frequencies(pair_indices, probabilities.ravel())


def test_sample_by_interaction_shuffles_all_pairs():
    users, items = TripleSampler(sp.csr_array(R), CPU).sample_by_interaction(torch.Generator())

    pairs = torch.stack([users, items], 1).tolist()
    expected = [pair for pair in np.argwhere(R).tolist() if pair[0] != USER_WITHOUT_NEGATIVE]
    assert sorted(pairs) == expected
    assert pairs != expected


def test_history_without_negatives_is_rejected():
    with pytest.raises(SpectralError, match="no negative item can be sampled"):
        TripleSampler(sp.csr_array(R[[0, USER_WITHOUT_NEGATIVE]]), CPU)


def test_error_mentions_degree_if_only_items_of_degree_zero_remain():
    history = sp.csr_array([[0, 0, 0], [0, 1, 0]])

    with pytest.raises(SpectralError, match="every item that has a training interaction"):
        TripleSampler(history, CPU, degree_exponent=1.0)


def test_search_keys_do_not_overflow_if_numpy_defaults_to_int32(monkeypatch):
    monkeypatch.setattr(np, "arange", partial(np.arange, dtype=np.int32))  # NumPy 1 on Windows.
    size = 70_000
    last = size - 1
    history = build_binary_matrix([last] * (size - 2), range(1, last), (size, size))
    users = torch.full((50,), last)

    negatives = TripleSampler(history, CPU).sample_negatives(users, torch.Generator())

    assert (expand_row_indices(history) * size).min() == last * size
    assert (negatives == last).all()

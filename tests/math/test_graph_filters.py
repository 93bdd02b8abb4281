"""A graph filter matches its dense matrix polynomial."""

import numpy as np
import scipy.sparse as sp
import torch

from recbole_spectral.math.graph_filters import GraphFilter, ShiftedGram
from recbole_spectral.math.sparse import SparseMatrix


def test_filter_of_degree_four_matches_dense_chebyshev_polynomial():
    random = np.random.default_rng(0)
    history = sp.csr_array(random.random((70, 12)) < 0.3)
    input_weights = random.normal(size=(5, 12))
    output_scale = random.normal(size=12)
    max_eigenvalue = 200
    gram = (history.T.astype(float) @ history).toarray()
    values, vectors = np.linalg.eigh(2 * gram / max_eigenvalue - np.eye(12))
    expected_filter = output_scale * sum(
        weights[:, None] * (vectors * np.cos(degree * np.arccos(values)) @ vectors.T)
        for degree, weights in enumerate(input_weights)
    )
    zero_vectors = torch.zeros(12, 1, dtype=torch.float64)

    graph_filter = GraphFilter(
        ShiftedGram(SparseMatrix(history, dtype=torch.float64), max_eigenvalue),
        torch.tensor(input_weights),
        torch.tensor(output_scale),
        history_vectors=zero_vectors,
        item_vectors=zero_vectors,
    )

    scores = graph_filter.compute_scores(history)
    np.testing.assert_allclose(scores, history @ expected_filter, atol=1e-10)
    contributions = graph_filter.compute_contributions(torch.arange(12), 3)
    np.testing.assert_allclose(contributions, expected_filter[:, 3], atol=1e-10)

"""Reordering a graph's nodes for cache locality does not change results."""

from unittest.mock import Mock

import numpy as np
import scipy.sparse as sp
import torch

from recbole_spectral.data.csr import normalize_by_degrees
from recbole_spectral.math import reordering
from recbole_spectral.math.propagation import Graph, propagate
from recbole_spectral.math.sparse import SparseMatrix
from recbole_spectral.math.svd import compute_truncated_svd


def test_reordering_preserves_svd_propagation_and_gradients(monkeypatch):
    history = sp.csr_array(np.random.default_rng(0).random((1300, 1100)) < 0.01)
    embeddings = [torch.randn(count, 4, requires_grad=True) for count in history.shape]
    compute_orders = Mock(wraps=reordering.compute_node_orders)
    for module in ("svd", "propagation"):
        monkeypatch.setattr(f"recbole_spectral.math.{module}.compute_node_orders", compute_orders)

    results = []
    for min_node_count, expected_call_count in ((10**9, 0), (10, 2)):
        monkeypatch.setattr(reordering, "_MIN_NODE_COUNT", min_node_count)
        svd = compute_truncated_svd(SparseMatrix(normalize_by_degrees(history, 0.3, 0.4)), 4, 0)
        last_layer = propagate(
            [Graph(history, lambda degrees: (degrees.clip(1) ** -0.7, degrees.clip(1) ** -0.3))]
            * 2,
            *embeddings,
        )[0][-1]
        gradients = torch.autograd.grad(last_layer.square().sum(), embeddings[0])
        results.append((svd.values, svd.right_vectors.abs(), last_layer, gradients))
        assert compute_orders.call_count == expected_call_count

    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)

"""Each private API of a library produces the result of its public reference."""

import copy
import re

import numpy as np
import pytest
import scipy.sparse as sp
import torch

from recbole_spectral.math import dense, optimizers
from recbole_spectral.recbole_plugin.acceleration.baselines import graphs
from recbole_spectral.recbole_plugin.patching import PATCHED_ATTRIBUTES
from tests.model_helpers import build_model, compute_all_scores
from tests.project_files import PROJECT_ROOT

OPTIMIZER_NAMES = ["Adagrad", "Adam", "AdamW", "LBFGS", "RMSprop", "SGD", "SparseAdam"]


@pytest.mark.parametrize("inner_size", [64, 2048, 30_000])
def test_dense_products_match_float64(inner_size):
    generator = torch.Generator().manual_seed(0)
    left = torch.rand(128, inner_size, generator=generator)
    right = torch.rand(inner_size, 2**18 // inner_size + 32, generator=generator)
    expected = left.double() @ right.double()

    product = dense.matmul(left, right)
    packed_product = dense.DotProducts(right.T, len(left))(left)

    torch.testing.assert_close(product.double(), expected, rtol=5e-6, atol=0)
    # Scores and InfoNCE use the packed product, and tolerate an unblocked float32 sum.
    torch.testing.assert_close(packed_product.double(), expected, rtol=5e-5, atol=0)


def train_embedding(optimizer_class):
    """Train for two steps, reload the optimizer's state, train two more, and return the weights."""
    is_sparse = optimizer_class.__name__ == "SparseAdam"
    weights = torch.arange(12.0).view(4, 3)
    embedding = torch.nn.Embedding.from_pretrained(weights, freeze=False, sparse=is_sparse)

    def compute_loss():
        optimizer.zero_grad()
        loss = embedding(torch.tensor([0, 2, 2])).sin().sum()
        loss.backward()
        return loss

    state = None
    for _ in range(2):
        optimizer = optimizer_class(embedding.parameters(), lr=0.1)
        if state:
            optimizer.load_state_dict(state)
        optimizer.step(compute_loss)
        optimizer.step(compute_loss)
        state = copy.deepcopy(optimizer.state_dict())
    return embedding.weight


@pytest.mark.parametrize("name", OPTIMIZER_NAMES)
def test_eager_optimizer_matches_torch(name):
    expected = train_embedding(getattr(torch.optim, name))

    assert torch.equal(train_embedding(getattr(optimizers, name)), expected)


def test_uncoalesced_tensor_converts_like_to_dense():
    indices = [[2, 0, 2, 1], [1, 0, 1, 2]]
    tensor = torch.sparse_coo_tensor(indices, [1.0, 2, 3, 4], check_invariants=True)

    np.testing.assert_array_equal(graphs._to_csr(tensor).toarray(), tensor.to_dense())


def test_version_counter_invalidates_cached_scores(toy_settings):
    model = build_model("AdjNormLightGCN", n_layers=0, **toy_settings)[2]
    original_scores = compute_all_scores(model)

    with torch.no_grad():
        model.user_embedding.weight.mul_(2)

    torch.testing.assert_close(compute_all_scores(model), 2 * original_scores)


def test_dok_update_matches_public_update():
    entries = {(0, 1): 2.0, (2, 0): 3.0}
    matrix = sp.dok_matrix((3, 3))
    expected = sp.dok_matrix((3, 3))

    matrix._update(entries)
    expected.update(entries)

    np.testing.assert_array_equal(matrix.toarray(), expected.toarray())


def test_manual_lists_every_patched_private_attribute():
    documented = set(re.findall(r"\w+", (PROJECT_ROOT / "docs/private-apis.md").read_text()))
    patched = {name for _, name in PATCHED_ATTRIBUTES if re.match("_[a-z]", name)}

    assert patched - documented == set()

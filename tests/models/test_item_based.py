"""The cached weight matrix of ItemKNN."""

import pandas as pd

from recbole_spectral import Recommender
from tests.datasets import generate_pairs


def test_weight_matrix_is_rebuilt_after_weights_are_replaced():
    log = pd.DataFrame(generate_pairs(30, 20), columns=["user_id", "item_id"])
    model = Recommender.fit(log, "ItemKNN").model
    expected = 2 * model.get_weight_matrix().toarray()
    data, indices, indptr = model.weights
    doubled_data = 2 * data

    model.weights = None  # Frees the list, so that CPython can reuse its `id` for the next one.
    model.weights = [doubled_data, indices, indptr]

    assert (model.get_weight_matrix().toarray() == expected).all()

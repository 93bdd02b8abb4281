"""A warm start after users are removed, and which models depend on the age of rows."""

import dataclasses

import numpy as np
import pytest
import torch

from recbole_spectral.data.holdouts import HoldoutStrategy
from recbole_spectral.data.interactions import Interactions
from recbole_spectral.math import svd
from recbole_spectral.models import AdjNormLightGCN
from recbole_spectral.models.autopsge.components import FittedComponents
from recbole_spectral.runtime.devices import CPU
from tests.model_helpers import BUNDLED_MODELS


def create_interactions(user_count, item_count, row_count):
    random = np.random.default_rng(0)
    users = random.integers(1, user_count, row_count)
    items = random.integers(1, item_count, row_count)
    times = np.arange(row_count, dtype=float)
    return Interactions(users, items, (user_count, item_count), times)


def create_model(model_class, interactions, **options):
    return model_class(interactions, model_class.options_class.from_config(options), CPU, 0)


class WithExtraParameters(AdjNormLightGCN):
    def build(self):
        super().build()
        self.user_bias = torch.nn.Parameter(torch.rand(self.n_users))
        self.temperature = torch.nn.Parameter(torch.rand(()))


@pytest.mark.parametrize("user_count", [4, 6], ids=["removed_only", "removed_and_added"])
def test_graph_model_copies_weights_of_remaining_users(user_count):
    previous = create_model(WithExtraParameters, create_interactions(6, 6, 20))
    previous.initialize_weights()
    model = create_model(WithExtraParameters, create_interactions(user_count, 6, 20))
    user_rows = np.array([0, 1, 3, 5])

    with model.warm_start_from(previous, user_rows):
        model.initialize_weights()

    previous_users = previous.user_embedding.weight
    assert torch.equal(model.user_embedding.weight[:4], previous_users[user_rows])
    assert torch.cdist(model.user_embedding.weight, previous_users[[2, 4]]).min() > 0.1
    assert torch.equal(model.user_bias[:4], previous.user_bias[user_rows])
    assert torch.equal(model.item_embedding.weight, previous.item_embedding.weight)
    assert model.temperature == previous.temperature


@pytest.mark.parametrize("name", ["PSGE", "AutoPSGE"])
@pytest.mark.parametrize("row_count", [500, 900], ids=["fewer_rows", "more_rows"])
@pytest.mark.usefixtures("short_autopsge_fit")
def test_item_vectors_do_not_depend_on_removed_users(name, row_count, monkeypatch):
    monkeypatch.setattr(svd, "_MAX_DENSE_SIZE", 0)
    previous = create_model(BUNDLED_MODELS[name], create_interactions(81, 90, 700), rank=4)
    interactions = create_interactions(80, 90, row_count)
    item_vectors = []
    for _ in range(2):
        previous.item_vectors.normal_()
        model = create_model(BUNDLED_MODELS[name], interactions, rank=4)
        with model.warm_start_from(previous, np.delete(np.arange(81), 7)):
            model.fit()
        item_vectors.append(model.item_vectors)

    assert torch.equal(*item_vectors)


def score_first_user(model):
    return model.create_user_scorer(torch.tensor([1])).compute_scores(slice(None))


@pytest.mark.parametrize(
    ("name", "options", "holdout_type", "weight_counts", "expected"),
    [
        ("PSGE", {"rank": 4}, None, {}, False),
        ("MostPop", {}, None, {}, False),
        ("MostPop", {"half_life": 0.1}, None, {}, True),
        ("AutoPSGE", {}, "future", {}, False),
        ("AutoPSGE", {}, "future", {"transitions": 4, "repeats": 3}, False),
        ("AutoPSGE", {}, "future", {"trend": 4}, True),
        ("AutoPSGE", {}, "future", {"recency": 5}, True),
        ("AutoPSGE", {}, "future", {"repeats": 3, "habits": 8}, True),
        ("AutoPSGE", {}, "last_item", {"recency": 5}, False),
    ],
    ids=[
        "psge",
        "most_pop",
        "most_pop_half_life",
        "no_groups",
        "groups_without_ages",
        "trend",
        "recency",
        "habits",
        "recency_without_global_time",
    ],
)
def test_uses_timestamps_is_true_if_newer_rows_of_other_users_change_scores(
    name, options, holdout_type, weight_counts, expected
):
    interactions = create_interactions(30, 20, 200)
    model = create_model(BUNDLED_MODELS[name], interactions, **options)
    if holdout_type:
        previous = create_model(BUNDLED_MODELS[name], interactions)
        weights = {group: torch.ones(count) for group, count in weight_counts.items()}
        previous.components = FittedComponents(
            holdout_strategy=HoldoutStrategy(holdout_type, repeatable=True),
            time_span=200,
            feature_weights=weights,
        )
        previous.response.fill_(1)
        with model.warm_start_from(previous):
            model.fit()
    scores = score_first_user(model)

    times = interactions.times + 1000 * (interactions.users == 2)
    model.replace_history(dataclasses.replace(interactions, times=times))

    assert model.uses_timestamps == expected
    assert torch.equal(scores, score_first_user(model)) != expected

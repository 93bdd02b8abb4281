"""One user's repeats do not dominate the statistics that all users have in common."""

import numpy as np
import pytest
import torch

from recbole_spectral.data.holdouts import HoldoutStrategy, iter_holdouts
from recbole_spectral.data.interactions import Interactions
from recbole_spectral.data.temporal import TimeScale, drop_repeats
from recbole_spectral.models import AutoPSGE, MostPop
from recbole_spectral.models.autopsge.components import FittedComponents
from recbole_spectral.models.autopsge.history_features import compute_trends
from recbole_spectral.runtime.devices import CPU

SHAPE = 41, 30
REPEATING_USER = 40


def create_log(repeated_items, repeat_count):
    """Random rows at times 0 to 1, then one user's `repeated_items` in turn at time 1.1."""
    random = np.random.default_rng(0)
    items = np.tile(repeated_items, repeat_count)
    return Interactions(
        users=np.r_[random.integers(1, 40, 400), np.full(len(items), REPEATING_USER)],
        items=np.r_[random.integers(1, 30, 400), items],
        shape=SHAPE,
        times=np.r_[random.random(400), np.full(len(items), 1.1)],
    )


def create_model(model_class, interactions, **options):
    return model_class(interactions, model_class.options_class.from_config(options), CPU, 0)


def update_autopsge(interactions):
    """Update a model in which all features that depend on other users' rows have a weight."""
    previous = create_model(AutoPSGE, interactions)
    weights = {"repeats": torch.ones(3), "trend": torch.ones(4), "transitions": torch.ones(4)}
    previous.components = FittedComponents(
        holdout_strategy=HoldoutStrategy("future", repeatable=True), feature_weights=weights
    )
    previous.response.fill_(1)
    model = create_model(AutoPSGE, interactions)
    with model.warm_start_from(previous):
        model.fit()
    return model


def score_other_users(model):
    return model.create_user_scorer(torch.arange(1, REPEATING_USER)).compute_scores(slice(None))


@pytest.mark.parametrize("items", [[3], [3, 4]], ids=["one_item", "alternating_items"])
def test_autopsge_scores_repeats_like_one_row(items):
    once = update_autopsge(create_log(items, repeat_count=1))
    repeated = update_autopsge(create_log(items, repeat_count=100))

    torch.testing.assert_close(score_other_users(repeated), score_other_users(once))


def test_reranker_features_do_not_grow_with_repeats():
    features = []
    for repeat_count in (2, 100):
        model = update_autopsge(create_log([3, 4], repeat_count))
        pipeline = model.get_scoring_pipeline()
        histories = pipeline.statistics.build_histories(np.arange(1, REPEATING_USER))
        candidates = torch.arange(1, 30).repeat(REPEATING_USER - 1, 1)
        features.append(pipeline.compute_features(histories, candidates, candidates.float()))

    torch.testing.assert_close(*features)


def test_trends_count_distinct_users():
    log = create_log([3], 100)
    decay = np.exp(-(1.1 - log.times) / 0.1)
    recent, totals = np.zeros((2, 30))
    for user, item in set(zip(log.users, log.items, strict=True)):
        recent[item] += decay[(log.users == user) & (log.items == item)].mean()
        totals[item] += 1
    expected = np.log((recent + 0.5) / (totals * recent.sum() / totals.sum() + 0.5))

    features = compute_trends(log, TimeScale(span=1, now=1.1, median_weight=1))

    np.testing.assert_allclose(features[:, 2], expected, atol=1e-6)
    np.testing.assert_allclose(features[1:, 3], np.log(totals[1:]), atol=1e-6)


def test_most_pop_scores_repeats_like_one_row():
    once = create_model(MostPop, create_log([3], repeat_count=1), half_life=0.1)
    repeated = create_model(MostPop, create_log([3], repeat_count=100), half_life=0.1)

    assert torch.equal(score_other_users(repeated), score_other_users(once))


@pytest.mark.parametrize("stored", [{}, {"counts_repeats": True}], ids=["format_2", "saved_again"])
def test_most_pop_of_format_2_measures_span_over_rows(stored):
    log = create_log([3], 100)
    model = create_model(MostPop, log, half_life=0.1)
    half_life = 0.1 * (1.1 - np.quantile(log.times, 0.001))
    expected = np.zeros(SHAPE)
    np.maximum.at(expected, (log.users, log.items), 0.5 ** ((1.1 - log.times) / half_life))

    model.load_other_parameter(stored)

    np.testing.assert_allclose(model.compute_popularity(), expected.sum(0))
    assert model.other_parameter()["counts_repeats"]


def test_repeats_do_not_fill_temporal_holdout():
    holdout = next(iter_holdouts(create_log([3], 1000), HoldoutStrategy("future"), seed=0))

    assert len(holdout.train_interactions) == pytest.approx(0.9 * (400 + 10), abs=1)


@pytest.mark.parametrize(
    ("keep", "expected"), [("first", [1, 2]), ("last", [1, 3])], ids=["first", "last"]
)
def test_drop_repeats_orders_by_time_then_by_row(keep, expected):
    items = np.array([1, 2, 1, 1])
    times = np.array([5.0, 0, 4, 5])
    log = Interactions(np.ones(4, int), items, (2, 3), times, weights=np.arange(4))

    assert drop_repeats(log, keep).weights.tolist() == expected

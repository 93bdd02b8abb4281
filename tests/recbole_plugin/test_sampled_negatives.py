"""The negatives of uniN and popN depend only on `seed` and the split."""

import numpy as np
import pytest
import torch

from recbole_spectral import evaluate, run
from recbole_spectral.recbole_plugin.data.preparation import create_loaders
from tests.datasets import write_dataset
from tests.model_helpers import build_model


def collect_candidates(loader):
    return torch.cat([batch[0]["item_id"] for batch in loader]).tolist()


def test_evaluate_reproduces_run(toy_settings):
    result = run("BPR", epochs=2, **toy_settings, **{"eval_args.mode": "uni20"})

    assert evaluate(result.checkpoint).test_result == result.test_result


@pytest.mark.parametrize("mode", ["uni5", "pop5"])
@pytest.mark.parametrize("repeatable", [False, True])
def test_negatives_are_independent_of_model_and_training_and_batch_size(
    toy_settings, mode, repeatable
):
    settings = toy_settings | {"eval_args.mode": mode, "repeatable": repeatable}
    config, loaders, _ = build_model("MostPop", **settings)
    expected = collect_candidates(loaders.test)
    training = {"train_neg_sample_args.alpha": 0.1, "eval_batch_size": 16}
    bpr_loaders = build_model("BPR", **settings, **training)[1]
    list(bpr_loaders.train)  # Draws the training negatives of one epoch.

    assert collect_candidates(bpr_loaders.test) == expected
    assert collect_candidates(create_loaders(loaders.splits, config).test) == expected


def test_evaluation_leaves_global_numpy_random_state_unchanged(toy_settings):
    loader = build_model("BPR", **toy_settings, **{"eval_args.mode": "uni5"})[1].valid
    np.random.seed(0)

    list(loader)

    assert np.random.random() == np.random.RandomState(0).random()


def test_negatives_are_uniform_and_vary_with_seed_and_split():
    users = range(100)
    train = [(user, "first") for user in users] + [("other", item) for item in range(5)]
    settings = write_dataset(train, *([(user, item) for user in users] for item in ("a", "b")))
    settings |= {"eval_args.mode": "uni20", "topk": 1, "repeatable": True}
    loaders = build_model("MostPop", **settings)[1]

    candidates = collect_candidates(loaders.test)

    # The slice drops the padding index and the relevant item. Each of the 100 users draws 20
    # negatives from the remaining 7 items.
    negative_counts = np.bincount(candidates)[1:-1]
    np.testing.assert_allclose(negative_counts, 100 * 20 / 7, rtol=0.2)
    assert candidates != collect_candidates(build_model("MostPop", seed=1, **settings)[1].test)
    assert np.mean(np.equal(candidates, collect_candidates(loaders.valid))) < 0.3

"""`Recommender` with full-batch training: fit, save, load and update."""

from pathlib import Path

import pandas as pd
import pytest
import torch

from recbole_spectral import Recommender, SpectralError, run
from tests.datasets import generate_pairs
from tests.model_helpers import compute_all_scores
from tests.project_files import PROJECT_ROOT

MODEL = "AdjNormLightGCN"
OPTIONS = {"embedding_size": 4, "n_layers": 1, "use_gpu": False, "show_progress": False}
FEW_STAGES = {"eval_step": 32, "stopping_step": 0}
FRAME = pd.DataFrame(generate_pairs(), columns=["user", "item"])


def create_rows(user):
    return pd.DataFrame({"user": [user, user], "item": ["i3", "new_item"]})


@pytest.fixture(scope="module")
def fitted():
    return Recommender.fit(FRAME, MODEL, **OPTIONS)


@pytest.fixture
def recommender(fitted):
    """A copy of `fitted` that has been saved and loaded."""
    fitted.save("model.pth")
    return Recommender.load("model.pth")


def test_checkpoint_restores_model(fitted, recommender):
    assert recommender.snapshot.settings["train_mode"] == "full_batch"
    assert recommender.model.epoch_counts == fitted.model.epoch_counts
    assert len(recommender.model.interactions) == len(FRAME)
    assert torch.equal(compute_all_scores(recommender.model), compute_all_scores(fitted.model))


def test_fit_ignores_validation_keys_of_config_file(fitted, caplog):
    Path("shared.yaml").write_text("eval_step: 2\nstopping_step: 0")

    model = Recommender.fit(FRAME, MODEL, config_files="shared.yaml", **OPTIONS).model

    assert "does not accept eval_step" in caplog.text
    assert torch.equal(compute_all_scores(model), compute_all_scores(fitted.model))


def test_updates_warm_start_until_periodic_fit(recommender):
    fit_counts = []
    for index in range(4):
        recommender.update(create_rows(f"new{index}")).save("model.pth")
        recommender = Recommender.load("model.pth")
        fit_counts.append(len(recommender.model.epoch_counts))

    assert fit_counts == [2, 3, 4, 1]
    assert len(recommender.recommend("new3", 3)) == 3


def test_large_update_equals_new_fit(recommender):
    rows = FRAME[:200].assign(user=lambda frame: "new_" + frame["user"])
    expected = Recommender.fit(pd.concat([FRAME, rows]), MODEL, **OPTIONS).model

    model = recommender.update(rows).model

    assert torch.equal(compute_all_scores(model), compute_all_scores(expected))


@pytest.mark.parametrize("keys", [{}, {"learning_rate": 0.01}], ids=["epochs", "learning_rate"])
def test_update_with_training_keys_keeps_mode(recommender, keys):
    (epoch_count,) = recommender.model.epoch_counts

    recommender.update(create_rows("new"), epochs=3, **keys)

    assert recommender.model.epoch_counts == [epoch_count, epoch_count + 3]


def test_update_rejects_mini_batch_key(recommender):
    with pytest.raises(SpectralError, match="train_batch_size requires train_mode: mini_batch"):
        recommender.update(create_rows("new"), train_batch_size=64)


def test_removal_keeps_weights_of_other_users(recommender):
    expected = recommender.model.user_embedding.weight[2:]

    recommender.update(remove_users="u0", learning_rate=0)

    assert "u0" not in recommender.users
    assert len(recommender.model.epoch_counts) == 2
    assert torch.equal(recommender.model.user_embedding.weight[1:], expected)


def test_update_of_run_trains_on_all_splits(toy_settings):
    recommender = Recommender.load(run(MODEL, **toy_settings | OPTIONS | FEW_STAGES).checkpoint)

    recommender.update(create_rows("new"))

    assert len(recommender.model.interactions) == len(FRAME) + 2
    assert len(recommender.model.epoch_counts) == 1


def test_update_of_run_uses_best_epoch_instead_of_limit(toy_settings):
    result = run(MODEL, train_mode="full_batch", epochs=5000, **FEW_STAGES, **toy_settings)

    recommender = Recommender.load(result.checkpoint).update(create_rows("new"))

    assert recommender.model.epoch_counts == [result.best_epoch + 1]


@pytest.mark.parametrize("directory", ["format-1", "format-2"])
def test_old_format_updates_as_mini_batch(directory):
    recommender = Recommender.load(PROJECT_ROOT / "tests/fixtures" / directory / "AdjNormSGL.pth")

    recommender.update(remove_users=recommender.users[0])

    assert recommender.snapshot.settings["train_mode"] == "mini_batch"
    assert not recommender.model.epoch_counts


@pytest.mark.parametrize("model", [MODEL, "AdjNormSGL"])
def test_fit_supports_two_rows(model):
    frame = pd.DataFrame({"user": ["a", "b"], "item": ["x", "y"]})

    recommendations = Recommender.fit(frame, model, **OPTIONS).recommend("a")

    assert recommendations["item_id"].tolist() == ["y"]


def test_fit_requires_negative_item():
    with pytest.raises(SpectralError, match="no negative item"):
        Recommender.fit(pd.DataFrame({"user": ["a", "b"], "item": "x"}), MODEL, **OPTIONS)

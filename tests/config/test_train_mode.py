"""The selection of `train_mode` from the config keys, the model's class and the trainer."""

import logging
from pathlib import Path

import pandas as pd
import pytest
import torch
from recbole.trainer import Trainer

from recbole_spectral import Recommender, SpectralError, models, run
from recbole_spectral.math import optimizers
from recbole_spectral.recbole_plugin.config.building import build_config
from recbole_spectral.recbole_plugin.training.trainers import AdjNormTrainer, configure_train_mode
from recbole_spectral.recbole_plugin.training.triple_loader import TripleLoader
from tests.datasets import generate_pairs
from tests.model_helpers import build_model, compute_all_scores

MODEL = "AdjNormLightGCN"
FRAME = pd.DataFrame(generate_pairs(), columns=["user", "item"])
# These are RecBole's defaults, so only the presence of the key can select the mode.
SELECTING_VALUES = {"epochs": 300, "train_batch_size": 2048, "learning_rate": 0.001}
SHORT_FULL_BATCH = {"train_mode": "full_batch", "epochs": 3, "embedding_size": 4}


class CustomLoss(models.AdjNormLightGCN):
    def loss(self, users, positives, negatives):
        return 2 * super().loss(users, positives, negatives)


def resolve_mode(model=MODEL, config_files=(), **settings):
    return build_config({"model": model, "dataset": "toy", **settings}, config_files)["train_mode"]


def test_default_is_full_batch():
    assert resolve_mode() == "full_batch"
    assert resolve_mode(eval_step=5, stopping_step=2, weight_decay=1e-6) == "full_batch"


@pytest.mark.parametrize(("key", "value"), SELECTING_VALUES.items())
def test_training_key_selects_mini_batch(key, value):
    Path("keys.yaml").write_text(f"{key}: {value}")
    with_defaults = type("WithDefaults", (models.AdjNormLightGCN,), {"defaults": {key: value}})

    assert resolve_mode(**{key: value}) == "mini_batch"
    assert resolve_mode(config_files="keys.yaml") == "mini_batch"
    assert resolve_mode(with_defaults) == "mini_batch"


def test_class_defaults_can_select_full_batch():
    class WithDefaults(models.AdjNormLightGCN):
        defaults = SHORT_FULL_BATCH

    assert resolve_mode(WithDefaults) == "full_batch"
    assert Recommender.fit(FRAME, WithDefaults).model.epoch_counts == [3]


def test_flag_selects_mini_batch(toy_settings, run_cli):
    result = run_cli("run", "--model", MODEL, "--dataset", "toy", "--epochs=1", "--use_gpu=False")

    assert "train_mode: mini_batch" in result.stdout


@pytest.mark.parametrize(
    ("assignments", "expected"),
    [
        *(({key: value}, "mini_batch") for key, value in SELECTING_VALUES.items()),
        ({"train_mode": "mini_batch"}, "mini_batch"),
        ({"epochs": 3, "train_mode": "full_batch"}, "full_batch"),
    ],
    ids=[*SELECTING_VALUES, "mini_batch", "full_batch"],
)
def test_assigned_key_is_explicit(toy_settings, assignments, expected):
    config, _, model = build_model(MODEL, **toy_settings)
    for key, value in assignments.items():
        config[key] = value

    configure_train_mode(AdjNormTrainer(config, model))

    assert config["train_mode"] == expected


def test_full_batch_uses_epochs_and_learning_rate():
    initial, frozen, trained = (
        Recommender.fit(FRAME, MODEL, **SHORT_FULL_BATCH | keys).model
        for keys in ({"epochs": 0}, {"learning_rate": 0}, {})
    )

    assert trained.epoch_counts == [3]
    assert torch.equal(compute_all_scores(frozen), compute_all_scores(initial))
    assert not torch.equal(compute_all_scores(trained), compute_all_scores(initial))


@pytest.mark.parametrize(
    ("key", "value"), [("train_batch_size", 7), ("learner", "sgd"), ("shuffle", False)]
)
def test_full_batch_ignores_mini_batch_key_with_warning(caplog, key, value):
    expected = Recommender.fit(FRAME, MODEL, **SHORT_FULL_BATCH).model

    model = Recommender.fit(FRAME, MODEL, **SHORT_FULL_BATCH, **{key: value}).model
    resolve_mode(**SHORT_FULL_BATCH, **{key: value})

    assert caplog.text.count(f"{key} requires train_mode: mini_batch") == 2
    assert torch.equal(compute_all_scores(model), compute_all_scores(expected))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"train_neg_sample_args": {"dynamic": True, "candidate_num": 2}}, "dynamic negative"),
        ({"model": CustomLoss}, "a model that overrides loss"),
    ],
    ids=["dynamic_negatives", "custom_loss"],
)
def test_unsupported_feature_requires_mini_batch(settings, reason):
    assert resolve_mode(**settings) == "mini_batch"
    with pytest.raises(SpectralError, match=f"train_mode must be mini_batch for {reason}"):
        resolve_mode(train_mode="full_batch", **settings)


class StoppedFitError(Exception):
    """Ends a fit at its first validation."""


def stop_fit(epoch, score):
    raise StoppedFitError(epoch)


def fit_plain_trainer(config, loaders, model):
    Trainer(config, model).fit(loaders.train, loaders.valid, callback_fn=stop_fit)


def fit_assigned_optimizer(config, loaders, model):
    trainer = AdjNormTrainer(config, model)
    trainer.optimizer = optimizers.SGD(model.parameters(), lr=0.1)
    trainer.fit(loaders.train, loaders.valid, callback_fn=stop_fit)


def fit_custom_loader(config, loaders, model):
    loaders.train.__class__ = type("CustomLoader", (TripleLoader,), {})
    AdjNormTrainer(config, model).fit(loaders.train, loaders.valid, callback_fn=stop_fit)


def fit_custom_loop(config, loaders, model):
    AdjNormTrainer(config, model)._train_epoch(loaders.train, 0)
    stop_fit(0, None)


@pytest.mark.parametrize(
    "fit", [fit_plain_trainer, fit_assigned_optimizer, fit_custom_loader, fit_custom_loop]
)
def test_custom_training_requires_mini_batch(toy_settings, fit):
    config, loaders, model = build_model(MODEL, **toy_settings)

    with pytest.raises(StoppedFitError, match=r"^0$"):
        fit(config, loaders, model)

    assert config["train_mode"] == "mini_batch"
    with pytest.raises(SpectralError, match="train_mode must be mini_batch for"):
        fit(*build_model(MODEL, train_mode="full_batch", **toy_settings))


def test_assigned_trainer_epochs_select_mini_batch(toy_settings):
    config, loaders, model = build_model(MODEL, **toy_settings)
    trainer = AdjNormTrainer(config, model)
    trainer.epochs = 2

    trainer.fit(loaders.train, saved=False)

    assert config["train_mode"] == "mini_batch"
    assert list(trainer.train_loss_dict) == [0, 1]


@pytest.mark.parametrize(
    ("model", "expected"), [(MODEL, "full_batch"), ("MostPop", None)], ids=["graph", "other"]
)
def test_log_and_result_name_mode_of_graph_model(toy_settings, caplog, model, expected):
    Path("shared.yaml").write_text("train_mode: full_batch\nepochs: 1")
    caplog.set_level(logging.INFO)

    result = run(model, config_files="shared.yaml", **toy_settings)

    assert result.train_mode == expected
    assert ("train_mode: full_batch" in str(result)) == bool(expected)
    assert ("with train_mode full_batch" in caplog.text) == bool(expected)

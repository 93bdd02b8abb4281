"""The plugin's training loop, its negative sampling, and the refit on train + valid."""

import copy
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from recbole.quick_start import load_data_and_model
from recbole.trainer import Trainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils._python_dispatch import TorchDispatchMode

from recbole_spectral import SpectralError, evaluate, run
from recbole_spectral.recbole_plugin.training.trainers import get_trainer_class
from tests import reference
from tests.datasets import generate_pairs, list_raw_pairs, write_dataset
from tests.model_helpers import build_model, compute_all_scores, fit_trainer, get_small_settings

GRAPH_MODEL = "AdjNormLightGCN"
OPTIMIZER_CASES = {
    "adam": (GRAPH_MODEL, {}),
    "weight_decay": ("AdjNormLRGCCF", {"weight_decay": 0.01}),
    "clipped_sgd": (
        "AdjNormSGL",
        {"clip_grad_norm": {"max_norm": 0.001}, "learner": "sgd", "learning_rate": 9},
    ),
    "mixed_precision": ("AdjNormSGL", {"enable_amp": True}),
    "adamw": (GRAPH_MODEL, {"learner": "AdamW", "weight_decay": 0.5}),
    "adagrad": (GRAPH_MODEL, {"learner": "adagrad"}),
    "rmsprop": (GRAPH_MODEL, {"learner": "rmsprop", "learning_rate": 0.001}),
}


def train_three_epochs(trainer, batches):
    """Return the loss of each epoch."""
    torch.manual_seed(0)
    return [trainer._train_epoch(batches, epoch) for epoch in range(3)]


@pytest.mark.parametrize(("name", "overrides"), OPTIMIZER_CASES.values(), ids=OPTIMIZER_CASES)
def test_training_matches_recbole_trainer_on_same_batches(toy_settings, name, overrides):
    settings = toy_settings | get_small_settings(name) | overrides
    config, loaders, model = build_model(name, **settings)
    batches = list(loaders.train)
    reference_model = copy.deepcopy(model)
    initial_scores = compute_all_scores(model)

    losses = train_three_epochs(get_trainer_class(config)(config, model), batches)

    expected_losses = train_three_epochs(Trainer(config, reference_model), batches)
    assert losses == pytest.approx(expected_losses, rel=1e-5)
    torch.testing.assert_close(
        model.state_dict(), reference_model.state_dict(), atol=2e-5, rtol=1e-4
    )
    assert not torch.allclose(compute_all_scores(model), initial_scores, atol=1e-4)


def sample_epoch(loader):
    """Return the users, the positive items and the negative items of one epoch."""
    batches = list(loader)
    assert len(batches) == len(loader)
    fields = "user_id", "item_id", "neg_item_id"
    return [torch.cat([batch[field] for batch in batches]).numpy() for field in fields]


@pytest.mark.parametrize("sampling", ["user", "interaction"])
def test_epoch_has_sample_num_negatives_per_positive(toy_settings, sampling):
    settings = toy_settings | {"train_neg_sample_args.sample_num": 3, "train_batch_size": 100}
    loader = build_model(GRAPH_MODEL, train_sampling=sampling, **settings)[1].train
    history = reference.to_dense_matrix(loader.dataset)

    users, positives, negatives = sample_epoch(loader)

    assert len(users) == 3 * history.sum()
    assert len(next(iter(loader))) == 99  # the largest multiple of sample_num up to 100
    assert history[users, positives].all()
    assert negatives.all()
    assert not history[users, negatives].any()
    covers_all_pairs = len(set(zip(users, positives, strict=True))) == history.sum()
    assert covers_all_pairs == (sampling == "interaction")
    assert (sample_epoch(loader)[0] != users).any()


def test_sampling_settings_change_negatives_and_order(toy_settings):
    def summarize_epoch(**overrides):
        _, loaders, model = build_model(GRAPH_MODEL, **toy_settings, **overrides)
        loaders.train.get_model(model)  # Despite its name, this sets the loader's model.
        users, _, negatives = sample_epoch(loaders.train)
        return SimpleNamespace(
            users=users,
            negative_degree=model.history.sum(0)[negatives].mean(),
            negative_score=compute_all_scores(model)[users, negatives].mean(),
        )

    uniform = summarize_epoch()
    popularity = summarize_epoch(train_neg_sample_args={"distribution": "popularity"})
    dynamic = summarize_epoch(train_neg_sample_args={"dynamic": True, "candidate_num": 8})
    unshuffled = summarize_epoch(shuffle=False)

    assert popularity.negative_degree > 1.2 * uniform.negative_degree
    assert dynamic.negative_score > uniform.negative_score + 0.005
    assert (np.diff(unshuffled.users) >= 0).all()


def test_training_stops_early_and_logs_each_loss(toy_settings):
    settings = toy_settings | get_small_settings(GRAPH_MODEL)
    settings |= {"epochs": 200, "stopping_step": 2, "eval_step": 2}

    trainer, _ = fit_trainer(GRAPH_MODEL, **settings)

    losses = list(trainer.train_loss_dict.values())
    # RecBole stops after stopping_step + 1 validations without improvement, 2 epochs apart.
    assert len(losses) == trainer.best_epoch + 1 + 3 * 2
    assert len(losses) < 200
    trainer.tensorboard.close()
    events = EventAccumulator(trainer.tensorboard.log_dir).Reload().Scalars("Loss/Train")
    assert [event.value for event in events] == pytest.approx(losses)


@pytest.mark.parametrize("name", [GRAPH_MODEL, "BPR"])
def test_diverged_training_raises_error(toy_settings, name):
    with pytest.raises(SpectralError, match=r"NaN|infinite"):
        run(name, learner="sgd", learning_rate=1e30, epochs=5, train_batch_size=64, **toy_settings)


@pytest.mark.parametrize("name", [GRAPH_MODEL, "AdjNormLRGCCF", "AdjNormSGL"])
def test_training_step_does_not_synchronize_device(toy_settings, name, monkeypatch):
    """On the meta device, reading a value or computing a data-dependent shape raises an error."""

    class MetaSparseProductMode(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten.mm.default and args[0].layout == torch.sparse_csr:
                return args[1].new_empty(args[0].shape[0], args[1].shape[1])
            return function(*args, **(kwargs or {}))

    _, loaders, model = build_model(name, **toy_settings)
    monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: nullcontext())
    batch = next(iter(loaders.train)).to("meta")

    with MetaSparseProductMode():
        model.to("meta").calculate_loss(batch).backward()

    assert model.user_embedding.weight.grad.shape == (model.n_users, 64)


@pytest.fixture
def two_file_settings():
    pairs = generate_pairs(per_user=24)
    return write_dataset([pair for index, pair in enumerate(pairs) if index % 6], pairs[::6])


def test_validation_holdout_is_seeded_tenth_of_each_user(two_file_settings):
    pairs = generate_pairs(per_user=24)

    loaders, same_seed_loaders, other_seed_loaders = (
        build_model("MostPop", seed=seed, **two_file_settings)[1] for seed in (1, 1, 2)
    )

    train, valid, test = (list_raw_pairs(loader.dataset) for loader in loaders)
    assert sorted(train + valid + test) == sorted(pairs)
    assert sorted(test) == sorted(pairs[::6])
    valid_counts = Counter(user for user, _ in valid)
    for user, row_count in Counter(user for user, _ in train + valid).items():
        assert valid_counts[user] == row_count // 10
    assert list_raw_pairs(same_seed_loaders.valid.dataset) == valid
    assert list_raw_pairs(other_seed_loaders.valid.dataset) != valid


@pytest.mark.parametrize("name", ["PSGE", "AdjNormSGL", "LightGCN", "EASE"])
def test_refit_equals_fit_on_train_and_valid_for_best_epoch_count(two_file_settings, name):
    options = {"rank": 5} if name == "PSGE" else {"epochs": 6, "learning_rate": 0.05}
    settings = two_file_settings | options

    result = run(name, **settings)

    assert result.refitted
    assert result.best_valid_result == run(name, refit=False, **settings).best_valid_result
    direct_fit = run(name, **settings | {"epochs": result.best_epoch + 1, "eval_step": 0})
    assert direct_fit.test_result == result.test_result
    assert evaluate(result.checkpoint).test_result == result.test_result

    _, model, _, train, valid, test = load_data_and_model(result.checkpoint)
    history = reference.to_dense_matrix(train.dataset) + reference.to_dense_matrix(valid.dataset)
    scores = compute_all_scores(model).numpy()
    if name == "PSGE":
        expected_scores = reference.compute_psge_scores(history, 5, 0.3, 0.4, 0.4)
        np.testing.assert_allclose(scores, expected_scores, atol=1e-5)
    scores[:, 0] = scores[history > 0] = -np.inf
    recommendations = reference.select_top_k(scores[test.uid_list], 10)
    expected_novelty = reference.compute_novelty(recommendations, history)
    expected_pru = reference.compute_pru(recommendations, history.sum(0))
    assert result.test_result["nov@10"] == pytest.approx(expected_novelty, abs=1e-4)
    assert result.test_result["pru@10"] == pytest.approx(expected_pru, abs=1e-4)


@pytest.mark.parametrize("name", ["BPR", GRAPH_MODEL])
def test_worker_key_does_not_change_result(toy_settings, name, caplog):
    expected = run(name, epochs=1, **toy_settings).test_result

    assert run(name, epochs=1, worker=1, **toy_settings).test_result == expected
    assert "worker is ignored" in caplog.text

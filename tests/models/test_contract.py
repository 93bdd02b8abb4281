"""The behavior that all bundled models share."""

from unittest.mock import Mock

import pytest
import torch
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.data.dataloader import TrainDataLoader
from recbole.model.abstract_recommender import GeneralRecommender
from recbole.quick_start import load_data_and_model, run_recbole
from recbole.trainer import Trainer
from recbole.utils import get_model, get_trainer
from recbole.utils.case_study import full_sort_topk

from recbole_spectral import run
from recbole_spectral.config.registry import MODEL_SPECS
from recbole_spectral.math import svd_cache
from tests.datasets import INTER_HEADER, TIMESTAMP_SETTINGS, generate_pairs, write_dataset
from tests.model_helpers import (
    BUNDLED_MODELS,
    COLLABORATIVE_MODELS,
    compute_all_scores,
    fit_trainer,
    get_small_settings,
)

for_each_model = pytest.mark.parametrize("name", BUNDLED_MODELS)


@pytest.fixture(autouse=True)
def _skip_cpu_sampling(monkeypatch):
    """`run_recbole` otherwise blocks for one second to measure the CPU usage."""
    monkeypatch.setattr("psutil.cpu_percent", lambda interval: 0.0)


@for_each_model
def test_recbole_resolves_name_to_wrapped_class(name):
    model_class = get_model(name)

    assert issubclass(model_class, BUNDLED_MODELS[name])
    assert issubclass(model_class, GeneralRecommender)


@for_each_model
def test_spec_has_options_class_of_model(name):
    assert BUNDLED_MODELS[name].options_class is MODEL_SPECS[name].options_class


@for_each_model
@pytest.mark.usefixtures("short_autopsge_fit")
def test_recbole_entry_points_agree_with_run(name, toy_settings):
    metric_settings = {"metrics": ["Recall", "Nov", "PRU"], "valid_metric": "PRU@10"}
    settings = toy_settings | get_small_settings(name) | metric_settings

    recbole_result = run_recbole(name, config_dict=settings)
    result = run(name, **settings)

    assert recbole_result["valid_score_bigger"] is False
    assert recbole_result["test_result"] == result.test_result

    config, model, _, train_loader, _, test_loader = load_data_and_model(result.checkpoint)
    for trainer_class in (get_trainer(config["MODEL_TYPE"], name), Trainer):
        trainer = trainer_class(config, model)
        assert trainer.evaluate(test_loader, load_best_model=False) == result.test_result

    top_items = full_sort_topk([1, 2], model, test_loader, 5).indices
    assert set(top_items[0].tolist()).isdisjoint({0, *model.history[[1]].indices})

    pairs = train_loader.dataset[:20]
    expected_scores = compute_all_scores(model)[pairs["user_id"], pairs["item_id"]]
    torch.testing.assert_close(model.predict(pairs), expected_scores)


@pytest.mark.parametrize("name", COLLABORATIVE_MODELS)
def test_recbole_trainer_recovers_held_out_diagonal_of_checkerboard(name):
    pairs = [(user, item) for user in range(20) for item in range(20) if user % 2 == item % 2]
    diagonal = [(user, user) for user in range(20)]
    train_pairs = [pair for pair in pairs if pair not in diagonal]
    settings = write_dataset(train_pairs, diagonal[:5], diagonal[5:])
    settings |= {"epochs": 25, "learning_rate": 0.05} if name.startswith("AdjNorm") else {"rank": 2}
    config = Config(name, config_dict=settings | {"topk": 1, "eval_step": 25})
    train_loader, valid_loader, test_loader = data_preparation(config, create_dataset(config))
    dataset = train_loader.dataset
    builtin_loader = TrainDataLoader(config, dataset, train_loader._sampler, shuffle=True)
    trainer = Trainer(config, get_model(name)(config, dataset))

    trainer.fit(builtin_loader, valid_loader)

    assert trainer.evaluate(test_loader)["hit@1"] == 1


@for_each_model
@pytest.mark.parametrize(
    ("eval_args", "has_valid_split"),
    [
        pytest.param({"mode": "uni20"}, True, id="sampled"),
        pytest.param(
            {"mode": {"valid": "pop20", "test": "full"}, "order": "TO"}, True, id="mixed_modes"
        ),
        pytest.param({"split": {"LS": "valid_and_test"}, "order": "TO"}, True, id="leave_one_out"),
        pytest.param({"split": {"LS": "test_only"}}, False, id="test_only"),
        pytest.param({"group_by": "none"}, True, id="ungrouped"),
    ],
)
@pytest.mark.usefixtures("short_autopsge_fit")
def test_refit_supports_split_and_evaluation_mode(name, eval_args, has_valid_split):
    rows = [(*pair, 7919 * index % 1000) for index, pair in enumerate(generate_pairs())]
    settings = write_dataset(rows, header=f"{INTER_HEADER}\ttimestamp:float") | TIMESTAMP_SETTINGS

    result = run(name, eval_args=eval_args, refit=True, **settings, **get_small_settings(name))

    assert 0 < result.test_result["recall@10"] < 1
    assert result.refitted == has_valid_split
    assert (result.best_valid_result is not None) == has_valid_split


@for_each_model
@pytest.mark.usefixtures("short_autopsge_fit")
def test_seed_determines_scores(name):
    pairs = generate_pairs()
    train_pairs = [pair for index, pair in enumerate(pairs) if index % 10 > 1]
    # The files are pre-split, so that the seed affects only the model.
    settings = write_dataset(train_pairs, pairs[::10], pairs[1::10]) | get_small_settings(name)

    first, repeated, reseeded = (
        fit_trainer(name, seed=seed, **settings)[0].model for seed in (1, 1, 2)
    )

    scores = compute_all_scores(first)
    assert torch.equal(compute_all_scores(repeated), scores)
    assert torch.equal(compute_all_scores(reseeded), scores) == first.is_deterministic


@pytest.mark.parametrize("name", ["PSGE", "AdjNormLRGCCF", "AdjNormSGL", "LightGCN"])
def test_loading_weights_invalidates_cached_scores(name, toy_settings):
    settings = get_small_settings("AdjNorm" if name == "LightGCN" else name)
    model = fit_trainer(name, **toy_settings, **settings)[0].model
    original_scores = compute_all_scores(model)
    doubled_state = {
        key: 2 * tensor if tensor.ndim == 2 else tensor
        for key, tensor in model.state_dict().items()
    }

    model.load_state_dict(doubled_state)

    torch.testing.assert_close(compute_all_scores(model), 4 * original_scores)


def test_svd_runs_once_across_epochs_and_loading(toy_settings, monkeypatch, tmp_path):
    solver = Mock(wraps=svd_cache.compute_truncated_svd)
    monkeypatch.setattr(svd_cache, "compute_truncated_svd", solver)

    run_recbole("PSGE", config_dict=toy_settings | {"rank": 5, "epochs": 50, "eval_step": 7})
    _, model, *_ = load_data_and_model(next(tmp_path.glob("saved/*.pth")))
    compute_all_scores(model)

    assert solver.call_count == 1

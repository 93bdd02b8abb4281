"""The fixes to RecBole's ranking, under its trainer and under the plugin's."""

import numpy as np
import pytest
import torch
from recbole.trainer import Trainer
from recbole.utils.case_study import full_sort_topk

from recbole_spectral import SpectralError, run
from recbole_spectral.recbole_plugin.evaluation.trainer import BatchEvaluationTrainer
from tests.datasets import write_dataset
from tests.model_helpers import build_model

parametrize_trainers = pytest.mark.parametrize("trainer_class", [Trainer, BatchEvaluationTrainer])


@pytest.fixture
def two_candidate_settings():
    """Return the settings of a dataset whose only test user, u1, has two unmasked items.

    Those items are c and d, and d is relevant. The items a, b, c and d have the degrees 3, 2, 1 and
    0.
    """
    train = [("u1", "a"), ("u1", "b"), ("u2", "a"), ("u2", "b"), ("u3", "a"), ("u4", "c")]
    return write_dataset(train, [("u2", "c")], [("u1", "d")]) | {"topk": [4]}


@parametrize_trainers
def test_metrics_ignore_empty_slots(two_candidate_settings, trainer_class):
    expected = {
        "NDCG": 1 / np.log2(3),
        "Nov": 1,
        "PRU": 1,
        "AveragePopularity": 0.5,
        "ItemCoverage": 2 / 4,
        "TailPercentage": 0.5,
        "ShannonEntropy": np.log(2) / 2,
    }
    config, loaders, model = build_model(
        "MostPop", metrics=list(expected), **two_candidate_settings
    )

    result = trainer_class(config, model).evaluate(loaders.test, load_best_model=False)

    assert list(result.values()) == pytest.approx(list(expected.values()), abs=1e-4)


def test_full_sort_topk_accepts_user_without_test_rows(two_candidate_settings):
    _, loaders, model = build_model("MostPop", **two_candidate_settings)
    dataset = loaders.splits.full_dataset

    _, items = full_sort_topk([dataset.token2id("user_id", "u3")], model, loaders.test, 4)

    assert dataset.id2token("item_id", items).tolist() == [["b", "c", "d", "[PAD]"]]


@parametrize_trainers
def test_ties_break_by_item_index(trainer_class):
    train = [(f"u{index}", f"i{index}") for index in range(300)]
    settings = write_dataset(train, [("u1", "i9")], [("u0", "i3")])
    config, loaders, model = build_model("MostPop", **settings)

    result = trainer_class(config, model).evaluate(loaders.test, load_best_model=False)

    assert result["mrr@10"] == pytest.approx(1 / 3, abs=1e-4)


@parametrize_trainers
@pytest.mark.parametrize(
    "overrides",
    [{}, {"eval_args.mode": "uni20"}, {"metrics": "GAUC"}],
    ids=["full_ranking", "sampled", "gauc"],
)
def test_nan_score_is_rejected(toy_settings, trainer_class, overrides):
    config, loaders, model = build_model("BPR", **toy_settings, **overrides)
    model.item_embedding.weight.data[7] = torch.nan

    with pytest.raises(SpectralError, match="NaN"):
        trainer_class(config, model).evaluate(loaders.test, load_best_model=False)


def test_user_batch_is_independent_of_eval_batch_size(toy_settings, monkeypatch):
    config, loaders, model = build_model("BPR", eval_batch_size=1, **toy_settings)
    batch_sizes = []
    full_sort_predict = model.full_sort_predict

    def record_batch_size(interaction):
        batch_sizes.append(len(interaction))
        return full_sort_predict(interaction)

    monkeypatch.setattr(model, "full_sort_predict", record_batch_size)

    BatchEvaluationTrainer(config, model).evaluate(loaders.test, load_best_model=False)

    assert batch_sizes == [60]


def test_repeatable_does_not_mask_history(two_candidate_settings):
    settings = two_candidate_settings | {"metrics": "AveragePopularity", "topk": 1}

    result = run("MostPop", repeatable=True, **settings)

    assert result.test_result == {"averagepopularity@1": 3}


def test_builtin_closed_form_model_is_saved_with_large_eval_step(toy_settings):
    expected = run("EASE", **toy_settings).test_result

    assert run("EASE", epochs=10, eval_step=5, **toy_settings).test_result == expected

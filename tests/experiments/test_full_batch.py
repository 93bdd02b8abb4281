"""`compare`, `sweep` and `tune` with full-batch training, and the content of best.yaml."""

from pathlib import Path

import pandas as pd
import pytest

from recbole_spectral import compare, run, sweep, tune
from recbole_spectral.experiments.plans import TunePlan
from recbole_spectral.experiments.tuner import Tuner

MODEL = "AdjNormLightGCN"
# With these keys, the default mode is full_batch, and training stops after a few validations.
OPTIONS = {"embedding_size": 4, "n_layers": 1, "eval_step": 32, "stopping_step": 0}
MINI_BATCH_OPTIONS = OPTIONS | {"eval_step": 1}


def test_compare_names_mode_of_each_run(toy_settings):
    entries = [{MODEL: OPTIONS}, {"AdjNormLRGCCF": {"epochs": 1}}, "MostPop"]

    results = compare(entries, out="out", **toy_settings)

    expected = run(MODEL, **OPTIONS, **toy_settings).test_result
    modes = pd.read_csv("out/results.csv")["train_mode"].fillna("")
    assert modes.tolist() == ["full_batch", "mini_batch", ""]
    assert results.loc[0, list(expected)].to_dict() == expected


def test_pruned_search_is_reproducible(toy_settings):
    settings = toy_settings | OPTIONS | {"train_mode": "full_batch", "epochs": 7, "eval_step": 1}
    space = {"learning_rate": "loguniform -8,0"}

    trials = tune(MODEL, space=space, search="random", trials=9, out="out", **settings)

    result = run(config_files="out/best.yaml")
    assert trials["pruned"].any()
    assert (result.train_mode, result.test_result) == ("full_batch", trials.attrs["test"])


@pytest.mark.parametrize(
    ("model", "settings", "space", "expected_mode"),
    [
        (MODEL, OPTIONS, {"r": [1]}, "full_batch"),
        (MODEL, {"epochs": 1}, {"r": [1]}, "mini_batch"),
        ("PSGE", {}, {"rank": [3]}, None),
        ("GFCF", {}, {"rank": [3]}, None),
        ("EASE", {}, {"reg_weight": [5.0]}, None),
    ],
    ids=["full_batch", "mini_batch", "PSGE", "GFCF", "EASE"],
)
def test_best_config_runs_without_warning(
    toy_settings, caplog, model, settings, space, expected_mode
):
    trials = tune(model, space=space, out="out", **settings, **toy_settings)
    caplog.clear()

    result = run(config_files="out/best.yaml")

    assert caplog.messages == []
    assert "explicit_training_keys" not in Path("out/best.yaml").read_text()
    assert (result.train_mode, result.test_result) == (expected_mode, trials.attrs["test"])


@pytest.mark.parametrize(("model", "expected"), [(MODEL, False), ("BPR", True)])
def test_default_space_has_learning_rate_only_for_mini_batches(toy_settings, model, expected):
    tuner = Tuner(TunePlan(model=model, out="out"), toy_settings | {"train_mode": "full_batch"})

    assert ("learning_rate" in tuner.space) == expected


def test_sweep_of_mini_batch_key_uses_one_mode(toy_settings):
    results = sweep(
        MODEL, "learner", ["adam", "adamw"], out="out", **MINI_BATCH_OPTIONS, **toy_settings
    )

    assert results["train_mode"].tolist() == ["mini_batch"] * 2


def test_tuning_of_mini_batch_key_keeps_mode_in_test(toy_settings):
    entry = {"model": MODEL, "space": {"learner": ["adam"]}, **MINI_BATCH_OPTIONS}

    results = compare([entry], tune=1, out="out", **toy_settings)

    assert pd.read_csv("out/trials.csv")["train_mode"].tolist() == ["mini_batch"]
    assert results["train_mode"].tolist() == ["mini_batch"]

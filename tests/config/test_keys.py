"""Every config key, through every entry point, either changes the result or is reported."""

import json
import re
from itertools import product
from pathlib import Path

import pandas as pd
import pytest
import yaml

from recbole_spectral import Recommender, SpectralError, compare, evaluate, run, spectrum, sweep
from recbole_spectral.cli.main import main
from recbole_spectral.config.keys import PluginOptions
from recbole_spectral.config.novelty_options import NOVELTY_KEYS
from tests.datasets import INTER_HEADER, generate_pairs, write_dataset, write_item_features
from tests.model_helpers import BUNDLED_MODELS, get_small_settings
from tests.processes import to_flags

# For each key, a value that must change the result if the key takes effect.
NON_DEFAULT_VALUES = {
    "rank": 7,
    "alpha": 0.6,
    "beta": 0.1,
    "beta_tilde": -0.3,
    "low_pass_weight": 4.0,
    "response": [1.0, -1.0] * 13,
    "scoring": "local",
    "hold_out": "last_item",
    "head": False,
    "half_life": 0.01,
    "popularity_weight": 9.0,
    "item_features": "features.csv",
    "feature_types": {"tags": "ignore"},
    "r": 1.25,
    "n_layers": 1,
    "embedding_size": 4,
    "reg_weight": 0.9,
    "train_sampling": "interaction",
    "train_mode": "full_batch",
    "type": "ND",
    "drop_ratio": 0.5,
    "ssl_tau": 0.1,
    "ssl_weight": 2.0,
    "debias": "macr",
    "debias_strength": 0.7,
    "ppnw_exponent": 5.0,
    "ppnw_width": 0.1,
    "pc_preference": 1.0,
    "macr_item_weight": 3.0,
    "macr_user_weight": 3.0,
    "novelty_cost": 0.3,
    "novelty_target": 0.38,  # Above the Nov of the untrained models.
    "novelty_price": 2.0,
    "pru_target": -0.9,
    "max_per_category": {"category": 1},
    "mask_history": True,
    "refit": True,
    "WEIGHT_FIELD": "rating",
    # RecBole's keys, and a key of a model that is not tested here.
    "epochs": 9,
    "learning_rate": 0.2,
    "repeatable": True,
    "rm_dup_inter": "first",
    "val_interval": {"rating": "[2,inf)"},
    "user_inter_num_interval": "[16,inf)",
    "item_inter_num_interval": "[12,inf)",
    "threshold": {"rating": 2},
    "num_layers": 5,
}
KEYS_WITHOUT_EFFECT_ON_RESULTS = {"trust_pickle", "cuda_graphs", "extra_keys", "fast_baselines"}
PAIRS = generate_pairs(40, 30)
# The rows (user, item, rating). Every seventh pair is repeated, so that rm_dup_inter has an effect.
ROWS = [(*pair, 1 + index % 5) for index, pair in enumerate(PAIRS + PAIRS[::7])]
METRIC_SETTINGS = {"metrics": ["NDCG", "Nov", "PRU"], "metric_decimal_place": 10, "eval_step": 0}
# The model and its settings, by case name.
MODEL_CASES = {
    **{
        name: (name, get_small_settings(name)) for name in ("PSGE", "GFCF", "MostPop", "AdjNormSGL")
    },
    "AutoPSGE": ("AutoPSGE", {"rank": 5, "alpha": 0.3, "beta": 0.4}),
    "BPR": ("BPR", get_small_settings("AdjNorm")),
    **{
        method: (
            "AdjNormLightGCN",
            get_small_settings("AdjNorm") | {"debias": method, "debias_strength": 0.3},
        )
        for method in ("pc", "ppnw", "macr")
    },
}


def format_recommendations(recommender):
    return recommender.recommend(recommender.users).to_csv()


# Each of these factories returns a function from setting overrides to a comparable result.


def make_keyword_caller(model, data_settings, model_settings):
    return lambda overrides: run(model, **data_settings | model_settings | overrides).test_result


def make_flag_caller(model, data_settings, model_settings):
    def call(overrides):
        flags = to_flags(data_settings | model_settings | overrides)
        status = main(["run", "-m", model, *flags, "--result_file=result.json"])
        return status == 0 and json.loads(Path("result.json").read_text())["test_result"]

    return call


def make_config_file_caller(model, data_settings, model_settings):
    def call(overrides):
        Path("config.yaml").write_text(yaml.safe_dump(model_settings | overrides))
        return run(model, config_files="config.yaml", **data_settings).test_result

    return call


def make_compare_caller(model, data_settings, model_settings):
    def call(overrides):
        entry = {"model": model} | model_settings | overrides
        return compare([entry], out="out", **data_settings).filter(regex="@").to_csv()

    return call


def make_sweep_caller(model, data_settings, model_settings):
    def call(overrides):
        ((key, value),) = (overrides or {"topk": 10}).items()
        results = sweep(model, key, [value], out="out", **data_settings | model_settings)
        return results.filter(regex="@").to_csv()

    return call


def make_evaluate_caller(model, data_settings, model_settings):
    checkpoint = run(model, **data_settings | model_settings).checkpoint
    return lambda overrides: evaluate(checkpoint, **overrides).test_result


def make_fit_caller(model, data_settings, model_settings):
    frame = pd.DataFrame(ROWS, columns=["user_id", "item_id", "rating"])
    return lambda overrides: format_recommendations(
        Recommender.fit(frame, model, **model_settings | overrides)
    )


def make_load_caller(model, data_settings, model_settings):
    checkpoint = run(model, **data_settings | model_settings).checkpoint
    return lambda overrides: format_recommendations(Recommender.load(checkpoint, **overrides))


def make_spectrum_caller(model, data_settings, model_settings):
    return lambda overrides: spectrum(dataset="toy", **overrides).to_csv()


ENTRY_POINTS = {
    "keyword": make_keyword_caller,
    "flag": make_flag_caller,
    "config_file": make_config_file_caller,
    "compare": make_compare_caller,
    "sweep": make_sweep_caller,
    "evaluate": make_evaluate_caller,
    "fit": make_fit_caller,
    "load": make_load_caller,
    "spectrum": make_spectrum_caller,
}
# The (entry point, case, key) for which an unchanged result is correct.
EXPECTED_UNCHANGED = {
    # Without a split, a repeated pair counts once with or without deduplication.
    ("fit", "PSGE", "rm_dup_inter"),
    ("fit", "AdjNormSGL", "rm_dup_inter"),
    # The dataset is too small for a reranker and its ratings are uninformative, so AutoPSGE
    # selects neither. AutoPSGE's tests check the effects of both keys.
    ("keyword", "AutoPSGE", "head"),
    ("keyword", "AutoPSGE", "WEIGHT_FIELD"),
    # Its features are uninformative too. The tests of cold items check their effect.
    ("keyword", "AutoPSGE", "item_features"),
    # At this strength, PC's recommendations already have the maximum novelty.
    *product(("keyword", "evaluate", "load"), ["pc"], NOVELTY_KEYS),
}
ENTRY_POINT_CASES = [
    *product(["keyword"], MODEL_CASES),
    *product(("evaluate", "load"), ("PSGE", "pc", "macr")),
    *product(("flag", "config_file", "compare", "sweep", "fit"), ("PSGE", "AdjNormSGL")),
    ("evaluate", "BPR"),
    ("compare", "BPR"),
    ("spectrum", "MostPop"),
]


def test_non_default_values_cover_every_plugin_key():
    classes = [PluginOptions, *(model.options_class for model in BUNDLED_MODELS.values())]

    keys = {key for options_class in classes for key in options_class.model_fields}

    assert keys <= {*NON_DEFAULT_VALUES, *KEYS_WITHOUT_EFFECT_ON_RESULTS}


@pytest.mark.usefixtures("skip_figures", "short_autopsge_fit")
@pytest.mark.parametrize(("entry_point", "case"), ENTRY_POINT_CASES)
def test_key_changes_result_or_is_reported(entry_point, case, caplog, capsys):
    model, model_settings = MODEL_CASES[case]
    data_settings = write_dataset(ROWS, header=f"{INTER_HEADER}\trating:float") | METRIC_SETTINGS
    write_item_features()
    call = ENTRY_POINTS[entry_point](model, data_settings, model_settings)
    default_result = call({})
    assert default_result
    assert call({}) == default_result

    effective_keys = []
    ignored_keys = {}
    for key, value in NON_DEFAULT_VALUES.items():
        if model_settings.get(key) == value or (entry_point, case, key) in EXPECTED_UNCHANGED:
            continue
        caplog.clear()
        capsys.readouterr()  # Discard the output of the previous key.
        try:
            result = call({key: value})
            messages = caplog.text + capsys.readouterr().err
        except SpectralError as error:
            result = None
            messages = str(error)
        if result and result != default_result:
            effective_keys.append(key)
        elif not re.search(rf"\b{key}\b|no longer produces the split", messages):
            ignored_keys[key] = messages

    assert not ignored_keys
    assert effective_keys

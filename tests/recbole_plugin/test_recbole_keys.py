"""RecBole's keys are converted to their types, or rejected."""

from pathlib import Path

import pandas as pd
import pytest
import yaml
from recbole.config import Config
from recbole.data import create_dataset

from recbole_spectral import Recommender, SpectralError
from recbole_spectral.config.recbole_files import RECBOLE_DIRECTORY, read_recbole_defaults
from recbole_spectral.config.recbole_options import infer_options_class
from recbole_spectral.config.safe_yaml import YamlLoader
from recbole_spectral.recbole_plugin.config.building import build_config
from tests.datasets import INTER_HEADER, generate_pairs, write_dataset

PAIRS = generate_pairs(10, 30)
DUPLICATED_PAIRS = PAIRS + PAIRS[::2]


def build_plugin_config(model, values):
    return build_config({"model": model, "dataset": "toy"} | values)


def build_recbole_config(model, values):
    return Config(model, "toy", config_dict=values)


both_entry_points = pytest.mark.parametrize("build", [build_plugin_config, build_recbole_config])


@both_entry_points
@pytest.mark.parametrize("value", [False, 0, "off"])
def test_disabled_deduplication_keeps_every_row(build, value):
    config = build("BPR", write_dataset(DUPLICATED_PAIRS) | {"rm_dup_inter": value})

    assert len(create_dataset(config)) == len(DUPLICATED_PAIRS)


def test_disabled_deduplication_keeps_every_pair_in_fit_and_update():
    frame = pd.DataFrame(DUPLICATED_PAIRS, columns=["user_id", "item_id"])

    recommender = Recommender.fit(frame, "MostPop", rm_dup_inter=False)
    recommender.update(pd.DataFrame({"user_id": ["u0"], "item_id": ["new"]}))

    expected = {item for user, item in PAIRS if user == "u0"} | {"new"}
    assert set(recommender.history("u0")) == expected


@both_entry_points
@pytest.mark.parametrize(
    ("model", "key", "value", "expected"),
    [
        ("BPR", "shuffle", "no", False),
        ("BPR", "save_dataset", "off", False),
        ("PSGE", "save_dataloaders", "off", False),
        ("BPR", "filter_inter_by_user_or_item", 1, True),
        ("BPR", "unload_col", {"inter": "rating"}, {"inter": ["rating"]}),
        ("BPR", "load_col", {"inter": "*"}, {"inter": "*"}),
        ("BPR", "numerical_features", "age", ["age"]),
        ("BPR", "user_inter_num_interval", [5, "inf"], "[5, inf]"),
        ("BPR", "clip_grad_norm", False, None),
        ("LightGCN", "require_pow", "no", False),
        ("NeuMF", "mf_train", "no", False),
        ("NeuMF", "mlp_hidden_size", (8.0, 4), [8, 4]),
        ("SimpleX", "negative_weight", 0.5, 0.5),
        ("DiffRec", "time-aware", "off", False),
    ],
)
def test_value_is_converted(build, model, key, value, expected):
    assert repr(build(model, {key: value})[key]) == repr(expected)


@pytest.mark.parametrize(
    ("model", "key", "value"),
    [
        ("BPR", "rm_dup_inter", True),
        ("BPR", "normalize_all", "maybe"),
        ("BPR", "MAX_ITEM_LIST_LENGTH", 0),
        ("BPR", "tail_ratio", 0),
        ("BPR", "USER_ID_FIELD", ""),
        ("BPR", "clip_grad_norm", {"max_norm": False}),
        ("BPR", "embedding_size", True),
        ("BPR", "valid_metric_bigger", False),
        ("FM", "threshold", {"rating": "[4,inf)"}),
        ("ItemKNN", "k", 2.5),
        ("CKE", "entity_kg_num_interval", 5),
        ("CKE", "shuffle", False),
    ],
)
def test_invalid_value_is_reported(model, key, value, caplog):
    with pytest.raises(SpectralError, match=rf"\b{key}\S* must") as error:
        build_plugin_config(model, {key: value})
    caplog.clear()

    build_recbole_config(model, {key: value})

    assert str(error.value) in caplog.messages


def test_every_default_key_rejects_wrong_type():
    for key in read_recbole_defaults():
        # The message may use the singular of the key, as in "unknown metric".
        with pytest.raises(SpectralError, match=key.removesuffix("s")):
            build_plugin_config("LightGCN", {key: [{"wrong": "type"}]})


def test_every_builtin_default_is_valid():
    for path in Path(RECBOLE_DIRECTORY, "properties/model").glob("*.yaml"):
        defaults = yaml.load(path.read_bytes(), YamlLoader) or {}
        for key, default in defaults.items():
            options = infer_options_class(key, default).from_config(defaults)
            assert options.model_dump() == {key: default}


def test_stored_value_is_not_converted():
    stored = {"model": "BPR", "dataset": "toy", "normalize_all": "no", "tail_ratio": 0}

    config = build_config({}, stored=stored)

    assert config["normalize_all"] == "no"
    assert config["tail_ratio"] == 0


@pytest.mark.parametrize(
    "value_filter",
    [{"rating": 4}, {"rating": [3, 4, 5]}, {"user_id": [1]}],
    ids=["number_for_float", "list_for_float", "numbers_for_token"],
)
def test_value_filter_must_match_column_type(value_filter):
    settings = write_dataset([(*pair, 4) for pair in PAIRS], header=f"{INTER_HEADER}\trating:float")
    config = build_plugin_config("BPR", settings | {"val_interval": value_filter})

    with pytest.raises(SpectralError, match=r"val_interval\.\w+ must"):
        create_dataset(config)

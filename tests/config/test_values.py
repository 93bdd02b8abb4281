"""Config values keep the spelling that the user wrote."""

from pathlib import Path

import pytest

from recbole_spectral import SpectralError, evaluate, run
from recbole_spectral.config.values import parse_list, parse_value, read_config_files


@pytest.mark.parametrize("name", ["2024_01", "007", "1.10"])
def test_numeric_dataset_name_keeps_spelling(name):
    Path("config.yaml").write_text(f"dataset: {name}")

    assert read_config_files("config.yaml") == {"dataset": name}


def test_invalid_tagged_value_is_rejected():
    Path("config.yaml").write_text("seed: !!int abc")

    with pytest.raises(SpectralError, match="not valid YAML"):
        read_config_files("config.yaml")


def test_tilde_is_null_except_as_separator():
    assert parse_value("field_separator", "~") == "~"
    assert parse_value("TIME_FIELD", "~") is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[1,3) (3,5]", ["[1,3)", "(3,5]"]),
        ("[4,inf)", ["[4,inf)"]),
        ("[1,2] [3,4]", [[1, 2], [3, 4]]),
    ],
)
def test_intervals_are_distinguished_from_lists(text, expected):
    assert parse_list(text) == expected


def test_unchanged_dotted_training_key_is_accepted(toy_settings):
    result = run("AdjNormLightGCN", epochs=1, **toy_settings)

    evaluated = evaluate(result.checkpoint, **{"train_neg_sample_args.sample_num": 1})

    assert evaluated.test_result == result.test_result

"""Sequential models on pre-split files."""

import pytest
from recbole.config import Config
from recbole.data import create_dataset, data_preparation

from recbole_spectral import SpectralError, evaluate, run
from tests.datasets import INTER_HEADER, write_dataset
from tests.model_helpers import build_model

TIMED_HEADER = f"{INTER_HEADER}\ttimestamp:float"
TRAIN = [("u", "b", 2), ("v", "x", 1), ("u", "a", 1), ("u", "c", 5), ("v", "y", 2)]
VALID = [("u", "d", 6), ("new", "a", 6)]
TEST = [("v", "z", 9), ("u", "f", 8), ("u", "e", 3), ("new", "b", 7)]


def decode_rows(loader):
    """Return each row as its sequence followed by its target item."""
    rows = loader.dataset.inter_feat
    tokens = loader.dataset.field2id_token["item_id"]
    columns = (rows[field].numpy() for field in ("item_id_list", "item_length", "item_id"))
    return sorted(
        "".join(tokens[sequence[:length]]) + tokens[item]
        for sequence, length, item in zip(*columns, strict=True)
    )


def test_sequences_contain_earlier_rows_and_no_later_split():
    settings = write_dataset(TRAIN, VALID, TEST, header=TIMED_HEADER)
    config = Config("GRU4Rec", config_dict=settings | {"MAX_ITEM_LIST_LENGTH": 4})
    dataset = create_dataset(config)
    expected = [["ab", "abc", "xy"], ["abcd"], ["ab", "abcde", "bcdef", "xyz"]]

    for seed in (1, 2):  # A new seed builds the same dataset object again.
        config["seed"] = seed
        assert list(map(decode_rows, data_preparation(config, dataset))) == expected


def test_sequences_follow_file_order_without_timestamps():
    splits = ([row[:2] for row in rows] for rows in (TRAIN, VALID, TEST))

    loaders = build_model("GRU4Rec", **write_dataset(*splits))[1]

    assert decode_rows(loaders.train) == ["ba", "bac", "xy"]


def test_two_files_hold_out_last_training_rows():
    loaders = build_model("GRU4Rec", **write_dataset(TRAIN, TEST, header=TIMED_HEADER))[1]

    assert (decode_rows(loaders.train), decode_rows(loaders.valid)) == (["ab", "xy"], ["abc"])


@pytest.mark.parametrize(
    "overrides",
    [{}, {"load_col": None, "alias_of_item_id": ["item_id_list"]}],
    ids=["default", "explicit_alias"],
)
def test_sequence_column_is_loaded_with_item_ids(overrides):
    splits = [("u", "b", "a")], [("u", "c", "b b")], [("u", "a", "c")]
    settings = write_dataset(*splits, header=f"{INTER_HEADER}\titem_id_list:token_seq")

    loaders = build_model("GRU4Rec", **settings, **overrides)[1]

    assert list(map(decode_rows, loaders)) == [["ab"], ["bbc"], ["ca"]]


def test_presplit_run_with_custom_item_field_is_reproducible():
    header = TIMED_HEADER.replace("item_id", "movie")
    settings = write_dataset(TRAIN, VALID, TEST, header=header)

    result = run("GRU4Rec", ITEM_ID_FIELD="movie", topk=3, epochs=1, **settings)

    assert result.protocol["test"]["answers"] == len(TEST)
    assert evaluate(result.checkpoint).test_result == result.test_result


def test_files_without_sequences_are_rejected():
    settings = write_dataset([("u", "a")], [("v", "b")], [("w", "c")])

    with pytest.raises(SpectralError, match="no user_id has two rows"):
        build_model("GRU4Rec", **settings)


@pytest.mark.parametrize(
    ("model", "overrides"),
    [("GRU4Rec", {}), ("AutoPSGE", {}), ("MostPop", {"half_life": 0.1})],
    ids=["sequences", "holdout", "half_life"],
)
def test_model_that_uses_timestamps_rejects_missing_one(model, overrides):
    settings = write_dataset([*TRAIN, ("v", "a", "")], VALID, TEST, header=TIMED_HEADER)

    with pytest.raises(
        SpectralError, match=r"requires timestamp in every row \(missing values: 1\)"
    ):
        build_model(model, **settings, **overrides)


@pytest.mark.parametrize(
    ("model", "overrides"),
    [("MostPop", {}), ("AutoPSGE", {"hold_out": "random"})],
    ids=["no_half_life", "random_holdout"],
)
def test_model_that_ignores_timestamps_accepts_missing_one(model, overrides):
    settings = write_dataset([*TRAIN, ("v", "a", "")], VALID, TEST, header=TIMED_HEADER)

    assert len(build_model(model, **settings, **overrides)[1].train.dataset) == len(TRAIN) + 1

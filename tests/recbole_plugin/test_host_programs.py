"""A program that works with unpatched RecBole also works after it imports the plugin."""

import inspect
import sys
from pathlib import Path

import pytest
import torch
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.model.general_recommender import BPR
from recbole.utils import get_trainer

from tests.datasets import (
    INTER_HEADER,
    TIMESTAMP_SETTINGS,
    generate_pairs,
    list_raw_pairs,
    write_dataset,
)


def prepare_loaders(config):
    return data_preparation(config, create_dataset(config))


@pytest.fixture
def two_file_config():
    """Return a config for a train file and a test file, with one training row per user."""
    train = [(user, user % 7) for user in range(30)]
    test = [(user, 9) for user in range(5)]
    return Config("BPR", config_dict=write_dataset(train, test))


def test_data_preparation_accepts_fewer_items_than_topk():
    config = Config("BPR", config_dict=write_dataset(generate_pairs(20, 8, 2)))

    train, _, _ = prepare_loaders(config)

    assert len(train.dataset) > 0


def test_build_returns_one_split_per_file(two_file_config):
    splits = create_dataset(two_file_config).build()

    assert [len(split) for split in splits] == [30, 5]


def test_empty_validation_holdout_logs_warning(two_file_config, caplog):
    loaders = prepare_loaders(two_file_config)

    assert [len(loader.dataset) for loader in loaders] == [30, 0, 5]
    assert "validation holdout is empty" in caplog.text


def test_second_build_changes_only_with_eval_args(toy_settings):
    dataset = create_dataset(Config("BPR", config_dict=toy_settings))
    first_splits = [list_raw_pairs(split) for split in dataset.build()]

    assert [list_raw_pairs(split) for split in dataset.build()] == first_splits

    dataset.config["eval_args"]["split"] = {"LS": "valid_and_test"}

    # Leave-one-out moves one row of each of the 60 users to valid, and one to test.
    assert [len(split) for split in dataset.build()] == [len(generate_pairs()) - 120, 60, 60]


@pytest.mark.parametrize("ratios", [[1], [3, 1]], ids=["one_ratio", "two_ratios"])
def test_grouped_ratio_split_matches_recbole(toy_settings, ratios):
    dataset = create_dataset(Config("BPR", config_dict=toy_settings)).build()[0]
    expected = inspect.unwrap(type(dataset).split_by_ratio)(dataset, ratios, "user_id")

    splits = dataset.split_by_ratio(ratios, "user_id")

    assert list(map(list_raw_pairs, splits)) == list(map(list_raw_pairs, expected))


def test_custom_class_with_bundled_name_gets_builtin_trainer(toy_settings):
    class GFCF(BPR):
        pass

    config = Config(GFCF, config_dict=toy_settings | {"epochs": 3, "embedding_size": 4})
    train, valid, _ = prepare_loaders(config)
    trainer = get_trainer(config["MODEL_TYPE"], "GFCF")(config, GFCF(config, train.dataset))

    trainer.fit(train, valid, saved=False)

    assert len(trainer.train_loss_dict) == 3


def test_config_ignores_flag_without_equals_sign(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script", "--epochs", "3", "--seed=4"])

    config = Config("BPR", "ml-100k", config_dict={"epochs": 9})

    assert config["epochs"] == 9
    assert config["seed"] == 4


def test_gpu_id_minus_one_selects_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)

    config = Config("BPR", "ml-100k", config_dict={"gpu_id": -1})

    assert config["device"].type == "cpu"


def test_duplicate_yaml_key_is_only_warning(caplog):
    Path("duplicate.yaml").write_text("epochs: 2\nepochs: 3\n")

    config = Config("BPR", "ml-100k", ["duplicate.yaml"])

    assert config["epochs"] == 3
    assert "epochs twice, on lines 1 and 2" in caplog.text


def test_cached_loaders_use_current_transform_settings():
    rows = [(*pair, index) for index, pair in enumerate(generate_pairs())]
    settings = write_dataset(rows, header=f"{INTER_HEADER}\ttimestamp:float") | TIMESTAMP_SETTINGS
    settings |= {"ft_ratio": 0, "save_dataloaders": True}
    mask_token = 51  # the index after the last item

    for ratio in (0.2, 0.7):
        config = Config("BERT4Rec", config_dict=settings | {"mask_ratio": ratio})
        batch = next(iter(prepare_loaders(config)[0]))

        masked_count = (batch["Mask_item_id_list"] == mask_token).sum()
        assert masked_count / batch["item_length"].sum() == pytest.approx(ratio, abs=0.05)

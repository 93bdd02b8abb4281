"""Rows with label 0 are neither relevant items nor positives."""

import pandas as pd
import pytest
import torch
from recbole.config import Config
from recbole.data import create_dataset, data_preparation

from recbole_spectral import SpectralError, run
from tests import reference
from tests.datasets import INTER_HEADER, generate_pairs, list_raw_pairs, write_dataset
from tests.model_helpers import build_model, fit_trainer

RANKING_SETTINGS = {
    "metrics": ["NDCG"],
    "topk": 5,
    "valid_metric": "NDCG@5",
    "metric_decimal_place": 8,
}


def write_labeled_splits(column="label:float", values=(0, 1)):
    """Write a pre-split dataset, and return its settings and the rows of each split.

    In `column`, every third row has the negative `values[0]`, and the others have `values[1]`.
    """
    pairs = generate_pairs(20, 30)
    rows = [(*pair, values[index % 3 > 0]) for index, pair in enumerate(pairs)]
    train = [row for index, row in enumerate(rows) if index % 5 > 1]
    splits = train, rows[1::5], rows[::5]
    settings = write_dataset(*splits, header=f"{INTER_HEADER}\t{column}")
    columns = ["user_id", "item_id", column.partition(":")[0]]
    return settings | {"load_col": {"inter": columns}}, splits


def test_full_ranking_counts_only_label_1_as_relevant():
    settings, (train, valid, test) = write_labeled_splits("rating:float", (3, 4))
    settings |= RANKING_SETTINGS | {
        "threshold": {"rating": 4},
        "eval_args.mode": "full",
        "epochs": 1,
    }
    trainer, loaders = fit_trainer("FM", **settings)
    dataset = loaders.test.dataset
    items = dataset.get_item_feature()[1:]
    relevant_items = {}
    recommendations = {}
    for user, item, rating in test:
        if rating >= 4:
            relevant_items.setdefault(user, set()).add(item)

    result = trainer.evaluate(loaders.test)

    for user in relevant_items:
        items["user_id"] = torch.full((len(items),), dataset.token2id("user_id", user))
        scores = pd.Series(
            trainer.model.predict(items).detach(), dataset.field2id_token["item_id"][1:]
        )
        history = [row[1] for row in train + valid if row[0] == user]
        recommendations[user] = list(scores.drop(history).sort_values(ascending=False).index)
    assert result["ndcg@5"] == pytest.approx(
        reference.compute_ndcg(recommendations, relevant_items, 5)
    )


@pytest.mark.parametrize("mode", ["full", "uni5", "pop5"])
@pytest.mark.parametrize("repeatable", [False, True])
def test_ranking_loaders_yield_only_label_1(mode, repeatable):
    settings, (_, _, test) = write_labeled_splits(values=(-1, 1))
    settings |= RANKING_SETTINGS | {"eval_args.mode": mode, "repeatable": repeatable}

    loader = build_model("FM", **settings)[1].test

    relevant_items = torch.cat([positive_items for *_, positive_items in loader])
    items = loader.dataset.id2token("item_id", relevant_items)
    assert sorted(items) == sorted(item for _, item, label in test if label == 1)


def test_negative_sampling_keeps_training_labels():
    settings, (train, _, _) = write_labeled_splits()
    settings |= {"train_neg_sample_args": {"distribution": "uniform"}}

    loader = build_model("FM", **settings)[1].train

    (batch,) = loader
    positives = loader.dataset.copy(batch[batch["label"].nonzero()[:, 0]])
    assert sorted(list_raw_pairs(positives)) == sorted(row[:2] for row in train if row[2] == 1)


@pytest.mark.parametrize("column", ["label:float", "label:token"])
@pytest.mark.parametrize("model", ["MostPop", "BPR", "GRU4Rec"])
def test_implicit_feedback_model_rejects_label_0(model, column):
    settings, _ = write_labeled_splits(column)

    with pytest.raises(SpectralError, match=r"label below 1.*val_interval"):
        build_model(model, **settings)


def test_label_1_in_every_row_changes_no_result():
    settings, _ = write_labeled_splits(values=(1, 1))
    without_labels = settings | {"load_col": {"inter": ["user_id", "item_id"]}}

    assert run("MostPop", **settings).test_result == run("MostPop", **without_labels).test_result


@pytest.mark.parametrize(
    "mode", ["uni5", {"valid": "labeled", "test": "pop5"}], ids=["both_splits", "test_split"]
)
def test_value_metric_rejects_sampled_evaluation_of_labels(mode):
    settings, _ = write_labeled_splits("rating:float", (3, 4))
    settings |= {"threshold": {"rating": 4}, "eval_args.mode": mode}
    config = Config("FM", config_dict=settings)

    with pytest.raises(SpectralError, match="mode: labeled"):
        data_preparation(config, create_dataset(config))


def test_value_metric_accepts_sampled_evaluation_without_labels(toy_settings):
    settings = {"metrics": ["AUC"], "valid_metric": "AUC", "eval_args.mode": "uni5", "epochs": 1}

    assert 0 < run("BPR", **toy_settings, **settings).test_result["auc"] < 1

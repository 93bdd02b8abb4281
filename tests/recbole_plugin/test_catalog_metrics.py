"""The padding index is not an item of the catalog."""

import numpy as np
import pytest
import torch
from recbole.evaluator import metrics_dict
from recbole.evaluator.collector import DataStruct

from recbole_spectral import run
from tests.datasets import generate_pairs, write_dataset

METRIC_CONFIG = {"topk": [2], "metric_decimal_place": 10}


def test_recommending_every_item_has_full_coverage_and_no_inequality():
    settings = write_dataset(generate_pairs(20, 30)) | {"repeatable": True, "topk": 30}

    result = run("MostPop", metrics=["ItemCoverage", "GiniIndex"], **settings)

    assert result.test_result == {"itemcoverage@30": 1, "giniindex@30": 0}


def test_gini_index_is_half_relative_mean_absolute_difference():
    data = DataStruct()
    data.set("rec.items", torch.tensor([[1, 2], [1, 3], [1, 0]]))
    data.set("data.num_items", 5)
    counts = np.array([3, 1, 1, 0])

    result = metrics_dict["giniindex"](METRIC_CONFIG).calculate_metric(data)

    expected = np.abs(counts[:, None] - counts).mean() / counts.mean() / 2
    assert result["giniindex@2"] == pytest.approx(expected)


def test_get_coverage_divides_by_item_count_argument():
    metric = metrics_dict["itemcoverage"](METRIC_CONFIG)

    assert metric.get_coverage(np.array([[1, 2], [1, 3]]), 8) == 3 / 8

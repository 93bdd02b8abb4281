"""RecBole's `HyperTuning` with a search space of hyperopt expressions."""

import pytest
from hyperopt import hp
from recbole.trainer import HyperTuning


@pytest.mark.parametrize(
    "dimension",
    [hp.quniform("size", low=1, high=3, q=1), hp.uniformint("size", 1, 3)],
    ids=["quniform_with_keywords", "uniformint"],
)
def test_exhaustive_search_evaluates_each_value_once(dimension):
    sizes = []

    def record_size(parameters, config_files):
        sizes.append(parameters["size"])
        return {"best_valid_score": parameters["size"], "valid_score_bigger": True}

    HyperTuning(record_size, space={"size": dimension}).run()

    assert sorted(sizes) == [1, 2, 3]

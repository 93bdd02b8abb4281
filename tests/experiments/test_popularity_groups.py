"""The argument `popularity_groups` of an experiment."""

from pathlib import Path

import pandas as pd
import pytest

from recbole_spectral import SpectralError, compare
from tests.processes import to_flags


@pytest.mark.figures
def test_popularity_groups_are_configurable(toy_settings, run_cli):
    flags = to_flags(toy_settings | {"topk": 5, "valid_metric": "NDCG@5"})

    status, _, stderr = run_cli(
        "compare", "--models", "MostPop", "--popularity_groups", 0.4, "--out", "out", *flags
    )

    assert status == 0, stderr
    (row,) = pd.read_csv("out/groups.csv").to_dict("records")
    # No user has 15 of the 20 most popular items, so MostPop recommends no other.
    assert (row["exposure_head"], row["exposure_tail"], row["recall_tail"]) == (1, 0, 0)
    assert 0.4 < row["training_fraction_head"] < 1
    assert "exposure_middle" not in row
    assert Path("out/popularity.png").is_file()


@pytest.mark.parametrize("boundaries", [[0.5, 0.2], 1, 20, "head"])
def test_invalid_popularity_groups_are_rejected(toy_settings, boundaries):
    with pytest.raises(SpectralError, match="popularity_groups must be ascending fractions"):
        compare(["MostPop"], popularity_groups=boundaries, out="out", **toy_settings)

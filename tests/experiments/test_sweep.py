"""`sweep`: one SVD for all runs, reports, and novelty matching.

Novelty matching selects the most accurate swept value that reaches the novelty of a baseline.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from recbole_spectral import SpectralError, run, sweep
from tests.processes import to_flags


@pytest.mark.parametrize(
    "overrides",
    [{}, {"refit": True}, {"eval_args.mode": "uni20"}],
    ids=["default", "refit", "sampled_negatives"],
)
def test_grid_computes_one_svd_and_equals_single_runs(toy_settings, svd_ranks, overrides):
    settings = toy_settings | overrides
    values = [np.array([0, 0.3, 0.9]), [3, 8]]

    results = sweep("PSGE", ["beta_tilde", "rank"], values, out="out", **settings)

    assert svd_ranks == [8]
    assert len(results) == 6
    for row in results.to_dict("records"):
        expected = run("PSGE", beta_tilde=row["beta_tilde"], rank=row["rank"], **settings)
        assert {key: row[key] for key in expected.test_result} == expected.test_result


@pytest.mark.figures
def test_command_writes_results_and_figures(toy_settings, run_cli):
    arguments = "--model AdjNormLightGCN --param r --values -0.5 1 --baselines MostPop --epochs 2"

    status, stdout, _ = run_cli("sweep", *arguments.split(), "--out=out", *to_flags(toy_settings))

    assert status == 0
    assert "AdjNormLightGCN r=-0.5" in stdout
    results = pd.read_csv("out/results.csv")
    np.testing.assert_array_equal(results["r"], [-0.5, 1, np.nan])
    expected = run("AdjNormLightGCN", r=1, epochs=2, **toy_settings).test_result
    assert results["nov@10"][1] == expected["nov@10"]
    assert {path.stem for path in Path("out").glob("*.p[dn][fg]")} == {"trade-off", "sweep"}


def test_row_without_validation_equals_single_run(toy_settings):
    settings = toy_settings | {"epochs": 3, "eval_step": 0, "refit": True}

    results = sweep("AdjNormLightGCN", "r", [1], out="out", **settings)

    assert results["pru@10"][0] == run("AdjNormLightGCN", r=1, **settings).test_result["pru@10"]


def test_novelty_is_matched_on_validation_data():
    baselines = [{"model": "PSGE", "label": "novel", "beta_tilde": 0.15}]
    settings = {"rank": 20, "out": "out", "baselines": baselines, "match_novelty": "novel"}

    results = sweep("PSGE", "beta_tilde", [0, 0.1, 0.2, 0.4], "ml-100k", **settings)
    match = json.loads(Path("out/match.json").read_text())
    unmatched_results = sweep("PSGE", "beta_tilde", [0.4], "ml-100k", **settings)

    valid_novelty = results["valid_nov@10"]
    # Rows 0 to 3 are the swept values, and row 4 is the baseline "novel".
    assert valid_novelty[1] > valid_novelty[4] > valid_novelty[2]
    assert match["matched"]["beta_tilde"] == 0.1
    most_accurate_row = results["valid_ndcg@10"][:4].idxmax()
    expected_cost = results["ndcg@10"][most_accurate_row] - results["ndcg@10"][1]
    assert match["accuracy_cost"] == pytest.approx(expected_cost)
    assert unmatched_results.attrs["match"]["finding"].startswith("No setting reaches")


def test_novelty_match_includes_swept_value_none(toy_settings):
    sweep("PSGE", "beta_tilde", [None], rank=5, match_novelty="MostPop", out="out", **toy_settings)

    match = json.loads(Path("out/match.json").read_text())
    assert match["most_accurate"]["beta_tilde"] is None


@pytest.mark.figures
def test_each_curve_is_matched_separately():
    curves = [{"label": "beta"}, {"model": "PureSVD", "param": "rank", "values": [60, 5]}]
    settings = {"rank": 20, "curves": curves, "match_novelty": "SGMC", "out": "out"}

    results = sweep("PSGE", "beta_tilde", [0, 0.9], "ml-100k", **settings)

    assert list(results["model"]) == ["beta", "beta", "PureSVD", "PureSVD", "SGMC"]
    assert results["nov@10"][3] == run("PureSVD", "ml-100k", rank=5).test_result["nov@10"]
    match = json.loads(Path("out/match.json").read_text())
    assert match["beta"]["matched"]["beta_tilde"] == 0
    assert match["PureSVD"]["matched"]["rank"] == 60
    assert [path.stem for path in Path("out").glob("*.png")] == ["trade-off"]


@pytest.mark.parametrize(
    ("param", "values", "message"),
    [
        pytest.param("r", [0, 1], "PSGE does not accept r", id="unused_key"),
        pytest.param("rnak", [2, 3], "did you mean rank", id="misspelled_key"),
        pytest.param("rank", [2, -1], "rank must be at least 1, got -1", id="invalid_value"),
        pytest.param("rank", None, "--values is required", id="no_values"),
        pytest.param(["rank", "beta"], 3, "one list for each of the keys", id="scalar_for_grid"),
        pytest.param("rank", [2, 2], "without duplicates", id="duplicate_value"),
        pytest.param(["rank", "beta"], [[2]], "one list for each of the keys", id="missing_list"),
        pytest.param(
            ["rank", "beta"], [range(1, 999), range(99)], "at most 10,000 runs", id="too_many_runs"
        ),
    ],
)
def test_invalid_sweep_is_rejected_before_any_output(toy_settings, param, values, message):
    with pytest.raises(SpectralError, match=message):
        sweep("PSGE", param, values, out="out", **toy_settings)

    assert not Path("out").exists()

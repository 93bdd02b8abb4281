"""The temporal split `eval_args.split.DS`."""

import datetime as dt
from bisect import bisect_right
from pathlib import Path

import pytest
from recbole.quick_start import objective_function

from recbole_spectral import Recommender, SpectralError, evaluate, run
from tests.datasets import INTER_HEADER, generate_pairs, write_dataset
from tests.model_helpers import build_model, get_small_settings
from tests.processes import to_flags

START_TIME = 1_700_000_000  # 2023-11-14 22:13:20 UTC
HEADER = f"{INTER_HEADER}\ttimestamp:float"
# Multiplying by a prime permutes the seconds 0 to 839 among the 840 pairs.
ROWS = sorted(
    ((*pair, START_TIME + 7919 * index % 840) for index, pair in enumerate(generate_pairs())),
    key=lambda row: row[2],
)
CUTOFFS = [START_TIME + 601, START_TIME + 721]


def write_split_dataset(cutoffs):
    """Write `ROWS`, and return the settings that split them at `cutoffs`."""
    return write_dataset(ROWS, header=HEADER) | {"eval_args.split.DS": cutoffs}


@pytest.mark.parametrize("model", ["PSGE", "AutoPSGE", "AdjNormLightGCN", "BPR", "ItemKNN"])
@pytest.mark.usefixtures("short_autopsge_fit")
def test_metrics_match_presplit_files(model):
    splits = [[row for row in ROWS if bisect_right(CUTOFFS, row[2]) == index] for index in range(3)]
    model_settings = {"BPR": {"epochs": 2}, "ItemKNN": {}}.get(model, get_small_settings(model))
    settings = model_settings | {"refit": True}
    expected = run(model, **write_dataset(*splits, name="presplit", header=HEADER), **settings)
    settings |= write_split_dataset(CUTOFFS)

    result = run(model, **settings)
    checkpoint_result = evaluate(result.checkpoint)
    recbole_result = objective_function(settings | {"model": model})

    assert result.best_valid_result == expected.best_valid_result
    assert result.test_result == expected.test_result
    assert checkpoint_result.test_result == expected.test_result
    assert recbole_result["test_result"]["ndcg@10"] == expected.test_result["ndcg@10"]


@pytest.mark.parametrize(
    "cutoffs",
    [
        CUTOFFS,
        "[2023-11-14 22:23:21, 2023-11-14T22:25:21Z]",
        "2023-11-15T00:23:21+02:00 1700000721",
        [dt.datetime(2023, 11, 14, 22, 23, 21), dt.datetime.fromtimestamp(CUTOFFS[1], dt.UTC)],
    ],
    ids=["numbers", "iso_text", "time_zone_and_number", "datetimes"],
)
def test_cutoff_formats_are_exact_to_one_second(cutoffs):
    loaders = build_model("MostPop", **write_split_dataset(cutoffs))[1]

    assert [len(loader.dataset) for loader in loaders] == [601, 120, 119]


def test_yaml_cutoffs_apply_to_sequential_model():
    settings = write_dataset(ROWS, header=HEADER)
    Path("a.yaml").write_text("eval_args.split: {DS: [2023-11-14 22:23:21, 2023-11-14 22:25:21]}")

    result = run("GRU4Rec", config_files="a.yaml", epochs=1, **settings)

    assert result.protocol["test"]["answers"] == 119


def test_empty_split_error_reports_time_range(run_cli):
    flags = to_flags(write_dataset(ROWS, header=HEADER))

    _, _, errors = run_cli(
        "run", "-m", "MostPop", *flags, "--eval_args.split.DS", "2023-11-14", "2023-11-15"
    )

    expected_range = "2023-11-14 22:13:20 to 2023-11-14 22:27:19"
    assert f"train split empty: the timestamps range from {expected_range}" in errors


@pytest.mark.parametrize(
    "cutoffs",
    [CUTOFFS[::-1], CUTOFFS[:1], ["01/02/2023", "03/04/2023"], [1, "nan"]],
    ids=["descending", "one_cutoff", "ambiguous_dates", "nan"],
)
def test_invalid_cutoffs_are_rejected(cutoffs):
    with pytest.raises(SpectralError, match="two ascending timestamps"):
        run("MostPop", **write_split_dataset(cutoffs))


def test_checkpoint_stores_exact_timestamps():
    result = run("PSGE", rank=3, refit=True, **write_split_dataset(CUTOFFS))

    recommender = Recommender.load(result.checkpoint)

    interactions = recommender.model.interactions
    users = recommender.snapshot.users.get_raw_ids(interactions.users)
    items = recommender.snapshot.items.get_raw_ids(interactions.items)
    assert sorted(zip(users, items, interactions.times, strict=True)) == sorted(ROWS[:721])

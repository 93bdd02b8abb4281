"""Files written by release 0.4.0 (checkpoint format 2) load with unchanged outputs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from recbole_spectral import Recommender, compare, evaluate, front, run
from recbole_spectral.experiments.execution.jobs import JobOutcome
from tests.fixtures.generate import EXPERIMENT, METRICS, RUNS, collect_recommendations
from tests.project_files import PROJECT_ROOT

FIXTURES = PROJECT_ROOT / "tests/fixtures/format-2"
DATA_PATH = FIXTURES / "dataset"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
SERVABLE = [name for name, outputs in EXPECTED.items() if "recommendations" in outputs]
METRIC_COLUMNS = ["recall@5", "ndcg@5", "nov@5", "pru@5"]


def assert_expected_recommendations(path, name, tolerance=1e-4):
    actual = collect_recommendations(path)
    for request, columns in EXPECTED[name]["recommendations"].items():
        scores = pytest.approx(columns["score"], rel=tolerance, abs=1e-6)
        assert actual[request] == columns | {"score": scores}


@pytest.mark.parametrize("name", RUNS)
def test_checkpoint_has_stored_metrics(name):
    result = evaluate(FIXTURES / f"{name}.pth", data_path=DATA_PATH, trust_pickle=name == "BPR")

    assert result.test_result == pytest.approx(EXPECTED[name]["metrics"], abs=1e-4)
    assert result.novelty == EXPECTED[name]["novelty"]
    assert result.gains == EXPECTED[name]["gains"]


@pytest.mark.parametrize("name", SERVABLE)
def test_checkpoint_has_stored_recommendations(name):
    assert_expected_recommendations(FIXTURES / f"{name}.pth", name)


@pytest.mark.parametrize("name", SERVABLE)
def test_saving_again_preserves_recommendations(name):
    Recommender.load(FIXTURES / f"{name}.pth").save("copy.pth")

    assert_expected_recommendations("copy.pth", name)


def test_update_uses_stored_columns_and_filter():
    recommender = Recommender.load(FIXTURES / "AutoPSGE-fit.pth", use_gpu=False)

    recommender.update(FIXTURES / "second.csv", time_format="%d/%m/%Y %H:%M").save("updated.pth")

    # The expected scores count every repeat of a pair, whereas an update now counts each pair once.
    # Without the key "counts_repeats", the checkpoint loads with the behavior of format 2.
    checkpoint = torch.load("updated.pth")
    assert checkpoint["other_parameter"]["learned"].pop("counts_repeats") is False
    torch.save(checkpoint, "updated.pth")
    assert_expected_recommendations("updated.pth", "AutoPSGE-updated", tolerance=1e-3)


def test_training_resumes_from_checkpoint():
    path = shutil.copy(FIXTURES / "AdjNormLRGCCF.pth", ".")

    resumed = run(resume=path, data_path=DATA_PATH, epochs=5)

    keys = RUNS["AdjNormLRGCCF"] | METRICS | {"epochs": 5}
    uninterrupted = run(dataset="toy", data_path=DATA_PATH, **keys)
    assert resumed.test_result == pytest.approx(uninterrupted.test_result, abs=1e-4)


def test_front_reads_experiment_directory():
    stored = pd.read_csv(FIXTURES / "experiment/results.csv").query("seed == 2020")

    points = front(FIXTURES / "PSGE.pth", beside=FIXTURES / "experiment", data_path=DATA_PATH)

    points = points[points["curve"].isin(stored["model"])]
    assert points[METRIC_COLUMNS].to_numpy().tolist() == stored[METRIC_COLUMNS].to_numpy().tolist()
    assert points["tail_recall@5"].notna().all()  # This column is read from runs/*.npz.


@pytest.mark.usefixtures("skip_figures")
def test_compare_resumes_in_experiment_directory():
    shutil.copytree(FIXTURES / "experiment", "experiment")
    stored = pd.read_csv("experiment/results.csv")
    stored_runs = set(Path("experiment/runs").rglob("*.*"))

    results = compare(**EXPERIMENT, data_path=DATA_PATH, out="experiment")

    # Release 0.4.0 tuned PSGE once for all seeds, whereas each split now has its own search. The
    # comparable runs are those of the first seed, and those of MostPop, which has no rank.
    is_same_run = (stored["seed"] == 2020) | stored["tuned_rank"].isna()
    assert is_same_run.sum() == 3
    pd.testing.assert_frame_equal(
        results.loc[is_same_run, METRIC_COLUMNS], stored.loc[is_same_run, METRIC_COLUMNS], atol=1e-4
    )
    assert stored_runs <= set(Path("experiment/runs").rglob("*.*"))


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("experiment/runs/*.npz")), ids=lambda path: path.stem
)
def test_stored_run_loses_no_value_in_round_trip(path):
    def read_values(file):
        with np.load(file) as arrays:
            return json.loads(arrays["outcome"].item()), sorted(arrays)

    JobOutcome.load(path).save(Path("run.npz"))

    expected_values, expected_names = read_values(path)
    values, names = read_values("run.npz")
    assert values.items() >= expected_values.items()
    assert names == expected_names

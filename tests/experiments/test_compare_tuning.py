"""`compare` with tuning, several datasets, and sequential models among general ones."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from recbole_spectral import SpectralError, compare, run, tune
from recbole_spectral.config.search_spaces import BUILTIN_SEARCH_SPACES
from recbole_spectral.experiments.execution.jobs import FinishedJob, Job, JobOutcome
from recbole_spectral.experiments.reporting.summary import list_convergence_notes
from recbole_spectral.recbole_plugin.config.building import build_config
from recbole_spectral.recbole_plugin.config.search_spaces import parse_dimension
from recbole_spectral.recbole_plugin.config.unused_keys import create_run_validator
from tests.datasets import INTER_HEADER, generate_pairs, write_dataset

PAIRS = generate_pairs(80, 50)
TRAIN_PAIRS = [pair for index, pair in enumerate(PAIRS) if index % 6 > 1]
VALID_PAIRS = PAIRS[::6]
TEST_PAIRS = PAIRS[1::6]
SMALL_GRU_SETTINGS = {"epochs": 1, "MAX_ITEM_LIST_LENGTH": 3, "hidden_size": 8}


def write_timed_dataset():
    """Write `PAIRS` with ascending timestamps, followed by a repeat of every 50th pair."""
    rows = [(*pair, timestamp) for timestamp, pair in enumerate(PAIRS + PAIRS[::50])]
    return write_dataset(rows, header=f"{INTER_HEADER}\ttimestamp:float")


def test_tuning_matches_tune_and_ignores_test_split(toy_settings, caplog):
    caplog.set_level("INFO")
    presplit = write_dataset(TRAIN_PAIRS, VALID_PAIRS, TEST_PAIRS, name="a_b")
    bpr = {"model": "BPR", "epochs": 3, "space": {"learning_rate": [1e-3, 2e-3]}}
    plan = {
        "models": ["ItemKNN", bpr, "MostPop"],
        "tune": 4,
        "seeds": 2,
        "out": "out",
        "metrics": ["NDCG"],
    }

    results = compare(datasets=[presplit, {"dataset": "toy", "label": "<t>", "topk": 5}], **plan)

    assert results.groupby(["dataset", "model"]).size().tolist() == [2] * 6
    # Each search has 4 + 2 trials. Both seeds share one on the pre-split files, but not on "toy".
    assert "[30/30]" in caplog.text  # 3 searches, and 2 datasets x 3 models x 2 seeds.
    expected = tune("ItemKNN", trials=4, out="tuned", metrics=["NDCG"], **presplit).attrs
    first_row = results.iloc[0]
    assert {key: first_row[f"tuned_{key}"] for key in ("k", "shrink")} == expected["best"]
    assert first_row["ndcg@10"] == expected["test"]["ndcg@10"]
    trial_counts = pd.read_csv("out/trials.csv").groupby("model").size().to_dict()
    assert trial_counts == {"BPR": 6, "ItemKNN": 12}
    page = Path("out/report.html").read_text()
    assert "boundary of the search space: learning_rate" in page
    assert "80 users" in page
    assert "(tuned)" in page
    assert "<t>" not in page
    latex = Path("out/table.tex").read_text()
    assert "\na\\_b & NDCG@10" in latex
    assert r"\textless{}t\textgreater{} & NDCG@5" in latex
    assert r"NDCG@5 $\uparrow$" in latex
    assert r"\underline" in latex
    assert set(pd.read_csv("out/significance.csv")["dataset"]) == {"a_b", "<t>"}

    write_dataset(TRAIN_PAIRS, VALID_PAIRS, TEST_PAIRS[::-3], name="a_b")
    retuned = compare(datasets=[presplit], **plan)

    pd.testing.assert_frame_equal(retuned.filter(like="tuned_"), results[:6].filter(like="tuned_"))


@pytest.mark.parametrize(
    ("best_epoch", "last_epoch", "note_count"),
    [(19, 19, 1), (18, 19, 1), (9, 19, 0), (9, 9, 0)],
    ids=["best_is_last", "best_in_last_tenth", "converged", "stopped_early"],
)
def test_unconverged_training_is_reported(toy_settings, best_epoch, last_epoch, note_count):
    job = Job.from_config("BPR", build_config(toy_settings | {"model": "BPR", "epochs": 20}))
    curve = [(epoch, -abs(epoch - best_epoch)) for epoch in range(last_epoch + 1)]

    notes = list_convergence_notes([FinishedJob(job, JobOutcome(curve=curve))])

    assert notes == ["toy, BPR: still improving at the limit of 20 epochs."] * note_count


def test_report_has_activity_terciles_and_significance_marks():
    settings = write_dataset(TRAIN_PAIRS, VALID_PAIRS, TEST_PAIRS)
    models = ["MostPop", {"model": "PSGE", "rank": 3, "beta_tilde": -2}]

    results = compare(models, metrics=["NDCG"], out="out", **settings)

    per_user = JobOutcome.load(Path(f"out/runs/{results['run'][0]}.npz")).per_user
    degrees = pd.Series([user for user, _ in TRAIN_PAIRS]).value_counts(sort=False).to_numpy()
    # User indices start at 1, because index 0 is padding.
    order = degrees[per_user["user"] - 1].argsort(kind="stable")
    expected = [tercile.mean() for tercile in np.array_split(per_user["ndcg@10"][order], 3)]
    actual = pd.read_csv("out/groups.csv").loc[0, ["ndcg_light", "ndcg_medium", "ndcg_heavy"]]
    assert list(actual) == pytest.approx(expected, abs=1e-4)
    row = f"| MostPop | **{results['ndcg@10'][0]:.4f}**⁺ | {results['nov@10'][0]:.4f}⁻ |"
    assert row in Path("out/table.md").read_text()


@pytest.mark.parametrize("repeatable", [False, True], ids=["new_items", "repeats"])
class TestSequentialAmongGeneralModels:
    @pytest.fixture
    def plan(self, repeatable):
        return write_timed_dataset() | {
            "models": ["MostPop", {"model": "GRU4Rec"} | SMALL_GRU_SETTINGS],
            "out": "out",
            "topk": 30,
            "repeatable": repeatable,
        }

    def test_ground_truth_is_equal(self, plan, repeatable):
        results = compare(**plan)

        for column in ("protocol", "users", "answers", "repeated_answers"):
            assert results[column].nunique() == 1
        # Without `repeatable`, some of the 80 users are excluded: their test item is a repeat.
        assert (results["users"][0] < 80) != repeatable
        assert pd.read_csv("out/significance.csv")["users"][0] == results["users"][0]

    def test_ratio_split_is_rejected(self, plan):
        with pytest.raises(SpectralError, match=r"ground truth differs.*LS: valid_and_test"):
            compare(eval_args={"order": "TO", "split": {"RS": [6, 2, 2]}}, **plan)


def test_mask_history_masks_items_of_sequential_model():
    dataset = write_timed_dataset()["dataset"]
    # Each user has at least 11 of the 50 items before the test item. Masking them leaves at most 39
    # items, so the top 39 always contain the test item.
    settings = SMALL_GRU_SETTINGS | {"topk": 39, "show_progress": False}

    masked = run("GRU4Rec", dataset, mask_history=True, **settings)
    unmasked = run("GRU4Rec", dataset, mask_history=False, **settings)

    assert masked.test_result["hit@39"] == 1
    assert unmasked.test_result["hit@39"] < 1


@pytest.mark.parametrize("model", BUILTIN_SEARCH_SPACES)
def test_builtin_search_space_has_only_effective_keys(model):
    config = build_config({"model": model, "dataset": "ml-100k"})

    for key, text in BUILTIN_SEARCH_SPACES[model].items():
        assert parse_dimension(key, text).list_values()
        assert config[key] is not None
        assert not create_run_validator(config).explain_unused(key)

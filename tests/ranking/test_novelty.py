"""Novelty reranking and its calibration, through each entry point."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from recbole_spectral import (
    ListMetric,
    Recommender,
    SpectralError,
    evaluate,
    front,
    run,
    sweep,
    tune,
)
from recbole_spectral.ranking.top_k import PADDING
from recbole_spectral.training import mini_batch
from recbole_spectral.training.novelty_search import estimate_cost
from tests.datasets import INTER_HEADER, generate_pairs, write_dataset
from tests.processes import to_flags

USER_COUNT = 150
ITEM_COUNT = 70
PAIRS = generate_pairs(USER_COUNT, ITEM_COUNT)
TRAIN_PAIRS = [pair for index, pair in enumerate(PAIRS) if index % 6 > 1]
VALID_PAIRS = PAIRS[::6]
TEST_PAIRS = PAIRS[1::6]
METRIC_SETTINGS = {
    "metrics": ["NDCG", "Recall", "Nov", "PRU"],
    "topk": [5],
    "metric_decimal_place": 8,
}


@pytest.fixture
def settings():
    return write_dataset(TRAIN_PAIRS, VALID_PAIRS, TEST_PAIRS) | METRIC_SETTINGS


@dataclass(frozen=True)
class ReferenceMetrics:
    ndcg: float
    nov: float
    ndcg_by_user: np.ndarray


def compute_reference_metrics(recommender, k, relevant_pairs, **options):
    """Evaluate the served lists in pandas, with the users in the order of their indices."""
    relevant_items = pd.DataFrame(relevant_pairs).groupby(0)[1].agg(list).to_dict()
    item_degrees = pd.Series([item for _, item in TRAIN_PAIRS]).value_counts()
    users = [user for user in recommender.users if user in relevant_items]
    lists = recommender.recommend(users, k, **options)
    nov = 1 - np.log2(lists["item_id"].map(item_degrees).fillna(1)) / np.log2(USER_COUNT)
    discounts = 1 / np.log2(np.arange(k) + 2)
    ndcg = [
        discounts @ items.isin(relevant_items[user]) / discounts[: len(relevant_items[user])].sum()
        for user, items in lists.groupby("user_id", sort=False)["item_id"]
    ]
    return ReferenceMetrics(np.mean(ndcg), nov.mean(), np.array(ndcg))


def test_fixed_weight_is_consistent_across_run_evaluate_and_recommend(settings):
    settings |= {"rank": 5, "topk": [3, 8]}

    baseline = run("PSGE", **settings)
    reranked = run("PSGE", novelty_price=0.4, **settings)

    # Weight 0 disables reranking, and `evaluate` can override the stored weight.
    assert run("PSGE", novelty_price=0, **settings).test_result == baseline.test_result
    assert evaluate(reranked.checkpoint, novelty_price=0).test_result == baseline.test_result
    assert evaluate(baseline.checkpoint, novelty_price=0.4).test_result == reranked.test_result
    assert evaluate(reranked.checkpoint).best_valid_result == reranked.best_valid_result

    # Each K is reranked separately.
    recommender = Recommender.load(reranked.checkpoint)
    for k in (3, 8):
        expected = compute_reference_metrics(
            recommender, k, TEST_PAIRS, exclude_known=["train", "valid"]
        )
        assert reranked.test_result[f"ndcg@{k}"] == pytest.approx(expected.ndcg)
        assert reranked.test_result[f"nov@{k}"] == pytest.approx(expected.nov)
        assert reranked.test_result[f"nov@{k}"] > baseline.test_result[f"nov@{k}"]
        assert reranked.test_result[f"pru@{k}"] <= baseline.test_result[f"pru@{k}"]
    metric = reranked.novelty["metric"]
    expected_cost = 1 - reranked.test_result[metric] / baseline.test_result[metric]
    assert reranked.novelty["test_cost"] == pytest.approx(expected_cost, abs=1e-4)

    # A weight in the request equals the stored one, and respects allow and deny lists.
    requested = Recommender.load(baseline.checkpoint).recommend("u3", novelty_price=0.4)
    pd.testing.assert_frame_equal(recommender.recommend("u3"), requested)
    items = requested["item_id"]
    filtered = recommender.recommend("u3", allow=items[:4], deny=items[:1])
    assert set(filtered["item_id"]) == set(items[1:4])


def test_calibration_meets_limits_and_ignores_test_split(settings):
    settings |= {"rank": 5, "valid_metric": "NDCG@5"}
    base_result = run("PSGE", **settings)
    checkpoint = base_result.checkpoint

    def evaluate_setting(**keys):
        recommender = Recommender.load(checkpoint, **keys)
        return compute_reference_metrics(recommender, 5, VALID_PAIRS, exclude_known=["train"])

    def compute_cost(point, users):
        return 1 - point.ndcg_by_user[users].sum() / baseline.ndcg_by_user[users].sum()

    baseline = evaluate_setting()
    target = baseline.nov + 0.2

    by_cost = evaluate(checkpoint, novelty_cost=0.3)
    by_target = evaluate(checkpoint, novelty_target=target)

    for result, keys in ((by_cost, {"novelty_cost": 0.3}), (by_target, {"novelty_target": target})):
        point = evaluate_setting(**keys)
        assert point.ndcg == pytest.approx(result.best_valid_result["ndcg@5"])
        assert point.nov == pytest.approx(result.novelty["expected_nov"], abs=1e-4)
        # The users at odd positions estimate the cost, and did not select the setting.
        cost = compute_cost(point, slice(1, None, 2))
        assert result.novelty["expected_cost"] == pytest.approx(cost, abs=1e-4)
        assert result.novelty["expected_cost_low"] < cost < result.novelty["expected_cost_high"]
        assert result.best_valid_result["pru@5"] <= base_result.best_valid_result["pru@5"]

    assert compute_cost(evaluate_setting(novelty_cost=0.3), slice(0, None, 2)) <= 0.3
    assert (
        baseline.nov < by_cost.best_valid_result["nov@5"] < evaluate_setting(novelty_cost=0.6).nov
    )
    assert target <= by_target.best_valid_result["nov@5"] < target + 0.02
    with pytest.raises(SpectralError, match=rf"reachable range of Nov@5 is {baseline.nov:.4f} to"):
        evaluate(checkpoint, novelty_target=0.99)
    with pytest.raises(SpectralError, match="exclude each other"):
        evaluate(checkpoint, novelty_target=0.5, novelty_cost=0.1)

    # Neither another test split nor a refit changes the calibrated setting.
    write_dataset(TRAIN_PAIRS, VALID_PAIRS, TEST_PAIRS[::-3])
    refitted = run("PSGE", novelty_cost=0.3, refit=True, eval_step=0, **settings)
    assert refitted.novelty | {"test_cost": 0} == by_cost.novelty | {"test_cost": 0}
    assert evaluate(refitted.checkpoint).test_result == refitted.test_result
    assert "The cost on the test split is" in " ".join(str(refitted).split())


@pytest.mark.parametrize(
    "keys", [{}, {"novelty_target": 0.4}, {"novelty_price": 0.2}, {"novelty_cost": 0.5}]
)
def test_pru_target_is_met(keys, settings):
    result = run("PSGE", rank=5, pru_target=-0.2, **keys, **settings)

    assert -0.25 < result.best_valid_result["pru@5"] <= -0.2
    assert result.novelty["expected_pru"] == pytest.approx(
        result.best_valid_result["pru@5"], abs=1e-4
    )
    assert evaluate(result.checkpoint).test_result == result.test_result


def test_unreachable_pru_target_reports_reachable_range(settings):
    checkpoint = run("PSGE", rank=5, **settings).checkpoint
    pattern = r"within novelty_cost 0.1: the reachable range of PRU@5 is (\S+) to 0"

    with pytest.raises(SpectralError, match=pattern) as failure:
        evaluate(checkpoint, pru_target=-0.99, novelty_cost=0.1)

    min_pru = float(re.search(pattern, str(failure.value))[1])
    result = evaluate(checkpoint, pru_target=min_pru, novelty_cost=0.1)
    assert result.best_valid_result["pru@5"] <= min_pru


def test_budget_that_allows_no_reranking_is_reported(settings, caplog):
    result = run("PSGE", rank=5, novelty_cost=0.001, **settings)

    assert result.novelty["novelty_price"] == 0
    assert "no reranking is within novelty_cost 0.001" in caplog.text


def test_cost_interval_covers_true_cost():
    random = np.random.default_rng(0)
    baseline = random.random((400, 2000)) * (random.random((400, 2000)) < 0.2)
    reranked = baseline * (random.random(baseline.shape) > 0.05)

    costs, errors = np.array(list(map(estimate_cost, reranked, baseline))).T

    assert 0.91 < np.mean(np.abs(costs - 0.05) < 1.96 * errors) < 0.99


def test_refitted_run_has_one_setting_in_every_entry_point():
    rows = [(*pair, index * 7919 % 1000) for index, pair in enumerate(PAIRS)]
    settings = write_dataset(rows, header=f"{INTER_HEADER}\ttimestamp:float")
    checkpoint = run("PSGE", rank=5, refit=True, eval_args={"order": "TO"}, **settings).checkpoint

    recommender = Recommender.load(checkpoint, novelty_cost=0.3)

    assert recommender.model.holdout_strategy.holdout_type == "last_items"
    assert recommender.novelty.items() <= evaluate(checkpoint, novelty_cost=0.3).novelty.items()


@pytest.mark.parametrize("model", ["BPR", "ItemKNN", "AdjNormLightGCN", "GRU4Rec"])
def test_novelty_target_is_stored_and_does_not_affect_training(model):
    rows = [(*pair, timestamp) for timestamp, pair in enumerate(PAIRS)]
    settings = write_dataset(rows, header=f"{INTER_HEADER}\ttimestamp:float") | METRIC_SETTINGS
    settings |= {"epochs": 2, "topk": [3, 5], "trust_pickle": True}
    if model == "GRU4Rec":
        settings |= {"MAX_ITEM_LIST_LENGTH": 4, "hidden_size": 8}
    baseline = run(model, **settings)
    target = baseline.best_valid_result["nov@3"] + 0.05

    reranked = run(model, novelty_target=target, **settings)

    valid_nov = reranked.best_valid_result["nov@3"]
    assert valid_nov >= target
    assert valid_nov == pytest.approx(reranked.novelty["expected_nov"], abs=1e-4)
    assert reranked.test_result["nov@3"] > baseline.test_result["nov@3"]
    reloaded = evaluate(reranked.checkpoint, trust_pickle=True)
    assert reloaded.test_result == reranked.test_result
    assert reloaded.novelty == reranked.novelty
    assert evaluate(reranked.checkpoint, novelty_price=0).test_result == baseline.test_result
    assert evaluate(baseline.checkpoint, novelty_target=target).test_result == reranked.test_result


def test_setting_calibrated_in_fit_persists_through_save_and_update(run_cli):
    frame = pd.DataFrame(PAIRS, columns=["user", "item"])
    baseline = Recommender.fit(frame, rank=5)

    reranked = Recommender.fit(frame, rank=5, novelty_cost=0.2)

    assert reranked.novelty["expected_cost_low"] <= 0.2
    baseline_items = baseline.recommend("u1")
    pd.testing.assert_frame_equal(reranked.recommend("u1", novelty_price=0), baseline_items)
    reranked_items = reranked.recommend("u1")
    assert not reranked_items.equals(baseline_items)
    _, item, _, score = reranked_items.iloc[3]
    assert reranked.explain("u1", item)["contribution"].sum() == pytest.approx(score, rel=1e-4)

    baseline.save("baseline.pth")
    reranked.save("reranked.pth")
    expected_stdout = run_cli("recommend", "reranked.pth", "--all")[1]
    stdout = run_cli("recommend", "baseline.pth", "--all", "--novelty_cost", 0.2)[1]
    assert stdout == expected_stdout
    updated = Recommender.load("reranked.pth").update(frame[:3].assign(user="new"))
    assert updated.novelty == reranked.novelty


@pytest.mark.usefixtures("skip_figures")
def test_weight_sweep_trains_once_and_matches_front(settings, monkeypatch, run_cli):
    settings |= {"epochs": 2}
    epochs = []
    monkeypatch.setattr(mini_batch, "require_finite_loss", lambda *args: epochs.append(args))

    results = sweep("AdjNormLightGCN", "novelty_price", [0, 0.11, 0.5], out="out", **settings)

    assert len(epochs) == 2
    assert results["nov@5"].is_monotonic_increasing

    checkpoint = run("AdjNormLightGCN", **settings).checkpoint
    points = front(checkpoint, beside=["out", run("MostPop", **settings).checkpoint])

    sweep_points = points[points["curve"] == "AdjNormLightGCN"]
    front_points = points[points["curve"] == "AdjNormLightGCN, reranked"]
    front_points = front_points[front_points["novelty_price"].isin(results["novelty_price"])]
    for metric in ("ndcg@5", "recall@5", "nov@5", "tail_recall@5"):
        np.testing.assert_allclose(front_points[metric], sweep_points[metric], atol=1e-4)
    assert Path("front/front.png").stat().st_size > 0
    stderr = run_cli("front", checkpoint, "--beside", "dataset")[2]
    assert "beside must be a checkpoint or a directory with a results.csv" in stderr


def test_tune_constraint_is_relative_to_baseline(settings):
    # Both searches have the same output directory, so the second one reuses the trials.
    for baseline, baseline_settings in {"PSGE": {"rank": 5}, "MostPop": {}}.items():
        min_ndcg = 0.8 * run(baseline, **settings, **baseline_settings).best_valid_result["ndcg@5"]

        trials = tune(
            "PSGE",
            metric="Nov@5",
            space={"beta_tilde": [-0.6, -0.2, 0, 0.2, 0.4]},
            constraint="NDCG@5 >= 80%",
            baseline=baseline,
            out="out",
            rank=5,
            **settings,
        )

        assert list(trials["eligible"]) == list(trials["valid_ndcg@5"] >= min_ndcg)
        assert 0 < trials["eligible"].sum() < 5


def test_tune_rejects_baseline_without_relative_constraint(settings, run_cli):
    arguments = ["-m", "PSGE", "--baseline", "BPR", "--out", "out", *to_flags(settings)]

    stderr = run_cli("tune", *arguments)[2]

    assert "baseline must be one model" in stderr


def test_metric_without_k_uses_reranked_list_of_largest_k():
    class DistinctItems(ListMetric):
        def calculate_metric(self, dataobject):
            items = dataobject.get("rec.items").numpy()
            return {"distinct": min(len(set(row) - {PADDING}) for row in items), "sum": items.sum()}

    settings = write_dataset(TRAIN_PAIRS, VALID_PAIRS, TEST_PAIRS)
    settings |= {"rank": 5, "novelty_price": 2, "valid_metric": "NDCG@8"}

    result = run("PSGE", metrics=["NDCG", DistinctItems], topk=[3, 8], **settings)

    expected = evaluate(result.checkpoint, metrics=["NDCG", DistinctItems], topk=8).test_result
    assert result.test_result["distinct"] == 8
    assert result.test_result["sum"] == expected["sum"]

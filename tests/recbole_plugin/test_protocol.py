"""Every model and entry point uses the same evaluation protocol.

Its metrics equal those of the recommendations that `Recommender` serves.
"""

import json
from pathlib import Path

import hypothesis
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import strategies as st
from recbole.quick_start import load_data_and_model, run_recbole
from recbole.trainer import Trainer
from recbole.utils.case_study import full_sort_topk

from recbole_spectral import Recommender, compare, run
from recbole_spectral.experiments.execution.jobs import JobOutcome
from tests import reference
from tests.datasets import INTER_HEADER, list_raw_pairs, write_dataset
from tests.model_helpers import build_model, compute_all_scores, fit_trainer, get_small_settings
from tests.processes import to_flags

parametrize_protocols = pytest.mark.parametrize(
    "repeatable", [False, True], ids=["new_items", "repeats"]
)
NDCG_SETTINGS = {
    "metrics": ["NDCG"],
    "topk": 5,
    "valid_metric": "NDCG@5",
    "metric_decimal_place": 8,
}


def generate_splits(seed=0):
    """Return train, valid and test rows with many repeated pairs, and with cold users."""
    generator = np.random.default_rng(seed)

    def generate_rows(row_count, user_count):
        users = generator.integers(user_count, size=row_count)
        items = (30 * generator.random(row_count) ** 2).astype(int)
        return [
            (f"u{user}", f"i{(item + user % 3) % 30}")
            for user, item in zip(users, items, strict=True)
        ]

    train = generate_rows(500, 30) + [("u0", f"i{item}") for item in range(0, 30, 2)]
    return train, generate_rows(90, 34), generate_rows(90, 40)


def group_by_user(rows):
    return {user: set(items) for user, items in pd.DataFrame(rows).groupby(0)[1]}


def compute_relevant_items(train, valid, test, repeatable):
    """Return the relevant items of each user who has any."""
    masked = {} if repeatable else group_by_user(train + valid)
    relevant = {
        user: items - masked.get(user, set()) for user, items in group_by_user(test).items()
    }
    return {user: items for user, items in relevant.items() if items}


@parametrize_protocols
@pytest.mark.parametrize("refit", [False, True], ids=["no_refit", "refit"])
@pytest.mark.parametrize("name", ["PSGE", "GFCF", "MostPop", "AdjNormLightGCN"])
def test_result_matches_served_recommendations(name, refit, repeatable):
    train, valid, test = generate_splits()
    settings = write_dataset(train, valid, test) | NDCG_SETTINGS | get_small_settings(name)
    relevant = compute_relevant_items(train, valid, test, repeatable)
    fitted_users = group_by_user(train + valid if refit else train).keys()

    result = run(name, refit=refit, repeatable=repeatable, **settings)

    masked_splits = None if repeatable else ["train", "valid"]
    frame = Recommender.load(result.checkpoint).recommend(
        list(relevant), 5, on_unknown="popular", exclude_known=masked_splits
    )
    expected_ndcg = reference.compute_ndcg(
        frame.groupby("user_id")["item_id"].agg(list), relevant, 5
    )
    assert result.test_result["ndcg@5"] == pytest.approx(expected_ndcg)
    counts = result.protocol["test"]
    assert counts == {
        "protocol": "repeats" if repeatable else "new items",
        "users": len(relevant),
        "answers": sum(map(len, relevant.values())),
        "repeated_answers": len(set(test) & set(train + valid)),
        "users_without_answer": len(group_by_user(test)) - len(relevant),
        "users_without_training": len(relevant.keys() - fitted_users),
    }
    assert counts["repeated_answers"] > 0
    assert counts["users_without_training"] > 0


@parametrize_protocols
@pytest.mark.parametrize("name", ["ItemKNN", "BPR"])
def test_run_recbole_applies_protocol_to_builtin_model(name, repeatable, monkeypatch):
    monkeypatch.setattr("psutil.cpu_percent", lambda interval: 0.0)  # It would wait for a second.
    train, valid, test = generate_splits()
    settings = write_dataset(train, valid, test) | NDCG_SETTINGS
    settings |= {"repeatable": repeatable, "epochs": 2}
    relevant = compute_relevant_items(train, valid, test, repeatable)
    masked = {} if repeatable else group_by_user(train + valid)

    result = run_recbole(name, config_dict=settings)["test_result"]

    _, model, dataset, *_ = load_data_and_model(next(Path("saved").glob("*.pth")))
    users, items = (list(dataset.field2id_token[field]) for field in ("user_id", "item_id"))
    scores = pd.DataFrame(compute_all_scores(model).numpy(), users, items).drop(columns="[PAD]")
    degrees = pd.DataFrame(set(train))[1].value_counts().reindex(scores.columns).fillna(0)
    fitted_users = group_by_user(train).keys()
    recommendations = {}
    for user in relevant:
        user_scores = scores.loc[user] if user in fitted_users else degrees
        candidates = user_scores.drop(list(masked.get(user, ())))
        recommendations[user] = list(candidates.sort_values(ascending=False, kind="stable").index)
    assert result["ndcg@5"] == pytest.approx(reference.compute_ndcg(recommendations, relevant, 5))
    assert run(name, **settings).test_result == result


@hypothesis.settings(max_examples=20)
@hypothesis.given(
    name=st.sampled_from(["PSGE", "MostPop", "AdjNormLightGCN", "ItemKNN", "BPR"]),
    seed=st.integers(0, 999),
    repeatable=st.booleans(),
    refit=st.booleans(),
)
def test_recommendations_are_independent_of_test_items(name, seed, repeatable, refit):
    train, valid, test = generate_splits(seed)
    train += [("u1", f"i{item}") for item in range(1, 30, 2)]  # Train now contains every item.
    histories = group_by_user(train + valid)
    # The same users, with an item from their history or from another test row.
    modified_test = [
        (user, min(histories[user]) if index % 2 and user in histories else test[-index][1])
        for index, (user, _) in enumerate(test)
    ]
    options = {"BPR": {"epochs": 1}, "ItemKNN": {}}.get(name, get_small_settings(name))
    recommendations = []

    for test_rows in (test, modified_test):
        settings = write_dataset(train, valid, test_rows) | options
        trainer, loaders = fit_trainer(name, repeatable=repeatable, refit=refit, **settings)
        trainer.evaluate(loaders.test)
        all_users = list(range(1, trainer.model.n_users))
        items = full_sort_topk(all_users, trainer.model, loaders.test, 10).indices
        (evaluated_items,) = trainer.recommend_items(loaders.test, show_progress=False)
        assert torch.equal(evaluated_items, items[loaders.test.uid_list - 1])
        recommendations.append(items)

    assert torch.equal(*recommendations)


def test_sampled_evaluation_has_relevant_items_of_full_ranking():
    splits = generate_splits()
    settings = write_dataset(*splits) | {"eval_args.mode": "uni5"}

    _, loaders, _ = build_model("BPR", **settings)

    expected = compute_relevant_items(*splits, repeatable=False)
    assert group_by_user(list_raw_pairs(loaders.test.dataset)) == expected


def test_sampled_evaluation_ranks_cold_user_by_popularity():
    train = [(f"u{user}", f"i{item}") for user in range(9) for item in (0, user + 1)]
    settings = write_dataset(train, [("u1", "i5")], [("cold", "i0")]) | {"eval_args.mode": "uni5"}
    config, loaders, model = build_model("BPR", topk=1, **settings)
    # The model itself scores the most popular item low for the cold user.
    model.item_embedding.weight.data[1] = -model.user_embedding.weight.data[-1]

    result = Trainer(config, model).evaluate(loaders.test, load_best_model=False)

    assert result["hit@1"] == 1


def test_results_and_reports_state_protocol(run_cli):
    settings = write_dataset(*generate_splits())

    _, stdout, _ = run_cli("run", "-m", "MostPop", "--result_file=result.json", *to_flags(settings))
    frame = compare("MostPop", out="out", **settings)

    counts = json.loads(Path("result.json").read_text())["protocol"]["test"]
    expected_text = f"{counts['users']} users and {counts['answers']} relevant pairs"
    assert expected_text in " ".join(stdout.split())
    assert frame.loc[0, list(counts)].to_dict() == counts
    for name in ("table.md", "table.tex", "report.html"):
        assert f"Excluded: {counts['repeated_answers']} pairs" in Path("out", name).read_text()


def test_popularity_sampler_counts_only_training_rows():
    train = [(f"u{user}", f"i{user % 2}") for user in range(20)] + [("a", "i2")]
    test = [(f"u{user}", "test_only") for user in range(20)]
    settings = write_dataset(train, [("a", "i0")], test)
    settings |= {"train_neg_sample_args": {"distribution": "popularity"}}
    loader = build_model("BPR", **settings)[1].train

    negatives = torch.cat([batch["neg_item_id"] for _ in range(10) for batch in loader])

    assert set(loader.dataset.id2token("item_id", negatives)) == {"i0", "i1", "i2"}


def test_pop_counts_interactions():
    trainer, loaders = fit_trainer("Pop", train_batch_size=16, **write_dataset(*generate_splits()))

    counts = np.bincount(loaders.train.dataset.inter_feat["item_id"], minlength=31)
    np.testing.assert_allclose(compute_all_scores(trainer.model)[1], counts / counts.max())


def test_paired_difference_of_average_popularity_matches_results():
    settings = write_dataset(*generate_splits()) | {"metrics": ["AveragePopularity"], "rank": 5}
    key = "averagepopularity@10"

    psge_value, most_pop_value = compare(["PSGE", "MostPop"], out="out", **settings)[key]

    difference = pd.read_csv("out/significance.csv").set_index("metric").loc[key, "difference"]
    assert difference == pytest.approx(psge_value - most_pop_value, abs=0.2)


def test_sequential_comparison_counts_first_items_and_has_paired_tests():
    rows = [
        (user, item, timestamp)
        for user in range(20)
        for timestamp, item in enumerate(["first", *range(user % 4, 9)])
    ]
    settings = write_dataset(rows, header=f"{INTER_HEADER}\ttimestamp:float")

    frame = compare(["GRU4Rec", "SASRec"], epochs=1, topk=10, out="out", **settings)

    # Items 7 and 8 occur only in valid and test, and every user is recommended all ten items.
    degrees = pd.Series([item for _, item, _ in rows if item not in (7, 8)]).value_counts()
    novelty = (1 - np.log2([*degrees, 1, 1]) / np.log2(20)).mean()
    assert list(frame["nov@10"]) == pytest.approx([novelty] * 2, abs=1e-4)
    outcome = JobOutcome.load(Path(f"out/runs/{frame['run'][0]}.npz"))
    assert len(outcome.per_user["user"]) == 20
    assert "ndcg@10" in set(pd.read_csv("out/significance.csv")["metric"])

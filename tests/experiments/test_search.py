"""A search starts at the defaults, repeats no trial, and selects the rank within each trial."""

import pandas as pd
import pytest

from recbole_spectral import compare, run, sweep, tune
from recbole_spectral.experiments.execution.jobs import JobOutcome
from recbole_spectral.experiments.results import RunResult
from recbole_spectral.experiments.search import OptunaSearch
from recbole_spectral.recbole_plugin.config.search_spaces import parse_dimension
from tests.datasets import INTER_HEADER, generate_pairs, write_dataset


def run_optuna_search(space, defaults, compute_score, trial_count, method="random", seed=0):
    """Return the config values of each trial, and the `Trial.params` that the study records."""
    dimensions = {key: parse_dimension(key, definition) for key, definition in space.items()}
    search = OptunaSearch(dimensions, ["ndcg@10"], None, method, seed, defaults)
    proposals = []
    params = []
    for _ in range(trial_count):
        trial, values = search.ask(None)
        result = RunResult(best_valid_result={"ndcg@10": compute_score(values)})
        search.tell(trial, JobOutcome(result))
        proposals.append(values)
        params.append(trial.params)
    return proposals, params


@pytest.mark.parametrize("method", ["gp", "tpe", "random"])
def test_no_trial_is_repeated(method):
    proposals, params = run_optuna_search(
        {"rank": list(range(1, 11))}, {"rank": 80}, lambda values: values["rank"], 11, method
    )

    assert proposals[0] == {"rank": 80}
    assert params[0] == {"rank": 9}  # The index of the nearest choice, 10.
    assert sorted(values["rank"] for values in proposals[1:]) == list(range(1, 11))


# The params of a list are indices, and those of "loguniform" are logarithms.
@pytest.mark.parametrize(
    ("definition", "expected_params"),
    [
        ("loguniform -3,0", [-1.5, -3, -3, -1.5, 0, 0]),
        ("uniform 1,2", [1.5, 1, 1, 1.5, 2, 1.25]),
        ([1, 2], [1, 0, 0, 1, 1, 0]),
        (["a", None], [1, 1, 1, 1, 1, 1]),
        ([None, "a", "text"], [0, 1, 1, 2, 1, 1]),
    ],
    ids=["loguniform", "uniform", "numbers", "categories", "matching_categories"],
)
def test_first_trial_has_default_and_is_recorded_at_nearest_point(definition, expected_params):
    for default, expected in zip([None, 0, -3, "text", 1e9, 1.25], expected_params, strict=True):
        proposals, params = run_optuna_search({"x": definition}, {"x": default}, lambda _: 0, 2)

        assert proposals[0] == {"x": default}
        assert params[0] == {"x": expected}


def test_gaussian_process_uses_eight_trials_better_than_random_search():
    space = dict.fromkeys("xy", "quniform 0,1,0.05")

    def compute_score(values):
        return -((values["x"] - 0.7) ** 2) - (values["y"] - 0.3) ** 2

    def compute_worst_regret(method):
        searches = (
            run_optuna_search(space, dict.fromkeys("xy", 0.5), compute_score, 8, method, seed)[0]
            for seed in range(3)
        )
        return -min(max(map(compute_score, proposals)) for proposals in searches)

    assert compute_worst_regret("gp") < compute_worst_regret("random") / 2


def test_psge_search_starts_at_defaults_and_selects_best_of_inner_grid(svd_ranks):
    settings = write_dataset(generate_pairs(110, 100)) | {"metric_decimal_place": 8}
    ranks = [2, 4, 8]
    space = {"alpha": [0, 0.3, 0.6], "rank": ranks, "beta_tilde": [0, 0.5]}

    trials = tune("PSGE", space=space, metric="NDCG@10", trials=3, out="out", **settings)

    assert svd_ranks[:2] == [80, 8]  # The second trial truncates the SVD of the defaults.
    defaults = run("PSGE", **settings).best_valid_result
    assert trials.loc[0, ["alpha", "rank", "valid_ndcg@10"]].tolist() == [
        0.3,
        80,
        defaults["ndcg@10"],
    ]
    assert trials["alpha"].tolist().count(0.3) == 2
    for trial in trials[1:].to_dict("records"):
        inner_space = {"rank": ranks, "beta_tilde": [0, 0.5]}
        grid = tune(
            "PSGE",
            space=inner_space,
            metric="NDCG@10",
            alpha=trial["alpha"],
            out="grid",
            **settings,
        )
        assert trial["valid_ndcg@10"] == pytest.approx(grid["valid_ndcg@10"].max())
        assert {key: trial[key] for key in inner_space} == grid.attrs["best"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [({}, [1, 2]), ({"trials": 2}, [1, 2]), ({"trials": 3}, [250, 1, 2])],
    ids=["grid", "trials_equal_grid", "trials_exceed_grid"],
)
def test_exhaustive_search_adds_defaults_if_trials_exceed_grid(toy_settings, arguments, expected):
    trials = tune("EASE", space={"reg_weight": [1, 2]}, out="out", **arguments, **toy_settings)

    assert trials["reg_weight"].tolist() == expected


@pytest.mark.parametrize(("order", "expected_seeds"), [("RO", [1, 2]), ("TO", [1])])
def test_each_test_split_has_separate_search(order, expected_seeds):
    rows = [(*pair, timestamp) for timestamp, pair in enumerate(generate_pairs())]
    settings = write_dataset(rows, header=f"{INTER_HEADER}\ttimestamp:float")
    settings["eval_args.order"] = order

    results = compare(["ItemKNN"], tune=3, seeds=[1, 2], out="out", **settings)

    trials = pd.read_csv("out/trials.csv")
    assert trials["seed"].unique().tolist() == expected_seeds
    best_trials = trials[trials["best"]].set_index("seed")
    tested = results.set_index("seed").loc[expected_seeds]
    assert tested["valid_mrr@10"].tolist() == best_trials["valid_mrr@10"].tolist()


def test_bisection_matches_same_setting_as_full_sweep(toy_settings):
    arguments = {
        "model": "PSGE",
        "param": "beta_tilde",
        "values": [3, 2, 1, 0.5, 0, -1, -2],
        "baselines": [{"model": "PSGE", "label": "target", "rank": 4, "beta_tilde": 0.7}],
        "match_novelty": "target",
        "rank": 4,
    } | toy_settings

    full = sweep(out="full", **arguments)
    bisected = sweep(out="bisected", bisect=True, **arguments)

    target = full["valid_nov@10"].iloc[-1]
    first_match = full[:-1].query("`valid_nov@10` >= @target")["beta_tilde"].iloc[0]
    assert target > full["valid_nov@10"].iloc[0]
    assert len(bisected) == 3 + 1
    assert bisected[:-1].query("`valid_nov@10` >= @target")["beta_tilde"].iloc[0] == first_match

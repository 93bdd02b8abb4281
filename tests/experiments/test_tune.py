"""`tune`: search algorithms, constraints, pruning and resuming."""

import json
from pathlib import Path

import pandas as pd
import pytest
from recbole.trainer import HyperTuning

from recbole_spectral import SpectralError, run, tune
from recbole_spectral.config.registry import MODEL_SPECS
from recbole_spectral.experiments.execution import worker
from recbole_spectral.recbole_plugin.evaluation.trainer import BatchEvaluationTrainer
from tests.datasets import generate_pairs, write_dataset
from tests.model_helpers import COLLABORATIVE_MODELS
from tests.processes import to_flags

PSGE_SPACE = {"rank": [2, 4, 8], "beta_tilde": "quniform 0,0.6,0.2"}
# Most learning rates in this range are too small to improve the model, so some trials are pruned.
PRUNED_SEARCH = {
    "model": "AdjNormLightGCN",
    "embedding_size": 8,
    "space": {"learning_rate": "loguniform -12,-3"},
}


def assert_columns_equal(actual, expected, pattern):
    pd.testing.assert_frame_equal(actual.filter(regex=pattern), expected.filter(regex=pattern))


def test_exhaustive_search_computes_one_svd_and_tests_once(
    toy_settings, run_cli, svd_ranks, monkeypatch
):
    evaluated_splits = []
    compute_metrics = BatchEvaluationTrainer.compute_metrics

    def record_split(trainer, loader, items):
        evaluated_splits.append(loader._sampler.phase)
        return compute_metrics(trainer, loader, items)

    monkeypatch.setattr(BatchEvaluationTrainer, "compute_metrics", record_split)
    Path("hyper.test").write_text(
        "# PSGE\nrank choice [2, 4, 8]\n\nbeta_tilde\tquniform 0,0.6,0.2\n"
    )
    arguments = "tune -m PSGE --space hyper.test --metric NDCG@5 --out out"

    status, stdout, _ = run_cli(*arguments.split(), *to_flags(toy_settings))

    assert status == 0
    assert svd_ranks == [8]
    assert evaluated_splits.count("test") == 1
    assert evaluated_splits[-1] == "test"
    trials = pd.read_csv("out/results.csv")
    assert len(trials.drop_duplicates(["rank", "beta_tilde"])) == 12
    assert "best of 12 trials" in stdout
    rerun = run(config_files=["out/best.yaml"])
    assert rerun.best_valid_score == trials["valid_ndcg@5"].max()
    assert rerun.test_result == json.loads(Path("out/test.json").read_text())["test_result"]


def test_trials_do_not_depend_on_test_split():
    pairs = generate_pairs()
    train_pairs = [pair for index, pair in enumerate(pairs) if index % 10 > 2]

    def tune_with_test_split(test_pairs):
        settings = write_dataset(train_pairs, pairs[::10], test_pairs)
        return tune("PSGE", trials=6, out="out", **settings)

    first = tune_with_test_split(pairs[1::10])
    second = tune_with_test_split(pairs[2::10])

    assert_columns_equal(first, second, "^(valid_|rank|alpha|beta|best)")


@pytest.mark.parametrize("search", ["exhaustive", "gp", "tpe"])
def test_best_trial_respects_pareto_front_and_constraint(toy_settings, search):
    settings = {"space": PSGE_SPACE, "search": search, "trials": 12, "out": "out"} | toy_settings

    unconstrained = tune("PSGE", metric=["Recall@10", "PRU@10"], **settings)

    recalls = unconstrained["valid_recall@10"]
    prus = unconstrained["valid_pru@10"]
    is_dominated = [
        ((recalls >= recall) & (prus <= pru) & ((recalls > recall) | (prus < pru))).any()
        for recall, pru in zip(recalls, prus, strict=True)
    ]
    assert list(~unconstrained["pareto"]) == is_dominated

    limit = unconstrained.loc[unconstrained["best"], "valid_nov@10"].item() + 0.001
    constrained = tune("PSGE", metric="Recall@10", constraint=f"Nov@10 >= {limit}", **settings)

    feasible = constrained[constrained["valid_nov@10"] >= limit]
    assert constrained.attrs["valid"]["recall@10"] == feasible["valid_recall@10"].max()
    assert constrained.attrs["valid"]["nov@10"] >= limit
    with pytest.raises(SpectralError, match="none satisfies Nov@10 > 2"):
        tune("PSGE", constraint="Nov@10 > 2", **settings)


def test_baseline_in_yaml_can_be_mapping(toy_settings, started_batches):
    Path("plan.yaml").write_text("baseline: {model: EASE, reg_weight: 20}\n")
    settings = toy_settings | {"space": {"rank": [2]}, "constraint": "NDCG@10 >= 1%"}

    tune("PureSVD", config_files="plan.yaml", out="out", **settings)

    (baseline_job,) = started_batches[0]
    assert baseline_job.settings["model"] == "EASE"
    assert baseline_job.settings["reg_weight"] == 20


def test_interrupted_search_resumes_with_same_pruning(toy_settings, monkeypatch):
    settings = toy_settings | PRUNED_SEARCH | {"trials": 12, "epochs": 12}
    expected = tune(out="uninterrupted", **settings)
    started_jobs = []
    run_jobs = worker.run_jobs

    def interrupt_eighth_job(jobs, output_directory):
        started_jobs.append(jobs)
        if len(started_jobs) == 8:
            raise KeyboardInterrupt
        return run_jobs(jobs, output_directory)

    monkeypatch.setattr(worker, "run_jobs", interrupt_eighth_job)
    with pytest.raises(KeyboardInterrupt):
        tune(out="out", **settings)

    resumed = tune(out="out", **settings)

    assert 0 < expected["pruned"].sum() < 8
    assert not (expected["pruned"] & expected["best"]).any()
    assert len(started_jobs) == 12 + 1 + 1  # The trials, the interrupted one, and the test.
    assert_columns_equal(resumed, expected, "^(valid_|learning|pruned)")


@pytest.mark.parametrize("model", [*COLLABORATIVE_MODELS, "PersonalFrequency"])
@pytest.mark.usefixtures("short_autopsge_fit")
def test_default_space_excludes_explicit_keys(toy_settings, model):
    trials = tune(model, trials=2, epochs=1, out="out", r=0.5, alpha=0.2, **toy_settings)

    default_keys = set(MODEL_SPECS[model].options_class.search_space)
    assert set(trials.attrs["best"]) == default_keys - {"r", "alpha"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        pytest.param({"space": {"rank": "choise [1]"}}, "did you mean choice", id="misspelled"),
        pytest.param({"space": {"rank": "choice open('ran','w')"}}, "needs a list", id="code"),
        pytest.param(
            {"space": {"alpha": "uniform 1"}}, "needs the numbers low,high", id="missing_bound"
        ),
        pytest.param(
            {"space": {"rank": [4, 0]}}, "rank must be at least 1, got 0", id="invalid_value"
        ),
        pytest.param(
            {"space": {"alpha": "uniform 0,1"}, "search": "exhaustive"},
            "at most 10,000 points, got inf",
            id="exhaustive_continuous",
        ),
        pytest.param({"constraint": "Nov is high"}, "must have the form", id="invalid_constraint"),
        pytest.param({"metric": "NDCG"}, "NDCG is not computed", id="metric_without_k"),
        pytest.param(
            {"eval_args.split.LS": "test_only"}, "validation split is empty", id="no_validation"
        ),
    ],
)
def test_invalid_search_is_rejected(toy_settings, settings, message):
    with pytest.raises(SpectralError, match=message):
        tune("PSGE", out="out", **toy_settings, **settings)

    assert not Path("ran").exists()  # The case "code" would create this file if it were evaluated.


def test_recbole_exhaustive_search_visits_each_point_once(capsys):
    def compute_objective(parameters, config_files):
        return {
            "model": "model",
            "best_valid_score": -abs(parameters["a"] - 7) - abs(parameters["b"] - 1.5),
            "valid_score_bigger": True,
            "best_valid_result": {},
            "test_result": {},
        }

    Path("hyper.test").write_text(f"a choice {list(range(10))}\nb quniform 0,1.5,0.5\n")
    tuning = HyperTuning(compute_objective, params_file="hyper.test")

    tuning.run()

    assert len(tuning.params_list) == 40
    assert len(set(tuning.params_list)) == 40
    assert tuning.best_params == {"a": 7, "b": 1.5}


def test_pruned_trial_is_reused_only_if_new_search_would_prune_it(toy_settings):
    settings = toy_settings | PRUNED_SEARCH | {"trials": 10, "epochs": 10, "search": "random"}

    one_metric = tune(out="out", metric="MRR@10", **settings)
    two_metrics = tune(out="out", metric=["MRR@10", "Nov@10"], **settings)
    reused = tune(out="out", constraint="Nov@10 > 0.42", **settings)
    fresh = tune(out="fresh", constraint="Nov@10 > 0.42", **settings)

    assert one_metric["pruned"].any()
    assert not two_metrics["pruned"].any()
    assert_columns_equal(reused, fresh, "^(valid_|pruned|best)")


def test_deleted_checkpoint_of_best_trial_is_recreated(toy_settings):
    def tune_and_get_checkpoint():
        tune("PSGE", space={"rank": [2, 4]}, out="out", **toy_settings)
        return Path(json.loads(Path("out/test.json").read_text())["checkpoint"])

    tune_and_get_checkpoint().unlink()

    assert tune_and_get_checkpoint().is_file()

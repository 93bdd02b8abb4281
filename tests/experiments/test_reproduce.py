"""`reproduce`, on generated data under the names of the papers' datasets."""

from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

from recbole_spectral import SpectralError, reproduce
from recbole_spectral.errors import FailedRunsError
from recbole_spectral.experiments.execution import worker
from recbole_spectral.experiments.execution.jobs import JobOutcome
from recbole_spectral.experiments.reproduction import psge
from recbole_spectral.experiments.reproduction.adjnorm import AdjNormStudy
from recbole_spectral.experiments.reproduction.study import read_plan_config
from tests.datasets import INTER_HEADER, generate_pairs, write_dataset
from tests.processes import to_flags

PAIRS = generate_pairs(40, 40)
SHORT_TRAINING = {"train_mode": "full_batch", "epochs": 1, "use_gpu": False}


def write_presplit_dataset(name):
    write_dataset([pair for index, pair in enumerate(PAIRS) if index % 5], PAIRS[::5], name=name)


def list_contrast_rows(claims):
    return {row for claim in claims for c in claim.contrasts for row in (c.higher, c.lower)}


def test_psge_paper_runs_and_resumes(run_cli, monkeypatch, started_batches, caplog):
    rows = [(*pair, 5) for pair in PAIRS]
    write_dataset(rows, name="amazon-electronics", header=f"{INTER_HEADER}\trating:float")

    def read_small_plan(name):
        plan = read_plan_config(name)
        return plan | {"tune": 2, "seeds": 2} if "tune" in plan else plan

    monkeypatch.setattr(psge, "read_plan_config", read_small_plan)
    command = ["reproduce", "psge", "--data_path", "dataset", *to_flags(SHORT_TRAINING)]

    status, stdout, stderr = run_cli(*command)

    assert status == 0, stderr[-500:]
    assert "gowalla.train.inter" in stderr
    claims = pd.read_csv("results/psge/claims.csv")
    all_claims = [claim for claims in psge.PSGEStudy.claims.values() for claim in claims]
    assert len(claims) == sum(len(claim.contrasts) for claim in all_claims)
    assert (claims["ci_low"] <= claims["difference"]).all()
    assert "Popularity rises with beta_tilde" in stdout
    report = Path("results/psge/report.md").read_text()
    assert "Seeds: 2" in report
    assert all(claim.text in report for claim in all_claims)
    table = pd.read_csv("results/psge/amazon-electronics/table/results.csv")
    tuned_rank = table.query("model == 'PSGE'")["tuned_rank"].iloc[0]
    assert started_batches[-1][0].settings["rank"] == tuned_rank

    started_batches.clear()
    assert run_cli(*command).stdout == stdout
    assert not started_batches


def test_adjnorm_paper_passes_selections_to_later_experiments(started_batches):
    write_presplit_dataset("amazon-book")

    claims = reproduce("adjnorm", experiments=["matched", "r"], out="out", **SHORT_TRAINING)

    def read_results(experiment):
        return pd.read_csv(f"out/amazon-book/{experiment}/results.csv")

    assert claims["experiment"].unique().tolist() == ["backbones", "r", "matched"]
    matched_labels = set(read_results("matched")["model"])
    is_run = claims["higher"].isin(matched_labels) & claims["lower"].isin(matched_labels)
    assert claims["ci_low"].notna().equals(is_run | (claims["experiment"] != "matched"))
    assert read_results("matched").groupby("model").size().tolist() == [3] * 9
    assert read_results("debias").groupby("model").size().max() == 4
    search = read_results("regularization").sort_values(
        "valid_recall@20", ascending=False, kind="stable"
    )
    best_weights = search.groupby("model")["reg_weight"].first()
    jobs = [job for batch in started_batches for job in batch]
    assert len({job.key for job in jobs}) == len(jobs)
    for job in jobs[len(search) :]:
        backbone = job.label if job.label in best_weights else "LightGCN"
        assert job.settings["reg_weight"] == best_weights[backbone]
    # The first seed of a matched setting is the run of the bisection.
    assert set(read_results("matched").query("seed == 2020")["run"]) <= {
        *read_results("debias")["run"],
        *read_results("backbones")["run"],
    }


def test_best_validated_reg_weight_is_selected():
    study = AdjNormStudy("gowalla", {}, Path())
    scores = {"reg_weight": [0.1, 0.2, 0.3], "valid_recall@20": [1, 3, 2], "recall@20": [1, 2, 3]}
    job = SimpleNamespace(settings={"valid_metric": "Recall@20"})
    study.results["regularization"] = (
        pd.DataFrame(scores).assign(model="LightGCN"),
        [SimpleNamespace(job=job)],
    )

    assert study.build_plan("r")["reg_weight"] == 0.2


def test_failed_experiment_skips_only_dependents(monkeypatch):
    for dataset in ("yelp2018", "gowalla"):
        write_presplit_dataset(dataset)
    run_jobs = worker.run_jobs

    def fail_on_yelp(jobs, output_directory):
        if jobs[0].dataset == "yelp2018":
            return [JobOutcome(error="diverged") for _ in jobs]
        return run_jobs(jobs, output_directory)

    monkeypatch.setattr(worker, "run_jobs", fail_on_yelp)

    with pytest.raises(FailedRunsError, match=r"yelp2018, regularization: .*diverged") as failure:
        reproduce("adjnorm", experiments="backbones", out="out", **SHORT_TRAINING)

    assert set(failure.value.results["dataset"]) == {"gowalla"}
    assert not Path("out/yelp2018/backbones/results.csv").exists()


@pytest.mark.parametrize(
    ("dataset", "experiment"),
    [
        ("gowalla", "trainers"),
        ("gowalla", "sgl"),
        ("yelp2018", "depth"),
        ("yelp2018", "matched-lrgccf"),
    ],
)
def test_claims_refer_to_planned_settings(dataset, experiment):
    write_presplit_dataset(dataset)

    jobs = AdjNormStudy(dataset, {}, Path()).create_experiment(experiment).list_expected_jobs()

    assert list_contrast_rows(AdjNormStudy.claims[experiment]) <= {job.setting_name for job in jobs}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, r"(?s)yelp2018.train.inter.*gowalla.test.inter.*amazon-book.train.inter"),
        ({"datasets": "gowala"}, "datasets must be among .* did you mean gowalla"),
        ({"experiments": "table"}, "experiments must be among regularization"),
        ({"dataset": "gowalla"}, "did you mean datasets"),
    ],
    ids=["no_dataset", "unknown_dataset", "unknown_experiment", "singular_key"],
)
def test_invalid_request_is_rejected_before_any_output(arguments, message):
    with pytest.raises(SpectralError, match=message):
        reproduce("adjnorm", **arguments)

    assert not Path("results").exists()

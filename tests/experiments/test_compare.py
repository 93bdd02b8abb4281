"""`compare` on one dataset, without tuning."""

from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from recbole.data.dataset import Dataset

from recbole_spectral import FailedRunsError, SpectralError, compare, run
from recbole_spectral.experiments.execution.jobs import JobOutcome
from tests.datasets import generate_pairs, write_dataset
from tests.processes import to_flags

FAST_SETTINGS = {"rank": 5, "epochs": 2, "out": "out"}


class PageParser(HTMLParser):
    """Collects the start tags and the text nodes of an HTML page."""

    def __init__(self, page):
        super().__init__()
        self.tags = []
        self.texts = []
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)


def load_outcome(run_key):
    return JobOutcome.load(Path(f"out/runs/{run_key}.npz"))


def test_rows_equal_single_runs_with_one_read_per_seed(toy_settings, monkeypatch):
    reads = []
    load_data = Dataset._load_data

    def record_read(dataset, name, path):
        reads.append(path)
        return load_data(dataset, name, path)

    monkeypatch.setattr(Dataset, "_load_data", record_read)
    settings_by_model = {
        "PSGE": {"rank": 5},
        "AdjNormLightGCN": {"epochs": 2},
        "LightGCN": {"epochs": 2},
        "EASE": {},
        "BPR": {"epochs": 2},
        "MostPop": {},
    }

    results = compare(list(settings_by_model), seeds=2, refit=True, **toy_settings, **FAST_SETTINGS)

    assert len(reads) == 2
    assert list(results["seed"]) == [2020] * 6 + [2021] * 6
    pd.testing.assert_frame_equal(results, pd.read_csv("out/results.csv"), check_dtype=False)
    for row in results.to_dict("records"):
        settings = toy_settings | settings_by_model[row["model"]]
        expected = run(row["model"], seed=row["seed"], refit=True, **settings).test_result
        assert {key: row[key] for key in expected} == expected
        assert min(row["fit_seconds"], row["eval_seconds"], row["peak_memory_mb"]) > 0
        per_user = load_outcome(row["run"]).per_user
        means = {key: np.nanmean(per_user[key]) for key in expected}
        assert means == pytest.approx(expected, abs=1e-4)
    stored_runs = yaml.safe_load(Path("out/configs.yaml").read_text())["runs"]
    assert run(**stored_runs[row["run"]]["config"]).test_result == expected


def test_paired_tests_separate_better_model_from_copy_of_baseline():
    models = ["PSGE", {"model": "MostPop", "label": "copy"}, "MostPop"]

    results = compare(models, "ml-100k", rank=20, seeds=2, out="out")

    tests = pd.read_csv("out/significance.csv").set_index(["model", "metric"])
    assert tests.loc[("PSGE", "ndcg@10"), "p_holm"] < 1e-20
    assert tests.loc[("PSGE", "ndcg@10"), "ci_low"] > 0
    assert tests.loc[("PSGE", "ndcg@10"), "users"] == 943  # All users of ml-100k.
    assert (tests.loc["copy", "p"] == 1).all()
    baseline_groups = load_outcome(results["run"][2]).groups  # MostPop ranks only head items.
    head_recall, _, tail_recall = baseline_groups["recall"]
    assert baseline_groups["exposure"][0] > 0.99
    assert head_recall > 0
    assert tail_recall == 0


def test_only_missing_changed_or_corrupt_runs_are_repeated(toy_settings, started_batches):
    def count_new_runs(**settings):
        started_batches.clear()
        compare(["PSGE", "MostPop"], **toy_settings, **FAST_SETTINGS | settings)
        return len(started_batches)

    assert count_new_runs() == 2
    assert count_new_runs() == 0
    assert count_new_runs(seeds=2) == 2
    assert count_new_runs(topk=5) == 2
    for path in Path("out/runs").glob("*.npz"):
        path.write_bytes(path.read_bytes()[:100])
    assert count_new_runs() == 2
    write_dataset(generate_pairs(seed=1))
    assert count_new_runs() == 2


def test_failed_run_does_not_stop_other_runs(toy_settings, run_cli):
    status, stdout, stderr = run_cli(
        "compare", "--models", "PSGE", "MostPop", "--out=out", *to_flags(toy_settings)
    )

    assert status == 1
    assert "PSGE, seed 2020 failed: rank 80 is too large" in stderr
    assert "MostPop" in stdout
    assert list(pd.read_csv("out/results.csv")["model"]) == ["MostPop"]
    assert "rank 80 is too large" in Path("out/report.html").read_text()


@pytest.mark.usefixtures("skip_figures")
def test_model_whose_trials_all_fail_is_reported(toy_settings):
    models = ["MostPop", {"model": "PSGE", "space": {"rank": [500]}}]

    with pytest.raises(FailedRunsError, match="the first was PSGE") as failure:
        compare(models, tune=1, out="out", **toy_settings)

    assert failure.value.results["model"].tolist() == ["MostPop"]
    assert "PSGE: not tested, because no trial completed" in Path("out/report.html").read_text()


def test_error_has_empty_results_when_all_runs_fail(toy_settings):
    with pytest.raises(FailedRunsError) as failure:
        compare("PSGE", out="out", **toy_settings)

    assert failure.value.results.empty


@pytest.mark.parametrize(
    ("models", "settings", "message"),
    [
        pytest.param(["PSGE", "PSGE"], {}, "appears twice", id="duplicate_label"),
        pytest.param(["PSGE", "BRP"], {}, "unknown model BRP", id="unknown_model"),
        pytest.param(["PSGE"], {"baseline": "BPR"}, "not among the models", id="unknown_baseline"),
        pytest.param(
            [{"model": "MostPop", "label": "a:M"}, {"model": "MostPop", "label": "b:M"}],
            {"baseline": "M"},
            "baseline M is ambiguous: pass one of a:M, b:M",
            id="ambiguous_baseline",
        ),
        pytest.param(["PSGE"], {"seeds": 0}, "must be a count from 1", id="zero_seeds"),
        pytest.param(["PSGE"], {"basline": "x"}, "did you mean baseline", id="misspelled_keyword"),
        pytest.param(["PSGE"], {"dataset": "absent"}, "was not found", id="missing_dataset"),
        pytest.param(
            ["PSGE", {"BPR": {"eval_args.split.RS": [1, 1, 1]}}],
            {},
            "cannot be compared",
            id="different_splits",
        ),
        pytest.param(None, {}, "--models is required", id="no_models"),
    ],
)
def test_invalid_plan_is_rejected_before_any_output(toy_settings, models, settings, message):
    with pytest.raises(SpectralError, match=message):
        compare(models, **toy_settings | FAST_SETTINGS | settings)

    assert not Path("out").exists()


@pytest.mark.figures
def test_labels_are_escaped_in_every_report_format(toy_settings, run_cli):
    labels = ["<script>alert(1)</script>", "_a_50% $x^{$ & |", "=1+1"]
    models = [
        {"model": "PSGE", "label": label, "rank": 2 + 4 * index}
        for index, label in enumerate(labels)
    ]
    plan = toy_settings | {
        "models": [*models, "MostPop"],
        "seeds": [3, 4],
        "metrics": ["NDCG", "PRU"],
        "out": "out",
    }
    Path("plan.yaml").write_text(yaml.safe_dump(plan))

    status, _, _ = run_cli("compare", "plan.yaml", "--baseline", "=1+1")

    assert status == 0
    page = PageParser(Path("out/report.html").read_text())
    assert set(labels) <= set(page.texts)
    assert not {"script", "link"} & {tag for tag, _ in page.tags}
    image_sources = [attributes["src"] for tag, attributes in page.tags if tag == "img"]
    assert [source[:10] for source in image_sources] == ["data:image"] * 2
    for name in ("trade-off", "popularity"):
        assert Path(f"out/{name}.pdf").read_bytes().startswith(b"%PDF")
        assert Path(f"out/{name}.png").read_bytes().startswith(b"\x89PNG")
    latex = Path("out/table.tex").read_text()
    markdown = Path("out/table.md").read_text()
    assert r"\_a\_50\% \$x\textasciicircum{}\{\$ \& \textbar{}" in latex
    assert "<" not in latex + markdown
    results = pd.read_csv("out/results.csv")
    assert results["model"][2] == "'=1+1"
    assert pd.read_csv("out/significance.csv")["baseline"][0] == "'=1+1"
    for key, find_best in (("pru@10", pd.Series.idxmin), ("ndcg@10", pd.Series.idxmax)):
        values_by_model = results.groupby("model")[key]
        best_values = values_by_model.get_group(find_best(values_by_model.mean()))
        assert f"**{best_values.mean():.4f} ± {best_values.std():.4f}**" in markdown


@pytest.mark.figures
@pytest.mark.usefixtures("short_autopsge_fit")
def test_report_plots_autopsge_response(toy_settings):
    compare(["AutoPSGE", "PSGE"], **toy_settings, **FAST_SETTINGS)

    assert Path("out/response.pdf").read_bytes().startswith(b"%PDF")


def test_entry_config_files_override_shared_settings(toy_settings):
    Path("best.yaml").write_text("model: BPR\nlearning_rate: 0.3\nepochs: 3\n")

    results = compare([{"config_files": "best.yaml"}], epochs=1, out="out", **toy_settings)

    expected = run(config_files="best.yaml", **toy_settings).test_result
    assert results.loc[0, list(expected)].to_dict() == expected


def test_unused_entry_key_is_rejected(toy_settings):
    with pytest.raises(SpectralError, match="AdjNormLightGCN does not accept num_layers"):
        compare([{"AdjNormLightGCN": {"num_layers": 2}}], out="out", **toy_settings)

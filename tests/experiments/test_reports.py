"""Labels, table layout, and the runs that `front` plots together."""

import re
from pathlib import Path

import pandas as pd
import pytest

from recbole_spectral import SpectralError, compare, front, run, sweep
from recbole_spectral.experiments.reporting import plots
from recbole_spectral.experiments.reporting.summary import SeedSummary
from recbole_spectral.experiments.reporting.tables import ReportTable
from tests.project_files import PROJECT_ROOT

FIXTURES = PROJECT_ROOT / "tests/fixtures/format-2"


@pytest.fixture(autouse=True)
def _skip_front_figure(monkeypatch):
    monkeypatch.setattr(plots, "plot_front", lambda *_: None)
    monkeypatch.setattr(plots, "render_figure", lambda _: {})


def test_tuned_entries_with_formula_labels_are_reported(toy_settings):
    labels = ["+a", "=b", "c"]
    models = [{"model": "PureSVD", "label": label, "space": {"rank": [2, 3]}} for label in labels]

    results = compare(models, tune=2, out="out", **toy_settings)

    assert list(results["model"]) == labels
    assert list(pd.read_csv("out/trials.csv")["model"]) == ["'+a", "'+a", "'=b", "'=b", "c", "c"]


def test_sweep_with_curves_needs_no_model_argument(toy_settings):
    curves = [
        {"model": "PureSVD", "param": "rank", "values": [2]},
        {"model": "PSGE", "param": "beta_tilde", "values": [0.1], "rank": 2},
    ]

    assert list(sweep(curves=curves, out="out", **toy_settings)["model"]) == ["PureSVD", "PSGE"]


def test_curve_without_param_is_rejected(toy_settings):
    with pytest.raises(SpectralError, match="--param is required"):
        sweep(curves=[{"model": "PSGE"}], out="out", **toy_settings)


def test_dataset_of_entries_is_named_in_all_reports(toy_settings):
    results = compare([{"model": "MostPop", "dataset": "toy"}], out="out", use_gpu=False)

    assert list(results["dataset"]) == ["toy"]
    assert "Comparison on toy" in Path("out/report.html").read_text()
    assert "| toy NDCG@10" in Path("out/table.md").read_text()
    assert "\ntoy & " in Path("out/table.tex").read_text()


@pytest.mark.usefixtures("toy_settings")
def test_formula_label_of_single_dataset_is_not_escaped_in_tables():
    datasets = [{"dataset": "toy", "label": "+a"}]

    results = compare("MostPop", datasets=datasets, out="out", use_gpu=False)

    assert list(results["dataset"]) == ["+a"]
    assert "| +a NDCG@10" in Path("out/table.md").read_text()
    assert "\n+a & " in Path("out/table.tex").read_text()


def test_latex_table_wraps_columns_without_losing_cells():
    metrics = [f"{name}@10" for name in ("recall", "mrr", "ndcg", "hit", "precision", "nov", "pru")]
    mean = pd.DataFrame(0.1817, index=[0, 1], columns=metrics)
    summary = SeedSummary(["AdjNormLightGCN", "MostPop"], pd.DataFrame(), mean, mean / 5, 4, {})

    latex = ReportTable({"first": summary, "second": summary}, None).to_latex()

    # pdflatex sets a cell in 74 pt and this label in 68 pt; an article's text width is 345 pt.
    column_count = len(re.search(r"tabular\}\{@\{\}l(r+)", latex)[1])
    assert 68 + 74 * column_count <= 345
    assert latex.count("0.1817") == latex.count("0.0363") == 2 * 2 * len(metrics)


def test_front_selects_matching_seed_and_preserves_labels(toy_settings):
    labels = ["+a", "NA", "007"]
    models = [{"model": "MostPop", "label": label} for label in labels]
    results = compare(models, seeds=[1, 2], out="out", **toy_settings).query("seed == 2")

    points = front(results["checkpoint"].iloc[0], beside="out").tail(len(labels))

    assert list(points["curve"]) == labels
    assert list(points["ndcg@10"]) == list(results["ndcg@10"])


def test_front_rejects_different_split(toy_settings):
    checkpoint = run("MostPop", seed=1, **toy_settings).checkpoint
    results = compare("MostPop", seed=2, out="out", **toy_settings)

    for path in ("out", results["checkpoint"][0]):
        with pytest.raises(SpectralError, match=r"different split.*seed is 2, not 1"):
            front(checkpoint, beside=path)


def test_front_rejects_different_split_of_legacy_directory():
    settings = {"data_path": FIXTURES / "dataset", "topk": 5, "valid_metric": "NDCG@5"}
    checkpoint = run("MostPop", "toy", seed=1, **settings).checkpoint

    with pytest.raises(SpectralError, match="seed is 2020, not 1"):
        front(checkpoint, beside=FIXTURES / "experiment")


def test_front_coverage_excludes_padding():
    points = front(
        FIXTURES / "PSGE.pth", data_path=FIXTURES / "dataset", topk=10, valid_metric="NDCG@10"
    )

    assert points["itemcoverage@10"].max() == 1


def test_table_marks_cells_without_test(toy_settings):
    models = [{"model": "BPR", "epochs": 1}, "ItemKNN", "MostPop"]

    compare(models, metrics=["NDCG", "ItemCoverage"], out="out", **toy_settings)

    table = Path("out/table.md").read_text()
    assert [line.count("°") for line in table.splitlines()[2:5]] == [3, 1, 0]
    assert "without a test" in table

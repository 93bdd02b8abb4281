"""User-defined models and metrics, from outside the package."""

import re
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from recbole.evaluator.metrics import Recall
from recbole.model.abstract_recommender import GeneralRecommender
from recbole.model.general_recommender import BPR, PSGE, MultiVAE
from recbole.quick_start import objective_function
from recbole.utils import InputType

from recbole_spectral import (
    Recommender,
    SpectralError,
    compare,
    evaluate,
    models,
    register_metric,
    register_model,
    run,
    sweep,
    tune,
)
from recbole_spectral.config.registry import MODEL_SPECS
from tests.datasets import generate_pairs
from tests.processes import run_forked_python, run_python, to_flags
from tests.project_files import write_custom_module

pytestmark = pytest.mark.usefixtures("skip_figures")
# References to the classes in the module of `write_custom_module`.
CUSTOM_MODEL = "mine:Halved"
CUSTOM_METRIC = "mine:Rare"
CUSTOM_METRIC_SETTINGS = {"metrics": ["NDCG", CUSTOM_METRIC], "epochs": 1}


def test_documented_example_runs_in_worker_processes(toy_settings):
    write_custom_module()
    command = "-m", "recbole_spectral", "compare", "--models", CUSTOM_MODEL, "BPR"
    flags = to_flags(toy_settings | CUSTOM_METRIC_SETTINGS)

    # -P keeps the working directory out of sys.path, as the installed command does.
    run_python("-P", *command, "--jobs=2", "--out=out", "--penalty=9", "--epochs=1", *flags)

    results = pd.read_csv("out/results.csv")
    expected = run(CUSTOM_MODEL, penalty=9, **toy_settings, **CUSTOM_METRIC_SETTINGS).test_result
    assert results.loc[0, list(expected)].to_dict() == expected
    assert results["nov@10"][0] > results["nov@10"][1]
    assert "rare@10" in set(pd.read_csv("out/significance.csv")["metric"])
    assert evaluate(results["checkpoint"][0]).test_result["ndcg@10"] == expected["ndcg@10"]


def test_checkpoint_imports_only_named_or_trusted_modules(toy_settings):
    write_custom_module()
    result = run(CUSTOM_MODEL, **toy_settings, **CUSTOM_METRIC_SETTINGS)
    assert torch.load(result.checkpoint, weights_only=True)["config"]["model"] == CUSTOM_MODEL
    metric_checkpoint = run("MostPop", metrics=[CUSTOM_METRIC], **toy_settings).checkpoint
    run_forked_python(
        "-c",
        f"""
import sys, pytest
from recbole_spectral import Recommender, SpectralError, evaluate, run, spectrum
from recbole.quick_start import load_data_and_model
checkpoint = {result.checkpoint!r}
for call in (evaluate, load_data_and_model, Recommender.load, lambda path: run(resume=path)):
    with pytest.raises(SpectralError, match="--model mine:Halved"):
        call(checkpoint)
with pytest.raises(SpectralError, match="--metrics"):
    evaluate({metric_checkpoint!r})
assert Recommender.load({metric_checkpoint!r})
assert evaluate({metric_checkpoint!r}, metrics="Hit")
assert "mine" not in sys.modules
assert evaluate(checkpoint, model="mine:Halved", metrics="NDCG")
assert "mine" in sys.modules
""",
    )
    run_forked_python(
        "-c",
        f"""
from recbole_spectral import evaluate
assert evaluate({result.checkpoint!r}, trust_pickle=True).test_result == {result.test_result!r}
""",
    )


def test_tune_uses_class_search_space_and_writes_class_reference(toy_settings):
    write_custom_module()
    results = tune(CUSTOM_MODEL, out="out", **toy_settings, **CUSTOM_METRIC_SETTINGS)
    assert sorted(results["penalty"]) == [0, 0.5, 2]
    assert "model: mine:Halved" in Path("out/best.yaml").read_text()
    assert run(config_files="out/best.yaml").test_result == results.attrs["test"]


def test_edit_of_model_source_invalidates_stored_run(toy_settings):
    run_keys = []
    for edit in ("", "", "# changed\n"):
        write_custom_module(edit)
        sys.modules.pop("mine", None)
        MODEL_SPECS.pop("Halved", None)
        run_keys.append(compare(CUSTOM_MODEL, out="out", epochs=1, **toy_settings)["run"][0])

    assert run_keys[1] == run_keys[0]
    assert run_keys[2] != run_keys[0]


def test_subclass_of_builtin_model_inherits_defaults_and_loaders(toy_settings):
    @register_model
    class Unchanged(MultiVAE):
        pass

    expected = run("MultiVAE", epochs=1, **toy_settings).test_result
    assert run("unchanged", epochs=1, **toy_settings).test_result == expected
    result = objective_function(toy_settings | {"model": "Unchanged", "epochs": 1})["test_result"]
    assert result["ndcg@10"] == expected["ndcg@10"]


@pytest.fixture
def by_id_model(toy_settings):
    """Register a subclass of RecBole's `GeneralRecommender` that ranks items by their index."""
    Path("ById.yaml").write_text("direction: 1\n")

    @register_model(name="ById", defaults="ById.yaml")
    class Model(GeneralRecommender):
        input_type = InputType.POINTWISE

        def __init__(self, config, dataset):
            super().__init__(config, dataset)
            self.scores = torch.nn.Parameter(config["direction"] * torch.arange(self.n_items) / 9)

        def calculate_loss(self, interaction):
            return 0 * self.scores.sum()

        def full_sort_predict(self, interaction):
            return self.scores.repeat(len(interaction))

    return Model


@pytest.fixture
def missed_metric_settings(toy_settings):
    """Return experiment settings with a subclass of RecBole's `Recall` that is 1 - recall."""

    @register_metric
    class Missed(Recall):
        smaller = True

        def calculate_metric(self, data):
            return self.topk_result("missed", 1 - self.metric_info(*self.used_info(data)))

    return toy_settings | {"epochs": 1, "metrics": ["Recall", Missed], "out": "out"}


@pytest.mark.usefixtures("by_id_model")
def test_sweep_supports_subclasses_of_recbole_model_and_metric(missed_metric_settings):
    results = sweep("ById", "direction", [-1, 1], **missed_metric_settings)

    assert results["recall@10"][0] > results["recall@10"][1]
    assert list(results["missed@10"]) == pytest.approx(list(1 - results["recall@10"]), abs=2e-4)


def test_paired_tests_include_subclass_of_recbole_metric(by_id_model, missed_metric_settings):
    compare([by_id_model, "MostPop"], **missed_metric_settings)

    differences = pd.read_csv("out/significance.csv").set_index("metric")["difference"]
    assert differences["missed@10"] == pytest.approx(-differences["recall@10"])


@pytest.mark.usefixtures("by_id_model")
def test_misspelled_key_of_defaults_file_gets_suggestion(toy_settings):
    with pytest.raises(SpectralError, match="did you mean direction"):
        run("ById", directoin=2, **toy_settings)


def test_compute_factors_override_is_servable_but_full_sort_predict_override_is_not(toy_settings):
    """Evaluation uses both overrides. Serving cannot call RecBole's `full_sort_predict`."""

    class NegatedScores(PSGE):
        def full_sort_predict(self, interaction):
            return -super().full_sort_predict(interaction)

    class NegatedFactors(models.PSGE):
        def compute_factors(self):
            users, items = super().compute_factors()
            return -users, items

    base_result = run(PSGE, rank=5, **toy_settings)
    scores_result = run(NegatedScores, rank=5, **toy_settings)
    factors_result = run(NegatedFactors, rank=5, **toy_settings)

    assert base_result.model == "PSGE"
    assert scores_result.test_result != base_result.test_result
    assert scores_result.test_result == factors_result.test_result
    assert len(Recommender.load(factors_result.checkpoint).recommend("u1")) == 10
    with pytest.raises(SpectralError, match="cannot be served"):
        Recommender.load(scores_result.checkpoint)
    frame = pd.DataFrame(generate_pairs(), columns=["user", "item"])
    assert isinstance(Recommender.fit(frame, NegatedFactors, rank=3).model, NegatedFactors)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("absent:Halved", "there is no module absent"),
        ("mine:Halfed", "did you mean Halved"),
        (CUSTOM_METRIC, "must be a subclass of a model class"),
        ("broken:Model", "cannot import broken:Model: this needs the package nowhere"),
    ],
    ids=["missing_module", "misspelled_class", "not_model_class", "missing_dependency"],
)
def test_invalid_class_reference_is_rejected(toy_settings, model, message):
    write_custom_module()
    Path("broken.py").write_text("import nowhere")
    with pytest.raises(SpectralError, match=re.escape(message)):
        run(model, **toy_settings)


def test_registering_model_with_builtin_name_is_rejected():
    with pytest.raises(SpectralError, match=r"model name must be unique.*got 'BPR'"):
        register_model(type("BPR", (BPR,), {"__module__": "custom"}))


def test_model_with_builtin_name_is_prefixed_with_module_name(toy_settings):
    model_class = type("BPR", (BPR,), {"__module__": "custom"})

    assert run(model_class, epochs=1, **toy_settings).model == "custom_BPR"


def test_metric_with_builtin_name_is_rejected():
    with pytest.raises(SpectralError, match="metric named Recall already exists"):
        register_metric(type("Recall", (Recall,), {}))

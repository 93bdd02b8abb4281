"""A stored run is reused exactly when its inputs are unchanged."""

import sys
from pathlib import Path
from types import ModuleType

import pandas as pd
import pytest

from recbole_spectral import compare
from recbole_spectral.config.class_references import import_class
from recbole_spectral.config.registry import MODEL_SPECS
from recbole_spectral.experiments import planning
from recbole_spectral.experiments.execution import worker
from recbole_spectral.experiments.execution.jobs import Job
from recbole_spectral.runtime import code_fingerprint

MODEL_SOURCE = """
from recbole.model.general_recommender import Pop
from shared_code import SIGN

class Custom(Pop):
    def full_sort_predict(self, interaction):
        return SIGN * super().full_sort_predict(interaction)
"""
USER_MODULES = ("mine", "shared_code", "shared_code.inner")


def simulate_new_process():
    for name in USER_MODULES:
        sys.modules.pop(name, None)
    MODEL_SPECS.pop("Custom", None)
    code_fingerprint._initial_fingerprints.clear()


@pytest.fixture(autouse=True)
def _isolate_user_modules(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    simulate_new_process()


def compute_custom_fingerprint():
    return code_fingerprint.compute_class_fingerprint(import_class("mine:Custom"))


def run_notebook_cell(source):
    """Run `source` in the module `mine`, which has no file, and return its class `Custom`."""
    module = sys.modules.setdefault("mine", ModuleType("mine"))
    exec(source, vars(module))
    return module.Custom


def compute_job_key(settings):
    return Job.from_config("model", planning.build_job_config({"model": "BPR"} | settings)).key


def test_edit_of_imported_module_starts_new_run(toy_settings):
    Path("mine.py").write_text(MODEL_SOURCE)
    rows = []
    for sign in (1, 1, -1):
        simulate_new_process()
        Path("shared_code.py").write_text(f"SIGN = {sign}\n")
        rows.append(compare("mine:Custom", out="out", **toy_settings).iloc[0])

    assert rows[0]["checkpoint"] == rows[1]["checkpoint"]
    assert rows[2]["ndcg@10"] < rows[0]["ndcg@10"]


@pytest.mark.parametrize(
    "statement",
    [
        "import shared_code.inner",
        "from shared_code import inner",
        "from shared_code.outer import VALUE",
        "__import__('importlib').import_module('shared_code.inner')",
    ],
    ids=["import", "from_import", "transitive", "importlib"],
)
def test_fingerprint_follows_imports_inside_methods(statement):
    Path("mine.py").write_text(f"class Custom:\n    def fit(self):\n        {statement}\n")
    Path("shared_code").mkdir()
    Path("shared_code/outer.py").write_text("from .inner import VALUE\n")
    Path("shared_code/inner.py").write_text("VALUE = 1\n")
    original = compute_custom_fingerprint()

    Path("shared_code/unused.py").write_text("VALUE = 2\n")
    assert compute_custom_fingerprint() == original
    Path("shared_code/inner.py").write_text("VALUE = 2\n")
    assert compute_custom_fingerprint() != original


def test_fingerprint_of_loaded_code_differs_from_edited_code():
    Path("mine.py").write_text(MODEL_SOURCE)
    Path("shared_code.py").write_text("SIGN = 1\n")
    import_class("mine:Custom")
    Path("shared_code.py").write_text("SIGN = -1\n")
    stale_fingerprint = compute_custom_fingerprint()

    simulate_new_process()

    assert compute_custom_fingerprint() != stale_fingerprint


def test_fingerprint_depends_on_closure_variable_but_not_on_call_count():
    """`scale` configures the class, whereas `call_count` is state that `fit` modifies."""
    Path("mine.py").write_text(
        "def create_class(scale):\n"
        "    class Custom:\n"
        "        call_count = 0\n"
        "        def fit(self):\n"
        "            Custom.call_count += 1\n"
        "            return scale\n"
        "    return Custom\n"
        "First, Second = create_class(1), create_class(2)\n"
    )
    first_class = import_class("mine:First")
    original = code_fingerprint.compute_class_fingerprint(first_class)

    first_class().fit()

    assert code_fingerprint.compute_class_fingerprint(first_class) == original
    assert code_fingerprint.compute_class_fingerprint(import_class("mine:Second")) != original


@pytest.mark.parametrize(
    "source",
    [
        "scale = VALUE\nclass Custom:\n def fit(self, layer): layer.scale = scale",
        "scale = VALUE\nclass Custom:\n def fit(self): Custom.scale = scale",
        "class Custom:\n scale = VALUE\n def fit(self): self.layer.scale = self.scale",
        "class Custom:\n scale = VALUE\n def fit(self): self.scale *= 2",
        "class Custom:\n scales = [VALUE]",
        "class Custom:\n @functools.cached_property\n def scale(self): return VALUE",
        "class Custom:\n @staticmethod\n @functools.cache\n def scale(): return VALUE",
        "@functools.cache\ndef scale(): return VALUE\nclass Custom:\n def fit(self): scale()",
        "class Custom:\n scale = functools.partial(max, VALUE)",
    ],
    ids=[
        "global_copied_to_object",
        "global_copied_to_class",
        "class_attribute_copied_to_object",
        "class_attribute_updated_on_instance",
        "list_in_class",
        "cached_property",
        "cached_static_method",
        "cached_function",
        "partial",
    ],
)
def test_fingerprint_covers_value_in_notebook(source):
    def compute_fingerprint_at(value):
        cell = "import functools\n" + source.replace("VALUE", value)
        return code_fingerprint.compute_class_fingerprint(run_notebook_cell(cell))

    original = compute_fingerprint_at("1")

    assert compute_fingerprint_at("1") == original
    assert compute_fingerprint_at("2") != original


@pytest.mark.parametrize(
    "statement",
    [
        "global count; count += 1",
        "mine.count += 1",
        "Custom.count = Custom.count + 1",
        "type(self).count += 1",
        "self.__class__.count += 1",
        "cls = type(self); value = 1; cls.count = value",
    ],
    ids=["global", "module", "class_name", "type_call", "class_of_instance", "cls"],
)
def test_fingerprint_of_notebook_class_ignores_variable_that_method_assigns(statement):
    """`statement` is the body of `fit`, and assigns a global or a class attribute `count`."""
    custom_class = run_notebook_cell(
        f"import mine\ncount = 0\nclass Custom:\n count = 0\n def fit(self): {statement}"
    )
    original = code_fingerprint.compute_class_fingerprint(custom_class)

    custom_class().fit()

    assert code_fingerprint.compute_class_fingerprint(custom_class) == original


def test_subset_of_metrics_reuses_runs(toy_settings, monkeypatch):
    settings = toy_settings | {
        "models": ["PureSVD", "MostPop"],
        "rank": 3,
        "valid_metric": "NDCG@10",
    }
    subset = {"metrics": ["NDCG", "Recall"], "topk": [10]}
    compare(**settings, metrics=["Recall", "MRR", "NDCG"], topk=[5, 10, 20], out="out")
    expected = compare(**settings, **subset, out="fresh")
    monkeypatch.setattr(worker, "run_jobs", lambda *_: pytest.fail("a model was trained again"))

    actual = compare(**settings, **subset, out="out")

    pd.testing.assert_frame_equal(actual.filter(regex="@|run"), expected.filter(regex="@|run"))
    assert Path("out/significance.csv").read_text() == Path("fresh/significance.csv").read_text()


def test_additional_metric_is_computed(toy_settings):
    settings = toy_settings | {"models": "MostPop", "valid_metric": "NDCG@10", "out": "out"}
    compare(**settings, metrics=["NDCG"])

    assert compare(**settings, metrics=["NDCG", "Hit"])["hit@10"][0] > 0


def test_job_key_ignores_inputs_without_effect(toy_settings):
    expected = compute_job_key(toy_settings)
    Path("dataset/toy/toy.inter.bak").write_text("backup")
    Path("dataset/toy/toy.item").write_text("item_id:token\n")

    assert (
        compute_job_key(toy_settings | {"eval_batch_size": 7000, "loss_decimal_place": 2})
        == expected
    )


def test_job_key_covers_content_of_file_named_in_config(toy_settings):
    settings = toy_settings | {"model": "NeuMF", "mf_pretrain_path": "weights.pth"}
    Path("weights.pth").write_text("first")
    original = compute_job_key(settings)

    Path("weights.pth").write_text("second")

    assert compute_job_key(settings) != original

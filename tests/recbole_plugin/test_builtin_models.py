"""RecBole's builtin models and tools run under the plugin, with their unpatched results."""

import importlib.util
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from recbole.config import Config
from recbole.data import create_dataset
from recbole.quick_start import objective_function, quick_start
from recbole.trainer import HyperTuning, Trainer

from recbole_spectral import SpectralError, run
from recbole_spectral.config.recbole_files import RECBOLE_DIRECTORY
from recbole_spectral.recbole_plugin.config.building import build_config
from recbole_spectral.recbole_plugin.data.extraction import EXACT_TIME_FIELD
from recbole_spectral.recbole_plugin.data.preparation import load_data
from tests.datasets import INTER_HEADER, TIMESTAMP_SETTINGS, generate_pairs, write_dataset
from tests.model_helpers import fit_trainer
from tests.processes import run_in_unpatched_recbole, to_flags

GENERAL_MODELS = sorted(
    {"Pop", "Random"}
    | {
        path.stem
        for path in RECBOLE_DIRECTORY.glob("properties/model/*.yaml")
        if (RECBOLE_DIRECTORY / "model/general_recommender" / f"{path.stem.lower()}.py").exists()
    }
)
SMALL_SETTINGS = {
    "ConvNCF": {
        "embedding_size": 4,
        "cnn_channels": [1, 8, 8],
        "cnn_kernels": [2, 2],
        "cnn_strides": [2, 2],
    },
    "DGCF": {"train_batch_size": 100},
    "NCEPLRec": {"rank": 8},
    "NNCF": {"neigh_embedding_size": 4, "num_conv_kernel": 4},
    "RaCT": {"pretrain_epochs": 1, "save_step": 1, "metrics_k": 10},
}
ALL_RANKING_METRICS = [
    *("Hit", "MRR", "MAP", "Recall", "NDCG", "Precision", "GAUC", "ItemCoverage"),
    *("AveragePopularity", "ShannonEntropy", "GiniIndex", "TailPercentage"),
]


@pytest.mark.parametrize("name", GENERAL_MODELS)
def test_every_general_recommender_runs_with_nov_and_pru(name, run_cli):
    settings = write_dataset(generate_pairs(120, 110, 10)) | SMALL_SETTINGS.get(name, {})
    settings |= {"epochs": 1, "result_file": "result.json"}

    status, _, stderr = run_cli("run", "-m", name, *to_flags(settings))

    if name == "NCL" and not importlib.util.find_spec("faiss"):
        assert status == 1
        assert "needs the package faiss" in stderr
        return
    assert status == 0, stderr
    result = json.loads(Path("result.json").read_text())["test_result"]
    assert 0 < result["nov@10"] <= 1
    assert -1 <= result["pru@10"] <= 1


def test_general_models_cover_every_module():
    modules = {path.stem for path in RECBOLE_DIRECTORY.glob("model/general_recommender/[a-z]*.py")}

    assert {name.lower() for name in GENERAL_MODELS} == modules


def write_timed_labeled_dataset(pairs, time_stride=1):
    """Row i has the timestamp i * time_stride modulo 1000, and the label i modulo 2."""
    rows = [(*pair, time_stride * index % 1000, index % 2) for index, pair in enumerate(pairs)]
    return write_dataset(rows, header=f"{INTER_HEADER}\ttimestamp:float\tlabel:float")


def remove_padding_from_catalog_metrics(metrics, index_count, k_values):
    """Convert RecBole's values, which count the padding index as an item."""
    item_count = index_count - 1
    for k in k_values:
        metrics[f"itemcoverage@{k}"] *= index_count / item_count
        metrics[f"giniindex@{k}"] = (index_count * metrics[f"giniindex@{k}"] - 1) / item_count


def test_ids_splits_negatives_and_metrics_match_unpatched_recbole():
    base = write_timed_labeled_dataset(generate_pairs(90, 80), time_stride=7919)
    base |= TIMESTAMP_SETTINGS | {"epochs": 2, "topk": [1, 5], "valid_metric": "MRR@5"}
    base |= {"metrics": ALL_RANKING_METRICS, "metric_decimal_place": 6, "model": "BPR"}
    value_metrics = {"metrics": ["AUC", "MAE", "RMSE", "LogLoss"], "valid_metric": "AUC"}
    cases = [
        base,
        base | {"model": "LightGCN", "eval_args": {"order": "TO", "split": {"RS": [7, 1, 2]}}},
        base | {"model": "NeuMF", "eval_args": {"split": {"LS": "valid_and_test"}}},
        base | {"model": "EASE", "eval_args": {"group_by": "none"}, "tail_ratio": 5},
        base | {"model": "Random", "repeatable": True},
        base | {"eval_args": {"mode": "pop10"}, "user_inter_num_interval": "[13,inf)"},
        base | value_metrics | {"eval_args": {"mode": "labeled"}, "load_col": {"inter": "*"}},
    ]
    expected = run_in_unpatched_recbole(f"""
import numpy as np
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.utils import get_model, get_trainer, init_seed
result = []
for case in {cases!r}:
    eval_step = 1 if case["model"] in ("EASE", "Random") else 2
    config = Config(config_dict=case | {{"eval_step": eval_step}})
    init_seed(config["seed"], True)
    loaders = data_preparation(config, create_dataset(config))
    columns = (loader.dataset.inter_feat.interaction for loader in loaders)
    splits = [{{field: column.tolist() for field, column in split.items()}} for split in columns]
    init_seed(config["seed"], True)
    model = get_model(case["model"])(config, loaders[0].dataset)
    trainer = get_trainer(config["MODEL_TYPE"], case["model"])(config, model)
    trainer.fit(*loaders[:2], saved=False)
    if config["eval_args"]["mode"]["test"] == "pop10":
        # Give RecBole's sampler the plugin's item order and its seed for each user.
        sampler = loaders[2]._sampler
        items = sorted(sampler._get_candidates_list())
        sampler._get_candidates_list = lambda: items
        sampler.set_distribution("popularity")
        sampler.sample_by_user_ids = lambda users, _, count: (
            np.random.seed([config["seed"], 1, users[0]]) or sampler.sample_by_key_ids(users, count)
        )
    metrics = {{key: float(value) for key, value in trainer.evaluate(loaders[2], False).items()}}
    result.append([splits, loaders[0].dataset.field2id_token["item_id"].tolist(), metrics])
""")

    for case, (splits, item_ids, metrics) in zip(cases, expected, strict=True):
        loaders = load_data(build_config(case))
        result = run(eval_step=2, **case).test_result

        assert loaders.splits.raw_ids[1] == item_ids
        for loader, expected_columns in zip(loaders, splits, strict=True):
            columns = loader.dataset.inter_feat.interaction
            fields = columns.keys() - {EXACT_TIME_FIELD}
            assert {field: columns[field].tolist() for field in fields} == expected_columns
        if "GiniIndex" in case["metrics"]:
            remove_padding_from_catalog_metrics(metrics, len(item_ids), case["topk"])
        assert result == pytest.approx(metrics, abs=2e-6), case["model"]


def test_batch_evaluation_matches_recbole_loop_on_ml_100k():
    metrics = [*ALL_RANKING_METRICS, "Nov", "PRU"]
    trainer, loaders = fit_trainer(
        "PSGE", dataset="ml-100k", rank=20, metrics=metrics, topk=[3, 10]
    )
    expected = Trainer(trainer.config, trainer.model).evaluate(loaders.test, load_best_model=False)

    assert trainer.evaluate(loaders.test) == pytest.approx(expected, abs=2e-4)


@pytest.fixture
def feature_settings():
    """The item file has one feature of each type. i1 has empty values, and i2 has no row."""
    settings = write_timed_labeled_dataset(generate_pairs())
    lines = ["i0\ta b\t1\tx\t1 2", "i1\t\t\t\t", *(f"i{n}\tc\t3\ty\t3" for n in range(3, 50))]
    header = "item_id:token\ttags:token_seq\tprice:float\tshop:token\tsizes:float_seq"
    Path("dataset/toy/toy.item").write_text("\n".join([header, *lines]))
    return settings | {
        "load_col": {"inter": "*", "item": "*"},
        "filter_inter_by_user_or_item": False,
    }


def test_missing_features_are_filled(feature_settings):
    dataset = create_dataset(Config("BPR", config_dict=feature_settings | {"normalize_all": True}))

    items = dataset.build()[0].item_feat[dataset.token2id("item_id", ["i0", "i1", "i2"])]

    assert dataset.id2token("tags", items["tags"]).tolist() == [["a", "b"], *[["[PAD]"] * 2] * 2]
    assert dataset.id2token("shop", items["shop"]).tolist() == ["x", "[PAD]", "[PAD]"]
    # A missing price is the mean of one 1 and 47 times 3, which is 47 / 48 after min-max scaling.
    np.testing.assert_allclose(items["price"], [0, 47 / 48, 47 / 48], rtol=1e-6)
    assert items["sizes"][0].tolist() == [0, 0.5]


def test_context_aware_model_runs_with_refit(feature_settings):
    result = run("FM", epochs=1, refit=True, **feature_settings)

    assert 0 < result.test_result["auc"] < 1


def test_sequential_model_runs_with_refit_and_without_anomaly_detection(feature_settings):
    settings = feature_settings | {"unused_col": {"inter": ["label"]}}

    result = run("GRU4Rec", epochs=1, refit=True, train_neg_sample_args=None, **settings)

    assert result.test_result["nov@10"] > 0
    assert not torch.is_anomaly_enabled()


def test_knowledge_model_runs_with_refit(feature_settings):
    triples = [f"e{n}\tr{n % 2}\te{n + 50}" for n in range(50)]
    Path("dataset/toy/toy.kg").write_text("\n".join(["head_id\trelation_id\ttail_id", *triples]))
    links = [f"i{n}\te{n}" for n in range(50)]
    Path("dataset/toy/toy.link").write_text("\n".join(["item_id\tentity_id", *links]))
    settings = feature_settings | {
        "load_col": dict.fromkeys(["inter", "kg", "link"], "*"),
        "unused_col": {"inter": ["label"]},
    }

    assert run("CKE", epochs=1, refit=True, **settings).refitted


@pytest.mark.parametrize("algo", ["exhaustive", "bayes"])
def test_hyper_tuning_finds_reproducible_best_score(toy_settings, algo):
    Path("fixed.yaml").write_text(json.dumps(toy_settings | {"model": "PSGE"}))
    Path("hyper.test").write_text("rank choice [2,4]\nbeta_tilde choice [0.0,0.4]\n")
    tuning = HyperTuning(
        objective_function,
        params_file="hyper.test",
        fixed_config_file_list=["fixed.yaml"],
        algo=algo,
        max_evals=3,
    )

    tuning.run()

    assert len(tuning.params_list) == (4 if algo == "exhaustive" else 3)
    assert tuning.best_score == run("PSGE", **toy_settings, **tuning.best_params).best_valid_score


def test_ray_is_not_imported_but_receives_reports_if_loaded(monkeypatch):
    assert "ray" not in sys.modules
    reports = []
    tune = SimpleNamespace(report=lambda **results: reports.append(results))
    monkeypatch.setitem(sys.modules, "ray.tune", tune)

    quick_start.tune.report(recall=0.5)

    assert reports == [{"recall": 0.5}]


def test_every_change_to_recbole_goes_through_patching():
    unrecorded = run_in_unpatched_recbole("""
import importlib, sys, types
import recbole.quick_start, recbole.utils.case_study
from recbole_spectral.recbole_plugin.patching import PATCHED_ATTRIBUTES
modules = [module for name, module in sys.modules.items() if name.startswith("recbole.")]
members = [value for module in modules for value in vars(module).values()]
classes = [member for member in members if isinstance(member, type)]
before = {owner: dict(vars(owner)) for owner in modules + classes}
initial_count = len(PATCHED_ATTRIBUTES)
importlib.reload(sys.modules["recbole_spectral.recbole_plugin"])
assert len(PATCHED_ATTRIBUTES) > initial_count + 40
values = [vars(owner)[name] for owner, name in PATCHED_ATTRIBUTES]
result = [
    f"{owner.__name__}.{name}"
    for owner, old in before.items() for name, value in vars(owner).items()
    if value is not old.get(name) and not any(value is other for other in values)
    if not (name.startswith("_abc") or name.endswith("__") and not callable(value))
    if not isinstance(value, types.ModuleType)
]
""")

    assert unrecorded == []


def test_torch_load_is_not_patched():
    assert torch.load.__module__ == "torch.serialization"
    assert not hasattr(torch.load, "__wrapped__")


def test_sgl_type_is_case_insensitive(toy_settings):
    assert build_config(toy_settings | {"model": "SGL", "type": "ed"})["type"] == "ED"


def test_sgl_rejects_overflowing_ssl_tau(toy_settings):
    with pytest.raises(SpectralError, match="overflows"):
        build_config(toy_settings | {"model": "SGL", "ssl_tau": 0.01})

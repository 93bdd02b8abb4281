"""Parsing, merging and validation of a `Config`."""

import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from recbole.config import Config

from recbole_spectral import SpectralError
from recbole_spectral.config.flags import split_flags
from recbole_spectral.config.values import parse_value
from recbole_spectral.recbole_plugin.config.building import build_config, serialize_config


def build_from_flags(*arguments, model="PSGE", files=()):
    remaining_args, settings = split_flags(arguments)
    assert not remaining_args
    return build_config({"model": model, "dataset": "ml-100k"} | settings, files)


@pytest.mark.parametrize(
    ("arguments", "key", "expected"),
    [
        (["--metrics=[Recall,NDCG]"], "metrics", ["Recall", "NDCG"]),
        (["--metrics=['Recall','NDCG']"], "metrics", ["Recall", "NDCG"]),
        (["--metrics", "[Recall,", "NDCG]"], "metrics", ["Recall", "NDCG"]),
        (["--metrics", "Recall", "NDCG"], "metrics", ["Recall", "NDCG"]),
        (["--metrics=Recall,NDCG"], "metrics", ["Recall", "NDCG"]),
        (["--topk=10,20"], "topk", [10, 20]),
        (["--topk", "10", "20"], "topk", [10, 20]),
        (["--topk=20"], "valid_metric", "MRR@20"),
        (["--beta_tilde", "-0.5"], "beta_tilde", -0.5),
        (["--learning_rate=1e-4"], "learning_rate", 1e-4),
        (["--dataset=2024-10"], "dataset", "2024-10"),
        (["--dataset=1e5"], "dataset", "1e5"),
        (["--checkpoint_dir=a=b"], "checkpoint_dir", "a=b"),
        (["--refit"], "refit", True),
        (["--refit=false"], "refit", False),
        ([r"--field_separator=\t"], "field_separator", "\t"),
        (["--field_separator=,"], "field_separator", ","),
        (["--user_inter_num_interval=(5,10)"], "user_inter_num_interval", "(5,10)"),
        (["--item_inter_num_interval=[5,inf]"], "item_inter_num_interval", "[5,inf]"),
        (["--val_interval.rating=[4,inf)"], "val_interval", {"rating": "[4,inf)"}),
        (["--val_interval.genre=['a','b']"], "val_interval", {"genre": ["a", "b"]}),
        (['--val_interval.genre=["a","b"]'], "val_interval", {"genre": ["a", "b"]}),
        (["--load_col={inter:[user_id,item_id]}"], "load_col", {"inter": ["user_id", "item_id"]}),
    ],
    ids=str,
)
def test_flag_is_parsed(arguments, key, expected):
    assert build_from_flags(*arguments)[key] == expected


def test_dotted_flag_preserves_sibling_keys():
    Path("a.yaml").write_text("\ufeffeval_args: {order: TO, mode: uni10}\nweight_decay: 1e-3\n")
    Path("empty.yaml").touch()
    flags = ["--eval_args.mode.test=full", "--eval_args.split.LS=valid_and_test"]

    config = build_from_flags(*flags, files=["a.yaml", "empty.yaml"])

    assert config["eval_args"] == {
        "split": {"LS": "valid_and_test"},
        "order": "TO",
        "group_by": "user",
        "mode": {"valid": "uni10", "test": "full"},
    }
    assert config["weight_decay"] == 0.001
    assert "Nov" not in config["metrics"]


def test_flags_and_config_dict_are_not_evaluated(monkeypatch):
    code = "open('executed', 'w')"
    monkeypatch.setattr(sys, "argv", ["script", f"--note={code}", "--epochs=7"])

    config = Config("BPR", "ml-100k", config_dict={"other": code, "sum": "2024-10"})

    assert config["note"] == code
    assert config["other"] == code
    assert config["sum"] == "2024-10"
    assert config["epochs"] == 7
    assert not Path("executed").exists()


def test_yaml_python_tag_is_rejected():
    Path("a.yaml").write_text("a: !!python/object/apply:builtins.open [executed, w]")

    with pytest.raises(SpectralError, match="not valid YAML"):
        Config("BPR", "ml-100k", ["a.yaml"])

    assert not Path("executed").exists()


def test_recbole_config_reads_argv_and_tolerates_script_flags(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script", "--output=x", "--rank=7"])

    assert Config("PSGE", "ml-100k")["rank"] == 7


def test_build_config_ignores_argv(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script", "--output=x", "--rank=7"])

    assert build_from_flags()["rank"] == 80


def test_recbole_config_rejects_misspelled_flag(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script", "--rnak=7"])

    with pytest.raises(SpectralError, match="did you mean rank"):
        Config("PSGE", "ml-100k")


literals = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda children: st.lists(children) | st.dictionaries(st.text(), children),
    max_leaves=6,
)


@given(literals)
def test_python_literal_round_trips(value):
    assert split_flags([f"--key={value!r}"]) == ([], {"key": value})


@given(st.text("[]{}(),:'\" 1ae-+.*&!%@\\\n\0", max_size=12))
def test_any_text_parses_to_builtin_type(text):
    assert isinstance(parse_value("key", text), str | int | float | list | tuple | dict | None)


@pytest.mark.parametrize(
    ("model", "flag", "message"),
    [
        ("PSGE", "--rnak=5", "unknown key rnak; did you mean rank"),
        ("PSGE", "--Rank=5", "did you mean rank"),
        ("BPR", "--learning_rte=1", "did you mean learning_rate"),
        ("PSGE", "--mode=full", "did you mean eval_args.mode"),
        ("PSGE", "--eval_args.ordr=TO", "eval_args.ordr; did you mean order"),
        ("PSGE", "--eval_args={mode: {tset: full}}", "did you mean test"),
        ("PSGE", "--load_col.intr=[a]", "did you mean inter"),
        ("BPR", "--train_neg_sample_args.samplenum=2", "did you mean sample_num"),
        ("PSGE", "--rank=-1", "rank must be at least 1, got -1"),
        ("PSGE", "--rank=2.5", "rank must be a valid integer, got 2.5"),
        ("PSGE", "--rank", "must be a number"),
        ("AdjNormLightGCN", "--r=nan", "finite"),
        ("AdjNormLightGCN", "--r=1e999", "finite"),
        ("AdjNormLightGCN", "--train_neg_sample_args=None", "trained on negatives"),
        ("AdjNormLightGCN", "--learner=adamm", "learner must be 'adam'"),
        ("AdjNormSGL", "--type=XY", "'ED', 'ND' or 'RW'"),
        ("PSEG", "--epochs=1", "unknown model PSEG; did you mean PSGE"),
        ("PSGE", "--metrics=Recal", "did you mean Recall"),
        ("PSGE", "--valid_metric=Recall@20", "Recall@20 is not computed"),
        ("BPR", "--valid_metric=MAP@10", "MAP@10 is not computed"),
        ("PSGE", "--topk=0", "topk must be at least 1, got 0"),
        ("PSGE", "--user_inter_num_interval=[10,5]", "lower bound is at most its upper bound"),
        ("PSGE", "--eval_args.mode=ful", "full, labeled"),
        ("PSGE", "--eval_args.split.RS=[0.8,0.2]", "three non-negative ratios"),
    ],
)
def test_invalid_flag_is_rejected(model, flag, message):
    with pytest.raises(SpectralError, match=message):
        build_from_flags(flag, model=model)


def test_novelty_metric_rejects_sampled_evaluation():
    with pytest.raises(SpectralError, match=r"Nov needs eval_args\.mode full"):
        Config("BPR", "ml-100k", config_dict={"metrics": ["Nov"], "eval_args": {"mode": "uni100"}})


@pytest.mark.parametrize("model", ["PSGE", "AdjNormSGL", "BPR"])
def test_config_file_may_contain_keys_of_other_models(model):
    Path("a.yaml").write_text(
        "rank: 9\nr: 1\nmlp_hidden_size: [8]\ncustom: 1\nextra_keys: [custom]\n"
    )

    assert build_from_flags(model=model, files=["a.yaml"])["rank"] == 9


def test_graph_model_has_documented_defaults():
    expected = {
        "r": 0.75,
        "n_layers": 3,
        "embedding_size": 64,
        "reg_weight": 1e-4,
        "train_sampling": "user",
    }

    config = Config("AdjNormSGL", "ml-100k")

    assert {key: config[key] for key in expected} == expected


def test_psge_has_documented_defaults():
    expected = {"rank": 80, "alpha": 0.3, "beta": 0.4, "refit": False}

    config = build_from_flags()

    assert {key: config[key] for key in expected} == expected


def test_novelty_is_maximized_as_valid_metric():
    settings = {"metrics": "Nov", "valid_metric": "nov@10"}

    assert Config("AdjNormSGL", "ml-100k", config_dict=settings)["valid_metric_bigger"] is True


@pytest.fixture
def two_mock_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)


@pytest.mark.usefixtures("two_mock_gpus")
@pytest.mark.parametrize(("flag", "device"), [("--gpu_id=1", "cuda:1"), ("--use_gpu=False", "cpu")])
def test_device_is_selected_without_changing_environment(flag, device):
    config = build_from_flags(flag)

    assert config["device"] == torch.device(device)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "4,5"


@pytest.mark.usefixtures("two_mock_gpus")
def test_gpu_id_beyond_visible_devices_is_rejected():
    with pytest.raises(SpectralError, match="2 GPUs are visible"):
        build_from_flags("--gpu_id=4")


@pytest.mark.parametrize("name", ["PSGE", "AdjNormSGL", "LightGCN"])
def test_model_name_is_case_insensitive(name):
    expected = serialize_config(build_from_flags(model=name))

    assert serialize_config(build_from_flags(model=name.lower())) == expected


# The content of a config file and a fragment of its error message, by case name.
INVALID_FILES = {
    "duplicate_key": ("rank: 3\nalpha: 1\nrank: 4\n", "rank twice, on lines 1 and 3"),
    "duplicate_nested_key": ("eval_args: {order: TO, order: RO}\n", "order twice"),
    "threshold_with_ranking": ("threshold: {rating: 4}\n", "val_interval"),
    "derived_key": ("device: cuda\n", "derived from use_gpu"),
    "obsolete_key": ("neg_sampling: {uniform: 3}\n", "train_neg_sample_args"),
    "split_of_presplit_files": (
        "benchmark_filename: [a, b]\neval_args: {split: {LS: test_only}}\n",
        "are the split",
    ),
    "exponential_aliases": (
        "l0: &l0 [0]\n" + "".join(f"l{n + 1}: &l{n + 1} [{f'*l{n},' * 9}]\n" for n in range(12)),
        "aliases",
    ),
    "recursive_alias": ("a: &a [*a]\n", "aliases"),
    "oversized": ("#" * 4_000_001, "too large"),
}


@pytest.mark.parametrize(("content", "message"), INVALID_FILES.values(), ids=INVALID_FILES)
def test_invalid_config_file_is_rejected(content, message):
    Path("a.yaml").write_text(content)

    with pytest.raises(SpectralError, match=message):
        build_from_flags(files="a.yaml")

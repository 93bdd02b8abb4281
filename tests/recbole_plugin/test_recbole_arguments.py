"""The arguments that RecBole's `HyperTuning` and `load_data_and_model` accept with the plugin."""

import sys
from pathlib import Path

import pytest
from recbole.quick_start import load_data_and_model
from recbole.trainer import HyperTuning

from recbole_spectral import SpectralError, run
from recbole_spectral.config.registry import MODEL_SPECS
from tests.project_files import write_custom_module

SPACE = {"choice": {"size": [1, 3, 2]}}


def test_hyper_tuning_accepts_result_with_only_score_keys():
    def compute_score(params, config_files):
        return {"best_valid_score": params["size"], "valid_score_bigger": True}

    tuning = HyperTuning(compute_score, params_dict=SPACE)

    tuning.run()
    tuning.export_result("trials.txt")

    assert tuning.best_params == {"size": 3}
    assert Path("trials.txt").read_text().count("size:") == 3


@pytest.mark.parametrize(
    "result", [0.5, {"best_valid_score": 0.5}], ids=["number", "incomplete_dict"]
)
def test_hyper_tuning_names_missing_score_key(result):
    tuning = HyperTuning(lambda *args: result, params_dict=SPACE)

    with pytest.raises(SpectralError, match=r"objective_function must return .*valid_score"):
        tuning.run()


def test_load_data_and_model_imports_named_model(toy_settings):
    write_custom_module()
    checkpoint = run("mine:Halved", epochs=1, **toy_settings).checkpoint
    del sys.modules["mine"], MODEL_SPECS["Halved"]
    with pytest.raises(SpectralError, match="model="):
        load_data_and_model(checkpoint)

    model = load_data_and_model(checkpoint, model="mine:Halved")[1]

    assert type(model) is sys.modules["mine"].Halved

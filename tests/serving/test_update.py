"""`Recommender.update` and the command `update` add rows with a warm start, atomically."""

import threading
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch

from recbole_spectral import Recommender, SpectralError, run
from recbole_spectral.io.locks import lock_file
from recbole_spectral.math import svd
from tests.datasets import generate_pairs
from tests.model_helpers import get_small_settings
from tests.project_files import PROJECT_ROOT

LOG = pd.DataFrame(generate_pairs(150, 90), columns=["user", "item"]).sample(frac=1, random_state=0)
LOG["time"] = np.arange(len(LOG), dtype=float)
NEW_ID_ROWS = pd.DataFrame(
    {"user": ["new_user", "new_user", "u1"], "item": ["i1", "new_item", "new_item"], "time": 1e4}
)
FIT_ROWS = LOG[:-40]
UPDATE_ROWS = pd.concat([LOG[-40:], NEW_ID_ROWS])


def recommend_all(recommender):
    return recommender.recommend(recommender.users)


@pytest.fixture
def iterative_svd(monkeypatch):
    """Disable the dense SVD of small matrices, which has no warm start."""
    monkeypatch.setattr(svd, "_MAX_DENSE_SIZE", 0)


@pytest.mark.parametrize("name", ["PSGE", "GFCF", "MostPop"])
@pytest.mark.usefixtures("iterative_svd")
def test_closed_form_update_equals_full_fit(name):
    recommender = Recommender.fit(FIT_ROWS, name, **get_small_settings(name))

    recommender.update(UPDATE_ROWS).save("model.pth")

    full_fit = Recommender.fit(pd.concat([FIT_ROWS, UPDATE_ROWS]), name, **get_small_settings(name))
    frame = recommend_all(recommender)
    pd.testing.assert_frame_equal(frame, recommend_all(full_fit), atol=1e-3)
    pd.testing.assert_frame_equal(recommend_all(Recommender.load("model.pth")), frame)


@pytest.mark.usefixtures("iterative_svd")
def test_svd_of_unchanged_matrix_needs_no_iteration(monkeypatch):
    recommender = Recommender.fit(LOG, rank=5)
    apply_filter = Mock()
    monkeypatch.setattr(svd._Subspace, "apply_filter", apply_filter)

    recommender.update(LOG[:3].assign(time=1e4))  # Repeated pairs leave the binary matrix as it is.

    apply_filter.assert_not_called()


@pytest.mark.usefixtures("short_autopsge_fit")
def test_update_keeps_searched_autopsge_parameters(monkeypatch):
    recommender = Recommender.fit(FIT_ROWS, "AutoPSGE")
    old_model = recommender.model
    monkeypatch.setattr("recbole_spectral.models.autopsge.model.fit_components", None)

    recommender.update(UPDATE_ROWS)

    assert len(recommender.recommend("new_user")) == 10
    assert torch.equal(recommender.model.response, old_model.response)
    assert recommender.model.get_exponents() == old_model.get_exponents()


def test_graph_model_resumes_from_embeddings_and_pc_strength():
    name = "AdjNormLightGCN"
    recommender = Recommender.fit(FIT_ROWS, name, debias="pc", **get_small_settings(name))
    old_model = recommender.model

    untrained_model = recommender.update(UPDATE_ROWS[:5], epochs=0).model
    trained_model = recommender.update(UPDATE_ROWS[5:]).model

    old_embeddings = old_model.item_embedding.weight
    assert untrained_model.fit_state.debias_strength == old_model.fit_state.debias_strength
    assert torch.equal(untrained_model.item_embedding.weight, old_embeddings)
    assert not torch.equal(trained_model.item_embedding.weight[:9], old_embeddings[:9])
    assert "new_item" in recommender.history("new_user")


def test_update_applies_stored_filters_and_drops_repeated_rows(caplog):
    def to_shop_log(frame, **columns):
        frame = frame.set_axis(["account", "article", "bought_at"], axis=1)
        return frame.assign(**{"quantity": 1, "stars": 5} | columns)

    read_options = {"user": "account", "item": "article", "time": "bought_at"}
    filters = {"where": "quantity > 0", "val_interval": {"stars": "[4,5]"}}
    Recommender.fit(to_shop_log(FIT_ROWS), rank=4, **read_options, **filters).save("model.pth")
    rows = pd.concat(
        [
            to_shop_log(UPDATE_ROWS),
            to_shop_log(NEW_ID_ROWS, account="x", quantity=-1),
            to_shop_log(NEW_ID_ROWS, account="y", stars=1),
        ]
    )
    rows.to_csv("day.csv")

    recommender = Recommender.load("model.pth").update("day.csv").update(rows)

    assert len(recommender.model.interactions) == len(FIT_ROWS) + len(UPDATE_ROWS)
    assert "43 rows are in the model already" in caplog.text


def test_new_ids_are_converted_to_type_of_existing_ids():
    recommender = Recommender.fit(pd.DataFrame({"user": [1, 2], "item": [5, 6]}), "MostPop")
    Path("day.csv").write_text("user,item\n1.0,7\n3,5\n")

    recommender.update("day.csv")

    assert recommender.users == [1, 2, 3]
    assert recommender.items == [5, 6, 7]


@pytest.mark.parametrize(
    ("data", "keys", "message"),
    [
        pytest.param(UPDATE_ROWS.drop(columns="time"), {}, "has no column time", id="no_time"),
        pytest.param(UPDATE_ROWS.replace("i1", None), {}, "rows have no item", id="missing_item"),
        pytest.param(UPDATE_ROWS, {"rank": 9}, "does not accept rank", id="model_option"),
        pytest.param(UPDATE_ROWS, {"weight": "time"}, "fitted without weights", id="weight"),
        pytest.param(UPDATE_ROWS, {}, "more memory", id="out_of_memory"),
    ],
)
def test_failed_update_preserves_model(data, keys, message, monkeypatch):
    recommender = Recommender.fit(FIT_ROWS, rank=4)
    expected = recommend_all(recommender)
    monkeypatch.setattr(
        "recbole_spectral.models.psge.compute_truncated_svd", lambda *_, **__: np.empty(10**16)
    )

    with pytest.raises(SpectralError, match=message):
        recommender.update(data, **keys)

    assert recommend_all(recommender).equals(expected)
    assert "new_item" not in recommender.items


def test_concurrent_request_sees_only_complete_updates():
    def format_result(recommender):
        return recommender.recommend(["u1", "u2"], 200).to_csv()

    logs = [
        NEW_ID_ROWS.assign(item=[f"new{day}", f"i{day}", f"new{day}"], time=1e4 + day)
        for day in range(12)
    ]
    sequential = Recommender.fit(FIT_ROWS, rank=4)
    valid_results = {format_result(sequential)}
    valid_results.update(format_result(sequential.update(log)) for log in logs)
    concurrent = Recommender.fit(FIT_ROWS, rank=4)
    has_answered = threading.Event()

    def apply_updates():
        for log in logs:
            concurrent.update(log)
            has_answered.clear()
            has_answered.wait(timeout=60)

    updater = threading.Thread(target=apply_updates)
    updater.start()
    results = set()
    while updater.is_alive():
        results.add(format_result(concurrent))
        has_answered.set()

    # The request that ends a wait sees the preceding update, or the one before it.
    assert len(results) >= len(logs) // 2
    assert results <= valid_results
    assert format_result(concurrent) == format_result(sequential)


def test_command_updates_run_checkpoint_only_with_valid_input_and_lock(run_cli, toy_settings):
    checkpoint = Path(run("PSGE", rank=4, **toy_settings).checkpoint)
    original_bytes = checkpoint.read_bytes()
    Path("bad.csv").write_text("user,item\nu1,[PAD]\n")
    NEW_ID_ROWS.to_csv("day.csv")

    assert "reserved" in run_cli("update", checkpoint, "bad.csv", "-o", checkpoint).stderr
    with lock_file(checkpoint):
        assert "another command" in run_cli("update", checkpoint, "day.csv").stderr
    assert checkpoint.read_bytes() == original_bytes

    result = run_cli("update", checkpoint, "day.csv", "-o", "model.pth")

    assert "843 rows in all, with 1 new users and 1 new items" in result.stdout
    assert Recommender.load("model.pth").history("new_user") == ["i1", "new_item"]


@pytest.mark.parametrize("name", ["AdjNormSGL", "AutoPSGE", "PSGE"])
def test_command_updates_format_1_checkpoint(run_cli, name):
    checkpoint = PROJECT_ROOT / f"tests/fixtures/format-1/{name}.pth"
    NEW_ID_ROWS.to_csv("day.csv")

    assert run_cli("update", checkpoint, "day.csv", "-o", "new.pth").status == 0

    assert len(Recommender.load("new.pth").recommend("new_user", 3)) == 3

"""Updates and histories are read with the schema of the model's log, and validated against it."""

import os
import signal
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from recbole_spectral import Recommender, SpectralError, convert, evaluate, run
from recbole_spectral.io.locks import lock_file
from recbole_spectral.serving import recommender as recommender_module
from tests.datasets import generate_pairs, write_dataset
from tests.io.helpers import to_seconds, write_files
from tests.models.autopsge_helpers import FAST_SETTINGS, generate_log

LOG = pd.DataFrame(
    [
        (user, 1 + (user * step) % 13, f"{1 + (4 * user + step) % 28:02}/01/2024", 100 + user, 1)
        for user in range(1, 9)
        for step in range(1, 5)
    ],
    columns=["customer_id", "item", "date", "account", "quantity"],
)
HEADER = "customer_id,item,date\n"
WIDE_CSV = (
    "user_id,customer_id,item,date,account,quantity\n"
    "900,1,12,29/01/2024,101,1\n901,2,77,29/01/2024,102,-1\n"
)
MISTYPED_YEAR_CSV = f"{HEADER}1,2,29/01/2024\n1,3,29/01/2025\n"
READ_OPTIONS = {"user": "account", "where": "quantity > 0"}


def fit_and_reload(source="fit.csv", model="PSGE", **keywords):
    """Write LOG to fit.csv, fit on `source`, and reload the model from model.pth."""
    LOG.to_csv("fit.csv", index=False)
    if model == "PSGE":
        keywords["rank"] = 2
    Recommender.fit(source, model, **keywords).save("model.pth")
    return Recommender.load("model.pth")


def update_from_text(recommender, text, **keywords):
    write_files({"day.csv": text})
    return recommender.update("day.csv", **keywords)


def list_rows(recommender):
    """Return the sorted (user, item[, time][, weight]) training rows, with IDs as text."""
    rows = recommender.model.interactions
    users = recommender.snapshot.users.get_raw_ids(rows.users)
    items = recommender.snapshot.items.get_raw_ids(rows.items)
    extra_columns = [column for column in (rows.times, rows.weights) if column is not None]
    return sorted(zip(map(str, users), map(str, items), *extra_columns, strict=True))


@settings(max_examples=12)
@given(
    st.lists(st.tuples(*[st.integers(1, 6)] * 3), min_size=3, max_size=20),
    st.booleans(),
    st.sampled_from([None, "first", "last"]),
    st.data(),
)
def test_fit_then_update_has_same_rows_as_single_fit(rows, has_times, deduplication, data):
    frame = pd.DataFrame(rows, columns=["user", "item", "quantity"]).assign(
        time=np.arange(len(rows))
    )
    frame = frame if has_times else frame.drop(columns="time")
    # The first row passes the `where` filter, so `fit` has data. Its user occurs in no other row,
    # so day.csv cannot equal the fitted log, which `update` would skip as already added.
    frame.loc[0, ["user", "quantity"]] = [7, 6]
    boundary = data.draw(st.integers(1, len(rows)))
    frame[boundary:].to_csv("day.csv", index=False)
    keywords = {"where": "quantity > 2", "rm_dup_inter": deduplication}

    updated = fit_and_reload(frame[:boundary], "MostPop", **keywords).update("day.csv")

    expected = Recommender.fit(frame, "MostPop", **keywords)
    assert list_rows(updated) == list_rows(expected)
    assert updated.users == expected.users
    assert updated.items == expected.items


def test_update_prefers_stored_column_to_column_named_user_id():
    recommender = update_from_text(fit_and_reload(), WIDE_CSV)

    assert recommender.history(2)[-1] == "77"
    assert "900" not in recommender.users


def test_explicit_column_overrides_stored_column():
    recommender = update_from_text(fit_and_reload(), WIDE_CSV, user="user_id")

    assert recommender.history(900) == ["12"]


def test_run_stores_schema_of_convert():
    LOG.assign(score=5).to_csv("fit.csv", index=False)
    convert("fit.csv", "shop", rating="score", **READ_OPTIONS)
    result = run("MostPop", "shop", topk=2, val_interval={"rating": "[4,5]"})
    day = "user_id,item,account,quantity,score\n9,12,101,1,5\n9,77,102,-1,5\n9,78,102,1,1\n"

    recommender = update_from_text(Recommender.load(result.checkpoint), day)

    assert "12" in recommender.history(101)
    assert {"77", "78"}.isdisjoint(recommender.items)


def test_schema_of_replaced_atomic_file_is_not_used():
    LOG.to_csv("fit.csv", index=False)
    (report,) = convert("fit.csv", "shop", **READ_OPTIONS)
    report.target.write_text(report.target.read_text() + "1\t1\t1\n")

    assert Recommender.load(run("MostPop", "shop", topk=2).checkpoint).input_schema.user is None


@pytest.mark.parametrize(
    "keywords", [{}, {"time_format": "%d/%m/%Y"}], ids=["detected", "explicit"]
)
@pytest.mark.parametrize("date", ["01/02/2024", "01.02.2024 00:00", "2024-02-01", "1706745600"])
def test_update_parses_day_before_month_as_in_fitted_log(keywords, date):
    """LOG has day/month/year dates, so every `date` means February 1, not January 2."""
    recommender = update_from_text(fit_and_reload(**keywords), f"{HEADER}1,2,{date}\n")

    assert recommender.model.interactions.times.max() == to_seconds("2024-02-01")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("user_id,item,date\n1,2,29/01/2024\n", "day.csv has no column customer_id"),
        (f"{HEADER}1,2,02/03/2024\n1,3,02/13/2024\n", "line 3: '02/13/2024' is not a date"),
        (f"{HEADER}1,3,02/13/2024\n", "'02/13/2024' is not a date in the format %d/%m/%Y"),
        (f"{HEADER}1,001,29/01/2024\n", "'001', but the model has '1'"),
        ("", "day.csv is empty"),
        (f"{HEADER}01,2,29/01/2024\n", "'01', but the model has '1'"),
        (f"{HEADER}1,2,1706745600000\n", r"1706745600000 to .*\(2024-01-01 to 2024-01-28\)"),
    ],
    ids=["label", "mixed_day_order", "day_order", "padded_item", "empty", "padded_user", "unit"],
)
def test_update_rejects_rows_that_contradict_model(text, message):
    recommender = fit_and_reload(LOG.assign(item=LOG["item"] - 1))
    expected = list_rows(recommender)

    with pytest.raises(SpectralError, match=message):
        update_from_text(recommender, text)

    assert list_rows(recommender) == expected


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"item": "001"}, "'1', but the model has '001'"),
        (
            {"date": 1.7e12 + LOG.index},
            r"day\.csv range from 1706745600 to 1706745600 \(2024-02-01 to 2024-02-01\), but "
            "those of the model from 1700000000000 to 1700000000031: use the same time unit",
        ),
    ],
    ids=["padded_ids", "milliseconds"],
)
def test_update_rejects_standard_rows_if_model_has_other_convention(columns, message):
    recommender = fit_and_reload(LOG.assign(**columns), "MostPop")

    with pytest.raises(SpectralError, match=message):
        update_from_text(recommender, f"{HEADER}1,1,1706745600\n")


def test_model_that_uses_timestamps_accepts_only_short_gap():
    recommender = fit_and_reload(model="MostPop", half_life=0.1)

    with pytest.raises(SpectralError, match=r"2025-01-29.*2024-01-28"):
        update_from_text(recommender, MISTYPED_YEAR_CSV)
    update_from_text(recommender, f"{HEADER}1,2,29/03/2024\n")

    assert len(list_rows(recommender)) == len(LOG) + 1


@pytest.mark.usefixtures("short_autopsge_fit")
def test_autopsge_with_trend_accepts_only_short_gap(monkeypatch):
    monkeypatch.setattr(
        "recbole_spectral.models.autopsge.fit.list_feature_groups", lambda *_: ["trend"]
    )
    log = generate_log("trend", n_users=200)[["user", "item", "time"]]  # The times span 1e6.
    recommender = fit_and_reload(log, "AutoPSGE", hold_out="future", head=False, **FAST_SETTINGS)

    with pytest.raises(SpectralError, match="from 3000000 to 3000000, long after all others"):
        recommender.update(log[:1].assign(time=3e6))
    recommender.update(log[:1].assign(time=1.5e6))

    assert len(list_rows(recommender)) == len(log) + 1


def test_model_that_ignores_timestamps_accepts_long_gap():
    recommender = update_from_text(fit_and_reload(), MISTYPED_YEAR_CSV)

    assert len(list_rows(recommender)) == len(LOG) + 2


def test_unconverted_timestamps_of_run_stay_unconverted():
    rows = [(*pair, 20_231_201 + index % 28) for index, pair in enumerate(generate_pairs())]
    data = write_dataset(rows, header="user_id\titem_id\ttimestamp")
    recommender = Recommender.load(run("MostPop", half_life=0.5, **data).checkpoint)

    update_from_text(recommender, "user,item,date\nu1,i1,20231229\n")

    assert recommender.model.interactions.times.max() == 20_231_229
    with pytest.raises(SpectralError, match="same time unit"):
        update_from_text(recommender, "user,item,date\nu1,i1,2023-12-30\n")


def test_integer_column_labels_are_stored():
    frame = LOG[["customer_id", "item"]].set_axis([0, 1], axis=1)

    recommender = fit_and_reload(frame, user=0, item=1).update(pd.DataFrame([[9, 2]]))

    assert recommender.history(9) == [2]


@pytest.mark.parametrize(
    ("first", "keywords", "second", "expected_item"),
    [
        ("user,item\n1,é\n".encode("cp1252"), {"encoding": "cp1252"}, b"user,item\n9,\xfc\n", "ü"),
        ("a,1\nb,2\n", {"user": 2, "item": 1}, "1,2\n7,9\n", "7"),
        ("1::5::4::100\n", {}, "9::7::4::101\n", "7"),
        ("1 5 6\n2 5\n", {}, "9 7 8\n", "8"),
    ],
    ids=["encoding", "positions", "movielens", "item_lists"],
)
def test_file_layout_is_stored(first, keywords, second, expected_item):
    write_files({"first.txt": first})

    recommender = update_from_text(fit_and_reload("first.txt", "MostPop", **keywords), second)

    assert recommender.history(9)[-1] == expected_item


def test_histories_use_stored_schema_only_if_columns_exist(run_cli):
    recommender = fit_and_reload(**READ_OPTIONS)
    write_files({"wide.csv": WIDE_CSV.replace(",77,", ",3,"), "narrow.csv": "user,item\n101,12\n"})
    expected = recommender.recommend_for({"101": ["12"]})

    for path in ("wide.csv", "narrow.csv"):
        pd.testing.assert_frame_equal(recommender.recommend_for(path), expected)
        result = run_cli("recommend", "model.pth", "--histories", path)
        assert result.stdout == expected.to_csv(index=False)


def test_histories_in_other_time_unit_are_rejected():
    with pytest.raises(SpectralError, match="same time unit"):
        fit_and_reload().recommend_for(LOG.assign(date=1.7e12))


def test_same_file_without_timestamps_is_added_once():
    header = "user,item,hours\n"
    write_files({"days/1.csv": f"{header}1,a,2\n2,b,3\n", "first.csv": f"{header}1,b,1\n2,a,1\n"})
    recommender = fit_and_reload("first.csv", "AutoPSGE", weight="hours").update("days/1.csv")
    recommender.save("model.pth")
    expected = list_rows(recommender)
    write_files({"days/2.csv": f"{header}1,a,5\n"})

    recommender = Recommender.load("model.pth").update("first.csv")
    assert list_rows(recommender.update(pd.read_csv("days/1.csv")[::-1])) == expected
    assert list_rows(recommender.update("days")) == sorted([*expected, ("1", "a", 5)])


def test_update_adds_only_copies_of_interaction_beyond_stored_count():
    """The model has one copy of the interaction and the update has three, so two are added."""
    recommender = fit_and_reload(LOG[:1], "MostPop", time_format="%d/%m/%Y")

    assert len(list_rows(recommender.update(LOG.iloc[[0, 0, 0]]))) == 3


@pytest.mark.parametrize(
    "text",
    ["account,item,date,quantity\n", WIDE_CSV.replace(",1\n", ",0\n")],
    ids=["header_only", "filtered_out"],
)
def test_update_without_rows_writes_unchanged_model(run_cli, text):
    expected = list_rows(fit_and_reload(**READ_OPTIONS))
    write_files({"day.csv": text})

    status, _, stderr = run_cli("update", "model.pth", "day.csv", "--output", "next.pth")

    assert status == 0, stderr
    assert list_rows(Recommender.load("next.pth")) == expected


def test_user_removal_equals_fit_on_remaining_rows(run_cli):
    log = LOG.assign(customer_id=LOG["customer_id"].map("customer-{}".format))
    fit_and_reload(log)
    write_files({"users.txt": "customer-2\ncustomer-8\nunknown\n"})

    stdout = run_cli("update", "model.pth", "--remove_users", "users.txt").stdout

    recommender = Recommender.load("model.pth")
    is_removed = log["customer_id"].isin(["customer-2", "customer-8"])
    expected = Recommender.fit(log[~is_removed], "PSGE", rank=2)
    assert "removed 2 users" in stdout
    assert b"customer-2" not in Path("model.pth").read_bytes()
    assert list_rows(recommender) == list_rows(expected)
    pd.testing.assert_frame_equal(
        recommender.recommend(expected.users, 1), expected.recommend(expected.users, 1), atol=1e-5
    )


def test_removal_keeps_embeddings_of_remaining_users():
    recommender = Recommender.fit(LOG, "AdjNormLightGCN", epochs=1)
    expected = recommender.model.user_embedding.weight[[0, 1, *range(3, 9)]]

    recommender.update(remove_users=[2], epochs=0)

    assert torch.equal(recommender.model.user_embedding.weight, expected)


def test_matrix_update_keeps_weights():
    recommender = fit_and_reload(sp.csr_array(2 * np.eye(3)), "AutoPSGE", weight=True)

    recommender.update(sp.csr_array(([5], ([0], [1]))))

    assert ("0", "1", 5) in list_rows(recommender)


def test_update_does_not_overwrite_checkpoint_of_run(run_cli, toy_settings):
    result = run("MostPop", **toy_settings)
    write_files({"day.csv": "user,item\nu1,i1\n"})

    assert "--output" in run_cli("update", result.checkpoint, "day.csv").stderr
    assert evaluate(result.checkpoint).test_result == result.test_result


def test_update_does_not_overwrite_output_that_is_not_checkpoint(run_cli):
    fit_and_reload()
    write_files({"day.csv": WIDE_CSV, "old.csv": "user,item\n"})

    status, _, stderr = run_cli("update", "model.pth", "day.csv", "--output", "old.csv")

    assert status == 1
    assert Path("old.csv").read_text() == "user,item\n"
    assert "old.csv" in stderr


def test_update_through_symlink_uses_lock_of_target(run_cli):
    fit_and_reload()
    Path("link.pth").symlink_to("model.pth")

    with lock_file("model.pth"):
        assert "another command" in run_cli("update", "link.pth", "fit.csv").stderr


@pytest.mark.filterwarnings("ignore:.*fork")
def test_child_forked_during_update_can_update(monkeypatch):
    recommender = fit_and_reload(LOG, "MostPop")
    has_started = threading.Event()
    may_finish = threading.Event()

    def block_update(snapshot, *_):
        has_started.set()
        may_finish.wait(timeout=60)
        return snapshot

    with monkeypatch.context() as patches:
        patches.setattr(recommender_module, "update_snapshot", block_update)
        thread = threading.Thread(target=recommender.update, args=(LOG,))
        thread.start()
        assert has_started.wait(timeout=60)
    child_pid = os.fork()
    if child_pid == 0:
        try:
            signal.alarm(20)  # Ends the child if it deadlocks.
            os._exit(99 not in recommender.update(LOG.assign(item=99)).items)
        finally:
            os._exit(2)
    may_finish.set()
    thread.join(timeout=60)

    assert not thread.is_alive()
    assert os.waitpid(child_pid, 0)[1] == 0


@pytest.mark.parametrize("key", ["user_ids", "item_ids", "histories", "other_parameter"])
def test_missing_checkpoint_key_is_named_in_error(key):
    fit_and_reload()
    content = torch.load("model.pth")
    del content[key]
    torch.save(content, "model.pth")

    with pytest.raises(SpectralError, match=rf"model\.pth is damaged: its key {key}"):
        Recommender.load("model.pth")

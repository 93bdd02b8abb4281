"""Timestamps and IDs are parsed exactly, or rejected."""

import io

import numpy as np
import pandas as pd
import pytest

from recbole_spectral import Recommender, SpectralError
from recbole_spectral.data.ids import format_id_sample
from tests.io.helpers import read_frame, read_text, to_seconds, write_files


@pytest.mark.parametrize(
    ("labels", "cells", "expected"),
    [
        ("Date,Time", "2024-01-02,09:30:00", to_seconds("2024-01-02 09:30")),
        ("Time,InvoiceDate", "1:05 pm,13/01/2024", to_seconds("2024-01-13 13:05")),
        ("date,time", "2024-01-02,1700000000", 1_700_000_000),
        ("date", "1/13/2024 1:05 PM", to_seconds("2024-01-13 13:05")),
        ("date", "2024/01/13 12:05:01 am", to_seconds("2024-01-13 00:05:01")),
        ("order_date", "20231231", to_seconds("2023-12-31")),
        ("timestamp", "20231231130500", to_seconds("2023-12-31 13:05")),
        ("timestamp", "20231339", 20_231_339),
        ("OrderDate", "45291", to_seconds("2023-12-31")),
    ],
    ids=[
        "date_and_time",
        "date_and_12_hour_time",
        "date_and_epoch_time",
        "afternoon",
        "midnight",
        "compact_date",
        "compact_datetime",
        "invalid_compact_date",
        "spreadsheet_day",
    ],
)
def test_timestamp_has_expected_value(labels, cells, expected):
    text = f"user,item,{labels}\n1,a,{cells}\n"

    assert read_text(text)["time"].tolist() == [expected]
    assert read_frame(pd.read_csv(io.StringIO(text)))["time"].tolist() == [expected]


@pytest.mark.parametrize("label", ["updated_step", "last_update"])
def test_counter_is_not_read_as_spreadsheet_day(label):
    assert read_text(f"user,item,{label}\n1,a,30000\n", time=label)["time"].tolist() == [30_000]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("date,time\n1,a,2024-01-02,930", r"'930' may be a time of day for date.*column time"),
        ("date,time\n1,a,2024-01-02,9:30\n1,b,2024-01-02,25:00", "line 3: '25:00' is not a time"),
        ("date\n1,a,2024-01-02\n2,a,", "line 3: '' is not a timestamp.*column date"),
        ("date\n1,a,2024-01-02\n2,a,soon", "line 3: 'soon' is not a date.*column date"),
        ("time\n1,a,1700000000\n2,a,1700000000000", "line 3: .* another time unit"),
    ],
    ids=[
        "numeric_time_of_day",
        "invalid_time_of_day",
        "missing_date",
        "invalid_date",
        "mixed_units",
    ],
)
def test_fit_rejects_invalid_timestamp(rows, message):
    write_files({"log.csv": f"user,item,{rows}\n"})

    with pytest.raises(SpectralError, match=message):
        Recommender.fit("log.csv", "MostPop")


def test_missing_timestamp_in_frame_is_rejected_unless_filtered_or_ignored():
    frame = pd.DataFrame({"user": 1, "item": [1, 2], "date": pd.to_datetime(["2024-01-02", None])})

    with pytest.raises(SpectralError, match=r"row 2: .* is not a timestamp"):
        Recommender.fit(frame, "MostPop")
    assert Recommender.fit(frame, "MostPop", where="date IS NOT NULL").items == [1]
    assert Recommender.fit(frame, "MostPop", time=False).model.interactions.times is None


@pytest.mark.parametrize("cell", ["1.23E+10", "1.2E+08", "1.23e+10", "9007199254740992.0"])
def test_rounded_id_in_text_is_rejected(cell):
    with pytest.raises(SpectralError, match=r"line 2: .* is not a valid ID.*column item"):
        read_text(f"user,item\n1,{cell}\n")


@pytest.mark.parametrize(
    ("cell", "expected"), [("1e+05", "100000"), ("1.2345678901E+10", "12345678901"), ("1E5", "1E5")]
)
def test_exact_id_in_float_notation_is_accepted(cell, expected):
    assert read_text(f"user,item\n1,{cell}\n")["item"].tolist() == [expected]


@pytest.mark.parametrize(("dtype", "first_id"), [("float64", 2**53), ("float32", 2**24)])
def test_float_ids_beyond_precision_are_rejected(dtype, first_id):
    frame = pd.DataFrame({"user": (first_id + np.arange(39)).astype(dtype), "item": "a"})
    frame.to_parquet("log.parquet")

    for source in (frame, "log.parquet"):
        with pytest.raises(SpectralError, match=r"float type has rounded it.*column user"):
            Recommender.fit(source, "MostPop")


def test_frame_ids_are_normalized_like_file_ids():
    frame = pd.DataFrame({"user": ["1", "1.0", " 1", "NA", "2"], "item": "a"})

    assert read_frame(frame[:3])["user"].tolist() == ["1"] * 3
    with pytest.raises(SpectralError, match="1 rows have no user"):
        read_frame(frame)


def test_two_numbers_in_val_interval_are_interval_for_rating_and_otherwise_ambiguous():
    frame = pd.DataFrame(
        {"user": 1, "item": range(2, 7), "rating": range(2, 7), "shop": range(2, 7)}
    )

    assert Recommender.fit(frame, "MostPop", val_interval={"rating": [3, 5]}).items == [3, 4, 5]
    assert Recommender.fit(frame, "MostPop", val_interval={"shop": ["3", "5"]}).items == [3, 5]
    with pytest.raises(SpectralError, match=r"\[3, 5\] for shop is ambiguous"):
        Recommender.fit(frame, "MostPop", val_interval={"shop": [3, 5]})


def test_id_sample_counts_omitted_ids():
    assert format_id_sample(range(12)).endswith("'8', '9' and 2 more")

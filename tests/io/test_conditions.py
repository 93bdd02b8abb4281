"""`where` selects the rows that the same pandas filter selects, in every format."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recbole_spectral import SpectralError
from tests.io.helpers import read_frame, read_text

# The user IDs are 2**53 and 2**53 + 1, which float64 cannot distinguish.
LOG = """user,item,InvoiceNo,note,code,event,date,shipped,country
9007199254740992,a,5001,,007, buy,25/01/2024,26/01/2024,Österreich
9007199254740993,b,5002,,7, return,13/03/2024,01/04/2024,Polen
"""
# Each `where` template, with the pandas filter that must select the same rows.
PANDAS_FILTERS = {
    "kind IN (0, 1, 2, 3, {value})": lambda frame, value: frame["kind"].isin([0, 1, 2, 3, value]),
    "kind NOT IN (5, 6, 7, 8, 9, {value})": lambda frame, value: (
        (frame["kind"] < 5) & (frame["kind"] != value)
    ),
    "price BETWEEN 0.1 AND {value}.5": lambda frame, value: frame["price"].between(
        0.1, value + 0.5
    ),
    "code = '0{value}'": lambda frame, value: frame["code"] == f"0{value}",
    "code = {value}": lambda frame, value: frame["code"].astype(int) == value,
    "kind LIKE '{value}%' OR price IS NULL": lambda frame, value: (
        frame["kind"].eq(value) | frame["price"].isna()
    ),
    "price > kind": lambda frame, value: frame["price"] > frame["kind"],
    "count(*) OVER (PARTITION BY code) > {value}": lambda frame, value: (
        frame.groupby("code")["code"].transform("size") > value
    ),
    "row_number() OVER (PARTITION BY kind ORDER BY user DESC) <= {value}": lambda frame, value: (
        frame.groupby("kind").cumcount(ascending=False) < value
    ),
}


def generate_frame(row_count, seed):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "user": np.arange(row_count),
            "item": "a",
            "kind": rng.integers(10, size=row_count),
            "price": rng.choice([np.nan, 0.1, 2.5, 4, 11], row_count),
            "code": rng.choice(["01", "1", "02", "3", "03"], row_count),
        }
    )


def assert_matches_pandas(source, frame, template, value):
    expected = frame["user"][PANDAS_FILTERS[template](frame, value)].tolist()

    selected = read_frame(source, where=template.format(value=value))

    assert selected["user"].astype(int).tolist() == expected


@pytest.mark.parametrize("template", PANDAS_FILTERS)
@settings(max_examples=2)
@given(seed=st.integers(0, 999), value=st.integers(1, 4))
def test_condition_matches_pandas_filter(template, seed, value):
    frame = generate_frame(20, seed)
    frame.to_csv("log.csv", index=False)
    frame.to_parquet("log.parquet")

    for source in ("log.csv", "log.parquet", frame):
        assert_matches_pandas(source, frame, template, value)


def test_condition_matches_pandas_filter_across_duckdb_row_groups():
    # DuckDB stores a table in row groups of 122,880 rows, which its threads scan in parallel. With
    # more than one row group, a query can return the rows in another order.
    frame = generate_frame(210_000, seed=0)
    frame.to_csv("log.csv", index=False)

    for template in PANDAS_FILTERS:
        if template.startswith(("kind IN", "row_number")):
            assert_matches_pandas("log.csv", frame, template, 4)


@pytest.mark.parametrize(
    ("condition", "expected_items"),
    [
        ("InvoiceNo NOT LIKE 'C%'", "ab"),
        ("note IS DISTINCT FROM 'x'", "ab"),
        ("user <> 9007199254740993", "a"),
        ("user % 2 = 1", "b"),
        ("code = '007'", "a"),
        ("code = '007' AND code > 5", "a"),
        ("length(code) = 3", "a"),
        ("code IN ['7', '8']", "b"),
        ("event <> 'return'", "a"),
        ("date >= '2024-02-01'", "b"),
        ("month(date) = 3", "b"),
        ("date::DATE = DATE '2024-01-25'", "a"),
        ("date LIKE '25/%'", "a"),
        ("shipped < '2024-02-01'", "a"),
        ("shipped > date + INTERVAL 2 DAY", "b"),
        ("country <> 'Österreich' -- comment", "b"),
    ],
)
def test_condition_decides_column_type(condition, expected_items):
    assert "".join(read_text(LOG, where=condition)["item"]) == expected_items


@pytest.mark.parametrize(
    ("condition", "expected_items"),
    [
        ("score = '5'", "a"),
        ("score = '5.0'", "a"),
        ("score IN ('10.0', '7')", "b"),
        ("score > '5'", "b"),
        ("score BETWEEN '6' AND '20'", "b"),
        ("score = Score", "a"),
        ("score > 6 AND Score < 3", "b"),
    ],
)
def test_quoted_number_selects_same_rows_of_text_and_frame(condition, expected_items):
    frame = pd.DataFrame({"user": 1, "item": ["a", "b"], "score": [5.0, 10.0], "Score": [5, 2]})

    assert "".join(read_frame(frame, where=condition)["item"]) == expected_items
    assert "".join(read_text(frame.to_csv(index=False), where=condition)["item"]) == expected_items


@pytest.mark.parametrize("units_per_second", [1, 1000])
def test_date_literal_is_compared_with_epoch_time(units_per_second):
    times = np.array([1_700_000_000, 1_710_000_000]) * units_per_second
    frame = pd.DataFrame({"user": 1, "item": ["a", "b"], "timestamp": times})

    assert read_frame(frame, where="timestamp >= '2024-01-01'")["item"].tolist() == ["b"]


@pytest.mark.parametrize(
    ("content", "condition", "message"),
    [
        (LOG.encode("cp1252"), "country <> 'Österreich'", "not utf-8 text .line 2, column country"),
        (LOG, "event > 0", "line 2: ' buy' is not a valid number .column event"),
        (LOG, "1), (2", "must be one expression"),
        (LOG, "true); SELECT (1", "must be one expression"),
        (LOG, "user IN (FROM read_csv('log.csv') SELECT 1)", "disabled"),
    ],
    ids=["encoding", "text_as_number", "two_expressions", "two_statements", "file_access"],
)
def test_invalid_condition_is_rejected(content, condition, message):
    with pytest.raises(SpectralError, match=message):
        read_text(content, where=condition)

"""All files of a source are read with one schema, whatever their format."""

import gzip
import json
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import duckdb
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recbole_spectral import SpectralError, convert
from recbole_spectral.io import relations, text_files
from tests.io.helpers import read_frame, read_text, write_files

ONE_ROW = pd.DataFrame({"user": [1], "item": ["a"]})
IDS = st.sampled_from(["1", "07", "a b", "Ü", 'x,"y', "9007199254740993"])
ROWS = st.lists(
    st.tuples(
        st.integers(1, 5), IDS, st.integers(1_600_000_000, 1_700_000_000), st.integers(0, 40)
    ),
    min_size=2,
    max_size=8,
)


@settings(max_examples=6)
@given(ROWS)
def test_every_format_has_same_interactions(rows):
    frame = pd.DataFrame(rows, columns=["user", "item", "time", "hours"])
    frame = frame.assign(time=pd.to_datetime(frame["time"], unit="s"), hours=frame["hours"] / 4)
    json_options = {"orient": "records", "lines": True, "date_format": "iso"}
    frame.to_csv("log.csv", index=False)
    frame.to_json("log.jsonl", **json_options)
    frame.to_parquet("log.parquet")
    shutil.rmtree("shards", ignore_errors=True)
    write_files({"shards/0.parquet": frame[:1]})
    frame[1:2].iloc[:, ::-1].to_csv("shards/1.csv.gz", sep=";")
    frame[2:].to_json("shards/2.jsonl", **json_options)
    expected = [[str(user), item, time, hours / 4] for user, item, time, hours in rows]

    for source in ("log.csv", "log.jsonl", "log.parquet", "shards", frame):
        log = read_frame(source, weight="hours").astype({"user": str})
        assert log.to_numpy().tolist() == expected


@pytest.mark.parametrize(
    ("files", "source", "expected_users"),
    [
        ({"d/a.parquet": ONE_ROW, "d/b.csv": "user,item\n2,b\n"}, "d", ["1", "2"]),
        ({"d/a.csv": "user,item\n1,a\n", "d/a.csv.1": "item,user\nb,2\n"}, "d", ["1", "2"]),
        ({"d/a.json.1": '{"user": 1, "item": 2}', "d/b.csv": "", "d/README.md": "x"}, "d", ["1"]),
        ({"user=3/d/a.parquet": ONE_ROW}, "user=3/d", ["1"]),
        ({"user=3/d/a.parquet": ONE_ROW}, "user=3/d/*.parquet", ["1"]),
        ({"user=3/d/a.parquet": ONE_ROW}, "user=3/d/a.parquet", ["1"]),
        ({"d/user=a%20b/a.parquet": ONE_ROW[["item"]]}, "d/*/*.parquet", ["a b"]),
        (
            {
                "d/a.parquet": pd.DataFrame({"user": [2**53, 2**53 + 1], "item": "a"}),
                "d/b.parquet": ONE_ROW.astype({"user": float}),
            },
            "d",
            ["9007199254740992", "9007199254740993", "1"],
        ),
    ],
    ids=[
        "mixed_formats",
        "rotated_file",
        "skipped_files",
        "partition_above_directory",
        "partition_above_glob",
        "partition_above_file",
        "escaped_partition",
        "mixed_id_types",
    ],
)
def test_all_rows_of_all_files_are_read(files, source, expected_users):
    write_files(files)

    assert read_frame(source)["user"].tolist() == expected_users


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (ONE_ROW, ONE_ROW.rename(columns={"user": "user_id"})),
        (ONE_ROW, ONE_ROW.assign(timestamp=5)),
        (ONE_ROW.assign(timestamp=5), ONE_ROW),
        (ONE_ROW.assign(user="001"), ONE_ROW),
        (ONE_ROW.assign(time=1_700_000_000), ONE_ROW.assign(time=1_700_000_060_000)),
        (ONE_ROW.assign(date=45_000), ONE_ROW.assign(date=1_700_000_000)),
        (ONE_ROW.assign(date="13/01/2024"), ONE_ROW.assign(date="01/13/2024")),
    ],
    ids=["label", "extra_time", "no_time", "padding", "unit", "days", "date_order"],
)
def test_error_for_conflicting_files_names_both(first, second):
    write_files({"d/a.parquet": first, "d/b.parquet": second})

    with pytest.raises(SpectralError) as error:
        read_frame("d")

    assert "b.parquet" in str(error.value)
    assert "a.parquet" in str(error.value)


def test_error_for_zero_padding_names_file_with_conflicting_id():
    users_by_file = {"d/a.csv": "002", "d/b.csv": "001", "d/c.csv": "003", "d/d.csv": "1"}
    write_files({name: f"user,item\n{user},a\n" for name, user in users_by_file.items()})

    with pytest.raises(SpectralError, match=r"d\.csv has the ID '1', but \S*b\.csv has '001'"):
        read_frame("d")


def test_date_order_is_resolved_over_all_files():
    files = {"d/a.csv": "02/03/2024", "d/b.csv": "13/03/2024"}
    write_files({name: f"user,item,date\n1,a,{date}\n" for name, date in files.items()})

    assert np.diff(read_frame("d")["time"]) == [11 * 86_400]


@pytest.mark.parametrize(
    ("test_row", "message"),
    [("01,a,1700000000", "'01', but train.csv has '1'"), ("1,b,1700000000000", "same time unit")],
    ids=["zero_padding", "time_unit"],
)
def test_convert_validates_later_split_against_first(test_row, message):
    header = "user,item,time\n"
    write_files({"train.csv": f"{header}1,a,1600000000\n", "test.csv": f"{header}{test_row}\n"})

    with pytest.raises(SpectralError, match=message):
        convert(["train.csv", "test.csv"], "log")


@pytest.mark.parametrize("header", ["item,user", "user_id,item_id", "\ufeffItem,User"])
def test_second_different_header_is_rejected(header):
    with pytest.raises(SpectralError, match=r"line 3: .* second header"):
        read_text(f"user,item\n1,a\n{header}\nb,2\n", where="user <> 'item'")


def test_json_key_after_many_objects_is_found():
    objects = [{"user": 1, "item": 1}] * 10_001 + [{"user": 2, "item": 1, "timestamp": 5}]
    Path("log.jsonl").write_text("\n".join(map(json.dumps, objects)))

    assert read_frame("log.jsonl", where="timestamp > 0")["time"].tolist() == [5]


def test_json_array_has_no_line_limit():
    padding = "x" * (text_files.MAX_LINE_LENGTH // 100)
    Path("log.json").write_text(json.dumps([{"user": 1, "item": 1, "text": padding}] * 101))

    assert len(read_frame("log.json")) == 101


def test_many_files_use_one_connection():
    write_files({f"d/{index:03}.csv": f"user,item\n{index + 1},a\n" for index in range(20)})

    with mock.patch.object(duckdb, "connect", wraps=duckdb.connect) as connect:
        frame = read_frame("d")

    assert len(frame) == 20
    assert connect.call_count == 1


@pytest.mark.parametrize(
    ("name", "compress"), [("log.csv", bytes), ("log.csv.gz", gzip.compress)], ids=["csv", "gzip"]
)
def test_text_is_streamed_in_chunks(monkeypatch, name, compress):
    write_files({name: compress(b"user,item\n" + b"1,a\n" * 1000 + b"1,a,b\n")})
    chunk_sizes = []
    build_query = relations._build_csv_query

    def record_chunk_size(path, *args, **kwargs):
        chunk_sizes.append(path.stat().st_size)
        return build_query(path, *args, **kwargs)

    monkeypatch.setattr(text_files, "CHUNK_SIZE", 1000)
    monkeypatch.setattr(relations, "_build_csv_query", record_chunk_size)

    with pytest.raises(SpectralError, match="line 1002: more cells"):
        read_frame(name)

    assert len(chunk_sizes) >= 4
    assert max(chunk_sizes) < 1010


def test_json_that_does_not_fit_temporary_directory_is_rejected(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    Path("log.jsonl").write_text('{"user": 1, "item": 1}')

    with pytest.raises(SpectralError, match=r"log\.jsonl does not fit in the temporary directory"):
        read_frame("log.jsonl")


def test_log_that_does_not_fit_memory_is_rejected(monkeypatch):
    monkeypatch.setattr("recbole_spectral.io.table._BYTES_PER_ROW", 2**60)

    with pytest.raises(SpectralError, match=r"log\.csv is too large"):
        read_text("user,item\n1,a\n")

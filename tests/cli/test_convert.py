"""The `convert` command: input formats, errors and the files that it writes."""

import errno
import os
import re
import shlex
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from recbole_spectral import Recommender, SpectralError
from recbole_spectral.io import text_files
from recbole_spectral.io.logs import read_log
from recbole_spectral.io.schema import LogRequest
from tests.datasets import INTER_HEADER, generate_pairs

EXPECTED_INTER_FILE = (
    f"{INTER_HEADER}\trating:float\ttimestamp:float\n"
    "1\ta07\t4.5\t1700000001\n2\tNA\t3\t1700000050\n"
)


def read_inter_file(name="log"):
    return Path(f"dataset/{name.partition('.')[0]}/{name}.inter").read_text()


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        ("userId,movieId,rating,timestamp\n1,a07,4.5,1700000001\n2,NA,3,1700000050\n", ""),
        ("1::a07::4.5::1700000001\n2::NA::3::1700000050\n", ""),
        ("a07 1 4.5 1700000001\nNA 2 3 1700000050\n", "--user 2 --item 1 --rating 3 --time 4"),
        (
            "Shop export\n\nwhen;Who;what;stars\n2023-11-14 22:13:21;1;a07;4,5\n"
            "2023-11-14T23:14:10+01:00;2;NA;3\n",
            "--user who --item what --time when",
        ),
        (
            "who,what,x,y\n1,a07,4.5,1700000001\n2,NA,3,1700000050\n",
            "--user 1 --item 2 --rating 3 --time 4",
        ),
        (
            "user,item,rating,time,,\n1.0,a07,4.5,1700000001,,sum\nNA,x,1,0\n2,NA,3,1700000050,,\n",
            "",
        ),
        ("user,item,stars,date\n1,a07,4.5,45244.925938\n2,NA,3,45244.926505\n", ""),
        ("user,item,stars,date\n1,a07,4.5,11/14/2023 22:13:21\n2,NA,3,11/14/2023 22:14:10\n", ""),
        ("user,item,stars,date\n1,a07,4.5,14 Nov 2023 22:13:21\n2,NA,3,14 Nov 2023 22:14:10\n", ""),
        (
            'user,item,rating,date,text\n1,a07,4.5,14/11/2023 22:13:21,"a,\nb"\n'
            "2,NA,3,14/11/2023 22:14:10,\n",
            "--time_format '%d/%m/%Y %H:%M:%S'",
        ),
    ],
    ids=[
        "header",
        "movielens",
        "positional",
        "title_line",
        "positions_with_header",
        "missing_id",
        "spreadsheet_days",
        "month_first",
        "month_name",
        "explicit_format",
    ],
)
def test_text_layouts_convert_to_same_file(run_cli, content, flags):
    Path("log.csv").write_text(content)

    status, _, errors = run_cli("convert", "log.csv", *shlex.split(flags))

    assert status == 0, errors
    assert read_inter_file() == EXPECTED_INTER_FILE


def test_report_lists_counts_dropped_rows_and_unused_columns(run_cli):
    times = pd.to_datetime([1700000001, 0, 1700000050], unit="s")
    columns = {
        "user": [1, None, 2],
        "item": ["a07", "x", "NA"],
        "rating": [4.5, 1, 3],
        "time": times,
    }
    pd.DataFrame(columns | {"shop": "s"}).to_parquet("log.parquet")

    _, output, _ = run_cli("convert", "log.parquet")

    assert read_inter_file() == EXPECTED_INTER_FILE
    assert "2 rows, 2 users" in output
    assert "dropped 1 rows that lack an id, the first on row 2" in output
    assert "shop" in output


def test_lightgcn_files_convert_to_dataset_that_suggested_command_runs(run_cli):
    pairs = pd.DataFrame(generate_pairs(100, 100), columns=["user", "item"])
    items_by_user = pairs.replace(r"\D", "", regex=True).groupby("user")["item"].agg(list)
    lines = [f"{user} {' '.join(items[2:])}\n" for user, items in items_by_user.items()]
    Path("train.txt").write_text("".join(lines))
    Path("test.txt").write_text("0 5 6 \n1\n\n2 5\n")

    _, output, _ = run_cli("convert", "test.txt", "train.txt", "--dataset", "my set")
    status, _, _ = run_cli(*shlex.split(output.rpartition("next: recbole-spectral")[2]))

    assert read_inter_file("my set.test") == f"{INTER_HEADER}\n0\t5\n0\t6\n2\t5\n"
    assert "the first on line 2" in output
    assert status == 0


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("a,b\n1,2\n", "", "--user and --item"),
        ("user,item\n1,2\n", "--rating score", "no column score"),
        (
            "user,item,date\n1,2,01/02/2024\n",
            "",
            "line 2: '01/02/2024' may have the day or the month first",
        ),
        ("user,item,date\n1,2,2024-01-02\n\n1,3,soon\n", "", "line 4: 'soon' is not a date"),
        (
            "user,item\n1,2\n2,1.23457E+12\n",
            "",
            "line 3: '1.23457E+12' is not a valid ID: a spreadsheet",
        ),
        ("5 1 4\n6 2 3\n", "", "--user 1 --item 2, or with --item_lists"),
        ('user,title,item\n1,"a\nb",2\n1,Up, down,2\n', "", "line 4: more cells"),
        ("user,item\n1,2\n", "--where price>0", "an SQL expression on the columns user, item"),
        ("user,item\n1,2\n", "--where item>2", "1 do not meet item>2"),
        ("user,item\n1,2\n", "--sheet a", "sheet does not apply"),
        ("user,item\n1,[PAD]\n", "", "line 2"),
        ("1 7 5\n1 8 3\n", "", "--item_lists"),
        ("user,item\n", "", "no row"),
        ("", "", "empty"),
        ("user,item\n1,2\n", "--dataset ../up", "not a path"),
    ],
    ids=[
        "unknown_labels",
        "missing_column",
        "ambiguous_date",
        "invalid_date",
        "rounded_id",
        "ambiguous_layout",
        "long_row",
        "invalid_where",
        "no_matching_row",
        "sheet_for_csv",
        "padding_token",
        "repeated_user",
        "only_header",
        "empty_file",
        "dataset_path",
    ],
)
def test_invalid_input_is_rejected_without_output(run_cli, content, flags, message):
    Path("log.csv").write_text(content)

    status, _, errors = run_cli("convert", "log.csv", *flags.split())

    assert status == 1
    assert message in errors
    assert not Path("dataset").exists()


def test_existing_file_is_replaced_only_with_overwrite(run_cli):
    Path("log.csv").write_text("user,item\n1,2\n")
    run_cli("convert", "log.csv")
    Path("log.csv").write_text("user,item\n3,4\n")

    assert "--overwrite" in run_cli("convert", "log.csv")[2]
    assert read_inter_file().endswith("1\t2\n")

    run_cli("convert", "log.csv", "--overwrite")
    assert read_inter_file().endswith("3\t4\n")


def test_failed_write_leaves_all_splits_unchanged(run_cli, monkeypatch):
    def convert_splits(row):
        for split in ("train", "test"):
            Path(f"{split}.csv").write_text(f"user,item\n{row}\n")
        return run_cli("convert", "train.csv", "test.csv", "--dataset", "log", "--overwrite")

    convert_splits("1,2")
    contents = {path: path.read_text() for path in Path("dataset/log").iterdir()}
    fsync_results = [None, OSError(errno.ENOSPC, "No space left")]
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=fsync_results))

    _, _, errors = convert_splits("3,4")

    assert "log.test.inter: No space left" in errors
    assert {path: path.read_text() for path in Path("dataset/log").iterdir()} == contents
    assert read_inter_file("log.train") == read_inter_file("log.test") == f"{INTER_HEADER}\n1\t2\n"


FRAME = pd.DataFrame({
    "UserID": [1, 2],
    "item": ["a07", "NA"],
    "it's \"odd\"; --": [{"a": 1}, 'two\nlines, "quoted"'],
    "rating": [4.5, 3],
    "time": pd.to_datetime([1700000001, 1700000050], unit="s"),
})  # fmt: skip
TEXT_FRAME = FRAME.astype({FRAME.columns[2]: str})
JSON_OPTIONS = {"orient": "records", "date_format": "iso"}


def write_csv(path):
    FRAME.to_csv(path)


def write_json_lines(path):
    FRAME.to_json(path, lines=True, **JSON_OPTIONS)


def write_csv_with_invalid_bytes(path):
    Path(path).write_bytes(TEXT_FRAME.to_csv().encode().replace(b"two", b"\xe9\0"))


def write_shards(write_frame, suffix):
    """Write one file per row into the directory `log`, as Spark does."""
    Path("log").mkdir()
    Path("log/_SUCCESS").touch()
    for row in range(len(TEXT_FRAME)):
        write_frame(TEXT_FRAME[row : row + 1], f"log/part-{row}{suffix}")


@pytest.mark.parametrize(
    ("source", "write_source"),
    [
        pytest.param("log.csv", write_csv, id="csv"),
        pytest.param("log.csv.gz", write_csv, id="gzip"),
        pytest.param("log.csv.zip", write_csv, id="zip"),
        pytest.param("log.csv.bz2", write_csv, id="bzip2"),
        pytest.param("log.csv.xz", write_csv, id="xz"),
        pytest.param("log.tsv.gz", lambda path: FRAME.to_csv(path, sep="\t"), id="tsv"),
        pytest.param("log.csv", write_csv_with_invalid_bytes, id="invalid_bytes_in_unused_column"),
        pytest.param("log.jsonl", write_json_lines, id="json_lines"),
        pytest.param("log.json.gz", write_json_lines, id="compressed_json_lines"),
        pytest.param(
            "log.json", lambda path: FRAME.to_json(path, indent=2, **JSON_OPTIONS), id="json_array"
        ),
        pytest.param("log.xlsx", lambda path: TEXT_FRAME.to_excel(path, startrow=2), id="excel"),
        pytest.param(
            "log",
            lambda path: TEXT_FRAME.to_parquet(path, partition_cols=["UserID"]),
            id="partitioned_parquet",
        ),
        pytest.param("log", lambda _: write_shards(pd.DataFrame.to_csv, ".csv.gz"), id="directory"),
        pytest.param(
            "log/part-*.parquet",
            lambda _: write_shards(pd.DataFrame.to_parquet, ".parquet"),
            id="glob",
        ),
    ],
)
def test_every_format_has_same_rows_in_convert_fit_and_recommend(run_cli, source, write_source):
    write_source(source)

    status, _, errors = run_cli("convert", source)
    recommender = Recommender.fit(source, "MostPop")
    recommender.save("model.pth")
    _, recommendations, _ = run_cli("recommend", "model.pth", "--histories", source)

    assert status == 0, errors
    assert read_inter_file() == EXPECTED_INTER_FILE
    assert recommender.users == ["1", "2"]
    assert recommender.items == ["a07", "NA"]
    assert list(recommender.model.interactions.times) == [1700000001, 1700000050]
    assert recommendations.splitlines()[1].startswith("1,NA,")


@pytest.mark.parametrize(
    ("name", "write_file"),
    [
        pytest.param("log.csv.gz", TEXT_FRAME.to_csv, id="gzip"),
        pytest.param("log.zip", TEXT_FRAME.to_csv, id="zip"),
        pytest.param("log.parquet", TEXT_FRAME.to_parquet, id="parquet"),
        pytest.param("log.jsonl", write_json_lines, id="json_lines"),
        pytest.param("log.xlsx", TEXT_FRAME.to_excel, id="excel"),
    ],
)
def test_truncated_file_is_named_in_one_line_error(run_cli, name, write_file):
    write_file(name)
    Path(name).write_bytes(Path(name).read_bytes()[:-25])

    status, _, errors = run_cli("convert", name)

    assert status == 1
    assert errors.count("\n") == 1
    assert errors.split()[1] == name


def test_workbook_with_two_sheets_requires_sheet(run_cli):
    with pd.ExcelWriter("log.xlsx") as workbook:
        TEXT_FRAME[:1].to_excel(workbook, sheet_name="2022")
        TEXT_FRAME.to_excel(workbook, sheet_name="2023")

    assert "['2022', '2023']: select one with --sheet" in run_cli("convert", "log.xlsx")[2]

    run_cli("convert", "log.xlsx", "--sheet", 2023)
    assert read_inter_file() == EXPECTED_INTER_FILE


def test_where_filters_by_number_date_and_text_and_reports_dropped_rows(run_cli):
    rows = [
        "C1;u;a;1;2024-01-05",
        "2;u;b;-1;2024-01-05",
        "3;u;c;10;2024-01-05",
        "4;;d;2;2024-01-05",
        "5;u;e;2,5;2024-01-05",
        "6;u;[PAD];;2024-01-05",
        "7;u;g;3;2024-11-05",
    ]
    Path("log.csv").write_text("\n".join(["No;user;item;Unit Count;day", *rows]))
    where = """"Unit Count" > 0 AND no NOT LIKE 'C%' AND month(day) = 1"""

    _, output, _ = run_cli("convert", "log.csv", "--where", where, "--weight", "unit count")

    assert read_inter_file() == f"{INTER_HEADER}\tweight:float\nu\tc\t10\nu\te\t2.5\n"
    assert f"dropped 4 rows that do not meet {where}, the first on line 2" in output
    assert "dropped 1 rows that lack an id, the first on line 5" in output


def read_pairs_in_small_chunks(path):
    with mock.patch.object(text_files, "CHUNK_SIZE", 25):
        return read_log(path, LogRequest()).frame.to_numpy().tolist()


@given(st.lists(st.tuples(*[st.text('ab ,"\n\t;', max_size=5)] * 2), min_size=1, max_size=9))
@example([("", ",\n,,")])
@example([("", ",\n,,"), ('"', "")])
def test_valid_csv_is_read_exactly_or_rejected_as_ambiguous(texts):
    rows = [(first, f"u{row}", second, f"i{row}") for row, (first, second) in enumerate(texts)]
    expected = [[user, item] for _, user, _, item in rows]
    frame = pd.DataFrame(rows, columns=["a", "user", "b", "item"])
    frame.to_csv("log.csv", index=False)
    row_texts = [",".join(row) for row in rows]
    # A row is ambiguous if two of its lines have the 3 commas of a complete row: its quotes may
    # enclose one multiline field, or be stray characters in separate rows.
    is_ambiguous = [
        sum(line.count(",") >= 3 for line in text.split("\n")) >= 2 for text in row_texts
    ]
    # An escaped quote, or an unambiguous multiline field, shows that the writer quotes fields.
    has_evidence = any(
        re.fullmatch(r'[^\n]*"[^\n]*', field) or ("\n" in field and not is_row_ambiguous)
        for row, is_row_ambiguous in zip(rows, is_ambiguous, strict=True)
        for field in row
    )

    if any(is_ambiguous) and not has_evidence:
        # Line numbers start at 1, and the header is line 1.
        line_number = 2 + sum(
            text.count("\n") + 1 for text in row_texts[: is_ambiguous.index(True)]
        )
        with pytest.raises(SpectralError, match=f"line {line_number}: a quote may start"):
            read_pairs_in_small_chunks("log.csv")
        body = frame.to_csv(index=False, header=False)
        Path("log.csv").write_text(f'"a","user","b","item"\n{body}')

    assert read_pairs_in_small_chunks("log.csv") == expected

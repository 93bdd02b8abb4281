"""The commands `recommend`, `similar` and `export`."""

import io
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from recbole_spectral import Recommender
from recbole_spectral.serving import batch_requests
from tests.datasets import generate_pairs


@pytest.fixture(scope="module")
def fitted_recommender():
    return Recommender.fit(pd.DataFrame(generate_pairs(), columns=["user", "item"]), rank=5)


@pytest.fixture
def recommender(fitted_recommender, monkeypatch):
    """The model in model.pth. Commands split its users into several shards."""
    monkeypatch.setattr(batch_requests, "_MAX_ROWS_PER_SHARD", 70)
    fitted_recommender.save("model.pth")
    return fitted_recommender


@pytest.fixture
def run_recommend(run_cli):
    return partial(run_cli, "recommend", "model.pth")


def save_mostpop(pairs):
    Recommender.fit(pd.DataFrame(pairs, columns=["user", "item"]), "MostPop").save("model.pth")


def parse_stdout(result):
    return pd.read_csv(io.StringIO(result.stdout))


def assert_equal_values(frame, expected):
    pd.testing.assert_frame_equal(frame, expected, check_dtype=False)


@pytest.mark.parametrize(
    ("suffix", "read_frame"),
    [
        ("csv", pd.read_csv),
        ("parquet", pd.read_parquet),
        ("jsonl", partial(pd.read_json, lines=True)),
    ],
    ids=["csv", "parquet", "jsonl"],
)
def test_output_file_contains_all_users(run_recommend, recommender, suffix, read_frame):
    assert run_recommend("--all", "--output", f"result.{suffix}").status == 0

    assert_equal_values(read_frame(f"result.{suffix}"), recommender.recommend(recommender.users))


@pytest.mark.parametrize(
    "content",
    [
        pytest.param("u3\nu1\n", id="lines"),
        pytest.param("\ufeffUser ID\r\n\r\n u3 \r\nu1", id="bom_and_header"),
        pytest.param("Export\nname;user_id:token\nx;u3\ny;u1\nz;u3\n", id="table_with_preamble"),
    ],
)
def test_users_file_selects_users(run_recommend, recommender, content):
    Path("users.txt").write_text(content)

    result = run_recommend("--users_file", "users.txt", "-k", 3, "--beta_tilde", 0)

    expected = recommender.recommend(["u3", "u1"], k=3, beta_tilde=0)
    assert_equal_values(parse_stdout(result), expected)


def test_histories_file_matches_recommend_for(run_recommend, recommender):
    Path("new.csv").write_text("user,item\n=a,i1\nb,i2\n=a,i7\n=a,absent\n")

    result = run_recommend("--histories", "new.csv", "--deny", "i0")

    expected = recommender.recommend_for({"'=a": ["i1", "i7"], "b": ["i2"]}, deny="i0")
    assert_equal_values(parse_stdout(result), expected)
    assert "1 unknown items" in result.stderr


def test_terminal_output_is_table_with_sanitized_titles(run_recommend, recommender, monkeypatch):
    item = recommender.recommend("u1")["item_id"][0]
    Path("a.item").write_text(f"item_id:token\tmovie_title:token_seq\n{item}\tToy \x1b[2JStory\n")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)

    lines = run_recommend("--users", "u1", "--items", "a.item").stdout.splitlines()

    assert lines[0].split() == ["user_id", "item_id", "rank", "score", "title"]
    assert lines[2].endswith("Toy  [2JStory")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        pytest.param(f"--users {'u1 ' * 20} nobody", "unknown users: 'nobody'", id="late_shard"),
        pytest.param("--users nobody --output old.csv", "unknown users", id="unknown_user"),
        pytest.param("--all -k 0 --output old.csv", "k must be an integer of at least 1", id="k"),
        pytest.param("--all --output a.xlsx", "must end in", id="suffix"),
        pytest.param(
            "--users_file old.csv --output old.csv",
            "an input of this command",
            id="input_as_output",
        ),
        pytest.param("--users_file absent.txt", "absent.txt", id="missing_file"),
        pytest.param("", "is required", id="no_users"),
    ],
)
@pytest.mark.usefixtures("recommender")
def test_failed_command_writes_nothing(run_recommend, arguments, message):
    old_output = "user_id,item_id,rank,score\n"
    Path("old.csv").write_text(old_output)

    result = run_recommend(*arguments.split())

    assert result.status == 1
    assert result.stdout == ""
    assert message in result.stderr
    assert Path("old.csv").read_text() == old_output
    assert {path.name for path in Path().iterdir()} == {"model.pth", "old.csv"}


def test_export_applies_beta_tilde(run_cli, recommender):
    assert run_cli("export", "model.pth", "--beta_tilde", 0.1).status == 0

    arrays = np.load("model.npz")
    scores = arrays["item_vectors"] @ arrays["user_vectors"][0]
    top = recommender.recommend(arrays["user_ids"][0], k=1, exclude_known=False, beta_tilde=0.1)
    assert scores.max() == pytest.approx(top["score"][0])


@pytest.mark.parametrize(
    ("model_suffix", "file_suffix"),
    [("", ".0"), (".0", "")],
    ids=["decimal_in_files", "decimal_in_model"],
)
def test_integer_id_equals_decimal_spelling(run_recommend, model_suffix, file_suffix):
    pairs = [("a", 1), ("b", 2), ("c", 2), ("b", 3)]
    save_mostpop([(user, f"{item}{model_suffix}") for user, item in pairs])
    Path("deny.txt").write_text(f"2{file_suffix}")
    Path("items.csv").write_text(f"item_id,title\n3{file_suffix},Heat\n")

    result = run_recommend("--users", "a", "--deny_file", "deny.txt", "--items", "items.csv")

    assert parse_stdout(result)["title"].tolist() == ["Heat"]


@pytest.mark.parametrize(
    "content",
    [
        pytest.param("id,name\ni5,Heat\ni0,Up\n", id="table"),
        pytest.param("i5; i0\n", id="single_line"),
        pytest.param('i5,,\n"i0",,\n', id="empty_cells"),
        pytest.param("Recalled\ni5\ni0\n", id="unknown_header"),
        pytest.param("i5\ni0\nitem\nabsent\n", id="unknown_items"),
    ],
)
@pytest.mark.usefixtures("recommender")
def test_allow_file_restricts_items(run_recommend, content):
    Path("ids.txt").write_text(content)

    result = run_recommend("--users", "u1", "--keep_known", "--allow_file", "ids.txt")

    assert set(parse_stdout(result)["item_id"]) == {"i5", "i0"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param("code,why\ni5,broken\ni0,broken\n", "line 2", id="no_id_column"),
        pytest.param(",0\n0,i5\n1,i0\n", "line 2", id="pandas_index"),
        pytest.param("\n", "contains no item ID", id="empty"),
        pytest.param("x5\nx0\n", "contains no item ID of the model", id="only_unknown_items"),
    ],
)
@pytest.mark.usefixtures("recommender")
def test_invalid_allow_file_is_rejected(run_recommend, content, message):
    Path("ids.txt").write_text(content)

    result = run_recommend("--users", "u1", "--keep_known", "--allow_file", "ids.txt")

    assert result.status == 1
    assert message in result.stderr


def test_formula_escape_is_reported_and_removed_on_reading(run_recommend):
    save_mostpop([("a", "x"), ("b", "-y"), ("c", "-y"), ("b", "'-y"), ("b", "z")])

    result = run_recommend("--users", "a", "-k", 1, "-o", "top.csv")
    run_recommend("--users", "a", "--deny_file", "top.csv", "-o", "remaining.jsonl")

    assert "1 cells got a leading apostrophe" in result.stderr
    assert list(pd.read_json("remaining.jsonl", lines=True)["item_id"]) == ["'-y", "z"]


@pytest.mark.usefixtures("recommender")
def test_hint_for_unknown_columns_names_working_flags(run_recommend):
    Path("log.csv").write_text("a,b\nx,y\n")

    failure = run_recommend("--histories", "log.csv", "--state", "info")
    retry = run_recommend("--histories", "log.csv", "--user=1", "--item=2", "--on_unknown=popular")

    assert "--user and --item" in failure.stderr
    assert retry.status == 0


@pytest.mark.usefixtures("recommender")
def test_unknown_encoding_is_reported_in_one_line(run_recommend):
    Path("users.csv").write_text("a,b\nx,y\n")

    result = run_recommend("--users_file", "users.csv", "--encoding", "klingon")

    assert result.stderr == "error: encoding must be the name of a Python codec, got 'klingon'\n"


def test_deny_pairs_combine_with_deny(run_recommend, recommender):
    top_items = list(recommender.recommend("u1")["item_id"])
    Path("pairs.csv").write_text(f"user,item\nu1,{top_items[0]}\n")

    result = run_recommend(
        "--users", "u1", "u2", "--deny-pairs", "pairs.csv", "--deny", top_items[1]
    )

    expected = recommender.recommend(["u1", "u2"], deny={"u1": top_items[:2], "u2": top_items[1]})
    assert_equal_values(parse_stdout(result), expected)


def test_similar_matches_similar_items(run_cli, recommender):
    result = run_cli("similar", "model.pth", "--all")

    assert_equal_values(parse_stdout(result), recommender.similar_items())


@pytest.mark.usefixtures("recommender")
def test_similar_rejects_unknown_item(run_cli):
    assert "no training row: 'x'" in run_cli("similar", "model.pth", "--to", "i1", "x").stderr

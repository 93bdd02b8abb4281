"""Atomic files with varied layouts are read exactly, or rejected with a message."""

import csv
import io
from pathlib import Path

import pytest
import recbole
from hypothesis import given
from hypothesis import strategies as st
from recbole.config import Config
from recbole.data import create_dataset

from recbole_spectral import SpectralError, run
from tests.datasets import (
    INTER_HEADER,
    TIMESTAMP_SETTINGS,
    generate_pairs,
    list_raw_pairs,
    write_dataset,
)
from tests.io.helpers import write_files
from tests.model_helpers import build_model

HEADER = "user_id:token\titem_id:token\trating:float\n"
ROWS = [("007", "a b", 4.5), ("7", "ü", 3.0), ("007", "ü", 1.0), ("x", "10", 5.0)]
BODY = "".join(f"{user}\t{item}\t{rating}\n" for user, item, rating in ROWS)
CLEAN_TEXT = HEADER + BODY
parametrize_splits = pytest.mark.parametrize(
    "splits", [None, ["train", "test"]], ids=["one_file", "presplit"]
)


def read_rows(content, splits=None, **overrides):
    """Load `content` as one atomic file or as each of `splits`; return the first file's rows."""
    encoded = content if isinstance(content, bytes) else content.encode()
    write_files({f"dataset/d/{stem}.inter": encoded for stem in ("d", "d.train", "d.test")})
    columns = {"inter": ["user_id", "item_id", "rating"]}
    settings = {"load_col": columns, "benchmark_filename": splits} | overrides
    dataset = create_dataset(Config("BPR", "d", config_dict=settings))
    frame = dataset.inter_feat[: len(dataset) // (2 if splits else 1)]
    ids = (dataset.id2token(field, frame[field]).tolist() for field in ("user_id", "item_id"))
    return list(zip(*ids, frame["rating"], strict=True))


def format_csv(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows([HEADER.split(), *rows])
    return file.getvalue()


@parametrize_splits
@pytest.mark.parametrize(
    "text",
    [
        CLEAN_TEXT,
        CLEAN_TEXT.rstrip(),
        "\ufeff" + CLEAN_TEXT.replace("\n", "\r\n"),
        CLEAN_TEXT.replace("\n", "\r"),
        "\n \n" + CLEAN_TEXT.replace("\n", "\n\n\t\t\n"),
        'Export: "ratings, all\n\n' + CLEAN_TEXT,
        HEADER + BODY.replace("x\t", "\ufeff" + HEADER.upper() + "x\t"),
        CLEAN_TEXT.replace("\t", ","),
        CLEAN_TEXT.replace("\t", " , "),
        CLEAN_TEXT.replace("\t", ";").replace(".", ","),
        CLEAN_TEXT.replace("\t", "|"),
        CLEAN_TEXT.replace("\t", "::"),
        "user_id\titem_id\trating\n" + BODY,
        "User ID\titemId\tRating\n" + BODY,
        HEADER.upper() + BODY,
        HEADER + BODY.replace("\n", "\t\n"),
        CLEAN_TEXT.replace("\n", "\t\t \n"),
        "".join(f"\t{line}\n" for line in CLEAN_TEXT.splitlines()),
        format_csv(ROWS, quoting=csv.QUOTE_ALL),
        "rating:float,note,item_id:token,user_id:token\n"
        + "".join(f'{rating},"two,\nlines",{item},{user}\n' for user, item, rating in ROWS),
    ],
    ids=[
        "clean",
        "no_final_newline",
        "bom_and_crlf",
        "carriage_returns",
        "blank_lines",
        "title_line",
        "repeated_header",
        "commas",
        "padded_commas",
        "decimal_commas",
        "pipes",
        "double_colons",
        "untyped_labels",
        "spaced_and_camel_case_labels",
        "upper_case_labels",
        "trailing_separator",
        "trailing_blank_cells",
        "leading_separator",
        "all_quoted",
        "multiline_field",
    ],
)
def test_layout_variant_has_same_rows_as_clean_file(text, splits):
    assert read_rows(text, splits) == ROWS


@parametrize_splits
@pytest.mark.parametrize("separator", ["\t", ","], ids=["tab", "comma"])
def test_ids_with_stray_quotes_or_missing_value_text_are_preserved(splits, separator):
    ids = ["NA", "null", "None", "nan", "N/A", '"12 inch', '7"', 'a "b" c', '"x" y', '"', "#1"]
    rows = [(f"u{index}", item, 1.0) for index, item in enumerate(ids)]
    rows += [(user, "i", 2.0) for user in ids]
    text = HEADER + "".join(f"{user}\t{item}\t{rating}\n" for user, item, rating in rows)

    assert read_rows(text.replace("\t", separator), splits) == rows


@parametrize_splits
@pytest.mark.parametrize(("row", "line_number"), [(0, 3), (2, 5)], ids=["first_row", "later_row"])
def test_extra_cells_are_ignored_with_warning(splits, row, line_number, caplog):
    lines = BODY.splitlines()
    lines[row] += "\textra"
    lines[3] += "\t\textra"

    assert read_rows("\n" + HEADER + "\n".join(lines), splits) == ROWS
    assert f"beyond the header's 3 in 2 rows, the first on line {line_number}" in caplog.text


@parametrize_splits
def test_rows_without_id_are_dropped_with_warning(splits, caplog):
    assert read_rows("title\n" + HEADER + "\n\ta\t1\n" + BODY + "u\n", splits) == ROWS
    assert "dropped 2 rows that lack an id, the first on line 4" in caplog.text


@parametrize_splits
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN_TEXT + "\nu\t[PAD]\t1\n", r"line 7: \[PAD\] is reserved"),
        (HEADER + "x" * 10_000_001, "line 2: longer than 10,000,000 characters"),
        (CLEAN_TEXT + "u\ti\tfive\n", "line 6: 'five' is not a valid number .column rating"),
        (CLEAN_TEXT + "u\ti\t1,234\n", "line 6: '1,234'"),
        (CLEAN_TEXT.encode("cp1252"), r"d.*\.inter is not utf-8 .*`encoding`"),
        (CLEAN_TEXT.encode("utf-16-le"), "`encoding`"),
        ("", "is empty"),
        (HEADER, "no interactions"),
        (BODY, "no header"),
        (HEADER + BODY.replace("\t", ","), "header's separator"),
        (CLEAN_TEXT.replace("rating:float", "rating:number"), "needs a type"),
        (CLEAN_TEXT.replace("rating:float", "item_id:token"), "two columns named item_id"),
    ],
    ids=[
        "padding_token",
        "long_line",
        "invalid_number",
        "ambiguous_comma",
        "cp1252",
        "utf_16",
        "empty",
        "only_header",
        "no_header",
        "mixed_separators",
        "unknown_type",
        "duplicate_label",
    ],
)
def test_invalid_file_is_rejected(content, message, splits):
    with pytest.raises(SpectralError, match=message):
        read_rows(content, splits)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_encoding_key_decodes_file(encoding):
    assert read_rows(CLEAN_TEXT.encode(encoding), encoding=encoding) == ROWS


IDS = st.text("ab1é ,;|:\"'#\\=-", min_size=1, max_size=6).filter(lambda text: text == text.strip())


@given(
    st.lists(st.tuples(IDS, IDS, st.floats(-1e9, 1e9)), min_size=1, max_size=8),
    st.sampled_from("\t,;|"),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_csv_writer_output_round_trips(rows, delimiter, line_ending, quoting):
    text = format_csv(rows, delimiter=delimiter, lineterminator=line_ending, quoting=quoting)

    assert read_rows(text) == rows


@pytest.mark.parametrize(
    "eval_args",
    [
        {"order": "TO"},
        {"order": "TO", "split": {"LS": "valid_and_test"}},
        pytest.param(
            {"order": "RO", "split": {"TS": [0.8, 0.1, 0.1]}},
            marks=pytest.mark.skipif(recbole.__version__ == "1.2.0", reason="it has no TS"),
        ),
    ],
    ids=["ratio_split", "leave_one_out", "time_split"],
)
def test_time_order_distinguishes_consecutive_seconds(eval_args):
    rows = [(user, second, 1_700_000_000 + second) for second in range(20, 0, -1) for user in "ab"]
    settings = write_dataset(rows, header=f"{INTER_HEADER}\ttimestamp:float") | TIMESTAMP_SETTINGS

    loaders = build_model("MostPop", eval_args=eval_args, **settings)[1]

    train, valid, test = (
        [int(item) for _, item in list_raw_pairs(loader.dataset)] for loader in loaders
    )
    assert max(train) < min(valid)
    assert max(valid) < min(test)


def test_time_order_rejects_missing_timestamp():
    settings = (
        write_dataset([("u", "a", 1), ("u", "b", "")], header=f"{INTER_HEADER}\ttimestamp")
        | TIMESTAMP_SETTINGS
    )

    with pytest.raises(SpectralError, match=r"timestamp in every row \(missing values: 1\)"):
        build_model("MostPop", eval_args={"order": "TO"}, **settings)


def test_missing_dataset_is_not_downloaded(monkeypatch):
    monkeypatch.setattr("recbole.data.dataset.Dataset._download", None)

    with pytest.raises(SpectralError, match=r"tried /.*dataset/ml-1m/ml-1m\.inter"):
        run("PSGE", "ml-1m")


def test_filter_that_would_drop_presplit_rows_is_rejected():
    pairs = generate_pairs()
    settings = write_dataset(pairs[1::2], pairs[::2])

    assert build_model("MostPop", user_inter_num_interval="[2,inf)", **settings)
    with pytest.raises(SpectralError, match="does not filter pre-split"):
        build_model("MostPop", user_inter_num_interval="[14,inf)", **settings)


def test_data_path_overrides_builtin_ml_100k():
    write_dataset(generate_pairs(), name="ml-100k")
    Path("dataset").rename("custom")

    # The generated dataset has 60 users, and `n_users` includes the padding index.
    assert build_model("MostPop", dataset="ml-100k", data_path="custom")[2].n_users == 61
    with pytest.raises(SpectralError, match="typo/ml-100k"):
        build_model("MostPop", dataset="ml-100k", data_path="typo")


@pytest.mark.parametrize("model", ["PSGE", "MostPop", "AdjNormSGL", "BPR"])
@pytest.mark.parametrize(
    ("splits", "expected_errors"),
    [
        ([[("u", item) for item in range(30)]], {"PSGE": "rank"}),
        ([generate_pairs() + [("all", f"i{item}") for item in range(50)]], {}),
        (
            [generate_pairs() + [("all", f"i{item}") for item in range(50)], [], [("u1", "i9")]],
            {"BPR": "every item"},
        ),
        ([generate_pairs(), [("u1", "new")], [("cold_user", "newer"), ("u2", "new")]], {}),
        (
            [[], generate_pairs()],
            dict.fromkeys(["PSGE", "MostPop", "AdjNormSGL", "BPR"], "no rows"),
        ),
    ],
    ids=["one_user", "all_items", "all_items_in_train", "unseen_in_train", "no_train"],
)
def test_degenerate_dataset_runs_or_raises_spectral_error(model, splits, expected_errors):
    model_settings = {"PSGE": {"rank": 3}, "MostPop": {}}.get(model, {"epochs": 1})
    settings = write_dataset(*splits) | model_settings

    if model in expected_errors:
        with pytest.raises(SpectralError, match=expected_errors[model]):
            run(model, **settings)
    else:
        assert 0 <= run(model, **settings).test_result["nov@10"] <= 1


def test_required_columns_are_loaded_unless_load_col_is_set():
    rows = [(*pair, row % 5, -row) for row, pair in enumerate(generate_pairs())]
    settings = write_dataset(rows, header=f"{INTER_HEADER}\trating:float\ttimestamp:float")
    overrides = settings | {"val_interval": {"rating": "[3,inf)"}, "eval_args.order": "TO"}

    loaders = build_model("MostPop", **overrides)[1]

    assert sum(len(loader.dataset) for loader in loaders) == len(rows) * 2 // 5
    with pytest.raises(SpectralError, match=r"needs the column rating: .* in load_col"):
        build_model("MostPop", **overrides | TIMESTAMP_SETTINGS)


@pytest.mark.parametrize(
    ("model", "overrides", "message"),
    [
        ("FM", {}, "FM needs the column label"),
        ("GRU4Rec", {"train_neg_sample_args.sample_num": 2}, "GRU4Rec draws no negatives"),
        ("MostPop", {"encoding": "klingon"}, "encoding must be the name of a Python codec"),
    ],
    ids=["missing_label", "unused_negatives", "unknown_encoding"],
)
def test_settings_that_do_not_match_dataset_or_model_are_rejected(model, overrides, message):
    settings = write_dataset(
        [(*pair, 1) for pair in generate_pairs()], header=f"{INTER_HEADER}\ttimestamp:float"
    )

    with pytest.raises(SpectralError, match=message):
        run(model, **settings, **overrides)


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ([[("196", "a"), ("196.0", "b")]], r"both '196' and '196\.0'"),
        ([[("196", "a")], [("196.0", "b")]], r"toy\.test\.inter: .* both '196' and '196\.0'"),
        ([[("u", "007")], [("u", "7")]], r"toy\.test\.inter has the ID '7', .*train.* has '007'"),
        ([[("u", "9.78014E+12")]], "has rounded it"),
        ([[("u", "a"), ("item_id:token", "user_id:token")]], "line 3: .* second header"),
    ],
    ids=[
        "float_spelling",
        "float_spelling_across_files",
        "zero_padding",
        "rounded",
        "second_header",
    ],
)
def test_altered_ids_in_atomic_files_are_rejected(splits, message):
    with pytest.raises(SpectralError, match=message):
        build_model("MostPop", **write_dataset(*splits))

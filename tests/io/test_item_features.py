"""Tables of item features give the same values in every format."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from recbole_spectral import SpectralError, convert
from recbole_spectral.data.ids import IdMap
from recbole_spectral.io.item_features import FeatureRequest, read_item_features

TABLE = pd.DataFrame(
    {
        "item_id": [1, 2, 3, 4],
        "Brand": ["Müller", "müller", "Acme Inc", None],
        "genres": [["Drama", "Science Fiction"], ["Drama"], [], ["science fiction", "War"]],
        "price": [0.0, 2.5, np.nan, 100.0],
        "title": ["The red chair", "A red, red table", 'The 7" chair', "Café table"],
        "vector": [[0.5, 1.0], [0.25, -1.0], [1.5, 0.0], [0.0, 2.5]],
        "category_id": [7, 7, 9, 9],
    }
)
EXPECTED_TYPES = {
    "Brand": "categorical",
    "genres": "multi_valued",
    "price": "numeric",
    "title": "text",
    "vector": "embedding",
    "category_id": "categorical",
}
JOINED = TABLE.assign(genres=TABLE["genres"].str.join("|"))


def read_features(source, **request):
    return read_item_features(source, FeatureRequest(**request))


def compute_similarities(features):
    matrix = features.encode_items(IdMap([1, 2, 3, 4])).toarray()
    return matrix @ matrix.T


def write_spreadsheet_export(path):
    text = JOINED.rename(columns={"item_id": "Item ID"}).to_csv(sep=";", decimal=",", index=False)
    lines = ["Product list;;;;;;", *text.splitlines(), ";;;;;;", ""]
    path.write_bytes("\r\n".join(lines).encode("utf-8-sig"))


def write_atomic_file(path):
    JOINED.to_csv("items.csv", index=False)
    Path("log.csv").write_text("user,item\n1,1\n1,5\n")
    convert("log.csv", path.stem, ".", item_features="items.csv")
    Path(path.stem, path.name).rename(path)


WRITERS = {
    "lists.csv": TABLE.to_csv,  # With pandas's index column.
    "joined.tsv.gz": lambda path: JOINED.to_csv(path, sep="\t", index=False),
    "spreadsheet.csv": write_spreadsheet_export,
    "items.xlsx": lambda path: JOINED.to_excel(path, index=False),
    "items.parquet": TABLE.to_parquet,
    "items.jsonl": lambda path: TABLE.to_json(path, orient="records", lines=True),
    "shop.item": write_atomic_file,
}


@pytest.mark.parametrize("name", WRITERS)
def test_file_matches_frame(name):
    WRITERS[name](Path(name))

    features = read_features(name)

    assert features.feature_types == EXPECTED_TYPES
    np.testing.assert_allclose(
        compute_similarities(features), compute_similarities(read_features(TABLE)), atol=1e-6
    )


def test_tokens_ignore_letter_case():
    columns = read_features(TABLE.set_index("item_id")).columns

    assert columns["Brand"].tokens == ["müller", "acme_inc"]
    assert columns["genres"].values.toarray().tolist() == [
        [0, 0, 0],
        [1, 1, 0],
        [1, 0, 0],
        [0, 0, 0],
        [0, 1, 1],
    ]


def test_encoding_matches_tf_idf_formula():
    frame = pd.DataFrame({"item": [1, 2, 3, 4], "tags": ["a|a|b", "a|c", "a|b|only", "c"]})
    counts = np.array([[2, 1, 0], [1, 0, 1], [1, 1, 0], [0, 0, 1]])
    idf = 1 + np.log(5 / (1 + (counts > 0).sum(0)))
    weights = (counts > 0) * (1 + np.log(counts.clip(1))) * idf
    expected = weights / np.linalg.norm(weights, axis=1, keepdims=True)

    matrix = read_features(frame).encode_items(IdMap([4, 3, 2, 1, "other"])).toarray()

    np.testing.assert_allclose(matrix[1:5], expected[::-1], atol=1e-6)
    assert not matrix[[0, 5]].any()


def test_numeric_column_is_independent_of_unit():
    prices = TABLE[["item_id", "price"]]

    similarities = compute_similarities(read_features(prices))

    rescaled = read_features(prices.assign(price=prices["price"] * 1e6 - 5))
    np.testing.assert_allclose(compute_similarities(rescaled), similarities)
    assert similarities.diagonal().round(5).tolist() == [0, 1, 1, 0, 1]  # 0 is a value.


def test_movielens_file_needs_no_header():
    Path("movies.dat").write_text("007::Up (2009)::Comedy|Family\n012::Heat (1995)::Crime\n")

    features = read_features("movies.dat")

    assert features.items.raw_ids == ["007", "012"]
    assert features.feature_types == {"title": "text", "genres": "multi_valued"}


@pytest.mark.parametrize(
    ("label", "cells", "expected"),
    [
        ("voltage", ["1", "5", "12"], "numeric"),
        ("brand_rating", ["1.5", "5", "2"], "numeric"),
        ("genreId", ["1", "5", "12"], "categorical"),
        ("zip", ["01067", "80331", "80331"], "categorical"),
        ("released", ["2020-01-31", "", "2021-05-02"], "numeric"),
        ("vector", ["0.5 1 2 3", "1,2,3,4.5", ""], "embedding"),
        ("title", ["red chair | sale", "blue chair", "red table"], "text"),
        ("genres", ["Drama", "Science Fiction|War", "Film Noir|War"], "multi_valued"),
    ],
)
def test_type_is_inferred(label, cells, expected):
    features = read_features(pd.DataFrame({"item": [1, 2, 3], label: cells}))

    assert features.feature_types == {label: expected}


def test_column_of_unique_values_is_reported(caplog):
    read_features(pd.DataFrame({"item": range(30), "price": [f"${x}.50" for x in range(30)]}))

    assert "almost all values of price are unique" in caplog.text


def test_types_can_be_overridden():
    features = read_features(TABLE, feature_types={"PRICE": "categorical", "title": "ignore"})

    assert features.feature_types == EXPECTED_TYPES | {"price": "categorical", "title": "ignore"}


def test_equal_duplicate_is_dropped():
    assert read_features(pd.concat([JOINED, JOINED])).items.raw_ids == [1, 2, 3, 4]


def test_merge_equals_reading_all_rows():
    old = read_features(JOINED.iloc[:3].assign(price=[9.0, 9.5, np.nan]))
    new = read_features(JOINED.iloc[[3, 0, 1]], stored_types=old.feature_types)

    merged = old.merge(new, "new")

    expected = compute_similarities(read_features(TABLE))
    np.testing.assert_allclose(compute_similarities(merged), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("source", "request_fields", "message"),
    [
        (JOINED.assign(item_id=[1, 2, 3, 1]), {}, "row 4: '1' has an earlier row .* of Brand"),
        (JOINED.drop(columns="item_id"), {}, "must have one column named item_id"),
        (JOINED[["item_id"]], {}, "no feature column"),
        (JOINED.iloc[:0], {}, "no row with an item ID"),
        (JOINED, {"feature_types": {"prize": "text"}}, "did you mean price"),
        (JOINED, {"feature_types": {"title": "numeric"}}, "is not a valid number"),
        (JOINED, {"feature_types": {"genres": "embedding"}}, "is not a list of 2 finite numbers"),
        (JOINED, {"stored_types": {"color": "text"}}, "lacks the column color"),
        (
            JOINED,
            {"stored_types": {"price": "numeric"}, "feature_types": {"price": "text"}},
            "cannot change price from numeric to text",
        ),
        (
            pd.DataFrame({"item": range(5), "price": [1, 2, 3, 4, "TBD"]}),
            {},
            "'TBD' is not a valid",
        ),
        (JOINED.assign(vector=str(np.arange(2000) / 3)), {}, "is not a list of 7 finite numbers"),
        ([1, 2], {}, "must be a DataFrame or a path, got list"),
    ],
)
def test_invalid_table_is_rejected(source, request_fields, message):
    with pytest.raises(SpectralError, match=message):
        read_features(source, **request_fields)

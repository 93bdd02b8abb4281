"""Read a table of item features from a file or a DataFrame."""

import logging
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from recbole_spectral.config.feature_options import FeatureType
from recbole_spectral.config.values import PathLike
from recbole_spectral.data.csr import compute_degrees
from recbole_spectral.data.ids import IdMap
from recbole_spectral.data.item_features import FeatureColumn, ItemFeatures
from recbole_spectral.errors import SpectralError, format_suggestion
from recbole_spectral.io.columns import match_label, normalize_label
from recbole_spectral.io.database import Database
from recbole_spectral.io.feature_cells import FeatureParser
from recbole_spectral.io.frame_table import FrameTable
from recbole_spectral.io.id_columns import parse_ids, require_consistent_zero_padding
from recbole_spectral.io.id_files import match_id_column
from recbole_spectral.io.relations import Relation, open_delimited_text
from recbole_spectral.io.schema import InputSchema, ReadOptions
from recbole_spectral.io.sources import open_source
from recbole_spectral.io.table import MISSING_ID_REASON, Table, report_dropped_rows
from recbole_spectral.io.text_files import Header, TextFile

logger = logging.getLogger(__name__)
type FeatureSource = pd.DataFrame | PathLike

_MOVIELENS_LABELS = ["item", "title", "genres"]  # The columns of movies.dat, which has no header.
_ATOMIC_LABEL = re.compile(r"(.*):\s*(token|token_seq|float|float_seq)$", re.IGNORECASE)
_TYPES_BY_ATOMIC_TYPE: dict[str, FeatureType] = {
    "token_seq": "multi_valued",
    "float": "numeric",
    "float_seq": "embedding",
}
_MIN_SHARING_FRACTION = 0.1
_UNNAMED_LABEL = re.compile(r"|Unnamed: \d+")  # pandas writes its index under such a label.


@dataclass(frozen=True)
class FeatureRequest:
    """How a table of item features is read.

    Attributes:
        item_label: The preferred label of the item column.
        encoding: The text encoding of a file.
        feature_types: The types that override the inferred ones, by label.
        sheet: The sheet to read from a workbook that has several.
        stored_types: The types of an earlier table, whose columns this one must have.
        labels: The only columns to read. The default is all.
        sequence_separator: The separator in a column of RecBole's type token_seq or float_seq.
    """

    item_label: str | None = None
    encoding: str | None = None
    feature_types: Mapping[str, FeatureType] | None = None
    sheet: str | None = None
    stored_types: Mapping[str, FeatureType] = field(default_factory=dict)
    labels: Collection[str] | None = None
    sequence_separator: str = " "


def describe_feature_source(source: FeatureSource) -> str:
    """Return the name of `source` for a message."""
    return "item_features" if isinstance(source, pd.DataFrame) else str(source)


def read_item_features(source: FeatureSource, request: FeatureRequest) -> ItemFeatures:
    """Read a table with an item ID column, and log the type of each other column.

    Raises:
        SpectralError: The table has no item column, no feature column or no row; a cell does not
            have its column's type; or two rows of an item differ.
    """
    if not isinstance(source, pd.DataFrame | str | os.PathLike):
        raise SpectralError(
            f"item_features must be a DataFrame or a path, got {type(source).__name__}"
        )
    name = describe_feature_source(source)
    with Database() as database, database.wrap_errors(name):
        table = _open_table(database, source, request)
        item_column = _find_item_column(name, table.header, request)
        labels, types = _select_columns(name, table.header, item_column, request)
        table.load([item_column, *labels], allow_long_rows=request.labels is not None)
        ids = parse_ids(table, item_column)
        table.drop(ids.isna(), MISSING_ID_REASON)
        report_dropped_rows(name, table.dropped, is_empty=False)
        ids = ids.dropna()
        if not len(ids):
            raise SpectralError(f"{name} has no row with an item ID")
        require_consistent_zero_padding(table, ids)
        codes, used_codes = pd.factorize(ids.codes)
        first_rows = np.unique(codes, return_index=True)[1]
        columns = {}
        for index, label in labels.items():
            column = _parse_column(table, index, types.get(label), request)
            if column:
                _require_equal_duplicates(table, item_column, label, column, first_rows[codes])
                columns[label] = column.select_rows(np.r_[0, first_rows + 1])
    if not columns:
        raise SpectralError(f"{name} has no feature column with a value, besides the item ID")
    ignored_labels = [label for label, value in types.items() if value == "ignore"]
    items = IdMap.from_values(ids.categories[used_codes].tolist())
    features = ItemFeatures(items, columns, ignored_labels)
    summary = ", ".join(f"{label} ({value})" for label, value in features.feature_types.items())
    if not request.stored_types:
        _warn_about_unique_values(name, features)
    logger.info("%s has the features of %s items: %s", name, f"{len(items):,}", summary)
    return features


def _warn_about_unique_values(source: str, features: ItemFeatures) -> None:
    """Warn about a column in which almost no two items share a token, as it has no effect."""
    for label, column in features.columns.items():
        row_degrees, token_degrees = compute_degrees(column.values)
        sharing_count = np.count_nonzero(column.values @ (token_degrees > 1))
        if column.tokens and sharing_count + 1 < _MIN_SHARING_FRACTION * np.count_nonzero(
            row_degrees
        ):
            logger.warning(
                "%s: almost all values of %s are unique, so as a %s column it has no effect; "
                "correct it, or set feature_types",
                source,
                label,
                column.feature_type,
            )


def _open_table(database: Database, source: FeatureSource, request: FeatureRequest) -> Table:
    if isinstance(source, pd.DataFrame):
        index_labels = [str(source.index.name)]
        if not match_id_column(list(map(str, source)), "item", request.item_label):
            source = source.reset_index(
                drop=not match_id_column(index_labels, "item", request.item_label)
            )
        table = FrameTable(database, source)
        table.relations[0].path = describe_feature_source(source)
        return table
    # Unlike explicit options, a schema's values are ignored by the formats that lack them.
    schema = InputSchema(encoding=request.encoding, sheet=request.sheet)
    open_text = partial(_open_text, database, request)
    relations = open_source(database, source, ReadOptions(), schema, open_text)
    if not relations:
        raise SpectralError(f"{source} is empty")
    return Table(database, relations)


def _open_text(database: Database, request: FeatureRequest, file: TextFile) -> Relation:
    def is_header(cells: list[str]) -> bool:
        # A second colon in a cell means that an atomic file was split with the wrong separator.
        is_split = len(cells) > 1 and not any(re.search(r":token\b.*:", cell) for cell in cells)
        return is_split and bool(match_id_column(cells, "item", request.item_label))

    header = file.find_header(is_header)
    if header is None and file.first_line.count("::") == len(_MOVIELENS_LABELS) - 1:
        header = Header(0, "::", _MOVIELENS_LABELS)
    if header is None:
        raise SpectralError(
            f"{file.path} has no header with the column {request.item_label or 'item_id'} and a "
            f"feature column (it starts with {file.first_line[:200]!r})"
        )
    return open_delimited_text(database, file, header)


def _find_item_column(source: str, header: list[str], request: FeatureRequest) -> int:
    matches = match_id_column(header, "item", request.item_label)
    if len(matches) != 1:
        raise SpectralError(
            f"{source} must have one column named {request.item_label or 'item_id'}, "
            f"got the columns {', '.join(header)}"
        )
    return matches[0]


def _select_columns(
    source: str, header: list[str], item_column: int, request: FeatureRequest
) -> tuple[dict[int, str], dict[str, FeatureType]]:
    """Return the label of each column to parse by its index, and the known types by label."""
    labels = {
        index: _ATOMIC_LABEL.sub(r"\1", cell)
        for index, cell in enumerate(header)
        if index != item_column and not _UNNAMED_LABEL.fullmatch(cell)
    }
    if request.labels is not None:
        requested_names = set(map(normalize_label, request.labels))
        labels = {
            index: label
            for index, label in labels.items()
            if normalize_label(label) in requested_names
        }
    types: dict[str, FeatureType] = {}
    for label, feature_type in [
        *request.stored_types.items(),
        *(request.feature_types or {}).items(),
    ]:
        is_stored = label in request.stored_types
        index = next((index for index in match_label(header, label) if index in labels), None)
        if index is not None:
            labels[index] = label if is_stored else labels[index]
            if types.setdefault(labels[index], feature_type) != feature_type:
                raise SpectralError(
                    f"feature_types cannot change {label} from {types[labels[index]]} to "
                    f"{feature_type} in an update: fit the model again"
                )
        elif not is_stored:
            hint = format_suggestion(label, list(labels.values()))
            raise SpectralError(f"feature_types has {label}, which is no column of {source}{hint}")
        elif feature_type != "ignore":
            raise SpectralError(
                f"{source} lacks the column {label} of the model's features: add it, with empty "
                "cells if the values are unknown"
            )
    for label, count in pd.Series(labels, dtype=object).value_counts().items():
        if count > 1:
            raise SpectralError(f"{source} has two columns named {label}")
    return {index: label for index, label in labels.items() if types.get(label) != "ignore"}, types


def _parse_column(
    table: Table, index: int, feature_type: FeatureType | None, request: FeatureRequest
) -> FeatureColumn | None:
    """Parse a column with `feature_type`, or the type of its atomic label, or an inferred one."""
    atomic_label = _ATOMIC_LABEL.fullmatch(table.header[index])
    atomic_type = atomic_label[2].lower() if atomic_label else ""
    separator = request.sequence_separator if atomic_type.endswith("_seq") else "|"
    parser = FeatureParser(table, index, separator)
    if feature_type is None:
        feature_type = _TYPES_BY_ATOMIC_TYPE.get(atomic_type) or parser.infer_type()
        if atomic_type == "token" and feature_type == "numeric":
            feature_type = "categorical"
    return None if feature_type == "ignore" else parser.parse_column(feature_type)


def _require_equal_duplicates(
    table: Table, item_column: int, label: str, column: FeatureColumn, first_rows: NDArray
) -> None:
    """Raise SpectralError if a row differs from the row `first_rows[row]`, its item's first."""
    rows = np.flatnonzero(first_rows != np.arange(len(first_rows)))
    differences = column.values[rows + 1] != column.values[first_rows[rows] + 1]
    if differences.nnz:
        mask = np.arange(len(first_rows)) == rows[differences.nonzero()[0][0]]
        cause = f"has an earlier row with another value of {label}: keep one row per item"
        raise table.create_cell_error(item_column, mask, cause)

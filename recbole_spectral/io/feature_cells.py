"""Infer the type of a feature column, and parse its cells."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from numpy.typing import NDArray

from recbole_spectral.config.feature_options import FeatureType
from recbole_spectral.data.ids import format_id, has_leading_zeros, strip_decimal_zeros
from recbole_spectral.data.item_features import FeatureColumn
from recbole_spectral.errors import SpectralError
from recbole_spectral.io.frame_table import FrameTable
from recbole_spectral.io.table import MISSING_VALUES, Table
from recbole_spectral.io.timestamps import convert_to_seconds, is_number
from recbole_spectral.text import unescape_formula

type _Cell = str | Sequence[Any] | NDArray  # Stripped text, which is "" if missing, or a list.

_SAMPLE_SIZE = 2000  # The number of cells from which a type is inferred.
# Integers under such a label, as in `brand_id` or `genreId`, are codes and not quantities.
_CODE_LABEL = re.compile(r"(?i:(^|[\W_])(id|code|category|genre|brand|type|tag)s?)$|[a-z]I[dD]$")
_NUMBER_LIST = re.compile(r"[\d\s.,eE+-]*")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T]\d.*)?")
# An element of a printed list, such as ['a', "b", c].
_LIST_ELEMENT = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"|([^,\s][^,]*)""")
_MIN_LIST_FRACTION = 0.4  # With fewer lists among its cells, a column of phrases is text.
# With this fraction of numbers, the other cells are errors instead of categories.
_MIN_NUMBER_FRACTION = 0.8
_MIN_VECTOR_LENGTH = 4  # The fewest numbers in a cell without brackets that are a vector.
_MAX_FLOAT32 = float(np.finfo(np.float32).max)


def normalize_token(value: object) -> str:
    """Map the spellings of a category to one token, which has no whitespace."""
    return "_".join(strip_decimal_zeros(format_id(value)).casefold().split())


class FeatureParser:
    """Parses one loaded column of a table.

    Args:
        table: The table.
        column: The index of the column.
        separator: The text between the values in a cell.
    """

    def __init__(self, table: Table, column: int, separator: str) -> None:
        self._table = table
        self._column = column
        self._separator = separator
        self._codes, self._cells = _read_cells(table, column)

    def _split_cell(self, cell: _Cell) -> Sequence[Any] | NDArray:
        if not isinstance(cell, str):
            return cell
        is_bracketed = cell.startswith("[") and cell.endswith("]")
        content = cell[1:-1] if is_bracketed else cell
        if _NUMBER_LIST.fullmatch(content):  # NumPy prints numbers without commas.
            numbers = content.replace(",", " ").split()
            if is_bracketed or len(numbers) >= _MIN_VECTOR_LENGTH:
                return numbers
        if is_bracketed:
            return list(map("".join, _LIST_ELEMENT.findall(content)))
        return list(filter(str.strip, cell.split(self._separator)))

    def infer_type(self) -> FeatureType:
        """Return the type that a sample of the cells indicates. It is "ignore" without values."""
        cells = [cell for cell in self._cells if len(cell)]
        if not cells:
            return "ignore"
        sample = cells[:: 1 + len(cells) // _SAMPLE_SIZE]
        lists = [self._split_cell(cell) for cell in sample]
        if _are_embeddings(lists):
            return "embedding"
        list_fraction = np.mean(
            [
                not isinstance(cell, str) or list(values) != [cell]
                for cell, values in zip(sample, lists, strict=True)
            ]
        )
        if not list_fraction and self._has_quantities(sample):
            return "numeric"
        has_phrases = np.mean([len(str(cell).split()) for cell in sample]) >= 2
        value_count = np.count_nonzero(np.array(list(map(len, self._cells)))[self._codes])
        is_text = has_phrases and len(cells) > value_count / 2
        if is_text and list_fraction < _MIN_LIST_FRACTION:
            return "text"
        return "multi_valued" if list_fraction else "categorical"

    def _has_quantities(self, sample: Sequence[_Cell]) -> bool:
        texts = list(map(str, sample))
        if all(map(_ISO_DATE.fullmatch, texts)):
            return True
        label = self._table.header[self._column].partition(":")[0]
        is_code = _CODE_LABEL.search(label) and all(
            strip_decimal_zeros(text).isdigit() for text in texts
        )
        if is_code or any(map(has_leading_zeros, texts)):
            return False
        return bool(
            np.mean([is_number(text.replace(",", "")) for text in texts]) >= _MIN_NUMBER_FRACTION
        )

    def _parse_numbers(self) -> NDArray[np.float64]:
        """Return each row's number or NaN. An ISO date becomes seconds since 1970."""
        texts = pd.Series(self._cells, dtype=object)
        if all(_ISO_DATE.fullmatch(str(text)) for text in texts if len(text)):
            dates = pd.to_datetime(texts, format="ISO8601", utc=True, errors="coerce")
            if dates.notna().equals(texts != ""):
                return convert_to_seconds(dates)[self._codes]
        try:
            return self._table.parse_numbers(self._column)
        except SpectralError as error:
            raise SpectralError(f"{error}: correct or empty it, or set feature_types") from None

    def parse_column(self, feature_type: FeatureType) -> FeatureColumn:
        """Return the column, with an empty row for padding before the rows of the table.

        Raises:
            SpectralError: A cell does not have the type.
        """
        if feature_type == "numeric":
            numbers = np.r_[np.nan, self._parse_numbers()]
            values = np.c_[
                np.nan_to_num(numbers).clip(-_MAX_FLOAT32, _MAX_FLOAT32), ~np.isnan(numbers)
            ]
            return FeatureColumn(feature_type, sp.csr_array(values.astype("f4")))
        if feature_type == "embedding":
            column = FeatureColumn(feature_type, sp.csr_array(self._parse_vectors()))
        else:
            tokenize = self._create_tokenizer(feature_type)
            column = FeatureColumn.from_tokens(feature_type, [[], *map(tokenize, self._cells)])
        return column.select_rows(np.r_[0, self._codes + 1])

    def _create_tokenizer(self, feature_type: FeatureType) -> Callable[[_Cell], list[str]]:
        if feature_type == "text":
            from sklearn.feature_extraction.text import CountVectorizer  # It takes a second.

            analyze = CountVectorizer(strip_accents="unicode").build_analyzer()
            return lambda cell: analyze(cell if isinstance(cell, str) else " ".join(map(str, cell)))

        def tokenize(cell: _Cell) -> list[str]:
            is_single = feature_type == "categorical" and isinstance(cell, str)
            values = [cell] if is_single else self._split_cell(cell)
            return list(filter(None, map(normalize_token, values)))

        return tokenize

    def _parse_vectors(self) -> NDArray[np.float32]:
        """Return a vector of zeros, followed by the vector of each distinct cell."""
        lists = list(map(self._split_cell, self._cells))
        width = next(filter(None, map(len, lists)), 0)
        vectors = np.zeros((len(lists) + 1, width), "f4")
        for code, values in enumerate(lists):
            if not len(values):
                continue
            try:
                vectors[code + 1] = np.array(values, dtype=float).reshape(width)
            except (TypeError, ValueError):
                vectors[code + 1] = np.nan
        is_invalid = ~np.isfinite(vectors[1:]).all(1)
        if is_invalid.any():
            cause = f"is not a list of {width} finite numbers"
            raise self._table.create_cell_error(self._column, is_invalid[self._codes], cause)
        return vectors


def _are_embeddings(lists: Sequence[Sequence[Any] | NDArray]) -> bool:
    """Return whether the lists have one length, and numbers that are not all integers."""
    if len(set(map(len, lists))) > 1 or len(lists[0]) < 2:
        return False
    # NumPy abbreviates a long array with "...", which parsing then reports.
    if not all(is_number(str(value).strip()) or value == "..." for value in lists[0]):
        return False
    numbers = pd.to_numeric(np.concatenate(lists[:20]), errors="coerce")
    return bool((numbers % 1 > 0).any())


def _read_cells(table: Table, column: int) -> tuple[NDArray, list[_Cell]]:
    """Return each row's index into a list of cells, and that list."""
    values = None
    if isinstance(table, FrameTable) and table.frame.dtypes.iloc[column].kind == "O":
        values = table.frame.iloc[table.rows, column].tolist()
    elif table.types[column].endswith("]"):  # A list type of Parquet.
        values = table.compute_array(f"c{column}").tolist()
    if values and any(map(pd.api.types.is_list_like, values)):
        return np.arange(len(values)), list(map(_convert_object, values))
    encoded = table.encode(column)
    return encoded.codes, [_convert_object(unescape_formula(text)) for text in encoded.texts]


def _convert_object(value: Any) -> _Cell:
    if pd.api.types.is_list_like(value):
        return value if isinstance(value, np.ndarray) else list(value)
    text = "" if pd.isna(value) else str(value).strip()
    return "" if text in MISSING_VALUES else text

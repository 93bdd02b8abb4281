"""Parse a column of IDs, and reject rounded or inconsistently written IDs and second headers."""

from itertools import chain

import numpy as np
import pandas as pd

from recbole_spectral.data.filters import RowMask
from recbole_spectral.data.ids import (
    MAX_FLOAT64_INTEGER,
    PADDING_TOKEN,
    ROUNDED_ID_MESSAGE,
    IdMap,
    expand_integer,
    has_leading_zeros,
)
from recbole_spectral.errors import SpectralError
from recbole_spectral.io.columns import COMMON_NAMES, normalize_label
from recbole_spectral.io.table import MISSING_VALUES, EncodedColumn, Table
from recbole_spectral.text import unescape_formula

_MAX_FLOAT32_INTEGER = 2**24


def parse_ids(table: Table, column: int) -> pd.Categorical:
    """Return each row's ID, or NaN if it is missing.

    `196.0` is the ID `196`. A cell such as `NA` or `null` is missing if all other IDs are integers;
    otherwise it is an ID. The IDs of a file are text, and those of a DataFrame keep their type.

    Raises:
        SpectralError: If an ID is rounded or is `PADDING_TOKEN`, or if an ID in a file contains a
            tab or a line break.
    """
    encoded = table.encode(column)
    texts = encoded.texts.copy()
    is_file = encoded.values is None
    limit = _MAX_FLOAT32_INTEGER if table.types[column] == "FLOAT" else MAX_FLOAT64_INTEGER
    non_digit_codes = np.flatnonzero([not text.isdigit() for text in texts])
    for code in non_digit_codes.tolist():
        text = texts[code]
        texts[code] = expand_integer(unescape_formula(text) if is_file else text, limit)
        if texts[code] is None:
            cause = ROUNDED_ID_MESSAGE
        elif text == PADDING_TOKEN:
            cause = f"is not a valid ID: {PADDING_TOKEN} is reserved"
        elif is_file and ("\t" in text or "\n" in text):
            cause = "is not a valid ID: it contains a tab or a line break"
        else:
            continue
        raise table.create_cell_error(column, encoded.codes == code, cause)
    non_numeric_texts = {text for text in texts[non_digit_codes] if not text.lstrip("-").isdigit()}
    # `\N` is the NULL of MySQL's and PostgreSQL's text exports.
    is_numeric = non_numeric_texts <= {*MISSING_VALUES, "\\N"} and non_numeric_texts != set(texts)
    missing_texts = non_numeric_texts if is_numeric else {""}
    texts[non_digit_codes] = [
        None if text in missing_texts else text for text in texts[non_digit_codes]
    ]
    codes, ids = pd.factorize(texts)
    if encoded.values is not None:
        distinct_codes, first_indices = np.unique(codes, return_index=True)
        ids = encoded.values[first_indices[distinct_codes >= 0]]
    categories = pd.Index(ids, dtype=object, tupleize_cols=False)
    return pd.Categorical.from_codes(codes[encoded.codes], categories, validate=False)


def _match_label_cells(encoded: EncodedColumn, names: set[str]) -> RowMask:
    """Return a mask of the distinct cells that are one of the normalized `names`."""
    # Testing the first character avoids normalizing millions of IDs.
    initials = {"\ufeff", *(name[:1] for name in names), *(name[:1].upper() for name in names)}
    return np.array(
        [
            text[:1] in initials and normalize_label(text.lstrip("\ufeff")) in names
            for text in encoded.texts
        ]
    )


def reject_other_headers(table: Table, id_columns: list[int]) -> None:
    """Raise an error for a second header that differs from the first, as in concatenated files.

    The rows below it would be read with the wrong columns. A row counts as a header if its cell in
    each of `id_columns` is a label of the first header or a common name of an ID column.
    """
    names = {*map(normalize_label, table.header), *COMMON_NAMES["user"], *COMMON_NAMES["item"]}
    # A single character or a number is too likely to be a real ID.
    names = {name for name in names if len(name) > 1 and not name.isdigit()}
    is_header = np.ones(len(table.rows), dtype=bool)
    for column in id_columns:
        encoded = table.encode_all_rows(column)
        is_label = _match_label_cells(encoded, names)
        if not is_label.any():
            return
        is_header &= is_label[encoded.codes[table.rows]]
    if is_header.any():
        cause = "is part of a second header that differs from the first: split the file there"
        raise table.create_cell_error(id_columns[0], is_header, cause)


def require_consistent_id_format(
    ids: list[str], source: object, earlier_ids_by_file: dict[object, list[str]]
) -> None:
    """Validate the IDs of an atomic file, which RecBole uses without normalizing them.

    Args:
        ids: The distinct IDs of one file.
        source: That file.
        earlier_ids_by_file: The IDs of the same field in the files that were read before, by file.

    Raises:
        SpectralError: If an ID is rounded, if one ID has two spellings such as `196` and `196.0`,
            or if the zero padding differs from that of an earlier file.
    """
    all_ids = {*ids, *chain(*earlier_ids_by_file.values())}
    for text in sorted(text for text in all_ids if "." in text or "+" in text):
        digits = expand_integer(text)
        if digits is None:
            raise SpectralError(f"{source}: {text!r} {ROUNDED_ID_MESSAGE}")
        if digits != text and digits in all_ids:
            raise SpectralError(
                f"{source}: the dataset has both {digits!r} and {text!r}, which would be two IDs: "
                "use one spelling, or use `recbole-spectral convert`"
            )
    if earlier_ids_by_file and any(map(has_leading_zeros, all_ids)):
        for path, earlier_ids in earlier_ids_by_file.items():
            IdMap(earlier_ids).match_ids(ids, source, str(path))


def require_consistent_zero_padding(table: Table, ids: pd.Categorical) -> None:
    """Raise an error if one file has `001` where an earlier file has `1`, or the reverse."""
    if len(table.relations) == 1 or not any(map(has_leading_zeros, ids.categories)):
        return
    starts = np.searchsorted(table.rows, table.offsets[1:-1])
    codes_by_file = np.split(ids.codes, starts)

    def build_id_map(file_index: int) -> IdMap:
        return IdMap(ids.categories[pd.unique(codes_by_file[file_index])].tolist())

    known_ids = IdMap([])
    for index, relation in enumerate(table.relations):
        file_ids = build_id_map(index)
        try:
            known_ids = known_ids.extend(file_ids, relation.path, "an earlier file")[0]
        except SpectralError:
            # Name the earlier file. Comparing all pairs of files up front would be quadratic.
            for earlier_index, earlier in enumerate(table.relations[:index]):
                earlier_ids = build_id_map(earlier_index)
                earlier_ids.match_ids(file_ids.raw_ids, relation.path, str(earlier.path))
            raise

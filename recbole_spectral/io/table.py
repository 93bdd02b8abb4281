"""The selected columns of all files of a source, as one table."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import psutil
from numpy.typing import NDArray

from recbole_spectral.data.filters import RowMask
from recbole_spectral.errors import SpectralError
from recbole_spectral.io.columns import match_label
from recbole_spectral.io.database import Database, quote_text
from recbole_spectral.io.relations import IGNORED_ROW, LONG_ROW, Relation, open_delimited_text
from recbole_spectral.io.text_files import DECODING_ERROR_MARKER, ENCODING_HINT, Header, TextFile

logger = logging.getLogger(__name__)
# The cells that `pandas.read_csv`, and therefore RecBole, reads as missing values.
MISSING_VALUES = frozenset({
    "", "#N/A", "#N/A N/A", "#NA", "-1.#IND", "-1.#QNAN", "-NaN", "-nan", "1.#IND", "1.#QNAN",
    "<NA>", "N/A", "NA", "NULL", "NaN", "None", "n/a", "nan", "null",
})  # fmt: skip
_MISSING_VALUES_SQL = f"({', '.join(map(quote_text, sorted(MISSING_VALUES)))})"
# The key in `Table.dropped` for the rows without a user or an item.
MISSING_ID_REASON = "lack an id"
# An estimate of the peak memory per row of the arrays that are built from a table.
_BYTES_PER_ROW = 64
# An ISO 8601 date or timestamp without a numeric UTC offset.
_ISO_UTC = r"\d{4}-\d\d-\d\d([ T][\d:.]+Z?)?"


def find_missing_values(texts: NDArray[np.object_]) -> RowMask:
    """Return a mask of the cells that are in `MISSING_VALUES`."""
    return pd.Series(texts, dtype=object).isin(MISSING_VALUES).to_numpy()


def build_number_sql(cell: str) -> str:
    """Return SQL that parses the SQL expression `cell` as a DOUBLE.

    The result is NaN for a missing value, and NULL for invalid text. A decimal comma is accepted,
    as in `4,5`, unless exactly three digits follow it: `1,234` may have a thousands separator.
    """
    text = f"trim({cell}::VARCHAR)"
    return f"""coalesce(TRY_CAST({cell} AS DOUBLE), CASE
        WHEN {cell} IS NULL OR {text} IN {_MISSING_VALUES_SQL} THEN 'NaN'::DOUBLE
        WHEN regexp_full_match({text}, '-?\\d+,(\\d\\d?|\\d{{4,}})')
        THEN replace({text}, ',', '.')::DOUBLE END)"""


@dataclass(frozen=True)
class EncodedColumn:
    """A dictionary-encoded column.

    Attributes:
        codes: Each row's index into `texts`.
        texts: The distinct cells as stripped text. A missing cell is "".
        values: The same cells with their original types, if the source is a DataFrame.
    """

    codes: NDArray[np.int32]
    texts: NDArray[np.object_]
    values: NDArray[np.object_] | None = None

    def select(self, rows: NDArray | slice) -> "EncodedColumn":
        """Return the selected `rows`, with the distinct cells in order of first occurrence."""
        codes, used_codes = pd.factorize(self.codes[rows])
        values = None if self.values is None else self.values[used_codes]
        return EncodedColumn(codes.astype(np.int32), self.texts[used_codes], values)


class DroppedRows(NamedTuple):
    """The rows that were dropped for one reason."""

    row_count: int
    first_location: str


def report_dropped_rows(source: object, dropped: dict[str, DroppedRows], is_empty: bool) -> None:
    """Log each reason: as a warning if IDs were missing, or if `source` has no row left."""
    for reason, rows in dropped.items():
        level = logging.WARNING if reason == MISSING_ID_REASON or is_empty else logging.INFO
        message = "%s: dropped %d rows that %s, the first on %s"
        logger.log(level, message, source, rows.row_count, reason, rows.first_location)


class Table:
    """The rows of several relations. A column is an index into the first relation's header.

    Call `load` once. The masks and arrays of the other methods have one element for each of `rows`.

    Attributes:
        types: The DuckDB type of each loaded column.
        offsets: The index of each relation's first row, followed by the total row count.
        rows: The ascending indices of the rows that have not been dropped.
        dropped: The dropped rows by reason.
    """

    def __init__(self, database: Database, relations: Sequence[Relation]) -> None:
        self.database = database
        self.relations = relations
        self.header = relations[0].header
        self.types: dict[int, str] = {}
        self.offsets = [0]
        self.rows = np.arange(0)
        self.dropped: dict[str, DroppedRows] = {}
        self._encoded_columns: dict[int, EncodedColumn] = {}

    def load(self, columns: Iterable[int], allow_long_rows: bool = False) -> None:
        """Read columns from every relation. A column whose type differs by file becomes text.

        Args:
            columns: Indices into `header`.
            allow_long_rows: Warn about rows with more cells than the header, instead of raising.
        """
        indices = {
            column: [self._align_column(column, relation) for relation in self.relations]
            for column in columns
        }
        for column, file_columns in indices.items():
            types = set(map(Relation.get_type, self.relations, file_columns))
            self.types[column] = types.pop() if len(types) == 1 else "VARCHAR"
        definitions = "".join(f"c{column} {name}, " for column, name in self.types.items())
        self.database.query(f"CREATE TABLE cells ({definitions}state TINYINT)")
        for index, relation in enumerate(self.relations):
            self._insert(relation, [file_columns[index] for file_columns in indices.values()])
        self.rows = np.arange(self.offsets[-1])
        states = self.compute_array("state").data
        self._report_long_rows(states == LONG_ROW, allow_long_rows)
        self.drop(states == IGNORED_ROW)

    def _align_column(self, column: int, relation: Relation) -> int:
        """Return the index of `column` in `relation`."""
        label = self.header[column]
        matches = (
            [column] if relation.header == self.header else match_label(relation.header, label)
        )
        if len(matches) != 1:
            raise SpectralError(
                f"{relation.path} has {len(matches) or 'no'} columns named {label}, "
                f"but {self.relations[0].path} has one"
            )
        return matches[0]

    def _insert(self, relation: Relation, columns: list[int]) -> None:
        expressions = ", ".join([*map(relation.get_expression, columns), "state"])
        row_count = self.offsets[-1]
        with self.database.wrap_errors(relation.path):
            for query in relation.iter_queries():
                sql = f"INSERT INTO cells SELECT {expressions} FROM ({query})"
                row_count += self.database.query(sql)[0][0]
                available = psutil.virtual_memory().available
                if row_count * _BYTES_PER_ROW > available:
                    raise SpectralError(
                        f"{relation.path} is too large: its first {row_count:,} rows need more "
                        f"than the available {available / 1e9:.1f} GB of memory"
                    )
        self.offsets.append(row_count)

    def _report_long_rows(self, is_long: RowMask, allow_long_rows: bool) -> None:
        if not is_long.any():
            return
        relation = self.relations[self.get_file_indices()[is_long.argmax()]]
        width = len(relation.labels)
        if not allow_long_rows:
            raise self.create_error(
                is_long,
                f"more cells than the header's {width}: enclose cells with a separator in quotes",
            )
        message = "%s: ignored the cells beyond the header's %d in %d rows, the first on %s"
        logger.warning(message, relation.path, width, is_long.sum(), self.locate(is_long))

    def drop(self, mask: RowMask, reason: str | None = None) -> None:
        """Remove the rows of `mask`.

        Args:
            mask: True for each of `rows` to remove.
            reason: The key under which they are counted in `dropped`. It completes the phrase "rows
                that ...". If it is None, the rows are not reported.
        """
        if mask.any():
            if reason:
                self.dropped[reason] = DroppedRows(int(mask.sum()), self.locate(mask))
            self.rows = self.rows[~mask]

    def get_file_indices(self) -> NDArray[np.int32]:
        """Return the index of each row's relation."""
        counts = np.diff(np.searchsorted(self.rows, self.offsets))
        return np.arange(len(counts), dtype=np.int32).repeat(counts)

    def locate(self, mask: RowMask, with_path: bool = False) -> str:
        """Return the location of the first row of `mask`, such as "line 7".

        The location starts with the file's path if `with_path` is set or the table has several
        files.
        """
        row = int(self.rows[mask.argmax()])
        index = int(np.searchsorted(self.offsets, row, side="right")) - 1
        location = self.relations[index].locate(row - self.offsets[index])
        if with_path or len(self.relations) > 1:
            return f"{self.relations[index].path}, {location}"
        return location

    def create_error(self, mask: RowMask, cause: str) -> SpectralError:
        """Return an error with the file and line of the first row of `mask`."""
        return SpectralError(f"{self.locate(mask, with_path=True)}: {cause}")

    def create_cell_error(self, column: int, mask: RowMask, cause: str) -> SpectralError:
        """Return an error with the file, line, value and column of the first row of `mask`."""
        row = self.rows[mask.argmax()]
        sql = f"SELECT c{column}::VARCHAR FROM {self.sql_name} WHERE rowid = {row}"
        text = self.database.query(sql)[0][0] or ""
        return self.create_error(mask, f"{text[:200]!r} {cause} (column {self.header[column]})")

    @property
    def sql_name(self) -> str:
        """The name of the SQL table, with `rowid`, `state` and `cN` for each loaded column N."""
        return "cells"

    def compute_array(self, expression: str) -> np.ma.MaskedArray:
        """Evaluate an SQL expression for each row. NULL is masked."""
        values = self.database.query_array(f"SELECT {expression} FROM {self.sql_name}")
        return np.ma.asarray(values if len(values) == len(self.rows) else values[self.rows])

    def is_datetime(self, column: int) -> bool:
        """Return whether a loaded column has a date or timestamp type."""
        return self.types[column].startswith(("TIMESTAMP", "DATE"))

    def find_first_text(self, column: int) -> str | None:
        """Return the first cell that is not missing."""
        text = f"trim(c{column}::VARCHAR)"
        for rows in (self.rows[:1], self.rows):  # The first row usually has a value.
            self.database.connection.register("selection", pd.DataFrame({"id": rows}))
            matches = self.database.query(f"""
                SELECT {text} FROM {self.sql_name} WHERE rowid IN (FROM selection)
                AND {text} NOT IN {_MISSING_VALUES_SQL} ORDER BY rowid LIMIT 1""")
            if matches:
                return matches[0][0]
        return None

    def encode_all_rows(self, column: int) -> EncodedColumn:
        """Dictionary-encode a column, including the dropped rows. The result is cached."""
        if column not in self._encoded_columns:
            self._encoded_columns[column] = self._encode(column)
        return self._encoded_columns[column]

    def _encode(self, column: int) -> EncodedColumn:
        self.database.query(f"""CREATE OR REPLACE TABLE dictionary AS
            SELECT DISTINCT c{column} AS value FROM cells WHERE c{column} IS NOT NULL""")
        texts = self.database.query_array("SELECT value::VARCHAR FROM dictionary")
        pairs = self.database.connection.execute(f"""
            SELECT cells.rowid::INTEGER AS row, dictionary.rowid::INTEGER AS code
            FROM cells JOIN dictionary ON c{column} = value""").fetchnumpy()
        codes = np.full(self.offsets[-1], len(texts), dtype=np.int32)
        codes[pairs["row"]] = pairs["code"]
        return EncodedColumn(codes, np.array([*map(str.strip, texts.tolist()), ""], dtype=object))

    def encode(self, column: int) -> EncodedColumn:
        """Dictionary-encode the remaining rows of a column, and free its cached encoding.

        Raises:
            SpectralError: If one of those cells has undecodable bytes.
        """
        has_all_rows = len(self.rows) == self.offsets[-1]
        encoded = self.encode_all_rows(column).select(slice(None) if has_all_rows else self.rows)
        del self._encoded_columns[column]
        if DECODING_ERROR_MARKER in "".join(encoded.texts):
            is_invalid = np.array([DECODING_ERROR_MARKER in text for text in encoded.texts])
            raise self.create_encoding_error(column, is_invalid[encoded.codes])
        return encoded

    def create_encoding_error(self, column: int, mask: RowMask) -> SpectralError:
        """Return an error for the first row of `mask`, whose cell has undecodable bytes."""
        relation = self.relations[self.get_file_indices()[mask.argmax()]]
        return SpectralError(
            f"{relation.path} is not {relation.encoding or 'utf-8'} text ({self.locate(mask)}, "
            f"column {self.header[column]}): {ENCODING_HINT}"
        )

    def parse_numbers(self, column: int, allow_infinity: bool = False) -> NDArray[np.float64]:
        """Return the column as numbers. A missing cell is NaN."""
        values = self.compute_array(build_number_sql(f"c{column}"))
        is_invalid = np.ma.getmaskarray(values)
        if not allow_infinity:
            is_invalid = is_invalid | np.isinf(values.data)
        if is_invalid.any():
            raise self.create_cell_error(column, is_invalid, "is not a valid number")
        return values.data

    def parse_datetimes(self, column: int) -> NDArray[np.float64] | None:
        """Return a column as seconds since 1970, or None if DuckDB cannot convert it directly.

        It can convert a date or timestamp type, and text in which every cell is an ISO 8601 date or
        timestamp without a numeric UTC offset.
        """
        if self.is_datetime(column):
            return self.compute_array(f"epoch(c{column})").filled(np.nan)
        text = f"c{column}::VARCHAR"
        seconds = self.compute_array(f"""CASE WHEN regexp_full_match({text}, '{_ISO_UTC}')
            THEN epoch(TRY_CAST({text} AS TIMESTAMP)) END""")
        return None if np.ma.is_masked(seconds) else seconds.data


@contextmanager
def open_text_table(file: TextFile, header: Header) -> Iterator[Table]:
    """Yield the rows below `header` as a table in a temporary database."""
    with Database() as database, database.wrap_errors(file.path):
        yield Table(database, [open_delimited_text(database, file, header)])

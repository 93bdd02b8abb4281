"""A DataFrame as a `Table`.

Numbers, datetimes and IDs are read directly from the DataFrame. Its columns are copied to DuckDB
only when an SQL query needs them.
"""

from collections.abc import Iterable
from functools import cached_property
from typing import override

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import is_datetime64_any_dtype, is_numeric_dtype

from recbole_spectral.io.database import Database
from recbole_spectral.io.relations import VALID_ROW, Relation
from recbole_spectral.io.table import MISSING_VALUES, EncodedColumn, Table
from recbole_spectral.io.timestamps import convert_to_seconds

_SQL_TYPES = {"f4": "FLOAT", "f8": "DOUBLE"}  # by NumPy type code


def _get_sql_type(column: pd.Series) -> str:
    if is_datetime64_any_dtype(column):
        return "TIMESTAMP"
    if not is_numeric_dtype(column):
        return "VARCHAR"
    dtype = column.iloc[:0].to_numpy().dtype
    return "BOOLEAN" if dtype.kind == "b" else _SQL_TYPES.get(dtype.str[1:], "BIGINT")


class FrameTable(Table):
    """A table with a single relation, the DataFrame `frame`."""

    def __init__(self, database: Database, frame: pd.DataFrame) -> None:
        labels = [str(label) for label in frame.columns]
        super().__init__(database, [Relation("the frame", "frame", labels, iter_queries=list)])
        self.frame = frame

    @override
    def load(self, columns: Iterable[int], allow_long_rows: bool = False) -> None:
        self.types = {column: _get_sql_type(self.frame.iloc[:, column]) for column in columns}
        self.offsets = [0, len(self.frame)]
        self.rows = np.arange(len(self.frame))

    @cached_property
    @override
    def sql_name(self) -> str:
        """The SQL table, to which the loaded columns are copied on first use."""
        columns = {}
        for column, sql_type in self.types.items():
            values = self.frame.iloc[:, column].reset_index(drop=True)
            is_text = sql_type == "VARCHAR"
            columns[f"c{column}"] = values.astype("string[python]") if is_text else values
        self.database.connection.register("frame", pd.DataFrame(columns, copy=False))
        self.database.query(f"CREATE TABLE cells AS SELECT *, {VALID_ROW} AS state FROM frame")
        return "cells"

    def _select_rows(self, column: int) -> pd.Series:
        values = self.frame.iloc[:, column]
        return values if len(self.rows) == len(values) else values.iloc[self.rows]

    @override
    def find_first_text(self, column: int) -> str | None:
        texts = (str(value).strip() for value in self._select_rows(column).dropna())
        return next((text for text in texts if text not in MISSING_VALUES), None)

    @override
    def _encode(self, column: int) -> EncodedColumn:
        codes, distinct = pd.factorize(self.frame.iloc[:, column])
        values = np.fromiter([*distinct.tolist(), ""], dtype=object)
        texts = np.array([str(value).strip() for value in values], dtype=object)
        missing_code = len(distinct)
        return EncodedColumn(
            np.where(codes < 0, missing_code, codes).astype(np.int32), texts, values
        )

    @override
    def parse_numbers(self, column: int, allow_infinity: bool = False) -> NDArray[np.float64]:
        if is_numeric_dtype(self.frame.iloc[:, column]):
            values = self._select_rows(column).to_numpy(float, copy=True, na_value=np.nan)
            if not np.isinf(values).any():
                return values
        return super().parse_numbers(column, allow_infinity)

    @override
    def parse_datetimes(self, column: int) -> NDArray[np.float64] | None:
        return convert_to_seconds(self._select_rows(column)) if self.is_datetime(column) else None

"""The ingestion pipeline: from a file, directory, pattern or DataFrame to a `Log`.

`convert`, `fit`, `update` and `recommend_for` use `read_log`, and so does the reader of files of
(user, item) pairs in `serving.item_lists`.
"""

import logging
import os
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from recbole_spectral.config.values import PathLike
from recbole_spectral.data.time_ranges import SECONDS_PER_DAY
from recbole_spectral.errors import SpectralError
from recbole_spectral.io.conditions import Condition
from recbole_spectral.io.database import Database
from recbole_spectral.io.frame_table import FrameTable
from recbole_spectral.io.headers import ITEM_LISTS_FORMAT, MOVIELENS_FORMAT, open_text_log
from recbole_spectral.io.id_columns import (
    parse_ids,
    reject_other_headers,
    require_consistent_zero_padding,
)
from recbole_spectral.io.log_columns import LogColumns
from recbole_spectral.io.schema import ID_ROLES, InputSchema, LogRequest
from recbole_spectral.io.sources import open_source
from recbole_spectral.io.table import MISSING_ID_REASON, DroppedRows, Table, report_dropped_rows
from recbole_spectral.io.timestamps import Timestamps, parse_times_of_day, parse_timestamps

logger = logging.getLogger(__name__)
# Progress messages are logged for a source with at least this many rows.
LOGGED_ROW_COUNT = 1_000_000


@dataclass
class Log:
    """The selected rows of a source.

    Attributes:
        frame: One column per role. `user` and `item` are categorical, the others are numbers.
        schema: The request's schema, updated with the labels and formats that were found.
        description: The file format and the label of each role, for a message.
        filter_values: Each row's value in the request's `filter_columns`, by name.
        file_indices: The index of each row's file.
        dropped: The dropped rows by reason.
        unused_columns: The labels of the columns that have no role.
    """

    frame: pd.DataFrame
    schema: InputSchema
    description: str = "an empty file"
    filter_values: dict[str, NDArray | pd.Categorical] = field(default_factory=dict)
    file_indices: NDArray[np.int32] = field(default_factory=lambda: np.zeros(0, np.int32))
    dropped: dict[str, DroppedRows] = field(default_factory=dict)
    unused_columns: list[str] = field(default_factory=list)

    def report_dropped_rows(self, source: object) -> None:
        """Log the number of rows of `source` that were dropped for each reason."""
        report_dropped_rows(source, self.dropped, self.frame.empty)

    def summarize_drops(self) -> str:
        """Return the number of dropped rows by reason, as a suffix for a message."""
        return "".join(f"; {rows.row_count:,} {reason}" for reason, rows in self.dropped.items())


def describe_source(source: object) -> str:
    """Return the path of a source, or its kind if it is in memory, for a message."""
    if isinstance(source, str | os.PathLike):
        return str(source)
    return "the frame" if isinstance(source, pd.DataFrame) else "the matrix"


def read_log(source: PathLike | pd.DataFrame, request: LogRequest) -> Log:
    """Resolve one schema for all files of `source`, and read their rows with it."""
    with Database() as database, database.wrap_errors(describe_source(source)):
        table = _open_table(database, source, request)
        if table is None:
            ids = pd.Categorical([], categories=pd.Index([], dtype=object))
            return Log(pd.DataFrame(dict.fromkeys(ID_ROLES, ids)), request.schema)
        return _LogReader(table, request).read()


def _open_table(
    database: Database, source: PathLike | pd.DataFrame, request: LogRequest
) -> Table | None:
    """Return `source` as a table that is not loaded yet, or None if it has no columns."""
    options = request.options
    if isinstance(source, pd.DataFrame):
        if options.encoding or options.sheet:
            raise SpectralError("encoding and sheet apply only to files, got a DataFrame")
        return FrameTable(database, source) if len(source.columns) else None
    label_sets = [{role: request.resolve_option(role) for role in ID_ROLES}]
    if request.is_schema_optional:
        label_sets.append({role: getattr(options, role) for role in ID_ROLES})
    open_text = partial(open_text_log, database, options, request.schema, label_sets)
    relations = open_source(database, source, options, request.schema, open_text)
    return Table(database, relations) if relations else None


class _LogReader:
    """Loads a table, drops the rows that are not selected, and parses the others."""

    def __init__(self, table: Table, request: LogRequest) -> None:
        self.table = table
        self.request = request
        self.columns = LogColumns(table, request)
        self.time_format = request.schema.time_format
        self.where = request.resolve_option("where")

    def read(self) -> Log:
        self._load_rows()
        values: dict[str, NDArray | pd.Categorical] = {**self._read_ids()}
        for role, column in self.columns.by_role.items():
            if role == "time":
                values[role] = self._read_times(column)
            elif role not in ID_ROLES:
                values[role] = self.table.parse_numbers(column)
        filter_values = {
            name: self.table.parse_numbers(column)
            if self.request.filter_columns[name]
            else parse_ids(self.table, column)
            for name, column in self.columns.by_filter.items()
        }
        return Log(
            frame=pd.DataFrame(values, copy=False),
            schema=self._build_schema(),
            description=self.columns.describe_layout(),
            filter_values=filter_values,
            file_indices=self.table.get_file_indices(),
            dropped=self.table.dropped,
            unused_columns=self.columns.list_unused_labels(),
        )

    def _load_rows(self) -> None:
        """Load the required columns, and drop the rows that do not meet `where`."""
        table = self.table
        condition = None
        if self.where:
            is_optional = self.request.is_schema_optional and self.request.options.where is None
            condition = Condition(
                table.database, str(self.where), table.header, allow_missing_columns=is_optional
            )
        table.load(sorted(self.columns.get_indices().union(condition.columns if condition else ())))
        row_count = len(table.rows)
        if row_count >= LOGGED_ROW_COUNT:
            logger.info("%s has %s rows; encoding their IDs", self.columns.path, f"{row_count:,}")
        reject_other_headers(table, [self.columns.by_role[role] for role in ID_ROLES])
        self.columns.resolve_time_of_day_column()
        if condition:
            table.drop(~condition.evaluate(table, self._parse_times), f"do not meet {self.where}")

    def _read_ids(self) -> dict[str, pd.Categorical]:
        """Return the user and item IDs by role.

        A row without a user or an item is dropped from a file, and is an error in a DataFrame.
        """
        ids = {role: parse_ids(self.table, self.columns.by_role[role]) for role in ID_ROLES}
        for role, values in ids.items():
            if isinstance(self.table, FrameTable) and values.isna().any():
                label = self.table.header[self.columns.by_role[role]]
                raise SpectralError(
                    f"{values.isna().sum():,} rows have no {label}: drop or fill them"
                )
        is_missing = ids["user"].isna() | ids["item"].isna()
        if is_missing.any():
            self.table.drop(is_missing, MISSING_ID_REASON)
            ids = {role: values[~is_missing] for role, values in ids.items()}
        for values in ids.values():
            require_consistent_zero_padding(self.table, values)
        return ids

    def _parse_times(self, column: int) -> Timestamps:
        """Parse any column as timestamps. The time column uses the explicit or stored format."""
        if column != self.columns.by_role.get("time"):
            return parse_timestamps(self.table, column, None, self.time_format)
        explicit_format = self.request.options.time_format
        times = parse_timestamps(self.table, column, explicit_format, self.time_format)
        self.time_format = times.time_format or self.time_format
        return times

    def _read_times(self, column: int) -> NDArray[np.float64]:
        times = self._parse_times(column).values
        self._reject_missing_times(column, times)
        if self.columns.time_of_day_column is None:
            return times
        times_of_day = parse_times_of_day(self.table, self.columns.time_of_day_column)
        self._reject_missing_times(self.columns.time_of_day_column, times_of_day)
        # Add the time of day only to dates at midnight. The others already include one.
        return np.where(times % SECONDS_PER_DAY == 0, times + times_of_day, times)

    def _reject_missing_times(self, column: int, times: NDArray[np.float64]) -> None:
        is_missing = np.isnan(times)
        if is_missing.any() and not self.request.allow_missing_times:
            cause = (
                f"is not a timestamp ({is_missing.sum():,} rows have none): fill them, drop them "
                "with where, or ignore all timestamps with --time none (in Python, time=False)"
            )
            raise self.table.create_cell_error(column, is_missing, cause)

    def _build_schema(self) -> InputSchema:
        options = self.request.options
        schema = self.request.schema
        format_name = self.table.relations[0].format_name
        values: dict[str, Any] = {
            "where": self.where or None,
            "time_format": self.time_format,
            "encoding": options.encoding or schema.encoding,
            "sheet": options.sheet or schema.sheet,
            "item_lists": schema.item_lists or format_name == ITEM_LISTS_FORMAT,
        }
        # Item lists and MovieLens files have no header, so they have no labels to store.
        if format_name not in (ITEM_LISTS_FORMAT, MOVIELENS_FORMAT):
            values |= self.columns.get_labels()
        if "time" in self.columns.by_role:
            column = self.columns.time_of_day_column
            values["time_of_day"] = None if column is None else self.table.header[column]
        return replace(schema, **values)

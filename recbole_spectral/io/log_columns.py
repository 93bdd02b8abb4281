"""Resolve the columns of a log: one for each role, and those that filters use."""

import numpy as np

from recbole_spectral.errors import SpectralError
from recbole_spectral.io.columns import (
    DATE_NAMES,
    TIME_OF_DAY_NAMES,
    describe_missing_column,
    find_column,
    match_label,
    match_names,
    match_role,
)
from recbole_spectral.io.relations import Relation
from recbole_spectral.io.schema import ROLES, LogRequest
from recbole_spectral.io.table import Table
from recbole_spectral.io.timestamps import TIME_OF_DAY_PATTERN, is_number

# 23:59:59 written as the number HHMMSS.
_MAX_NUMERIC_TIME_OF_DAY = 235_959
# The role of each atomic-file field whose name differs from its role.
_ROLES_BY_FIELD = {"user_id": "user", "item_id": "item", "timestamp": "time"}


class LogColumns:
    """The indices of the columns of `table` that `request` needs.

    The constructor uses only the headers. Call `resolve_time_of_day_column` after `table.load`.

    Attributes:
        by_role: The column of each role that the log has.
        by_filter: The column for each name in `request.filter_columns` that the log has.
        time_of_day_column: The column of a time of day that is added to the time column.
    """

    def __init__(self, table: Table, request: LogRequest) -> None:
        self.table = table
        self.request = request
        self.path = table.relations[0].path
        self.by_role = self._resolve_roles()
        self.by_filter = self._resolve_filter_columns()
        self.time_of_day_column: int | None = None
        self._date_and_time_columns = self._find_date_and_time_columns()

    def get_indices(self) -> set[int]:
        """Return the columns that must be loaded."""
        return {
            *self.by_role.values(),
            *self.by_filter.values(),
            *(self._date_and_time_columns or ()),
        }

    def get_labels(self) -> dict[str, str]:
        """Return the label of each role's column."""
        return {role: self.table.header[column] for role, column in self.by_role.items()}

    def list_unused_labels(self) -> list[str]:
        """Return the labels of the columns that have no role."""
        used = {*self.by_role.values(), self.time_of_day_column}
        return [
            label for column, label in enumerate(self.table.header) if label and column not in used
        ]

    def _find_column(self, relation: Relation, role: str) -> int | None:
        """Return the role's column index in `relation`, or None for an absent optional role."""
        label = self.request.resolve_option(role)
        if label is False:
            if role in self.request.required_roles:
                raise SpectralError(f"the {role} column cannot be ignored: the model requires it")
            return None
        column = find_column(relation.path, relation.header, role, label)
        is_stored = getattr(self.request.options, role) is None
        if column is None and is_stored and self.request.is_schema_optional:
            label = None
            column = find_column(relation.path, relation.header, role, label)
        if column is None and (label is not None or role in self.request.required_roles):
            raise SpectralError(
                describe_missing_column(relation.path, relation.header, role, label)
            )
        return column

    def _resolve_roles(self) -> dict[str, int]:
        """Return the column index of each role in the first file.

        `Table.load` finds the same labels in the other files. A role that only a later file has is
        an error.
        """
        first = self.table.relations[0]
        columns = {}
        for role in self.request.roles:
            for relation in self.table.relations:
                column = self._find_column(relation, role)
                if column is None:
                    continue
                if relation is not first:
                    raise SpectralError(
                        f"{first.path} has no column {relation.header[column]}, "
                        f"but {relation.path} has one"
                    )
                columns[role] = column
                break
        if columns["user"] == columns["item"]:
            raise SpectralError(
                f"user and item must differ, got the column {first.header[columns['user']]} twice"
            )
        if self.request.options.time_format and "time" not in columns:
            raise SpectralError(
                "time_format requires a time column, but none was found: set --time"
            )
        return columns

    def _resolve_filter_columns(self) -> dict[str, int]:
        """Match each name in `val_interval` as a label, or as a field that `convert` writes."""
        columns = {}
        for name in self.request.filter_columns:
            role = _ROLES_BY_FIELD.get(name, name)
            stored_label = getattr(self.request.schema, role) if role in ROLES else None
            # `convert` always names the rating field `rating`, so for that name the stored rating
            # column takes precedence over a column with the same label.
            labels = [stored_label, name] if role == "rating" else [name, stored_label]
            matches = [match_label(self.table.header, label) for label in labels if label]
            matches.append(match_role(self.table.header, role))
            column = next((indices[0] for indices in matches if indices), None)
            if column is not None:
                columns[name] = column
            elif not self.request.is_schema_optional:
                raise SpectralError(
                    f"val_interval needs the column {name}, which is not in {self.path}"
                )
        return columns

    def _find_date_and_time_columns(self) -> tuple[int, int] | None:
        """Return the columns of the date and the time of day, if the log may have both."""
        schema = self.request.schema
        header = self.table.header
        if "time" not in self.by_role or self.request.options.time is not None:
            return None
        if schema.time and match_label(header, schema.time):
            if schema.time_of_day is None:
                return None
            time_columns = match_label(header, schema.time_of_day)
            if not (time_columns or self.request.is_schema_optional):
                message = describe_missing_column(self.path, header, "time", schema.time_of_day)
                raise SpectralError(message)
            return (self.by_role["time"], time_columns[0]) if time_columns else None
        date_columns = match_names(header, DATE_NAMES)
        time_columns = match_names(header, TIME_OF_DAY_NAMES)
        if (
            date_columns
            and time_columns
            and self.by_role["time"] in (date_columns[0], time_columns[0])
        ):
            return date_columns[0], time_columns[0]
        return None

    def resolve_time_of_day_column(self) -> None:
        """Decide from its cells whether a time column next to a date column is a time of day.

        If its first value is like `09:30`, the date column gets the role `time`, and the other
        becomes `time_of_day_column`. If it has full timestamps, the roles do not change.

        Raises:
            SpectralError: If it has only small numbers such as `930`, which can be either.
        """
        if self._date_and_time_columns is None:
            return
        date_column, time_of_day_column = self._date_and_time_columns
        example = self.table.find_first_text(time_of_day_column) or "0:00"
        if TIME_OF_DAY_PATTERN.fullmatch(example):
            self.by_role["time"] = date_column
            self.time_of_day_column = time_of_day_column
        elif is_number(example):
            numbers = self.table.parse_numbers(time_of_day_column)
            if np.nanmax(numbers) <= _MAX_NUMERIC_TIME_OF_DAY:
                date_label = self.table.header[date_column]
                cause = f"may be a time of day for {date_label}: select one of the two with --time"
                raise self.table.create_cell_error(time_of_day_column, ~np.isnan(numbers), cause)

    def describe_layout(self) -> str:
        """Return the file formats and the label of each role, for a message."""
        relations = self.table.relations
        labels = self.get_labels()
        if self.time_of_day_column is not None:
            labels["time"] += f" + {self.table.header[self.time_of_day_column]}"
        formats = " and ".join(dict.fromkeys(relation.format_name for relation in relations))
        if len(relations) > 1:
            formats = f"{len(relations)} files of {formats}"
        return ", ".join([formats, *(f"{role}: {label}" for role, label in labels.items())])

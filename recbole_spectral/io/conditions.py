"""Evaluate a `where` condition. The condition, not the file's content, decides a column's type.

DuckDB parses the condition. Each column reference is then replaced with a view, which is an SQL
expression that converts the column: to stripped text if it is compared with a string, to a number
if it is compared with a number, and to a timestamp if it is compared with a date. A condition
therefore selects the same rows in every file format, whatever the other rows contain. The exception
is a comparison of two columns, whose types are inferred from their cells.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any

import duckdb
import numpy as np
import pandas as pd

from recbole_spectral.data.filters import RowMask
from recbole_spectral.data.ids import MAX_FLOAT64_INTEGER, strip_decimal_zeros
from recbole_spectral.data.time_ranges import estimate_units_per_second
from recbole_spectral.errors import SpectralError
from recbole_spectral.io.columns import match_label
from recbole_spectral.io.database import Database, quote_text
from recbole_spectral.io.relations import VALID_ROW
from recbole_spectral.io.table import Table, build_number_sql
from recbole_spectral.io.text_files import DECODING_ERROR_MARKER
from recbole_spectral.io.timestamps import Timestamps, infer_formats, is_number

type Node = dict[str, Any]  # a node of DuckDB's JSON syntax tree
_ISO_DATE = re.compile(r"\d{4}-\d\d?-\d\d?([ T]\d.*)?")
_EQUALITY_TYPES = ("EQUAL", "NOTEQUAL", "DISTINCT_FROM", "NOT_DISTINCT_FROM")
_MAX_DECIMAL = 1e29  # the range of DECIMAL(38, 9), which represents 64-bit IDs exactly
# The arguments of these functions can have any common type, like the operands of a comparison.
_POLYMORPHIC_FUNCTIONS = ("contains", "list_contains", "nullif", "ifnull", "greatest", "least")


class _Type(StrEnum):
    TEXT = auto()
    # Tested for equality with a string such as '5', which matches the number 5 and the cells "5"
    # and "5.0", but not "05".
    NUMERIC_TEXT = auto()
    NUMBER = auto()
    TIME = auto()
    UNKNOWN = auto()  # no literal or function constrains the column, as in `a > b`


@dataclass(frozen=True)
class _Reference:
    """An occurrence of a column in the condition, and the type that its context implies."""

    node: Node
    column: int
    expected_type: _Type


def _iter_children(node: object) -> Iterator[Node]:
    """Yield the nearest expression nodes inside `node`."""
    if not isinstance(node, dict | list):
        return
    for value in node.values() if isinstance(node, dict) else node:
        if isinstance(value, dict) and "class" in value:
            yield value
        else:
            yield from _iter_children(value)


def _iter_column_nodes(node: Node) -> Iterator[Node]:
    if node["class"] == "COLUMN_REF":
        yield node
    for child in _iter_children(node):
        yield from _iter_column_nodes(child)


def _is_time_cast(node: Node) -> bool:
    return node["type_expr"].get("type_name", "").upper().startswith(("DATE", "TIMESTAMP"))


def _infer_literal_type(node: Node) -> _Type:
    """Return the type that an expression imposes on a column with which it is compared."""
    if node["class"] == "CAST":
        return _Type.TIME if _is_time_cast(node) else _Type.UNKNOWN
    if node.get("function_name") == "list_value":
        return _infer_common_type(node)
    literal = node.get("literal", {})
    if literal.get("kind") in ("INTEGER", "NUMERIC"):
        return _Type.NUMBER
    if literal.get("kind") != "STRING":
        return _Type.UNKNOWN
    if _ISO_DATE.fullmatch(literal["text"]):
        return _Type.TIME
    return _Type.NUMERIC_TEXT if is_number(literal["text"]) else _Type.TEXT


def _strip_literal_zeros(node: Node) -> None:
    """Convert each string such as '5.0' in `node` to '5', as in a NUMERIC_TEXT view."""
    if node.get("literal", {}).get("kind") == "STRING":
        node["literal"]["text"] = strip_decimal_zeros(node["literal"]["text"])
    for child in _iter_children(node):
        _strip_literal_zeros(child)


def _infer_common_type(node: Node) -> _Type:
    """Return the type that the literals among the children of `node` impose on their siblings."""
    types = set(map(_infer_literal_type, _iter_children(node)))
    priority = (_Type.TEXT, _Type.TIME, _Type.NUMBER, _Type.NUMERIC_TEXT)
    return next((candidate for candidate in priority if candidate in types), _Type.UNKNOWN)


class Condition:
    """A parsed condition on the columns of `header`.

    Args:
        database: The database whose parser and function catalog are used.
        text: An SQL expression.
        header: The labels of the table's columns.
        allow_missing_columns: Drop each `AND` term that uses a column that is not in `header`.

    Attributes:
        terms: The operands of the top-level `AND`, or else the entire condition.
        columns: The indices of the columns that the condition uses.
    """

    def __init__(
        self, database: Database, text: str, header: list[str], allow_missing_columns: bool = False
    ) -> None:
        self.database = database
        self.text = text
        self.header = header
        self.tree = self._parse()
        (root,) = self.tree["statements"][0]["node"]["select_list"]
        self.terms = root["children"] if root["type"] == "CONJUNCTION_AND" else [root]
        if allow_missing_columns:
            self.terms = [
                term
                for term in self.terms
                if all(map(self._match_column, _iter_column_nodes(term)))
            ]
        self.references = [
            reference
            for term in self.terms
            for reference in self._find_references(term, _Type.UNKNOWN)
        ]
        self.columns = {reference.column for reference in self.references}

    def _create_error(self, cause: str) -> SpectralError:
        cause = cause.partition("\n")[0]
        hint = f"it must be an SQL expression on the columns {', '.join(filter(None, self.header))}"
        return SpectralError(f"where {self.text!r} is invalid: {cause}; {hint}")

    def _parse(self) -> Node:
        sql = quote_text(f"SELECT ({self.text}\n)")
        tree = json.loads(self.database.query(f"SELECT json_serialize_sql({sql})")[0][0])
        if tree["error"]:
            raise self._create_error(tree["error_message"])
        statement, *extra_statements = (statement["node"] for statement in tree["statements"])
        has_clauses = statement.get("where_clause") or statement.get("modifiers")
        if extra_statements or has_clauses or len(statement.get("select_list", ())) != 1:
            raise self._create_error("it must be one expression")
        return tree

    def _match_column(self, node: Node) -> list[int]:
        return match_label(self.header, node["column_names"][0])

    def _find_references(self, node: Node, expected_type: _Type) -> Iterator[_Reference]:
        if expected_type == _Type.NUMERIC_TEXT and _infer_literal_type(node) == expected_type:
            _strip_literal_zeros(node)
        if node["class"] == "COLUMN_REF":
            matches = self._match_column(node)
            if len(matches) > 1:
                raise self._create_error(f"two columns are named {self.header[matches[0]]}")
            yield from (_Reference(node, column, expected_type) for column in matches)
            return
        children = list(_iter_children(node))
        types = self._infer_child_types(node, children, expected_type)
        for child, child_type in zip(children, types, strict=True):
            yield from self._find_references(child, child_type)

    def _infer_child_types(
        self, node: Node, children: list[Node], expected_type: _Type
    ) -> list[_Type]:
        """Return the expected type of each child of `node`, which itself has `expected_type`."""
        if node["class"] == "WINDOW":
            partition_node_ids = [id(key) for key in node["partitions"]]
            return [
                _Type.TEXT if id(child) in partition_node_ids else _Type.UNKNOWN
                for child in children
            ]
        if node["class"] == "CAST":
            return [_Type.TIME if _is_time_cast(node) else _Type.TEXT] * len(children)
        if node["class"] == "FUNCTION" and node["function_name"] not in _POLYMORPHIC_FUNCTIONS:
            return self._infer_argument_types(node["function_name"], len(children))
        common_type = _infer_common_type(node)
        is_equality = node["type"].removeprefix("COMPARE_") in _EQUALITY_TYPES
        if is_equality and all(child["class"] == "COLUMN_REF" for child in children):
            common_type = _Type.NUMERIC_TEXT
        elif common_type == _Type.NUMERIC_TEXT and re.search("THAN|BETWEEN", node["type"]):
            common_type = _Type.NUMBER  # As text, "10" would be less than '5'.
        elif node["class"] == "SUBQUERY":
            common_type = _infer_common_type(node["subquery"])
        elif common_type == _Type.UNKNOWN and node["class"] != "COMPARISON":
            common_type = expected_type
        return [common_type] * len(children)

    def _infer_argument_types(self, function_name: str, argument_count: int) -> list[_Type]:
        """Return the expected type of each argument, from the function's signatures in DuckDB."""
        signatures = self.database.query(f"""SELECT parameter_types FROM duckdb_functions()
            WHERE function_name = {quote_text(function_name)}""")
        types = []
        for index in range(argument_count):
            accepted = {parameters[index] for (parameters,) in signatures if parameters[index:]}
            if accepted & {"DOUBLE", "BIGINT"}:
                types.append(_Type.UNKNOWN if "TIMESTAMP" in accepted else _Type.NUMBER)
            elif accepted & {"TIMESTAMP", "DATE"}:
                types.append(_Type.TIME)
            else:
                is_text = "VARCHAR" in accepted or function_name.startswith("concat")
                types.append(_Type.TEXT if is_text else _Type.UNKNOWN)
        return types

    def evaluate(self, table: Table, parse_times: Callable[[int], Timestamps]) -> RowMask:
        """Return a mask of the rows of `table` for which the condition is true.

        Args:
            table: A table that has loaded `columns`, and has dropped only blank rows.
            parse_times: Parses a column of `table` as timestamps.
        """
        if not (self.terms and len(table.rows)):
            return np.ones(len(table.rows), dtype=bool)
        views = _TypedViews(table, parse_times)
        for reference in self.references:
            reference.node["column_names"][0] = views.add(reference.column, reference.expected_type)
        predicate = " AND ".join(f"({self._format_sql(term)})::BOOLEAN" for term in self.terms)
        source = views.build_query()
        # The user's SQL must not read files.
        self.database.query("SET enable_external_access = false")
        try:
            # Joins and windows reorder rows, so the result is a set of row IDs.
            row_ids = self.database.query_array(f"""SELECT row_id
                FROM (SELECT row_id, {predicate} AS is_selected FROM ({source}))
                WHERE is_selected""")
        except duckdb.Error as error:
            raise self._create_error(str(error)) from None
        is_selected = np.zeros(table.offsets[-1], dtype=bool)
        is_selected[row_ids] = True
        return is_selected[table.rows]

    def _format_sql(self, term: Node) -> str:
        """Convert a node of the syntax tree back to an SQL expression."""
        self.tree["statements"][0]["node"]["select_list"] = [term]
        sql = f"SELECT json_deserialize_sql({quote_text(json.dumps(self.tree))})"
        return self.database.query(sql)[0][0].removeprefix("SELECT ")


class _TypedViews:
    """The SQL expressions that present a table's columns with the types that a condition needs."""

    def __init__(self, table: Table, parse_times: Callable[[int], Timestamps]) -> None:
        self.table = table
        self.parse_times = parse_times
        self.expressions: dict[str, str] = {}
        # The parsed timestamps of each column N that has a time view, under the SQL name `sN`.
        self.seconds: dict[str, np.ndarray] = {}

    def add(self, column: int, expected_type: _Type) -> str:
        """Add a view of `column`, and return its name."""
        # The position distinguishes labels that differ only in letter case, which DuckDB ignores.
        name = f"{self.table.header[column]} (column {column + 1}) as {expected_type}"
        if name not in self.expressions:
            self.expressions[name] = self._build_expression(column, expected_type)
        return name

    def build_query(self) -> str:
        """Return SQL that selects `row_id` and every view for the valid rows."""
        views = ["row_id"]
        for name, expression in self.expressions.items():
            identifier = name.replace('"', '""')
            views.append(f'{expression} AS "{identifier}"')
        source = f"(SELECT rowid AS row_id, * FROM {self.table.sql_name})"
        if self.seconds:
            frame = pd.DataFrame(self.seconds | {"row_id": self.table.rows})
            self.table.database.connection.register("seconds", frame)
            source += " JOIN seconds USING (row_id)"
        return f"SELECT {', '.join(views)} FROM {source} WHERE state = {VALID_ROW}"

    def _build_expression(self, column: int, expected_type: _Type) -> str:
        is_text = self.table.types[column] == "VARCHAR"
        if expected_type == _Type.TIME:
            return self._build_time(column)
        if expected_type != _Type.TEXT and not is_text:
            is_float = self.table.types[column] in ("FLOAT", "DOUBLE")
            return f"nullif(c{column}, 'NaN')" if is_float else f"c{column}"
        if expected_type == _Type.NUMBER:
            return self._build_number(column)
        if expected_type == _Type.UNKNOWN:
            if not np.ma.is_masked(self.table.compute_array(build_number_sql(f"c{column}"))):
                return self._build_number(column)
            if infer_formats(self.table.find_first_text(column) or ""):
                return self._build_time(column)
        text = self._build_text(column)
        if expected_type == _Type.NUMERIC_TEXT:
            return rf"regexp_replace({text}, '^(-?\d+)\.0+$', '\1')"
        return text

    def _build_text(self, column: int) -> str:
        text = f"c{column}::VARCHAR"
        is_invalid = self.table.compute_array(
            f"contains({text}, '{DECODING_ERROR_MARKER}')"
        ).filled(False)
        if is_invalid.any():
            raise self.table.create_encoding_error(column, is_invalid)
        return f"nullif(trim({text}, ' \t\r\n\xa0'), '')"

    def _build_number(self, column: int) -> str:
        """Return SQL for the column as DOUBLE, or as DECIMAL if DOUBLE would round its integers."""
        values = self.table.parse_numbers(column, allow_infinity=True)
        number = f"nullif({build_number_sql(f'c{column}')}, 'NaN')"
        magnitudes = np.abs(values)
        if (magnitudes >= MAX_FLOAT64_INTEGER).any() and not (magnitudes >= _MAX_DECIMAL).any():
            return f"coalesce(TRY_CAST(c{column} AS DECIMAL(38, 9)), {number}::DECIMAL(38, 9))"
        return number

    def _build_time(self, column: int) -> str:
        times = self.parse_times(column).values
        latest = np.fmax.reduce(times, initial=0)
        self.seconds[f"s{column}"] = times / estimate_units_per_second(latest)
        return f"to_timestamp(s{column})"

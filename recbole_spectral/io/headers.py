"""Detect the layout of a text log.

A log has columns below a header, columns without a header, or LightGCN's item lists, in which each
line has a user and all of that user's items.
"""

import re
from collections.abc import Hashable, Mapping, Sequence
from secrets import token_hex

import pandas as pd

from recbole_spectral.errors import SpectralError
from recbole_spectral.io.columns import POSITION_LABEL, match_role
from recbole_spectral.io.database import Database, quote_path, quote_text
from recbole_spectral.io.relations import Relation, open_delimited_text, open_query
from recbole_spectral.io.schema import InputSchema, ReadOptions
from recbole_spectral.io.table import MISSING_VALUES
from recbole_spectral.io.text_files import SEPARATORS, Header, TextFile, split_cells

ITEM_LISTS_FORMAT = "item lists"
MOVIELENS_FORMAT = "MovieLens"
_MOVIELENS_LABELS = ("user", "item", "rating", "time")


def open_text_log(
    database: Database,
    options: ReadOptions,
    schema: InputSchema,
    label_sets: Sequence[Mapping[str, Hashable]],
    file: TextFile,
) -> Relation:
    """Detect the layout of a text log, and describe its rows.

    Args:
        database: The database that will read the rows.
        options: The user's explicit arguments.
        schema: The schema of earlier logs.
        label_sets: One or two mappings from the roles "user" and "item" to a column label. The
            first has the explicit or stored labels. The second, which exists if the stored labels
            are optional, has only the explicit ones. A header can match either. A label of None
            stands for any of the role's `COMMON_NAMES`, such as `user_id`.
        file: The log.
    """
    labels = label_sets[-1]

    def is_header(cells: list[str]) -> bool:
        return all(
            any(match_role(cells, role, label_set[role]) for label_set in label_sets)
            for role in labels
        )

    # Do not search for a header if the columns are selected by position, because a data row with
    # the cells "1" and "2" would match those labels.
    is_positional = any(str(getattr(options, role)).isdigit() for role in labels) or all(
        POSITION_LABEL.fullmatch(str(label)) for label in labels.values()
    )
    if not (is_positional or options.item_lists):
        header = file.find_header(is_header)
        if header:
            return open_delimited_text(database, file, header)
    has_labels = any(label is not None for label in labels.values())
    has_only_integers = re.fullmatch(r"[\d ]+", file.first_line)
    if options.item_lists or (has_only_integers and not any(label_sets[0].values())):
        return _open_item_lists(database, file, options.item_lists or schema.item_lists)
    header, has_header = _sniff_header(database, file)
    relation = open_delimited_text(database, file, header)
    if has_header:
        return relation
    if header.separator == "::" and not has_labels:
        # MovieLens has a fixed column order. Any further column keeps its positional label.
        relation.labels = [*_MOVIELENS_LABELS, *header.cells[4:]][: len(header.cells)]
        relation.format_name = MOVIELENS_FORMAT
    elif any(
        POSITION_LABEL.fullmatch(str(label))
        for label in (*labels.values(), *label_sets[0].values())
    ):
        relation.format_name = "no header"
    else:
        names = " and ".join(str(labels[role] or role) for role in ("user", "item"))
        raise SpectralError(
            f"{file.path} has no header with the columns {names} (it starts with "
            f"{file.first_line[:200]!r}): set --user and --item (in Python, user= and item=) to "
            "the columns' labels, or to their positions from 1"
        )
    return relation


def _sniff_header(database: Database, file: TextFile) -> tuple[Header, bool]:
    """Detect the separator and the header of a file with DuckDB's CSV sniffer.

    The first row is a header if it has a common name of the user or item column, or if it has a
    word in a column whose other cells are numbers or dates.

    Returns:
        The layout, and whether the file has a header. Without one, the labels are "column 1",
            "column 2" and so on.
    """
    sample_path = database.directory / "sample"
    sample_path.write_text("\n".join(file.first_lines), "utf-8")
    last_line = next(filter(str.strip, reversed(file.first_lines)))
    settings = "ignore_errors=true"
    if "::" in last_line:
        settings += f", delim={quote_text('::')}"
    elif not any(separator in last_line for separator in SEPARATORS):
        settings += f", delim={quote_text(' ')}"
    ((separator, skip_count, has_header, columns),) = database.query(f"""
        SELECT Delimiter, SkipRows, HasHeader, Columns
        FROM sniff_csv({quote_path(sample_path)}, {settings})""")
    cells = split_cells(file.first_lines[skip_count], separator)
    non_text_column_cells = [
        cell for cell, column in zip(cells, columns, strict=False) if column["type"] != "VARCHAR"
    ]
    has_header &= any(
        cell[:1].isalpha() and cell not in MISSING_VALUES for cell in non_text_column_cells
    )
    has_header |= bool(match_role(cells, "user") or match_role(cells, "item"))
    labels = [
        cell if has_header and cell else f"column {position}"
        for position, cell in enumerate(cells, 1)
    ]
    return Header(skip_count + has_header, separator, labels), has_header


def _open_item_lists(database: Database, file: TextFile, is_confirmed: bool) -> Relation:
    """Read LightGCN's format, in which each line has a user and that user's items.

    A user without items becomes a row without an item. If all lines have the same number of cells
    or a user occurs twice, a file with more than two cells per line may instead have columns. It is
    then rejected, unless `is_confirmed` states that the user selected this format.
    """
    lines = pd.Series(file.read().split("\n"), dtype=object).str.split()
    lines = lines[lines.map(len) > 0]
    lengths = lines.map(len)
    users = lines.str[0]
    is_ambiguous = lengths.max() > 2 and (lengths.nunique() == 1 or users.duplicated().any())
    if is_ambiguous and not is_confirmed:
        raise SpectralError(
            f"{file.path} may contain columns, or a user and a list of items on each line: select "
            "the layout with --user 1 --item 2, or with --item_lists"
        )
    cells = pd.DataFrame({"user": users, "item": lines.str[1:]}).explode("item")
    view_name = f"item_lists_{token_hex(4)}"
    database.connection.register(view_name, cells.fillna("").astype(object))
    relation = open_query(database, file.path, ITEM_LISTS_FORMAT, view_name)
    relation.locate = lambda row: f"line {cells.index[row] + 1}"
    return relation

"""Read files that list user or item IDs, and files with the titles of items."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from recbole_spectral.config.values import PathLike
from recbole_spectral.data.ids import IdMap
from recbole_spectral.errors import SpectralError
from recbole_spectral.io.columns import match_label, match_role
from recbole_spectral.io.database import Database
from recbole_spectral.io.relations import Relation, open_delimited_text
from recbole_spectral.io.schema import InputSchema, ReadOptions
from recbole_spectral.io.sources import open_source
from recbole_spectral.io.table import Table, open_text_table
from recbole_spectral.io.text_files import MAX_HEADER_LINES, SEPARATORS, TextFile
from recbole_spectral.text import unescape_formula

_CELL_SEPARATORS = "\t,;|"
_LIST_SEPARATORS = _CELL_SEPARATORS + " []'"  # also matches a printed Python list


def match_id_column(header: list[str], role: str, label: str | None) -> list[int]:
    """Return the indices of the columns that may contain the IDs of `role`, "user" or "item".

    The first rule with a match applies: the header cell is `label`, it is a common name for the
    role such as `user_id` or `customerId`, or it is `id`.
    """
    return match_role(header, role, label) or match_role(header, role) or match_label(header, "id")


def read_ids(
    path: Path, role: str, encoding: str | None, known_ids: IdMap, label: str | None
) -> list[str]:
    """Read the distinct IDs of a file, in order of first occurrence.

    Args:
        path: A file with one ID per line, one line of IDs, or a table with a header.
        role: "user" or "item".
        encoding: The file's encoding. None is UTF-8.
        known_ids: The model's IDs, which distinguish an ID from a header or a list of IDs.
        label: The header cell of the role's column in the model's training data, if it is known.

    Raises:
        SpectralError: If the file contains none of `known_ids`, or has several columns and no
            header.
    """
    file = TextFile(path, encoding)
    lines = file.read().split("\n")

    def is_header(cells: list[str]) -> bool:
        # A single cell that contains a separator means that another separator splits this line.
        is_unsplit = len(cells) == 1 and any(separator in cells[0] for separator in SEPARATORS)
        return not is_unsplit and bool(match_id_column(cells, role, label))

    header = file.find_header(is_header) if any(map(str.strip, lines[:MAX_HEADER_LINES])) else None
    # A line that is a known ID, such as a user named `user`, is data and not a header.
    if header and not any(
        _parse_cell(line, known_ids) in known_ids for line in lines[: header.skip_count]
    ):
        with open_text_table(file, header) as table:
            column = match_id_column(header.cells, role, label)[0]
            table.load([column])
            cells = list(map(unescape_formula, table.encode(column).texts))
    else:
        cells = _parse_lines(path, lines, role, known_ids)
    ids = list(filter(None, dict.fromkeys(cells)))
    if not ids:
        raise SpectralError(f"{path} contains no {role} ID")
    if not known_ids.match_ids(ids, path).any():
        raise SpectralError(
            f"{path} contains no {role} ID of the model: its first is {ids[0][:80]!r}"
        )
    return ids


def _parse_cell(text: str, known_ids: IdMap) -> str:
    """Remove the separators and quotes that a spreadsheet adds to one cell.

    This includes the leading apostrophe that prevents an ID such as `=1` from being a formula.
    """
    text = text.strip()
    if text in known_ids and not text.startswith("'"):
        return text
    text = text.strip(_CELL_SEPARATORS + " ")
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', text)
    return unescape_formula(quoted[1].replace('""', '"').strip() if quoted else text)


def _parse_lines(path: Path, lines: list[str], role: str, known_ids: IdMap) -> list[str]:
    """Parse a file without a header: one ID per line, or all IDs on a single line.

    A line counts as several values if it is not a known ID, but splitting it yields a known ID.
    That is an error unless it is the only line. Any other unknown line is returned as one ID.
    """
    cells = [_parse_cell(line, known_ids) for line in lines]
    ids = list(filter(None, cells))
    for line_number, cell in enumerate(cells, 1):
        if not cell or cell in known_ids:
            continue
        for separators in (_CELL_SEPARATORS, _LIST_SEPARATORS):
            pieces = re.split(f"[{re.escape(separators)}]", cell)
            line_ids = [_parse_cell(piece, known_ids) for piece in pieces]
            if any(raw_id in known_ids for raw_id in line_ids):
                if len(ids) == 1:
                    return line_ids
                raise SpectralError(
                    f"{path}, line {line_number}: {cell[:80]!r} contains more than an ID. Write "
                    f"one ID per line, or add a header that labels the ID column {role}_id"
                )
    return ids


def find_title_columns(header: list[str], item_label: str | None) -> list[int]:
    """Return the columns of the item and of its title, or [] unless both exist."""
    columns = match_id_column(header, "item", item_label)[:1] + match_role(header, "title")[:1]
    return columns if len(columns) == 2 else []


def read_titles(source: PathLike, encoding: str | None, item_label: str | None) -> pd.DataFrame:
    """Read the columns `item` and `title` from a source with a row per item or per interaction."""
    error = SpectralError(f"{source} needs a header with an item_id and a title or name column")

    def open_text(file: TextFile) -> Relation:
        header = file.find_header(lambda cells: bool(find_title_columns(cells, item_label)))
        if header is None:
            raise error
        return open_delimited_text(database, file, header)

    with Database() as database, database.wrap_errors(source):
        options = ReadOptions(encoding=encoding)
        relations = open_source(database, source, options, InputSchema(), open_text)
        columns = find_title_columns(relations[0].header, item_label) if relations else []
        if not columns:
            raise error
        table = Table(database, relations)
        table.load(columns, allow_long_rows=True)
        items, titles = (
            np.array(list(map(unescape_formula, encoded.texts)), dtype=object)[encoded.codes]
            for encoded in map(table.encode, columns)
        )
    return pd.DataFrame({"item": items, "title": titles}, dtype=object)

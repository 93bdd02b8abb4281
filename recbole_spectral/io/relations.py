"""Describe one file of any supported format as a relation that DuckDB can read."""

import io
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from secrets import token_hex

import pandas as pd

from recbole_spectral.errors import SpectralError
from recbole_spectral.io.columns import normalize_name
from recbole_spectral.io.csv_quotes import CsvRows
from recbole_spectral.io.database import Database, quote_path, quote_text
from recbole_spectral.io.text_files import MAX_LINE_LENGTH, Header, TextFile
from recbole_spectral.progress import track_progress

# The values of the SQL column `state`, which classifies each row that a relation's query returns.
VALID_ROW = 0
IGNORED_ROW = 1  # blank, or a repetition of the header
LONG_ROW = 2  # more cells than the header
# This many columns are read beyond the header's width, to detect rows with too many cells.
_EXTRA_COLUMN_COUNT = 8
_JSON_CHUNK_SIZE = 1 << 23  # characters
# Copying a file must leave this much free space in the temporary directory.
_RESERVED_DISK_BYTES = 1 << 26


@dataclass
class Relation:
    """One file's columns, and the queries that read them.

    Attributes:
        path: The file, or a description of the source, for messages.
        format_name: The file format, for messages.
        labels: The labels of the columns that the file itself contains.
        iter_queries: Yields the SQL for each chunk of rows. A query has the columns `c0`, `c1` and
            so on, and `state`. It must be executed before the next query is requested, because
            all chunks of a text file are written to the same temporary file.
        types: DuckDB's type of each column. Empty if all of them are text.
        locate: Converts a row index to a location for a message, such as "line 7".
        encoding: The text encoding that the user specified.
        partition: Constant columns from the `key=value` names of parent directories.
    """

    path: Path | str
    format_name: str
    labels: list[str]
    iter_queries: Callable[[], Iterable[str]]
    types: list[str] = field(default_factory=list)
    locate: Callable[[int], str] = lambda row: f"row {row + 1}"
    encoding: str | None = None
    partition: dict[str, str | None] = field(default_factory=dict)

    @property
    def header(self) -> list[str]:
        """The labels of the file's columns, followed by those of the partition columns."""
        return [*self.labels, *self.partition]

    def get_type(self, column: int) -> str:
        """Return the DuckDB type of a column of `header`."""
        return self.types[column] if column < len(self.types) else "VARCHAR"

    def get_expression(self, column: int) -> str:
        """Return the SQL that selects a column of `header` from one of the queries."""
        if column < len(self.labels):
            return f"c{column}"
        value = self.partition[self.header[column]]
        return "NULL::VARCHAR" if value is None else quote_text(value)


def open_query(database: Database, path: Path, format_name: str, source: str) -> Relation:
    """Return a relation for `source`, an SQL table expression with typed columns."""
    columns = database.query(f"DESCRIBE FROM {source}")
    names = ", ".join(f"c{index}" for index in range(len(columns)))
    query = f"SELECT *, {VALID_ROW} AS state FROM {source} AS source({names})"
    labels = [column[0] for column in columns]
    return Relation(path, format_name, labels, lambda: [query], [column[1] for column in columns])


def open_parquet(database: Database, path: Path) -> Relation:
    """Return a relation for a Parquet file. `open_source` adds the partition columns."""
    source = f"read_parquet({quote_path(path)}, hive_partitioning=false)"
    return open_query(database, path, "Parquet", source)


def open_delimited_text(database: Database, file: TextFile, header: Header) -> Relation:
    """Return a relation for the rows below `header`.

    The rows are decoded one chunk at a time into a temporary file, which DuckDB reads while a
    thread decodes the next chunk.
    """
    rows = CsvRows(file, header)

    def iter_queries() -> Iterator[str]:
        chunk_path = database.directory / "chunk"
        chunks = iter(track_progress(rows.iter_chunks(), f"Reading {file.path.name}", None))
        chunk = next(chunks, None)
        with ThreadPoolExecutor(1) as pool:
            while chunk is not None:
                chunk_path.write_bytes(chunk.encode())
                query = _build_csv_query(chunk_path, header, has_quotes='"' in chunk)
                next_chunk = pool.submit(next, chunks, None)
                yield query
                chunk = next_chunk.result()

    return Relation(
        file.path,
        "delimited text",
        header.cells,
        iter_queries,
        locate=rows.locate_row,
        encoding=file.encoding,
    )


def _build_csv_query(path: Path, header: Header, has_quotes: bool) -> str:
    """Return SQL that reads a chunk as text columns, and computes each row's `state`.

    A quoted cell can span lines, so a chunk with quotes is parsed by one thread. Only a row that
    starts with whitespace, a byte order mark or the header's first character can be blank or a
    repeated header, so all other rows skip the slow comparison with the header.
    """
    width = len(header.cells)
    names = [f"c{index}" for index in range(width + _EXTRA_COLUMN_COUNT)]
    cells = ", ".join(names[:width])
    extra_cells = ", ".join(names[width:])
    normalized_row = f"lower(regexp_replace(concat({cells}), '[\\s_\ufeff-]', '', 'g'))"
    normalized_header = quote_text(normalize_name("".join(header.cells)))
    initial = header.cells[0][:1]
    initial_code_points = [
        ord(character) for character in " \t\ufeff" + initial.lower() + initial.upper()
    ]
    return f"""SELECT *, CASE
        WHEN coalesce({extra_cells}) IS NOT NULL AND trim(concat({extra_cells})) <> ''
            THEN {LONG_ROW}
        WHEN unicode(c0) NOT IN {tuple(initial_code_points)} THEN {VALID_ROW}
        WHEN {normalized_row} = {normalized_header} OR trim(concat({cells}), ' \t') = ''
            THEN {IGNORED_ROW}
        ELSE {VALID_ROW} END AS state
        FROM read_csv({quote_path(path)}, delim={quote_text(header.separator)},
        columns={dict.fromkeys(names, "VARCHAR")}, quote='"', escape='"', header=false,
        auto_detect=false, null_padding=true, strict_mode=false, parallel={not has_quotes},
        hive_partitioning=false, new_line='\\n', max_line_size={MAX_LINE_LENGTH + 1})"""


def open_json(database: Database, file: TextFile) -> Relation:
    """Return a relation for JSON Lines or a JSON array of objects.

    Every value is read as text, so the type of a key may differ between objects.
    """
    path = _copy_as_utf8(database, file)
    objects = f"read_json_objects({quote_path(path)}, format='auto', hive_partitioning=false)"
    key_lists = database.query(f"SELECT DISTINCT json_keys(json) FROM {objects} ORDER BY ALL")
    labels = list(dict.fromkeys(key for (keys,) in key_lists for key in keys or ()))
    # Each key becomes a JSON Pointer (RFC 6901), in which `~` and `/` must be escaped.
    pointers = ("/" + label.replace("~", "~0").replace("/", "~1") for label in labels)
    cells = [
        f"json ->> {quote_text(pointer)} AS c{index}" for index, pointer in enumerate(pointers)
    ]
    query = f"SELECT {', '.join([*cells, f'{VALID_ROW} AS state'])} FROM {objects}"
    return Relation(file.path, "JSON", labels, lambda: [query], encoding=file.encoding)


def _copy_as_utf8(database: Database, file: TextFile) -> Path:
    """Write `file` as uncompressed UTF-8 to a temporary file, and return its path.

    DuckDB's JSON reader supports no other encoding, and only some compression formats.
    """
    path = database.directory / f"{token_hex(4)}-{file.path.name}.utf8"
    with file.open() as source, path.open("wb") as target:
        while chunk := source.read(_JSON_CHUNK_SIZE).encode():
            if shutil.disk_usage(path).free < len(chunk) + _RESERVED_DISK_BYTES:
                raise SpectralError(
                    f"{file.path} does not fit in the temporary directory "
                    f"{database.directory.parent}: set TMPDIR to a larger one"
                )
            target.write(chunk)
    return path


def convert_sheet(
    database: Database, file: TextFile, sheet: str | None, stored_sheet: str | None
) -> TextFile:
    """Convert one sheet of a workbook to a temporary CSV file.

    The sheet is `sheet` if that is set, otherwise the only nonempty sheet, otherwise
    `stored_sheet`, from which the model's earlier logs were read.
    """
    engine = next((name for name in ("python_calamine", "openpyxl") if find_spec(name)), None)
    if engine is None:
        raise SpectralError(f"{file.path} needs the extra `excel`: recbole-spectral[excel]")
    with file.open_bytes() as stream:
        content = io.BytesIO(stream.read())
    try:
        frames = pd.read_excel(
            content,
            sheet_name=None,
            header=None,
            dtype=object,
            na_filter=False,
            engine=engine.removeprefix("python_"),
        )
    except Exception as error:  # Each engine has its own exception classes.
        raise SpectralError(f"{file.path} is not an Excel file: {error}") from None
    names = [name for name, frame in frames.items() if len(frame)]
    sheet = sheet or (names[0] if len(names) == 1 else stored_sheet)
    if sheet not in names:
        raise SpectralError(f"{file.path} has the sheets {names}: select one with --sheet")
    path = database.directory / f"{token_hex(4)}.csv"
    frames[sheet].to_csv(path, header=False, index=False)
    return TextFile(file.path, content_path=path)

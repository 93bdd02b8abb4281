"""Open a file, a directory or a glob pattern as one relation per file."""

import glob
import re
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from recbole_spectral.config.values import PathLike
from recbole_spectral.errors import SpectralError
from recbole_spectral.io.database import Database
from recbole_spectral.io.relations import Relation, convert_sheet, open_json, open_parquet
from recbole_spectral.io.schema import InputSchema, ReadOptions
from recbole_spectral.io.text_files import TextFile

_FORMAT_NAMES = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "JSON"),
    **dict.fromkeys((".parquet", ".pq"), "Parquet"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "Excel"),
}
# The file formats to which each option applies.
_FORMATS_BY_OPTION = {"encoding": {"text", "JSON"}, "sheet": {"Excel"}, "item_lists": {"text"}}
# The names that are skipped in a directory: markers such as Spark's _SUCCESS, Office lock files,
# documentation, Windows metadata, and RecBole's feature files.
_NON_DATA_NAME = re.compile(
    r"_.*|~\$.*|(readme|licen[sc]e)(\.\w+)?|thumbs\.db|desktop\.ini|.*\.(md|item|user|kg|link)",
    re.IGNORECASE,
)
# Hive and Spark write this value in a `key=value` directory name for NULL.
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def list_files(source: PathLike) -> list[Path]:
    """Return the data files of a file, directory or glob pattern, sorted by path."""
    path = Path(source)
    if path.is_file():
        return [path]
    pattern = glob.escape(str(path)) + "/**" if path.is_dir() else str(path)
    # Unlike `Path.glob`, `glob.glob` skips hidden files.
    matches = map(Path, glob.glob(pattern, recursive=True))  # noqa: PTH207
    files = sorted(file for file in matches if file.is_file())
    if path.is_dir():
        files = [
            file
            for file in files
            if not any(map(_NON_DATA_NAME.fullmatch, file.relative_to(path).parts))
        ]
    if not files:
        raise SpectralError(f"there is no file {'of data in' if path.is_dir() else 'at'} {source}")
    return files


def open_source(
    database: Database,
    source: PathLike,
    options: ReadOptions,
    schema: InputSchema,
    open_text: Callable[[TextFile], Relation],
) -> list[Relation]:
    """Return a relation for each file of `source` that is not empty.

    Args:
        database: The database that will read the relations.
        source: A file, a directory or a glob pattern.
        options: Explicit options. One that applies to none of the files is an error.
        schema: The stored encoding and sheet, which files of other formats ignore.
        open_text: Finds the header of a text file or sheet, and describes its rows.
    """
    files = [TextFile(path, options.encoding or schema.encoding) for path in list_files(source)]
    format_names = [_FORMAT_NAMES.get(file.suffix, "text") for file in files]
    for option, formats in _FORMATS_BY_OPTION.items():
        if option in options.list_explicit_names() and formats.isdisjoint(format_names):
            raise SpectralError(f"{option} does not apply to {format_names[0]} files")
    relations = []
    for file, format_name in zip(files, format_names, strict=True):
        with database.wrap_errors(file.path):
            if format_name == "Parquet":
                relation = open_parquet(database, file.path)
            elif format_name == "Excel":
                relation = open_text(convert_sheet(database, file, options.sheet, schema.sheet))
                relation.format_name = "Excel"
            elif file.is_blank():
                continue
            elif format_name == "JSON":
                relation = open_json(database, file)
            else:
                relation = open_text(file)
        if relation.labels:
            partition = _parse_partition(Path(source), file.path)
            relation.partition = {
                key: value for key, value in partition.items() if key not in relation.labels
            }
            relations.append(relation)
    # An empty JSON Lines file is a valid log without rows, but an empty text file lacks its header.
    if not relations and "text" in format_names:
        raise SpectralError(f"{source} is empty")
    return relations


def _parse_partition(source: Path, file: Path) -> dict[str, str | None]:
    """Return the partition values in the `key=value` directory names of the path `file`.

    Only the directories below `source` count. For a glob pattern, those are the directories from
    its first wildcard on.
    """
    if source.exists():
        prefix_length = len(source.parts)
    else:
        prefix_length = len(list(takewhile(lambda name: not glob.has_magic(name), source.parts)))
    pairs = (name.split("=", 1) for name in file.parts[prefix_length:-1] if "=" in name)
    return {key: None if value == _NULL_PARTITION else unquote(value) for key, value in pairs}

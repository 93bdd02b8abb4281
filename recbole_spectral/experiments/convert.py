"""Convert logs of any supported format to RecBole's atomic files."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import duckdb
import numpy as np
import pandas as pd

from recbole_spectral.config.feature_options import FeatureOptions
from recbole_spectral.config.values import PathLike, to_path_list
from recbole_spectral.data.ids import IdMap
from recbole_spectral.data.interactions import SPLIT_NAMES
from recbole_spectral.data.time_ranges import require_same_unit
from recbole_spectral.errors import SpectralError
from recbole_spectral.io.atomic_items import format_item_file
from recbole_spectral.io.atomic_writes import atomic_write_group
from recbole_spectral.io.database import Database, quote_text
from recbole_spectral.io.item_features import FeatureRequest, read_item_features
from recbole_spectral.io.locks import lock_file
from recbole_spectral.io.logs import LOGGED_ROW_COUNT, Log, read_log
from recbole_spectral.io.output import require_writable
from recbole_spectral.io.schema import (
    ID_ROLES,
    SCHEMA_FILE_NAME,
    InputSchema,
    LogRequest,
    ReadOptions,
    SchemaRecord,
)
from recbole_spectral.io.table import MISSING_ID_REASON, DroppedRows

logger = logging.getLogger(__name__)

_FIELD_LABELS = {
    "user": "user_id:token",
    "item": "item_id:token",
    "rating": "rating:float",
    "time": "timestamp:float",
    "weight": "weight:float",
}
_SUFFIXES = {  # The suffixes of the target files, by the number of sources.
    1: [".inter"],
    2: [".train.inter", ".test.inter"],
    3: [".train.inter", ".valid.inter", ".test.inter"],
}
_MAX_INTEGER = 1e15  # Integers below this are exact in float64, and are written without ".0".


@dataclass
class Converted:
    """A summary of one source that `convert` has written as an atomic file.

    Attributes:
        source: The file, directory or glob pattern that was read.
        target: The `.inter` file that was written.
        read_as: The detected file format, and the column of each role.
        rows: The number of rows written.
        users: The number of distinct users.
        items: The number of distinct items.
        repeated_pairs: The number of rows that repeat a (user, item) pair. They are written;
            RecBole's `rm_dup_inter` removes them.
        dropped: The number of rows that were dropped for a missing ID.
        first_dropped: The location of the first such row, such as "line 7".
        left_out: The count and first location of all dropped rows, by reason.
        unused_columns: The labels of the columns that were not written.
    """

    source: Path
    target: Path
    read_as: str
    rows: int
    users: int
    items: int
    repeated_pairs: int
    dropped: int
    first_dropped: str | None
    left_out: dict[str, DroppedRows]
    unused_columns: list[str] = field(default_factory=list)


def convert(
    sources: PathLike | Sequence[PathLike],
    dataset: str,
    data_path: PathLike = "dataset",
    *,
    user: str | None = None,
    item: str | None = None,
    rating: str | None = None,
    time: str | Literal[False] | None = None,
    weight: str | None = None,
    where: str | None = None,
    time_format: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    item_lists: bool = False,
    item_features: PathLike | None = None,
    feature_types: Mapping[str, str] | None = None,
    overwrite: bool = False,
) -> list[Converted]:
    r"""Convert logs to RecBole's atomic files in `data_path/dataset/`.

    A column is specified by its label or by its position from 1. By default, the column with a
    common name, such as `user_id` or `timestamp`, is used.

    Args:
        sources: One file, directory or glob pattern; two for train and test; or three for train,
            valid and test. A directory with LightGCN's `train.txt` and `test.txt` counts as those
            files. Files that are named after their splits may be in any order.
        dataset: The name of the dataset, which names its directory and files.
        data_path: The parent directory of all datasets.
        user: The column of user IDs.
        item: The column of item IDs.
        rating: The column of ratings.
        time: The column of timestamps, or False to ignore timestamps.
        weight: The column of interaction weights. No weights are written by default.
        where: An SQL condition that selects rows, such as `"quantity > 0"`.
        time_format: The `strptime` format of the timestamps. It is inferred by default.
        encoding: The encoding of text files. The default is UTF-8.
        sheet: The name of the sheet, if an Excel workbook has several.
        item_lists: Whether each line contains a user followed by that user's items.
        item_features: A table with an item column and features, which becomes `dataset.item`.
        feature_types: By column of that table, a type that overrides the inferred one.
        overwrite: Whether to replace existing atomic files.

    Returns:
        A summary of each source, in the order train, valid, test.

    Raises:
        SpectralError: If a source is invalid or ambiguous, or if a target exists and `overwrite`
            is false. No file is changed in that case.

    Examples:
        >>> _ = Path("log.csv").write_text("user,item\n1,7\n2,7\n")
        >>> convert("log.csv", "shop")[0].target.as_posix()
        'dataset/shop/shop.inter'
    """
    paths = _resolve_split_paths(sources)
    if not re.fullmatch(r"\w[\w .+-]*", dataset):
        raise SpectralError(f"dataset must be a name, not a path, got {dataset!r}")
    targets = [Path(data_path, dataset, dataset + suffix) for suffix in _SUFFIXES[len(paths)]]
    feature_types = FeatureOptions.from_config({"feature_types": feature_types}).feature_types
    if feature_types and not item_features:
        raise SpectralError("feature_types requires item_features")
    item_targets = [Path(data_path, dataset, f"{dataset}.item")] if item_features else []
    for target in targets + item_targets:
        require_writable(target, inputs=filter(None, [*paths, item_features]))
    _require_replaceable(targets, item_targets, overwrite)
    is_lightgcn_directory = paths[0].parent in map(Path, to_path_list(sources))
    options = ReadOptions(
        user=user,
        item=item,
        rating=rating,
        time=time,
        weight=weight,
        where=where,
        time_format=time_format,
        encoding=encoding,
        sheet=sheet,
        item_lists=item_lists or is_lightgcn_directory,
    )
    logs = _read_splits(paths, options)
    item_files = {}
    if item_features:
        request = FeatureRequest(logs[0].schema.item, encoding, feature_types, sheet)
        item_files[item_targets[0]] = _convert_item_features(item_features, request, logs)
    _write_dataset(logs, targets, item_files, overwrite)
    return list(map(_summarize_log, logs, paths, targets))


def _convert_item_features(source: PathLike, request: FeatureRequest, logs: list[Log]) -> bytes:
    features = read_item_features(source, request)
    items = IdMap(
        list(dict.fromkeys(item for log in logs for item in log.frame["item"].cat.categories))
    )
    features.require_common_item(items, source)
    return format_item_file(features, items.extend(features.items, source)[0])


def _write_dataset(
    logs: list[Log], targets: list[Path], item_files: dict[Path, bytes], overwrite: bool
) -> None:
    """Replace the atomic files and their schema record, either all or none."""
    file_sizes = {}
    schema_path = targets[0].with_name(SCHEMA_FILE_NAME)
    with lock_file(schema_path), atomic_write_group() as open_file:
        # Another process may have written them meanwhile.
        _require_replaceable(targets, list(item_files), overwrite)
        for path, content in item_files.items():
            with open_file(path) as file:
                file.write(content)
        for log, target in zip(logs, targets, strict=True):
            with open_file(target) as file:
                _write_inter_file(log.frame, Path(file.name))
                file_sizes[target.name] = Path(file.name).stat().st_size
        with open_file(schema_path) as file:
            file.write(SchemaRecord(logs[0].schema, file_sizes).to_json())


def _require_replaceable(targets: list[Path], item_targets: list[Path], overwrite: bool) -> None:
    """Raise SpectralError if a target exists without `overwrite`, or would leave a stale split.

    Writing only train and test files beside an earlier validation file would mix two splits.
    """
    for target in targets + item_targets:
        if target.exists() and not overwrite:
            raise SpectralError(f"{target} exists: pass --overwrite to replace it")
    if len(targets) == 2:
        stale = targets[0].with_suffix("").with_suffix(".valid.inter")
        if stale.exists():
            raise SpectralError(
                f"{stale} belongs to an earlier split: remove it, or pass three sources"
            )


def _read_splits(paths: list[Path], options: ReadOptions) -> list[Log]:
    """Read each split, using the schema of the first one for the others.

    Raises:
        SpectralError: If a split is empty, or its ID format or time unit differs from the first's.
    """
    logs: list[Log] = []
    for path in paths:
        schema = logs[0].schema if logs else InputSchema()
        log = read_log(path, LogRequest(options, schema, allow_missing_times=True))
        if log.frame.empty:
            raise SpectralError(
                f"{path} is empty, or has no row with a user and an item{log.summarize_drops()}"
            )
        logs.append(log)
    first = logs[0].frame
    for path, log in zip(paths[1:], logs[1:], strict=True):
        for role in ID_ROLES:
            known_ids = IdMap(first[role].cat.categories.tolist())
            known_ids.match_ids(log.frame[role].cat.categories.tolist(), path, str(paths[0]))
        if "time" in first and "time" in log.frame:
            require_same_unit(
                log.frame["time"].to_numpy(), path, first["time"].to_numpy(), paths[0]
            )
    return logs


def _write_inter_file(frame: pd.DataFrame, path: Path) -> None:
    """Write `frame` as tab-separated text with DuckDB, which is much faster than pandas."""

    def format_column(role: str) -> str:
        expression = f'"{role}"'
        if role not in ID_ROLES:
            values = frame[role].to_numpy()
            if (np.abs(values) < _MAX_INTEGER).all() and (values == np.floor(values)).all():
                expression += "::BIGINT"
            else:
                expression = f"""CASE WHEN {role} = floor({role}) AND abs({role}) < {_MAX_INTEGER}
                    THEN {role}::BIGINT::VARCHAR ELSE {role}::VARCHAR END"""
        return f'{expression} AS "{_FIELD_LABELS[role]}"'

    if len(frame) >= LOGGED_ROW_COUNT:
        logger.info("writing %s rows", f"{len(frame):,}")
    columns = ", ".join(map(format_column, frame))
    with Database() as database:
        database.connection.register("frame", frame)
        try:
            database.query(f"""
                COPY (SELECT {columns} FROM frame) TO {quote_text(path)}
                (FORMAT csv, DELIMITER '\t', COMPRESSION none, USE_TMP_FILE false)""")
        except duckdb.IOException as error:
            raise OSError(str(error).rpartition(": ")[2]) from None


def _summarize_log(log: Log, source: Path, target: Path) -> Converted:
    users, items = (log.frame[role].cat.codes.to_numpy(np.int64) for role in ID_ROLES)
    pairs = np.sort(users << 32 | items)  # One int64 per row; equal pairs become adjacent.
    missing_id_rows = log.dropped.get(MISSING_ID_REASON)
    return Converted(
        source=source,
        target=target,
        read_as=log.description,
        rows=len(pairs),
        users=int(np.count_nonzero(np.bincount(users))),
        items=int(np.count_nonzero(np.bincount(items))),
        repeated_pairs=int((pairs[1:] == pairs[:-1]).sum()),
        dropped=missing_id_rows.row_count if missing_id_rows else 0,
        first_dropped=missing_id_rows.first_location if missing_id_rows else None,
        left_out=log.dropped,
        unused_columns=log.unused_columns,
    )


def _resolve_split_paths(sources: PathLike | Sequence[PathLike]) -> list[Path]:
    """Expand a LightGCN directory, and sort files that are named after their splits."""
    paths = list(map(Path, to_path_list(sources)))
    if len(paths) == 1 and (paths[0] / "train.txt").is_file():
        paths = list(filter(Path.is_file, [paths[0] / f"{split}.txt" for split in SPLIT_NAMES]))
    if len(paths) not in _SUFFIXES:
        raise SpectralError(
            f"sources must be one log, train and test, or train, valid and test, got {len(paths)} "
            "sources: to concatenate files, pass their directory or a quoted glob pattern"
        )
    if all(len(_match_splits(path)) == 1 for path in paths):
        return sorted(paths, key=_match_splits)
    return paths


def _match_splits(path: Path) -> list[int]:
    """Return the index in `SPLIT_NAMES` of each split name that occurs in the file name."""
    return [index for index, split in enumerate(SPLIT_NAMES) if split in path.stem.lower()]

"""Write a stream of DataFrames to one CSV, Parquet or JSON Lines file."""

import io
import logging
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import pandas as pd

from recbole_spectral.config.values import PathLike
from recbole_spectral.errors import SpectralError
from recbole_spectral.io.atomic_writes import atomic_write
from recbole_spectral.text import FORMULA_PATTERN

logger = logging.getLogger(__name__)


def write_csv(frames: Iterable[pd.DataFrame], file: BinaryIO) -> None:
    """Write `frames` below one header.

    A text cell that a spreadsheet would evaluate as a formula is prefixed with an apostrophe.
    """
    escaped_count = 0
    for index, frame in enumerate(frames):
        frame = frame.reset_index(drop=True)  # A copy, whose index has no duplicates.
        for label in frame.select_dtypes(exclude=["number", "bool"]):
            cells = frame[label]
            is_formula = cells.isin(list(filter(_is_formula, cells.unique())))
            if is_formula.any():
                escaped_cells = "'" + cells[is_formula].astype(object)
                frame[label] = cells.astype(object).mask(is_formula, escaped_cells)
                escaped_count += len(escaped_cells)
        file.write(frame.to_csv(index=False, header=index == 0, lineterminator="\n").encode())
    if escaped_count:
        logger.warning(
            "%d cells got a leading apostrophe, so that spreadsheets do not evaluate them as "
            "formulas; recbole-spectral removes it when it reads the file",
            escaped_count,
        )


def _is_formula(cell: object) -> bool:
    return isinstance(cell, str) and FORMULA_PATTERN.match(cell) is not None


def encode_csv(frame: pd.DataFrame) -> bytes:
    """Return the bytes that `write_csv` writes for `frame`."""
    buffer = io.BytesIO()
    write_csv([frame], buffer)
    return buffer.getvalue()


def _write_json_lines(frames: Iterable[pd.DataFrame], file: BinaryIO) -> None:
    for frame in frames:
        if len(frame):
            lines = frame.to_json(
                orient="records", lines=True, force_ascii=False, double_precision=15
            )
            file.write(lines.encode())


def _write_parquet(frames: Iterable[pd.DataFrame], file: BinaryIO) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    writer = None
    frame = pd.DataFrame()
    with ExitStack() as cleanup:
        for frame in frames:
            if len(frame):  # An empty frame does not have the dtype of the IDs.
                table = pa.Table.from_pandas(frame, preserve_index=False)
                writer = writer or cleanup.enter_context(pq.ParquetWriter(file, table.schema))
                writer.write_table(table.cast(writer.schema))
    if writer is None:
        frame.to_parquet(file, index=False)


_WRITERS = {".csv": write_csv, ".parquet": _write_parquet, ".jsonl": _write_json_lines}


def write_frames(frames: Iterable[pd.DataFrame], path: PathLike) -> None:
    """Write `frames` atomically, in the format that the suffix of `path` selects."""
    writer = _WRITERS.get(Path(path).suffix.lower())
    if writer is None:
        raise SpectralError(
            f"cannot write {path}: its name must end in one of {', '.join(_WRITERS)}"
        )
    with atomic_write(path) as file:
        writer(frames, file)

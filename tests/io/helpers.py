"""Write logs, and read them as DataFrames."""

from pathlib import Path

import pandas as pd

from recbole_spectral.io.logs import read_log
from recbole_spectral.io.schema import LogRequest, ReadOptions


def write_files(contents):
    """Write each text, bytes or DataFrame (as Parquet) to its path."""
    for name, content in contents.items():
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, pd.DataFrame):
            content.to_parquet(path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())


def read_frame(source, **options):
    """Read `source` with the `ReadOptions` in `options`, and return one column per role."""
    return read_log(source, LogRequest(ReadOptions(**options))).frame


def read_text(content, **options):
    """Write `content` to log.csv, and read it with the `ReadOptions` in `options`."""
    write_files({"log.csv": content})
    return read_frame("log.csv", **options)


def to_seconds(date):
    return pd.Timestamp(date, tz="UTC").timestamp()

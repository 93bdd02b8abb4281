"""Writing a stream of frames to a file."""

from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest

from recbole_spectral.io.writers import write_frames


def test_parquet_writer_is_closed_if_frame_source_fails(monkeypatch):
    writers = []

    class RecordingWriter(pq.ParquetWriter):
        def __init__(self, *args):
            super().__init__(*args)
            writers.append(self)

    def iter_frames():
        yield pd.DataFrame({"item_id": [1]})
        raise RuntimeError("the second shard failed")

    monkeypatch.setattr(pq, "ParquetWriter", RecordingWriter)

    with pytest.raises(RuntimeError, match="the second shard failed"):
        write_frames(iter_frames(), "result.parquet")

    assert [writer.is_open for writer in writers] == [False]
    assert not Path("result.parquet").exists()

"""Write synthetic datasets, and prepare any dataset for the benchmarks."""

from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pandas as pd

from benchmarks.synthetic import generate_log

_GOWALLA_SIZE = (29_858, 40_981, 1_027_370)  # Users, items and rows.
_OVERSAMPLING = 1.3  # Rows generated per requested pair, because repeated pairs are dropped.


def _write_atomic_file(frame: pd.DataFrame, directory: Path) -> Path:
    """Write `frame` as the `.inter` file of the dataset `directory`, and return `directory`."""
    directory.mkdir(parents=True)
    header = [f"{column}:{'token' if column.endswith('_id') else 'float'}" for column in frame]
    path = directory / f"{directory.name}.inter"
    duckdb.from_df(frame.set_axis(header, axis=1)).write_csv(str(path), sep="\t")
    return directory


def write_synthetic_dataset(data_path: Path, scale: int) -> Path:
    """Write `scale` times Gowalla's size of distinct pairs, and return the dataset directory."""
    n_users, n_items, row_count = (scale * count for count in _GOWALLA_SIZE)
    log = generate_log(n_users, n_items, int(_OVERSAMPLING * row_count))
    pairs = log.drop_duplicates(["user_id", "item_id"])
    sample = pairs.sample(min(row_count, len(pairs)), random_state=0).sort_index()
    return _write_atomic_file(sample, data_path / f"generated-{scale}x")


def write_synthetic_log(data_path: Path, millions: int) -> Path:
    """Write a log with 25 rows per user and 100 per item, and return the dataset directory."""
    row_count = millions * 10**6
    log = generate_log(row_count // 25, row_count // 100, row_count)
    log.insert(2, "rating", np.random.default_rng(0).integers(1, 6, len(log)))
    return _write_atomic_file(log, data_path / f"log-{millions}M")


def prepare_dataset(directory: Path, temp_directory: Path) -> dict[str, Any]:
    """Return settings under which unpatched RecBole and the plugin load identical splits.

    A dataset with train and test files is linked into `temp_directory`, with a validation file
    that contains only the first training row, because unpatched RecBole requires three files.
    The dataset's validation file is ignored if it has one.
    """
    name = directory.name
    train_file = directory / f"{name}.train.inter"
    if not train_file.is_file():
        return {"dataset": name, "data_path": str(directory.parent)}
    linked_directory = temp_directory / "data" / name
    linked_directory.mkdir(parents=True)
    for path in (train_file, directory / f"{name}.test.inter"):
        (linked_directory / path.name).symlink_to(path.resolve())
    with train_file.open() as lines:
        (linked_directory / f"{name}.valid.inter").write_text(next(lines) + next(lines))
    return {
        "dataset": name,
        "data_path": str(linked_directory.parent),
        "benchmark_filename": ["train", "valid", "test"],
    }

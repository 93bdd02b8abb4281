"""Format item features as RecBole's .item file."""

from itertools import pairwise

import numpy as np
import pandas as pd

from recbole_spectral.data.ids import IdMap
from recbole_spectral.data.item_features import FeatureColumn, ItemFeatures

_ATOMIC_TYPES = {
    "categorical": "token",
    "text": "token",  # The words are read back as text. A token_seq would be multi-valued.
    "multi_valued": "token_seq",
    "numeric": "float",
    "embedding": "float_seq",
}


def format_item_file(features: ItemFeatures, items: IdMap) -> bytes:
    """Return the file with a row for each of `items`, as RecBole drops the items without one."""
    frame = pd.DataFrame({"item_id:token": items.raw_ids})
    columns = features.align_columns(items, features.columns)
    for label, column in zip(features.columns, columns, strict=True):
        name = "_".join(label.replace(":", " ").split())
        frame[f"{name}:{_ATOMIC_TYPES[column.feature_type]}"] = _format_cells(column)
    return frame.to_csv(sep="\t", index=False, lineterminator="\n").encode()


def _format_cells(column: FeatureColumn) -> list[str]:
    values = column.values[1:]
    if not column.tokens:
        width = 1 if column.feature_type == "numeric" else values.shape[1]
        return [" ".join(map(str, row[:width])) if row.any() else "" for row in values.toarray()]
    tokens = np.array(column.tokens, dtype=object)[values.indices]
    counts = values.data.astype(int)
    return [
        " ".join(tokens[start:end].repeat(counts[start:end]))
        for start, end in pairwise(values.indptr)
    ]

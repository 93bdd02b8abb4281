"""Add item titles to a result frame."""

import os
from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd

from recbole_spectral.config.values import PathLike
from recbole_spectral.data.ids import IdMap
from recbole_spectral.errors import SpectralError
from recbole_spectral.io.id_files import find_title_columns, read_titles

type TitleSource = Mapping[Hashable, str] | pd.Series | pd.DataFrame | PathLike


class TitleMap:
    """The title of each item.

    Args:
        source: As in `Recommender.set_titles`.
        items: The model's items, of which `source` must contain at least one.
        encoding: The text encoding of a file.
        item_label: The preferred label of the item column in a frame or a file.
    """

    def __init__(
        self, source: TitleSource, items: IdMap, encoding: str | None, item_label: str | None
    ) -> None:
        source_name = "titles"
        if isinstance(source, str | os.PathLike):
            source_name = str(source)
            source = read_titles(source, encoding, item_label)
        if isinstance(source, pd.DataFrame):
            source = _select_most_frequent_titles(source, item_label)
        titles = dict(source.items())
        if not items.match_ids(list(titles), source_name).any():
            raise SpectralError(f"{source_name} has no item of the model")
        self._items = IdMap(list(titles))
        self._titles = np.array(["", *titles.values()], dtype=object)  # UNKNOWN_INDEX selects "".

    def add_title_column(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Add the column "title" for the column "item_id" in place, and return `frame`."""
        codes, distinct_items = pd.factorize(frame["item_id"])
        frame["title"] = self._titles[self._items.get_indices(distinct_items.tolist())][codes]
        return frame


def _select_most_frequent_titles(
    frame: pd.DataFrame, item_label: str | None
) -> dict[Hashable, str]:
    columns = find_title_columns(list(map(str, frame)), item_label)
    if not columns:
        raise SpectralError(
            f"titles must have an item column and a title or name column, got {list(frame)}"
        )
    pairs = frame.iloc[:, columns].set_axis(["item", "title"], axis=1)
    counts = pairs[pairs["title"] != ""].value_counts(sort=False).sort_values(kind="stable")
    # The pairs are sorted by ascending count, and `dict` keeps the last title of each item.
    return dict(counts.index.tolist())

"""Convert the histories of a request to interactions that use the model's item indices."""

import dataclasses
import numbers
import os
from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from recbole_spectral.config.values import PathLike
from recbole_spectral.data.filters import FilterOptions
from recbole_spectral.data.ids import UNKNOWN_INDEX, to_id_list
from recbole_spectral.data.interactions import Interactions, validate_weights
from recbole_spectral.data.time_ranges import require_same_unit
from recbole_spectral.errors import SpectralError
from recbole_spectral.io.interactions import InputData, read_interactions
from recbole_spectral.io.logs import describe_source
from recbole_spectral.io.schema import ReadOptions
from recbole_spectral.serving.item_lists import RawIds
from recbole_spectral.serving.snapshot import Snapshot, lookup_ids

type HistoryMapping = Mapping[Hashable, RawIds | Mapping[Hashable, float]]


@dataclasses.dataclass(frozen=True)
class Histories:
    """The histories of a request.

    Attributes:
        users: The raw IDs of the users.
        interactions: The rows with a known item. User indices start at 0, without padding.
        unknown_items: The distinct raw IDs of the items that the model does not know.
    """

    users: list[Hashable]
    interactions: Interactions
    unknown_items: list[Hashable]

    def select_interactions(self, user_mask: NDArray[np.bool_]) -> Interactions:
        """Return the rows of the selected users, with consecutive user indices from 0."""
        rows = self.interactions[user_mask[self.interactions.users]]
        new_indices = user_mask.cumsum() - 1
        shape = (int(user_mask.sum()), rows.shape[1])
        return dataclasses.replace(rows, users=new_indices[rows.users], shape=shape)


def read_histories(
    snapshot: Snapshot, source: pd.DataFrame | PathLike, options: ReadOptions
) -> InputData:
    """Read a log with the model's input schema and `val_interval`."""
    filters = FilterOptions.from_config({"val_interval": snapshot.settings.get("val_interval")})
    request = snapshot.create_log_request(options, is_update=False)
    data = read_interactions(source, request, filters)
    times = data.interactions.times
    model_times = snapshot.model.interactions.times
    if times is not None and model_times is not None:
        require_same_unit(times, describe_source(source), model_times, "the model")
    return data


def parse_histories(
    snapshot: Snapshot,
    source: HistoryMapping | InputData | pd.DataFrame | PathLike,
    options: ReadOptions,
) -> Histories:
    """Convert the first argument of `Recommender.recommend_for`, and drop unknown items."""
    if isinstance(source, pd.DataFrame | str | os.PathLike):
        source = read_histories(snapshot, source, options)
    if isinstance(source, InputData):
        users = source.users.raw_ids
        item_ids = source.items.raw_ids
        rows = source.interactions
        rows = dataclasses.replace(rows, users=rows.users - 1, items=rows.items - 1)
    elif isinstance(source, Mapping):
        explicit_names = options.list_explicit_names()
        if explicit_names:
            raise SpectralError(f"{explicit_names[0]} applies to a frame or a file, not to a dict")
        users = list(source)
        rows, item_ids = _flatten_histories(snapshot, source)
    else:
        raise SpectralError(
            "histories must be a dict of {user: items}, a frame or a path, "
            f"got {type(source).__name__}"
        )
    # At this point, `rows.items` contains positions in `item_ids`.
    item_indices, unknown_items = lookup_ids(snapshot.items, item_ids, "the histories")
    shape = (len(users), len(snapshot.items) + 1)
    rows = dataclasses.replace(rows, items=item_indices[rows.items], shape=shape)
    return Histories(users, rows[rows.items != UNKNOWN_INDEX], unknown_items)


def _flatten_histories(
    snapshot: Snapshot, histories: HistoryMapping
) -> tuple[Interactions, list[Hashable]]:
    """Return a row for each item of each history, and the raw item ID of each row."""
    item_ids: list[Hashable] = []
    counts: list[float] = []
    lengths = []
    for history in histories.values():
        items = list(history) if isinstance(history, Mapping) else to_id_list(history)
        item_ids += items
        counts += history.values() if isinstance(history, Mapping) else [1] * len(items)
        lengths.append(len(items))
    has_counts = any(isinstance(history, Mapping) for history in histories.values())
    snapshot.require_weight_support(has_counts)
    invalid_counts = [count for count in counts if not isinstance(count, numbers.Real)]
    if invalid_counts:
        raise SpectralError(f"a count in histories must be a number, got {invalid_counts[0]!r}")
    rows = Interactions(
        users=np.arange(len(histories)).repeat(lengths),
        items=np.arange(len(item_ids)),
        shape=(len(histories), len(item_ids)),
        weights=validate_weights(np.array(counts, float), "count") if has_counts else None,
    )
    return rows, item_ids

"""Convert a log or a sparse matrix to interactions with ID maps, and apply RecBole's filters."""

import hashlib
import logging
import os
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from recbole_spectral.config.values import PathLike
from recbole_spectral.data.filters import FilterOptions, RowMask, is_in_intervals
from recbole_spectral.data.ids import UNKNOWN_INDEX, IdMap, normalize_id, to_id_list
from recbole_spectral.data.interactions import Interactions, validate_weights
from recbole_spectral.data.item_features import ItemFeatures
from recbole_spectral.errors import SpectralError
from recbole_spectral.io.logs import Log, describe_source, read_log
from recbole_spectral.io.schema import ID_ROLES, InputSchema, LogRequest

logger = logging.getLogger(__name__)
type DataSource = pd.DataFrame | sp.sparray | sp.spmatrix | PathLike


@dataclass(frozen=True)
class InputData:
    """Interactions with their ID maps, and how they were read.

    Attributes:
        fingerprints: A hash of the rows of each file. Without timestamps, it is the only way for
            an update to recognize a file that it has read before. Empty if the log has
            timestamps, or if the caller requested no fingerprints.
        drop_summary: The number of dropped rows by reason, as a suffix for a message.
        item_features: The table of item features, if there is one.
    """

    interactions: Interactions
    users: IdMap
    items: IdMap
    schema: InputSchema
    fingerprints: list[str] = field(default_factory=list)
    drop_summary: str = ""
    item_features: ItemFeatures | None = None

    def with_items(self, items: IdMap, source: object) -> "InputData":
        """Return the data with the new IDs of `items` appended to its items."""
        items = self.items.extend(items, source)[0]
        interactions = replace(self.interactions, shape=(len(self.users) + 1, len(items) + 1))
        return replace(self, interactions=interactions, items=items)

    def select_users(self, users: slice) -> "InputData":
        """Return the rows of `self.users.raw_ids[users]`, with new maps of only their IDs."""
        rows = self.interactions
        # The raw ID at position i has the index i + 1, because index 0 is padding.
        rows = rows[(rows.users > users.start) & (rows.users <= users.stop)]
        item_codes, item_indices = pd.factorize(rows.items)
        user_ids = IdMap(self.users.raw_ids[users])
        item_ids = IdMap([self.items.raw_ids[index - 1] for index in item_indices])
        shape = len(user_ids) + 1, len(item_ids) + 1
        rows = replace(rows, users=rows.users - users.start, items=item_codes + 1, shape=shape)
        return InputData(rows, user_ids, item_ids, self.schema)


def read_interactions(
    data: DataSource,
    request: LogRequest,
    filters: FilterOptions,
    skip_fingerprints: Collection[str] | None = None,
) -> InputData:
    """Read `data`, and apply RecBole's filters.

    As in RecBole, the ID maps of a log contain only the users and items that have a row after
    filtering. Those of a matrix contain every row and column index.

    Args:
        data: A DataFrame, a sparse matrix, or the path of a log.
        request: The roles to read, the explicit options and the stored schema.
        filters: RecBole's filters.
        skip_fingerprints: The fingerprints of files to skip. None computes no fingerprints.
    """
    rules = {name: _resolve_rule(name, rule) for name, rule in (filters.val_interval or {}).items()}
    if sp.issparse(data):
        log = _convert_matrix(data, request, filters)
    elif isinstance(data, pd.DataFrame | str | os.PathLike):
        is_numeric_by_name = {name: isinstance(rule, str) for name, rule in rules.items()}
        log = read_log(data, replace(request, filter_columns=is_numeric_by_name))
        log.report_dropped_rows(describe_source(data))
    else:
        raise SpectralError(
            f"data must be a DataFrame, a sparse matrix or a path, got {type(data).__name__}"
        )
    masks = [_apply_rule(rules[name], values) for name, values in log.filter_values.items()]
    fingerprints = []
    if skip_fingerprints is not None and "time" not in log.frame:
        fingerprints = _compute_file_fingerprints(log)
        is_seen = np.array([fingerprint in skip_fingerprints for fingerprint in fingerprints], bool)
        if is_seen.any():
            masks.append(~is_seen[log.file_indices])
            logger.warning("%d rows are in the model already, and are skipped", (~masks[-1]).sum())
    frame = log.frame
    if masks or filters.list_active_keys():
        users, items = (frame[role].cat.codes.to_numpy(np.int32) for role in ID_ROLES)
        times = frame["time"].to_numpy() if "time" in frame else None
        frame = frame.iloc[filters.select_rows(users, items, times, masks)]
    user_ids, users = _encode_ids(frame["user"].array, keep_unused=sp.issparse(data))
    item_ids, items = _encode_ids(frame["item"].array, keep_unused=sp.issparse(data))
    times = frame["time"].to_numpy(copy=True) if "time" in frame else None
    weights = None
    if "weight" in frame:
        weights = validate_weights(frame["weight"].to_numpy(), log.schema.weight or "weight")
    interactions = Interactions(
        users, items, (len(user_ids) + 1, len(item_ids) + 1), times, weights
    )
    return InputData(
        interactions, user_ids, item_ids, log.schema, fingerprints, log.summarize_drops()
    )


def _encode_ids(column: pd.Categorical, keep_unused: bool) -> tuple[IdMap, np.ndarray]:
    """Return an ID map, and each cell's index in it.

    The map has the IDs that occur in `column`, in order of first occurrence. With `keep_unused`, it
    has all categories of `column` in their own order.
    """
    if keep_unused:
        return IdMap(column.categories.tolist()), column.codes.astype(np.int32) + 1
    codes, used_codes = pd.factorize(column.codes)
    return IdMap.from_values(column.categories[used_codes].tolist()), codes.astype(np.int32) + 1


def _convert_matrix(matrix: sp.sparray, request: LogRequest, filters: FilterOptions) -> Log:
    """Convert a matrix, whose indices are the IDs. `weight=True` uses its values as weights."""
    entries = sp.coo_array(matrix)
    if entries.ndim != 2 or (entries.data < 0).any() or pd.isna(entries.data).any():
        raise SpectralError(
            "a matrix must have the shape (users, items), and no negative or NaN entry"
        )
    options = replace(request.options, weight=None, time=request.options.time or None)
    if filters.val_interval or options.list_explicit_names():
        raise SpectralError(
            "a matrix has no named columns, so read options and val_interval do not apply"
        )
    if "time" in request.required_roles:
        raise SpectralError(
            "the model requires timestamps, but a matrix has none: pass a DataFrame"
        )
    is_nonzero = entries.data != 0
    columns = {
        role: pd.Categorical.from_codes(indices[is_nonzero], pd.RangeIndex(size), validate=False)
        for role, indices, size in zip(ID_ROLES, entries.coords, entries.shape, strict=True)
    }
    if request.options.weight or "weight" in request.required_roles:
        columns["weight"] = entries.data[is_nonzero].astype(float)
    frame = pd.DataFrame(columns, copy=False)
    return Log(frame, request.schema, file_indices=np.zeros(len(frame), np.int32))


def _resolve_rule(name: str, rule: Any) -> Any:
    """Return a `val_interval` rule as text if it is an interval, otherwise as a list of values.

    YAML parses the interval `[3, 5]` as a list. RecBole distinguishes the two by the column's
    declared type, which a log does not have. Two ascending numbers are therefore an interval for
    `rating`, `timestamp` and `weight`, and an error for any other column.
    """
    is_pair = isinstance(rule, list) and len(rule) == 2
    if not (
        is_pair and all(isinstance(bound, int | float) for bound in rule) and rule[0] <= rule[1]
    ):
        return rule
    if name not in ("rating", "timestamp", "weight"):
        raise SpectralError(
            f"val_interval {rule} for {name} is ambiguous: write '{rule}' for the interval, "
            f"or {list(map(str, rule))} for the two values"
        )
    return str(rule)


def _apply_rule(rule: Any, values: np.ndarray | pd.Categorical) -> RowMask:
    """Return a mask of the `values` that satisfy a rule of `val_interval`."""
    if not isinstance(values, pd.Categorical):
        return is_in_intervals(values, rule)
    is_listed = IdMap(to_id_list(rule)).get_indices(values.categories.tolist()) != UNKNOWN_INDEX
    return np.append(is_listed, False)[values.codes]  # A missing value has the code -1.


def _compute_file_fingerprints(log: Log) -> list[str]:
    """Hash each file's rows. A hash is independent of row order, file format and ID type."""
    hashes = np.zeros(len(log.frame), dtype=np.uint64)
    for role, column in log.frame.items():
        if role in ID_ROLES:
            texts = np.array(
                [normalize_id(raw_id) for raw_id in column.cat.categories], dtype=object
            )
            values = pd.util.hash_array(texts, categorize=False)[column.cat.codes]
        else:
            values = pd.util.hash_array(column.to_numpy())
        hashes = pd.util.hash_array(hashes ^ values)
    file_count = log.file_indices.max(initial=-1) + 1
    bounds = np.searchsorted(log.file_indices, np.arange(file_count + 1))
    return [
        hashlib.sha256(np.sort(hashes[start:end]).astype("<u8").data).hexdigest()
        for start, end in pairwise(bounds)
    ]

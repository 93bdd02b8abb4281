"""RecBole's row filters, applied to arrays instead of a RecBole dataset."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator

from recbole_spectral.config.intervals import Intervals, parse_intervals, validate_intervals
from recbole_spectral.config.options import FalseAsNone, LowerCase, Options

RowMask = NDArray[np.bool_]
_ValueFilter = Annotated[Any, AfterValidator(validate_intervals)]


def is_in_intervals(values: NDArray, intervals: str) -> RowMask:
    """Return a mask of the values that are in a union of intervals such as `[1,2);(4,inf)`."""
    is_inside = np.zeros(len(values), dtype=bool)
    for interval in parse_intervals(intervals):
        is_above_low = values >= interval.low if interval.includes_low else values > interval.low
        is_below_high = (
            values <= interval.high if interval.includes_high else values < interval.high
        )
        is_inside |= is_above_low & is_below_high
    return is_inside


def list_active_filters(values: Mapping[str, object]) -> list[str]:
    """Return the config keys in `values` whose filter can remove a row.

    None, an empty mapping and RecBole's default interval "[0,inf)" remove none.
    """
    return [key for key, value in values.items() if value not in (None, {}, "[0,inf)")]


class FilterOptions(Options):
    """RecBole's config keys for deduplication, value filters and k-core filtering."""

    rm_dup_inter: Annotated[Literal["first", "last"] | None, LowerCase, FalseAsNone] = None
    val_interval: Annotated[dict[str, _ValueFilter] | None, FalseAsNone] = None
    user_inter_num_interval: Intervals = None
    item_inter_num_interval: Intervals = None

    def list_active_keys(self) -> list[str]:
        """Return the keys of the filters that can remove a row."""
        return list_active_filters(dict(self))

    def select_rows(
        self, users: NDArray, items: NDArray, times: NDArray | None, value_masks: Iterable[RowMask]
    ) -> NDArray[np.intp]:
        """Apply the filters in RecBole's order: duplicates, values, then degrees.

        Args:
            users: The user index of each row.
            items: The item index of each row.
            times: The timestamps that define the first and last row of a (user, item) pair. If
                they are None, the row order defines them.
            value_masks: For each rule of `val_interval`, the rows that satisfy it.

        Returns:
            The ascending indices of the remaining rows.
        """
        rows = np.arange(len(users))
        if self.rm_dup_inter is not None:
            rows = rows if times is None else np.argsort(times, kind="stable")
            rows = rows[::-1] if self.rm_dup_inter == "last" else rows
            pair_keys = users[rows].astype(np.int64) * (items.max(initial=0) + 1) + items[rows]
            _, first_indices = np.unique(pair_keys, return_index=True)
            rows = np.sort(rows[first_indices])
        for mask in value_masks:
            rows = rows[mask[rows]]
        degree_filters = [
            (users, self.user_inter_num_interval),
            (items, self.item_inter_num_interval),
        ]
        while True:  # Removing a row changes other degrees, so repeat until convergence.
            keep_mask = np.ones(len(rows), dtype=bool)
            for indices, intervals in degree_filters:
                if intervals is not None:
                    degrees = np.bincount(indices[rows])
                    keep_mask &= is_in_intervals(degrees, intervals)[indices[rows]]
            if keep_mask.all():
                return rows
            rows = rows[keep_mask]

"""Vectorized ID mapping, k-core filtering and splitting for RecBole's `Dataset`."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from pandas.api.types import union_categoricals
from recbole.data.dataset import Dataset
from recbole.utils import FeatureType

from recbole_spectral.data.filters import FilterOptions
from recbole_spectral.errors import SpectralError
from recbole_spectral.recbole_plugin.data.splits import take_rows
from recbole_spectral.recbole_plugin.patching import AnyCallable, patch

_INTERVAL_KEYS = ("user_inter_num_interval", "item_inter_num_interval")


@patch(Dataset, "_concat_remaped_tokens")
def _concatenate_categoricals(
    original: AnyCallable, dataset: Dataset, remap_list: list[tuple[pd.DataFrame, str, FeatureType]]
) -> tuple[NDArray | pd.Categorical, NDArray]:
    """Keep token columns categorical; RecBole expands them and hashes the string of every row.

    Returns:
        The concatenated columns, and the offset of each column after the first.
    """
    columns = [pd.Series(frame[field]) for frame, field, _ in remap_list]
    has_only_tokens = all(field_type == FeatureType.TOKEN for *_, field_type in remap_list)
    if not (has_only_tokens and any(column.dtype == "category" for column in columns)):
        return original(dataset, remap_list)
    arrays = [column.astype("category").array for column in columns]
    # `union_categoricals` requires categories of one dtype.
    arrays = [array.rename_categories(array.categories.astype(object)) for array in arrays]
    return union_categoricals(arrays), np.cumsum(list(map(len, arrays)))[:-1]


@patch(Dataset, "_filter_by_inter_num")
def _apply_k_core_filter(original: AnyCallable, dataset: Dataset) -> None:
    """Filter with array operations; RecBole counts the raw IDs in Python in each iteration.

    RecBole's code still handles a dataset with a user or item file, whose rows it also filters,
    and an interval that `FilterOptions` rejects.
    """
    try:
        filters = FilterOptions.from_config({key: dataset.config[key] for key in _INTERVAL_KEYS})
    except SpectralError:
        return original(dataset)
    id_fields = dataset.uid_field, dataset.iid_field
    if not filters.list_active_keys() or None in id_fields:
        return None
    if dataset.user_feat is not None or dataset.item_feat is not None:
        return original(dataset)
    frame = dataset.inter_feat
    users, items = (pd.factorize(frame[field])[0] for field in id_fields)
    dataset.inter_feat = frame.iloc[filters.select_rows(users, items, None, ())].copy()
    return None


@patch(Dataset, "split_by_ratio")
def _split_groups_by_ratio(
    original: AnyCallable, dataset: Dataset, ratios: Sequence[float], group_by: str | None = None
) -> list[Dataset]:
    """Split the rows of each group by `ratios`, with array operations.

    Each split has the same rows in the same order as in RecBole, which loops over every row.
    """
    if group_by is None:
        return original(dataset, ratios)
    groups = pd.factorize(dataset.inter_feat[group_by].numpy())[0]
    order = np.argsort(groups, kind="stable")
    sizes = np.bincount(groups)
    positions_in_group = np.arange(len(order)) - np.repeat(sizes.cumsum() - sizes, sizes)
    # The boundaries between a group's splits depend only on its size, so they are computed once per
    # distinct size. `boundaries` has the shape (group_count, len(ratios) - 1).
    distinct_sizes, size_indices = np.unique(sizes, return_inverse=True)
    fractions = [ratio / sum(ratios) for ratio in ratios]
    boundaries = np.array(
        [dataset._calcu_split_ids(int(size), fractions) for size in distinct_sizes]
    )[size_indices]
    # A row's split index is the number of its group's boundaries at or before its position.
    split_indices = np.zeros(len(order), dtype=np.int64)
    for split_starts in boundaries.T:
        split_indices += positions_in_group >= np.repeat(split_starts, sizes)
    dataset._drop_unused_col()
    return [
        take_rows(dataset, torch.from_numpy(order[split_indices == index]))
        for index in range(len(ratios))
    ]

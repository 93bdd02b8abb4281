"""Restore the behavior of older numpy, scipy and pandas releases on which RecBole depends."""

from typing import Any, override

import numpy as np
import pandas as pd
import scipy.sparse as sp
from recbole.config import Config
from recbole.data.dataset import Dataset, KnowledgeBasedDataset
from recbole.evaluator import Collector
from recbole.evaluator.collector import DataStruct
from recbole.utils import FeatureType

from recbole_spectral.recbole_plugin.patching import AnyCallable, patch, replace_attribute

# `Config.compatibility_settings` defines these aliases, but from names that numpy 2 has removed.
_NUMPY_ALIASES = {
    "bool": np.bool_,
    "int": np.int_,
    "float": np.float64,
    "complex": np.complex128,
    "object": np.object_,
    "str": np.str_,
    "long": np.int_,
    "unicode": np.str_,
}
for _name in _NUMPY_ALIASES.keys() - vars(np).keys():
    replace_attribute(np, _name, _NUMPY_ALIASES[_name])
replace_attribute(Config, "compatibility_settings", lambda config: None)


def _update_entries(matrix: sp.dok_matrix, entries: dict[tuple[int, int], float]) -> None:
    """Implement `dok_matrix._update`, which RecBole's graph models call and scipy has removed."""
    # scipy stores the entries in `_dict`, so `dict.update(matrix, entries)` would have no effect.
    matrix._dict.update(entries)


if not hasattr(sp.dok_matrix, "_update"):
    replace_attribute(sp.dok_matrix, "_update", _update_entries)


class _ElementwiseLenSeries(pd.Series):
    """A Series whose `agg(len)` returns the length of each element."""

    @override
    def agg(self, func: Any = None, *args: Any, **kwargs: Any) -> Any:
        column = pd.Series(self)
        return column.map(len) if func is len else column.agg(func, *args, **kwargs)


class _ElementwiseLenFrame(pd.DataFrame):
    """A DataFrame whose columns are instances of `_ElementwiseLenSeries`."""

    _constructor_sliced = _ElementwiseLenSeries


@patch(Dataset, "_remap")
@patch(Dataset, "_normalize")
@patch(Dataset, "_discretization")
@patch(KnowledgeBasedDataset, "_reset_ent_remapID")
def call_with_elementwise_len(original: AnyCallable, dataset: Dataset, *args: object) -> None:
    """Call `original` while `column.agg(len)` is elementwise in the frames of `dataset`.

    RecBole measures sequences with that expression, but pandas 3 returns the column's length.
    """
    frames = [value for value in vars(dataset).values() if type(value) is pd.DataFrame]
    for frame in frames:
        object.__setattr__(frame, "__class__", _ElementwiseLenFrame)
    try:
        original(dataset, *args)
    finally:
        for frame in frames:
            object.__setattr__(frame, "__class__", pd.DataFrame)


@patch(Dataset, "_fill_nan")
def _fill_missing_values(_original: AnyCallable, dataset: Dataset) -> None:
    """Fill a missing token with 0, a float with the column's mean, and a sequence with [].

    These are RecBole's values, but its `frame[field].fillna(inplace=True)` modifies only a copy in
    pandas 3.
    """
    for frame_name in dataset.feat_name_list:
        frame = getattr(dataset, frame_name)
        for field in frame.columns[frame.isna().any()]:
            field_type = dataset.field2type[field]
            column = frame[field]
            if field_type == FeatureType.TOKEN:
                frame[field] = column.fillna(0)
            elif field_type == FeatureType.FLOAT:
                frame[field] = column.fillna(column.mean())
            else:
                empty = np.array([], np.int64 if field_type == FeatureType.TOKEN_SEQ else float)
                frame[field] = [empty if isinstance(cell, float) else cell for cell in column]


@patch(Collector, "get_data_struct")
def _allow_non_tensor_resources(original: AnyCallable, collector: Collector) -> DataStruct:
    """Hide non-tensor values from RecBole 1.2.1, which calls `.cpu()` on every collected value."""
    resources = collector.data_struct._data_dict
    non_tensors = {
        key: resources.pop(key) for key in list(resources) if not hasattr(resources[key], "cpu")
    }
    data = original(collector)
    resources.update(non_tensors)
    data._data_dict.update(non_tensors)
    return data

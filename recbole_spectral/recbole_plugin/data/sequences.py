"""Derive the item sequences of pre-split files. RecBole requires a sequence column in them."""

import numpy as np
import torch
from recbole.data.dataset import Dataset, SequentialDataset

from recbole_spectral.errors import SpectralError
from recbole_spectral.recbole_plugin.compat.libraries import call_with_elementwise_len
from recbole_spectral.recbole_plugin.patching import AnyCallable, patch, replace_attribute

# True for a sequential dataset from pre-split files that have no sequence column.
replace_attribute(Dataset, "derives_sequences", False)


def get_sequence_field(dataset: Dataset) -> str:
    """Return the name of the item sequence column, by default `item_id_list`."""
    return dataset.iid_field + dataset.config["LIST_SUFFIX"]


@patch(SequentialDataset, "_set_alias")
def _alias_sequence_column(
    original: AnyCallable, dataset: SequentialDataset, alias_name: str, default_value: list[str]
) -> None:
    """Make the sequence column share the ID map of the item column.

    RecBole builds a separate map for it, so the same item would have two different indices.
    """
    if alias_name == "item_id" and dataset.benchmark_filename_list:
        field = get_sequence_field(dataset)
        if field in dataset.inter_feat and field not in (dataset.config["alias_of_item_id"] or ()):
            default_value = [*default_value, field]
    original(dataset, alias_name, default_value)


@patch(SequentialDataset, "_benchmark_presets")
def _register_sequence_column(original: AnyCallable, dataset: SequentialDataset) -> None:
    """Call RecBole's `_benchmark_presets` only if the files have a sequence column.

    That method computes the length of each sequence, and raises an error if the column is missing.
    In that case, `derives_sequences` is set, and `_add_sequences` creates the column later.
    """
    dataset.item_id_list_field = get_sequence_field(dataset)
    dataset.derives_sequences = dataset.item_id_list_field not in dataset.inter_feat
    if not dataset.derives_sequences:
        call_with_elementwise_len(original, dataset)


@patch(SequentialDataset, "_change_feat_format")
def _add_sequences(original: AnyCallable, dataset: SequentialDataset) -> None:
    """Use the user's preceding rows as each row's sequence, and drop each user's first row.

    Rows are ordered by file before timestamp, so that no sequence contains a later split's row.
    """
    original(dataset)
    if not dataset.derives_sequences:
        return
    rows = dataset.inter_feat
    file_count = len(dataset.file_size_list)
    file_indices = np.repeat(np.arange(file_count), dataset.file_size_list)
    users = rows[dataset.uid_field].numpy()
    sort_keys = [file_indices, users]
    if dataset.time_field in rows:
        sort_keys.insert(0, rows[dataset.time_field].reshape(len(rows), -1)[:, 0].numpy())
    order = np.lexsort(sort_keys)
    has_predecessor = np.diff(users[order]) == 0
    if not has_predecessor.any():
        raise SpectralError(
            f"no {dataset.uid_field} has two rows, so {dataset.config['model']} has no sequences: "
            f"if the files contain {dataset.item_id_list_field}, list it in load_col"
        )
    dataset.inter_feat = rows[torch.from_numpy(order)]
    _augment_in_row_order(dataset)
    file_indices = file_indices[order][1:][has_predecessor]
    order_by_file = torch.from_numpy(np.argsort(file_indices, kind="stable"))
    dataset.inter_feat = dataset.inter_feat[order_by_file]
    dataset.file_size_list = np.bincount(file_indices, minlength=file_count).tolist()


def _augment_in_row_order(dataset: SequentialDataset) -> None:
    """Build the sequences with RecBole's `data_augmentation`, in the current row order.

    That method sorts stably by user and by `time_field`. The rows are already sorted by user, so
    setting `time_field` to the user field preserves their order.
    """
    time_field = dataset.time_field
    dataset.time_field = dataset.uid_field
    try:
        dataset.data_augmentation()
    finally:
        dataset.time_field = time_field

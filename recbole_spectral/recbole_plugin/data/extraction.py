"""Extract interactions and matrices from RecBole datasets."""

from dataclasses import replace

import scipy.sparse as sp
import torch
from recbole.data.dataset import Dataset, SequentialDataset
from recbole.utils import ModelType

from recbole_spectral.config.values import is_temporal_split
from recbole_spectral.data.csr import build_binary_matrix, compute_degrees
from recbole_spectral.data.interactions import Interactions, validate_weights
from recbole_spectral.data.popularity import compute_recent_popularity
from recbole_spectral.ranking.fallback import PopularityFallback
from recbole_spectral.recbole_plugin.data.labels import select_positive_rows
from recbole_spectral.recbole_plugin.data.sequences import get_sequence_field

EXACT_TIME_FIELD = "_exact_times"  # the timestamps in float64; RecBole's column is float32


def extract_interactions(dataset: Dataset) -> Interactions:
    """Return the rows of `dataset`, with exact timestamps and `WEIGHT_FIELD` if it has them."""
    columns = dataset.inter_feat.interaction
    users = columns[dataset.uid_field].int().numpy()
    items = columns[dataset.iid_field].int().numpy()
    times = columns[EXACT_TIME_FIELD].numpy() if EXACT_TIME_FIELD in columns else None
    field = dataset.config["WEIGHT_FIELD"]
    weights = validate_weights(columns[field].numpy(), field) if field in columns else None
    return Interactions(users, items, (dataset.user_num, dataset.item_num), times, weights)


def extract_binary_matrix(dataset: Dataset) -> sp.csr_array:
    """Return the binary (n_users, n_items) matrix of the pairs in `dataset`."""
    users, items = (dataset.inter_feat[field] for field in (dataset.uid_field, dataset.iid_field))
    return build_binary_matrix(users, items, (dataset.user_num, dataset.item_num))


def extract_known_pairs(dataset: Dataset) -> sp.csr_array:
    """Return the binary matrix of `dataset`, including the items in its sequences."""
    matrix = extract_binary_matrix(dataset)
    if not isinstance(dataset, SequentialDataset):
        return matrix
    sequences = dataset.inter_feat[get_sequence_field(dataset)]
    if dataset.benchmark_filename_list is None:
        # Only the first item of a sequence can be missing from `matrix`. Each later item is the
        # target item of an earlier row.
        sequences = sequences[:, :1]
    rows, positions = sequences.nonzero(as_tuple=True)
    users = dataset.inter_feat[dataset.uid_field][rows]
    return matrix + build_binary_matrix(users, sequences[rows, positions], matrix.shape)


def create_fallback(train: Dataset) -> PopularityFallback | None:
    """Return the popularity fallback for the users who have no row in `train`.

    The result is None for a dataset without user IDs, and for a model that can score such users
    from their item sequence or their features.
    """
    model_type = train.config["MODEL_TYPE"]
    has_user_features = train.user_feat is not None and len(train.user_feat.columns) > 1
    uses_user_features = model_type == ModelType.CONTEXT and has_user_features
    if train.uid_field is None or model_type == ModelType.SEQUENTIAL or uses_user_features:
        return None
    user_degrees, popularity = compute_degrees(extract_binary_matrix(train))
    positive_rows = select_positive_rows(train)
    if positive_rows is not train:
        popularity = compute_degrees(extract_binary_matrix(positive_rows))[1]
    config = train.config
    # After a random split, a cold user's rows are no newer than the training rows.
    may_be_temporal = config["benchmark_filename"] or is_temporal_split(config["eval_args"])
    has_times = train.time_field in positive_rows.inter_feat and not train.missing_time_count
    if may_be_temporal and has_times and len(positive_rows) and not user_degrees[1:].all():
        rows = extract_interactions(positive_rows)
        if rows.times is None:
            rows = replace(rows, times=positive_rows.inter_feat[train.time_field].double().numpy())
        popularity = compute_recent_popularity(rows, popularity)
    return PopularityFallback(torch.from_numpy(user_degrees == 0), torch.from_numpy(popularity))

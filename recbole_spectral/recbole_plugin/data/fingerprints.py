"""Fingerprints of a dataset and of its split."""

from pathlib import Path

import numpy as np
import pandas as pd
from recbole.config import Config
from recbole.data import dataset as datasets
from recbole.data.dataloader import AbstractDataLoader
from recbole.data.dataset import Dataset
from recbole.utils import ModelType, dataset_arguments

from recbole_spectral.io.fingerprint import compute_fingerprint
from recbole_spectral.io.sources import list_files
from recbole_spectral.recbole_plugin.config.building import get_base_model_name, is_strict_config
from recbole_spectral.recbole_plugin.data.loaders import get_ground_truth

# The config keys that affect a loaded dataset. RecBole's `dataset_arguments` omits some of them.
DATASET_KEYS = (
    *dataset_arguments,
    "encoding",
    "numerical_features",
    "discretization",
    "kg_reverse_r",
    "repeatable",
    "seed",
    "WEIGHT_FIELD",
    "feature_types",
    "entity_kg_num_interval",
    "relation_kg_num_interval",
    "convert_token_to_onehot",
    "token_num_threshold",
)


def get_dataset_class(config: Config) -> type[Dataset]:
    """Return RecBole's dataset class for the model's builtin base class, or else for its type."""
    default_class = {
        ModelType.SEQUENTIAL: datasets.SequentialDataset,
        ModelType.KNOWLEDGE: datasets.KnowledgeBasedDataset,
    }.get(config["MODEL_TYPE"], Dataset)
    return getattr(datasets, f"{get_base_model_name(config)}Dataset", default_class)


def list_dataset_files(config: Config) -> list[Path]:
    """Return every file in `data_path` that is named after the dataset."""
    paths = sorted(Path(config["data_path"]).glob("*"))
    prefix = f"{config['dataset']}."
    return [path for path in paths if path.name.startswith(prefix) and path.is_file()]


def _list_loaded_files(config: Config) -> list[Path]:
    suffixes = ["user", "item", "kg", "link", *(config["additional_feat_suffix"] or ())]
    if config["load_col"] is not None:  # RecBole reads .link without consulting load_col.
        suffixes = [name for name in suffixes if name in config["load_col"] or name == "link"]
    suffixes += [f"{name}.inter" for name in config["benchmark_filename"] or ()] or ["inter"]
    paths = (Path(config["data_path"], f"{config['dataset']}.{name}") for name in suffixes)
    return [path for path in paths if path.is_file()]


def compute_data_fingerprint(config: Config) -> str:
    """Return the fingerprint of the files that are loaded and the keys that affect loading."""
    files = {path.name: path for path in _list_loaded_files(config)}
    if is_strict_config(config) and config["item_features"]:
        files |= {
            f"item_features {path.name}": path for path in list_files(config["item_features"])
        }
    return compute_fingerprint([config[key] for key in DATASET_KEYS], files)


def compute_split_fingerprint(config: Config) -> str:
    """Return the fingerprint of the inputs that determine the splits, without reading any rows.

    It covers the data fingerprint, the dataset class and `eval_args`.
    """
    class_name = get_dataset_class(config).__name__
    return compute_fingerprint(compute_data_fingerprint(config), class_name, config["eval_args"])


def compute_test_fingerprint(test_loader: AbstractDataLoader) -> str | None:
    """Return the fingerprint of the relevant (user, item) pairs, or None without a ground truth."""
    ground_truth = get_ground_truth(test_loader)
    if ground_truth is None:
        return None
    user_ids, item_ids = test_loader.dataset.splits.raw_ids
    users, items = ground_truth.relevant.nonzero()
    # Raw IDs are used, because the indices depend on the row order and on the training data.
    user_hashes = pd.util.hash_array(np.array(user_ids, dtype=object), categorize=False)
    item_hashes = pd.util.hash_array(np.array(item_ids, dtype=object), categorize=False)
    pairs = np.column_stack([user_hashes[users], item_hashes[items]])
    return compute_fingerprint(pairs[np.lexsort(pairs.T)])

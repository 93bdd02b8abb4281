"""The item features of a RecBole dataset: the key `item_features`, or columns of its .item file."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd
from recbole.config import Config
from recbole.data.dataset import Dataset

from recbole_spectral.config.feature_options import FeatureOptions
from recbole_spectral.data.ids import IdMap
from recbole_spectral.data.item_features import ItemFeatures
from recbole_spectral.errors import SpectralError
from recbole_spectral.io.item_features import FeatureRequest, read_item_features
from recbole_spectral.io.schema import InputSchema, read_dataset_schema
from recbole_spectral.recbole_plugin.config.building import is_strict_config
from recbole_spectral.recbole_plugin.patching import replace_attribute

# A `_FeatureFile`, or None. The splits of a dataset share it.
replace_attribute(Dataset, "feature_file", None)


@dataclass
class _FeatureFile:
    """Reads the features at their first use, from the file, as RecBole's copy is preprocessed."""

    path: Path
    request: FeatureRequest

    @cached_property
    def features(self) -> ItemFeatures:
        return read_item_features(self.path, self.request)


def should_add_cold_items(config: Config) -> bool:
    """Return whether the dataset gets the items that occur only in the key `item_features`.

    A model that cannot score them would rank them by their untrained embeddings.
    """
    scores_from_features = getattr(config.model_class, "scores_from_features", False)
    return bool(scores_from_features and config["item_features"])


def attach_item_features(dataset: Dataset) -> None:
    """Record the source of the features, and add their items if `should_add_cold_items`.

    Raises:
        SpectralError: The dataset has two sources, or `feature_types` is set without any.
    """
    config = dataset.config
    # A RecBole program may use keys of the same names for its own model.
    options = FeatureOptions.from_config(config if is_strict_config(config) else {})
    field = dataset.iid_field
    labels = (
        [] if dataset.item_feat is None else [name for name in dataset.item_feat if name != field]
    )
    if labels and options.item_features:
        raise SpectralError(
            f"item_features must be unset if load_col loads columns of the .item file, got {labels}"
        )
    if not (labels or options.item_features):
        if options.feature_types:
            raise SpectralError("feature_types requires item_features, or item columns in load_col")
        return
    path = Path(options.item_features or Path(dataset.dataset_path, f"{dataset.dataset_name}.item"))
    schema = read_run_schema(config) if options.item_features else None
    request = FeatureRequest(
        (schema and schema.item) or field,
        config["encoding"],
        options.feature_types,
        labels=labels or None,
        sequence_separator=config["seq_separator"],
    )
    dataset.feature_file = _FeatureFile(path.absolute(), request)
    if options.item_features:
        items = IdMap(pd.unique(dataset.inter_feat[field]).tolist())
        features = dataset.feature_file.features
        features.require_common_item(items, path)
        if should_add_cold_items(config):
            all_ids = items.extend(features.items, path)[0].raw_ids
            dataset.item_feat = pd.DataFrame({field: all_ids}, dtype=object)


def read_run_schema(config: Config) -> InputSchema | None:
    """Return the schema of the log that `convert` wrote the dataset from, if there is one."""
    # With pre-split files, the schema is read for the first one, which is the training file.
    name = ".".join([config["dataset"], *(config["benchmark_filename"] or ())[:1], "inter"])
    return read_dataset_schema(Path(config["data_path"], name))


def get_item_features(dataset: Dataset) -> ItemFeatures | None:
    """Return the item features of `dataset`, if it has any."""
    return dataset.feature_file and dataset.feature_file.features


def get_item_map(dataset: Dataset) -> IdMap:
    """Return the raw ID of each item index."""
    return IdMap(dataset.field2id_token[dataset.iid_field][1:].tolist())

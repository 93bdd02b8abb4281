"""Split on exact timestamps, and reject missing ones where they would be used."""

from types import SimpleNamespace

import pandas as pd
import torch
from recbole.config import Config
from recbole.data.dataset import Dataset
from recbole.data.interaction import Interaction
from recbole.utils import FeatureType

from recbole_spectral.config.values import is_temporal_split
from recbole_spectral.errors import SpectralError
from recbole_spectral.recbole_plugin.patching import AnyCallable, patch, replace_attribute

replace_attribute(Dataset, "missing_time_count", 0)


def has_exact_times(dataset: Dataset) -> bool:
    """Return whether the time field is a float that RecBole does not discretize."""
    field = dataset.time_field
    is_feature = field in dataset.config["numerical_features"]
    return not is_feature and dataset.field2type.get(field) == FeatureType.FLOAT


@patch(Dataset, "_dataframe_to_interaction")
def _keep_float64_times(original: AnyCallable, dataset: Dataset, data: pd.DataFrame) -> Interaction:
    """Keep the timestamps in float64 until `build` has split the rows.

    RecBole converts them to float32, whose resolution at current Unix times is 128 seconds.
    """
    # Pass copies of the columns. RecBole converts `data[field].values` to a tensor, which requires
    # a writable array, and pandas 3 returns a read-only one.
    columns = {field: SimpleNamespace(values=data[field].to_numpy(copy=True)) for field in data}
    interaction = original(dataset, columns)
    if data is dataset.inter_feat and dataset.time_field in data and has_exact_times(dataset):
        interaction[dataset.time_field] = torch.tensor(data[dataset.time_field].to_numpy(float))
    return interaction


@patch(Dataset, "_remap_ID_all")
def _count_missing_times(original: AnyCallable, dataset: Dataset) -> None:
    """Count the missing timestamps before RecBole silently replaces them with the mean."""
    if dataset.time_field in dataset.inter_feat:
        dataset.missing_time_count = int(dataset.inter_feat[dataset.time_field].isna().sum())
    original(dataset)


def _reject_missing_times(dataset: Dataset, required_by: str) -> None:
    if dataset.missing_time_count:
        raise SpectralError(
            f"{required_by} requires {dataset.time_field} in every row "
            f"(missing values: {dataset.missing_time_count}): fill or remove those rows"
        )


def require_split_timestamps(dataset: Dataset) -> None:
    """Raise SpectralError if `build` would sort by a timestamp that is missing."""
    if is_temporal_split(dataset.config["eval_args"]) and dataset.benchmark_filename_list is None:
        if dataset.time_field not in dataset.inter_feat:
            raise SpectralError(
                f"a temporal split needs the column {dataset.time_field}: "
                "add it to the file, and to load_col if that is set"
            )
        _reject_missing_times(dataset, "a temporal split")
    if dataset.derives_sequences:
        _reject_missing_times(dataset, dataset.config["model"])


def require_model_timestamps(config: Config, dataset: Dataset) -> None:
    """Raise SpectralError if the model would use the timestamps, and one is missing."""
    model_defaults = config.internal_config_dict
    if "half_life" in model_defaults and config["half_life"]:
        _reject_missing_times(dataset, "half_life")
    # The timestamps are needed for a temporal `hold_out`. They are also needed for pre-split files
    # without `hold_out`, because the holdout type is then inferred from them.
    selects_holdout = config["hold_out"] or config["benchmark_filename"]
    if "hold_out" in model_defaults and selects_holdout and config["hold_out"] != "random":
        _reject_missing_times(dataset, f"{config['model']} without hold_out: random")


if hasattr(Dataset, "time_based_split"):  # since RecBole 1.2.1

    @patch(Dataset, "time_based_split")
    def _sort_before_time_split(
        original: AnyCallable, dataset: Dataset, *args: object, **kwargs: object
    ) -> list[Dataset]:
        """Sort by time; RecBole applies a mask of sorted timestamps to the unsorted rows."""
        dataset.sort(by=dataset.time_field)
        return original(dataset, *args, **kwargs)

"""Split a dataset, and build its train, valid and test loaders."""

import copy
import logging
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from recbole.config import Config
from recbole.data import utils
from recbole.data.dataloader import AbstractDataLoader
from recbole.data.dataset import Dataset
from recbole.utils import EvaluatorType, ModelType, init_seed

from recbole_spectral.errors import SpectralError
from recbole_spectral.evaluation.protocol import ProtocolCounts, describe_protocol
from recbole_spectral.recbole_plugin.config.building import (
    has_spectral_model,
    is_plugin_config,
    raise_or_warn,
)
from recbole_spectral.recbole_plugin.data.date_split import split_by_date
from recbole_spectral.recbole_plugin.data.extraction import EXACT_TIME_FIELD
from recbole_spectral.recbole_plugin.data.labels import require_label_column, validate_labels
from recbole_spectral.recbole_plugin.data.loaders import compute_protocol_counts
from recbole_spectral.recbole_plugin.data.splits import (
    DatasetSplits,
    copy_field_metadata,
    get_splits,
    take_rows,
)
from recbole_spectral.recbole_plugin.fixes.timestamps import (
    require_model_timestamps,
    require_split_timestamps,
)
from recbole_spectral.recbole_plugin.patching import AnyCallable, patch, replace_attribute

logger = logging.getLogger(__name__)
# The fraction of the training file that is held out if there is no validation file.
_VALID_FRACTION = 0.1
# True while `data_preparation` runs. It requires three splits, so `build` then adds a missing
# validation split. A direct call of `build` returns one split per pre-split file.
_is_preparing_loaders: ContextVar[bool] = ContextVar("is_preparing_loaders", default=False)

# The result of `_copy_build_state` for the unsplit dataset, or None until `build` is called.
replace_attribute(Dataset, "state_before_build", None)


class Loaders(NamedTuple):
    """The result of RecBole's `data_preparation`."""

    train: AbstractDataLoader
    valid: AbstractDataLoader
    test: AbstractDataLoader

    @property
    def splits(self) -> DatasetSplits:
        """The datasets from which the loaders were built."""
        return self.train.dataset.splits


def load_data(config: Config) -> Loaders:
    """Read and split the dataset, and return its loaders.

    The steps run in the same order as in `run_recbole`, so the same seed yields the same split.

    Raises:
        SpectralError: The data is invalid, or does not support the configured evaluation.
    """
    init_seed(config["seed"], config["reproducibility"])
    dataset = utils.create_dataset(config)
    require_label_column(config, dataset)
    loaders = Loaders(*utils.data_preparation(config, dataset))
    is_labeled = "labeled" in config["eval_args"]["mode"].values()
    if is_labeled and config["eval_type"] == EvaluatorType.RANKING:
        raise SpectralError(
            "eval_args.mode labeled does not support ranking metrics: "
            "set it to full, or use a value metric such as AUC"
        )
    return loaders


def create_loaders(splits: DatasetSplits, config: Config) -> Loaders:
    """Return the result of `load_data(config)` without reading or splitting the dataset again.

    `splits` must come from a config with the same `compute_split_fingerprint`. The loader cache is
    disabled in `config`.
    """
    config.final_config_dict.update(save_dataloaders=False, dataloaders_save_path=None)
    return Loaders(*utils.data_preparation(config, splits.copy_for(config).full_dataset))


@patch(Dataset, "build")
def _build_splits(original: AnyCallable, dataset: Dataset) -> list[Dataset]:
    """Add the date split `DS` and a validation holdout to `build`, and allow repeated calls.

    RecBole converts and shuffles the rows in place, so it cannot split them twice. Here a second
    call returns the same splits, or splits the original rows if `eval_args` or `seed` has changed.
    """
    config = dataset.config
    settings = {key: config["eval_args"].get(key) for key in ("split", "order", "group_by")}
    settings["seed"] = config["seed"]
    splits = get_splits(dataset)
    if splits and splits.full_dataset is dataset and dataset.split_settings == settings:
        return list(splits.datasets.values())
    if dataset.state_before_build:
        vars(dataset).update(_copy_build_state(dataset.state_before_build), splits=None)
    require_split_timestamps(dataset)
    dataset.state_before_build = _copy_build_state(vars(dataset))
    dataset.split_settings = copy.deepcopy(settings)
    is_date_split = "DS" in (settings["split"] or ()) and dataset.benchmark_filename_list is None
    datasets = split_by_date(dataset) if is_date_split else original(dataset)
    if _is_preparing_loaders.get():
        datasets = _ensure_three_splits(dataset, datasets)
    for split in (dataset, *datasets):
        _convert_to_float32(split)
    if len(datasets) == 3:
        DatasetSplits(dataset, *datasets)  # It assigns itself to each dataset's `splits`.
    return datasets


def _copy_build_state(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes of a dataset that `build` changes: its frames and their metadata."""
    state = copy_field_metadata(attributes)
    state["feat_name_list"] = attributes["feat_name_list"]
    state["file_size_list"] = copy.copy(attributes.get("file_size_list"))
    return state | {name: attributes[name] for name in attributes["feat_name_list"]}


def _ensure_three_splits(dataset: Dataset, datasets: list[Dataset]) -> list[Dataset]:
    """Return train, valid and test. With two pre-split files, valid is a holdout of the first.

    The splits of a single file are returned unchanged, whatever their number.
    """
    if not len(datasets[0]):
        raise_or_warn(dataset.config, f"the training split of {dataset.dataset_name} has no rows")
    if not dataset.benchmark_filename_list or len(datasets) == 3:
        return datasets
    if len(datasets) != 2:
        raise SpectralError(
            "benchmark_filename must list 2 files (train, test) or 3 (train, valid, test), "
            f"got {len(datasets)}"
        )
    return [*_split_off_validation(datasets[0]), datasets[1]]


def _split_off_validation(train: Dataset) -> list[Dataset]:
    """Return train and valid, where valid is a random `_VALID_FRACTION` of each user's rows.

    The row counts are rounded as in RecBole's `split_by_ratio`. If the dataset derives item
    sequences, each user's last rows are held out instead, so that no training sequence contains a
    validation row.
    """
    if not len(train):
        return [train, train.copy(train.inter_feat)]
    if train.derives_sequences:
        order = torch.arange(len(train))
    else:
        generator = torch.Generator().manual_seed(train.config["seed"])
        order = torch.randperm(len(train), generator=generator)
    reordered = take_rows(train, order)
    reordered._drop_unused_col = lambda: None  # `build` has dropped the unused columns.
    splits = reordered.split_by_ratio([1 - _VALID_FRACTION, _VALID_FRACTION], train.uid_field)
    return [train.copy(split.inter_feat) for split in splits]


def _convert_to_float32(dataset: Dataset) -> None:
    """Convert float64 columns to RecBole's float32, keeping the exact times for a SpectralModel."""
    config = dataset.config
    keeps_exact_times = (
        config["MODEL_TYPE"] in (ModelType.GENERAL, ModelType.TRADITIONAL)
        and (is_plugin_config(config) or has_spectral_model(config))
        and not dataset.missing_time_count
    )
    for field, column in list(dataset.inter_feat.interaction.items()):
        if column.dtype == torch.float64 and field != EXACT_TIME_FIELD:
            dataset.inter_feat[field] = column.float()
            if keeps_exact_times and field == dataset.time_field:
                dataset.inter_feat[EXACT_TIME_FIELD] = column


@patch(utils, "data_preparation")
def _prepare_and_validate_loaders(
    original: AnyCallable, config: Config, dataset: Dataset
) -> tuple[AbstractDataLoader, ...]:
    """Build RecBole's loaders, then validate the labels and timestamps and log the protocol."""
    # A dataset that is already split is split again with `config` instead of its earlier config.
    if dataset.state_before_build:
        dataset.config = config
    token = _is_preparing_loaders.set(True)
    try:
        train, valid, test = original(config, dataset)
    finally:
        _is_preparing_loaders.reset(token)
    validate_labels(config, dataset)
    require_model_timestamps(config, dataset)
    has_valid_rows = len(valid.dataset) > 0
    if len(config["benchmark_filename"] or ()) == 2 and not has_valid_rows:
        logger.warning(
            "the validation holdout is empty, because no user has two training rows: "
            "list a validation file as the second of three in benchmark_filename"
        )
    is_refitted = bool(config["refit"]) and has_valid_rows
    _log_protocol(config, "valid", compute_protocol_counts(valid, refitted=False))
    _log_protocol(config, "test", compute_protocol_counts(test, is_refitted))
    return train, valid, test


def _log_protocol(config: Config, split_name: str, counts: ProtocolCounts | None) -> None:
    """Log the protocol under RecBole's entry points, whose results do not contain it."""
    if not counts:
        return
    excludes_repeated_pairs = counts["protocol"] != "repeats" and counts["repeated_answers"]
    if excludes_repeated_pairs and not counts["answers"]:
        logger.warning(
            "every %s row repeats an earlier pair: set repeatable to evaluate repeats", split_name
        )
    elif not is_plugin_config(config):
        differs_from_recbole = excludes_repeated_pairs or counts["users_without_training"]
        level = logging.WARNING if differs_from_recbole else logging.INFO
        logger.log(level, "%s: %s", split_name, describe_protocol(counts))

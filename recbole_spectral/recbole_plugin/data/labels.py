"""Labels in training and evaluation: a row with label 0 is neither a positive nor relevant."""

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from recbole.config import Config
from recbole.data.dataloader import TrainDataLoader
from recbole.data.dataset import Dataset
from recbole.data.interaction import Interaction
from recbole.utils import EvaluatorType, ModelType
from torch import Tensor

from recbole_spectral.errors import SpectralError
from recbole_spectral.recbole_plugin.config.building import raise_or_warn
from recbole_spectral.recbole_plugin.patching import AnyCallable, patch

_MODEL_TYPES_WITH_LABELS = (ModelType.CONTEXT, ModelType.DECISIONTREE)


def _read_labels(dataset: Dataset) -> NDArray:
    """Return the numeric label of each row, or ones if no label column is loaded.

    A token that is not a number becomes NaN.
    """
    field = dataset.label_field
    if field not in dataset.inter_feat:
        return np.ones(len(dataset))
    labels = dataset.inter_feat[field].numpy()
    if field in dataset.field2id_token:
        labels = pd.to_numeric(dataset.field2id_token[field], errors="coerce")[labels]
    # RecBole stores a field in `numerical_features` as two columns: the value and its bucket.
    return labels if labels.ndim == 1 else labels[:, 0]


def select_positive_rows(dataset: Dataset) -> Dataset:
    """Return `dataset` without the rows whose label is below 1."""
    is_negative = _read_labels(dataset) < 1
    if not is_negative.any():
        return dataset
    return dataset.copy(dataset.inter_feat[torch.from_numpy(np.flatnonzero(~is_negative))])


def require_label_column(config: Config, dataset: Dataset) -> None:
    """Raise SpectralError if training or evaluation reads labels, and none are loaded."""
    trains_on_labels = (
        config["MODEL_TYPE"] in _MODEL_TYPES_WITH_LABELS
        and config["train_neg_sample_args"]["distribution"] == "none"
    )
    evaluates_labels = (
        config["eval_type"] == EvaluatorType.VALUE
        and "labeled" in config["eval_args"]["mode"].values()
    )
    if (trains_on_labels or evaluates_labels) and dataset.label_field not in dataset.inter_feat:
        raise SpectralError(
            f"{config['model']} needs the column {dataset.label_field}, which is not loaded: "
            "set LABEL_FIELD, or derive the labels with threshold, such as {rating: 4}"
        )


def validate_labels(config: Config, dataset: Dataset) -> None:
    """Reject settings under which the labels of a built dataset would be ignored.

    Raises:
        SpectralError: Sampled evaluation would overwrite labels that a value metric reads, or
            a model would be trained on the rows with label 0 as positives.
    """
    labels = _read_labels(dataset)
    field = dataset.label_field
    if config["eval_type"] == EvaluatorType.VALUE:
        sampled_modes = set(config["eval_args"]["mode"].values()) - {"labeled"}
        if sampled_modes and (labels != 1).any():
            raise SpectralError(
                f"eval_args.mode {min(sampled_modes)} sets {field} to 1 in every row, so "
                f"{', '.join(config['metrics'])} would ignore the labels: set mode: labeled"
            )
    elif config["MODEL_TYPE"] not in _MODEL_TYPES_WITH_LABELS and (labels < 1).any():
        hint = f"val_interval, such as {{{field}: '[1,inf)'}}"
        if config["benchmark_filename"]:
            hint += " on a single file, or from the pre-split files themselves"
        raise_or_warn(
            config,
            f"{np.count_nonzero(labels < 1):,} rows have a {field} below 1, but "
            f"{config['model']} is trained on every row as a positive: remove them with {hint}",
        )


@patch(TrainDataLoader, "_neg_sample_by_point_wise_sampling")
def _keep_labels(
    original: AnyCallable, loader: TrainDataLoader, rows: Interaction, negative_items: Tensor
) -> Interaction:
    """Keep label 0 for a context-aware model; RecBole sets it to 1 in every dataset row."""
    batch = original(loader, rows, negative_items)
    if loader.config["MODEL_TYPE"] in _MODEL_TYPES_WITH_LABELS and loader.label_field in rows:
        is_negative = _read_labels(loader.dataset.copy(rows)) < 1
        batch[loader.label_field][: len(rows)] = torch.from_numpy(~is_negative)
    return batch

"""Fit any SpectralModel without RecBole."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from recbole_spectral.config.train_mode import MINI_BATCH, FullBatchOptions
from recbole_spectral.config.training_options import TrainingOptions
from recbole_spectral.math.rowwise_adam import RowwiseAdam
from recbole_spectral.models.base import ClosedFormModel, SpectralModel, TrainableModel
from recbole_spectral.models.overrides import reject_closed_form_loss, reject_overrides
from recbole_spectral.training.full_batch import FullBatchTrainer
from recbole_spectral.training.holdout_stopping import train_with_holdout
from recbole_spectral.training.mini_batch import train_model

logger = logging.getLogger(__name__)


def fit_model(
    model: SpectralModel, settings: Mapping[str, Any], show_progress: bool = False
) -> None:
    """Move `model` to its device, and fit it on its interactions without validation.

    Raises:
        SpectralError: The model overrides a method that this fit does not call, or diverges.
    """
    if isinstance(model, ClosedFormModel):
        reject_closed_form_loss(type(model))
        model.to(model.device).fit()
        return
    reject_overrides(
        type(model),
        ("calculate_loss",),
        "which needs RecBole's batches: train it with `run` and validation data, "
        "or override compute_objective",
    )
    assert isinstance(model, TrainableModel)
    logger.info("training %s with train_mode %s", type(model).__name__, settings["train_mode"])
    model.initialize_weights(torch.Generator().manual_seed(model.seed))
    model.to(model.device)
    if settings["train_mode"] == MINI_BATCH:
        options = TrainingOptions.from_config(settings)
        train_model(model, options, settings["cuda_graphs"] is not False, show_progress)
    else:
        _train_full_batch(model, FullBatchOptions.from_config(settings), show_progress)


def _train_full_batch(
    model: TrainableModel, options: FullBatchOptions, show_progress: bool
) -> None:
    optimizer = RowwiseAdam(model.parameters(), options.training.weight_decay)
    if options.epochs is None:
        train_with_holdout(model, optimizer, options, show_progress)
    else:
        # A warm start continues the learning-rate schedule of the previous model.
        start = max(model.previous_model.epoch_counts, default=0) if model.previous_model else 0
        trainer = FullBatchTrainer(model, optimizer, options, show_progress)
        trainer.train_epochs(start, start + options.epochs)

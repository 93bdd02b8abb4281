"""Add exact resumption, calibration and the refit on train + valid to every RecBole trainer."""

import copy
import logging
import math
from collections.abc import Callable
from pathlib import Path

import torch
from recbole.config import Config
from recbole.data import utils
from recbole.data.dataloader import AbstractDataLoader
from recbole.sampler import KGSampler
from recbole.trainer import NCLTrainer, PretrainTrainer, Trainer
from recbole.utils import ModelType
from torch.utils.tensorboard import SummaryWriter

from recbole_spectral.checkpoint import pickles
from recbole_spectral.checkpoint.format import Checkpoint, serialize_novelty
from recbole_spectral.config.novelty_options import NOVELTY_KEYS, NoveltyOptions
from recbole_spectral.config.values import PathLike
from recbole_spectral.errors import SpectralError
from recbole_spectral.math.rowwise_adam import RowwiseAdam
from recbole_spectral.models.base import TrainableModel
from recbole_spectral.recbole_plugin.checkpoint.state import (
    restore_random_state,
    save_checkpoint_file,
)
from recbole_spectral.recbole_plugin.config.building import serialize_config
from recbole_spectral.recbole_plugin.data.splits import DatasetSplits, get_splits, take_rows
from recbole_spectral.recbole_plugin.evaluation.calibration import (
    calibrate_on_loader,
    require_holdout_support,
)
from recbole_spectral.recbole_plugin.patching import AnyCallable, patch
from recbole_spectral.recbole_plugin.training.full_batch import fit_full_batch
from recbole_spectral.recbole_plugin.training.model_building import (
    load_checkpoint,
    read_trainer_checkpoint,
    reset_trainer,
    validate_topk,
)
from recbole_spectral.recbole_plugin.training.trainers import configure_train_mode
from recbole_spectral.training.calibration import is_novelty_stale, needs_calibration
from recbole_spectral.version import __version__

logger = logging.getLogger(__name__)
# The keys that change the validation result of the same weights.
_EVALUATION_KEYS = (
    "metrics",
    "topk",
    "valid_metric",
    "repeatable",
    "eval_args",
    "beta_tilde",
    "max_per_category",
    *NOVELTY_KEYS,
)

# The result of `Trainer.fit`: the best validation score, and the metrics of that epoch.
type _FitResult = tuple[float, dict[str, float] | None]


@patch(Trainer, "resume_checkpoint")
def _resume_exactly(_original: AnyCallable, trainer: Trainer, resume_file: PathLike) -> None:
    """Restore the trainer, and keep the checkpoint for `fit`, which receives the data.

    RecBole restores no random state, so a resumed run differs from an uninterrupted one.
    """
    trainer.resumed_checkpoint = read_trainer_checkpoint(trainer, resume_file)
    trainer.saved_model_file = str(resume_file)
    _restore_trainer(trainer, trainer.resumed_checkpoint, splits=None)
    logger.info("resuming %s from epoch %d", resume_file, trainer.start_epoch)


def _restore_trainer(
    trainer: Trainer, checkpoint: Checkpoint, splits: DatasetSplits | None
) -> None:
    """Restore the weights, the early-stopping state and the optimizer's state."""
    load_checkpoint(trainer, checkpoint, splits)
    configure_train_mode(trainer, checkpoint["settings"].get("train_mode"))
    trainer.start_epoch = checkpoint["epoch"] + 1
    for key in ("cur_step", "best_valid_score", "best_valid_result", "best_epoch"):
        setattr(trainer, key, checkpoint.get(key, getattr(trainer, key)))
    if trainer.optimizer and checkpoint["optimizer"]:
        # Hyperparameters such as the learning rate come from the config, not from the checkpoint.
        state = trainer.optimizer.state_dict() | {"state": checkpoint["optimizer"]["state"]}
        trainer.optimizer.load_state_dict(state)


def _prepare_epochs(trainer: Trainer, train_data: AbstractDataLoader) -> None:
    """Store the loader, and restore a resumed run's random state.

    Call this directly before the epoch loop, so that nothing else draws from the generators.
    """
    trainer.train_data = train_data
    checkpoint = trainer.resumed_checkpoint
    trainer.resumed_checkpoint = None
    if checkpoint and checkpoint.get("loader_state") is not None:
        restore_random_state(checkpoint["random_state"], trainer.device)
        train_data.generator.set_state(checkpoint["loader_state"])


@patch(PretrainTrainer, "pretrain")
def _resume_pretraining(
    original: AnyCallable,
    trainer: Trainer,
    train_data: AbstractDataLoader,
    *args: object,
    **kwargs: object,
) -> _FitResult:
    """Call `_prepare_epochs` before pretraining, whose epoch loop does not use `Trainer.fit`."""
    _prepare_epochs(trainer, train_data)
    return original(trainer, train_data, *args, **kwargs)


@patch(Trainer, "fit")
@patch(NCLTrainer, "fit")
def _fit_calibrate_and_refit(
    original: AnyCallable,
    trainer: Trainer,
    train_data: AbstractDataLoader,
    valid_data: AbstractDataLoader | None = None,
    verbose: bool = True,
    saved: bool = True,
    show_progress: bool = False,
    callback_fn: Callable[[int, float], None] | None = None,
) -> _FitResult:
    """Run RecBole's `fit` within the following steps, each only if it applies.

    1. Restore a resumed run, and check it against the data.
    2. Train with early stopping, and calibrate the best epoch on the validation data.
    3. Refit on train + valid.
    4. Calibrate if the model is still uncalibrated, or a resumed run has new novelty options.
    """

    def run_epochs(
        train: AbstractDataLoader, valid: AbstractDataLoader | None, saved: bool
    ) -> _FitResult:
        _prepare_epochs(trainer, train)
        configure_train_mode(trainer)
        if verbose and isinstance(model, TrainableModel):
            logger.info("training %s with train_mode %s", config["model"], config["train_mode"])
        is_full_batch = isinstance(trainer.optimizer, RowwiseAdam)
        fit = fit_full_batch if is_full_batch else original
        return fit(trainer, train, valid, verbose, saved, show_progress, callback_fn)

    config = trainer.config
    model = trainer.model
    splits = get_splits(train_data.dataset)
    _validate_fit_inputs(trainer, splits, valid_data)
    checkpoint = trainer.resumed_checkpoint
    if checkpoint:
        _restore_trainer(trainer, checkpoint, splits)
        _update_resumed_result(trainer, checkpoint, valid_data)
        trainer.resumed_checkpoint = checkpoint  # `reset_trainer` may have cleared it.

    novelty_options = NoveltyOptions.from_config(config)
    resumes_refit = model.fit_state.is_refitted
    needs_refit = splits and (resumes_refit or (config["refit"] and valid_data))
    uses_validation = trainer.eval_step > 0 or novelty_options.needs_validation_data
    if not resumes_refit and (uses_validation or not needs_refit):
        model.fit_state.novelty = None  # Early stopping evaluates without reranking.
        result = run_epochs(train_data, valid_data, saved)
        if valid_data and needs_calibration(model, config):
            result = _calibrate_best_epoch(trainer, valid_data, saved)
    if splits and needs_refit:
        result = _refit_model(trainer, splits, run_epochs, saved, verbose)

    has_new_options = checkpoint and is_novelty_stale(
        model.fit_state, checkpoint["settings"], config
    )
    if has_new_options:
        model.fit_state.novelty = None
    if has_new_options or needs_calibration(model, config):
        calibrate_on_loader(trainer, valid_data)
        _save_calibration(trainer, saved)
    return result


def _validate_fit_inputs(
    trainer: Trainer, splits: DatasetSplits | None, valid_data: AbstractDataLoader | None
) -> None:
    """Raise the errors that would otherwise occur only after training."""
    if valid_data and trainer.eval_step > 0:
        validate_topk(trainer, valid_data)
    if not splits and trainer.config.external_config_dict.get("refit"):
        raise SpectralError("refit requires the train and valid splits from data_preparation")
    if not valid_data:
        require_holdout_support(trainer.config)


def _update_resumed_result(
    trainer: Trainer, checkpoint: Checkpoint, valid_data: AbstractDataLoader | None
) -> None:
    """Update the calibration and the best validation result of a resumed run.

    The calibration is cleared unless the model is a refit. If the package version or one of
    `_EVALUATION_KEYS` has changed, the best result is recomputed, or discarded if there is no
    validation data that the model was not fitted on.
    """
    state = trainer.model.fit_state
    if not state.is_refitted:
        state.novelty = None
        if state.calibrates_debias:
            state.debias_strength = None
    settings = serialize_config(trainer.config)
    is_comparable = checkpoint.get("package_version") == __version__ and all(
        checkpoint["settings"].get(key) == settings.get(key) for key in _EVALUATION_KEYS
    )
    if is_comparable or trainer.best_valid_result is None:
        return
    if state.is_refitted or not valid_data:
        trainer.best_valid_score = -math.inf
        trainer.best_valid_result = None
    else:
        _recompute_best_result(trainer, valid_data)


def _recompute_best_result(trainer: Trainer, valid_data: AbstractDataLoader) -> None:
    trainer.best_valid_result = trainer.evaluate(valid_data, load_best_model=False)
    trainer.best_valid_score = trainer.best_valid_result[trainer.valid_metric]


def _calibrate_best_epoch(
    trainer: Trainer, valid_data: AbstractDataLoader, saved: bool
) -> _FitResult:
    """Calibrate the model, and return its validation result after the calibration.

    With `saved`, the best epoch's weights are loaded first. Otherwise the last epoch's are used.
    """
    if saved:  # No variable references the checkpoint, so it is freed before the calibration.
        load_checkpoint(
            trainer, read_trainer_checkpoint(trainer, trainer.saved_model_file), splits=None
        )
    trainer.model.fit_state.novelty = None
    calibrate_on_loader(trainer, valid_data)
    if trainer.best_valid_result is not None:
        _recompute_best_result(trainer, valid_data)
    _save_calibration(trainer, saved)
    return trainer.best_valid_score, trainer.best_valid_result


def _save_calibration(trainer: Trainer, saved: bool) -> None:
    """Add the calibrated debiasing strength and the novelty setting to the checkpoint.

    The checkpoint keeps its uncalibrated best validation score, because a resumed run compares it
    with the uncalibrated scores of new epochs.
    """
    if saved and trainer.config["local_rank"] == 0:
        checkpoint = pickles.load_file(trainer.saved_model_file)
        if trainer.model.fit_state.calibrates_debias:
            checkpoint["other_parameter"]["pc_strength"] = trainer.model.fit_state.debias_strength
        checkpoint["novelty"] = serialize_novelty(trainer.model)
        settings = checkpoint.get("settings", checkpoint["config"])
        settings.update(NoveltyOptions.from_config(trainer.config).model_dump())
        save_checkpoint_file(checkpoint, trainer.saved_model_file)
    if not trainer.config["single_spec"]:
        torch.distributed.barrier()


def _refit_model(
    trainer: Trainer,
    splits: DatasetSplits,
    run_epochs: Callable[..., _FitResult],
    saved: bool,
    verbose: bool,
) -> _FitResult:
    """Train on train + valid, for the number of epochs that early stopping has selected."""
    if not trainer.model.fit_state.is_refitted:
        _reset_for_refit(trainer, splits)
    if trainer.best_epoch is None:  # No epoch was validated, so `epochs` applies.
        return run_epochs(_create_refit_loader(trainer.config, splits), None, saved)
    trainer.epochs = trainer.best_epoch + 1
    trainer.tensorboard.close()
    trainer.tensorboard = SummaryWriter(Path(trainer.tensorboard.log_dir, "refit"))
    if verbose:
        logger.info("refitting on train + valid, epochs: %d", trainer.epochs - trainer.start_epoch)
    result = run_epochs(_create_refit_loader(trainer.config, splits), None, saved=False)
    if saved:  # Only a complete refit replaces the best checkpoint.
        trainer._save_checkpoint(trainer.best_epoch, verbose=verbose)
    return result


def _reset_for_refit(trainer: Trainer, splits: DatasetSplits) -> None:
    """Rebuild the model on train + valid, and keep its calibration.

    A model with `reuses_search` is also fitted here, with a warm start from the first fit, so that
    it reuses the hyperparameters that the first fit has found.
    """
    previous_state = trainer.model.fit_state
    reuses_search = getattr(trainer.model, "reuses_search", False) and trainer.model.fitted
    previous_model = copy.copy(trainer.model) if reuses_search else None
    reset_trainer(trainer, splits, refitted=True)
    if previous_model:
        with trainer.model.warm_start_from(previous_model):
            trainer.model.fit()
    trainer.model.fit_state.copy_calibration(previous_state)


def _create_refit_loader(config: Config, splits: DatasetSplits) -> AbstractDataLoader:
    """Return the training loader that `data_preparation` would build for train + valid."""
    dataset = splits.train_and_valid
    empty = take_rows(splits.valid, torch.arange(0))
    sampler, _, _ = utils.create_samplers(config, splits.full_dataset, [dataset, empty, empty])
    loader_class = utils.get_dataloader(config, "train")
    if config["MODEL_TYPE"] != ModelType.KNOWLEDGE:
        return loader_class(config, dataset, sampler, shuffle=config["shuffle"])
    sampling = config["train_neg_sample_args"]
    kg_sampler = KGSampler(splits.full_dataset, sampling["distribution"], sampling["alpha"])
    return loader_class(config, dataset, sampler, kg_sampler, shuffle=True)

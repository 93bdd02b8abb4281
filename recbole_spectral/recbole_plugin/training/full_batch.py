"""Run `FullBatchTrainer` in place of the epoch loop of RecBole's `Trainer.fit`."""

import logging
import time
from collections.abc import Callable

from recbole.data.dataloader import AbstractDataLoader
from recbole.trainer import Trainer
from recbole.utils import dict2str

from recbole_spectral.config.train_mode import FullBatchOptions
from recbole_spectral.training.early_stopping import EarlyStopping
from recbole_spectral.training.full_batch import MAX_EPOCHS, FullBatchTrainer
from recbole_spectral.training.holdout_stopping import train_with_holdout

logger = logging.getLogger(__name__)


def fit_full_batch(
    trainer: Trainer,
    train_data: AbstractDataLoader,
    valid_data: AbstractDataLoader | None,
    verbose: bool,
    saved: bool,
    show_progress: bool,
    callback_fn: Callable[[int, float], None] | None,
) -> tuple[float, dict[str, float] | None]:
    """Implement `Trainer.fit`, with a validation and a checkpoint after each stage of epochs."""
    model = trainer.model
    options = FullBatchOptions.from_config(trainer.config)
    trainer.eval_collector.data_collect(train_data)
    validates = bool(valid_data) and trainer.eval_step > 0
    epochs = trainer.epochs
    if options.epochs is None and epochs == trainer.config["epochs"]:
        epochs = MAX_EPOCHS if validates else _select_epochs(trainer, options, show_progress)
    sign = 1 if trainer.valid_metric_bigger else -1
    stopping = EarlyStopping.from_options(options)
    stopping.best_score = sign * trainer.best_valid_score
    stopping.failure_count = trainer.cur_step
    # The last stage of a finished run can be its best one, if its gain was too small to continue.
    if trainer.start_epoch >= epochs or (validates and stopping.should_stop):
        if saved:
            trainer._save_checkpoint(-1, verbose=verbose)
        return trainer.best_valid_score, trainer.best_valid_result

    stages = FullBatchTrainer(model, trainer.optimizer, options, show_progress)
    start_time = time.perf_counter()
    for epoch_count, loss in stages.iter_stages(trainer.start_epoch, epochs):
        epoch = epoch_count - 1
        _record_loss(trainer, epoch, loss, time.perf_counter() - start_time, verbose)
        if validates:
            score = _validate(trainer, valid_data, epoch, verbose, show_progress)
            is_best = stopping.update(epoch_count, sign * score)
            trainer.best_valid_score = sign * stopping.best_score
            trainer.cur_step = stopping.failure_count
        if saved and (not validates or is_best):
            trainer._save_checkpoint(epoch, verbose=verbose)
        if validates and callback_fn:
            callback_fn(epoch, score)
        if validates and stopping.should_stop:
            break
        start_time = time.perf_counter()
    trainer._add_hparam_to_tensorboard(trainer.best_valid_score)
    return trainer.best_valid_score, trainer.best_valid_result


def _select_epochs(trainer: Trainer, options: FullBatchOptions, show_progress: bool) -> int:
    """Return the number of epochs of a fit without validation data.

    Unless an earlier validation has selected it, the selection on a holdout also trains the model.
    Only the finished model is saved, so a resumed run has no remaining epochs.
    """
    if trainer.best_epoch is not None:
        return trainer.best_epoch + 1
    if trainer.start_epoch == 0:
        model = trainer.model
        trainer.start_epoch = train_with_holdout(model, trainer.optimizer, options, show_progress)
    return trainer.start_epoch


def _record_loss(trainer: Trainer, epoch: int, loss: float, seconds: float, verbose: bool) -> None:
    trainer.train_loss_dict[epoch] = loss
    if verbose:
        logger.info(trainer._generate_train_loss_output(epoch, 0, seconds, loss))
    trainer._add_train_loss_to_tensorboard(epoch, loss)
    trainer.wandblogger.log_metrics(
        {"epoch": epoch, "train_loss": loss, "train_step": epoch}, head="train"
    )


def _validate(
    trainer: Trainer, valid_data: AbstractDataLoader, epoch: int, verbose: bool, show_progress: bool
) -> float:
    score, result = trainer._valid_epoch(valid_data, show_progress=show_progress)
    if verbose:
        logger.info("epoch %d valid result: %s", epoch, dict2str(result))
    trainer.tensorboard.add_scalar("Vaild_score", score, epoch)  # RecBole's spelling.
    trainer.wandblogger.log_metrics({**result, "valid_step": epoch}, head="valid")
    return score

"""Fixes for the training loop of every RecBole trainer."""

import math
from typing import Any

from recbole.config import Config
from recbole.model.abstract_recommender import AbstractRecommender
from recbole.trainer import TraditionalTrainer, Trainer
from recbole.utils import early_stopping
from torch import Tensor

from recbole_spectral.errors import SpectralError
from recbole_spectral.recbole_plugin.patching import AnyCallable, patch
from recbole_spectral.training.mini_batch import require_finite_loss


@patch(Trainer, "_check_nan")
def _reject_non_finite_loss(_original: AnyCallable, trainer: Trainer, loss: Tensor) -> None:
    """Reject an infinite loss too, and report the epoch; RecBole checks only for NaN."""
    last_epoch = max(trainer.train_loss_dict, default=trainer.start_epoch - 1)
    require_finite_loss(loss, last_epoch + 1)


@patch(Trainer, "_valid_epoch")
def _track_best_epoch(
    original: AnyCallable, trainer: Trainer, *args: object, **kwargs: object
) -> tuple[float, dict[str, float]]:
    """Record the best epoch and its result, and reject a missing or NaN validation score.

    RecBole does not record the epoch, and records the result only after it saves the checkpoint.
    A NaN score never counts as an improvement, so it would save no checkpoint.
    """
    try:
        score, result = original(trainer, *args, **kwargs)
    except KeyError as error:
        if error.args != (trainer.valid_metric,):
            raise
        raise SpectralError(
            f"valid_metric {trainer.config['valid_metric']} is not computed: "
            "add it to metrics and topk"
        ) from None
    if math.isnan(score):
        raise SpectralError(f"{trainer.valid_metric} is undefined on the validation data")
    *_, is_best = early_stopping(
        score, trainer.best_valid_score, cur_step=0, max_step=0, bigger=trainer.valid_metric_bigger
    )
    if is_best:
        trainer.best_epoch = max(trainer.train_loss_dict, default=None)
        trainer.best_valid_result = result
    return score, result


@patch(TraditionalTrainer, "__init__")
def _limit_eval_step(
    original: AnyCallable, trainer: Trainer, config: Config, model: AbstractRecommender
) -> None:
    """Limit `eval_step` to the trainer's one epoch; otherwise it never validates or saves."""
    original(trainer, config, model)
    trainer.eval_step = min(trainer.eval_step, 1)


@patch(AbstractRecommender, "load_state_dict")
def _clear_cached_embeddings(
    original: AnyCallable, model: AbstractRecommender, *args: Any, **kwargs: Any
) -> object:
    """Clear the embeddings that graph models cache; RecBole keeps those of the old weights."""
    for name in ("restore_user_e", "restore_item_e", "restore_entity_e"):
        if name in vars(model):
            setattr(model, name, None)
    return original(model, *args, **kwargs)

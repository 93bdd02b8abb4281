"""Full-batch training without validation data, which stops early on a holdout of its own."""

import logging

import numpy as np

from recbole_spectral.config.train_mode import FullBatchOptions
from recbole_spectral.data.csr import compute_degrees, to_binary_matrix
from recbole_spectral.data.holdouts import HoldoutStrategy, select_held_out_rows
from recbole_spectral.evaluation.protocol import GroundTruth
from recbole_spectral.math.rowwise_adam import RowwiseAdam
from recbole_spectral.models.base import TrainableModel
from recbole_spectral.models.validation import ValidationData
from recbole_spectral.ranking.request import TopKRequest
from recbole_spectral.training.early_stopping import EarlyStopping
from recbole_spectral.training.full_batch import MAX_EPOCHS, FullBatchTrainer

logger = logging.getLogger(__name__)
_MAX_HOLDOUT_USERS = 10_000
_MIN_HOLDOUT_USERS = 30
_SMALL_DATA_EPOCHS = 50  # For data with fewer holdout users.
_K = 20


def train_with_holdout(
    model: TrainableModel, optimizer: RowwiseAdam, options: FullBatchOptions, show_progress: bool
) -> int:
    """Train until the NDCG on held-out pairs stops improving, and return the best epoch count.

    The stage with the best NDCG is then repeated on all pairs.

    The arguments are those of `FullBatchTrainer`.
    """
    epochs = _find_best_stage(model, optimizer, options, show_progress)
    trainer = FullBatchTrainer(model, optimizer, options, show_progress)
    trainer.train_epochs(epochs.start, epochs.stop)
    return epochs.stop


def _sample_holdout(model: TrainableModel) -> np.ndarray:
    """Return a mask of the rows of a random tenth of the pairs of a sample of the users."""
    rng = np.random.default_rng(model.seed)
    users = np.flatnonzero(compute_degrees(model.history)[0] > 1)
    is_sampled = np.isin(model.interactions.users, rng.permutation(users)[:_MAX_HOLDOUT_USERS])
    return is_sampled & select_held_out_rows(model.interactions, HoldoutStrategy("random"), rng)


def _find_best_stage(
    model: TrainableModel, optimizer: RowwiseAdam, options: FullBatchOptions, show_progress: bool
) -> range:
    """Return the epochs of the best stage, and restore the state before that stage."""
    interactions = model.interactions
    is_held_out = _sample_holdout(model)
    held_out_pairs = to_binary_matrix(interactions[is_held_out])
    model.replace_history(interactions[~is_held_out])
    try:
        data = ValidationData(model, GroundTruth(held_out_pairs, model.history, repeatable=False))
        users = data.list_users()
        if len(users) < _MIN_HOLDOUT_USERS:
            return range(_SMALL_DATA_EPOCHS)
        request = TopKRequest(min(_K, model.n_items - 1))
        trainer = FullBatchTrainer(model, optimizer, options, show_progress)
        stopping = EarlyStopping.from_options(options)
        for epoch_count, loss in trainer.iter_stages(0, MAX_EPOCHS):
            ndcg = data.recommend_items(users, [request])[0].compute_accuracy("ndcg").mean()
            logger.info("epoch %d: loss %.4g, holdout NDCG %.4f", epoch_count - 1, loss, ndcg)
            if stopping.update(epoch_count, ndcg):
                best_start = trainer.stage_start
                best_stop = epoch_count
            if stopping.should_stop:
                break
        trainer.restore_state(best_start)
        return range(best_start.epoch_count, best_stop)
    finally:
        model.replace_history(interactions)

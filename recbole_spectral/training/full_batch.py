"""Full-batch training, in which an epoch is one optimizer step on all (user, item) pairs."""

import copy
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recbole_spectral.config.train_mode import FullBatchOptions
from recbole_spectral.data.csr import compute_degrees
from recbole_spectral.errors import SpectralError
from recbole_spectral.math.rowwise_adam import RowwiseAdam
from recbole_spectral.models.base import TrainableModel
from recbole_spectral.progress import track_progress
from recbole_spectral.runtime.memory import configure_allocator, require_memory
from recbole_spectral.training.estimator import NEGATIVES_PER_USER, FullBatchEstimator
from recbole_spectral.training.sampling import get_negative_exponent

logger = logging.getLogger(__name__)
MAX_EPOCHS = 2000
# The rate starts low, because small data needs small steps and overfits before the rate peaks.
_LEARNING_RATE = 0.1  # The default of the peak rate.
_INITIAL_RATE_FACTOR = 0.2
_RATE_FACTOR_PER_EPOCH = 0.004
_MAX_DEGREE_FACTOR = 4
_SHARED_FACTOR = 0.1  # On the rate of the parameters that all nodes share, such as MACR's gates.
_EPOCHS_PER_GRAPH = 5  # Building a random graph takes about as long as a step.

_STAGE_GROWTH = 0.15  # The length of a stage, as a fraction of all earlier epochs.
_STAGE_LENGTH_RANGE = (5, 50)  # The range of a stage's minimum length.
_SCORES_PER_PAIR = 100  # The minimum length is the number of scores per pair of R divided by this.

_MAX_LOSS_INCREASE = 0.5  # A larger relative increase in one stage counts as divergence.
_MIN_PAIRS_OF_STABLE_LOSS = 10_000
_RECOVERY_FACTOR = 1 / 3
_MAX_RECOVERIES = 20

_BYTES_PER_PAIR = 80
_UNFUSED_BYTES_PER_PAIR = 720  # Autograd stores several values for each of a pair's negatives.
_BYTES_PER_NEGATIVE = 8
_WEIGHT_COPIES = 7  # The average, and two copies of the weights with the optimizer's state.


def _compute_rate_factors(model: TrainableModel) -> list[Tensor | float]:
    """Return the factor on the learning rate of each parameter, or of each of its rows.

    A node's rate grows with the square root of its degree, as its signal-to-noise ratio does. The
    embeddings of rare nodes then follow those of their neighbors before they overfit.
    """
    user_degrees, item_degrees = (
        degrees / degrees[1:].mean() for degrees in compute_degrees(model.history)
    )
    item_degrees = (item_degrees + 1) / 2  # Every item is also a negative.
    degrees = {"user_embedding.weight": user_degrees, "item_embedding.weight": item_degrees}
    return [
        weights.new_tensor(degrees[name][:, None]).sqrt().clamp_max(_MAX_DEGREE_FACTOR)
        if name in degrees
        else _SHARED_FACTOR
        for name, weights in model.named_parameters()
    ]


@dataclass(frozen=True)
class TrainingState:
    """Copies of the state dicts of the model and the optimizer, after `epoch_count` epochs."""

    epoch_count: int
    weights: dict[str, Tensor]
    optimizer: dict[str, Any]


class FullBatchTrainer:
    """Trains in stages of consecutive epochs, between which the model has the averaged weights.

    Each epoch draws from generators that depend only on the model's seed and the epoch's index. The
    weights and the optimizer's state therefore suffice to resume training exactly.

    Args:
        model: The model, already on its device.
        optimizer: The optimizer of the model's parameters.
        options: The explicit training keys.
        show_progress: Whether to display a progress bar.

    Attributes:
        stage_start: The state before the latest stage.
    """

    stage_start: TrainingState

    def __init__(
        self,
        model: TrainableModel,
        optimizer: RowwiseAdam,
        options: FullBatchOptions,
        show_progress: bool,
    ) -> None:
        configure_allocator()
        model.require_training_memory(batch_size=0)
        byte_count = (
            _WEIGHT_COPIES * sum(weights.nbytes for weights in model.parameters())
            + _BYTES_PER_NEGATIVE * NEGATIVES_PER_USER * model.n_users
            + (_BYTES_PER_PAIR if model.device.type == "cpu" else _UNFUSED_BYTES_PER_PAIR)
            * model.history.nnz
        )
        hint = "lower embedding_size, or set train_mode: mini_batch"
        require_memory(byte_count, model.device, "full-batch training", hint)
        self._model = model
        self._optimizer = optimizer
        self._options = options
        self._rate_factors = _compute_rate_factors(model)
        self._show_progress = show_progress
        negative_exponent = get_negative_exponent(model.options, options.training)
        self._estimator = FullBatchEstimator(model, negative_exponent)

    def iter_stages(self, start: int, stop: int) -> Iterator[tuple[int, float]]:
        """Train from epoch `start` to `stop`, and yield each stage's epoch count so far and loss.

        A stage has `eval_step` epochs. By default the stages grow with the epoch, so that a
        validation after each one takes a small part of the time.

        Raises:
            SpectralError: Training diverges even with a much lower learning rate.
        """
        scores_per_pair = math.prod(self._model.history.shape) / self._model.history.nnz
        min_length = int(np.clip(scores_per_pair / _SCORES_PER_PAIR, *_STAGE_LENGTH_RANGE))
        end = 0
        while start < stop:
            length = max(min_length, int(_STAGE_GROWTH * end))
            end = min(stop, end + (max(0, self._options.eval_step or 0) or length))
            if end > start:
                loss = self._train_stage(range(start, end))
                previous = self._model.previous_model
                self._model.epoch_counts = [*(previous.epoch_counts if previous else ()), end]
                yield end, loss
                start = end

    def train_epochs(self, start: int, stop: int) -> None:
        """Train from epoch `start` to `stop`, without validation."""
        for _ in self.iter_stages(start, stop):
            pass

    def restore_state(self, state: TrainingState) -> None:
        """Restore the weights and the optimizer. Further training modifies `state`."""
        self._model.load_state_dict(state.weights)
        self._optimizer.load_state_dict(state.optimizer)

    def _train_stage(self, epochs: range) -> float:
        """Return the mean loss. A stage that diverges is repeated with a lower learning rate.

        A rate that is too high makes the iterates oscillate around their average, so their loss is
        compared with that of the averaged weights from which the stage starts.
        """
        explicit_rate = self._options.learning_rate
        rate = _LEARNING_RATE if explicit_rate is None else explicit_rate
        initial_loss = self._estimate_loss(epochs)
        for _ in range(_MAX_RECOVERIES if math.isfinite(initial_loss) else 0):
            state_dicts = self._model.state_dict(), self._optimizer.state_dict()
            self.stage_start = TrainingState(epochs[0], *copy.deepcopy(state_dicts))
            scale = self._optimizer.state.get("rate_scale", 1.0)
            loss = self._run_epochs(epochs, scale * rate)
            # The loss does not reflect the stage's last step.
            is_finite = all(weights.isfinite().all() for weights in self._model.parameters())
            if is_finite and loss <= initial_loss + _MAX_LOSS_INCREASE * abs(initial_loss):
                return loss
            logger.log(
                logging.INFO if explicit_rate is None else logging.WARNING,
                "the training loss rose from %.4g to %.4g in epochs %d to %d, "
                "so they are repeated with learning_rate %.3g",
                *(initial_loss, loss, epochs[0], epochs[-1], scale * rate * _RECOVERY_FACTOR),
            )
            self.restore_state(self.stage_start)
            self._optimizer.restart_from_average()
            self._optimizer.state["rate_scale"] = scale * _RECOVERY_FACTOR
            self._sample_graphs(epochs[0])
        raise SpectralError(
            f"the training loss diverged from {initial_loss:.4g} in epoch {epochs[0]}, and a lower "
            "learning_rate does not help: use less extreme model options"
        )

    def _estimate_loss(self, epochs: range) -> float:
        """Return the loss of the current weights, and keep the graphs of the first of `epochs`.

        On small data, the loss varies with the random draws by more than the divergence limit. It
        is therefore averaged over the draws of all `epochs`, as the loss of the stage is.
        """
        is_small = self._model.history.nnz < _MIN_PAIRS_OF_STABLE_LOSS
        losses = []
        for epoch in reversed(epochs if is_small else epochs[:1]):
            self._sample_graphs(epoch)
            losses.append(self._compute_loss(epoch).item())
        return sum(losses) / len(losses)

    def _run_epochs(self, epochs: range, learning_rate: float) -> float:
        self._optimizer.swap_parameters()
        total_loss = torch.zeros((), dtype=torch.float64, device=self._model.device)
        label = f"Epochs {epochs[0]} to {epochs[-1]}"
        for epoch in track_progress(epochs, label, len(epochs), self._show_progress):
            if epoch > epochs[0] and epoch % _EPOCHS_PER_GRAPH == 0:
                self._sample_graphs(epoch)
            loss = self._compute_loss(epoch)
            loss.backward()
            total_loss += loss.detach()
            rate = learning_rate * min(1, _INITIAL_RATE_FACTOR + _RATE_FACTOR_PER_EPOCH * epoch)
            self._optimizer.step([rate * factor for factor in self._rate_factors])
        self._optimizer.swap_parameters()
        self._model.clear_factor_cache()
        return total_loss.item() / len(epochs)

    def _sample_graphs(self, epoch: int) -> None:
        """Make the model sample the random graphs of `epoch` when it next needs them."""
        self._model.generator = self._create_generator(0, epoch // _EPOCHS_PER_GRAPH)
        self._model.train()

    def _compute_loss(self, epoch: int) -> Tensor:
        return self._estimator.compute_loss(self._create_generator(1, epoch))

    def _create_generator(self, *keys: int) -> torch.Generator:
        seed = np.random.SeedSequence([self._model.seed, *keys]).generate_state(1)[0]
        return torch.Generator().manual_seed(int(seed))

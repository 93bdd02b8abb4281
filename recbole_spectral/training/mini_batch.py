"""Mini-batch training that synchronizes with the device only once per epoch."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from recbole_spectral.config.training_options import TrainingOptions
from recbole_spectral.errors import SpectralError
from recbole_spectral.math import optimizers
from recbole_spectral.models.base import SpectralModel, TrainableModel
from recbole_spectral.models.overrides import get_custom_methods
from recbole_spectral.progress import track_progress
from recbole_spectral.training.steps import CudaGraphStep, TensorBatch, TrainingStep
from recbole_spectral.training.triples import TripleBatcher, score_candidates

_FUSED_OPTIMIZERS = {"adam": optimizers.Adam, "adamw": optimizers.AdamW, "sgd": optimizers.SGD}
_UNFUSED_OPTIMIZERS = {"adagrad": optimizers.Adagrad, "rmsprop": optimizers.RMSprop}


def create_optimizer(model: SpectralModel, options: TrainingOptions) -> torch.optim.Optimizer:
    """Create the optimizer that `options.learner` names, with a fused kernel if it has one."""
    keywords: dict[str, Any] = {"lr": options.learning_rate, "weight_decay": options.weight_decay}
    if options.learner in _UNFUSED_OPTIMIZERS:
        return _UNFUSED_OPTIMIZERS[options.learner](model.parameters(), **keywords)
    if model.device.type == "cuda" and options.learner != "sgd":
        keywords["capturable"] = True
    return _FUSED_OPTIMIZERS[options.learner](model.parameters(), fused=True, **keywords)


def require_finite_loss(loss: Tensor, epoch: int) -> None:
    """Raise SpectralError if `loss` is NaN or infinite."""
    if not loss.isfinite().all():
        raise SpectralError(
            f"the training loss became {'NaN' if loss.isnan().any() else 'infinite'} in epoch "
            f"{epoch}: training diverged, so lower learning_rate or use less extreme model options"
        )


def _supports_cuda_graphs(
    model: TrainableModel, optimizer: torch.optim.Optimizer, options: TrainingOptions
) -> bool:
    clipping = options.clip_grad_norm
    synchronizes = options.enable_scaler or (clipping and clipping.get("error_if_nonfinite"))
    return (
        model.device.type == "cuda"
        and type(optimizer) in _FUSED_OPTIMIZERS.values()
        and not (synchronizes or options.enable_amp)
        # A subclass with its own methods runs eagerly, as a replay would skip their Python code.
        and not get_custom_methods(type(model))
    )


class EpochRunner:
    """Runs training epochs, for `train_model` and for RecBole's trainer.

    Args:
        model: The model, already on its device.
        compute_loss: Returns the scalar loss of a batch.
        optimizer: The optimizer of the model's parameters.
        options: The batch size, gradient clipping and mixed precision.
        cuda_graphs: Whether to replay the steps as a CUDA graph where that is supported.
    """

    def __init__(
        self,
        model: TrainableModel,
        compute_loss: Callable[[TensorBatch], Tensor],
        optimizer: torch.optim.Optimizer,
        options: TrainingOptions,
        cuda_graphs: bool,
    ) -> None:
        model.require_training_memory(options.train_batch_size)
        uses_cuda_graph = cuda_graphs and _supports_cuda_graphs(model, optimizer, options)
        step_class = CudaGraphStep if uses_cuda_graph else TrainingStep
        self._model = model
        self._create_step = partial(step_class, model, compute_loss, optimizer, options)
        self._step = self._create_step()

    def run_epoch(
        self, epoch: int, batches: Iterable[TensorBatch], batch_count: int, show_progress: bool
    ) -> float:
        """Run one optimizer step per batch, and return the sum of the losses.

        Raises:
            SpectralError: The loss is not finite.
        """
        self._model.train()
        if self._model.resamples_graphs and isinstance(self._step, CudaGraphStep):
            self._step = self._create_step()
        total_loss = torch.zeros((), dtype=torch.float64, device=self._model.device)
        for batch in track_progress(batches, f"Epoch {epoch}", batch_count, show_progress):
            total_loss += self._step(batch)
        require_finite_loss(total_loss, epoch)
        return total_loss.item()


def train_model(
    model: TrainableModel, options: TrainingOptions, cuda_graphs: bool, show_progress: bool
) -> None:
    """Train an initialized `model` for `options.epochs` epochs without early stopping.

    The random draws equal those of a RecBole run with the model's seed, but come from local
    generators, so that torch's global generator does not advance.
    """
    optimizer = create_optimizer(model, options)
    runner = EpochRunner(
        model, lambda batch: model.loss(*batch.values()), optimizer, options, cuda_graphs
    )
    batcher = TripleBatcher(model.history, model.options, options, model.device)
    seed_generator = torch.Generator().manual_seed(model.seed)
    for epoch in range(options.epochs):
        triples = batcher.iter_epoch(seed_generator, partial(score_candidates, model))
        batches = (
            {"users": users, "positives": positives, "negatives": negatives}
            for users, positives, negatives in triples
        )
        runner.run_epoch(epoch, batches, batcher.count_batches(), show_progress)

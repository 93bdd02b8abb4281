"""One optimizer step, executed eagerly or replayed as a CUDA graph."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import override

import torch
from torch import Tensor

from recbole_spectral.config.training_options import TrainingOptions
from recbole_spectral.models.base import TrainableModel

type TensorBatch = dict[str, Tensor]  # The columns of a batch, by field name.
_WARMUP_STEP_COUNT = 3  # As in torch's documentation of graph capture.


@dataclass
class TrainingStep:
    """An eager step, with the mixed precision and gradient clipping that `options` selects."""

    model: TrainableModel
    compute_loss: Callable[[TensorBatch], Tensor]
    optimizer: torch.optim.Optimizer
    options: TrainingOptions

    def __post_init__(self) -> None:
        self._scaler = torch.GradScaler("cuda", enabled=self.options.enable_scaler)

    def __call__(self, batch: TensorBatch) -> Tensor:
        """Update the parameters, and return the loss before the update, still on the device."""
        self.optimizer.zero_grad()
        with torch.autocast(self.model.device.type) if self.options.enable_amp else nullcontext():
            loss = self.compute_loss(batch)
        self._scaler.scale(loss).backward()
        if self.options.clip_grad_norm:
            self._scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), **self.options.clip_grad_norm)
        self._scaler.step(self.optimizer)
        self._scaler.update()
        self.model.clear_factor_cache()
        return loss.detach()


class CudaGraphStep(TrainingStep):
    """A step that is captured once as a CUDA graph, and then replayed for each batch.

    Capture requires warmup steps on a side stream; these are regular training steps. The graph
    contains the addresses of the parameters, the optimizer state and the adjacency matrices, so it
    is invalid once one of them is replaced. A batch of another size runs eagerly.
    """

    @override
    def __post_init__(self) -> None:
        super().__post_init__()
        self._stream = torch.cuda.Stream()
        self._warmup_count = 0
        self._static_batch: TensorBatch | None = None  # The input tensors of the graph.
        self._graph: torch.cuda.CUDAGraph | None = None

    @override
    def __call__(self, batch: TensorBatch) -> Tensor:
        if self._static_batch is None:
            self._static_batch = {name: column.clone() for name, column in batch.items()}
        if any(len(batch[name]) != len(column) for name, column in self._static_batch.items()):
            return super().__call__(batch)
        if self._warmup_count < _WARMUP_STEP_COUNT:
            return self._run_warmup_step(batch)
        for name, column in batch.items():
            self._static_batch[name].copy_(column)
        if self._graph is None:
            self._graph = self._capture_step(self._static_batch)
        self._graph.replay()
        self.model.clear_factor_cache()
        return self._static_loss

    def _run_warmup_step(self, batch: TensorBatch) -> Tensor:
        self._warmup_count += 1
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            loss = super().__call__(batch)
        torch.cuda.current_stream().wait_stream(self._stream)
        return loss

    def _capture_step(self, batch: TensorBatch) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        self.optimizer.zero_grad()
        with torch.cuda.graph(graph, stream=self._stream):
            self._static_loss = super().__call__(batch)  # Each replay overwrites it.
        # These references keep the graph's gradient memory allocated after an eager `zero_grad`.
        self._static_gradients = [parameter.grad for parameter in self.model.parameters()]
        return graph

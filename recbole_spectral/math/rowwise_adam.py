"""The optimizer of full-batch training: row-wise Adam with a running average of its iterates."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

_BETAS = (0.5, 0.9)  # Every row has a gradient in every step, so short memories suffice.
_EPSILON = 1e-15  # A row's gradient is inversely proportional to the number of users.
# The weight of iterate t in the average is about proportional to t to this power. The average
# therefore covers a constant fraction of the run, which is mostly its last tenth.
_AVERAGING_EXPONENT = 8


def _view_rows(tensor: Tensor) -> Tensor:
    """View a tensor of any shape as a matrix with the same first dimension."""
    return tensor.detach().view(len(tensor) if tensor.ndim else 1, -1)


class RowwiseAdam:
    """Adam with one second moment per row, and a polynomial-decay average of the iterates.

    A row then moves along its gradient. Elementwise Adam would amplify the weak directions of the
    gradient, which overfits sparse data sooner. The average removes the noise of a constant
    learning rate, as a decay to 0 would, but is available after every step.

    Args:
        parameters: The tensors to optimize.
        weight_decay: The factor on a parameter that is added to its gradient.

    Attributes:
        state: Everything that a checkpoint stores. The caller may add plain values. "inactive" has
            the averages while the parameters hold the iterates, and the reverse otherwise.
    """

    def __init__(self, parameters: Iterable[Tensor], weight_decay: float) -> None:
        self._parameters = list(parameters)
        self._weight_decay = weight_decay
        self.state: dict[str, Any] = {"step": 0}

    def state_dict(self) -> dict[str, Any]:
        """Return the state under the same key as a torch optimizer does."""
        return {"state": self.state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Adopt the result of `state_dict`, on the device of the parameters."""
        device = self._parameters[0].device
        self.state = {
            key: [tensor.to(device) for tensor in value] if isinstance(value, list) else value
            for key, value in state_dict["state"].items()
        }

    @torch.no_grad()
    def step(self, learning_rates: Sequence[Tensor | float]) -> None:
        """Update the parameters that have a gradient, and free the gradients.

        Args:
            learning_rates: For each parameter, a number or a tensor of shape (rows, 1).
        """
        state = self.state
        matrices = list(map(_view_rows, self._parameters))
        if state["step"] == 0:
            state["means"] = list(map(torch.zeros_like, matrices))
            state["squares"] = [matrix.new_zeros(len(matrix), 1) for matrix in matrices]
            state["inactive"] = list(map(Tensor.clone, matrices))
        state["step"] += 1
        mean_correction, square_correction = (1 - beta ** state["step"] for beta in _BETAS)
        average_weight = (_AVERAGING_EXPONENT + 1) / (_AVERAGING_EXPONENT + state["step"])
        for index, (parameter, matrix) in enumerate(zip(self._parameters, matrices, strict=True)):
            if parameter.grad is None:
                continue
            gradient = parameter.grad.reshape_as(matrix)
            parameter.grad = None
            if self._weight_decay:
                gradient.add_(matrix, alpha=self._weight_decay)
            mean = state["means"][index].lerp_(gradient, 1 - _BETAS[0])
            squared_norms = torch.linalg.vector_norm(gradient, dim=1, keepdim=True).square_()
            square = state["squares"][index].lerp_(squared_norms / matrix.shape[1], 1 - _BETAS[1])
            scales = learning_rates[index] / ((square / square_correction).sqrt_() + _EPSILON)
            matrix.addcmul_(mean, scales, value=-1 / mean_correction)
            state["inactive"][index].lerp_(matrix, average_weight)

    def restart_from_average(self) -> None:
        """Replace the iterates with the averages, which the parameters must hold."""
        for index, inactive in enumerate(self.state.get("inactive", ())):
            inactive.copy_(_view_rows(self._parameters[index]))

    def swap_parameters(self) -> None:
        """Exchange the iterates and the averages. Before the first step, they are the same."""
        for index, inactive in enumerate(self.state.get("inactive", ())):
            matrix = _view_rows(self._parameters[index])
            self.state["inactive"][index] = matrix.clone()
            matrix.copy_(inactive)

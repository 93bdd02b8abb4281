"""RowwiseAdam matches its update formula and torch's Adam, and averages its iterates."""

import copy
import math

import numpy as np
import pytest
import torch

from recbole_spectral.math import rowwise_adam
from recbole_spectral.math.rowwise_adam import RowwiseAdam

STEP_COUNT = 6


def sample_normal(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def apply_gradients(optimizer, parameter, gradients, learning_rate):
    """Take one step per gradient, and return the stacked iterates."""
    iterates = []
    for gradient in gradients:
        parameter.grad = gradient.clone()
        optimizer.step([learning_rate])
        iterates.append(parameter.detach().clone())
    return torch.stack(iterates)


@pytest.mark.parametrize("weight_decay", [0, 0.3])
def test_iterates_match_update_formula(weight_decay):
    initial, *gradients = sample_normal(STEP_COUNT + 1, 4, 3)
    rates = torch.tensor([[0.1], [0.2], [0], [0.4]]).double()
    parameter = torch.nn.Parameter(initial.clone())
    first_beta, second_beta = rowwise_adam._BETAS
    expected = [initial]
    mean = 0
    square = 0
    for step, loss_gradient in enumerate(gradients, 1):
        gradient = loss_gradient + weight_decay * expected[-1]
        mean = first_beta * mean + (1 - first_beta) * gradient
        square = second_beta * square + (1 - second_beta) * (gradient**2).mean(1, keepdim=True)
        denominator = (square / (1 - second_beta**step)).sqrt() + rowwise_adam._EPSILON
        expected.append(expected[-1] - rates * mean / (1 - first_beta**step) / denominator)

    iterates = apply_gradients(RowwiseAdam([parameter], weight_decay), parameter, gradients, rates)

    torch.testing.assert_close(iterates, torch.stack(expected[1:]))


@pytest.mark.parametrize("shape", [(), (5,), (5, 1)], ids=["scalar", "vector", "column"])
def test_single_element_rows_match_torch_adam(shape):
    initial, *gradients = sample_normal(STEP_COUNT + 1, *shape)
    parameter = torch.nn.Parameter(initial.clone())
    expected = torch.nn.Parameter(initial.clone())
    adam = torch.optim.Adam(
        [expected], 0.1, rowwise_adam._BETAS, rowwise_adam._EPSILON, weight_decay=0.3
    )
    for gradient in gradients:
        expected.grad = gradient
        adam.step()

    apply_gradients(RowwiseAdam([parameter], 0.3), parameter, gradients, 0.1)

    torch.testing.assert_close(parameter, expected)


def test_zero_or_missing_gradient_leaves_weights_unchanged():
    parameters = [torch.nn.Parameter(torch.ones(2, 3)) for _ in range(2)]
    parameters[0].grad = torch.zeros(2, 3)

    RowwiseAdam(parameters, 0).step([0.1, 0.1])

    assert (torch.cat(parameters) == 1).all()


def test_swap_exchanges_last_iterate_and_polynomial_average():
    initial, *gradients = sample_normal(STEP_COUNT + 1, 4, 3)
    parameter = torch.nn.Parameter(initial)
    optimizer = RowwiseAdam([parameter], 0)
    iterates = apply_gradients(optimizer, parameter, gradients, 0.1)
    # The weight of iterate t is proportional to the rising factorial t (t + 1) ... (t + k - 1),
    # where k is the exponent.
    weights = [
        math.gamma(step + rowwise_adam._AVERAGING_EXPONENT) / math.gamma(step)
        for step in range(1, STEP_COUNT + 1)
    ]

    optimizer.swap_parameters()
    np.testing.assert_allclose(parameter.detach(), np.average(iterates.numpy(), 0, weights))

    optimizer.swap_parameters()
    assert torch.equal(parameter, iterates[-1])


def test_loaded_state_continues_iterates_and_average_exactly():
    initial, *gradients = sample_normal(STEP_COUNT + 1, 4, 3)
    expected = torch.nn.Parameter(initial)
    uninterrupted = RowwiseAdam([expected], 0)
    apply_gradients(uninterrupted, expected, gradients[:3], 0.1)
    parameter = copy.deepcopy(expected)
    resumed = RowwiseAdam([parameter], 0)

    resumed.load_state_dict(copy.deepcopy(uninterrupted.state_dict()))

    assert torch.equal(
        apply_gradients(resumed, parameter, gradients[3:], 0.1),
        apply_gradients(uninterrupted, expected, gradients[3:], 0.1),
    )
    resumed.swap_parameters()
    uninterrupted.swap_parameters()
    assert torch.equal(parameter, expected)

"""The loss terms match their direct formulas."""

from itertools import permutations

import pytest
import torch
from torch.nn.functional import normalize

from recbole_spectral.math.losses import (
    compute_log_partition,
    compute_squared_correlation,
    sum_block_info_nce,
    sum_row_penalties,
)
from tests import reference
from tests.numerics import assert_relatively_close, use_threads


def sample_normal(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def sample_views(node_count, dimension, temperature):
    """Return differentiable anchors and targets, and unequal weights that include a 0."""
    anchors, targets = normalize(sample_normal(2, node_count, dimension), dim=2)
    weights = torch.linspace(0, 1, node_count, dtype=torch.float64)
    return (anchors / temperature).requires_grad_(), targets.requires_grad_(), weights


def assert_value_and_gradients_close(actual, expected, inputs, tolerance=1e-12):
    """Compare the gradients of a multiple, so that a backward pass must use its argument."""
    assert_relatively_close(actual, expected, tolerance)
    gradients = torch.autograd.grad(-3 * actual, inputs)
    expected_gradients = torch.autograd.grad(-3 * expected, inputs)
    for gradient, expected_gradient in zip(gradients, expected_gradients, strict=True):
        assert_relatively_close(gradient, expected_gradient, tolerance)


def test_log_partition_over_several_blocks_matches_logsumexp():
    anchors = torch.randn(300, 16, requires_grad=True)
    nodes = torch.randn(20_000, 16, requires_grad=True)
    weights = torch.rand(300)
    expected = (anchors.double() @ nodes.double().T).logsumexp(1) @ weights.double()

    log_partition = compute_log_partition(anchors, nodes, weights)

    assert log_partition.item() == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(
        torch.autograd.grad(2 * log_partition, (anchors, nodes)),
        torch.autograd.grad(2 * expected, (anchors, nodes)),
        atol=1e-4,
        rtol=1e-4,
    )


def test_correlation_with_constant_has_zero_value_and_gradient():
    scores = torch.tensor([1.0, 2.0], requires_grad=True)

    correlation = compute_squared_correlation(scores, torch.ones(2))

    assert correlation == 0
    assert not torch.autograd.grad(correlation, scores)[0].any()


def test_weighted_correlation_matches_covariance_formula():
    first, second = (vector.requires_grad_() for vector in sample_normal(2, 9) + 5)
    probabilities = torch.arange(9.0).double() / 36
    expected = reference.compute_weighted_correlation(first, second, probabilities) ** 2

    correlation = compute_squared_correlation(first, second, probabilities)

    assert_value_and_gradients_close(correlation, expected, (first, second))


def test_weighted_correlation_with_constant_has_zero_value_and_gradient():
    scores = sample_normal(7).float().requires_grad_()

    correlation = compute_squared_correlation(
        scores, torch.full((7,), 1234.0), torch.arange(1, 8) / 28
    )

    assert correlation == 0
    assert not torch.autograd.grad(correlation, scores)[0].any()


def test_row_penalties_match_weighted_squared_norms():
    matrix = sample_normal(5, 3)
    matrix[2] = 0  # The norm is not differentiable at 0, but its square is.
    matrix.requires_grad_()
    weights = torch.arange(5.0).double()
    expected = (weights[:, None] * matrix**2).sum() / 2

    assert_value_and_gradients_close(sum_row_penalties(matrix, weights), expected, (matrix,))


@pytest.mark.parametrize("max_block_size", [9, 100])
@pytest.mark.parametrize("temperature", [0.2, 1e-4])
def test_block_info_nce_is_exact_with_one_block(temperature, max_block_size):
    anchors, targets, weights = sample_views(9, 4, temperature)
    logits = anchors @ targets.T
    expected = (logits.logsumexp(1) - logits.diagonal()) @ weights

    loss = sum_block_info_nce(anchors, targets, weights, max_block_size)

    assert_value_and_gradients_close(loss, expected, (anchors, targets), tolerance=1e-10)


@pytest.mark.parametrize(
    ("block_sizes", "dtype", "thread_count", "tolerance"),
    [
        pytest.param([3, 4, 4], torch.float64, 1, 1e-12, id="float64"),
        pytest.param([3, 4, 4], torch.float64, 2, 1e-12, id="float64_two_threads"),
        # Products of this size use oneDNN.
        pytest.param([520, 521], torch.float32, 2, 1e-5, id="float32_two_threads"),
    ],
)
def test_block_info_nce_matches_autograd_of_extrapolated_partition(
    block_sizes, dtype, thread_count, tolerance
):
    node_count = sum(block_sizes)
    anchors, targets, weights = sample_views(node_count, 64, temperature=0.2)
    exponentials = (anchors @ targets.T).exp()
    factors = torch.block_diag(
        *(weights.new_full((size, size), (node_count - 1) / (size - 1)) for size in block_sizes)
    )
    partitions = (exponentials * factors.fill_diagonal_(1)).sum(1)
    expected = (partitions / exponentials.diagonal()).log() @ weights

    with use_threads(thread_count):
        loss = sum_block_info_nce(
            anchors.to(dtype), targets.to(dtype), weights.to(dtype), max(block_sizes)
        )

    assert_value_and_gradients_close(loss, expected, (anchors, targets), tolerance)


@torch.no_grad()
def test_block_partition_estimate_is_unbiased_over_all_node_orders():
    anchors, targets, _ = sample_views(5, 4, temperature=0.5)
    logits = targets @ anchors[0]

    # Only node 0 has a weight, so the loss is the logarithm of its estimate minus its logit.
    losses = [
        sum_block_info_nce(anchors[order], targets[order], (order == 0).double(), max_block_size=3)
        for order in torch.tensor(list(permutations(range(5))))
    ]

    log_estimates = torch.stack(losses) + logits[0]
    assert_relatively_close(log_estimates.exp().mean(), logits.exp().sum(), 1e-12)
    assert log_estimates.mean() < logits.logsumexp(0) - 1e-3  # The logarithm is biased downward.

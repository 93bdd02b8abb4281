"""Ridge regression with a sparse design matrix and many targets."""

import torch
from torch import Tensor

from recbole_spectral.errors import ConvergenceError
from recbole_spectral.math.sparse import SparseMatrix

_TOLERANCE = 1e-3  # The limit on the residual, relative to the right-hand side.
_MAX_ITERATIONS = 1000
MAX_DENSE_FEATURE_COUNT = 2048  # Up to this size, a direct solver is faster.
_TARGETS_PER_BLOCK = 64  # A block of this width bounds the memory, and stays in the CPU cache.


def compute_gram(design: SparseMatrix, penalty: float) -> Tensor:
    """Compute the dense matrix `F^T F + penalty I`, where F is `design`."""
    identity = torch.eye(design.shape[1]).to(design.weights)
    blocks = identity.split(_TARGETS_PER_BLOCK, 1)
    gram = torch.cat([design.T @ (design @ block.contiguous()) for block in blocks], 1)
    return gram + penalty * identity


def solve_ridge(design: SparseMatrix, targets: Tensor, penalty: float) -> Tensor:
    """Compute `(F^T F + penalty I)^-1 F^T targets`.

    With many features, preconditioned conjugate gradients avoid forming F^T F, so the memory is
    linear in the entries of F.

    Args:
        design: F, of shape (rows, features).
        targets: Shape (rows, target_count).
        penalty: A positive weight of the squared coefficients.

    Returns:
        Coefficients of shape (features, target_count).

    Raises:
        ConvergenceError: The iteration limit was reached.
    """
    if design.shape[1] <= MAX_DENSE_FEATURE_COUNT:
        right_side = design.T @ targets.contiguous()
        return torch.linalg.solve(compute_gram(design, penalty), right_side).contiguous()
    diagonal = targets.new_tensor(design.scipy_matrix.power(2).sum(0) + penalty)[:, None]
    blocks = [
        _solve_block(design, design.T @ block.contiguous(), penalty, diagonal)
        for block in targets.split(_TARGETS_PER_BLOCK, 1)
    ]
    return torch.cat(blocks, 1)


def _solve_block(
    design: SparseMatrix, residual: Tensor, penalty: float, diagonal: Tensor
) -> Tensor:
    """Run an independent iteration for each column. `residual` starts as the right-hand side."""
    tiny = torch.finfo(residual.dtype).tiny
    solution = torch.zeros_like(residual)
    direction = residual / diagonal
    squared_norms = initial_squared_norms = (residual * direction).sum(0)
    for _ in range(_MAX_ITERATIONS):
        if (squared_norms <= _TOLERANCE**2 * initial_squared_norms).all():
            return solution
        product = (design.T @ (design @ direction)).add_(direction, alpha=penalty)
        steps = squared_norms / (direction * product).sum(0).clamp_min(tiny)
        solution.addcmul_(direction, steps)
        residual.addcmul_(product, -steps)
        preconditioned = residual / diagonal
        previous_squared_norms = squared_norms.clamp_min(tiny)
        squared_norms = (residual * preconditioned).sum(0)
        direction = preconditioned.addcmul_(direction, squared_norms / previous_squared_norms)
    error = float((squared_norms / initial_squared_norms.clamp_min(tiny)).max().sqrt())
    raise ConvergenceError(
        f"the regression on item features did not converge in {_MAX_ITERATIONS} iterations: "
        f"the residual is {error:.2g} and the tolerance is {_TOLERANCE:g}"
    )

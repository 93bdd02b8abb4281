"""Iterative solvers other than the SVD raise an error if they do not converge."""

import numpy as np
import pytest
import torch

from recbole_spectral.errors import ConvergenceError
from recbole_spectral.math import propagation
from recbole_spectral.models.autopsge.objective import minimize_loss


def test_root_finder_reports_residual_at_iteration_limit(monkeypatch):
    monkeypatch.setattr(propagation, "_MAX_ROOT_ITERATIONS", 1)

    with pytest.raises(ConvergenceError, match=r"residual is \d.* tolerance is 1.0e-03"):
        propagation.compute_keep_probabilities(np.arange(1000), 0.3)


def test_lbfgs_reports_divergence():
    parameters = torch.ones(2, requires_grad=True)

    with pytest.raises(ConvergenceError, match="diverged within 3 iterations"):
        minimize_loss(lambda: (parameters * torch.nan).sum(), parameters, 3)

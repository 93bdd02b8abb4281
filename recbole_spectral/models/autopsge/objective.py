"""AutoPSGE's objective, a smooth NDCG over candidate items, and the test of an NDCG gain."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray
from torch import Tensor

from recbole_spectral.data.holdouts import Holdout
from recbole_spectral.errors import ConvergenceError
from recbole_spectral.math.optimizers import LBFGS
from recbole_spectral.math.sparse import has_entries
from recbole_spectral.ranking.top_k import PADDING

_CUTOFF = 40  # The K of NDCG@K.
_RELATIVE_TEMPERATURE = 0.1  # In standard deviations of a user's scores.
# The hits are subsampled to this mean number per user. More cost time without improving the fit.
_MAX_MEAN_HIT_COUNT = 4
# A component is selected if its gain exceeds both this many standard errors and this fraction of
# the NDCG without it.
_MIN_STANDARD_ERRORS = 2
_MIN_RELATIVE_GAIN = 0.003
# The loss is multiplied by this factor, because L-BFGS's first step and tolerances depend on its
# absolute size.
_LOSS_SCALE = 30


class HoldoutSample(NamedTuple):
    """A holdout and the subset of its users on which one stage is fitted."""

    holdout: Holdout
    users: NDArray

    def get_relevant_items(self, repeatable: bool) -> sp.csr_array:
        """Return the held-out pairs, which include training pairs only if `repeatable`."""
        return self.holdout.test_matrix if repeatable else self.holdout.unseen_test_matrix


def sample_holdout_users(holdouts: Sequence[Holdout], user_count: int) -> list[HoldoutSample]:
    """Select up to `user_count` users in total, exhausting each holdout before the next."""
    offsets = np.cumsum([0, *(len(holdout.users) for holdout in holdouts)])
    return [
        HoldoutSample(holdout, holdout.users[: user_count - offset])
        for holdout, offset in zip(holdouts, offsets, strict=False)
        if offset < user_count
    ]


class LabeledCandidates(NamedTuple):
    """The relevance labels of holdout users' candidates.

    Attributes:
        users: User indices, shape (users,). A user can occur once per holdout.
        relevant_counts: The number of relevant items, candidates or not, shape (users,).
        is_valid: False at padding, shape (users, candidates).
        hits: True where the candidate is relevant, shape (users, candidates).
    """

    users: Tensor
    relevant_counts: Tensor
    is_valid: Tensor
    hits: Tensor

    @classmethod
    def from_candidates(
        cls, relevant_items: sp.csr_array, users: NDArray, candidates: Tensor
    ) -> tuple[Self, Tensor]:
        """Label the candidates, and drop the users without a hit, whose NDCG is always 0.

        Args:
            relevant_items: The held-out pairs of all users.
            users: The user index of each row of `candidates`.
            candidates: Item indices, shape (users, candidates).

        Returns:
            The labels, and the mask of the rows of `candidates` that have a hit.
        """
        hits = has_entries(relevant_items, users, candidates)
        relevant_counts = candidates.new_tensor(np.diff(relevant_items.indptr)[users])
        labels = cls(candidates.new_tensor(users), relevant_counts, candidates != PADDING, hits)
        has_hit = hits.any(1)
        return labels.select_rows(has_hit), has_hit

    @classmethod
    def concatenate(cls, batches: Iterable[Self]) -> Self:
        """Concatenate batches along the user dimension."""
        return cls(*map(torch.cat, zip(*batches, strict=True)))

    def select_rows(self, rows: Tensor) -> Self:
        """Select users by row indices or by a mask."""
        return type(self)(*(tensor[rows] for tensor in self))

    def compute_inverse_ideal_dcg(self) -> Tensor:
        """Compute 1 / ideal DCG for each user."""
        ideal_dcg_by_count = _compute_discounts(self.hits.device).cumsum(0)
        return 1 / ideal_dcg_by_count[self.relevant_counts.clamp_max(_CUTOFF) - 1]

    def compute_ndcg(self, scores: Tensor, list_length: int = _CUTOFF) -> Tensor:
        """Compute each user's exact NDCG of the top `list_length` of (users, candidates) scores."""
        k = min(list_length, scores.shape[1])
        top_columns = scores.masked_fill(~self.is_valid, -torch.inf).topk(k).indices
        dcg = self.hits.gather(1, top_columns).float() @ _compute_discounts(self.hits.device)[:k]
        return dcg * self.compute_inverse_ideal_dcg()


def _compute_discounts(device: torch.device) -> Tensor:
    return 1 / torch.log2(torch.arange(_CUTOFF, device=device) + 2)


class NdcgGain(NamedTuple):
    """The effect of an optional component, on users whom its fit did not see.

    Attributes:
        relative_gain: The change of NDCG, as a fraction of the NDCG without the component.
        is_selected: Whether the gain is large and significant enough to use the component.
    """

    relative_gain: float
    is_selected: bool

    @classmethod
    def from_ndcg(cls, labels: LabeledCandidates, before: Tensor, after: Tensor) -> Self:
        """Run a paired test in which a user of several holdouts is one observation.

        Args:
            labels: The source of each row's user.
            before: The NDCG of each row without the component.
            after: The NDCG of each row with the component.
        """
        distinct_users, user_indices = labels.users.unique(return_inverse=True)
        gains = before.new_zeros(len(distinct_users)).index_add_(0, user_indices, after - before)
        relative_gain = float(gains.sum() / before.sum().clamp_min(1e-9))
        is_significant = bool(gains.sum() > _MIN_STANDARD_ERRORS * gains.square().sum().sqrt())
        return cls(relative_gain, is_significant and relative_gain > _MIN_RELATIVE_GAIN)


class SmoothNdcg:
    """A differentiable approximation of NDCG@K.

        rank_ui = 0.5 + sum_j sigmoid((s_uj - s_ui) / temperature)
        value = weighted mean over hits (u, i) of sigmoid(4 - 4 rank_ui / K) / log2(rank_ui + 1)

    Here s is the scores, and j ranges over the user's candidates. The term j = i adds 0.5, so the
    best rank is 1. The second sigmoid is a smooth cutoff at rank K. The weight of a hit is
    1 / ideal DCG of its user.

    Args:
        labels: The labels of the candidates that will be scored.
        sample_weights: If the candidates are a sample, the number of candidates that each one
            represents, shape (users, candidates).
    """

    def __init__(self, labels: LabeledCandidates, sample_weights: Tensor | None = None) -> None:
        stride = math.ceil(int(labels.hits.sum()) / (_MAX_MEAN_HIT_COUNT * len(labels.hits)))
        self._is_valid = labels.is_valid
        self._hit_rows, self._hit_columns = labels.hits.nonzero()[::stride].T
        hit_weights = labels.compute_inverse_ideal_dcg()[self._hit_rows]
        self._hit_weights = hit_weights / hit_weights.sum()
        self._sample_weights = None if sample_weights is None else sample_weights[self._hit_rows]
        self.hit_count = len(hit_weights)

    def __call__(self, scores: Tensor, temperature: Tensor | float | None = None) -> Tensor:
        """Compute the objective as a scalar.

        Args:
            scores: Shape (users, candidates).
            temperature: By default, proportional to the standard deviation of each user's scores.
        """
        if temperature is None:
            variances = (scores - scores.mean(1, keepdim=True)).square().mean(1, keepdim=True)
            temperature = _RELATIVE_TEMPERATURE * (variances + 1e-12).sqrt()
        scores = (scores / temperature).masked_fill(~self._is_valid, -1e4)
        outranks_hit = (
            scores.index_select(0, self._hit_rows) - scores[self._hit_rows, self._hit_columns, None]
        ).sigmoid()
        if self._sample_weights is not None:
            outranks_hit = outranks_hit * self._sample_weights
        ranks = outranks_hit.sum(1) + 0.5
        return (torch.sigmoid(4 - 4 * ranks / _CUTOFF) / torch.log2(ranks + 1)) @ self._hit_weights


def minimize_loss(compute_loss: Callable[[], Tensor], parameters: Tensor, iterations: int) -> None:
    """Minimize a loss with L-BFGS.

    Args:
        compute_loss: Evaluates the loss at the current `parameters`.
        parameters: A leaf tensor, which is updated in place.
        iterations: The iteration limit. It acts as early stopping, so reaching it is no error.

    Raises:
        ConvergenceError: The parameters are no longer finite.
    """
    optimizer = LBFGS([parameters], max_iter=iterations, line_search_fn="strong_wolfe")

    def compute_gradient() -> Tensor:
        optimizer.zero_grad()
        loss = _LOSS_SCALE * compute_loss()
        loss.backward()
        return loss

    optimizer.step(compute_gradient)
    if not parameters.isfinite().all():
        raise ConvergenceError(
            f"AutoPSGE's L-BFGS fit diverged within {iterations} iterations: the residual "
            f"(gradient) is not finite and the tolerance is {optimizer.defaults['tolerance_grad']}"
        )

"""Sample positive and negative items on any device, without rejection sampling."""

from functools import partial

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray
from torch import Tensor

from recbole_spectral.config.model_options import AdjNormOptions
from recbole_spectral.config.training_options import TrainingOptions
from recbole_spectral.data.csr import compute_degrees, expand_row_indices
from recbole_spectral.errors import SpectralError

_MAX_TOTAL_WEIGHT = 2**40  # An item's integer weight is its probability times this, rounded up.
_MAX_SEARCH_KEY = 2**61  # `_entry_keys` and the cumulative weights must fit in int64.


class TripleSampler:
    """Samples positives from the binary history matrix R, and negatives from its complement.

    Negatives are drawn by inverse transform sampling. Each item covers an interval whose length is
    its integer weight. For a user, the intervals of the history are removed, and a uniform point is
    drawn from the remaining length. A binary search finds the history items that precede the point,
    and adding their weights maps it back to an item. The result is exact for any history size.

    A user whose history contains every item of nonzero probability has no negative item, and is
    never sampled.

    Args:
        history: R, of shape (users, items), with sorted indices. In this class, an *entry* is a
            nonzero element of R, that is, a (user, item) pair. Entries are indexed in CSR order.
        device: The device of the samples.
        degree_exponent: Item i has a probability proportional to d_i ** degree_exponent, where d_i
            is its degree. None is uniform over all items, including those of degree 0.

    Raises:
        SpectralError: No user has a negative item.
    """

    def __init__(
        self, history: sp.csr_array, device: torch.device, degree_exponent: float | None = None
    ) -> None:
        item_weights = compute_negative_weights(history, degree_exponent)
        interval_ends = item_weights.cumsum()
        users = expand_row_indices(history)
        # By entry, the total weight of all earlier entries of R.
        cumulative_weights = np.concatenate([[0], item_weights[history.indices].cumsum()])
        negative_weights = interval_ends[-1] - np.diff(cumulative_weights[history.indptr])
        # By entry, where its interval starts once the user's earlier items are removed.
        removed_weights = cumulative_weights[:-1] - cumulative_weights[history.indptr[users]]
        entry_starts = (interval_ends - item_weights)[history.indices] - removed_weights
        eligible_entries = np.flatnonzero(negative_weights[users] > 0)
        require_negatives(len(eligible_entries))

        to_tensor = partial(torch.as_tensor, dtype=torch.int64, device=device)
        self.entry_users = to_tensor(users)
        self.eligible_entries = to_tensor(eligible_entries)
        self._entry_items = to_tensor(history.indices)
        self._row_offsets = to_tensor(history.indptr)
        self._eligible_users = to_tensor(np.unique(users[eligible_entries]))
        self._is_uniform = degree_exponent is None
        self._total_weight = int(interval_ends[-1])
        self._interval_ends = to_tensor(interval_ends)
        self._cumulative_weights = to_tensor(cumulative_weights)
        self._negative_weights = to_tensor(negative_weights)
        # Each user's starts are offset by a multiple of the total weight. These keys ascend across
        # users, so that one binary search serves all of them.
        self._entry_keys = to_tensor(users * self._total_weight + entry_starts)

    def sample_by_user(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Sample `R.nnz` (user, positive item) pairs with replacement, as two tensors.

        Each user is drawn uniformly from the users who have a negative item. The positive item is
        then drawn uniformly from that user's history.
        """
        upper_bounds = torch.full_like(self.entry_users, len(self._eligible_users))
        users = self._eligible_users.take(_sample_integers(upper_bounds, generator))
        positions = _sample_integers(self._row_offsets.diff().take(users), generator)
        return users, self._entry_items.take(self._row_offsets.take(users) + positions)

    def sample_by_interaction(self, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
        """Return the user and the item of each pair once, shuffled unless `generator` is None."""
        entries = self.eligible_entries
        if generator is not None:
            order = torch.randperm(len(entries), generator=generator, device=entries.device)
            entries = entries[order]
        return self.entry_users[entries], self._entry_items[entries]

    def sample_negatives(self, users: Tensor, generator: torch.Generator) -> Tensor:
        """Return an item outside the history of each element of `users`, in the same shape."""
        points = _sample_integers(self._negative_weights.take(users), generator)
        next_entries = torch.searchsorted(
            self._entry_keys, users * self._total_weight + points, right=True
        )
        weights_before_user = self._cumulative_weights[self._row_offsets]
        points += self._cumulative_weights.take(next_entries) - weights_before_user.take(users)
        if self._is_uniform:
            return points + 1  # Item 0 is padding.
        return torch.searchsorted(self._interval_ends, points, right=True)


def require_negatives(eligible_count: int) -> None:
    """Raise SpectralError if the number of pairs or users that have a negative item is 0."""
    if not eligible_count:
        raise SpectralError(
            "no negative item can be sampled, because each user with a history has interacted "
            "with every item that has a training interaction"
        )


def get_negative_exponent(
    model_options: AdjNormOptions, training_options: TrainingOptions
) -> float | None:
    """Return the `degree_exponent` of the negatives' distribution, or None if it is uniform."""
    if model_options.debias == "ns":
        return model_options.strength
    negative_sampling = training_options.train_neg_sample_args
    assert negative_sampling
    return negative_sampling.alpha if negative_sampling.distribution == "popularity" else None


def compute_negative_weights(history: sp.csr_array, degree_exponent: float | None) -> NDArray:
    """Return integer weights proportional to the sampling probabilities, with 0 for padding."""
    if degree_exponent is None:
        return (np.arange(history.shape[1]) > 0).astype(np.int64)
    _, degrees = compute_degrees(history)
    log_weights = degree_exponent * np.log(degrees[degrees > 0])
    relative_weights = np.exp(log_weights - log_weights.max())
    total_weight = min(_MAX_TOTAL_WEIGHT, _MAX_SEARCH_KEY // max(history.shape[0], history.nnz))
    weights = np.zeros_like(degrees)
    weights[degrees > 0] = np.ceil(relative_weights / relative_weights.sum() * total_weight)
    return weights


def _sample_integers(bounds: Tensor, generator: torch.Generator) -> Tensor:
    """Return a uniform integer in [0, bound) for each element of `bounds`."""
    return torch.empty_like(bounds).random_(2**62, generator=generator).remainder_(bounds)

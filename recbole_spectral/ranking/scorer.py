"""The interface between a model and the ranking code."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import scipy.sparse as sp
import torch
from numpy.typing import NDArray
from torch import Tensor

UserRows = slice | NDArray  # Selects a batch among the users that a scorer was created for.

_GPU_SCORES_PER_BATCH = 1 << 27  # 512 MB of float32
_CPU_SCORES_PER_BATCH = 1 << 21  # 8 MB, which stays in the cache
_MAX_CPU_SCORES_PER_BATCH = 50_000_000  # 200 MB
_MIN_CPU_BATCH_SIZE = 128  # Enough users to amortize reading the item vectors.


class Shortlist(NamedTuple):
    """A subset of each user's items, which has the highest scores of all but the `omitted` items.

    Attributes:
        scores: Shape (users, shortlist size).
        items: The same shape, with ascending IDs in each row.
        omitted: A boolean (users, items) matrix of the items that were excluded without a score.
            The shortlist contains a user's top K only if the caller masks those items too.
    """

    scores: Tensor
    items: Tensor
    omitted: sp.csr_array


class Scorer(Protocol):
    """Maps a fixed sequence of user histories to item scores, one batch at a time."""

    @property
    def compute_scores(self) -> Callable[[UserRows], Tensor]:
        """The function that returns (users, items) scores. The caller may overwrite them."""

    @property
    def batch_size(self) -> int:
        """The most efficient number of users per call."""

    @property
    def create_shortlist(self) -> Callable[[UserRows], Shortlist] | None:
        """An alternative to `compute_scores` whose cost is independent of the number of items."""

    @property
    def is_thread_safe(self) -> bool:
        """Whether several batches can be scored concurrently."""


class FunctionScorer(NamedTuple):
    """A `Scorer` that is assembled from functions."""

    compute_scores: Callable[[UserRows], Tensor]
    batch_size: int
    create_shortlist: Callable[[UserRows], Shortlist] | None = None
    is_thread_safe: bool = True


def compute_batch_size(item_count: int, device: torch.device) -> int:
    """Return the number of users to score at once on all `item_count` items."""
    if device.type != "cpu":
        return max(1, _GPU_SCORES_PER_BATCH // item_count)
    batch_size = max(_MIN_CPU_BATCH_SIZE, _CPU_SCORES_PER_BATCH // item_count)
    return max(1, min(batch_size, _MAX_CPU_SCORES_PER_BATCH // item_count))

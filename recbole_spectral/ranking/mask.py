"""The items that must not be recommended."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray
from torch import Tensor

from recbole_spectral.data.csr import gather_row_entries
from recbole_spectral.math.sparse import has_entries
from recbole_spectral.ranking.scorer import UserRows
from recbole_spectral.ranking.top_k import PADDING


@dataclass(frozen=True)
class AllowLists:
    """The only items that may be recommended to each user.

    Attributes:
        items: A (users, items) matrix whose entries are the allowed items.
        has_list: Whether each user has an allow list. A user without one is not restricted.
    """

    items: sp.csr_array
    has_list: NDArray[np.bool_]


@dataclass(frozen=True)
class Mask:
    """The masked items of a sequence of users. PADDING is always masked.

    Attributes:
        excluded: A matrix with one column per item, whose entries are masked, such as a history.
        rows: Each user's row in `excluded` and in `allow_lists`.
        is_denied: By item, whether it is masked for all users.
        allow_lists: For a user with an allow list, all other items are masked.
    """

    excluded: sp.csr_array
    rows: NDArray
    is_denied: Tensor | None = None
    allow_lists: AllowLists | None = None

    @property
    def item_count(self) -> int:
        """The number of item IDs, including PADDING."""
        return self.excluded.shape[1]

    def __getitem__(self, users: UserRows) -> Self:
        """Return the mask of a subset of the users."""
        return replace(self, rows=self.rows[users])

    def apply(self, scores: Tensor) -> Tensor:
        """Set the masked entries of the contiguous (users, items) `scores` to -inf, in place."""
        row_indices, items = gather_row_entries(self.excluded, self.rows)
        row_starts = np.arange(len(scores)) * self.item_count
        flat_indices = np.concatenate([row_starts[row_indices] + items, row_starts + PADDING])
        scores.view(-1).index_fill_(0, torch.from_numpy(flat_indices).to(scores.device), -math.inf)
        if self.is_denied is not None:
            scores.masked_fill_(self.is_denied, -math.inf)
        if self.allow_lists is not None:
            indices = tuple(
                map(torch.from_numpy, gather_row_entries(self.allow_lists.items, self.rows))
            )
            allowed_scores = scores[indices]
            scores[torch.from_numpy(self.allow_lists.has_list[self.rows])] = -math.inf
            scores[indices] = allowed_scores
        return scores

    def is_masked(self, items: Tensor) -> Tensor:
        """Return which of the item IDs, of shape (users, any), are masked for their user."""
        users = np.arange(len(items))
        is_masked = (items == PADDING) | has_entries(self.excluded[self.rows], users, items)
        if self.is_denied is not None:
            is_masked |= self.is_denied[items]
        if self.allow_lists is not None:
            has_list = is_masked.new_tensor(self.allow_lists.has_list[self.rows])[:, None]
            is_masked |= has_list & ~has_entries(self.allow_lists.items[self.rows], users, items)
        return is_masked

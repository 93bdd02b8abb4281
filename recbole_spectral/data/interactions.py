"""The interactions from which every model is built."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from recbole_spectral.errors import SpectralError

SPLIT_NAMES = ("train", "valid", "test")
_MAX_WEIGHT = 1e38  # fits in float32


@dataclass(frozen=True)
class Interactions:
    """Parallel arrays with one element per interaction, including repeated (user, item) pairs.

    A user's rows with equal timestamps are in the order of the log.

    Attributes:
        users: The user index of each row.
        items: The item index of each row.
        shape: The numbers of users and items, including the padding index 0, which has no rows.
        times: The timestamp of each row, if the log has them.
        weights: The nonnegative weight of each row, if the log has them.
    """

    users: NDArray
    items: NDArray
    shape: tuple[int, int]
    times: NDArray[np.float64] | None = None
    weights: NDArray[np.float32] | None = None

    def __len__(self) -> int:
        return len(self.users)

    def get_columns(self) -> dict[str, NDArray]:
        """Return the arrays that are present, by field name."""
        columns = {
            "users": self.users,
            "items": self.items,
            "times": self.times,
            "weights": self.weights,
        }
        return {name: column for name, column in columns.items() if column is not None}

    def __getitem__(self, rows: NDArray | slice) -> "Interactions":
        return Interactions(
            shape=self.shape, **{name: column[rows] for name, column in self.get_columns().items()}
        )

    @classmethod
    def concatenate(cls, chunks: Sequence["Interactions"]) -> "Interactions":
        """Concatenate the columns that all nonempty chunks have. The last chunk sets `shape`."""
        column_sets = [chunk.get_columns() for chunk in chunks if len(chunk)] or [
            chunks[0].get_columns()
        ]
        concatenated = {
            name: np.concatenate([columns[name] for columns in column_sets])
            for name in column_sets[0]
            if all(name in columns for columns in column_sets)
        }
        return cls(shape=chunks[-1].shape, **concatenated)

    @cached_property
    def sorted_by_user(self) -> tuple["Interactions", NDArray]:
        """The rows in stable order of user, and the CSR offsets of each user's rows."""
        row_indices = np.arange(len(self), dtype=np.int32)
        coordinates = self.users.astype(np.int32, copy=False), row_indices
        # Building a CSR matrix of (user, row) performs a counting sort in linear time.
        rows_by_user = sp.csr_array(
            (np.ones(len(self), dtype=bool), coordinates), shape=(self.shape[0], len(self) + 1)
        )
        is_sorted = np.array_equal(rows_by_user.indices, row_indices)
        return self if is_sorted else self[rows_by_user.indices], rows_by_user.indptr


def validate_weights(weights: NDArray, name: object) -> NDArray[np.float32]:
    """Return `weights` as float32.

    Raises:
        SpectralError: If a weight is negative, NaN, or too large for float32. The message refers
            to the weights as `name`.
    """
    invalid_count = np.count_nonzero(~((weights >= 0) & (weights < _MAX_WEIGHT)))
    if invalid_count:
        raise SpectralError(
            f"weights must be finite and at least 0, but {invalid_count:,} rows have a negative or "
            f"no {name}, or one of {_MAX_WEIGHT:g} or more: drop them; for a file or a frame, "
            f"use where '{name} > 0'"
        )
    return weights.astype(np.float32)

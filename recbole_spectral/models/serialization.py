"""Convert interactions and sparse matrices to and from the tensors that a checkpoint stores."""

from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from recbole_spectral.data.interactions import Interactions


def serialize_interactions(interactions: Interactions) -> dict[str, Tensor]:
    """Convert interactions to a CSR layout that keeps repeated pairs.

    Returns:
        "offsets" of shape (n_users + 1,), and "items" of shape (row_count,), sorted by user.
        "times" and "weights" are included if `interactions` has them.
    """
    rows, offsets = interactions.sorted_by_user
    columns = {"offsets": offsets} | rows.get_columns()
    columns["items"] = rows.items.astype(np.int32, copy=False)
    return {name: torch.from_numpy(column) for name, column in columns.items() if name != "users"}


def deserialize_interactions(stored: dict[str, Tensor], n_items: int) -> Interactions:
    """Invert `serialize_interactions`.

    Raises:
        ValueError: The offsets or the item indices do not form a valid CSR matrix.
    """
    columns = {name: tensor.cpu().numpy() for name, tensor in stored.items()}
    offsets = columns.pop("offsets")
    shape = (len(offsets) - 1, n_items)
    sp.csr_array((columns["items"], columns["items"], offsets), shape=shape).check_format()
    users = np.arange(shape[0], dtype=np.int32).repeat(np.diff(offsets))
    return Interactions(users, shape=shape, **columns)


def serialize_matrix(matrix: sp.csr_array) -> dict[str, Any]:
    """Return the arrays of a CSR matrix as "values", "indices" and "offsets", and its "width"."""
    arrays = {"values": matrix.data, "indices": matrix.indices, "offsets": matrix.indptr}
    return {"width": int(matrix.shape[1])} | {
        name: torch.from_numpy(array) for name, array in arrays.items()
    }


def deserialize_matrix(stored: dict[str, Any]) -> sp.csr_array:
    """Invert `serialize_matrix`.

    Raises:
        ValueError: The arrays do not form a valid CSR matrix.
    """
    arrays = tuple(stored[name].cpu().numpy() for name in ("values", "indices", "offsets"))
    matrix = sp.csr_array(arrays, shape=(len(stored["offsets"]) - 1, stored["width"]))
    matrix.check_format()
    return matrix

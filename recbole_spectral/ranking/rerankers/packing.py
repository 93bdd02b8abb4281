"""Fill a list under category caps exactly, where the greedy selection cannot.

An item with several categories can block several others. With a cap of 1, the greedy selection of
two items among those with the categories {A, B}, {A} and {B} stops after the first. Such a list is
selected by an integer program instead.
"""

import numpy as np
import pandas as pd
import scipy.sparse as sp
from numpy.typing import NDArray

from recbole_spectral.data.item_features import CategoryCaps

# The problem is NP-hard, so both its size and the branch-and-bound search are limited.
_MAX_VARIABLE_COUNT = 1000
_MAX_NODE_COUNT = 200


def _select_membership(caps: CategoryCaps, items: NDArray) -> sp.csr_array:
    """Return a 0/1 matrix of shape (items, categories), even if a cell repeats a category."""
    return caps.categories[items].astype(bool).astype(float)


def solve_packing(
    items: NDArray, utility: NDArray, greedy_columns: NDArray, caps: CategoryCaps, k: int
) -> NDArray | None:
    """Select the `k` items with the largest sum of utilities that satisfy `caps`.

    Args:
        items: One user's candidates, without padding.
        utility: The utility of each candidate.
        greedy_columns: The indices into `items` of a selection to which no item can be added.
        caps: The limits.
        k: The length of the list.

    Returns:
        Ascending indices into `items`, or None if no selection of `k` items was found.
    """
    from scipy.optimize import LinearConstraint, milp  # Few processes need this slow import.

    selected = _select_membership(caps, items[greedy_columns])
    is_full = selected.sum(0) >= caps.limits
    # Every unselected item has a full category, which bounds the length of any list.
    max_length = np.count_nonzero(selected @ is_full == 0) + caps.limits[is_full].sum()
    if max_length < k:
        return None

    order = np.argsort(-utility, kind="stable")
    membership = _select_membership(caps, items[order])
    # Among the items with the same categories, only the best can be selected. A random projection
    # identifies each set of categories.
    category_sets = pd.Series(membership @ np.random.default_rng(0).random(len(caps.limits)))
    is_eligible = category_sets.groupby(category_sets).cumcount() < min(k, caps.limits.max())
    rows = np.flatnonzero(is_eligible | (category_sets == 0))[:_MAX_VARIABLE_COUNT]
    ones = np.ones(len(rows))
    result = milp(
        -utility[order[rows]],
        integrality=ones,
        bounds=(0, 1),
        constraints=[
            LinearConstraint(membership[rows].T, ub=caps.limits),
            LinearConstraint(ones, k, k),
        ],
        options={"node_limit": _MAX_NODE_COUNT},
    )
    return None if result.x is None else np.sort(order[rows[result.x > 0.5]])

"""Items are grouped by their cumulative fraction of the interactions, or of the items."""

import numpy as np
import pytest

from recbole_spectral.evaluation.groups import assign_popularity_groups


def test_each_popularity_group_has_one_third_of_interactions():
    item_degrees = np.array([0, 3, 6, 2, 3, 2, 2])

    groups = assign_popularity_groups(item_degrees)

    assert groups.tolist() == [2, 1, 0, 2, 1, 2, 2]


@pytest.mark.parametrize(
    ("boundaries", "expected"),
    [([0.2], [1, 1, 0, 1, 1, 1]), ([0.2, 0.4, 0.8], [3, 1, 0, 2, 2, 3])],
    ids=["top_fifth", "four_groups"],
)
def test_boundaries_are_fractions_of_items_without_padding(boundaries, expected):
    groups = assign_popularity_groups(np.array([0, 3, 6, 2, 3, 0]), boundaries)

    assert groups.tolist() == expected

"""MostPop's decay of interactions by age."""

import pandas as pd
import pytest

from recbole_spectral import Recommender, SpectralError

LOG = pd.DataFrame({"user": [1, 2, 3, 3, 1], "item": list("aaabb"), "time": [0, 0, 0, 9, 9]})


def test_weight_halves_with_each_half_life():
    # `half_life` is a fraction of the log's time span, 9. The three rows of item "a" are therefore
    # two half-lives old and weigh 0.25 each, and the two rows of "b" weigh 1 each.
    recommender = Recommender.fit(LOG, "MostPop", half_life=0.5)

    recommendations = recommender.recommend(2, exclude_known=False)

    assert recommendations.set_index("item_id")["score"].to_dict() == {"b": 2, "a": 0.75}


def test_half_life_requires_timestamps():
    with pytest.raises(SpectralError, match="needs a time"):
        Recommender.fit(LOG[["user", "item"]], "MostPop", half_life=0.5)

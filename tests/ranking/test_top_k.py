"""Top-K selection rejects the scores NaN and +inf. A score of -inf marks a masked item."""

import math

import pytest
import torch

from recbole_spectral import SpectralError
from recbole_spectral.ranking.top_k import select_top_k


@pytest.mark.parametrize("invalid_score", [math.nan, math.inf])
@pytest.mark.parametrize("item", [1, 1500, 3000], ids=["first", "middle", "last"])
def test_nan_or_infinite_score_raises(invalid_score, item):
    scores = torch.rand(3, 3001)
    scores[1, item] = invalid_score

    with pytest.raises(SpectralError, match="NaN or infinite"):
        select_top_k(scores, 5)

"""Products that are large enough for oneDNN accept operands in any memory layout."""

import pytest
import torch

from recbole_spectral.math.dense import DotProducts, matmul

LAYOUTS = {
    "row_major": lambda matrix: matrix,
    "column_major": lambda matrix: matrix.T.contiguous().T,
    "strided": lambda matrix: torch.cat([matrix, matrix], 1)[:, : matrix.shape[1]],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_large_products_match_float64(layout):
    left = torch.randn(130, 65)
    right = LAYOUTS[layout](torch.randn(65, 4100))
    expected = (left.double() @ right.double()).float()

    torch.testing.assert_close(matmul(left, right), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(DotProducts(right.T, 128)(left), expected, atol=1e-4, rtol=0)

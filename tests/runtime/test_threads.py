"""Work in several threads returns ordered results and preserves torch's thread count."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp
import torch

from recbole_spectral.math.sparse import SparseMatrix
from recbole_spectral.runtime.threads import map_in_threads

THREAD_COUNT = 3


@pytest.fixture(autouse=True)
def use_several_threads():
    original_count = torch.get_num_threads()
    torch.set_num_threads(THREAD_COUNT)
    yield
    torch.set_num_threads(original_count)


def test_sparse_product_with_uneven_rows_matches_scipy():
    row_lengths = np.linspace(200, 1, 3000)[:, None]
    matrix = SparseMatrix(sp.csr_array(np.arange(300) < row_lengths))
    block = torch.randn(300, 8)

    np.testing.assert_allclose(matrix @ block, matrix.scipy_matrix @ block.numpy(), atol=1e-4)


def test_map_in_threads_keeps_order_and_limits_only_worker_threads():
    results = list(map_in_threads(lambda task: (task, torch.get_num_threads()), range(20)))

    # The first task is the warm-up, which runs in the calling thread.
    assert results == [(0, THREAD_COUNT), *((task, 1) for task in range(1, 20))]
    assert torch.get_num_threads() == THREAD_COUNT
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(torch.get_num_threads).result() == THREAD_COUNT

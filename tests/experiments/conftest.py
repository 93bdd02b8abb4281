import pytest

from recbole_spectral.experiments.execution import worker
from recbole_spectral.math import svd_cache


@pytest.fixture(autouse=True)
def _skip_figures_unless_marked(request):
    if not request.node.get_closest_marker("figures"):
        request.getfixturevalue("skip_figures")


@pytest.fixture
def svd_ranks(monkeypatch):
    """Record the rank of each SVD that is computed."""
    ranks = []
    compute_svd = svd_cache.compute_truncated_svd

    def record_rank(matrix, rank, seed):
        ranks.append(rank)
        return compute_svd(matrix, rank, seed)

    monkeypatch.setattr(svd_cache, "compute_truncated_svd", record_rank)
    return ranks


@pytest.fixture
def started_batches(monkeypatch):
    """Record each batch of jobs that this process starts."""
    batches = []
    run_jobs = worker.run_jobs

    def record_batch(jobs, output_directory):
        batches.append(jobs)
        return run_jobs(jobs, output_directory)

    monkeypatch.setattr(worker, "run_jobs", record_batch)
    return batches

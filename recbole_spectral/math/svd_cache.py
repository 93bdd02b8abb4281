"""A least-recently-used cache of SVDs, for runs that differ only in `beta_tilde` or `rank`."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from recbole_spectral.io.fingerprint import compute_fingerprint
from recbole_spectral.math.sparse import SparseMatrix
from recbole_spectral.math.svd import TruncatedSVD, compute_truncated_svd

SVDCache = dict[str, TruncatedSVD]  # By fingerprint, with the least recently used entry first.
_MAX_BYTES = 1 << 30  # The size limit of the cache. The newest entry stays even if it exceeds it.
_active_cache: ContextVar[SVDCache | None] = ContextVar("svd_cache", default=None)


@contextmanager
def use_svd_cache(cache: SVDCache | None = None) -> Iterator[None]:
    """Make `compute_cached_svd` read and write `cache` within the context.

    The default is the cache of an enclosing context, or else a temporary one.
    """
    if cache is None:
        enclosing_cache = _active_cache.get()
        cache = {} if enclosing_cache is None else enclosing_cache
    token = _active_cache.set(cache)
    try:
        yield
    finally:
        _active_cache.reset(token)


def compute_cached_svd(matrix: SparseMatrix, rank: int, seed: int) -> TruncatedSVD:
    """Return an SVD with at least `rank` vectors. It is cached only within `use_svd_cache`."""
    cache = _active_cache.get()
    if cache is None:
        return compute_truncated_svd(matrix, rank, seed)
    csr = matrix.scipy_matrix
    key = compute_fingerprint(matrix.shape, seed, csr.indptr, csr.indices, csr.data)
    svd = cache.pop(key, None)
    if svd is None or len(svd.values) < rank:
        svd = compute_truncated_svd(matrix, rank, seed)
    cache[key] = svd
    while (
        len(cache) > 1 and sum(entry.right_vectors.nbytes for entry in cache.values()) > _MAX_BYTES
    ):
        del cache[next(iter(cache))]
    return svd

"""The truncated SVD of a sparse matrix, by Chebyshev-filtered subspace iteration.

The singular vectors of M are the eigenvectors of the Gram matrix G = F F^T, where F is whichever
of M and M^T has fewer rows. A small G is decomposed densely. Otherwise each iteration has three
steps:

1. The Rayleigh-Ritz procedure computes the best approximate eigenpairs (t, v) in a subspace.
2. The leading vectors with |G v - t v| <= tolerance * t are locked: they no longer change, and
   are projected out of the remaining, active vectors.
3. A Chebyshev polynomial of G damps the active vectors' components below the requested spectrum.

The subspace is wider than the rank, so a repeated singular value is found with its full
multiplicity. Block Lanczos does not guarantee that.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise, starmap

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from recbole_spectral.errors import ConvergenceError
from recbole_spectral.math.dense import matmul
from recbole_spectral.math.reordering import compute_node_orders, permute_matrix, should_reorder
from recbole_spectral.math.sparse import SparseMatrix
from recbole_spectral.runtime.memory import release_freed_memory, require_memory
from recbole_spectral.runtime.threads import make_slices

TOLERANCE = 1e-5  # The default limit on the relative residual |G v - t v| / t.
# In each precision, an eigenvalue below this fraction of the largest is indistinguishable from 0.
_FLOAT32_RESOLUTION = 5e-7
_FLOAT64_RESOLUTION = 1e-12
_MAX_DENSE_SIZE = 1024  # Up to this size, a float64 eigendecomposition takes under a second.
# After this many iterations, the solver restarts with twice the width (the number of vectors). The
# usual cause is a cluster of nearly equal eigenvalues that extends beyond the subspace.
_MAX_ITERATIONS = 30
# The width grows to at most max(_MAX_WIDTH_FACTOR * initial width, _MIN_WIDTH_LIMIT).
_MAX_WIDTH_FACTOR = 4
_MIN_WIDTH_LIMIT = 1024
_MIN_RELEASED_BYTES = 1 << 28  # The freed blocks of a larger subspace are returned to the OS.
_SIMD_WIDTH = 16  # float32 values per AVX-512 register
_MAX_DEGREE = 20  # The limit on the degree of the Chebyshev polynomial in one iteration.
# The polynomial amplifies eigenvectors with larger eigenvalues more than the one that a vector
# converges to. These constants limit that ratio for active and for locked eigenvectors, because a
# larger ratio would erase the vector's own component in float32.
_MAX_ACTIVE_AMPLIFICATION = 3e3
_MAX_LOCKED_LOG_AMPLIFICATION = math.log(1e4)  # It applies between calls of `project_out`.


@dataclass(frozen=True)
class TruncatedSVD:
    """The leading singular values and right singular vectors of a matrix.

    Attributes:
        values: Shape (rank,), in descending order.
        right_vectors: Shape (columns, rank). The vector of a zero singular value is zero.
    """

    values: Tensor
    right_vectors: Tensor


def _compute_subspace_width(rank: int) -> int:
    """Oversample the rank by 25% or 16 vectors, and round up to a multiple of 32."""
    return 32 * math.ceil(max(1.25 * rank, rank + 16) / 32)


def _should_solve_densely(gram_size: int, width: int) -> bool:
    return gram_size <= max(_MAX_DENSE_SIZE, 2 * width)


def _estimate_solver_memory(gram_size: int, width: int) -> int:
    """Estimate the peak bytes of the eigensolver.

    The dense solver needs about five float64 copies of G. Subspace iteration needs about four
    float32 copies of the subspace, and eight float32 (width, width) matrices.
    """
    if _should_solve_densely(gram_size, width):
        return 40 * gram_size**2
    return 16 * gram_size * width + 32 * width**2


def estimate_svd_memory(matrix: sp.csr_array, rank: int) -> float:
    """Estimate the peak bytes of the solver, the resulting factors and the copies of `matrix`.

    The estimate allows for three float32 copies of the larger factor matrix, and for six copies of
    `matrix` at 8 bytes per entry.
    """
    solver_bytes = _estimate_solver_memory(min(matrix.shape), _compute_subspace_width(rank))
    return solver_bytes + 12 * rank * max(matrix.shape) + 48 * matrix.nnz


def compute_truncated_svd(
    matrix: SparseMatrix,
    rank: int,
    seed: int,
    tolerance: float = TOLERANCE,
    initial_vectors: Tensor | None = None,
) -> TruncatedSVD:
    """Compute the leading singular values and right vectors of a nonnegative matrix.

    Args:
        matrix: Its device and dtype are those of the result.
        rank: The number of singular values.
        seed: The seed of the initial subspace. The global generator is not used.
        tolerance: The limit on each eigenpair's relative residual.
        initial_vectors: A warm start: the right vectors of a similar matrix, of shape
            (n, any rank). If n is below `matrix.shape[1]`, the missing rows are zeros.

    Raises:
        ConvergenceError: The residuals did not reach `tolerance`.
    """
    if initial_vectors is not None:
        new_column_count = matrix.shape[1] - len(initial_vectors)
        initial_vectors = pad(initial_vectors[:, :rank], (0, 0, 0, new_column_count))
    if not should_reorder(matrix.shape, matrix.weights.device):
        return _solve_svd(matrix, rank, seed, tolerance, initial_vectors)
    row_order, column_order = compute_node_orders(matrix.scipy_matrix)
    matrix = matrix.create_like(permute_matrix(matrix.scipy_matrix, row_order, column_order))
    if initial_vectors is not None:
        initial_vectors = initial_vectors[column_order]
    svd = _solve_svd(matrix, rank, seed, tolerance, initial_vectors)
    return TruncatedSVD(svd.values, svd.right_vectors[column_order.argsort()])


def _solve_svd(
    matrix: SparseMatrix, rank: int, seed: int, tolerance: float, initial_vectors: Tensor | None
) -> TruncatedSVD:
    """Derive the SVD from the eigenpairs of the smaller Gram matrix."""
    is_wide = matrix.shape[0] < matrix.shape[1]
    factor, transpose = (matrix, matrix.T) if is_wide else (matrix.T, matrix)
    if is_wide and initial_vectors is not None:
        initial_vectors = matrix @ initial_vectors
    eigenvalues, vectors = _compute_eigenpairs(
        factor, transpose, rank, seed, tolerance, initial_vectors
    )
    resolution = _FLOAT64_RESOLUTION if vectors.dtype == torch.float64 else _FLOAT32_RESOLUTION
    is_zero = eigenvalues <= resolution * eigenvalues[0]
    values = eigenvalues.masked_fill(is_zero, 0).sqrt()
    if is_wide:  # The eigenvectors are the left vectors U, and V = M^T U / sigma.
        vectors = SparseMatrix(transpose.scipy_matrix, vectors.device, vectors.dtype) @ vectors
        vectors /= values.masked_fill(is_zero, 1).to(vectors.dtype)
    dtype = matrix.weights.dtype
    return TruncatedSVD(values.to(dtype), vectors.masked_fill_(is_zero, 0).to(dtype).contiguous())


def _compute_eigenpairs(
    factor: SparseMatrix,
    transpose: SparseMatrix,
    rank: int,
    seed: int,
    tolerance: float,
    initial_vectors: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Compute the `rank` leading eigenvalues and eigenvectors of G = `factor @ transpose`.

    An attempt fails if a cluster of eigenvalues is wider than the subspace, or if the oneDNN kernel
    of `dense.matmul` is inaccurate. Each retry therefore doubles the width and uses `torch.matmul`.

    Raises:
        ConvergenceError: The attempt at the maximum width failed.
    """
    gram_size = factor.shape[0]
    width = _compute_subspace_width(rank)
    max_width = max(_MAX_WIDTH_FACTOR * width, _MIN_WIDTH_LIMIT)
    multiply: Callable[[Tensor, Tensor], Tensor] = matmul
    while not _should_solve_densely(gram_size, width):
        try:
            return _Subspace(
                factor, transpose, width, seed, tolerance, initial_vectors, multiply
            ).find_eigenpairs(rank)
        except ConvergenceError:
            if 2 * width > max_width:
                raise
        width *= 2
        multiply = torch.matmul
        require_memory(
            _estimate_solver_memory(gram_size, width),
            factor.weights.device,
            f"separating the nearly equal singular values around rank {rank}",
            "choose another rank",
        )
    return _compute_dense_eigenpairs(factor, rank)


def _compute_dense_eigenpairs(factor: SparseMatrix, rank: int) -> tuple[Tensor, Tensor]:
    matrix = factor.scipy_matrix.astype(np.float64)
    gram = torch.from_numpy((matrix @ matrix.T).toarray()).to(factor.weights.device)
    values, vectors = torch.linalg.eigh(gram)
    return values[-rank:].flip(0), vectors[:, -rank:].flip(1)


def _compute_growth_rates(eigenvalues: NDArray, cutoff: float) -> NDArray:
    """Compute the filter's log gain per degree, from T_d(x) = cosh(d arccosh x) for x >= 1."""
    return np.arccosh(np.maximum(2 * eigenvalues / cutoff - 1, 1))


def _compute_column_norms(block: Tensor) -> NDArray:
    return block.square().sum(0).sqrt().double().cpu().numpy()


class _Subspace:
    """The state of one subspace iteration: `width` vectors, of which the leading ones are locked.

    F is `factor`, and G = F F^T. `multiply` is the function that computes dense products.

    Attributes:
        scale: A bound on the spectral norm of F. The iteration uses F / scale, so that the
            Chebyshev polynomial cannot overflow, however large the entries of F are.
        basis: Shape (width, gram size). The rows after the locked vectors are a work buffer.
        locked_count: The number of converged vectors.
        blocks: The active vectors, as the columns of blocks that fit in the CPU cache.
        values: Shape (width,): the Ritz values, in descending order.
        noise_floors: Shape (width,): the rounding error of a product with G, or 0 if unmeasured.
    """

    def __init__(
        self,
        factor: SparseMatrix,
        transpose: SparseMatrix,
        width: int,
        seed: int,
        tolerance: float,
        initial_vectors: Tensor | None,
        multiply: Callable[[Tensor, Tensor], Tensor],
    ) -> None:
        self.multiply = multiply
        self.tolerance = tolerance
        self.scale = math.sqrt(  # |F|_2 <= sqrt(|F|_1 |F|_inf)
            float(factor.scipy_matrix.sum(0).max()) * float(factor.scipy_matrix.sum(1).max())
        )
        self.factor = factor.create_like(factor.scipy_matrix / self.scale)
        self.transpose = transpose.create_like(transpose.scipy_matrix / self.scale)
        self.block_width = 64 if factor.weights.device.type == "cpu" else 512
        self.basis = factor.weights.new_empty(width, factor.shape[0])
        self.locked_count = 0
        self.values = np.zeros(width)
        self.noise_floors = np.zeros(width)
        self.blocks = list(self.iter_initial_blocks(initial_vectors, seed))

    def iter_initial_blocks(self, initial_vectors: Tensor | None, seed: int) -> Iterator[Tensor]:
        """Yield the nonzero `initial_vectors`, completed by random vectors orthogonal to them."""
        width, gram_size = self.basis.shape
        generator = torch.Generator(self.basis.device).manual_seed(seed)
        warm_start = self.basis.new_empty(gram_size, 0)
        if initial_vectors is not None:
            warm_start = initial_vectors[:, initial_vectors.any(0)]
            warm_start = warm_start / warm_start.norm(dim=0)
        for columns in make_slices(width, self.block_width):
            warm_block = warm_start[:, columns]
            random_count = columns.stop - columns.start - warm_block.shape[1]
            block = warm_start.new_empty(gram_size, random_count)
            block.uniform_(-1, 1, generator=generator)
            for _ in range(2 if random_count else 0):  # Two power iterations.
                block = self.multiply_gram(block)
                if warm_start.numel():
                    block -= warm_start @ (warm_start.T @ block)
            yield torch.cat([warm_block, block], 1)

    def multiply_gram(self, block: Tensor) -> Tensor:
        """Compute `G @ block`."""
        return self.factor @ (self.transpose @ block)

    def list_block_slices(self, start: int = 0) -> list[slice]:
        """Return each block's range of vectors, where the first active vector has index `start`."""
        boundaries = accumulate((block.shape[1] for block in self.blocks), initial=start)
        return list(starmap(slice, pairwise(boundaries)))

    def find_eigenpairs(self, rank: int) -> tuple[Tensor, Tensor]:
        """Iterate until `rank` vectors are locked. Return the values and the column vectors."""
        stall_count = 0  # Consecutive iterations that locked no vector.
        relative_residual = math.inf
        for _ in range(_MAX_ITERATIONS):
            if not self.apply_rayleigh_ritz():
                # On a low-rank graph the vectors are dependent. Householder QR completes them.
                self.set_active_vectors(torch.linalg.qr(self.basis.T).Q[:, self.locked_count :])
                if not self.apply_rayleigh_ritz():
                    break
            products = [self.multiply_gram(block) for block in self.blocks]
            if stall_count > 2:
                self.measure_noise(products[0])
            previous_count = self.locked_count
            residuals = self.lock_converged(products, rank)
            stall_count = stall_count + 1 if self.locked_count == previous_count else 0
            if self.locked_count >= rank:
                values = torch.tensor(self.values[:rank] * self.scale**2)
                return values.to(self.basis.device), self.basis[:rank].T
            limits = self.compute_residual_limits()[self.locked_count : rank]
            relative_residual = self.tolerance * (residuals[: len(limits)] / limits).max()
            self.apply_filter(products, residuals, rank)
        raise ConvergenceError(
            f"the SVD at rank {rank} did not converge within {_MAX_ITERATIONS} iterations on a "
            f"subspace of {len(self.basis)} vectors: the relative residual is "
            f"{relative_residual:.1e} and the tolerance is {self.tolerance:.1e}; "
            "choose another rank"
        )

    def apply_rayleigh_ritz(self) -> bool:
        """Replace the active vectors Y with orthonormal Ritz vectors, in descending order.

        With the Cholesky factorization Y^T Y = L L^T and the eigenvectors Q of L^-1 Y^T G Y L^-T,
        the Ritz vectors are Y L^-T Q. This orthonormalizes and rotates Y in one large product.

        Returns:
            False if Y is nearly rank-deficient. Y then remains in `basis` only.
        """
        active = self.basis[self.locked_count :]
        # Only the lower triangles of Y^T Y and Y^T G Y are computed.
        overlap, projected = active.new_zeros(2, len(active), len(active))
        for rows, block in zip(self.list_block_slices(), self.blocks, strict=True):
            end = rows.stop
            active[rows] = block.T
            overlap[rows, :end] = self.multiply(active[:end], block).T
            projected[rows, :end] = self.multiply(active[:end], self.multiply_gram(block)).T
        self.blocks.clear()
        if self.basis.nbytes > _MIN_RELEASED_BYTES:
            release_freed_memory()
        lower, error_code = torch.linalg.cholesky_ex(overlap)
        # L_ii / |y_i| is the sine of the angle between y_i and the span of the earlier vectors.
        if error_code or not (lower.diagonal() > 1e-2 * overlap.diagonal().sqrt()).all():
            return False
        projected = projected.tril() + projected.tril(-1).T
        projected = torch.linalg.solve_triangular(lower, projected, upper=False)
        projected = torch.linalg.solve_triangular(lower, projected.T, upper=False)
        values, rotation = torch.linalg.eigh(projected)
        rotation = torch.linalg.solve_triangular(lower.T, rotation.flip(1), upper=True)
        self.values[self.locked_count :] = values.flip(0).cpu().numpy()
        self.set_active_vectors(self.multiply(rotation.T.contiguous(), active).T)
        return True

    def set_active_vectors(self, vectors: Tensor) -> None:
        """Split the columns of `vectors` into `blocks`."""
        self.blocks = [block.contiguous() for block in vectors.split(self.block_width, 1)]

    def measure_noise(self, product: Tensor) -> None:
        """Estimate the rounding error of `product`, which is G times the first block.

        The error of a sum over a very long row can exceed the tolerance. Scaling the block by 3
        changes only the rounding, so the difference between both products measures it.
        """
        errors = _compute_column_norms(self.multiply_gram(3 * self.blocks[0]) / 3 - product)
        self.noise_floors[self.locked_count : self.locked_count + len(errors)] = 4 * errors

    def compute_residual_limits(self) -> NDArray:
        """Compute the residual norm at which each vector is locked. It is at least the noise."""
        floors = self.noise_floors.clip(_FLOAT32_RESOLUTION * self.values[0])
        return np.maximum(self.tolerance * self.values, floors)

    def lock_converged(self, products: list[Tensor], rank: int) -> NDArray:
        """Lock the leading converged vectors, and remove them from `blocks` and `products`.

        Args:
            products: G times each block.
            rank: The number of requested vectors.

        Returns:
            The residual norms of the vectors that remain active.
        """
        previous_count = self.locked_count
        limits = self.compute_residual_limits()
        residuals = np.zeros_like(self.values)
        slices = self.list_block_slices(previous_count)
        for rows, block, product in zip(slices, self.blocks, products, strict=True):
            errors = torch.addcmul(product, block, block.new_tensor(self.values[rows]), value=-1)
            residuals[rows] = _compute_column_norms(errors)
            if self.locked_count < rows.start:
                continue  # An earlier vector has not converged.
            if previous_count and (residuals[rows] > limits[rows]).any():
                # Ignore the error along the locked vectors. It stems from their own residuals,
                # so further iterations cannot reduce it.
                residuals[rows] = _compute_column_norms(self.project_out(errors, previous_count))
            count = int(np.cumprod(residuals[rows] <= limits[rows]).sum())
            if rows.start + count < rank:
                count -= count % _SIMD_WIDTH  # The active blocks keep an aligned width.
            self.basis[rows.start : rows.start + count] = block[:, :count].T
            self.locked_count += count
        block_count, column_count = divmod(self.locked_count - previous_count, self.block_width)
        for blocks in (self.blocks, products):
            del blocks[:block_count]
            blocks[:1] = [block[:, column_count:].contiguous() for block in blocks[:1]]
        return residuals[self.locked_count :]

    def project_out(self, block: Tensor, count: int) -> Tensor:
        """Remove the components along the first `count` locked vectors from `block`, in place."""
        if count == 0:
            return block
        locked = self.basis[:count]
        coefficients = self.multiply(locked, block).T.contiguous()
        return block.sub_(self.multiply(coefficients, locked).T)

    def apply_filter(self, products: list[Tensor], residuals: NDArray, rank: int) -> None:
        """Damp the eigenvalues in [0, cutoff] in each active block, and consume `products`.

        The cutoff is the smallest Ritz value, but at least 3% below the last requested one. A
        block's degree is the lower of two: the degree that reduces its residuals to a quarter of
        their limits, and the largest that float32 permits.
        """
        requested_count = rank - self.locked_count
        limits = self.compute_residual_limits()[self.locked_count :]
        cutoff = min(self.values[-1], 0.97 * self.values[rank - 1])
        cutoff = max(cutoff, _FLOAT32_RESOLUTION * self.values[0])
        values = np.maximum(self.values[self.locked_count :], cutoff)
        rates = _compute_growth_rates(values, cutoff)
        required_degrees = np.log(np.maximum(4 * residuals / limits, 1)) / np.maximum(rates, 1e-3)
        required_degrees[requested_count:] = required_degrees[:requested_count].max()
        # The eigenvector that a Ritz vector approximates has an eigenvalue of at most value +
        # residual, and a coefficient of about residual / value in the other vectors. `headroom` is
        # the log of the factor by which that coefficient may grow.
        headroom = np.log(_MAX_ACTIVE_AMPLIFICATION / np.clip(residuals / values, 1e-7, 1))
        max_rates = _compute_growth_rates(values + residuals, cutoff)
        locked_rates = _compute_growth_rates(self.values[: self.locked_count], cutoff)
        for index, columns in enumerate(self.list_block_slices()):
            slowest_rate = rates[columns.stop - 1]
            stable_degree = (headroom / np.maximum(max_rates - slowest_rate, 1e-9)).min()
            degree = min(np.ceil(required_degrees[columns].max()), stable_degree)
            self.blocks[index] = self.multiply_chebyshev(
                self.blocks[index],
                products.pop(0),
                cutoff,
                int(np.clip(degree, 1, _MAX_DEGREE)),
                locked_rates - slowest_rate,
            )

    def multiply_chebyshev(
        self, block: Tensor, product: Tensor, cutoff: float, degree: int, locked_rates: NDArray
    ) -> Tensor:
        """Compute `T_degree(2 G / cutoff - I) @ block`, up to a scale factor per column.

        The polynomial is applied as the product of its factors (G - root I). Unlike the three-term
        recurrence, that needs only two blocks, and permits projections between the steps.

        Args:
            block: Active vectors as columns.
            product: `G @ block`. It is overwritten.
            cutoff: The upper end of the damped interval.
            degree: The degree of the polynomial.
            locked_rates: The log gain per degree of each locked vector, relative to the block.
                Rounding errors reintroduce those vectors, so the fastest are projected out again
                periodically.
        """
        roots = cutoff * (1 + np.cos(np.pi * (np.arange(degree) + 0.5) / degree)) / 2
        # The golden-ratio order spreads consecutive roots, which bounds the partial products.
        root_order = np.argsort(np.arange(degree) * 0.618 % 1)
        unstable_count = int((locked_rates * degree > _MAX_LOCKED_LOG_AMPLIFICATION).sum())
        period = degree
        if unstable_count:
            period = max(1, int(_MAX_LOCKED_LOG_AMPLIFICATION / locked_rates[0]))
        for step, root in enumerate(roots[root_order]):
            if step > 0:
                self.project_out(block, unstable_count if step % period == 0 else 0)
                product = self.multiply_gram(block)
            block = product.sub_(block, alpha=root).mul_(2 / cutoff)
        self.project_out(block, self.locked_count)
        return block.div_(block.abs().amax(0).clamp_min_(1e-30))

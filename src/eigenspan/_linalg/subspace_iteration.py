"""The top eigenpairs of a float64 matrix, by Chebyshev-filtered subspace iteration.

It takes more operations than Lanczos, but as a dozen large products with few reads between them.

The start block is random and has at least 24 more vectors than are needed. Each filter grows with
the eigenvalue above its cutoff, so a missed larger eigenvalue would have been amplified at least
as much as those that converged. Its eigenvector must then have been over 100 times closer to
orthogonal to the 24 spare vectors than theirs, which is far less likely than `MISS_PROBABILITY`.
"""

import math

from .._backends import HOST, Array, Backend
from .._dtypes import EPSILON
from . import costs
from .orthogonal import generate_start_vectors, orthonormalize_cholesky
from .problem import RESIDUAL_RTOL, Eigenpairs, EigenRequest, bound_ritz_errors

_MAX_DEGREE = 4
# The last needed Ritz value must exceed the smallest by this factor. Otherwise the filters have
# not separated anything, and small residuals show nothing.
_MIN_SEPARATION = 1.01
# Relative to the largest eigenvalue, anything below this is a rounding error.
_NEGLIGIBLE = 64 * EPSILON

np = HOST.xp


def run_subspace_iteration(
    backend: Backend, matrix: Array, request: EigenRequest, dtype: str, max_cost: float
) -> Eigenpairs | None:
    """The eigenpairs, or None if they would cost more than `max_cost`.

    `dtype` is the precision that the matrix was formed in, which sets the tolerance.
    """
    xp, size, max_count = backend.xp, matrix.shape[0], request.expected_count
    block = generate_start_vectors(backend, costs.get_subspace_size(max_count), size)
    trace = xp.sum(xp.linalg.diagonal(matrix))
    block = orthonormalize_cholesky(backend, (block / trace) @ matrix, shift=True)
    image = block @ matrix
    quotients, trace = HOST.import_arrays(xp.sum(image * block, axis=1), trace)
    smallest, largest = float(np.min(quotients)), float(np.max(quotients))
    n_products, total_cost = 9, 0.0
    cutoffs: list[Array] = []
    while 0 < largest < math.inf:
        total_cost += costs.estimate_subspace_cost(backend.tuning, size, max_count, n_products + 3)
        if total_cost > max_cost:
            return None
        # A filter amplifies the top eigenvector by (4·ratio)^degree, which must stay below 1/eps.
        ratio = largest / max(smallest, _NEGLIGIBLE * largest)
        is_steep = ratio > 1e4
        max_degree = max(1, int(14 / math.log10(4 * ratio))) if is_steep else _MAX_DEGREE
        while n_products > 0:
            # At first the rows are far from the eigenvectors, and lose rank more easily.
            degree = min(max_degree, len(cutoffs) + (1 if is_steep else 2), n_products)
            block, cutoff = _apply_filter(backend, matrix, block, image, degree)
            for _ in range(3 if is_steep else 1):
                block = orthonormalize_cholesky(backend, block, shift=True)
            n_products -= degree
            if n_products == 0:
                block = orthonormalize_cholesky(backend, block)
            image = block @ matrix
            cutoffs.append(cutoff)

        ritz = _compute_ritz_pairs(backend, block, image, max_count, xp.max(xp.stack(cutoffs)))
        if ritz is None:
            return None
        values, block, image, residual_norms, max_cutoff = ritz
        count = request.count_needed(values[:max_count] / trace)
        if count is None:
            return None
        last, smallest, largest = (float(values[index]) for index in (count - 1, -1, 0))
        tolerances = RESIDUAL_RTOL[dtype] * abs(values[:count]) + _NEGLIGIBLE * largest
        excess = float(np.max(residual_norms[:count] / tolerances))
        # If the smallest Ritz value is negligible, the block spans the whole range of the matrix.
        spans_range = smallest <= _NEGLIGIBLE * largest
        if not spans_range and last < _MIN_SEPARATION * max(smallest, max_cutoff):
            return None
        if excess <= 1:
            errors = bound_ritz_errors(values[:count], residual_norms[:count], smallest)
            return Eigenpairs(values[:count], block[:count, :], errors)
        rate = 2.0 if spans_range else math.acosh(2 * last / smallest - 1)
        n_products = math.ceil(1.25 * math.log(3 * excess) / rate)
    return None


def _apply_filter(
    backend: Backend, matrix: Array, block: Array, image: Array, degree: int
) -> tuple[Array, Array]:
    """Damp the interval from 0 to a cutoff just below the rows' smallest Rayleigh quotient."""
    xp = backend.xp
    quotients = xp.sum(image * block, axis=1)
    cutoff = 0.98 * xp.maximum(xp.min(quotients), _NEGLIGIBLE * xp.max(quotients))
    slope = 4 / cutoff
    previous, current = block, image * (slope / 2) - block
    for _ in range(degree - 1):
        previous, current = current, (current @ matrix) * slope - 2 * current - previous
    return current, cutoff


def _compute_ritz_pairs(
    backend: Backend, block: Array, image: Array, count: int, max_cutoff: Array
) -> tuple[Array, Array, Array, Array, float] | None:
    """The values, vectors, images, `count` residual norms and `max_cutoff`; None after a NaN."""
    solver = backend.for_matrix(block.shape[0])
    projected, xp = solver.asarray(image @ block.T), solver.xp
    projected = xp.where(xp.isfinite(projected), projected, xp.zeros_like(projected))
    values, rotation = solver.kernels.compute_top_eigenpairs(
        solver, projected, block.shape[0], None
    )
    values, rotation = backend.import_arrays(values, rotation)
    block, image = rotation @ block, rotation @ image
    residuals = image[:count, :] - values[:count, None] * block[:count, :]
    squares = backend.xp.sum((residuals / values[0]) ** 2, axis=1)
    values, squares, max_cutoff = HOST.import_arrays(values, squares, max_cutoff)
    if not np.all(np.isfinite(squares)):
        return None
    return values, block, image, np.sqrt(squares) * values[0], float(max_cutoff)

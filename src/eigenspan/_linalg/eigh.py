"""The top eigenpairs of a symmetric float64 matrix, by the cheapest method."""

import math

from .._backends import HOST, Array, Backend
from .._dtypes import EPSILON
from . import costs
from .lanczos import run_lanczos
from .orthogonal import orthonormalize_cholesky
from .problem import Eigenpairs, EigenRequest, SymmetricOperator, bound_ritz_errors
from .subspace_iteration import run_subspace_iteration

# What a float32 solver's result must meet after refinement, relative to each eigenvalue.
_REFINED_ERROR_RTOL = 5e-6
_REFINED_RESIDUAL_RTOL = 2e-4
_N_OVERSAMPLES = 8
_MIN_FLOAT32_SIZE = 400
_MIN_ITERATIVE_SIZE = 100

np = HOST.xp


def compute_top_eigenpairs(
    backend: Backend, matrix: Array, request: EigenRequest, dtype: str, aspect_ratio: float
) -> Eigenpairs:
    """`dtype` is the precision that the matrix was formed in. The solver need be no better."""
    size, tuning = matrix.shape[0], backend.tuning
    if size < _MIN_ITERATIVE_SIZE:
        return solve_dense(backend, matrix, request)
    if not tuning.is_synchronous:
        max_cost = _get_iteration_budget(backend, size, request, "float64")
        pairs = (
            run_subspace_iteration(backend, matrix, request, dtype, max_cost) if max_cost else None
        )
        return pairs or solve_dense(backend, matrix, request)

    trace = float(backend.xp.sum(backend.xp.linalg.diagonal(matrix)))

    def iterate(matrix: Array, request: EigenRequest, dtype: str) -> Eigenpairs | None:
        max_cost = _get_iteration_budget(backend, size, request, dtype)
        cost = costs.estimate_matvec_cost(tuning, size, dtype)
        operator = SymmetricOperator(
            lambda block: block @ matrix, size, backend, dtype, trace, cost, size, aspect_ratio
        )
        return run_lanczos(operator, request, max_cost) if max_cost else None

    is_float32_faster = size >= max(_MIN_FLOAT32_SIZE, 4 * request.expected_count)
    if dtype == "float32" and is_float32_faster and 1e-30 < trace < 1e30:
        single = backend.asarray(matrix, dtype)
        oversampled = request._replace(n_oversamples=_N_OVERSAMPLES)
        pairs = iterated = iterate(single, oversampled, dtype)
        if pairs is None and 4 * request.max_count <= size:
            pairs = solve_dense(backend, single, oversampled)
        if pairs is not None and (refined := _refine_rayleigh_ritz(backend, matrix, pairs.vectors)):
            return refined
        if iterated is None:
            return solve_dense(backend, matrix, request)
    return iterate(matrix, request, "float64") or solve_dense(backend, matrix, request)


def _get_iteration_budget(backend: Backend, size: int, request: EigenRequest, dtype: str) -> float:
    """The dense solver's cost, or 0 if an iteration is not expected to be clearly cheaper."""
    tuning, count = backend.tuning, request.expected_count
    if 4 * count + _MIN_ITERATIVE_SIZE >= size:
        return 0.0
    dense_cost = costs.estimate_dense_cost(tuning, size, request.max_count, dtype)
    if size > tuning.max_eigh_size:
        return math.inf if request.rule is None else 100 * dense_cost
    is_cheaper = costs.estimate_iterative_cost(tuning, size, count, dtype) <= 0.8 * dense_cost
    return dense_cost if is_cheaper else 0.0


def solve_dense(backend: Backend, matrix: Array, request: EigenRequest) -> Eigenpairs:
    solver = HOST if matrix.shape[0] > backend.tuning.max_eigh_size else backend
    matrix, choose_count = solver.asarray(matrix), None
    if request.rule is not None:

        def choose_count(values: Array) -> int:
            return request.count_needed(values / np.sum(values)) or values.shape[0]

    max_count = request.max_count + request.n_oversamples
    values, vectors = solver.kernels.compute_top_eigenpairs(solver, matrix, max_count, choose_count)
    return Eigenpairs(values, backend.asarray(vectors))


def _refine_rayleigh_ritz(backend: Backend, matrix: Array, vectors: Array) -> Eigenpairs | None:
    """Rayleigh–Ritz in float64 on a float32 solver's vectors, of which the last are oversamples.

    Returns None unless the residuals show all the other eigenvalues to be accurate.
    """
    vectors, count = backend.asarray(vectors, "float64"), vectors.shape[0] - _N_OVERSAMPLES
    for _ in range(2):
        vectors = orthonormalize_cholesky(backend, vectors)
        images = vectors @ matrix
        projected = images @ vectors.T
        values, rotation = backend.kernels.compute_top_eigenpairs(
            backend, projected, projected.shape[0], None
        )
        residuals = rotation[:count, :] @ (images - projected @ vectors)
        values, norms = HOST.import_arrays(values, backend.sum_row_squares(residuals) ** 0.5)
        errors = bound_ritz_errors(values[:count], norms, values[-1])
        relative = np.maximum(errors / _REFINED_ERROR_RTOL, norms / _REFINED_RESIDUAL_RTOL)
        if np.all(relative <= values[:count]):
            return Eigenpairs(values[:count], rotation[:count, :] @ vectors, errors)
        if not np.all(norms < 0.01 * values[-1]):
            break
        # On a steep spectrum, one step of the power method reduces the residuals greatly.
        vectors = (rotation @ images) / backend.asarray(values)[:, None]
    return None


def solve_equilibrated(
    backend: Backend, matrix: Array, rank_rtol: float, extra_row: Array | None
) -> Eigenpairs:
    """The resolvable eigenpairs of `matrix` plus the outer product of `extra_row`, if given.

    `eigh` errs by eps·λ₁. Here the matrix is scaled to a unit diagonal, factored and unscaled, and
    the SVD of the factor errs by only eps·√(λ·λ₁). The scaled eigenvalues below `rank_rtol` count
    as 0. The returned errors are complete.
    """
    xp, size = backend.xp, matrix.shape[0]
    deviations = xp.sqrt(abs(xp.linalg.diagonal(matrix)))
    divisors = xp.where(deviations > 0, deviations, xp.full_like(deviations, math.inf))
    values, factor = backend.kernels.compute_top_eigenpairs(
        backend, matrix / divisors / divisors[:, None], size, None
    )
    rank = int(np.count_nonzero(HOST.asarray(values) > rank_rtol))
    factor = xp.sqrt(values[:rank, None]) * factor[:rank, :] * deviations
    if extra_row is not None:
        factor = xp.concat([extra_row[None, :], factor])
        deviations = deviations + abs(extra_row)
    # The SVD preserves the small singular values best with the large columns first.
    order = xp.argsort(-deviations)
    factor = xp.take(factor, order, axis=1)
    vectors, singular_values = xp.linalg.svd(factor.T, full_matrices=False)[:2]
    singular_values = HOST.asarray(singular_values)
    errors = 4 * EPSILON * singular_values[:1] * singular_values
    return Eigenpairs(singular_values**2, xp.take(vectors.T, xp.argsort(order), axis=1), errors)

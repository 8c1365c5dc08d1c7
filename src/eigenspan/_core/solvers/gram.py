"""The eigenvectors of the n × n matrix Y·Yᵀ, mapped back through Y, for wide data."""

import math

from ..._backends import HOST, Array, NonFiniteError
from ..._backends.kernels import ProductKernel
from ..._linalg import eigh
from ..._linalg.orthogonal import compute_inner_products, orthonormalize_cholesky
from ..._linalg.problem import Eigenpairs, EigenRequest
from .. import error_bounds, moments, planner
from ..operators import CovarianceOperator
from ..problem import Problem
from ..source import PassConfig
from .solution import Solution, solve_without_components

# An eigenvalue must be this many times its error for its eigenvector to be mapped back.
_MIN_SIGNAL_TO_ERROR = 16
# Covers the error of the second measurement of an eigenvalue.
_MEASUREMENT_MARGIN = 1.5

np = HOST.xp


def solve(problem: Problem, request: EigenRequest, kernel: ProductKernel) -> Solution:
    statistics = problem.compute_statistics(problem.get_diagonal_moments(kernel.dtype))
    columns, request = statistics.columns, request.limit_count(statistics.columns.max_rank)
    if request.max_count == 0:
        return solve_without_components("gram", kernel, statistics)
    source, shape = problem.source, problem.source.shape
    operator = CovarianceOperator(source, columns, kernel.dtype, kernel)
    matrix, underflow, magnitudes = _compute_gram(operator, kernel)
    backend = source.backend.for_matrix(shape[0])
    matrix = backend.asarray(matrix)
    xp, diagonal = backend.xp, backend.copy_diagonal(matrix)
    if columns.center:
        weights = source.weights.values
        weights = backend.full(shape[:1], 1.0) if weights is None else backend.asarray(weights)
        # (I − q·qᵀ)·G·(I − q·qᵀ), where q is the unit vector that a constant column lies along.
        q = xp.sqrt(weights / columns.total_weight)
        image = matrix @ q
        image = image - q * (q @ image) / 2
        matrix = backend.add_outer(backend.add_outer(matrix, -q, image), -image, q)
    mean_squares = diagonal + underflow * shape[1] / (columns.total_weight - 1)
    traces = HOST.import_arrays(xp.sum(xp.linalg.diagonal(matrix)), xp.sum(mean_squares))
    trace, total_squares = map(float, traces)
    if not math.isfinite(trace + total_squares):
        raise NonFiniteError
    squared_norm = backend.compute_squared_norm(matrix)
    pairs = eigh.compute_top_eigenpairs(
        backend, matrix, request, kernel.dtype, min(shape) / max(shape)
    )
    del matrix

    scales = error_bounds.project_column_variances(pairs.vectors, mean_squares)
    values, scales = HOST.import_arrays(pairs.values, scales)
    values = values[: request.count_needed(values / (trace + 1e-300))]
    scales, count = scales[: values.shape[0]], values.shape[0]
    errors = kernel.relative_error * scales + error_bounds.RESOLUTION / 4 * values[0]
    max_squares = None
    if magnitudes is not None:
        max_squares = error_bounds.project_max_magnitudes(pairs.vectors, magnitudes)
    if kernel.uses_tensor_cores:  # Plain products need no shift where the means are small.
        operator = CovarianceOperator(source, columns, kernel.dtype)
    vectors, quotients = _map_back(operator, values, pairs.vectors, errors)
    spectrum = error_bounds.build_spectrum(
        statistics,
        Eigenpairs(values, vectors, pairs.errors),
        EigenRequest(count, count),
        error_bounds.ErrorScales(
            kernel, scales, total_squares, max_squares=max_squares, is_gram=True
        ),
        trace,
    )
    if kernel.uses_tensor_cores:  # Their errors can align with an eigenvector, so measure them.
        distances = quotients - values
        residual_distance = (columns.total_variance - trace) - np.sum(distances)
        distances = np.append(distances, residual_distance * (count < columns.max_rank))
        spectrum = error_bounds.add_errors(spectrum, _MEASUREMENT_MARGIN * abs(distances))
    is_mapped = bool(np.all(values > _MIN_SIGNAL_TO_ERROR * errors))
    return Solution(
        "gram",
        kernel,
        statistics,
        spectrum,
        (diagonal, mean_squares) if is_mapped else None,
        squared_norm,
    )


def _compute_gram(
    operator: CovarianceOperator, kernel: ProductKernel
) -> tuple[Array, float, Array | None]:
    """Z·Zᵀ / (n − 1) for the transformed blocks Z, and what its error bound needs.

    That is the mean square at which it underflows, and the largest magnitude in each rounded row.
    """
    source, columns, backend = operator.source, operator.columns, operator.backend
    transform, n_rows = operator.get_block_transform(), source.shape[0]
    factor, underflow = 1.0, moments.RANGE_UNDERFLOW[kernel.dtype]
    is_scaled = kernel.uses_tensor_cores and transform.scale is not None
    if is_scaled or moments.needs_scale(source, kernel, transform.shift):
        # One factor serves all the columns. With the largest at 64, the small ones keep more bits.
        largest = columns.backend.xp.max(operator.get_mean_squares(), keepdims=True)
        factor = 16 * float(moments.choose_half_scale(source, largest)[0])
        underflow += kernel.underflow / factor**2
        scale = columns.apply_scale(columns.backend.full((columns.n_features,), factor))
        transform = transform._replace(scale=backend.asarray(scale, kernel.dtype))
    length = planner.get_product_block_length(n_rows, kernel.dtype)
    config = PassConfig(
        kernel.dtype, length, 30 + n_rows, 12 * n_rows**2, 1, is_fused=kernel.is_fused
    )
    matrix, _, magnitudes = source.reduce_blocks(
        lambda blocks: kernel.accumulate_gram(backend, blocks, transform),
        moments.add_products,
        config,
    )
    matrix /= factor**2 * (columns.total_weight - 1)
    return matrix, underflow, None if magnitudes is None else magnitudes / factor


def _map_back(
    operator: CovarianceOperator, values: Array, left_vectors: Array, errors: Array
) -> tuple[Array, Array]:
    """The components, and the variances that their norms imply.

    Where an eigenvalue is mostly error there is no direction to map back. A row of zeros stands in
    until a higher precision finds it.
    """
    backend, columns = operator.float64_backend, operator.columns
    count = int(np.argmin(np.append(values > _MIN_SIGNAL_TO_ERROR * errors, False)))
    zeros = backend.full((values.shape[0] - count, columns.n_features), 0.0)
    if count == 0:
        return zeros, values
    norms = backend.asarray(np.sqrt(values[:count] * (columns.total_weight - 1)))
    vectors = operator.combine_rows(backend.asarray(left_vectors[:count, :]) / norms[:, None])
    products = compute_inner_products(backend, vectors)
    squares = np.append(HOST.asarray(backend.copy_diagonal(products)), np.ones(zeros.shape[0]))
    vectors = orthonormalize_cholesky(backend, vectors, products)
    return backend.xp.concat([vectors, zeros]) if zeros.shape[0] else vectors, values * squares

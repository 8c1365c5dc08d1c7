"""The eigenvectors of the d × d covariance, for tall data and every stream."""

import math

from ..._backends import HOST, Array, get_backend
from ..._backends.kernels import ProductKernel
from ..._linalg import eigh
from ..._linalg.problem import Eigenpairs, EigenRequest
from .. import error_bounds
from ..columns import ColumnTransform, Scaling, compute_column_transform
from ..error_bounds import ErrorBounds, ErrorScales, Spectrum, project_column_variances
from ..moments import MomentEstimate, MomentState, check_matrix_memory
from ..planner import NEGLIGIBLE_BYTES
from ..problem import ColumnStatistics, Problem
from .solution import Solution, solve_without_components

_TRUNCATION_SAMPLE_ROWS = 512
# The moments, and the factors and workspace of an `eigh` and an SVD.
EQUILIBRATED_BYTES_PER_ENTRY = 104
# Up to this size, or from this many rows per column, that `eigh` and SVD cost less than a pass.
_MAX_CHEAP_SIZE = 64
_MIN_CHEAP_ASPECT_RATIO = 32

np = HOST.xp


def compute_covariance(scatter: Array, columns: ColumnTransform, centered: bool = False) -> Array:
    """The covariance of Y, about its mean if `centered`. It may overwrite `scatter`."""
    backend, divisor = get_backend(scatter), columns.total_weight - 1
    if not (columns.center or centered):
        mean = backend.asarray(columns.mean * math.sqrt(columns.total_weight))
        scatter = backend.add_outer(scatter, mean, mean)
    if columns.inverse_scale is None:
        scatter /= divisor
        return scatter
    factors = backend.asarray(columns.inverse_scale / math.sqrt(divisor))
    scatter *= factors
    scatter *= factors[:, None]
    return scatter


def compute_eigenpairs(
    covariance: Array, columns: ColumnTransform, request: EigenRequest, dtype: str
) -> Eigenpairs:
    shape = columns.n_rows, columns.n_features
    backend, aspect_ratio = get_backend(covariance), min(shape) / max(shape)
    squared_norm = backend.compute_squared_norm(covariance)
    pairs = eigh.compute_top_eigenpairs(backend, covariance, request, dtype, aspect_ratio)
    return Eigenpairs(*pairs[:3], squared_norm)


def solve(problem: Problem, request: EigenRequest, kernel: ProductKernel) -> Solution:
    needs_small_eigenvalues = 3 * request.max_count > problem.source.shape[1]
    estimate = problem.compute_moments(
        kernel, needs_small_eigenvalues and kernel.dtype == "float32"
    )
    statistics = problem.compute_statistics(estimate)
    columns, request = statistics.columns, request.limit_count(statistics.columns.max_rank)
    if request.max_count == 0:
        return solve_without_components("covariance", kernel, statistics)
    assert estimate.moments.scatter is not None
    covariance = compute_covariance(estimate.moments.scatter, columns)
    pairs = compute_eigenpairs(covariance, columns, request, kernel.dtype)

    is_bounded = kernel.dtype == "float64" and problem.has_relative_errors
    if is_bounded and (
        spectrum := error_bounds.check_global_error_bound(statistics, pairs, request)
    ):
        return Solution("covariance", kernel, statistics, spectrum, None, pairs.squared_norm)
    solution = _bound_errors(problem, estimate, statistics, pairs, request)
    if is_bounded and not error_bounds.meets_tolerance(solution.spectrum, solution.rtol):
        return _solve_graded(solution, covariance) or solution
    return solution


def _solve_graded(solution: Solution, covariance: Array) -> Solution | None:
    """Replaces a deflation if `eigh` is inaccurate only because of unequal column scales."""
    statistics, columns = solution.statistics, solution.statistics.columns
    size, variances = columns.n_features, HOST.asarray(columns.variances)
    is_cheap = size <= max(_MAX_CHEAP_SIZE, columns.n_rows / _MIN_CHEAP_ASPECT_RATIO)
    is_graded = np.max(variances) > 1e3 * np.min(variances[variances > 0], initial=math.inf)
    if not (is_cheap and is_graded and EQUILIBRATED_BYTES_PER_ENTRY * size**2 < NEGLIGIBLE_BYTES):
        return None
    threshold = error_bounds.bound_correlation_error(statistics, solution.kernel) / solution.rtol
    pairs = eigh.solve_equilibrated(get_backend(covariance), covariance, threshold, None)
    if pairs.values.shape[0] != columns.n_varying:
        return None
    spectrum = _build_exact_spectrum(statistics, pairs, solution.spectrum.n_components)
    return solution._replace(spectrum=spectrum)


def _bound_errors(
    problem: Problem,
    estimate: MomentEstimate,
    statistics: ColumnStatistics,
    pairs: Eigenpairs,
    request: EigenRequest,
) -> Solution:
    (moments, columns), kernel, vectors = statistics[:2], estimate.kernel, pairs.vectors
    backend, xp = get_backend(vectors), columns.backend.xp
    # The products were about the shift, so the residual mean adds to what was rounded.
    variances = statistics.compute_centered_variances()
    mean_squares = variances + columns.scale_variances(
        moments.mean_residual**2 + estimate.underflow
    )
    offsets = backend.asarray(columns.apply_scale(moments.mean_residual))
    diagonal = project_column_variances(vectors, mean_squares)
    scales = ErrorScales(kernel, diagonal, float(xp.sum(mean_squares)), vectors @ offsets)
    if kernel.uses_tensor_cores:
        sample = problem.source.sample_rows(_TRUNCATION_SAMPLE_ROWS).values
        truncation = error_bounds.estimate_truncation_scales(
            statistics, sample, mean_squares, vectors
        )
        scales = scales._replace(truncation=truncation)
    if estimate.max_magnitudes is not None:
        magnitudes = columns.apply_scale(estimate.max_magnitudes)
        max_squares = error_bounds.project_max_magnitudes(vectors, magnitudes)
        scales = scales._replace(max_squares=max_squares)
    spectrum = error_bounds.build_spectrum(statistics, pairs, request, scales)
    statistics = statistics._replace(moments=moments._replace(scatter=None))  # Frees the matrix.
    return Solution(
        "covariance", kernel, statistics, spectrum, (variances, mean_squares), pairs.squared_norm
    )


def solve_moments(
    moments: MomentState, scaling: Scaling, request: EigenRequest, equilibrate: bool
) -> Solution:
    """For data that was read once. `equilibrate` asks for the more accurate, slower eigensolver."""
    assert moments.scatter is not None
    scatter, backend = moments.scatter, get_backend(moments.scatter)
    columns, kernel = compute_column_transform(moments, scaling), backend.kernels.products[-1]
    statistics = ColumnStatistics(moments, columns, scaling, is_single_pass=True)
    request = request.limit_count(columns.max_rank)
    if request.max_count == 0:
        return solve_without_components("covariance", kernel, statistics)
    # Nothing can be done about the products' errors now. Only the eigensolver's are bounded.
    covariance = compute_covariance(backend.copy(scatter), columns)
    pairs = compute_eigenpairs(covariance, columns, request, "float64")
    del covariance
    squared_norm = pairs.squared_norm
    spectrum = error_bounds.check_global_error_bound(statistics, pairs, request)
    spectrum = spectrum or error_bounds.build_spectrum(statistics, pairs, request, None)
    rtol = error_bounds.get_tolerance(moments.input_dtype, "float64")
    if equilibrate or not error_bounds.meets_tolerance(spectrum, rtol):
        count = spectrum.eigenvalues.shape[0]
        del pairs, spectrum
        spectrum = _solve_equilibrated(statistics, scatter, count)
    return Solution("covariance", kernel, statistics, spectrum, None, squared_norm)


def _solve_equilibrated(statistics: ColumnStatistics, scatter: Array, count: int) -> Spectrum:
    backend, columns, mean = get_backend(scatter), statistics.columns, None
    check_matrix_memory(backend, columns.n_features, EQUILIBRATED_BYTES_PER_ENTRY - 8)
    if not columns.center:  # As a row of the factor, the mean costs the covariance no digits.
        factor = math.sqrt(columns.total_weight / (columns.total_weight - 1))
        mean = backend.asarray(columns.apply_scale(columns.mean) * factor)
    pairs = eigh.solve_equilibrated(
        backend,
        compute_covariance(backend.copy(scatter), columns, centered=True),
        error_bounds.get_single_pass_floor(columns.n_features),
        mean,
    )
    return _build_exact_spectrum(statistics, pairs, count)


def _build_exact_spectrum(statistics: ColumnStatistics, pairs: Eigenpairs, count: int) -> Spectrum:
    """From all the eigenpairs, each of which is accurate."""
    values, vectors = pairs[:2]
    residual = float(np.sum(values[count : statistics.columns.max_rank]))
    count = min(count, values.shape[0])
    values, vectors, zeros = values[:count], vectors[:count, :], np.zeros(count + 1)
    floors = error_bounds.compute_noise_floors(statistics, values, vectors)
    return Spectrum(values, vectors, residual, ErrorBounds(zeros, zeros, floors))

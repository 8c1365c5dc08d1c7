"""The a posteriori checks: when one is worth a pass over the data, and what it measures."""

from .._backends import HOST
from .._dtypes import SINGLE_DTYPES, UNIT_ROUNDOFF
from .._linalg.lanczos import RESIDUAL_FLOOR
from .._linalg.problem import RESIDUAL_RTOL
from . import error_bounds
from .error_bounds import Spectrum, count_accurate, meets_tolerance
from .operators import CovarianceOperator
from .problem import Problem
from .solvers.solution import Solution

# A bound on tensor cores' errors that exceeds the tolerance by more will not pass a check.
_MAX_CHECKED_EXCESS = 4

np = HOST.xp


def is_sufficient(solution: Solution, spectrum: Spectrum) -> bool:
    """Whether it is accurate, or a float64 pass over a few trailing directions will make it so."""
    columns, rtol, count = solution.statistics.columns, solution.rtol, spectrum.n_components
    is_complete = columns.input_dtype in SINGLE_DTYPES and count == columns.n_varying
    has_few_inaccurate = is_complete and count - count_accurate(spectrum, rtol) <= count // 8
    return has_few_inaccurate or meets_tolerance(spectrum, rtol)


def is_limited_by_operands(solution: Solution) -> bool:
    """Whether the operands were rounded, and a kernel that keeps them whole should pass."""
    spectrum, bounds = solution.spectrum, solution.spectrum.bounds
    if not solution.kernel.rounding_step or bounds is None:
        return False
    unrounded = spectrum._replace(bounds=bounds._replace(other=0 * bounds.other))
    return is_sufficient(
        solution, error_bounds.rescale_rounding(unrounded, 1 / _MAX_CHECKED_EXCESS)
    )


def passes_unchecked(problem: Problem, solution: Solution) -> bool:
    """Whether a float32 solution's a priori bounds hold, and meet the tolerance."""
    # SciPy adds a column's entries sequentially, so none holds for its products with vectors.
    is_unbounded = solution.solver == "matrix_free" and problem.density is not None
    return not is_unbounded and meets_tolerance(solution.spectrum, solution.rtol)


def check_if_useful(problem: Problem, solution: Solution) -> Solution:
    """Replace a priori bounds that do not pass by measured errors, if those could."""
    spectrum, kernel, rtol = solution.spectrum, solution.kernel, solution.rtol
    count = spectrum.n_components
    if solution.solver == "matrix_free" and count:
        dtype = "float32" if meets_tolerance(spectrum, rtol) else "float64"
        return _check_rayleigh_quotients(problem, solution, dtype)
    if solution.diagonal is None or kernel.rounding_step:  # The next kernel costs less.
        return solution
    squares_error = problem.source.backend.kernels.squares_error
    dtype = "float32" if squares_error <= kernel.relative_error / 8 else "float64"
    if kernel.uses_tensor_cores:  # Their bias is no smaller than its bound, but it can be removed.
        is_close = count_accurate(spectrum, _MAX_CHECKED_EXCESS * rtol) == count
        is_useful = is_close and 3 * count < problem.source.shape[1]
        return _check_rayleigh_quotients(problem, solution, dtype) if is_useful else solution
    factor = error_bounds.MIN_RELATIVE_ERROR / kernel.relative_error
    best_case = error_bounds.rescale_rounding(spectrum, factor)
    is_useful = is_sufficient(solution, best_case) and not is_sufficient(solution, spectrum)
    if is_useful or meets_tolerance(best_case, rtol):
        return _check_diagonal(problem, solution, dtype)
    return solution


def _check_diagonal(problem: Problem, solution: Solution, dtype: str) -> Solution:
    assert solution.diagonal is not None
    (diagonal, mean_squares), statistics, kernel = (
        solution.diagonal,
        solution.statistics,
        solution.kernel,
    )
    if solution.solver == "gram":
        operator = CovarianceOperator(problem.source, statistics.columns, kernel.dtype)
        exact = operator.sum_row_squares() / (statistics.columns.total_weight - 1)
    else:
        moments = problem.get_diagonal_moments(dtype).moments
        exact = statistics._replace(moments=moments).compute_centered_variances()
    errors = np.subtract(*HOST.import_arrays(diagonal, exact))
    spectrum = error_bounds.apply_diagonal_errors(solution.spectrum, kernel, errors, mean_squares)
    return solution._replace(spectrum=spectrum)


def _check_rayleigh_quotients(problem: Problem, solution: Solution, dtype: str) -> Solution:
    estimate, spectrum = problem.get_diagonal_moments(dtype), solution.spectrum
    statistics = problem.compute_statistics(estimate)
    operator = problem.create_operator(statistics.columns, dtype)
    quotients = operator.compute_variances_along(spectrum.eigenvectors)
    relative_error = RESIDUAL_RTOL["float32"] ** 2
    if estimate.kernel.dtype == "float32":
        relative_error += 2 * problem.source.backend.kernels.squares_error
    trace_error = relative_error * statistics.columns.total_variance
    spectrum = error_bounds.apply_rayleigh_quotients(statistics, spectrum, quotients, trace_error)
    # An iteration in float32 cannot have found eigenvalues below the floor of its residuals.
    floor = RESIDUAL_FLOOR * UNIT_ROUNDOFF["float32"] * float(spectrum.eigenvalues[0])
    spectrum = error_bounds.add_errors(
        spectrum, np.append(np.full(spectrum.n_components, floor), 0.0)
    )
    return solution._replace(statistics=statistics, spectrum=spectrum)

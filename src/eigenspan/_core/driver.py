"""The loop that meets the accuracy contract: plan, solve, bound, check, then return or escalate."""

from .._backends import HOST, NonFiniteError
from .._backends.kernels import ProductKernel
from .._linalg.orthogonal import project_out
from .._linalg.problem import EigenRequest
from . import checks, deflation, error_bounds, planner, sampling
from .error_bounds import ErrorBounds, Spectrum, count_accurate, meets_tolerance
from .operators import CovarianceOperator
from .problem import Problem
from .solvers import covariance, gram, matrix_free
from .solvers.solution import Solution, solve_without_components

# Each deflation gains seven digits or more, of the thirty that the variances can span.
_MAX_DEFLATIONS = 8
_DIRECT_SOLVERS = {"covariance": covariance.solve, "gram": gram.solve}

np = HOST.xp


def solve_accurately(problem: Problem, request: EigenRequest) -> Solution:
    source = problem.source
    *single_kernels, float64_kernel = planner.plan_precisions(source, request.expected_count)
    if single_kernels and sampling.is_ill_conditioned(source, request):
        single_kernels = []
    for kernel in single_kernels:
        try:
            solution = _solve_once(problem, request, kernel)
            if checks.passes_unchecked(problem, solution):
                return solution
            solution = checks.check_if_useful(problem, solution)
        except NonFiniteError:
            continue  # Either out of the kernel's range, or bad data that float64 meets too.
        if checks.is_sufficient(solution, solution.spectrum):
            return _deflate(problem, solution)
        if not checks.is_limited_by_operands(solution):
            break  # The other float32 kernels are no more accurate.
    try:
        return _deflate(problem, _solve_once(problem, request, float64_kernel))
    except NonFiniteError:
        source.raise_non_finite_error()


def _solve_once(problem: Problem, request: EigenRequest, kernel: ProductKernel) -> Solution:
    source = problem.source
    if planner.is_small_and_tall(source.shape, source.backend.tuning):
        return covariance.solve(problem, request, kernel)
    spec = planner.describe_problem(source, request.expected_count, kernel.dtype, problem.density)
    plan = planner.create_plan(spec)
    if plan.solver != "matrix_free":
        return _DIRECT_SOLVERS[plan.solver](problem, request, kernel)
    vector_cost = planner.estimate_vector_cost(spec)
    solution = matrix_free.solve(problem, request, kernel.dtype, vector_cost, plan.fallback_cost)
    if solution is not None:
        return solution
    if plan.fallback is None:
        raise planner.make_memory_error(spec._replace(n_components=request.max_count))
    return _DIRECT_SOLVERS[plan.fallback](problem, request, kernel)


def _deflate(problem: Problem, solution: Solution) -> Solution:
    """Solve again, on the data without its accurate components, for those that are not."""
    if solution.spectrum.bounds is None:
        return solution
    spectrum, rtol = solution.spectrum, solution.rtol
    for _ in range(_MAX_DEFLATIONS):
        if meets_tolerance(spectrum, rtol):
            return solution._replace(spectrum=spectrum)
        spectrum = _solve_trailing(problem, solution, spectrum, count_accurate(spectrum, rtol))
    n_accurate = count_accurate(spectrum, rtol)
    raise ValueError(
        f"Only {n_accurate} of n_components={spectrum.n_components} eigenvalues reached "
        f"rtol={rtol:g} after {_MAX_DEFLATIONS} deflation passes. Set n_components <= "
        f"{n_accurate} or standardize=True."
    )


def _solve_trailing(
    problem: Problem, solution: Solution, spectrum: Spectrum, n_accurate: int
) -> Spectrum:
    statistics, columns = solution.statistics, solution.statistics.columns
    operator = CovarianceOperator(problem.source, columns, "float64")
    backend, kernel = operator.float64_backend, operator.backend.kernels.products[-1]
    n_dominant = max(n_accurate, min(1, spectrum.n_components))
    dominant, trailing = deflation.separate_components(operator, spectrum, n_dominant)
    values = spectrum.eigenvalues[:n_dominant]
    null_variance = float(error_bounds.compute_noise_floors(statistics, values, dominant)[-1])
    deflated = deflation.create_deflated_problem(operator, dominant, trailing, null_variance)

    # A variance below `atol` is null in any direction.
    unresolvable = error_bounds.RESOLUTION**2 * float(np.max(values, initial=0))
    noise = HOST.asarray(statistics.compute_noise_variances())
    atol = (float(np.min(noise[noise > 0], initial=null_variance)) + unresolvable) / 2
    count, part = spectrum.n_components - n_dominant, None
    if trailing is None:
        remainder = deflated.compute_statistics(deflated.get_diagonal_moments("float64"))
        max_null_variance = atol + unresolvable * columns.n_features / 2
        if count == 0 or remainder.columns.total_variance <= max_null_variance:
            part = solve_without_components(solution.solver, kernel, remainder).spectrum
    part = part or _solve_once(deflated, EigenRequest(count, count, atol=atol), kernel).spectrum

    vectors = backend.asarray(part.eigenvectors)
    vectors = project_out(vectors if trailing is None else vectors @ trailing, dominant)
    values, vectors = np.concat([values, part.eigenvalues]), backend.xp.concat([dominant, vectors])
    errors, residual = np.zeros(values.shape[0] + 1), part.residual_variance
    if part.bounds is not None:
        errors[n_dominant:] = part.bounds.rounding + part.bounds.other
    if values.shape[0] >= columns.max_rank:
        errors[-1] = residual = 0.0
    floors = error_bounds.compute_noise_floors(statistics, values, vectors)
    return Spectrum(values, vectors, residual, ErrorBounds(np.zeros_like(errors), errors, floors))

"""Block Lanczos on products with the data itself, for few components or sparse data."""

import functools

from ..._backends import HOST
from ..._backends.kernels import ProductKernel
from ..._dtypes import UNIT_ROUNDOFF
from ..._linalg.lanczos import run_lanczos
from ..._linalg.orthogonal import orthonormalize_cholesky
from ..._linalg.problem import EigenRequest, SymmetricOperator
from .. import error_bounds
from ..problem import Problem
from .solution import Solution, solve_without_components

_MAX_WARM_START_ELEMENTS = 2**23
_MIN_WARM_START_ROWS = 64
# In unit roundoffs of the largest eigenvalue: what its rounding adds to every other eigenvalue.
_LARGEST_EIGENVALUE_ERROR = 2
# In unit roundoffs: the error of a sum of eigenvalues. Its terms' worst cases do not coincide.
_EIGENVALUE_SUM_ERROR = 32

np = HOST.xp


def solve(
    problem: Problem, request: EigenRequest, dtype: str, vector_cost: float, max_cost: float
) -> Solution | None:
    """Returns None as soon as a direct solver, which costs `max_cost`, would finish sooner."""
    source, estimate = problem.source, problem.get_diagonal_moments(dtype)
    kernel: ProductKernel = source.backend.kernels.get_plain_product(dtype)
    statistics = problem.compute_statistics(estimate)
    columns, request = statistics.columns, request.limit_count(statistics.columns.max_rank)
    if request.max_count == 0:
        return solve_without_components("matrix_free", kernel, statistics)
    operator, shape = problem.create_operator(columns, dtype), (columns.n_rows, columns.n_features)
    symmetric = SymmetricOperator(
        matmat=operator.matmat,
        size=columns.n_features,
        backend=operator.backend,
        dtype=dtype,
        trace=columns.total_variance,
        vector_cost=vector_cost,
        max_rank=columns.max_rank,
        aspect_ratio=min(shape) / max(shape),
    )
    approximate_matmat = None
    n_sampled = min(source.shape[0] // 24, _MAX_WARM_START_ELEMENTS // columns.n_features)
    is_sample_cheap = problem.density is None and source.backend.tuning.is_synchronous
    if n_sampled >= _MIN_WARM_START_ROWS and is_sample_cheap and not source.remote:
        approximate_matmat = functools.partial(
            operator.matmat, sample=source.sample_rows(n_sampled)
        )
    pairs = source.backend.run_with_serial_products(
        run_lanczos, symmetric, request, max_cost, approximate_matmat
    )
    if pairs is None:
        return None
    backend = operator.float64_backend
    vectors = orthonormalize_cholesky(backend, backend.asarray(pairs.vectors, "float64"))

    mean_squares = operator.get_mean_squares()
    mean_squares = mean_squares + columns.scale_variances(estimate.underflow + 0 * mean_squares)
    diagonal = error_bounds.project_column_variances(vectors, mean_squares)
    scales = error_bounds.ErrorScales(kernel, diagonal, 0.0)
    values, roundoff = pairs.values, UNIT_ROUNDOFF[dtype]
    spectrum = error_bounds.build_spectrum(
        statistics, pairs._replace(vectors=vectors), request, scales
    )
    errors = kernel.relative_error * values / 2 + _LARGEST_EIGENVALUE_ERROR * roundoff * values[0]
    # The residual variance is the difference of two separately computed sums.
    squares_error = estimate.kernel.relative_error
    if estimate.kernel.dtype == "float32":
        squares_error = source.backend.kernels.squares_error
    residual_error = squares_error * float(columns.backend.xp.sum(mean_squares))
    residual_error += _EIGENVALUE_SUM_ERROR * roundoff * float(np.sum(values))
    errors = np.append(errors, residual_error * (values.shape[0] < columns.max_rank))
    spectrum = error_bounds.add_errors(spectrum, errors)
    return Solution("matrix_free", kernel, statistics, spectrum, None, pairs.squared_norm)

"""Error control: a priori bounds, a posteriori checks, and the noise floor of null directions.

`docs/architecture.md` derives the bounds.
"""

import math
from typing import Any, NamedTuple

from .._backends import HOST, Array, get_backend
from .._backends.kernels import ProductKernel
from .._dtypes import EPSILON, SINGLE_DTYPES, UNIT_ROUNDOFF
from .._linalg.problem import Eigenpairs, EigenRequest
from . import noise
from .problem import ColumnStatistics

# No float64 arithmetic resolves a deviation below this fraction of the largest one.
RESOLUTION = 16 * EPSILON
# A float64 eigensolver's backward error, relative to the largest eigenvalue.
_EIGH_ERROR = 4 * EPSILON
# The error of a float32 sum of products of continuous data.
MIN_RELATIVE_ERROR = 2 * UNIT_ROUNDOFF["float32"]
# Standard deviations of a random error that a bound covers.
_N_DEVIATIONS = 4

np = HOST.xp


class ErrorBounds(NamedTuple):
    """Absolute, on the host: one entry per eigenvalue, and a last one for the residual variance."""

    rounding: Array
    """The part that is proportional to the kernel's relative error."""
    other: Array
    noise_floors: Array
    """The largest variance that is null."""


class Spectrum(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array
    residual_variance: float
    """In all the other directions."""
    bounds: ErrorBounds | None
    """None if every variance is known to be accurate and not null."""

    @property
    def n_components(self) -> int:
        return self.eigenvalues.shape[0]

    @property
    def variances(self) -> Array:
        """In the order of `bounds`."""
        return np.append(self.eigenvalues, self.residual_variance)


class ErrorScales(NamedTuple):
    """What the rounding errors of a product are proportional to. The arrays may be on the device.

    Entry (j, l) errs by the kernel's relative error times √(sⱼ·sₗ), where s holds the mean squares
    of the operands. Different entries err independently, or in proportion to their values.
    """

    kernel: ProductKernel
    diagonal: Array
    """Σ vⱼ²·sⱼ for each eigenvector v."""
    trace: float
    """Σ sⱼ."""
    offset_scores: Array | None = None
    """v·(mean − shift): the errors in the sums of the mean's products can align with it."""
    truncation: Array | None = None
    """Replaces the scale where tensor cores' truncation errors align with v."""
    max_squares: Array | None = None
    """Σ vⱼ²·Mⱼ² and then max Mⱼ², for the largest magnitudes M, after stochastic rounding."""
    is_gram: bool = False
    """Whether the product summed over the columns, so that j runs over the rows."""


def get_tolerance(input_dtype: str, dtype: str) -> float:
    """The relative error that a variance may have, if the first products were in `dtype`."""
    return 1e-4 if input_dtype in SINGLE_DTYPES or dtype == "float32" else 1e-8


def get_single_pass_floor(n_features: int) -> float:
    """The fraction of a column's variance below which one float64 pass sees only its own errors."""
    return max(16 * n_features, 1024) * EPSILON


def project_column_variances(vectors: Array, variances: Array) -> Array:
    """Σ vⱼ²·aⱼ for each vector v."""
    return (vectors * vectors) @ get_backend(vectors).asarray(variances)


def project_max_magnitudes(vectors: Array, magnitudes: Array) -> Array:
    """`ErrorScales.max_squares`."""
    backend = get_backend(vectors)
    xp, squares = backend.xp, backend.asarray(magnitudes) ** 2
    return xp.concat([project_column_variances(vectors, squares), xp.max(squares, keepdims=True)])


# A priori bounds.


def exceeds_global_bound(smallest: Any, trace: Any, noise_trace: Any, input_dtype: str) -> Any:
    """Whether a variance from float64 products is certainly accurate, and certainly not null.

    No error scale is above twice the `trace`, and the eigensolver adds less than that again.
    `noise_trace` bounds the sum of the noise variances, and three times that bounds any floor.
    """
    error = 4 * 192 * UNIT_ROUNDOFF["float64"] * trace
    return (smallest * get_tolerance(input_dtype, "float64") > error) & (smallest > 3 * noise_trace)


def check_global_error_bound(
    statistics: ColumnStatistics, pairs: Eigenpairs, request: EigenRequest
) -> Spectrum | None:
    """The spectrum of a float64 covariance, if `exceeds_global_bound` holds for all of it."""
    moments, columns = statistics[:2]
    if not get_backend(pairs.vectors).tuning.is_synchronous or moments.noise_sums is not None:
        return None
    values: Any = HOST.asarray(pairs.values)
    vectors, trace = pairs.vectors, columns.total_variance
    if request.rule is not None:
        values = values[: request.count_needed(values / trace)]
        vectors = vectors[: values.shape[0], :]
    eigenvalues = values.tolist()
    smallest, residual = eigenvalues[-1], 0.0
    if len(eigenvalues) < columns.max_rank:
        residual = trace - sum(eigenvalues)
        smallest = min(smallest, residual)
    offsets, mean = columns.apply_scale(moments.mean_residual), columns.apply_scale(columns.mean)
    noise_trace = noise.get_max_relative_noise(moments.input_dtype) * (trace + float(mean @ mean))
    if statistics.is_single_pass:
        noise_trace += get_single_pass_floor(columns.n_features) * trace
    trace += float(offsets @ offsets)
    if not exceeds_global_bound(smallest, trace, noise_trace, moments.input_dtype):
        return None
    return Spectrum(values, vectors, residual, None)


def bound_correlation_error(statistics: ColumnStatistics, kernel: ProductKernel) -> float:
    """Twice the error of a covariance and of its `eigh`, after scaling it to a unit diagonal.

    Over that matrix's smallest eigenvalue, it bounds the relative error of every eigenvalue of the
    covariance (Demmel and Veselić, 1992).
    """
    columns = statistics.columns
    offsets = columns.apply_scale(statistics.moments.mean_residual)
    squared_offset = float(columns.backend.xp.sum(offsets**2 / (columns.variances + 1e-300)))
    rounding = kernel.relative_error * (1 + 2 * squared_offset)
    return 2 * (rounding + _EIGH_ERROR * columns.n_features)


def build_spectrum(
    statistics: ColumnStatistics,
    pairs: Eigenpairs,
    request: EigenRequest,
    scales: ErrorScales | None,
    trace: float | None = None,
) -> Spectrum:
    """The needed eigenpairs and their bounds, from one read. `trace` is the total variance."""
    columns = statistics.columns
    trace = columns.total_variance if trace is None else trace
    noise_variances, projections = _compute_floor_variances(statistics), None
    if not get_backend(pairs.vectors).tuning.is_synchronous:  # It saves a second read.
        projections = _project_noise(noise_variances, pairs.vectors)
    arrays: list[Any] = [] if scales is None else [scales.diagonal, *scales[3:6]]
    values, projections, *arrays = HOST.import_arrays(pairs.values, projections, *arrays)
    count = request.count_needed(values / (trace + 1e-300)) if request.rule else None
    count = values.shape[0] if count is None else count
    values, residual = values[:count], max(trace - float(np.sum(values[:count])), 0.0)

    eigh_error = _EIGH_ERROR * float(values[0]) if count else 0.0
    other = np.zeros(count) if pairs.errors is None else pairs.errors[:count]
    residual_error = float(np.sum(other)) + math.sqrt(count) * eigh_error + _EIGH_ERROR * trace
    other = np.append(other + eigh_error, residual_error)
    rounding = np.zeros(count + 1)
    if scales is not None:
        diagonal, offsets, truncation, max_squares = arrays
        coherent = 0.0 if offsets is None else offsets[:count] ** 2
        magnitudes = diagonal[:count] + abs(values) / 2 + coherent
        if truncation is not None:
            magnitudes = np.maximum(magnitudes, truncation[:count])
        discarded = max(scales.trace - float(np.sum(diagonal[:count])), 0.0)
        rounding = scales.kernel.relative_error * np.append(magnitudes, discarded)
        if max_squares is not None:
            deviations = _bound_stochastic_errors(
                statistics,
                abs(values),
                coherent,
                residual,
                diagonal[:count],
                max_squares,
                scales.is_gram,
            )
            other = other + scales.kernel.rounding_step * deviations
    if count >= columns.max_rank:
        residual = rounding[-1] = other[-1] = 0.0
    vectors, noise_trace = pairs.vectors[:count, :], float(columns.backend.xp.sum(noise_variances))
    # No floor exceeds this, so it can stand for all of them if no variance is as small.
    max_floor = 4 * noise_trace + RESOLUTION**2 * columns.n_features * trace
    smallest = np.min(values, initial=residual if count < columns.max_rank else math.inf)
    floors = np.full(count + 1, max_floor)
    if not smallest > max_floor:
        if projections is None:
            projections = HOST.asarray(_project_noise(noise_variances, vectors))
        floors = _compute_noise_floors(statistics, values, projections[:, :count], noise_trace)
    return Spectrum(values, vectors, residual, ErrorBounds(rounding, other, floors))


def _bound_stochastic_errors(
    statistics: ColumnStatistics,
    values: Array,
    offset_squares: Array | float,
    residual: float,
    diagonal: Array,
    max_squares: Array,
    is_gram: bool,
) -> Array:
    """The errors from rounding each value independently and without bias, per unit of spacing.

    A value y gets an error with a deviation of at most |y|/2, and changes a variance by twice
    that times its row's score. In a cluster of m eigenvalues the errors form a random matrix,
    whose norm is 2·√m times an entry.
    """
    moments, count = statistics.moments, values.shape[0]
    mean_squares = np.append(values + offset_squares, residual)
    max_squares = np.append(max_squares[:count], max_squares[-1])
    errors = _N_DEVIATIONS * np.sqrt(mean_squares * max_squares / (moments.total_weight - 1))
    n_close = np.searchsorted(-values, -0.99 * values) - np.searchsorted(-values, -1.01 * values)
    # The last eigenvalues may also be tied with as many further ones as the residual can hold.
    n_further = np.where(values < 1.01 * values[-1], residual / (values + 1e-300), 0.0)
    n_terms, size = (moments.n_rows, statistics.columns.n_features)[:: -1 if is_gram else 1]
    cluster_sizes = np.minimum(n_close + n_further, size)
    errors[:count] += np.sqrt(2 * cluster_sizes * mean_squares[:count] * diagonal / n_terms)
    return errors


def estimate_truncation_scales(
    statistics: ColumnStatistics, sample: Array, mean_squares: Array, vectors: Array
) -> Array:
    """The error scales if every term of a product loses as much as a typical one.

    Tensor cores truncate each term toward zero at a bit that the running sum sets. After a row of
    large norm, the rows of small norm lose that much, and only their signs determine whether the
    losses add up along an eigenvector.
    """
    backend = get_backend(vectors)
    rows, mean, mean_squares = backend.import_arrays(sample, statistics.moments.shift, mean_squares)
    scores = (backend.xp.sign(rows - mean) * backend.xp.sqrt(mean_squares)) @ vectors.T
    return backend.xp.mean(scores * scores, axis=0)


# A posteriori checks.


def rescale_rounding(spectrum: Spectrum, factor: float) -> Spectrum:
    assert spectrum.bounds is not None
    return spectrum._replace(
        bounds=spectrum.bounds._replace(rounding=spectrum.bounds.rounding * factor)
    )


def apply_diagonal_errors(
    spectrum: Spectrum, kernel: ProductKernel, errors: Array, mean_squares: Array
) -> Spectrum:
    """Replace the kernel's worst-case error by one from the measured errors of the diagonal.

    The diagonal sums only positive terms, so that is where repeated roundings add up most.
    """
    errors, mean_squares = HOST.import_arrays(errors, mean_squares)
    measured = _N_DEVIATIONS * float(np.max(abs(errors) / (mean_squares + 1e-300)))
    spectrum = rescale_rounding(spectrum, max(measured, MIN_RELATIVE_ERROR) / kernel.relative_error)
    assert spectrum.bounds is not None
    # The residual is the trace less the eigenvalues, and in the trace most errors cancel.
    rounding = spectrum.bounds.rounding
    trace_error = _N_DEVIATIONS * abs(np.sum(errors)) + UNIT_ROUNDOFF["float32"] * np.sum(
        mean_squares
    )
    rounding[-1] = min(float(rounding[-1]), trace_error + np.linalg.norm(rounding[:-1]))
    return spectrum


def apply_rayleigh_quotients(
    statistics: ColumnStatistics, spectrum: Spectrum, quotients: Array, trace_error: float
) -> Spectrum:
    """Replace the eigenvalues by more accurately computed variances along their eigenvectors.

    Their distance from the eigenvalues is an entry of the error matrix, and bounds their own error.
    Their sum errs only to second order: by the squares of a row of d such entries, over the gap.
    """
    backend, quotients = get_backend(spectrum.eigenvectors), HOST.asarray(quotients)
    order, distances = np.argsort(-quotients, stable=True), abs(quotients - spectrum.eigenvalues)
    vectors = backend.xp.take(spectrum.eigenvectors, backend.asarray(order), axis=0)
    pairs = Eigenpairs(quotients[order], vectors)
    result = build_spectrum(statistics, pairs, EigenRequest(*order.shape * 2), None)
    assert result.bounds is not None
    second_order = vectors.shape[1] * np.sum(distances**2 / (quotients + distances + 1e-300))
    residual_error = (second_order + trace_error) * (order.shape[0] < statistics.columns.max_rank)
    return add_errors(result, np.append(distances[order], residual_error))


def add_errors(spectrum: Spectrum, errors: Array) -> Spectrum:
    assert spectrum.bounds is not None
    return spectrum._replace(bounds=spectrum.bounds._replace(other=spectrum.bounds.other + errors))


# Decisions.


def _get_allowed_errors(spectrum: Spectrum, rtol: float) -> Array:
    variances = spectrum.variances
    return rtol * variances + RESOLUTION * np.sqrt(abs(variances)) * abs(variances[0]) ** 0.5


def count_accurate(spectrum: Spectrum, rtol: float) -> int:
    """How many leading eigenvalues meet the tolerance."""
    if spectrum.bounds is None:
        return spectrum.eigenvalues.shape[0]
    errors = spectrum.bounds.rounding + spectrum.bounds.other
    return int(np.argmin(np.append((errors <= _get_allowed_errors(spectrum, rtol))[:-1], False)))


def meets_tolerance(spectrum: Spectrum, rtol: float) -> bool:
    """Whether each eigenvalue, and the residual variance, is accurate or certainly null."""
    if spectrum.bounds is None:
        return True
    errors = spectrum.bounds.rounding + spectrum.bounds.other
    is_accurate = errors <= _get_allowed_errors(spectrum, rtol)
    is_accurate[:-1] = np.logical_and.accumulate(is_accurate[:-1])
    return bool(np.all(is_accurate | (spectrum.variances + errors <= spectrum.bounds.noise_floors)))


# The noise floor.


def _compute_floor_variances(statistics: ColumnStatistics) -> Array:
    variances = statistics.compute_noise_variances()
    if statistics.is_single_pass:
        floor = get_single_pass_floor(variances.shape[0])
        variances = variances + floor * statistics.compute_centered_variances()
    return variances


def _project_noise(noise_variances: Array, vectors: Array) -> Array:
    """Σ vⱼ²·rⱼ² and Σ |vⱼ|·rⱼ for each vector, for the columns' noise deviations r."""
    backend = get_backend(vectors)
    xp, weighted = backend.xp, abs(vectors) * backend.asarray(noise_variances**0.5)
    return xp.stack([xp.sum(weighted * weighted, axis=1), xp.sum(weighted, axis=1)])


def _compute_noise_floors(
    statistics: ColumnStatistics, values: Array, projections: Array, noise_trace: float
) -> Array:
    """The largest variance that rounding noise can have along each eigenvector, and in the rest.

    Along a fixed direction v it is Σ vⱼ²·rⱼ². The largest of m noise directions is (1 + √(m/n))²
    times that (Marchenko and Pastur), where m is at most the number of trailing directions, and
    about π/2 times the number of columns that v is spread over, (Σ |vⱼ|·rⱼ)² / Σ vⱼ²·rⱼ².
    """
    columns, variances, deviations = statistics.columns, projections[0], projections[1]
    n_trailing = columns.n_features - np.arange(values.shape[0])
    support_variances = np.minimum(1.7 * deviations**2, n_trailing * variances)
    floors = (np.sqrt(variances) + np.sqrt(support_variances / columns.n_rows)) ** 2
    residual = max(noise_trace - float(np.sum(variances)), 0.0) + _EIGH_ERROR * noise_trace
    residual *= (1 + columns.n_rows**-0.5) ** 2
    unresolvable = RESOLUTION**2 * (float(values[0]) if values.shape[0] else 0.0)
    n_others = columns.n_features - values.shape[0]
    return np.append(floors + unresolvable, residual + unresolvable * n_others)


def compute_noise_floors(statistics: ColumnStatistics, values: Array, vectors: Array) -> Array:
    variances = _compute_floor_variances(statistics)
    noise_trace = float(statistics.columns.backend.xp.sum(variances))
    projections = HOST.asarray(_project_noise(variances, vectors))
    return _compute_noise_floors(statistics, values, projections, noise_trace)


def is_probe_explained(statistics: ColumnStatistics, spectrum: Spectrum, probe: Array) -> bool:
    """Whether a probe lies in the span of the eigenvectors, up to its errors and theirs.

    If it does not, the data varies in directions that were taken for null. An eigenvector is
    tilted toward those by the noise, and by the errors of a single pass, over its eigenvalue.
    """
    columns, values, vectors = statistics.columns, spectrum.eigenvalues, spectrum.eigenvectors
    backend, xp = get_backend(vectors), columns.backend.xp
    probe = columns.apply_scale(backend.asarray(probe))
    scores = vectors @ probe[0, :]
    remainder = probe[0, :] - scores @ vectors
    remainder = remainder - (vectors @ remainder) @ vectors
    variances = statistics.compute_centered_variances()
    scores, remainder, errors, diagonal = HOST.import_arrays(
        scores, remainder, probe[1, :], project_column_variances(vectors, variances)
    )
    floor = float(xp.sum(statistics.compute_noise_variances()))
    tilts = np.sqrt((floor + RESOLUTION**2 * columns.n_features * values[:1]) / values)
    if statistics.is_single_pass:
        tilts += 2 * _EIGH_ERROR * np.sqrt(diagonal) * float(xp.sum(variances)) ** 0.5 / values
    explained = np.linalg.norm(errors) + np.linalg.norm(scores * tilts)
    return bool(np.linalg.norm(remainder) <= 10 * explained)

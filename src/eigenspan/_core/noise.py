"""The variance that rounding the stored values adds to the data."""

import functools
import math

from .._backends import Array, Backend, get_backend
from .._backends.kernels import Block
from .._dtypes import FLOAT_FORMATS, FloatFormat
from .._linalg.orthogonal import generate_start_vectors

_FLOAT32, _FLOAT64 = FLOAT_FORMATS["float32"], FLOAT_FORMATS["float64"]
# Rounding to a spacing s adds a variance of s²/12. Over log-uniform mantissas m in [1, 2), with
# s = ε·|x|/m, that is ε²·x²·E[1/m²]/12 = 0.045·ε²·x².
_ROUNDING_VARIANCE = 0.045
# Half precision is rounded once, from float32 arithmetic. The margin covers distributions whose
# mantissas are not log-uniform; real directions of embeddings have twice that variance or more.
_HALF_MARGIN = 1.4
# Float32 and float64 values carry the errors of the arithmetic that made them, in their own dtype:
# up to about 8 ε of their deviation, as in LayerNorm or a matrix product.
_ARITHMETIC_VARIANCE = 64
PROBE_ROWS = 32


def get_float_format(input_dtype: str) -> FloatFormat:
    """Integers are exact up to float64's rounding."""
    return FLOAT_FORMATS.get(input_dtype, _FLOAT64)


def get_max_relative_noise(input_dtype: str) -> float:
    """A bound on a column's noise variance, relative to its mean square."""
    epsilon = get_float_format(input_dtype).epsilon
    return epsilon**2 * (_HALF_MARGIN / 12 if epsilon > _FLOAT32.epsilon else _ARITHMETIC_VARIANCE)


def compute_noise_variances(mean: Array, variances: Array, input_dtype: str) -> Array:
    """For each column, the largest variance that rounding explains."""
    xp, (epsilon, min_spacing) = get_backend(mean).xp, get_float_format(input_dtype)
    # The spacing of the values around the mean. Only 7% of them lie above 1.5 deviations.
    magnitudes = abs(mean) + 1.5 * xp.sqrt(variances)
    spacings = epsilon * 2.0 ** xp.floor(xp.log2(magnitudes + 1e-300)) + min_spacing
    if epsilon <= _FLOAT32.epsilon:
        # A column that alternates between two adjacent values has a variance of s²/4.
        return spacings**2 / 4 + _ARITHMETIC_VARIANCE * epsilon**2 * variances
    averaged = _ROUNDING_VARIANCE * epsilon**2 * (mean**2 + variances) + min_spacing**2 / 12
    spans_a_binade = mean**2 < 25 * variances
    return _HALF_MARGIN * xp.where(spans_a_binade, averaged, spacings**2 / 12)


@functools.cache
def _get_coefficients(backend: Backend) -> Array:
    return generate_start_vectors(backend, 1, PROBE_ROWS // 2)


def compute_probe(backend: Backend, sample: Block, input_dtype: str) -> Array:
    """A random combination of differences of rows, above the rounding error of each entry: (2, d).

    It lies in the span of the centered data, up to that error. Each pair of rows is normalized, so
    it shows variation that a row of huge norm hides in a covariance. Probes of several sets of
    rows can be added.
    """
    values, weights, _ = sample
    n_pairs = min(values.shape[0], PROBE_ROWS) // 2
    span = slice(0, 2 * n_pairs * (step := values.shape[0] // max(1, 2 * n_pairs)), max(1, step))
    values, backend = backend.to_dense(values)[span, :], backend.float64_backend
    xp, rows = backend.xp, backend.asarray(values, "float64")
    first, second = rows[:n_pairs, :], rows[n_pairs:, :]
    squares = first * first + second * second
    coefficients = _get_coefficients(backend)[:, :n_pairs]
    coefficients = coefficients / (xp.sqrt(xp.sum(squares, axis=1)) + 1e-150)
    if weights is not None:
        is_kept = xp.sign(weights[span])
        coefficients = coefficients * (is_kept[:n_pairs] * is_kept[n_pairs:])
    errors = xp.sqrt((coefficients * coefficients) @ squares)
    errors = errors * math.sqrt(get_max_relative_noise(input_dtype))
    if input_dtype == "float64":  # Values that were converted from float32 have its errors.
        is_converted = xp.all(rows == backend.asarray(rows, "float32"))
        errors = xp.where(is_converted, errors * (_FLOAT32.epsilon / _FLOAT64.epsilon), errors)
    return xp.concat([coefficients @ (first - second), errors])

"""The weight, mean and scatter of rows: one pass to compute them, one formula to merge them."""

import functools
import math
import operator
import sys
from typing import Any, NamedTuple

from .._backends import Array, Backend, NonFiniteError, get_backend
from .._backends.kernels import BlockTransform, ProductKernel, Products
from .._dtypes import (
    FLOAT32_EXACT_DTYPES,
    FLOAT_FORMATS,
    HALF_DTYPES,
    SINGLE_DTYPES,
    promote_dtypes,
)
from . import noise, planner
from .source import BlockSource, PassConfig

_SAMPLE_ROWS = 256
_SAMPLE_ELEMENTS = 2**18
# Squared means in variances. Up to these, on average and in every column, subtracting the mean
# would gain less than two bits in most sums and five in any.
_MAX_MEAN_SQUARED_OFFSET = 1.5
_MAX_SQUARED_OFFSET = 32
# A shift further from the mean than this, as a square in variances, is replaced: it costs 8 bits.
_MAX_SQUARED_SHIFT_ERROR = 256
# Float32 squares are subnormal below 2⁻¹²⁶, which is one unit roundoff of 2⁻¹⁰².
RANGE_UNDERFLOW: dict[str, Any] = {"float32": 2.0**-102, "float64": 0.0}


class MomentState(NamedTuple):
    total_weight: float
    n_rows: int
    """Of nonzero weight, or fewer after `merge_row_counts`."""
    input_dtype: str
    shift: Array
    mean_residual: Array
    """The mean minus `shift`. Merging needs differences of means, which one float64 cannot hold."""
    squares: Array
    """The diagonal of the scatter."""
    scatter: Array | None
    """Σ w·(x − mean)(x − mean)ᵀ, unless only the diagonal was computed."""
    noise_sums: Array | None = None
    """The total weight times each column's noise variance, if `input_dtype` does not imply it."""
    probe: Array | None = None
    """From `noise.compute_probe`, for rows that cannot be read again."""

    @property
    def mean(self) -> Array:
        return self.shift + self.mean_residual

    def compute_noise_sums(self) -> Array:
        if self.noise_sums is not None:
            return self.noise_sums
        variances = abs(self.squares) / self.total_weight
        per_row = noise.compute_noise_variances(self.mean, variances, self.input_dtype)
        return self.total_weight * per_row

    def add_relative_noise(self, fraction: float) -> "MomentState":
        """With that fraction of each column's variance as further noise."""
        return self._replace(noise_sums=self.compute_noise_sums() + fraction * abs(self.squares))

    def move_to(self, vector_backend: Backend, matrix_backend: Backend) -> "MomentState":
        shift, residual, squares, noise_sums, probe = vector_backend.import_arrays(
            self.shift, self.mean_residual, self.squares, self.noise_sums, self.probe
        )
        (scatter,) = matrix_backend.import_arrays(self.scatter)
        return MomentState(*self[:3], shift, residual, squares, scatter, noise_sums, probe)


class MomentEstimate(NamedTuple):
    """Moments, with what their error bound needs."""

    moments: MomentState
    kernel: ProductKernel
    underflow: Array | float
    """Per column, the mean square below which the errors exceed the kernel's relative bound."""
    max_magnitudes: Array | None = None
    """Per column, of the shifted and weighted values, if the kernel reports them."""


def check_matrix_memory(backend: Backend, n_features: int, bytes_per_entry: int) -> None:
    """Raise MemoryError unless there is room for d × d matrices of that many bytes in all."""
    n_bytes = bytes_per_entry * n_features**2
    if n_bytes > planner.NEGLIGIBLE_BYTES and n_bytes > (
        limit := backend.float64_backend.get_memory_bytes()
    ):
        raise MemoryError(
            f"One pass over {n_features:,} columns needs {n_bytes / 1e9:,.1f} GB, and this device "
            f"has {limit / 1e9:,.1f} GB; {int((limit / bytes_per_entry) ** 0.5):,} columns would "
            "fit. Pass `fit` an array, memmap or store, which needs no d × d matrix."
        )


def merge_moments(first: MomentState, second: MomentState) -> MomentState:
    """The moments of both sets of rows, by Chan, Golub and LeVeque's pairwise update.

    The result is on the backends of `second`.
    """
    matrix_backend = get_backend(second.squares if second.scatter is None else second.scatter)
    first = first.move_to(get_backend(second.shift), matrix_backend)
    if second.total_weight > first.total_weight:  # Keep the shift that is nearer the joint mean.
        first, second = second, first
    total_weight = first.total_weight + second.total_weight
    fraction = second.total_weight / total_weight
    difference = (second.shift - first.shift) + (second.mean_residual - first.mean_residual)
    weighted = difference * math.sqrt(first.total_weight * fraction)
    scatter = None
    if first.scatter is not None:
        vector = matrix_backend.asarray(weighted)
        scatter = matrix_backend.add_outer(first.scatter + second.scatter, vector, vector)
    formats = {noise.get_float_format(each.input_dtype) for each in (first, second)}
    is_uniform = len(formats) == 1 and first.noise_sums is None and second.noise_sums is None
    probes = [each.probe for each in (first, second) if each.probe is not None]
    return MomentState(
        total_weight=total_weight,
        n_rows=merge_row_counts([first[:2], second[:2]], first.shift.shape[0]),
        input_dtype=promote_dtypes(first.input_dtype, second.input_dtype),
        shift=first.shift,
        mean_residual=first.mean_residual + difference * fraction,
        squares=first.squares + second.squares + weighted * weighted,
        scatter=scatter,
        noise_sums=None if is_uniform else first.compute_noise_sums() + second.compute_noise_sums(),
        probe=functools.reduce(operator.add, probes) if probes else None,
    )


def merge_row_counts(parts: list[tuple[float, int]], n_features: int) -> int:
    """From (total weight, n_rows) pairs: Kish's effective sample size, (Σw)² / Σw².

    Rows of negligible weight do not average out rounding noise, so they must not lower the noise
    floor. They do add to the rank, which is why up to n_features + 1 rows always count.
    """
    total_weight, n_rows = map(sum, zip(*parts, strict=True))
    effective = 1 / sum((weight / total_weight) ** 2 / count for weight, count in parts)
    return max(round(effective), min(n_rows, n_features + 1))


def scale_moments(moments: MomentState, factor: float) -> MomentState | None:
    """The moments with every row's weight times `factor`. None if the total weight underflows."""
    if (total_weight := moments.total_weight * factor) < sys.float_info.min:
        return None
    # Repeated forgetting can move the mean far from a shift that every merge would keep.
    mean = split_mean(moments.shift, moments.mean_residual)
    # The probe must decay below its own errors, 1e-15, before the variance of a forgotten
    # direction falls below the single-pass floor, 1e-13. Otherwise it contradicts a null there.
    factors = factor, factor, factor, min(factor, 1.0) ** 2
    sums = moments.squares, moments.scatter, moments.noise_sums, moments.probe
    scaled: Any = (None if a is None else a * f for a, f in zip(sums, factors, strict=True))
    return MomentState(total_weight, moments.n_rows, moments.input_dtype, *mean, *scaled)


def compute_moments(
    source: BlockSource,
    kernel: ProductKernel,
    *,
    diagonal: bool = False,
    force_shift: bool = False,
    with_probe: bool = False,
) -> MomentEstimate:
    """The moments of a source, from products about a shift near the mean, summed in float64.

    `force_shift` subtracts even a small mean, which pays where small eigenvalues are needed.
    """
    backend, (n_rows, n_features) = source.backend, source.shape
    if diagonal and source.diagonal_moments:
        return MomentEstimate(source.diagonal_moments, backend.kernels.products[-1], 0.0)
    if planner.is_small_product(source, kernel):
        return _compute_block_moments(source, kernel, diagonal, with_probe)
    n_sampled = max(8, min(_SAMPLE_ROWS, _SAMPLE_ELEMENTS // n_features, n_rows // 16))
    sample = source.sample_rows(n_sampled)
    probe = noise.compute_probe(backend, sample, source.schema.input_dtype) if with_probe else None
    float64_backend = backend.float64_backend
    rows = float64_backend.subtract(backend.to_dense(sample.values), None, "float64")
    mean, variances = _compute_mean(float64_backend, rows, sample.weights), None
    force_shift = force_shift and source.density is None and not kernel.uses_tensor_cores
    force_shift = force_shift or is_shift_free(source, kernel)
    if kernel.uses_tensor_cores or not force_shift:
        variances = _compute_mean(float64_backend, (rows - mean) ** 2, sample.weights)
    for _ in range(3):
        shift = choose_shift(source, kernel.dtype, mean, None if force_shift else variances)
        scale = None
        if variances is not None and not diagonal and needs_scale(source, kernel, shift):
            scale = choose_half_scale(source, variances + mean**2 if shift is None else variances)
        transform = BlockTransform(kernel.dtype, shift, scale)
        estimate = accumulate_about_shift(source, kernel, transform, diagonal, probe)
        moments = estimate.moments
        mean, variances = moments.mean, abs(moments.squares) / moments.total_weight
        # A shift in the kernel's dtype cannot be nearer to the mean than its spacing.
        spacings = 4 * FLOAT_FORMATS[kernel.dtype].epsilon * mean
        limits = _MAX_SQUARED_SHIFT_ERROR * variances + spacings**2
        if get_backend(mean).xp.all(moments.mean_residual**2 <= limits):
            break  # Otherwise the sample was not representative: repeat about the actual mean.
    return estimate


def _compute_block_moments(
    source: BlockSource, kernel: ProductKernel, diagonal: bool, with_probe: bool
) -> MomentEstimate:
    """The textbook formula, for data that is one small block."""
    dtype, input_dtype, total_weight = kernel.dtype, source.schema.input_dtype, source.weights.total
    backend, block = source.backend.for_dtype(dtype), source.sample_rows(source.shape[0])
    probe = noise.compute_probe(source.backend, block, input_dtype) if with_probe else None
    # Float64 has digits to spare for narrower values. Otherwise a row first removes any offset.
    has_spare_digits = (
        dtype == "float64" and input_dtype in FLOAT32_EXACT_DTYPES and block.weights is None
    )
    row = (
        None
        if has_spare_digits
        else backend.asarray(_get_heaviest_row(source.backend, *block[:2]), dtype)
    )
    rows = backend.subtract(backend.asarray(block.values), row, dtype)
    weights = None if block.weights is None else backend.asarray(block.weights, dtype)

    mean = backend.sum_columns(rows, weights) / total_weight
    rows = backend.subtract_inplace(rows, backend.asarray(mean, dtype))
    if weights is not None:
        rows *= (weights**0.5)[:, None]
    scatter = backend.sum_column_squares(rows) if diagonal else backend.compute_cross_products(rows)

    shift, mean_residual = (
        (mean, None)
        if row is None
        else split_mean(*backend.float64_backend.import_arrays(row, mean))
    )
    scatter = backend.float64_backend.asarray(scatter, "float64")
    moments, _ = _read_moments(source, scatter, shift, mean_residual, probe)
    return MomentEstimate(moments, kernel, RANGE_UNDERFLOW[dtype])


def split_mean(shift: Array, mean_residual: Array) -> tuple[Array, Array]:
    """The rounded sum and its rounding error. Unlike `shift`, neither can be a row of the data."""
    mean = shift + mean_residual
    return mean, (shift - mean) + mean_residual


def _get_heaviest_row(backend: Backend, rows: Array, weights: Array | None) -> Array:
    if weights is None:
        return rows[0, :]
    index = backend.float64_backend.xp.argmax(weights, keepdims=True)
    return backend.take_rows(rows, backend.asarray(index))[0, :]


def _compute_mean(backend: Backend, rows: Array, weights: Array | None) -> Array:
    """It is taken about one of the rows, so that a constant column's is exact."""
    row = _get_heaviest_row(backend, rows, weights)
    total_weight = rows.shape[0] if weights is None else backend.xp.sum(weights) + 1e-300
    return row + backend.sum_columns(rows - row, weights) / total_weight


def is_shift_free(source: BlockSource, kernel: ProductKernel) -> bool:
    """Whether subtracting a shift costs nothing, or less than deciding whether it is needed."""
    if source.density is not None:
        return False
    input_dtype = source.schema.input_dtype
    is_converted = input_dtype not in (HALF_DTYPES if kernel.uses_tensor_cores else (kernel.dtype,))
    # A CPU subtracts in a second sweep, which in float64 takes as long as the conversion.
    is_slow = kernel.dtype == "float64" and source.backend.tuning.is_synchronous
    return (is_converted and not is_slow) or source.weights.values is not None


def choose_shift(
    source: BlockSource, dtype: str, mean: Array, variances: Array | None
) -> Array | None:
    """What to subtract from each row, if anything is worth it. Without `variances`, the mean."""
    is_sparse = source.density is not None
    shift = mean if variances is None else select_large_means(mean, variances, is_sparse)
    if shift is None:
        return None
    if source.schema.input_dtype in FLOAT32_EXACT_DTYPES - SINGLE_DTYPES:
        shift = get_backend(shift).xp.round(shift)  # Products of small integers are exact.
    return source.backend.for_dtype(dtype).asarray(shift, dtype)


def select_large_means(mean: Array, variances: Array, is_sparse: bool) -> Array | None:
    """The mean, or None if leaving it in the data is known to cost few digits."""
    xp, squared_offsets = get_backend(mean).xp, mean * mean / (variances + 1e-300)
    is_large = squared_offsets > _MAX_SQUARED_OFFSET
    if is_sparse:
        # Only a nearly full column can have a large mean, so shifting those keeps a block sparse.
        return xp.where(is_large, mean, xp.zeros_like(mean)) if xp.any(is_large) else None
    is_small_on_average = xp.sum(squared_offsets) <= _MAX_MEAN_SQUARED_OFFSET * mean.shape[0]
    return mean if xp.any(is_large) | ~is_small_on_average else None


def needs_scale(source: BlockSource, kernel: ProductKernel, shift: Array | None) -> bool:
    """Half-precision data is multiplied as it is, unless it is shifted."""
    is_unchanged = shift is None and source.schema.input_dtype in HALF_DTYPES
    return kernel.uses_tensor_cores and not is_unchanged


def choose_half_scale(source: BlockSource, mean_squares: Array) -> Array:
    """Powers of two that bring the weighted columns near 4, which leaves room for outliers."""
    xp, weights = get_backend(mean_squares).xp, source.weights
    mean_squares = xp.where(mean_squares > 0, mean_squares, xp.mean(mean_squares) + 1e-60)
    exponents = xp.round(2 - xp.log2(mean_squares * (weights.total / weights.n_nonzero)) / 2)
    return source.backend.asarray(2.0**exponents, "float32")


def add_products(first: Products, second: Products) -> Products:
    """For the results of two workers. `first` may be overwritten."""
    cross_products, column_sums, max_magnitudes = first
    cross_products += second.cross_products
    if column_sums is not None:
        column_sums += second.column_sums
    if max_magnitudes is not None:
        max_magnitudes = get_backend(max_magnitudes).xp.maximum(max_magnitudes, second[2])
    return Products(cross_products, column_sums, max_magnitudes)


def accumulate_about_shift(
    source: BlockSource,
    kernel: ProductKernel,
    transform: BlockTransform,
    diagonal: bool,
    probe: Array | None,
) -> MomentEstimate:
    """One pass over the data."""
    n_features, (dtype, shift, scale) = source.shape[1], transform
    if diagonal:
        config = PassConfig(dtype, planner.get_streaming_block_length(n_features), 30)
    else:
        length = planner.get_product_block_length(n_features, dtype)
        config = PassConfig(dtype, length, 30 + n_features, state_bytes=12 * n_features**2)
    backend, total_weight = source.backend.for_dtype(dtype), source.weights.total
    accumulate = kernel.accumulate_squares if diagonal else kernel.accumulate_moments
    scatter, column_sums, max_magnitudes = source.reduce_blocks(
        lambda blocks: accumulate(backend, blocks, transform),
        add_products,
        config._replace(is_fused=kernel.is_fused),
    )
    assert column_sums is not None
    backend = backend.float64_backend
    if scale is not None:
        scale = backend.asarray(scale, "float64")
        column_sums = column_sums / scale
        scatter /= scale
        scatter /= scale[:, None]

    # The scatter about the mean is the scatter about the shift less (Σ y)(Σ y)ᵀ / n.
    sums = column_sums / math.sqrt(total_weight)
    scatter = scatter - sums * sums if diagonal else backend.add_outer(scatter, -sums, sums)
    moments, (scale, max_magnitudes) = _read_moments(
        source, scatter, shift, column_sums / total_weight, probe, scale, max_magnitudes
    )
    underflow = RANGE_UNDERFLOW[dtype]
    if scale is not None:
        underflow = underflow + kernel.underflow / (scale * scale)
        if max_magnitudes is not None:  # A column that equals its shift has no error.
            max_magnitudes = max_magnitudes / scale
            underflow = underflow * (max_magnitudes > 0)
    return MomentEstimate(moments, kernel, underflow, max_magnitudes)


def _read_moments(
    source: BlockSource, scatter: Array, *vectors: Array | None
) -> tuple[MomentState, list[Any]]:
    """`vectors` are the shift, mean residual, probe and any others. All move in one read."""
    backend, n_features = source.backend, source.shape[1]
    target, is_diagonal = backend.for_vector(n_features), scatter.ndim == 1
    moves_scatter = is_diagonal or backend.for_matrix(n_features) is target
    moved, shift, mean_residual, probe, *others = target.import_arrays(
        scatter if moves_scatter else get_backend(scatter).xp.linalg.diagonal(scatter), *vectors
    )
    squares = moved if moved.ndim == 1 else target.copy_diagonal(moved)
    if not target.compute_magnitude_bound(squares) < math.inf:
        raise NonFiniteError
    (_, total_weight, n_rows), zeros = source.weights, squares - squares
    moments = MomentState(
        total_weight,
        n_rows,
        source.schema.input_dtype,
        zeros if shift is None else shift,
        zeros if mean_residual is None else mean_residual,
        squares,
        None if is_diagonal else moved if moves_scatter else scatter,
        None,
        probe,
    )
    return moments, others

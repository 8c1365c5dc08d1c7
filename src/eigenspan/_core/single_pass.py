"""The moments of rows that cannot be read again, so that their precision cannot be raised later."""

from .._backends import HOST, Array, NonFiniteError
from .._backends.kernels import BlockTransform, ProductKernel
from .._dtypes import SINGLE_DTYPES
from . import noise, planner
from .moments import MomentState, accumulate_about_shift, compute_moments
from .source import BlockSource

# The variance that rounding to fixed point may add, as a fraction of a column's noise floor.
_MAX_NOISE_FRACTION = 1e-4
_SAMPLE_ROWS = 128
# Relative to a product that is too small to plan: a smaller one does not pay for a second read.
_MIN_OPERATIONS = 4

np = HOST.xp


def compute_final_moments(source: BlockSource) -> MomentState:
    """In float64, or from exact products of the rows in fixed point (Ozaki et al., 2012)."""
    table, size = source.backend.kernels, source.shape[1]
    kernels = [k for k in table.fixed_point_products if not k.explain_unsupported(size, False)]
    is_suitable = source.schema.input_dtype in SINGLE_DTYPES and not source.read_cost
    if kernels and is_suitable and planner.count_operations(source) >= _MIN_OPERATIONS:
        moments = source.backend.run_in_full_precision(_compute_in_fixed_point, source, kernels)
        if moments is not None:
            return moments
    return compute_moments(source, table.products[-1], with_probe=True).moments


def _compute_in_fixed_point(
    source: BlockSource, kernels: list[ProductKernel]
) -> MomentState | None:
    """None if no kernel has enough bits for every column's range."""
    plain_kernel = source.backend.kernels.get_plain_product("float32")
    try:
        moments, _, _, magnitudes = compute_moments(
            source, plain_kernel, diagonal=True, force_shift=True, with_probe=True
        )
    except NonFiniteError:
        return None
    if magnitudes is None:  # The backend has fallen back to other kernels.
        return None
    shift, squares, magnitudes, typical = HOST.import_arrays(
        moments.shift, moments.squares, magnitudes, _estimate_typical_deviations(source)
    )
    variances = np.fmin(abs(squares) / moments.total_weight, typical**2)
    floors = noise.compute_noise_variances(0 * variances, variances, moments.input_dtype)
    # Rounding to a step s adds s²/12 to each weighted row.
    max_steps = np.sqrt(12 * _MAX_NOISE_FRACTION * floors * moments.total_weight / moments.n_rows)
    is_varying = magnitudes > 0
    ranges = np.where(is_varying, 2 ** np.ceil(np.log2(magnitudes)), 1.0)
    for kernel in kernels:
        steps = ranges * 2.0**-kernel.fixed_point_bits
        if np.all((steps <= max_steps) | ~is_varying):
            # With the shift on the grid, only values that are small beside the range are rounded.
            is_rounded = is_varying & (source.weights.values is None)
            shift = np.where(is_rounded, np.round(shift / steps) * steps, shift)
            transform = BlockTransform("float64", *source.backend.import_arrays(shift, 1 / steps))
            return accumulate_about_shift(source, kernel, transform, False, moments.probe).moments
    return None


def _estimate_typical_deviations(source: BlockSource) -> Array:
    """From the geometric mean of differences, which huge rows hardly raise. NaN if all are 0."""
    backend = source.backend
    xp, rows = backend.xp, backend.asarray(source.sample_rows(_SAMPLE_ROWS).values, "float64")
    differences = abs(rows[1:, :] - rows[:-1, :])
    is_nonzero = xp.sign(differences)
    mean_logs = xp.sum(xp.log(differences + (1 - is_nonzero)), axis=0) / xp.sum(is_nonzero, axis=0)
    return 2 * xp.exp(mean_logs)  # 1.5 deviations of a Gaussian, give or take a tenth.

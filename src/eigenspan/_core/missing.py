"""Which cells of the data count, and the means of those that were observed."""

import math
from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple

from .._backends import HOST, Array, Backend, get_backend
from .._backends.kernels import Block, BlockTransform, transform_block
from .._dtypes import FLOAT32_EXACT_DTYPES, get_dtype_name, get_output_dtype, round_to_dtype
from . import planner
from .moments import MomentState
from .source import BlockSource, PassConfig

# The observed weight is a difference of two sums. Below this fraction of them, it is rounding.
_MIN_OBSERVED_FRACTION = 1e-12

np = HOST.xp


class CellPolicy(NamedTuple):
    missing: str = "raise"
    """One of "raise", "mean" and "iterative"."""
    marker: float | None = None
    """A value that means missing, as NaN always does."""
    is_kept: Array | None = None
    """On the host, whether each column's feature weight is positive. None if all are."""

    @property
    def is_default(self) -> bool:
        return self.missing == "raise" and self.marker is None and self.is_kept is None

    def for_imputation(self) -> "CellPolicy":
        """Fills every column, and by regression unless the model was fitted with means."""
        return CellPolicy("mean" if self.missing == "mean" else "iterative", self.marker)

    def check_unchanged(self, later: "CellPolicy | None") -> None:
        if (
            later is None
            or self[:2] != later[:2]
            or not np.array_equal(self.is_kept, later.is_kept)
        ):
            raise ValueError(
                "partial_fit cannot continue: missing, missing_values or the zeros of "
                "feature_weight have changed since the earlier rows. Restore them, or call fit."
            )

    def get_kept_indices(self, n_features: int) -> Array:
        return np.arange(n_features) if self.is_kept is None else np.nonzero(self.is_kept)[0]

    def get_marker(self, input_dtype: str, is_sparse: bool = False) -> float | None:
        """As data of that dtype stores it."""
        if is_sparse and self.marker == 0:
            raise ValueError(
                "missing_values=0 would make every implicit zero of a sparse matrix missing. Store "
                "NaN in the missing cells, or pass X.toarray()."
            )
        return None if self.marker is None else round_to_dtype(self.marker, input_dtype)

    def expose_invalid_cells(self, backend: Backend, block: Array, input_dtype: str) -> Array:
        """A float64 block of rows that is finite in exactly the cells that this policy allows."""
        values = backend.subtract(block, None, "float64")
        if self.is_default:
            return values
        fill = backend.full(block.shape[1:], math.nan if self.missing == "raise" else 0.0)
        values = backend.fill_missing(values, self.get_marker(input_dtype), fill)
        if self.is_kept is None:
            return values
        return backend.zero_masked_columns(values, backend.asarray(self.is_kept))


DEFAULT_POLICY = CellPolicy()


class ObservedMeans(NamedTuple):
    """Float64 vectors with one entry per column."""

    weights: Array
    """The total weight of the observed cells."""
    missing_weights: Array
    means: Array
    """0 where no cell was observed."""
    squares: Array | None = None
    """The weighted sums of squared deviations from `means`, if they were computed."""

    def select(self, indices: Array) -> "ObservedMeans":
        return ObservedMeans._make(None if each is None else each[indices] for each in self)

    def merge(self, other: "ObservedMeans") -> "ObservedMeans":
        weights, squares = self.weights + other.weights, None
        with get_backend(weights).device_context():
            fractions, differences = other.weights / (weights + 1e-300), other.means - self.means
            if self.squares is not None and other.squares is not None:
                squares = self.squares + other.squares + differences**2 * self.weights * fractions
            means = self.means + differences * fractions
        return ObservedMeans(weights, self.missing_weights + other.missing_weights, means, squares)

    def validate(self, policy: CellPolicy) -> "ObservedMeans | None":
        """On the host, and with finite means. None if a kept column has an invalid cell."""
        weights, missing_weights, means, squares = HOST.import_arrays(*self)
        is_finite = np.isfinite(means if squares is None else means + squares)
        is_valid = is_finite & ((missing_weights == 0) | (policy.missing != "raise"))
        if not np.all(is_valid[policy.get_kept_indices(means.shape[0])]):
            return None
        squares = None if squares is None else np.where(is_finite, squares, 0.0)
        return ObservedMeans(weights, missing_weights, np.where(is_finite, means, 0.0), squares)

    def compute_filled_moments(self, source: BlockSource) -> MomentState | None:
        """The diagonal moments of the source with `means`, in its dtype, in the missing cells."""
        input_dtype, (_, total_weight, n_rows) = source.schema.input_dtype, source.weights
        if self.squares is None:
            return None
        errors = HOST.asarray(self.means, get_output_dtype(input_dtype)) - self.means
        residual = errors * self.missing_weights / total_weight
        shift, residual, squares = source.backend.for_vector(source.shape[1]).import_arrays(
            self.means, residual, self.squares + errors * residual * self.weights
        )
        return MomentState(total_weight, n_rows, input_dtype, shift, residual, squares, None)


def observe_block(
    backend: Backend, block: Block, input_dtype: str, marker: float | None, with_squares: bool
) -> ObservedMeans:
    backend, weights, squares = backend.for_dtype("float64"), block.weights, None
    values = backend.asarray(block.values) if backend.has_dense_blocks else block.values
    is_bytes = get_dtype_name(values) in ("int8", "uint8") and marker in range(-128, 256)
    if is_bytes and weights is None and backend is HOST:
        return _observe_bytes(values, marker)
    xp, total = backend.xp, values.shape[0] if weights is None else backend.xp.sum(weights)
    sums, missing_weights = backend.sum_observed(values, marker, weights)
    observed = total - missing_weights
    observed = observed * xp.astype(observed > _MIN_OBSERVED_FRACTION * total, xp.float64)
    divisors = xp.where(observed > 0, observed, xp.full_like(observed, math.inf))
    means = sums / divisors
    # A constant column's mean must be exact. Float64 has digits to spare for narrower values.
    if with_squares or input_dtype not in FLOAT32_EXACT_DTYPES or weights is not None:
        shift = backend.restrict_shift(values, means)
        fill = xp.zeros_like(means) if shift is None else shift
        filled = block._replace(values=backend.fill_missing(values, marker, fill))
        rows, sqrt_weights = transform_block(backend, filled, BlockTransform("float64", shift))
        sums = backend.sum_columns(rows, sqrt_weights)
        means = fill + sums / divisors
        if with_squares:
            squares = abs(backend.sum_column_squares(rows) - sums * sums / divisors)
    return ObservedMeans(observed, missing_weights, means, squares)


def _observe_bytes(values: Array, marker: Any) -> ObservedMeans:
    """The host's float32 sums of bytes are exact, so the marker's part can be subtracted."""
    rows = HOST.asarray(values, "float32")
    is_missing = HOST.asarray(values == int(marker), "float32")
    n_missing, sums, squares = HOST.import_arrays(
        HOST.sum_columns(is_missing), HOST.sum_columns(rows), HOST.sum_column_squares(rows)
    )
    counts, sums = values.shape[0] - n_missing, sums - marker * n_missing
    squares, divisors = counts * (squares - marker**2 * n_missing) - sums**2, np.maximum(counts, 1)
    return ObservedMeans(counts, n_missing, sums / divisors, abs(squares) / divisors)


def compute_observed_means(
    source: BlockSource, marker: float | None, with_squares: bool
) -> ObservedMeans:
    """One pass, along the longer axis of dense data."""
    backend, input_dtype, shape = source.backend, source.schema.input_dtype, source.shape
    axis = int(shape[1] > shape[0] and source.density is None)
    merge = concatenate_observed if axis else ObservedMeans.merge

    def work(blocks: Iterator[Block]) -> ObservedMeans:
        parts = (observe_block(backend, each, input_dtype, marker, with_squares) for each in blocks)
        return concatenate_observed(*parts) if axis else reduce(merge, parts)

    config = PassConfig("float64", planner.get_streaming_block_length(shape[1 - axis]), 40)
    with backend.device_context():
        return source.reduce_blocks(work, merge, config._replace(axis=axis))


def concatenate_observed(*parts: ObservedMeans) -> ObservedMeans:
    """Those of adjacent columns."""
    xp, fields = get_backend(parts[0].means).xp, zip(*parts, strict=True)
    return ObservedMeans._make(
        None if any(part is None for part in each) else xp.concat(each) for each in fields
    )

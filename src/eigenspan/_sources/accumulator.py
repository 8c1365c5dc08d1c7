"""The moments of rows that arrive batch by batch."""

import threading
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .._backends import HOST, Array, Backend, NonFiniteError, get_backend
from .._core.moments import MomentState, check_matrix_memory, merge_moments
from .._core.selection import check_total_weight
from .._core.single_pass import compute_final_moments
from .._core.solvers.covariance import EQUILIBRATED_BYTES_PER_ENTRY
from .._core.source import Schema, Weights
from .._dtypes import HALF_DTYPES, get_output_dtype, promote_dtypes
from .base import Consumer, GetRowFunction
from .dense import DenseSource
from .validation import check_columns

# The sums so far, those of a block, their merge, and a product on its way into them.
_BYTES_PER_ENTRY = 32
_MAX_BUFFERED_BATCHES = 1024
# Selecting rows copies them, so a larger batch keeps its masked rows.
_MAX_SELECTED_ELEMENTS = 2**24
# Sums of squares about zero up to this size can be merged without overflowing float64.
_MAX_SQUARES = 1e295
# Values and weights below this cannot reach that, so their rows can be buffered.
_MAX_BUFFERED_MAGNITUDE = 1e90


class _BatchFormat(NamedTuple):
    """Batches of one format can be concatenated."""

    input_dtype: str
    storage_backend: Backend
    backend: Backend
    is_sparse: bool


class BatchBuffer(NamedTuple):
    """Validated copies of small batches."""

    format: _BatchFormat
    values: tuple[Any, ...] = ()
    weights: tuple[Weights, ...] = ()
    fill_ratio: float = 0.0

    def concatenate(self) -> DenseSource:
        input_dtype, storage_backend, backend, is_sparse = self.format
        schema = Schema(self.values[0].shape[1], input_dtype, storage_backend)
        float64_backend, parts, weights = backend.float64_backend, self.weights, None
        if any(each.values is not None for each in parts):
            weights = float64_backend.xp.concat(
                [float64_backend.full((n,), 1.0) if w is None else w for w, _, n in parts]
            )
        totals = Weights(weights, sum(each.total for each in parts), sum(each[2] for each in parts))
        if not is_sparse:
            values = self.values[0] if len(parts) == 1 else storage_backend.xp.concat(self.values)
            return DenseSource(values, schema, totals, backend)
        from scipy.sparse import vstack

        from .sparse import SparseSource

        return SparseSource(vstack(self.values, format="csr"), schema, totals)


class MomentAccumulator(NamedTuple):
    """Immutable, so that a failed or interrupted step loses nothing. It is also a `Source`."""

    schema: Schema | None = None
    moments: MomentState | None = None
    buffer: BatchBuffer | None = None
    encoding: Any = None
    """A `StreamEncoder`'s `Encoding`, if `moments` and `buffer` are of the rows that it encoded."""

    @property
    def total_weight(self) -> float:
        buffered = () if self.buffer is None else self.buffer.weights
        return sum(each.total for each in buffered) + (self.moments or (0.0,))[0]

    def flush(self) -> "MomentAccumulator":
        """The same rows, all in `moments`."""
        if self.buffer is None:
            return self
        with self.buffer.format.backend.device_context():
            moments = _compute_batch_moments(self.buffer.concatenate())
        return self._replace(buffer=None)._add_moments(moments)

    def require_moments(self, needs_variance: bool = True) -> MomentState:
        moments = self.flush().moments
        if moments is None:
            raise ValueError(
                "Cannot compute moments with n_samples=0: X is empty, X is an exhausted iterator, "
                "or every sample_weight is zero."
            )
        if needs_variance:
            check_total_weight(moments.total_weight)
        return moments

    def add_batch(self, batch: DenseSource, consumer: Consumer) -> "MomentAccumulator":
        result = self._extend_schema(batch.schema, consumer, batch.backend)
        if batch.weights.total == 0:
            return result
        with batch.backend.device_context():
            if consumer.encoder is not None:
                return consumer.encoder.add_batch(result, batch, consumer)
            try:
                return result._add_rows(_select_weighted_rows(batch))
            except NonFiniteError:
                batch.raise_non_finite_error()

    def add_to(self, accumulator: "MomentAccumulator", consumer: Consumer) -> "MomentAccumulator":
        if self.schema is None:
            return accumulator
        added = self.flush()
        backend = HOST if added.moments is None else get_backend(added.moments.scatter)
        result = accumulator._extend_schema(self.schema, consumer, backend)
        if consumer.encoder is not None:
            result, added = consumer.encoder.align(result, added)
        return result if added.moments is None else result.flush()._add_moments(added.moments)

    def get_block_source(self, is_required: bool = False, policy: Any = None) -> None:
        return None

    def check_has_rows(self, method: str) -> NoReturn:
        raise TypeError(f"{method} needs rows, which Moments do not keep. Pass them to fit only.")

    def map_rows(self, get_function: GetRowFunction) -> NoReturn:
        self.check_has_rows("transform")

    def _extend_schema(
        self, added: Schema, consumer: Consumer, backend: Backend
    ) -> "MomentAccumulator":
        schema = self.schema
        if schema is not None:
            check_columns(added, schema, consumer.name)
        if consumer.check_schema is not None:
            consumer.check_schema(added)
        if added.n_features < (consumer.n_components or 0):
            raise ValueError(
                f"n_components={consumer.n_components} must be between 0 and "
                f"n_features={added.n_features}. Lower n_components."
            )
        if schema is None or (self.moments is None and self.buffer is None):
            count = consumer.n_components
            needs_trailing = count is None or 8 * count > added.n_features
            n_bytes = EQUILIBRATED_BYTES_PER_ENTRY if needs_trailing else _BYTES_PER_ENTRY
            if consumer.encoder is None:  # Otherwise the encoded rows are checked.
                check_matrix_memory(backend, added.n_features, n_bytes)
            schema = (
                added
                if schema is None
                else schema._replace(input_dtype=added.input_dtype, output_backend=None)
            )
        if schema == added:
            return self if schema is self.schema else self._replace(schema=schema)
        named = schema if schema.feature_names is not None else added
        dtype = promote_dtypes(schema.input_dtype, added.input_dtype)
        backend_or_none = schema.output_backend or added.output_backend
        return self._replace(schema=Schema(schema.n_features, dtype, backend_or_none, *named[3:]))

    def _add_moments(self, moments: MomentState) -> "MomentAccumulator":
        """The sums move to the backend of the new rows, since the next ones will arrive there."""
        if self.moments is not None:
            with get_backend(moments.scatter).device_context():
                moments = merge_moments(self.moments, moments)
        return MomentAccumulator(self.schema, moments, self.buffer, self.encoding)

    def _add_rows(self, batch: DenseSource) -> "MomentAccumulator":
        fill_ratio = _get_fill_ratio(batch)
        values = _copy_validated(batch) if fill_ratio < 0.5 else None
        if values is None:
            return self._add_moments(_compute_batch_moments(batch))
        weights, backend = batch.weights, batch.backend
        if weights.values is not None:
            weights = weights._replace(values=backend.float64_backend.copy(weights.values))
        is_sparse = batch.density is not None
        batch_format = _BatchFormat(
            batch.schema.input_dtype, get_backend(values), backend, is_sparse
        )
        result, buffer = self, self.buffer
        if buffer is None or buffer.format != batch_format:
            result, buffer = self.flush(), BatchBuffer(batch_format)
        fill_ratio += buffer.fill_ratio
        buffer = BatchBuffer(
            batch_format, (*buffer.values, values), (*buffer.weights, weights), fill_ratio
        )
        result = MomentAccumulator(result.schema, result.moments, buffer)
        return result.flush() if fill_ratio >= 1 else result


class SharedAccumulator:
    """An accumulator that threads update. It is the base of `Moments`."""

    def __init__(self) -> None:
        self._accumulator = MomentAccumulator()
        self._lock = threading.RLock()

    def _get_snapshot(self) -> MomentAccumulator:
        with self._lock:
            self._accumulator = self._accumulator.flush()
            return self._accumulator


def _select_weighted_rows(batch: DenseSource) -> DenseSource:
    """Without the rows of weight 0, if selecting the others costs less than multiplying zeros."""
    (weights, total, n_nonzero), (n_rows, n_features) = batch.weights, batch.shape
    is_cheap = batch.backend is HOST and type(batch.data) is np.ndarray
    if (
        weights is None
        or n_nonzero == n_rows
        or not is_cheap
        or n_rows * n_features > _MAX_SELECTED_ELEMENTS
    ):
        return batch
    keep = weights > 0
    kept = Weights(None if np.all(weights[keep] == 1) else weights[keep], total, n_nonzero)
    return DenseSource(batch.data[keep], batch.schema, kept, HOST)


def _get_fill_ratio(batch: DenseSource) -> float:
    n_rows, n_features = batch.shape
    tuning = batch.output_backend.compute_backend.tuning
    n_elements, min_rows = tuning.buffer_elements, tuning.min_buffer_rows
    if batch.density is None:
        ratio = n_rows / max(min_rows, n_elements // n_features)
    else:  # A sparse product is cheap, so it takes many more rows to pay for the d × d sums.
        capacity = max(n_elements, min(n_features, min_rows) * n_features // 4)
        ratio = n_rows * (1 + batch.density * n_features) / capacity
    return max(ratio, 1 / _MAX_BUFFERED_BATCHES)


def _copy_validated(batch: DenseSource) -> Any:
    """A copy of the rows, since callers reuse their arrays. None if they must be summed at once."""
    input_dtype, (weights, total, n_nonzero) = batch.schema.input_dtype, batch.weights
    backend, dtype = HOST if batch.is_uploaded else batch.backend, get_output_dtype(input_dtype)
    if total > _MAX_BUFFERED_MAGNITUDE or batch.backend.for_dtype(dtype) is not batch.backend:
        return None
    if batch.density is not None:
        values = batch.read_block(slice(0, batch.shape[0])).astype(dtype, copy=True)
    else:
        original = batch.read_block(slice(0, batch.shape[0]))
        values = backend.asarray(
            original, None if backend.is_cuda and input_dtype in HALF_DTYPES else dtype
        )
        if weights is not None and n_nonzero < batch.shape[0]:
            values = backend.zero_masked_rows(values, backend.asarray(weights > 0))
        else:
            values = backend.copy(values)
    magnitude = float(backend.compute_magnitude_bound(values))
    return values if magnitude < _MAX_BUFFERED_MAGNITUDE else None


def _compute_batch_moments(batch: DenseSource) -> MomentState:
    moments = compute_final_moments(batch)
    if not can_merge(moments):
        raise NonFiniteError
    return moments


def can_merge(moments: MomentState) -> bool:
    mean: Array = moments.mean
    squares = moments.squares + max(1.0, moments.total_weight) * mean * mean
    return bool(get_backend(squares).xp.all(squares < _MAX_SQUARES))

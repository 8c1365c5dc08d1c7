"""The moments of a stream that has dropped columns or missing cells.

The means that fill the cells are known only at the end. So the moments are those of encoded rows:
the kept columns, filled with provisional values, and then a 0/1 indicator for each of them that has
had a missing cell. Changing the provisional values is a linear map of such rows, and so of their
moments.
"""

from typing import Any, NamedTuple

from .._backends import HOST, Array, get_backend
from .._backends.kernels import Block
from .._core import planner
from .._core.missing import CellPolicy, ObservedMeans, observe_block
from .._core.moments import MomentState, split_mean
from .._core.source import PassConfig, Schema, Weights
from .._dtypes import get_output_dtype
from .accumulator import MomentAccumulator
from .base import Consumer
from .dense import DenseSource
from .prepared import get_marker

np = HOST.xp


class Encoding(NamedTuple):
    """How an accumulator's rows were encoded. The vectors span all columns, on the host."""

    observed: ObservedMeans
    fills: Array
    fill_weights: Array
    """The observed weights when `fills` were chosen."""

    @classmethod
    def from_means(cls, observed: ObservedMeans) -> "Encoding":
        return cls(observed, observed.means, observed.weights)


class StreamEncoder(NamedTuple):
    policy: CellPolicy

    def get_columns(self, encoding: Encoding) -> tuple[Any, Any]:
        """The indices of the kept columns, and the positions of those that have an indicator."""
        kept = self.policy.get_kept_indices(encoding.fills.shape[0])
        return kept, np.nonzero(encoding.observed.missing_weights[kept])[0]

    def add_batch(
        self, accumulator: MomentAccumulator, batch: DenseSource, consumer: Consumer
    ) -> MomentAccumulator:
        marker, n_features = get_marker(batch, self.policy), batch.shape[1]
        length = 4 * planner.get_product_block_length(n_features, "float64")
        config = PassConfig("float64", length, 0, state_bytes=min(2**24, 2**12 * n_features))
        for block in batch.iterate_blocks(config):
            observed = observe_block(batch.backend, block, batch.schema.input_dtype, marker, False)
            observed = observed.validate(self.policy) or batch.raise_non_finite_error(
                policy=self.policy
            )
            accumulator = self._update(accumulator, observed, batch.schema.input_dtype)
            assert accumulator.encoding is not None
            encoded = self._encode(batch, block, accumulator.encoding, marker)
            inner = accumulator._replace(schema=None, encoding=None)
            inner = inner.add_batch(encoded, Consumer(*consumer[:2]))
            accumulator = accumulator._replace(moments=inner.moments, buffer=inner.buffer)
        return accumulator

    def _update(
        self, accumulator: MomentAccumulator, added: ObservedMeans, input_dtype: str
    ) -> MomentAccumulator:
        """With an encoding that suits the added rows.

        New fills are chosen whenever a column's observed weight has doubled. They then stay within
        a deviation of its mean, and small batches can still be buffered in between.
        """
        old = accumulator.encoding
        observed = added if old is None else old.observed.merge(added)
        dtype = get_output_dtype(input_dtype)
        if old is not None:
            kept, indicated = self.get_columns(new := old._replace(observed=observed))
            is_stale = (observed.weights > 2 * old.fill_weights) | (
                HOST.asarray(old.fills, dtype) != old.fills
            )
            if (
                len(indicated) == len(self.get_columns(old)[1])
                and not is_stale[kept[indicated]].any()
            ):
                return accumulator._replace(encoding=new)
        fills = HOST.asarray(HOST.asarray(observed.means, dtype), "float64")
        return self._convert(accumulator, Encoding(observed, fills, observed.weights))

    def _encode(
        self, batch: DenseSource, block: Block, encoding: Encoding, marker: float | None
    ) -> DenseSource:
        (kept, indicated), (values, weights, _) = self.get_columns(encoding), block
        backend, dtype = batch.backend, batch.schema.input_dtype
        if self.policy.is_kept is not None:
            values = backend.take_columns(values, backend.asarray(kept))
        if len(indicated):
            backend = backend.for_dtype(dtype := get_output_dtype(dtype))
            values = backend.subtract(values, None, dtype)
            indicators = backend.take_columns(values, backend.asarray(indicated))
            indicators = backend.subtract(backend.find_missing(indicators, marker), None, dtype)
            fills = backend.asarray(encoding.fills[kept], dtype)
            values = backend.concat_columns(backend.fill_missing(values, marker, fills), indicators)
        totals = Weights(None, float(values.shape[0]), values.shape[0])
        if weights is not None:
            on_host = HOST.asarray(weights)
            totals = Weights(weights, float(np.sum(on_host)), int(np.count_nonzero(on_host)))
        schema = Schema(values.shape[1], dtype, get_backend(values))
        if batch.density is None:
            return DenseSource(values, schema, totals, backend)
        from .sparse import SparseSource

        return SparseSource(values, schema, totals)

    def encode_complete(self, accumulator: MomentAccumulator) -> MomentAccumulator:
        """An accumulator of plain rows, as if it had been encoded. Any other stays as it is."""
        if accumulator.encoding is not None or (moments := accumulator.flush().moments) is None:
            return accumulator
        means = HOST.asarray(moments.mean)
        zeros = np.zeros(means.shape)
        encoding = Encoding.from_means(ObservedMeans(zeros + moments.total_weight, zeros, means))
        kept = self.get_columns(encoding)[0]
        moments = _map_columns(moments, kept, np.ones(len(kept)), kept, np.zeros(len(kept)))
        return MomentAccumulator(accumulator.schema, moments, None, encoding)

    def align(
        self, first: MomentAccumulator, second: MomentAccumulator
    ) -> tuple[MomentAccumulator, MomentAccumulator]:
        """Both in the encoding of their union, so that their moments can be merged."""
        if second.encoding is None and self.policy.marker is not None and second.moments:
            raise ValueError(
                f"missing_values={self.policy.marker:g} cannot apply to Moments, which have summed "
                "those cells as numbers. Pass the rows or their batches instead."
            )
        first, second = self.encode_complete(first), self.encode_complete(second)
        if first.encoding is None or second.encoding is None:
            return first._replace(encoding=first.encoding or second.encoding), second
        encoding = Encoding.from_means(first.encoding.observed.merge(second.encoding.observed))
        return self._convert(first, encoding), self._convert(second, encoding)

    def decode(self, accumulator: MomentAccumulator) -> tuple[MomentState, ObservedMeans]:
        """The moments of the kept columns, filled with their observed means."""
        moments, old = accumulator.require_moments(), accumulator.encoding
        assert old is not None
        observed = old.observed._replace(missing_weights=0 * old.observed.missing_weights)
        with get_backend(moments.scatter).device_context():
            return self._convert_moments(moments, old, Encoding.from_means(observed)), old.observed

    def _convert(self, accumulator: MomentAccumulator, new: Encoding) -> MomentAccumulator:
        moments, old = accumulator.flush().moments, accumulator.encoding
        if moments is not None and old is not None:
            with get_backend(moments.scatter).device_context():
                moments = self._convert_moments(moments, old, new)
        return MomentAccumulator(accumulator.schema, moments, None, new)

    def _convert_moments(self, moments: MomentState, old: Encoding, new: Encoding) -> MomentState:
        (kept, old_indicated), new_indicated = self.get_columns(old), self.get_columns(new)[1]
        if not len(old_indicated) and not len(new_indicated):
            return moments
        indicators = np.zeros(len(kept), np.int64)  # Their old positions; 0 where there is none.
        indicators[old_indicated] = len(kept) + np.arange(len(old_indicated))
        changes = (new.fills - old.fills)[kept] * (indicators > 0)
        return _map_columns(
            moments,
            np.concat([np.arange(len(kept)), indicators[new_indicated]]),
            np.concat([np.ones(len(kept)), indicators[new_indicated] > 0]),
            np.concat([indicators, 0 * new_indicated]),
            np.concat([changes, 0.0 * new_indicated]),
        )


def _map_columns(
    moments: MomentState, indices: Any, mask: Any, added_indices: Any, added_factors: Any
) -> MomentState:
    """The moments of the rows `x[indices] * mask + x[added_indices] * added_factors`."""

    def take(array: Array, positions: Any = indices, factors: Any = mask) -> Array:
        backend = get_backend(array)
        columns = backend.xp.take(array, backend.asarray(positions), axis=array.ndim - 1)
        columns *= backend.asarray(factors)
        return columns

    def apply(array: Array) -> Array:
        result = take(array)
        if added_factors.any():
            result += take(array, added_indices, added_factors)
        return result

    assert moments.scatter is not None
    backend, probe, noise_sums = get_backend(moments.shift), moments.probe, moments.noise_sums
    scatter = apply(apply(moments.scatter).T)
    residual = apply(moments.mean_residual) + take(moments.shift, added_indices, added_factors)
    return MomentState(
        *moments[:3],
        *split_mean(take(moments.shift), residual),
        backend.asarray(get_backend(scatter).copy_diagonal(scatter)),
        scatter,
        None if noise_sums is None else take(noise_sums),
        None if probe is None else backend.xp.concat([apply(probe[:1, :]), take(probe[1:, :])]),
    )

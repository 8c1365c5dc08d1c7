"""A Dask array as a matrix that is read several times. Every block stays in its task."""

import copy
import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

from .._backends import HOST, Backend, NonFiniteError, get_backend
from .._backends.kernels import Block
from .._backends.settings import Result
from .._core.missing import CellPolicy, ObservedMeans, compute_observed_means, concatenate_observed
from .._core.moments import MomentState, compute_moments, merge_moments
from .._core.selection import check_total_weight
from .._core.source import PassConfig, RemoteInfo, Schema, Weights
from . import dask_graph, validation
from .base import OpenOptions
from .batches import OpenMatrix
from .dense import DenseSource
from .prepared import get_marker, validate_observed

# A chunk is decoded, computed or sent over a network, and may be copied into a band.
_READ_COST = 1000.0
# Bands of this size outweigh a task's overhead, and a mid-sized array still has one for each core.
_BAND_BYTES = 2**25


class _BandSummary(NamedTuple):
    """What the first pass learns. A Dask array's metadata may misstate the type of its chunks."""

    schema: Schema
    backend: Backend
    n_stored: float | None
    """The number of stored entries, if blocks are sparse."""
    moments: Any
    """A diagonal `MomentState`, or `ObservedMeans`; None if every row has a weight of 0."""


class DaskBlockSource:
    """Its constructor makes one pass, for the means and variances of the columns."""

    remote: RemoteInfo | None
    diagonal_moments: MomentState | None

    def __init__(
        self, data: Any, options: OpenOptions, open_matrix: OpenMatrix, policy: CellPolicy | None
    ) -> None:
        if not data.size >= 0:
            data = data.copy().compute_chunk_sizes()
        self._data, self._options, self._open_matrix = data, options, open_matrix
        self.shape: tuple[int, int] = data.shape
        self.weights = Weights(None, float(data.shape[0]), data.shape[0])
        if options.sample_weight is not None:
            self.weights = validation.validate_weights(options.sample_weight, data.shape[:1], HOST)
        self._options = options._replace(sample_weight=self.weights.values, names=())
        check_total_weight(self.weights.total)

        fractions = [max(data.chunks[axis]) / data.shape[axis] for axis in (0, 1)]
        axis = int(fractions[1] < fractions[0])  # The one along which fewer chunks must be joined.
        summary = self._reduce_bands(
            functools.partial(_summarize, policy),
            functools.partial(_merge_summaries, axis),
            axis,
            0,
        )
        self.schema = Schema(data.shape[1], *summary.schema[1:3], *options.names)
        self.backend = summary.backend
        self.density = None if summary.n_stored is None else summary.n_stored / data.size
        (weights,) = self.backend.float64_backend.import_arrays(self.weights.values)
        self.weights = self.weights._replace(values=weights)
        self.read_cost = _READ_COST * (1 if self.density is None else 2 * self.density)
        n_bytes = data.nbytes * (self.density or 1) * dask_graph.is_scheduler_local()
        self.remote = RemoteInfo((n_bytes * fractions[0], n_bytes * fractions[1]))
        self.diagonal_moments = summary.moments
        if policy is not None:
            self.observed = validate_observed(self, summary.moments, policy)
            self.diagonal_moments = self.observed.compute_filled_moments(self)

    def __getstate__(self) -> dict[str, Any]:
        """A task's function refers to its source, which must not bring the whole graph along."""
        return vars(self) | {"_data": None, "diagonal_moments": None, "observed": None}

    def sample_rows(self, n_rows: int) -> Block:
        moments = self.diagonal_moments
        assert moments is not None
        xp = get_backend(moments.shift).xp
        deviations = xp.sqrt(abs(moments.squares) / moments.total_weight)
        values = xp.stack([moments.mean - deviations, moments.mean + deviations])
        return self._convert_block(Block(values, None, slice(0, 2)), get_backend(values), 0)

    def reduce_blocks(
        self,
        work: Callable[[Iterator[Block]], Result],
        merge: Callable[[Result, Result], Result],
        config: PassConfig,
    ) -> Result:
        def reduce_band(band: DenseSource, start: int) -> Result:
            def convert_and_work(blocks: Iterator[Block]) -> Result:
                return work(self._convert_block(each, band.backend, start) for each in blocks)

            return self.backend.run_in_full_precision(
                band.reduce_blocks, convert_and_work, merge, config
            )

        return self._reduce_bands(
            reduce_band,
            lambda first, second: merge(copy.deepcopy(first), second),
            config.axis,
            config.state_bytes,
        )

    def raise_non_finite_error(self) -> NoReturn:
        """The first pass found every value finite, so a sum of their products has overflowed."""
        raise ValueError("The products of the input's values overflow float64. Rescale the data.")

    def _reduce_bands(
        self,
        function: Callable[[DenseSource, int], Any],
        merge: Callable[[Any, Any], Any],
        axis: int,
        state_bytes: int,
    ) -> Any:
        """`function` takes a band and the index of its first row or column."""
        band_bytes = max(min(_BAND_BYTES, dask_graph.get_max_chunk_bytes()), state_bytes)
        bands = dask_graph.rechunk_to_bands(self._data, axis, band_bytes, merges=True)
        starts = itertools.accumulate(bands.chunks[axis][:-1], initial=0)
        arguments = [(dask_graph.get_band_key(bands, axis, i), s) for i, s in enumerate(starts)]
        task = functools.partial(self._process_band, function, axis)
        return dask_graph.reduce_tasks(task, arguments, merge, [bands])

    def _process_band(
        self, function: Callable[[DenseSource, int], Any], axis: int, values: Any, start: int
    ) -> Any:
        options = self._options
        if axis == 0 and options.sample_weight is not None:
            weights = options.sample_weight[start : start + values.shape[0]]
            options = options._replace(sample_weight=weights)
        try:
            return function(self._open_matrix(values, options), start)
        except validation.CellError as error:
            raise (error.shift_column if axis else error.shift_row)(start) from None

    def _convert_block(self, block: Block, origin: Backend, start: int) -> Block:
        """A sparse band may have been densified or not, but a pass needs one format."""
        values, weights, span = block
        if origin is not self.backend:
            from scipy.sparse import csr_array

            values = self.backend.asarray(origin.to_dense(values))
            values = values if self.density is None else csr_array(values)
            (weights,) = self.backend.float64_backend.import_arrays(weights)
        return Block(values, weights, slice(start + span.start, start + span.stop))


def _summarize(policy: CellPolicy | None, band: DenseSource, start: int) -> _BandSummary:
    backend = band.backend
    moments: Any = None
    n_stored = None if band.density is None else band.density * operator.mul(*band.shape)
    if band.weights.total > 0 and policy is not None:
        moments = compute_observed_means(band, get_marker(band, policy), with_squares=True)
    elif band.weights.total > 0:
        compute = functools.partial(compute_moments, diagonal=True)
        try:
            moments = backend.run_in_full_precision(compute, band, backend.kernels.products[-1])[0]
        except NonFiniteError:
            band.raise_non_finite_error()
    return _BandSummary(band.schema, backend, n_stored, moments)


def _merge_summaries(axis: int, first: _BandSummary, second: _BandSummary) -> _BandSummary:
    summary, moments = second if first.n_stored is None else first, first.moments or second.moments
    if isinstance(first.moments, ObservedMeans) and second.moments:
        moments = (concatenate_observed if axis else ObservedMeans.merge)(moments, second.moments)
    elif first.moments and second.moments:
        with get_backend(second.moments.shift).device_context():
            moments = (_concatenate if axis else merge_moments)(first.moments, second.moments)
    counts = [each.n_stored for each in (first, second) if each.n_stored is not None]
    return summary._replace(n_stored=sum(counts) if counts else None, moments=moments)


def _concatenate(first: MomentState, second: MomentState) -> MomentState:
    """The diagonal moments of adjacent columns."""
    backend = get_backend(second.shift)
    fields = {
        name: backend.xp.concat(backend.import_arrays(vector, getattr(second, name)))
        for name, vector in first._asdict().items()
        if getattr(vector, "ndim", 0) == 1
    }
    return first._replace(**fields)

"""Dask arrays. One pass over a tall one merges its chunks' d × d moments in a tree."""

import functools
import math
from typing import Any

import dask
import dask.array
import numpy as np

from .._backends import HOST
from .._backends.threads import run_single_threaded
from .._core.solvers.covariance import EQUILIBRATED_BYTES_PER_ENTRY
from . import dask_graph, validation
from .accumulator import MomentAccumulator
from .base import Consumer, GetRowFunction, OpenOptions
from .batches import OpenMatrix
from .dask_blocks import DaskBlockSource

# A task returns a d × d matrix, so it takes several chunks if they have fewer rows than this.
MIN_TASK_ROWS = 8192
# An array is read once if it has no more columns than rows, clipped to this range. Below it a
# d × d matrix is negligible, and above it every task in flight holds gigabytes.
_SINGLE_PASS_COLUMNS = 256, 8192


class DaskSource:
    def __init__(self, data: Any, options: OpenOptions, open_matrix: OpenMatrix) -> None:
        if not isinstance(data, dask.array.Array):
            raise TypeError(
                f"Got a Dask {type(data).__name__}. Pass the result of its to_dask_array()."
            )
        if not (options.pools_axes and data.ndim > 2):
            validation.check_shape(data.shape)
        validation.check_dtype(data.dtype.name)
        if any(math.isnan(size) for size in data.shape[1:]):
            raise ValueError(
                f"The Dask array has the shape {data.shape}. Call its compute_chunk_sizes()."
            )
        self._data, self._options, self._open_matrix = data, options, open_matrix
        self._open_chunk = functools.partial(_open_chunk, open_matrix, options[1:])

    @functools.cached_property
    def _bands(self) -> Any:
        return dask_graph.rechunk_to_bands(self._data, 0, dask_graph.get_max_chunk_bytes())

    def get_block_source(
        self, is_required: bool = False, policy: Any = None
    ) -> DaskBlockSource | None:
        n_rows, n_features = self._data.shape[0], self._data.shape[-1]
        low, high = _SINGLE_PASS_COLUMNS
        is_narrow = n_features <= low or (
            not n_features > n_rows
            and n_features <= high
            and EQUILIBRATED_BYTES_PER_ENTRY * n_features**2 <= HOST.get_memory_bytes()
        )
        if self._data.ndim > 2 or (is_narrow and not is_required):
            return None
        return DaskBlockSource(self._data, self._options, self._open_matrix, policy)

    def add_to(self, accumulator: MomentAccumulator, consumer: Consumer) -> MomentAccumulator:
        data, weights = self._bands, self._options.sample_weight
        arrays = [data] if weights is None else [data, _align_weights(weights, data)]
        lengths = tuple(length * math.prod(data.shape[1:-1]) for length in data.chunks[0])
        first_rows = np.cumulative_sum(lengths, include_initial=True).tolist()
        arguments = [
            (
                [[dask_graph.get_band_key(each, 0, index) for each in arrays] for index in group],
                group.start,
                first_rows[group.start],
            )
            for group in dask_graph.group_lengths(lengths, MIN_TASK_ROWS)
        ]
        return dask_graph.reduce_tasks(
            functools.partial(_accumulate, self._open_chunk, consumer),
            arguments,
            lambda first, second: second.add_to(first, consumer),
            arrays,
        ).add_to(accumulator, consumer)

    def check_has_rows(self, method: str) -> None:
        pass

    def map_rows(self, get_function: GetRowFunction) -> Any:
        data = self._bands
        prototype = data._meta if validation.is_array(data._meta) else np.empty(0, data.dtype)
        empty = np.zeros_like(prototype, shape=(0, data.shape[1]))
        empty = self._open_chunk(empty).map_rows(get_function)
        return data.map_blocks(
            _map_chunk,
            dask.delayed(self._open_chunk, traverse=False),
            dask.delayed(get_function, traverse=False),  # The graph then holds the model only once.
            chunks=(data.chunks[0], *((size,) for size in empty.shape[1:])),
            drop_axis=[1] if empty.ndim == 1 else [],
            meta=empty,
        )


def _open_chunk(open_matrix: OpenMatrix, fields: Any, values: Any, weights: Any = None) -> Any:
    return open_matrix(values, OpenOptions(weights, *fields)._replace(pools_axes=True))


def _align_weights(weights: Any, data: Any) -> Any:
    """The weights as a Dask array that is chunked like the rows."""
    if not isinstance(weights, dask.array.Array):
        weights = HOST.asarray(validation.to_weight_array(weights))
        if weights.ndim == 0:
            return dask.array.full_like(data[..., 0], weights.item(), dtype=np.float64)
        weights = dask.array.from_array(weights, chunks=-1)
    is_unknown = math.isnan(data.shape[0]) and math.isnan(weights.size)
    if is_unknown and weights.numblocks == data.numblocks[:-1]:
        return weights
    if math.isnan(data.size + weights.size):
        raise ValueError(
            f"sample_weight has shape {weights.shape}, but the data has {data.shape[:-1]} rows. "
            "Pass one weight per row; for unknown sizes, call compute_chunk_sizes()."
        )
    validation.check_weight_shape(weights.shape, data.shape[:-1])
    return dask.array.broadcast_to(weights, data.shape[:-1]).rechunk(data.chunks[:-1])


def _accumulate(
    open_chunk: Any, consumer: Consumer, chunks: list[list[Any]], first_chunk: int, first_row: float
) -> MomentAccumulator:
    accumulator = MomentAccumulator()
    for index, arrays in enumerate(chunks, first_chunk):
        try:
            source = open_chunk(*arrays)
            accumulator = accumulator.add_batch(source, consumer)
        except ValueError as error:
            location = f"chunk {index} (counting from 0)"
            raise validation.add_error_location(error, first_row, location) from None
        first_row += source.shape[0]
    return accumulator.flush()


def _map_chunk(
    chunk: Any, open_chunk: Any, get_function: GetRowFunction, block_info: Any = None
) -> Any:
    try:
        return run_single_threaded(open_chunk(chunk).map_rows, get_function)
    except validation.CellError as error:
        first_row, index = block_info[0]["array-location"][0][0], block_info[0]["chunk-location"][0]
        location = f"chunk {index} (counting from 0)"
        raise validation.add_error_location(error, first_row, location) from None

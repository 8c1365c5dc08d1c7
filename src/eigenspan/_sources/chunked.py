"""HDF5, Zarr, netCDF and other stores, read so that each chunk is decoded once per pass."""

import math
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from typing_extensions import override

from .._dtypes import FLOAT32_EXACT_DTYPES
from .dense import DenseSource

# A band across several chunks is limited to this size, at the cost of decoding them again.
_BAND_BYTES = 2**26
_SLAB_ELEMENTS = 2**21


def fill_masked(values: Any) -> Any:
    """A plain array with NaN for the masked entries, of which there may be none."""
    if not np.ma.is_masked(values):
        return np.asarray(values)
    dtype = "float32" if values.dtype.name in FLOAT32_EXACT_DTYPES else "float64"
    return np.asarray(values.astype(dtype).filled(np.nan))


class MaskedSource(DenseSource):
    """A NumPy masked array."""

    has_random_access = False

    @override
    def read_block(self, span: slice, axis: int = 0) -> Any:
        return fill_masked(super().read_block(span, axis))

    @override
    def _is_masked(self, row: int, column: int) -> bool:
        return self.data[row, column] is np.ma.masked


class ChunkedReader:
    """A 2D store that is read to the end of a chunk, and serves the next blocks from that band."""

    def __init__(self, store: Any) -> None:
        self._store, self._thread_state = store, threading.local()
        # A store may decode its values to another dtype, as netCDF does with a scale factor.
        self.shape, self.dtype = tuple(store.shape), np.asanyarray(store[0:0, :]).dtype

    def __getitem__(self, index: tuple[slice, slice]) -> Any:
        """Takes `[span, :]` or `[:, span]`."""
        axis = 0 if index[1] == slice(None) else 1
        start, stop, _ = index[axis].indices(self.shape[axis])
        parts = [np.empty((0, self.shape[1]), self.dtype)] if start >= stop else []
        while start < stop:
            parts.append(self._read_from_band(start, stop, axis))
            start += parts[-1].shape[axis]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)

    def _read_from_band(self, start: int, stop: int, axis: int) -> Any:
        """As much of that span as one band holds."""
        band_axis, band, values = getattr(self._thread_state, "band", (axis, range(0), np.empty(0)))
        if band_axis != axis or start not in band:
            length = _get_band_length(self._store, axis)
            band = range(start, min(-(-stop // length) * length, self.shape[axis]))
            del values
            vars(self._thread_state).clear()  # Frees the last band before the next is read.
            values = fill_masked(self._store[_create_index(axis, band.start, band.stop)])
            self._thread_state.band = axis, band, values
        return values[_create_index(axis, start - band.start, stop - band.start)]


def iterate_slabs(store: Any) -> Iterator[Any]:
    """A store of three or more dimensions, which cannot be reshaped, split along its first axis."""
    length = _get_band_length(store, 0)
    length *= max(1, _SLAB_ELEMENTS // max(1, length * math.prod(store.shape[1:])))
    return (store[start : start + length] for start in range(0, store.shape[0], length))


def _create_index(axis: int, start: int, stop: int) -> tuple[slice, slice]:
    return (slice(start, stop), slice(None)) if axis == 0 else (slice(None), slice(start, stop))


def _get_band_length(store: Any, axis: int) -> int:
    """The length of a chunk along this axis, or an even fraction of it if the band is too large."""
    chunks = getattr(store, "chunks", None)
    if not (isinstance(chunks, tuple) and all(isinstance(size, int) for size in chunks)):
        return 1
    n_across = math.prod(size for index, size in enumerate(store.shape) if index != axis)
    max_elements = max(_BAND_BYTES // store.dtype.itemsize, math.prod(chunks))
    return -(-chunks[axis] // max(1, -(-chunks[axis] * n_across // max_elements)))

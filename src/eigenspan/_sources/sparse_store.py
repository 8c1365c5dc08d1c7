"""Sparse matrices on disk, such as the X of a backed AnnData, read a slice at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy import sparse
from typing_extensions import override

from .._backends import HOST, Backend
from .._backends.kernels import Block
from .._backends.settings import Result
from .._core.source import PassConfig, Schema, Weights
from .._dtypes import get_output_dtype
from .dense import DISK_COST, DenseSource
from .sparse import SparseSource, is_faster_on_device

_SLICE_ENTRIES = 2**22
# A slice across the compressed axis costs a scan of the whole file, so a pass makes this many.
_MAX_SCANS = 16


class SparseReader:
    """Reads the arrays of anndata's on-disk format, whose own slices can load the whole matrix."""

    def __init__(self, store: Any) -> None:
        self.shape, self.compressed_axis = tuple(store.shape), int(store.format == "csc")
        self._values, self._indices = store.group["data"], store.group["indices"]
        self._pointers = store.group["indptr"][:].astype(np.int64)
        self.nnz = int(self._pointers[-1])
        self._band: tuple[range, Any] = range(0), None

    def read_slice(self, span: slice, axis: int) -> Any:
        """As a CSR array without duplicate entries."""
        start, stop, _ = span.indices(self.shape[axis])
        if axis == self.compressed_axis:
            block = self._read_vectors(start, stop)
        else:
            if not (start in self._band[0] and stop <= self._band[0].stop):
                self._band = range(0), None  # Frees it before the next is read.
                self._band = self._scan(start, stop)
            band, values = self._band
            block = values[start - band.start : stop - band.start]
        return block.T.tocsr() if axis else block

    def _read_vectors(self, start: int, stop: int) -> Any:
        """Some rows of a CSR matrix, or the transpose of some columns of a CSC matrix."""
        pointers = self._pointers[start : stop + 1]
        entries = slice(int(pointers[0]), int(pointers[-1]))
        values, indices = self._values[entries], self._indices[entries]
        values = values.astype(np.float32) if values.dtype == np.float16 else values
        # Pointers that are wider than the indices would make SciPy convert the indices.
        pointers = (pointers - pointers[0]).astype(np.int32 if len(values) < 2**31 else np.int64)
        shape = len(pointers) - 1, self.shape[1 - self.compressed_axis]
        block = sparse.csr_array((values, indices, pointers), shape)
        block.check_format()  # SciPy's kernels do not check the bounds of an index.
        block.sum_duplicates()
        return block

    def _scan(self, start: int, stop: int) -> tuple[range, Any]:
        """A band across the compressed axis that includes that span, and its vectors as rows."""
        n_vectors, size = self.shape[self.compressed_axis], self.shape[1 - self.compressed_axis]
        fraction = _SLICE_ENTRIES / max(1, self.nnz)
        stop = min(size, max(stop, start + 1 + int(size * max(fraction, 1 / _MAX_SCANS))))
        step = max(1, int(n_vectors * fraction))
        parts = (self._read_vectors(i, i + step)[:, start:stop] for i in range(0, n_vectors, step))
        return range(start, stop), sparse.vstack(list(parts)).T.tocsr()


class _StoreSource(DenseSource):
    @override
    def reduce_blocks(
        self,
        work: Callable[[Iterator[Block]], Result],
        merge: Callable[[Result, Result], Result],
        config: PassConfig,
    ) -> Result:
        if config.axis == self.data.compressed_axis:
            return super().reduce_blocks(work, merge, config)
        return work(self.iterate_blocks(config))  # Each worker would scan the file for itself.


class _SparseStoreSource(_StoreSource, SparseSource):
    @override
    def read_block(self, span: slice, axis: int = 0) -> Any:
        return self.data.read_slice(span, axis)


class _DensifiedStoreSource(_StoreSource):
    is_densified = True

    @override
    def _is_on_host(self) -> bool:
        return False

    @override
    def read_block(self, span: slice, axis: int = 0) -> Any:
        block, backend = self.data.read_slice(span, axis), self.backend
        values = backend.asarray(block.data, get_output_dtype(self.schema.input_dtype))
        indices, pointers = backend.asarray(block.indices), backend.asarray(block.indptr)
        return backend.kernels.densify_csr(
            backend, values, indices, pointers, slice(0, block.shape[1])
        )


def open_sparse_store(
    store: Any, schema: Schema, weights: Weights, backend: Backend
) -> DenseSource:
    reader = SparseReader(store)
    read_cost = 2 * DISK_COST * reader.nnz / max(1, reader.shape[0] * reader.shape[1])
    if is_faster_on_device(backend, reader.nnz, reader.shape):
        return _DensifiedStoreSource(reader, schema, weights, backend, DISK_COST)
    weights = weights._replace(values=HOST.import_arrays(weights.values)[0])
    source = _SparseStoreSource(reader, schema, weights)
    source.read_cost = read_cost
    return source

"""Sparse matrices of any library and format, read as CSR."""

from typing import Any

import numpy as np
from typing_extensions import override

from .._backends import HOST, Array, Backend
from .._backends.scipy_sparse import create_csr_view, get_sparse_backend, slice_rows
from .._core.source import Schema, Weights
from .._dtypes import get_output_dtype
from .dense import DenseSource

# A GPU multiplies densified blocks faster than the host does sparse ones, down to this density.
# Its own sparse products are not repeatable bit for bit, and CuPy's can silently return zeros.
_MIN_DEVICE_DENSITY = 2e-4
_DENSIFICATION_COST = 200.0


class SparseSource(DenseSource):
    """Blocks are SciPy matrices that share the stored arrays."""

    has_random_access = False

    def __init__(self, data: Any, schema: Schema, weights: Weights) -> None:
        super().__init__(data, schema, weights, get_sparse_backend(HOST))
        self.density = data.nnz / max(1, data.shape[0] * data.shape[1])

    @override
    def read_block(self, span: slice, axis: int = 0) -> Any:
        return slice_rows(self.data, span.start, span.stop) if axis == 0 else self.data[:, span]


class DensifiedSource(DenseSource):
    """Blocks are made dense on a device, one at a time."""

    is_densified = True

    def __init__(
        self,
        data: Any,
        parts: tuple[Array, ...],
        schema: Schema,
        weights: Weights,
        backend: Backend,
    ) -> None:
        super().__init__(data, schema, weights, backend, _DENSIFICATION_COST)
        self._values, self._indices = parts[:2]
        self._pointers: Any = HOST.asarray(parts[2])

    @override
    def _is_on_host(self) -> bool:
        return False

    @override
    def read_block(self, span: slice, axis: int = 0) -> Any:
        backend, dtype = self.backend, get_output_dtype(self.schema.input_dtype)
        rows = span if axis == 0 else slice(0, self.shape[0])
        columns = span if axis == 1 else slice(0, self.shape[1])
        pointers = self._pointers[rows.start : rows.stop + 1]
        entries = slice(int(pointers[0]), int(pointers[-1]))
        return backend.kernels.densify_csr(
            backend,
            backend.asarray(self._values[entries], dtype),
            backend.asarray(self._indices[entries]),
            backend.asarray(pointers - pointers[0]),
            columns,
        )


def is_faster_on_device(backend: Backend, n_entries: int, shape: tuple[int, ...]) -> bool:
    return backend.is_cuda and n_entries >= _MIN_DEVICE_DENSITY * shape[0] * shape[1]


def open_sparse(
    data: Any, parts: tuple[Any, ...], schema: Schema, weights: Weights, backend: Backend
) -> DenseSource:
    (n_rows, n_features), schema = data.shape, schema._replace(output_backend=HOST)
    if is_faster_on_device(backend, parts[0].shape[0], data.shape):
        return DensifiedSource(data, parts, schema, weights, backend)
    values, indices, pointers = map(HOST.asarray, parts)
    if values.dtype == np.float16:  # SciPy has no kernels for it.
        values = HOST.asarray(values, "float32")
    weights = weights._replace(values=HOST.import_arrays(weights.values)[0])
    matrix = create_csr_view(values, indices, pointers, n_features)
    if n_rows * n_features * max(n_features, 64) < HOST.tuning.small_operations:
        source = DenseSource(matrix.toarray(), schema, weights, HOST)  # SciPy's overhead is larger.
        source.is_densified = True
        return source
    return SparseSource(matrix, schema, weights)

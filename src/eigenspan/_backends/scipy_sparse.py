"""SciPy's sparse matrices as blocks. Dense operands go to the NumPy implementations.

SciPy adds each column's entries sequentially, so sums that must be accurate are taken in float64.
"""

import copy
import functools
from typing import Any

import numpy as np
from scipy import sparse
from typing_extensions import override

from .base import Backend
from .numpy import NumPyBackend

# Above this density, BLAS on a densified block is faster than the sparse product.
_MAX_SPARSE_PRODUCT_DENSITY = 0.025
_DENSIFIED_ROWS = 2048
# Constructing a matrix takes 50 µs, so empty ones up to this size are cached and copied.
_MAX_CACHED_SIZE = 2**14


@functools.lru_cache(maxsize=16)
def _get_empty(matrix_type: type, shape: tuple[int, int]) -> Any:
    return matrix_type(shape)


def _create_view(matrix_type: type, shape: tuple[int, int], *parts: Any) -> Any:
    """A matrix over these very arrays. SciPy's constructor would validate them, and copy slices."""
    is_small = max(shape) <= _MAX_CACHED_SIZE
    matrix = copy.copy(_get_empty(matrix_type, shape)) if is_small else matrix_type(shape)
    matrix.data, matrix.indices, matrix.indptr = parts
    return matrix


def create_csr_view(values: Any, indices: Any, pointers: Any, n_columns: int) -> Any:
    return _create_view(sparse.csr_array, (len(pointers) - 1, n_columns), values, indices, pointers)


def slice_rows(matrix: Any, start: int, stop: int) -> Any:
    pointers = matrix.indptr[start : stop + 1]
    entries = slice(pointers[0], pointers[-1])
    return create_csr_view(
        matrix.data[entries], matrix.indices[entries], pointers - pointers[0], matrix.shape[1]
    )


def _transpose(block: Any) -> Any:
    other_type = sparse.csc_array if block.format == "csr" else sparse.csr_array
    return _create_view(other_type, block.shape[::-1], block.data, block.indices, block.indptr)


def replace_values(block: Any, values: Any) -> Any:
    return create_csr_view(values, block.indices, block.indptr, block.shape[1])


def _take_entries(block: Any, entries: Any, values: Any) -> Any:
    """The matrix with these values at those of its stored entries."""
    pointers = np.searchsorted(entries, block.indptr).astype(block.indptr.dtype)
    return create_csr_view(values, block.indices.take(entries), pointers, block.shape[1])


class SparseBackend(NumPyBackend):
    has_dense_blocks = False

    @functools.cached_property
    @override
    def float64_backend(self) -> Backend:
        return self.host

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        return get_sparse_backend, (self.host,)

    @override
    def to_dense(self, block: Any) -> Any:
        return block if isinstance(block, np.ndarray) else block.toarray()

    @override
    def subtract(self, block: Any, shift: Any, dtype: str) -> Any:
        """The result stays sparse if the shift is zero outside the nearly full columns."""
        if block.dtype != dtype:
            block = replace_values(block, block.data.astype(dtype))
        if shift is None:
            return block
        ones = sparse.csr_array(np.ones((block.shape[0], 1), dtype))
        return block - ones @ sparse.csr_array(shift[None])

    @override
    def multiply(self, block: Any, factors: Any, axis: int) -> Any:
        per_entry = factors.repeat(np.diff(block.indptr)) if axis == 0 else factors[block.indices]
        return replace_values(block, block.data * per_entry)

    @override
    def zero_masked_rows(self, block: Any, keep: Any) -> Any:
        per_entry = keep.repeat(np.diff(block.indptr))
        return replace_values(block, np.where(per_entry, block.data, block.dtype.type(0)))

    @override
    def prepare_vectors(self, vectors: Any) -> Any:
        return np.asfortranarray(vectors)

    @override
    def combine_rows(self, block: Any, coefficients: Any, length: int | None = None) -> Any:
        return (_transpose(block) @ coefficients).T

    @override
    def compute_cross_products(self, block: Any) -> Any:
        block = block.tocsr()
        n_rows, n_columns = block.shape
        if block.nnz < _MAX_SPARSE_PRODUCT_DENSITY * n_rows * n_columns:
            block = self.subtract(block, None, "float64")
            return (block.T.tocsr() @ block).toarray()
        total = np.zeros((n_columns, n_columns))
        for start in range(0, n_rows, _DENSIFIED_ROWS):
            dense = slice_rows(block, start, start + _DENSIFIED_ROWS).toarray()
            total += dense.T @ dense
        return total

    @override
    def sum_columns(self, block: Any, weights: Any = None) -> Any:
        if isinstance(block, np.ndarray):
            return super().sum_columns(block, weights)
        factors = np.ones(block.shape[0]) if weights is None else weights.astype(np.float64)
        return _transpose(block) @ factors

    @override
    def sum_column_squares(self, block: Any) -> Any:
        if isinstance(block, np.ndarray):
            return super().sum_column_squares(block)
        block = block.tocsr()
        return self.sum_columns(replace_values(block, np.square(block.data, dtype=np.float64)))

    @override
    def take_columns(self, block: Any, indices: Any) -> Any:
        return block[:, indices]

    @override
    def concat_columns(self, first: Any, second: Any) -> Any:
        return sparse.hstack([first, second], format="csr")

    @override
    def zero_masked_columns(self, block: Any, keep: Any) -> Any:
        entries = np.flatnonzero(keep.take(block.indices))
        return _take_entries(block, entries, block.data.take(entries))

    @override
    def restrict_shift(self, block: Any, shift: Any) -> Any:
        is_full = np.bincount(block.indices, minlength=block.shape[1]) == block.shape[0]
        return np.where(is_full, shift, 0) if is_full.any() else None

    def _find_missing_entries(self, values: Any, marker: float | None) -> Any:
        return self.xp.flatnonzero(super().find_missing(values, marker))

    @override
    def find_missing(self, block: Any, marker: float | None) -> Any:
        entries = self._find_missing_entries(block.data, marker)
        return _take_entries(block, entries, np.ones(len(entries), bool))

    @override
    def fill_missing(self, block: Any, marker: float | None, fill: Any) -> Any:
        values = block.data.astype(fill.dtype)
        entries = self._find_missing_entries(values, marker)
        values[entries] = fill[block.indices[entries]]
        return replace_values(block, values)

    @override
    def fill_from_latent(self, block: Any, marker: float | None, latent: Any, decoder: Any) -> Any:
        values = block.data.astype(decoder.dtype)
        missing = self._find_missing_entries(values, marker)
        for entries in np.array_split(missing, len(missing) * latent.shape[1] // 2**20 + 1):
            rows, columns = block.indptr.searchsorted(entries, "right") - 1, block.indices[entries]
            products = np.vecdot(latent[rows], decoder.factors[0][columns])
            values[entries] = products + decoder.bias[columns]
        return replace_values(block, values)

    @override
    def any_in_rows(self, block: Any) -> Any:
        return np.diff(block.indptr) > 0

    @override
    def compute_magnitude_bound(self, array: Any) -> float:
        return super().compute_magnitude_bound(array.data if sparse.issparse(array) else array)


@functools.cache
def get_sparse_backend(host: Backend) -> Backend:
    return SparseBackend(host._get_backend)

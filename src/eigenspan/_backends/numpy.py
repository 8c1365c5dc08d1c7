"""NumPy, which also computes on other libraries' arrays in host memory."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from typing_extensions import override

from .._dtypes import UNIT_ROUNDOFF
from . import blas, kernels, lapack, row_panels, tuning
from .base import Backend
from .numpy_namespace import namespace
from .settings import Result

# NumPy's inner loop runs along one row, so short rows are joined up to this length.
_JOINED_ROW_LENGTH = 2048
# The entries of a column are added sequentially, and equal values then round the same way each
# time. These are the accumulation lengths of float32 sums.
_SUM_LENGTH = 128
_SQUARE_SUM_LENGTH = 32
_CACHED_ELEMENTS = 2**15
# OpenBLAS wakes its threads for a longer float64 dot product, and they then delay ours.
_MAX_SERIAL_DOT_LENGTH = 10_000


class NumPyBackend(Backend):
    library = "numpy"
    tuning = tuning.CPU
    supports_float64 = True
    kernels = kernels.GENERIC._replace(
        compute_top_eigenpairs=lapack.compute_top_eigenpairs,
        squares_error=16 * UNIT_ROUNDOFF["float32"],
    )

    def __init__(self, get_backend: Callable[[Any], Backend]) -> None:
        self.xp, self.device, self._get_backend = namespace, "cpu", get_backend

    @override
    def run_with_serial_products(self, function: Callable[..., Result], *args: Any) -> Result:
        return blas.run_with_one_blas_thread(function, *args)

    @override
    def get_worker_limit(self, is_blas_bound: bool) -> int:
        # A BLAS that cannot be limited, such as Accelerate, parallelizes large products itself.
        count = blas.get_allowed_thread_count()
        return count or (1 if is_blas_bound else blas.read_environment_thread_count())

    @override
    def asarray(self, array: Any, dtype: str | None = None) -> Any:
        if array.__class__ is not np.ndarray:
            array = self._get_backend(array).to_numpy(array)
        return array if dtype is None else array.astype(dtype, copy=False)

    @override
    def import_arrays(self, *arrays: Any) -> list[Any]:
        """Those that are on a device are read in one transfer."""
        results, pending = list(arrays), []
        for index, array in enumerate(arrays):
            if array.__class__ is np.ndarray or array.__class__ is np.float64:
                results[index] = np.asarray(array, np.float64)
            elif array is not None:
                pending.append(index)
        if pending:
            origin = self._get_backend(arrays[pending[0]]).float64_backend
            flat = [origin.xp.reshape(origin.asarray(arrays[i], "float64"), (-1,)) for i in pending]
            packed, start = origin.to_numpy(origin.xp.concat(flat)), 0
            for index, each in zip(pending, flat, strict=True):
                results[index] = packed[start : start + each.shape[0]].reshape(arrays[index].shape)
                start += each.shape[0]
        return results

    @override
    def to_numpy(self, array: Any) -> Any:
        return array

    @override
    def get_csr_parts(self, array: Any) -> Any:
        if isinstance(array, np.ndarray | np.generic):
            return None
        matrix = array.tocsr()
        if not matrix.has_canonical_format:
            matrix = matrix.copy() if matrix is array else matrix
            matrix.sum_duplicates()
        return matrix.data, matrix.indices, matrix.indptr

    @override
    def subtract(self, block: Any, shift: Any, dtype: str) -> Any:
        if block.__class__ is not np.ndarray:
            block = self.asarray(block)
        # `@` copies an operand that BLAS cannot address twice, and then no longer uses syrk.
        if block.dtype == dtype and block.flags.aligned and min(block.strides) == block.itemsize:
            return block if shift is None else _broadcast(np.subtract, block, shift, None)
        values = _convert(block, dtype)
        return values if shift is None else _broadcast(np.subtract, values, shift, values)

    @override
    def project(self, block: Any, vectors: Any, bias: Any = None) -> Any:
        is_dense, (n_rows, n_terms) = block.__class__ is np.ndarray, block.shape
        if is_dense and bias is not None and 4 * n_terms < min(len(vectors), n_rows // 4, 256):
            # As one more term of a short product, the bias needs no pass over the wide result.
            block = np.concatenate([block, _get_ones(n_rows, block.dtype)[:, None]], axis=1)
            return block @ np.concatenate([vectors.T, bias[None]])
        is_large = is_dense and block.size > _CACHED_ELEMENTS
        product = row_panels.project(block, vectors) if is_large else None
        product = block @ vectors.T if product is None else product
        return product if bias is None else _broadcast(np.add, product, bias, product)

    @override
    def combine_rows(self, block: Any, coefficients: Any, length: int | None = None) -> Any:
        product = row_panels.combine_rows(block, coefficients)
        return coefficients.T @ block if product is None else product

    @override
    def compute_cross_products(self, block: Any) -> Any:
        product = (
            row_panels.compute_cross_products(block) if block.size > _CACHED_ELEMENTS else None
        )
        return block.T @ block if product is None else product

    @override
    def sum_columns(self, block: Any, weights: Any = None) -> Any:
        n_rows, n_columns = block.shape
        factors = _get_ones(n_rows, block.dtype) if weights is None else weights
        n_runs = n_rows // _SUM_LENGTH
        if n_runs < 2 or block.itemsize == 8:
            return factors @ block
        stop = n_runs * _SUM_LENGTH
        if weights is None and block.flags.c_contiguous:  # One BLAS call, with interleaved runs.
            runs = factors[:_SUM_LENGTH] @ block[:stop].reshape(_SUM_LENGTH, -1)
        else:
            stack = block[:stop].reshape(n_runs, _SUM_LENGTH, n_columns)
            runs = factors[:stop].reshape(n_runs, 1, -1) @ stack
        total = _get_ones(n_runs, np.float64) @ runs.reshape(n_runs, n_columns)
        return total if stop == n_rows else total + factors[stop:] @ block[stop:]

    @override
    def sum_column_squares(self, block: Any) -> Any:
        n_rows, n_columns = block.shape
        n_runs = n_rows // _SQUARE_SUM_LENGTH
        if n_runs < 2 or block.itemsize == 8:
            return np.einsum("ij,ij->j", block, block)
        stop = n_runs * _SQUARE_SUM_LENGTH
        runs = block[:stop].reshape(n_runs, _SQUARE_SUM_LENGTH, n_columns)
        total = _get_ones(n_runs, np.float64) @ np.einsum("sij,sij->sj", runs, runs)
        return total if stop == n_rows else total + self.sum_column_squares(block[stop:])

    @override
    def sum_row_squares(self, block: Any) -> Any:
        if block.shape[1] > 64:
            return np.vecdot(block, block)
        return np.einsum("ij,ij->i", block, block)

    @override
    def take_columns(self, block: Any, indices: Any) -> Any:
        return block.take(indices, axis=1) if block.flags.c_contiguous else block[:, indices]

    @override
    def fill_missing(self, block: Any, marker: float | None, fill: Any) -> Any:
        block = self.asarray(block)
        if block.dtype.kind not in "iub":
            block = self.subtract(block, None, fill.dtype.name)
            # Both skip NaN. Unlike `where` they do not branch, which is three times as fast.
            values = np.fmax(block, fill)
            np.fmin(values, block, values)
        else:
            values = block.astype(fill.dtype)
        if marker is not None:
            np.copyto(values, fill, where=_find_marker(block, marker))
        return values

    @override
    def sum_observed(self, block: Any, marker: float | None, weights: Any) -> tuple[Any, Any]:
        if block.dtype != np.float32 or weights is not None or not self.has_dense_blocks:
            return super().sum_observed(block, marker, weights)
        filled = self.fill_missing(block, marker, np.zeros(block.shape[1], np.float32))
        counts = self.xp.astype(self.find_missing(block, marker), np.float32)
        return np.add.reduce(filled, 0, np.float64), self.sum_columns(counts).astype(np.float64)

    @override
    def subtract_inplace(self, rows: Any, shift: Any) -> Any:
        return _broadcast(np.subtract, rows, shift, rows)

    @override
    def add_outer(self, matrix: Any, left: Any, right: Any) -> Any:
        if matrix.size <= _CACHED_ELEMENTS:
            matrix += left[:, None] * right
        elif not matrix.flags.c_contiguous and matrix.flags.f_contiguous:
            self.add_outer(matrix.T, right, left)
        else:
            step = max(1, _CACHED_ELEMENTS // len(right))
            for start in range(0, len(left), step):
                matrix[start : start + step] += left[start : start + step, None] * right
        return matrix

    @override
    def copy_diagonal(self, matrix: Any) -> Any:
        return matrix.diagonal().copy()

    @override
    def take_rows(self, matrix: Any, indices: Any) -> Any:
        return matrix[indices]  # `take` would first copy a matrix that is not contiguous.

    @override
    def take_from_rows(self, matrix: Any, indices: Any) -> Any:
        return matrix[np.arange(len(matrix))[:, None], indices]

    @override
    def compute_squared_norm(self, matrix: Any) -> float:
        if matrix.size <= _MAX_SERIAL_DOT_LENGTH:
            return float(np.vdot(matrix, matrix))
        return float(self.sum_row_squares(matrix.T if matrix.flags.f_contiguous else matrix).sum())

    @override
    def compute_magnitude_bound(self, array: Any) -> float:
        # A dot product is the fastest way to read every entry, if its squares stay in range.
        if array.dtype == np.float32 or array.size <= _MAX_SERIAL_DOT_LENGTH:
            entries = array.ravel("K")
            if 1e-15 < (norm := math.sqrt(np.vdot(entries, entries))) < math.inf:
                return norm
        return float(np.maximum(array.max(initial=0), -array.min(initial=0)))

    @override
    def solve_cholesky_factor(self, matrix: Any, vectors: Any) -> Any:
        try:
            return super().solve_cholesky_factor(matrix, vectors)
        except np.linalg.LinAlgError:
            return np.full_like(vectors, np.nan)


@functools.lru_cache(maxsize=8)
def _get_ones(length: int, dtype: Any) -> Any:
    return np.ones(length, dtype)


@functools.cache
def _get_float16_table(dtype: str) -> Any:
    """Every float16, in the order of its bit pattern."""
    return np.arange(2**16, dtype=np.uint16).view(np.float16).astype(dtype)


def _convert(block: Any, dtype: str) -> Any:
    if block.dtype == np.float16 and block.flags.c_contiguous:  # Twice as fast as `astype`.
        return _get_float16_table(dtype).take(block.view(np.uint16), mode="wrap")
    return block.astype(dtype)


def _find_marker(block: Any, marker: float) -> Any:
    """Integers are compared as they are, without a conversion to float64."""
    return block == (int(marker) if block.dtype.kind in "iu" and marker.is_integer() else marker)


def _broadcast(ufunc: np.ufunc, values: Any, row: Any, out: Any) -> Any:
    """`ufunc(values, row, out)`."""
    if values.size <= 4 * _JOINED_ROW_LENGTH or not values.flags.c_contiguous:
        return ufunc(values, row, out)
    out = np.empty_like(values) if out is None else out
    n_rows, n_columns = values.shape
    n_joined = min(n_rows & -n_rows, 1 << (_JOINED_ROW_LENGTH // n_columns).bit_length())
    row = row[None].repeat(n_joined, 0).ravel()
    ufunc(values.reshape(-1, len(row)), row, out.reshape(-1, len(row)))
    return out

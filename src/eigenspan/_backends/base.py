"""An array library on a device, with the Array API reference for each operation.

A *block* is a dense array or, for `SparseBackend`, a SciPy sparse matrix. Sets of vectors are rows.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import array_api_compat
import numpy as np
from typing_extensions import override

from .._dtypes import SINGLE_DTYPES, get_dtype_name
from . import kernels, memory, tuning
from .array import Array
from .kernels import AffineMap
from .settings import Result

# Terms that one accumulator sums. A GPU, or XLA on a CPU, adds them sequentially: in float32 the
# rounding errors of repeated values add up, and tensor cores truncate at every step.
ACCUMULATION_LENGTHS = {"float64": 16384, "float32": 512, "float16": 1024, "bfloat16": 1024}


class Backend:
    """`get_backend` returns one instance per library and device, so `is` compares them.

    A subclass marks each method that it replaces with `@override`, which mypy checks.
    """

    library: str | None = None
    is_cuda = False
    has_dense_blocks = True
    tuning = tuning.PORTABLE

    def __init__(self, array: Any, get_backend: Callable[[Any], "Backend"]) -> None:
        self.xp: Any = array_api_compat.array_namespace(array)
        self.device: Any = array_api_compat.device(array)
        self._get_backend = get_backend

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        return self._get_backend, (self.prototype,)

    @override
    def __repr__(self) -> str:
        return f"{self.library or self.xp.__name__} on {self.device}"

    # Devices and settings.

    @functools.cached_property
    def kernels(self) -> kernels.KernelTable:
        return kernels.GENERIC

    @functools.cached_property
    def host(self) -> "Backend":
        return self._get_backend(np.empty(0))

    @functools.cached_property
    def supports_float64(self) -> bool:
        return "float64" in self.xp.__array_namespace_info__().dtypes(device=self.device)

    @functools.cached_property
    def compute_backend(self) -> "Backend":
        """Where arithmetic on this backend's arrays runs."""
        return self

    @functools.cached_property
    def float64_backend(self) -> "Backend":
        """Where float64 arithmetic on dense arrays runs."""
        return self if self.supports_float64 else self.host

    def for_dtype(self, dtype: str) -> "Backend":
        """Where blocks are multiplied in `dtype`."""
        return self if self.supports_float64 or dtype != "float64" else self.host

    def for_matrix(self, size: int) -> "Backend":
        """Where a symmetric float64 matrix is decomposed fastest."""
        return self.float64_backend if size > self.tuning.max_host_matrix_size else self.host

    def for_vector(self, size: int) -> "Backend":
        """Where float64 vectors with one entry per column are processed fastest."""
        return self.float64_backend if size > self.tuning.max_host_vector_size else self.host

    def get_memory_bytes(self) -> int:
        return memory.get_host_memory_bytes()

    def device_context(self) -> AbstractContextManager[Any]:
        """Selects the device and disables floating-point warnings. Enough for float64 work."""
        return np.errstate(all="ignore")

    def run_in_full_precision(self, function: Callable[..., Result], *args: Any) -> Result:
        """Call `function` in `device_context`, with float32 products in true float32."""
        with np.errstate(all="ignore"):
            return function(*args)

    def run_with_serial_products(self, function: Callable[..., Result], *args: Any) -> Result:
        """Call `function` without waking the library's own CPU threads, which delay workers."""
        return function(*args)

    def get_worker_limit(self, is_blas_bound: bool) -> int:
        """How many threads may process blocks at once, in a pass of large products or another."""
        return 1

    # Creation and transfer.

    @functools.cached_property
    def prototype(self) -> Array:
        """An empty array from which `get_backend` finds this backend."""
        with self.device_context():
            return self.empty((0,), "float32")

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        return self.xp.empty(shape, dtype=getattr(self.xp, dtype), device=self.device)

    def full(self, shape: tuple[int, ...], value: float, dtype: str = "float64") -> Array:
        return self.xp.full(shape, value, dtype=getattr(self.xp, dtype), device=self.device)

    def asarray(self, array: Any, dtype: str | None = None) -> Array:
        """`array` on this backend, copied only if necessary. Without float64, in float32."""
        if not self.supports_float64 and (dtype or get_dtype_name(array)) == "float64":
            dtype = "float32"
        origin = self._get_backend(array)
        if origin is not self:
            if dtype == "float32" and get_dtype_name(array) == "float64":
                array = origin.asarray(array, dtype)
            array = self.import_array(array, origin)
        if dtype is not None and get_dtype_name(array) != dtype:
            return self.xp.astype(array, getattr(self.xp, dtype))
        return array

    def copy(self, array: Array) -> Array:
        return self.xp.asarray(array, copy=True)

    def import_array(self, array: Any, origin: "Backend") -> Array:
        return self.xp.asarray(origin.to_native_numpy(array), device=self.device)

    def to_numpy(self, array: Any) -> Any:
        """A NumPy array of the same values: a view where possible."""
        default_device = self.xp.__array_namespace_info__().default_device()
        return np.from_dlpack(array_api_compat.to_device(array, default_device))

    def to_native_numpy(self, array: Any) -> Any:
        """A NumPy array that every library accepts: aligned, in C order and native byte order."""
        values = self.to_numpy(array)
        if values.flags.carray and values.dtype.isbuiltin == 1:
            return values
        is_extension = values.dtype.isbuiltin == 2 and values.dtype.name in SINGLE_DTYPES
        dtype = "float32" if is_extension else values.dtype.newbyteorder("=")
        return np.require(values, dtype, ["C", "A", "W"])

    def import_arrays(self, *arrays: Any) -> list[Any]:
        """The arrays in float64 on this backend. An argument that is None stays None."""
        return [None if array is None else self.asarray(array, "float64") for array in arrays]

    def upload_blocks(self, blocks: Iterable[Any]) -> Iterator[Array]:
        """Each host block on this device. A block is valid until the next is requested."""
        return map(self.asarray, blocks)

    def prepare_input(self, array: Any) -> Any:
        """The user's array, outside any autograd graph, in a form that can be sliced."""
        return array

    def get_csr_parts(self, array: Any) -> tuple[Array, Array, Array] | None:
        """The values, column indices and row pointers, without duplicates; None if it is dense."""
        return None

    # Operations on blocks.

    def to_dense(self, block: Array) -> Array:
        return block

    def subtract(self, block: Array, shift: Array | None, dtype: str) -> Array:
        """`block - shift` in `dtype`, ready for products. Without a shift it may be `block`."""
        if shift is not None and get_dtype_name(block) in ("float16", "bfloat16", "float32"):
            return block - shift  # Converts and subtracts in one kernel.
        values = self.asarray(block, dtype)
        return values if shift is None else values - shift

    def multiply(self, block: Array, factors: Array, axis: int) -> Array:
        """Scale each row (axis 0) or column (axis 1)."""
        return block * (factors[:, None] if axis == 0 else factors)

    def zero_masked_rows(self, block: Array, keep: Array) -> Array:
        """A copy with zeros, even for NaN, in the rows where `keep` is false."""
        zero = self.xp.zeros((), dtype=block.dtype, device=self.device)
        return self.xp.where(keep[:, None], block, zero)

    def project(self, block: Array, vectors: Array, bias: Array | None = None) -> Array:
        """`block @ vectors.T + bias`."""
        product = block @ vectors.T
        return product if bias is None else product + bias

    def prepare_vectors(self, vectors: Array) -> Array:
        """The same values, in the memory layout in which `project` is fastest."""
        return vectors

    def combine_rows(self, block: Array, coefficients: Array, length: int | None = None) -> Array:
        """`coefficients.T @ block`, as a sum of products of `length` rows each.

        Besides the rounding error, that gives a GPU enough output tiles to be fully occupied.
        """
        length = length or ACCUMULATION_LENGTHS[get_dtype_name(block)]
        if block.shape[0] <= length:
            return self.multiply_stacks(coefficients[None, ...], block[None, ...])[0, ...]
        n_stacked = block.shape[0] // length * length
        left, right = (
            self.xp.reshape(each[:n_stacked, :], (n_stacked // length, length, each.shape[1]))
            for each in (coefficients, block)
        )
        total = self.sum_stack(self.multiply_stacks(left, right))
        if n_stacked < block.shape[0]:
            total += self.combine_rows(block[n_stacked:, :], coefficients[n_stacked:, :], length)
        return total

    def multiply_stacks(self, left: Array, right: Array) -> Array:
        """`left.mT @ right`. Half precision is accumulated and returned in float32."""
        dtype = "float64" if get_dtype_name(left) == "float64" else "float32"
        return self.asarray(left, dtype).mT @ self.asarray(right, dtype)

    def sum_stack(self, stack: Array) -> Array:
        return self.xp.sum(stack, axis=0)

    def compute_cross_products(self, block: Array) -> Array:
        """`block.T @ block`, dense, in the block's precision or better."""
        # With accumulations as long as a row, the partial products are no larger than the block.
        length = max(ACCUMULATION_LENGTHS[get_dtype_name(block)], block.shape[1])
        return self.combine_rows(block, block, length)

    def sum_columns(self, block: Array, weights: Array | None = None) -> Array:
        # A product limits the accumulation length, where `sum` may add a column sequentially.
        if weights is None:
            weights = self.full(block.shape[:1], 1.0, get_dtype_name(block))
        return self.combine_rows(block, weights[:, None])[0, :]

    def sum_column_squares(self, block: Array) -> Array:
        return self.sum_columns(block * block)

    def sum_row_squares(self, block: Array) -> Array:
        return self.sum_column_squares(block.T)

    # Operations on blocks with dropped columns or missing cells.

    def take_columns(self, block: Array, indices: Array) -> Array:
        return self.xp.take(block, indices, axis=1)

    def concat_columns(self, first: Array, second: Array) -> Array:
        return self.xp.concat([first, second], axis=1)

    def zero_masked_columns(self, block: Array, keep: Array) -> Array:
        return self.zero_masked_rows(block.T, keep).T

    def restrict_shift(self, block: Array, shift: Array) -> Array | None:
        """The part of `shift`, if any, that can be subtracted without making the block denser."""
        return shift

    def find_missing(self, block: Array, marker: float | None) -> Array:
        """Whether each floating-point entry is NaN or equals `marker`."""
        is_nan = self.xp.isnan(block)
        return is_nan if marker is None else is_nan | (block == marker)

    def fill_missing(self, block: Array, marker: float | None, fill: Array) -> Array:
        """A copy in the dtype of `fill`, which broadcasts against it and replaces missing cells."""
        values = self.asarray(block, get_dtype_name(fill))
        return self.xp.where(self.find_missing(values, marker), fill, values)

    def fill_from_latent(
        self, block: Array, marker: float | None, latent: Array, decoder: AffineMap
    ) -> Array:
        """`fill_missing` with the rows that a float64 one-factor map makes of `latent`."""
        rows = self.float64_backend.project(latent, decoder.factors[0], decoder.bias)
        return self.fill_missing(block, marker, self.asarray(rows, decoder.dtype))

    def any_in_rows(self, block: Array) -> Array:
        return self.xp.any(block, axis=1)

    def sum_observed(
        self, block: Array, marker: float | None, weights: Array | None
    ) -> tuple[Array, Array]:
        """The float64 weighted sums of each column's observed cells, and its missing weight."""
        values = self.subtract(block, None, "float64")
        filled = self.fill_missing(values, marker, self.full(block.shape[1:], 0.0))
        indicators = self.subtract(self.find_missing(values, marker), None, "float64")
        return self.sum_columns(filled, weights), self.sum_columns(indicators, weights)

    # Operations on dense arrays.

    def subtract_inplace(self, rows: Array, shift: Array) -> Array:
        rows -= shift
        return rows

    def add_outer(self, matrix: Array, left: Array, right: Array) -> Array:
        """Add an outer product, in place where arrays are mutable."""
        matrix += left[:, None] * right
        return matrix

    def set_rows(self, matrix: Array, start: int, rows: Array) -> Array:
        """`matrix` with `rows` written from row `start` on, in place where arrays are mutable."""
        matrix[start : start + rows.shape[0], ...] = rows
        return matrix

    def copy_diagonal(self, matrix: Array) -> Array:
        return self.copy(self.xp.linalg.diagonal(matrix))

    def take_rows(self, matrix: Array, indices: Array) -> Array:
        return self.xp.take(matrix, indices, axis=0)

    def take_from_rows(self, matrix: Array, indices: Array) -> Array:
        """The entry of each row at the index that the column `indices` holds for it."""
        return self.xp.take_along_axis(matrix, indices, axis=1)

    def compute_squared_norm(self, matrix: Array) -> Array | float:
        """The sum of the squares of a float64 matrix's entries."""
        return self.xp.linalg.vector_norm(matrix) ** 2

    def compute_magnitude_bound(self, array: Array) -> Array | float:
        """A scalar no smaller than any entry's magnitude, and finite exactly if they all are."""
        xp = self.xp  # JAX's `max` can skip a NaN.
        return xp.max(xp.where(xp.isnan(array), xp.full_like(array, math.inf), xp.abs(array)))

    def solve_cholesky_factor(self, matrix: Array, vectors: Array) -> Array:
        """`inv(L) @ vectors` for the float64 `matrix = L @ L.T`; not finite if there is no L."""
        factor = self.float64_backend.xp.linalg.cholesky(matrix)
        inverse = self.float64_backend.xp.linalg.inv(factor)
        return self.asarray(inverse, get_dtype_name(vectors)) @ vectors

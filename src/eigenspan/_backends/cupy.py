"""CuPy."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import cupy
import cupyx
import numpy as np
from cupy_backends.cuda.libs import cublas
from cupyx.scipy.linalg import solve_triangular
from typing_extensions import override

from .._dtypes import get_dtype_name
from . import transfer
from .array import KernelError
from .base import Backend
from .cuda import CudaBackend
from .settings import RefCountedSetting, Result, UndoStack

# The values of cudaDataType.
_CUDA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
_ZERO_AND_ONE = {name: np.array([0, 1], name) for name in ("float32", "float64")}


def _disable_tf32(undo_stack: UndoStack) -> None:
    # CUPY_TF32=1 sets this compute type, which `@` obeys. There is no public setter.
    core = cupy._core
    compute_type = core.get_compute_type(np.float32)
    undo_stack.append(functools.partial(core.set_compute_type, np.float32, compute_type))
    core.set_compute_type(np.float32, core._routines_linalg.COMPUTE_TYPE_DEFAULT)


_full_precision = RefCountedSetting(_disable_tf32)


class _StagingBuffer:
    def __init__(self, copy_stream: Any, size: int) -> None:
        self._host_bytes: Any = None
        self._device_bytes = cupy.empty(size, np.uint8)
        self._copy_stream, self._compute_stream = copy_stream, cupy.cuda.get_current_stream()
        self._copied, self._used = cupy.cuda.Event(), cupy.cuda.Event()
        self.release_device_bytes()

    def __del__(self) -> None:
        self._copied.synchronize()  # The pool would reuse the pinned memory mid-copy.

    def acquire_host_bytes(self) -> Any:
        if self._host_bytes is None:
            self._host_bytes = cupyx.empty_pinned(self._device_bytes.size, np.uint8)
        self._copied.synchronize()
        return self._host_bytes

    def start_copy(self, pinned: Any) -> Any:
        target = self._device_bytes[: pinned.nbytes]
        self._copy_stream.wait_event(self._used)
        target.data.copy_from_host_async(pinned.ctypes.data, pinned.nbytes, self._copy_stream)
        self._copied.record(self._copy_stream)
        self._compute_stream.wait_event(self._copied)
        return target.view(pinned.dtype).reshape(pinned.shape)

    def release_device_bytes(self) -> None:
        self._used.record(self._compute_stream)


def _is_pinned(block: Any) -> bool:
    runtime = cupy.cuda.runtime
    return runtime.pointerGetAttributes(block.ctypes.data).type == runtime.memoryTypeHost


@cupy.fuse
def _split_fused(block: Any, shift: Any, scale: Any) -> tuple[Any, Any]:
    values = (block.astype(np.float32) - shift) * scale
    high = values.astype(np.float16)
    return high, (values - high).astype(np.float16)


def _as_column_major(stack: Any) -> tuple[Any, bool, int]:
    """A stack of matrices, whether cuBLAS sees each transposed, and their leading dimension."""
    _, n_rows, n_columns = stack.shape
    _, row_stride, column_stride = (stride // stack.itemsize for stride in stack.strides)
    if min(stack.strides) >= 0:
        if column_stride == 1 and row_stride >= n_columns:
            return stack, True, row_stride
        if row_stride == 1 and column_stride >= n_rows:
            return stack, False, column_stride
    return cupy.ascontiguousarray(stack), True, n_columns


class CuPyBackend(CudaBackend):
    library = "cupy"

    @override
    def get_compute_capability(self) -> tuple[int, int]:
        return divmod(int(self.device.compute_capability), 10)

    @override
    def count_processors(self) -> int:
        import torch

        if not torch.cuda.is_available():
            raise KernelError("Triton needs a CUDA build of torch")
        return self.device.attributes["MultiProcessorCount"]

    @override
    @contextmanager
    def tensor_context(self) -> Iterator[None]:
        import torch

        index = self.device.id
        pointer = cupy.cuda.get_current_stream(index).ptr
        stream = (
            torch.cuda.ExternalStream(pointer, index)
            if pointer
            else torch.cuda.default_stream(index)
        )
        with torch.cuda.device(index), torch.cuda.stream(stream):
            yield

    @override
    def view_as_tensor(self, array: Any) -> Any:
        import torch

        if array is None:
            return None
        array = array.copy() if min(array.strides) < 0 else array  # Tensors have no such strides.
        if get_dtype_name(array) == "bfloat16":
            return torch.from_dlpack(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_dlpack(array)

    @override
    def view_tensor(self, tensor: Any) -> Any:
        return None if tensor is None else cupy.from_dlpack(tensor)

    @override
    def get_memory_bytes(self) -> int:
        return self.device.mem_info[1]

    @override
    @contextmanager
    def device_context(self) -> Iterator[None]:
        # Creation functions ignore `device=`, and `eigh` ignores a failure unless told to raise.
        device = cupy.cuda.Device(self.device.id)
        with super().device_context(), device, cupyx.errstate(linalg="raise"):
            yield

    @override
    def run_in_full_precision(self, function: Callable[..., Result], *args: Any) -> Result:
        with self.device_context():
            return _full_precision.run(self.run_with_fallback, function, *args)

    @override
    def to_numpy(self, array: Any) -> Any:
        return array.get()

    @override
    def import_array(self, array: Any, origin: Backend) -> Any:
        if origin.library == "torch" and origin.is_cuda:
            array = cupy.from_dlpack(array.detach())
        elif origin.library != "cupy":
            array = origin.to_native_numpy(array)
        with cupy.cuda.Device(self.device.id):
            return cupy.asarray(array)

    @override
    def upload_blocks(self, blocks: Iterable[Any]) -> Iterator[Any]:
        create_buffer = functools.partial(_StagingBuffer, cupy.cuda.Stream(non_blocking=True))
        return transfer.stage_blocks(map(self.host.asarray, blocks), create_buffer, _is_pinned)

    @override
    def get_csr_parts(self, array: Any) -> Any:
        if isinstance(array, cupy.ndarray):
            return None
        if array.format != "csr" or not array.has_canonical_format:
            array = array.tocoo(copy=True).tocsr()
        return array.data, array.indices, array.indptr

    @override
    def project(self, block: Any, vectors: Any, bias: Any = None) -> Any:
        product = block @ vectors.T
        if bias is not None:
            product += bias
        return product

    @override
    def take_rows(self, matrix: Any, indices: Any) -> Any:
        return matrix[indices]

    @override
    def compute_magnitude_bound(self, array: Any) -> Any:
        return cupy.maximum(array.max(), -array.min())

    @override
    def solve_cholesky_factor(self, matrix: Any, vectors: Any) -> Any:
        with cupyx.errstate(linalg="ignore"):  # Checking for a failure would synchronize.
            factor = cupy.linalg.cholesky(matrix).astype(vectors.dtype, copy=False)
        return solve_triangular(factor, vectors, lower=True)

    @override
    def split_block(self, block: Any, shift: Any, scale: Any) -> tuple[Any, Any]:
        if get_dtype_name(block) == "bfloat16":  # `fuse` does not support it.
            block = block.astype(np.float32)
        return _split_fused(block, shift, scale)

    @override
    def sum_stack(self, stack: Any) -> Any:
        # `sum` over the first axis is many times slower than this product.
        ones = cupy.ones((len(stack), 1), stack.dtype)
        total = self.combine_rows(stack.reshape(len(stack), -1), ones, 128)
        return cupy.reshape(total, stack.shape[1:])

    @override
    def multiply_stacks(self, left: Any, right: Any) -> Any:
        # `@` copies transposed stacks and column panels, and rounds half-precision results.
        left, is_left_transposed, left_stride = _as_column_major(left)
        right, is_right_transposed, right_stride = _as_column_major(right)
        (n_matrices, length, n_rows), n_columns = left.shape, right.shape[2]
        is_double = left.dtype == np.float64
        dtype = "float64" if is_double else "float32"
        result = cupy.empty((n_matrices, n_rows, n_columns), dtype)
        zero_address = _ZERO_AND_ONE[dtype].ctypes.data
        cuda_type = _CUDA_TYPES[get_dtype_name(left)]
        # In column-major terms the result is right.T @ left.
        cublas.gemmStridedBatchedEx(
            cupy.cuda.device.get_cublas_handle(),
            cublas.CUBLAS_OP_N if is_right_transposed else cublas.CUBLAS_OP_T,
            cublas.CUBLAS_OP_T if is_left_transposed else cublas.CUBLAS_OP_N,
            n_columns, n_rows, length,
            zero_address + result.itemsize,
            right.data.ptr, cuda_type, right_stride, right.strides[0] // right.itemsize,
            left.data.ptr, cuda_type, left_stride, left.strides[0] // left.itemsize,
            zero_address,
            result.data.ptr, _CUDA_TYPES[dtype], n_columns, n_rows * n_columns,
            n_matrices,
            cublas.CUBLAS_COMPUTE_64F if is_double else cublas.CUBLAS_COMPUTE_32F,
            cublas.CUBLAS_GEMM_DEFAULT,
        )  # fmt: skip
        return result


def _get_dense_part(array: Any) -> Any:
    return array if isinstance(array, cupy.ndarray) else array.data


def get_device_key(array: Any) -> Any:
    return _get_dense_part(array).device.id


def create_backend(array: Any, get_backend: Callable[[Any], Backend]) -> Backend:
    return CuPyBackend(_get_dense_part(array), get_backend)


def create_cuda_array(index: int | None) -> Any:
    with cupy.cuda.Device(index):
        return cupy.empty(1)

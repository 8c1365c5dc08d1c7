"""PyTorch."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from typing_extensions import override

from . import transfer
from .base import Backend
from .cuda import CudaBackend
from .settings import RefCountedSetting, Result, UndoStack

_HALF_DTYPES = (torch.float16, torch.bfloat16)
_UNSIGNED_DTYPES = (torch.uint16, torch.uint32, torch.uint64)
_BACKENDS: Any = torch.backends
# Only `fp32_precision` can be read whichever interface the user set TF32 through.
_PRECISION_SETTINGS = (
    (_BACKENDS.cuda.matmul, "fp32_precision", "ieee"),
    (_BACKENDS.mkldnn.matmul, "fp32_precision", "ieee"),
    (_BACKENDS.cuda.matmul, "allow_fp16_accumulation", False),
)


def _disable_reduced_precision(undo_stack: UndoStack) -> None:
    legacy_value = "highest"
    with suppress(RuntimeError):  # Unreadable once the user has used the new interface.
        legacy_value = torch.get_float32_matmul_precision()
    for owner, name, exact_value in _PRECISION_SETTINGS:
        value = getattr(owner, name)
        if value not in (exact_value, "none") or legacy_value != "highest":
            undo_stack.append(functools.partial(_restore_setting, owner, name, value))
            setattr(owner, name, exact_value)
    if legacy_value != "highest":
        # Reading the old interface raises, in any thread, while it disagrees with the new one.
        undo_stack.append(functools.partial(torch.set_float32_matmul_precision, legacy_value))
        torch.set_float32_matmul_precision("highest")


def _restore_setting(owner: Any, name: str, value: Any) -> None:
    # "none" inherits a wider setting, which reads back as if it had been set here.
    if name == "fp32_precision":
        setattr(owner, name, "none")
    if getattr(owner, name) != value:
        setattr(owner, name, value)


_full_precision = RefCountedSetting(_disable_reduced_precision)


def _to_supported_dtype(tensor: Any) -> Any:
    """Converts the dtypes for which torch has few kernels: float8 and wide unsigned integers."""
    if tensor.dtype in _UNSIGNED_DTYPES:
        return tensor.to(torch.int32 if tensor.dtype == torch.uint16 else torch.float64)
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


class TorchBackend(Backend):
    library = "torch"

    def __init__(self, array: Any, get_backend: Callable[[Any], Backend]) -> None:
        super().__init__(array, get_backend)
        self.supports_float64 = self.device.type != "mps"
        self._has_autocast = torch.amp.is_autocast_available(self.device.type)
        if self.device.type == "cpu" and not self.is_cuda:
            self.compute_backend = self.host

    @override
    def run_in_full_precision(self, function: Callable[..., Result], *args: Any) -> Result:
        with self.device_context():
            if self._has_autocast and torch.is_autocast_enabled(self.device.type):
                with torch.autocast(self.device.type, enabled=False):
                    return _full_precision.run(function, *args)
            return _full_precision.run(function, *args)

    @override
    def import_array(self, array: Any, origin: Backend) -> Any:
        if origin.library == "cupy":
            array = torch.from_dlpack(array.copy())  # The copy has no negative strides.
        elif origin.library != "torch":
            array = torch.from_numpy(origin.to_native_numpy(array))
        return array if array.device == self.device else array.to(self.device)

    @override
    def to_numpy(self, array: Any) -> Any:
        if array.itemsize < 4 and array.is_floating_point() and array.dtype != torch.float16:
            array = array.cpu().float()
        return array.numpy(force=True)

    @override
    def prepare_input(self, array: Any) -> Any:
        if array.is_nested:
            raise TypeError(
                "Got a nested tensor, whose components differ in shape. To analyze the rows of all "
                "of them, pass torch.cat(x.unbind())."
            )
        if hasattr(array, "device_mesh"):
            raise TypeError(
                "Got a DTensor. Pass x.full_tensor() on every rank or, if it is sharded by rows, "
                "pass x.to_local() to Moments.update and call eigenspan.distributed.all_reduce."
            )
        return array.detach() if array.requires_grad else array

    @override
    def get_csr_parts(self, array: Any) -> Any:
        if array.layout is torch.strided:
            return None
        if array.layout != torch.sparse_csr:
            array = _to_supported_dtype(array).to_sparse_coo().coalesce().to_sparse_csr()
        return array.values(), array.col_indices(), array.crow_indices()

    @override
    def zero_masked_rows(self, block: Any, keep: Any) -> Any:
        return super().zero_masked_rows(_to_supported_dtype(block), keep)

    @override
    def take_columns(self, block: Any, indices: Any) -> Any:
        return _to_supported_dtype(block).index_select(1, indices)

    @override
    def take_rows(self, matrix: Any, indices: Any) -> Any:
        same_size = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[matrix.itemsize]
        return matrix.view(same_size)[indices].view(matrix.dtype)  # Not every dtype can be indexed.

    @override
    def project(self, block: Any, vectors: Any, bias: Any = None) -> Any:
        return torch.nn.functional.linear(block, vectors, bias)

    @override
    def sum_column_squares(self, block: Any) -> Any:
        return torch.linalg.vector_norm(block, dim=0).square()

    @override
    def add_outer(self, matrix: Any, left: Any, right: Any) -> Any:
        return matrix.addr_(left, right)

    @override
    def compute_magnitude_bound(self, array: Any) -> Any:
        return torch.linalg.vector_norm(array, torch.inf)  # One read, and no temporary.

    @override
    def solve_cholesky_factor(self, matrix: Any, vectors: Any) -> Any:
        if not self.supports_float64:
            return super().solve_cholesky_factor(matrix, vectors)
        factor = torch.linalg.cholesky_ex(matrix)[0].to(vectors.dtype)  # It does not synchronize.
        return torch.linalg.solve_triangular(factor, vectors, upper=False)


class _StagingBuffer:
    def __init__(self, copy_stream: Any, size: int) -> None:
        self._host_bytes: Any = None
        self._device_bytes = torch.empty(size, dtype=torch.uint8, device=copy_stream.device)
        self._device_bytes.record_stream(copy_stream)
        self._copy_stream = copy_stream
        self._compute_stream = torch.cuda.current_stream(copy_stream.device)
        self._copied, self._used = torch.cuda.Event(), torch.cuda.Event()
        self.release_device_bytes()

    def __del__(self) -> None:
        self._copied.synchronize()  # The allocator would reuse the pinned memory mid-copy.

    def acquire_host_bytes(self) -> Any:
        if self._host_bytes is None:
            self._host_bytes = torch.empty_like(self._device_bytes, device="cpu", pin_memory=True)
        self._copied.synchronize()
        return self._host_bytes.numpy()

    def start_copy(self, pinned: Any) -> Any:
        source = torch.from_numpy(pinned)
        target = self._device_bytes[: pinned.nbytes].view(source.dtype).view(source.shape)
        with torch.cuda.stream(self._copy_stream):
            self._copy_stream.wait_event(self._used)
            target.copy_(source, non_blocking=True)
            self._copied.record(self._copy_stream)
        self._compute_stream.wait_event(self._copied)
        return target

    def release_device_bytes(self) -> None:
        self._used.record(self._compute_stream)


class TorchCudaBackend(TorchBackend, CudaBackend):
    @override
    def get_compute_capability(self) -> tuple[int, int]:
        return torch.cuda.get_device_capability(self.device)

    @override
    def count_processors(self) -> int:
        return torch.cuda.get_device_properties(self.device).multi_processor_count

    @override
    def tensor_context(self) -> Any:
        return torch.cuda.device(self.device)

    @override
    def run_in_full_precision(self, function: Callable[..., Result], *args: Any) -> Result:
        return super().run_in_full_precision(self.run_with_fallback, function, *args)

    @override
    def get_memory_bytes(self) -> int:
        return torch.cuda.get_device_properties(self.device).total_memory

    @override
    def upload_blocks(self, blocks: Iterable[Any]) -> Iterator[Any]:
        return transfer.stage_blocks(
            map(self.host.asarray, blocks),
            functools.partial(_StagingBuffer, torch.cuda.Stream(self.device)),
            lambda block: torch.from_numpy(block).is_pinned(),
        )

    @override
    def multiply_stacks(self, left: Any, right: Any) -> Any:
        if left.dtype in _HALF_DTYPES and left.is_cuda:
            return torch.bmm(left.mT, right, out_dtype=torch.float32)
        return super().multiply_stacks(left, right)

    @override
    def split_block(self, block: Any, shift: Any, scale: Any) -> tuple[Any, Any]:
        values = torch.addcmul(-shift * scale, _to_supported_dtype(block), scale)
        high = values.half()
        return high, torch.sub(values, high, out=torch.empty_like(high))


def get_device_key(array: Any) -> Any:
    return array.device


def create_backend(array: Any, get_backend: Callable[[Any], Backend]) -> Backend:
    backend_type = TorchCudaBackend if array.is_cuda else TorchBackend
    return backend_type(torch.empty(0, device=array.device), get_backend)


def create_cuda_array(index: int | None) -> Any:
    device_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (index or 0) >= device_count:
        raise RuntimeError(f"sees {device_count} CUDA devices")
    return torch.empty(0, device="cuda" if index is None else f"cuda:{index}")

"""What torch and CuPy share on an NVIDIA GPU: the choice of kernels, and the fallback."""

import functools
import os
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from typing_extensions import override

from .._dtypes import get_dtype_name
from . import kernels, tuning
from .array import Array, KernelError
from .base import Backend
from .cublas import PLAIN_PRODUCTS, SPLIT_PRODUCT, calibrate_kernel, needs_no_conversion
from .kernels import KernelTable
from .settings import Result

DEFAULT_KERNELS = "cublas"
_MAX_PANEL_COUNT = 8
_PANEL_ALIGNMENT = 256


class CudaBackend(Backend):
    is_cuda = True
    tuning = tuning.GPU
    supports_float64 = True

    @functools.cached_property
    @override
    def kernels(self) -> KernelTable:
        return self.create_kernels(os.environ.get("EIGENSPAN_KERNELS") or None)

    def create_kernels(self, name: str | None) -> KernelTable:
        if name not in (None, "triton", "cublas"):
            raise ValueError(f"EIGENSPAN_KERNELS must be 'triton' or 'cublas'; got {name!r}.")
        if (name or DEFAULT_KERNELS) == "triton" and self.get_compute_capability() >= (8, 0):
            try:
                from .triton.table import TritonKernels

                return TritonKernels(self).create_table()
            except (ImportError, KernelError) as error:
                if name is not None:
                    _warn_of_fallback(error)
        return self._cublas_kernels

    @functools.cached_property
    def _cublas_kernels(self) -> KernelTable:
        products = PLAIN_PRODUCTS
        if self.get_compute_capability() >= (8, 0):
            split = self.run_in_full_precision(calibrate_kernel, self, SPLIT_PRODUCT)
            products = products if split is None else (split, *products)
        return kernels.GENERIC._replace(products=products, is_affine_fused=needs_no_conversion)

    def run_with_fallback(self, function: Callable[..., Result], *args: Any) -> Result:
        """Call `function`. If a Triton kernel fails, call it again, and use cuBLAS from then on."""
        try:
            return function(*args)
        except KernelError as error:
            if self.kernels is not self._cublas_kernels:
                self.kernels = self._cublas_kernels
                _warn_of_fallback(error)
        return function(*args)

    def get_compute_capability(self) -> tuple[int, int]:
        raise NotImplementedError

    def count_processors(self) -> int:
        """The device's streaming multiprocessors. Raises KernelError if torch cannot use it."""
        raise NotImplementedError

    def tensor_context(self) -> AbstractContextManager[Any]:
        """Makes torch, and with it Triton, use this library's current device and stream."""
        raise NotImplementedError

    def view_as_tensor(self, array: Any) -> Any:
        """A torch tensor that shares the array's memory. None stays None."""
        return array

    def view_tensor(self, tensor: Any) -> Any:
        """The inverse of `view_as_tensor`."""
        return tensor

    def split_block(self, block: Array, shift: Array, scale: Array) -> tuple[Array, Array]:
        """`(block - shift) * scale` as the sum of two float16 arrays, which keeps 22 bits.

        The method is Ootomo and Yokota's (2022).
        """
        values = (self.asarray(block, "float32") - shift) * scale
        high = self.asarray(values, "float16")
        return high, self.asarray(values - high, "float16")

    @override
    def compute_cross_products(self, block: Array) -> Array:
        """From only the column panels on and above the diagonal."""
        size = block.shape[1]
        panel_width = _PANEL_ALIGNMENT * -(-size // (_MAX_PANEL_COUNT * _PANEL_ALIGNMENT))
        if size < 2 * panel_width:
            return self.combine_rows(block, block)
        dtype = "float64" if get_dtype_name(block) == "float64" else "float32"
        result = self.empty((size, size), dtype)
        for start in range(0, size, panel_width):
            stop = start + panel_width
            panel = self.combine_rows(block[:, start:], block[:, start:stop])
            result[start:stop, start:] = panel
            result[stop:, start:stop] = panel[:, panel_width:].T
        return result


def _warn_of_fallback(error: Exception) -> None:
    warnings.warn(
        f"eigenspan cannot use its Triton kernels on this machine, and uses cuBLAS, which is as "
        f"accurate but slower: {error}. Set EIGENSPAN_KERNELS=cublas to silence this warning.",
        stacklevel=2,
    )

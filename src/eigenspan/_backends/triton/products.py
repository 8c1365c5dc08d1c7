"""The passes behind each `ProductKernel`: slices are converted, and their products accumulated."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..._dtypes import get_dtype_name
from ..kernels import Block, BlockTransform, Products
from . import narrow, symmetric
from .launch import TILE_SIZE, Device, is_supported_dtype
from .operands import Converter, Encoding, iterate_slices

if TYPE_CHECKING:
    from ..cuda import CudaBackend


def accumulate_products(
    device: Device,
    encoding: Encoding,
    n_parts: int,
    is_gram: bool,
    backend: Any,
    blocks: Iterator[Block],
    transform: BlockTransform,
) -> Products:
    if transform.scale is None:
        encoding, n_parts = "none", 1
    max_narrow_size = 0 if encoding == "digits" else TILE_SIZE

    def get_length(values: Any) -> int:
        size = values.shape[1]
        if size <= max_narrow_size and is_supported_dtype(get_dtype_name(values)):
            return narrow.get_max_length(device, size)
        if encoding != "digits":
            return _get_buffer_length(device, size, 2 * n_parts)
        max_length = symmetric.MAX_INTEGER_TERMS * symmetric.count_runs(device, size)
        return min(max_length, _get_buffer_length(device, size, n_parts))

    with backend.tensor_context():
        slices = iterate_slices(backend, blocks, transform, is_gram, get_length)
        first = next(slices)
        slices = itertools.chain([first], slices)
        if first.values.shape[1] <= max_narrow_size:
            fused = narrow.NarrowProduct(device, first, encoding)
            for part in slices:
                fused.add(part)
            return _collect(backend, fused.finish(), fused.statistics, encoding == "stochastic")
        converter = Converter(device, first, encoding, n_parts)
        product = symmetric.SymmetricProduct(device, first.values, n_parts)
        for part in slices:
            operand = None if encoding == "none" and is_gram else converter.convert(part)
            product.add(symmetric.to_operand(part.values) if operand is None else operand)
        return _collect(backend, product.finish(), converter.statistics, encoding == "stochastic")


def accumulate_squares(
    device: Device, backend: Any, blocks: Iterator[Block], transform: BlockTransform
) -> Products:
    def get_length(values: Any) -> int:
        return _get_buffer_length(device, values.shape[1], 2)

    with backend.tensor_context():
        slices = iterate_slices(backend, blocks, transform, False, get_length)
        converter = Converter(device, first := next(slices), "none", 1)
        for part in itertools.chain([first], slices):
            converter.convert(part)
        return _collect(backend, converter.statistics[:, 2].sum(0), converter.statistics, True)


def _get_buffer_length(device: Device, size: int, element_bytes: int) -> int:
    return max(1, device.settings.buffer_bytes // (max(size, 64) * element_bytes * 128)) * 128


def _collect(
    backend: "CudaBackend", matrix: Any, statistics: Any, has_magnitudes: bool
) -> Products:
    magnitudes = statistics[:, 1].amax(0) if has_magnitudes else None
    return Products(*map(backend.view_tensor, (matrix, statistics[:, 0].sum(0), magnitudes)))

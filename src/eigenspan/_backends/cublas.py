"""The symmetric products on an NVIDIA GPU through cuBLAS, and the measurement of their errors."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from . import kernels
from .array import Array
from .base import Backend
from .kernels import Block, BlockTransform, ProductKernel, Products, sum_partials

# Below this size, splitting a block costs more than it saves in the product.
_MIN_SPLIT_SIZE = 256
# A device whose products err by more than this would fail the tolerance on too many inputs.
MAX_TENSOR_CORE_ERROR = 3e-5
# Float16 values near 2⁻²⁴, the smallest, err as much as this mean square does by truncation.
FLOAT16_UNDERFLOW = 2.0**-12
# The cross term is 2⁻¹¹ of the total, so its truncation error is negligible.
_CROSS_TERM_LENGTH = 16384
# A GPU's accumulations are longer than a CPU's.
PLAIN_PRODUCTS = kernels.create_plain_products(192)


def needs_no_conversion(input_dtype: str, affine: kernels.AffineMap) -> bool:
    return input_dtype == affine.dtype and affine.shift is None and len(affine.factors) == 1


def _split(backend: Any, values: Array, transform: BlockTransform) -> tuple[Array, ...]:
    if transform.scale is None:
        return (values,)
    shift = transform.scale * 0 if transform.shift is None else transform.shift
    return backend.split_block(values, shift, transform.scale)


def _multiply_parts(backend: Backend, high: Array, low: Array | None = None) -> Array:
    """`Z.T @ Z` for Z = high + low. `low.T @ low` is below float32's rounding, and omitted."""
    total = backend.compute_cross_products(high)
    if low is not None:
        cross_term = backend.combine_rows(low, high, _CROSS_TERM_LENGTH)
        total += cross_term + cross_term.T
    return total


def _accumulate_split_moments(
    backend: Backend, blocks: Iterator[Block], transform: BlockTransform
) -> Products:
    def compute_partial(block: Block) -> tuple[Array, Array]:
        parts = _split(backend, block.values, transform)
        # Tensor cores need operands of at least eight columns.
        ones = backend.xp.ones((parts[0].shape[0], 8), dtype=parts[0].dtype, device=backend.device)
        first, *others = (backend.combine_rows(part, ones)[0, :] for part in parts)
        return _multiply_parts(backend, *parts), sum(others, first)

    return Products(*sum_partials(backend, map(compute_partial, blocks)))


def _accumulate_split_gram(
    backend: Backend, blocks: Iterator[Block], transform: BlockTransform
) -> Products:
    def compute_partial(block: Block) -> tuple[Array]:
        parts = _split(backend, block.values, transform.select_columns(block.span))
        return (_multiply_parts(backend, *(part.T for part in parts)),)

    return Products(*sum_partials(backend, map(compute_partial, blocks)))


def _explain_unsupported_split(size: int, is_weighted: bool) -> str | None:
    if size < _MIN_SPLIT_SIZE:
        return f"the product has fewer than {_MIN_SPLIT_SIZE} columns"
    return "it takes no weights" if is_weighted else None


SPLIT_PRODUCT = PLAIN_PRODUCTS[0]._replace(
    name="split float16",
    underflow=FLOAT16_UNDERFLOW,
    accumulate_moments=_accumulate_split_moments,
    accumulate_gram=_accumulate_split_gram,
    explain_unsupported=_explain_unsupported_split,
    uses_tensor_cores=True,
)


def measure_product_error(backend: Backend, kernel: ProductKernel, size: int = 256) -> float:
    """The relative error on a test block, doubled because repeated values can double it.

    Each generation of tensor cores truncates in its own way. A kernel that rounds its operand gets
    values that it can represent.
    """
    values = np.random.default_rng(0).uniform(-250, 750, (2048, size)).astype(np.float32)
    is_rounded = kernel.rounding_step or kernel.fixed_point_bits
    rows = backend.asarray(np.round(values) if is_rounded else values)
    vectors = (backend.full((size,), value, kernel.dtype) for value in (0, 1))
    block, transform = (
        Block(rows, None, slice(0, len(values))),
        BlockTransform(kernel.dtype, *vectors),
    )
    actual = kernel.accumulate_moments(backend, iter([block]), transform).cross_products
    expected = backend.compute_cross_products(backend.asarray(rows, "float64"))
    expected = expected if actual.ndim == 2 else backend.copy_diagonal(expected)
    return 2 * float(backend.xp.max(abs(actual - expected)) / backend.xp.max(expected))


def calibrate_kernel(backend: Backend, kernel: ProductKernel) -> ProductKernel | None:
    """The kernel with its error on this device, or None if that is too large or it cannot run."""
    try:
        error = measure_product_error(backend, kernel)
    except (RuntimeError, TypeError):
        return None
    if not error <= MAX_TENSOR_CORE_ERROR:
        return None
    return kernel._replace(relative_error=max(kernel.relative_error, error))

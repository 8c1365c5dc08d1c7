"""The block kernels: their interface, and the reference implementations.

A kernel takes whole blocks, and reads nothing back from the device. `tests/backends` runs every
implementation against float64.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from .._dtypes import UNIT_ROUNDOFF
from .array import Array

if TYPE_CHECKING:
    from .base import Backend


class Block(NamedTuple):
    """Consecutive rows or columns, in the input dtype, on the device that computes."""

    values: Array
    weights: Array | None
    """One float64 weight per row. Except for a fused kernel, a row of weight 0 holds zeros."""
    span: slice
    """Which rows or columns these are."""


class BlockTransform(NamedTuple):
    """Turns a block into √weights · (values − shift) · scale. Both vectors are in `dtype`."""

    dtype: str
    shift: Array | None = None
    scale: Array | None = None

    def select_columns(self, span: slice) -> "BlockTransform":
        shift, scale = (None if each is None else each[span] for each in (self.shift, self.scale))
        return BlockTransform(self.dtype, shift, scale)


class AffineMap(NamedTuple):
    """`(x − shift) @ factors[0].T @ factors[1].T ... + bias`, with every array in `dtype`."""

    dtype: str
    shift: Array | None
    factors: tuple[Array, ...]
    bias: Array


class Products(NamedTuple):
    """Float64 sums over the transformed blocks Z."""

    cross_products: Array
    """Zᵀ·Z, its diagonal, or Z·Zᵀ."""
    column_sums: Array | None = None
    """√weightsᵀ·Z."""
    max_magnitudes: Array | None = None
    """Of each column of Z, from a kernel that rounds stochastically, or for one in fixed point."""


class ProductKernel(NamedTuple):
    """The symmetric products at one precision level, and their error bound."""

    name: str
    dtype: str
    """Of the `BlockTransform` that it takes."""
    relative_error: float
    """Bounds the error of a sum of products, relative to the sum of their magnitudes."""
    accumulate_moments: Callable[["Backend", Iterator[Block], BlockTransform], Products]
    """Zᵀ·Z and the column sums, over blocks of rows."""
    accumulate_squares: Callable[["Backend", Iterator[Block], BlockTransform], Products]
    """The diagonal of Zᵀ·Z and the column sums, in `dtype` and without a scale."""
    accumulate_gram: Callable[["Backend", Iterator[Block], BlockTransform], Products]
    """Z·Zᵀ, over blocks of columns."""
    explain_unsupported: Callable[[int, bool], str | None] = lambda size, is_weighted: None
    """Why it does not take a product of that size, with or without weights; None if it does."""
    uses_tensor_cores: bool = False
    """If so, Z must be scaled to deviations near 4, and the errors are biased toward zero.

    Half-precision blocks without a shift and a scale are multiplied as they are."""
    underflow: float = 0.0
    """The mean square of a scaled Z below which float16's range limits the accuracy."""
    rounding_step: float = 0.0
    """The relative spacing to which it rounds Z stochastically."""
    is_fused: bool = False
    """Whether it takes blocks of any length without temporaries, and ignores rows of weight 0."""
    fixed_point_bits: int = 0
    """If not 0, it rounds Z to integers, whose magnitudes must not exceed 2 to this power."""


class KernelTable(NamedTuple):
    products: tuple[ProductKernel, ...]
    """By increasing precision. The last two are in plain float32 and float64."""
    apply_covariance: Callable[["Backend", Block, AffineMap], tuple[Array, Array]]
    apply_affine: Callable[["Backend", Array, AffineMap], Array]
    compute_top_eigenpairs: Callable[
        ["Backend", Array, int, Callable[[Array], int] | None], tuple[Array, Array]
    ]
    densify_csr: Callable[["Backend", Array, Array, Array, slice], Array]
    is_affine_fused: Callable[[str, AffineMap], bool] = lambda input_dtype, affine: False
    """Whether `apply_affine` allocates nothing but its result."""
    squares_error: float = 192 * UNIT_ROUNDOFF["float32"]
    """The relative error of `accumulate_squares` in float32."""
    fixed_point_products: tuple[ProductKernel, ...] = ()
    """By increasing precision: faster substitutes for float64, for data that is read only once."""

    def get_plain_product(self, dtype: str) -> ProductKernel:
        return self.products[-1 if dtype == "float64" else -2]


def transform_block(
    backend: "Backend", block: Block, transform: BlockTransform
) -> tuple[Array, Array | None]:
    """The transformed block, and the square roots of its weights."""
    dtype, shift, scale = transform
    values = backend.subtract(block.values, shift, dtype)
    if scale is not None:
        values = backend.multiply(values, scale, 1)
    if block.weights is None:
        return values, None
    sqrt_weights = backend.asarray(block.weights**0.5, dtype)
    return backend.multiply(values, sqrt_weights, 0), sqrt_weights


def sum_partials(backend: "Backend", partials: Iterable[tuple[Array, ...]]) -> tuple[Array, ...]:
    """The float64 sums of one or more tuples of arrays. The first tuple may be overwritten."""
    float64_backend = backend.float64_backend
    totals: list[Array] = []
    for partial in partials:
        if not totals:
            totals = [float64_backend.asarray(each, "float64") for each in partial]
        else:
            for index in range(len(partial)):
                totals[index] += float64_backend.asarray(partial[index])
        del partial  # Frees it before the next is computed.
    return tuple(totals)


def accumulate_moments(
    backend: "Backend", blocks: Iterator[Block], transform: BlockTransform, diagonal: bool = False
) -> Products:
    multiply = backend.sum_column_squares if diagonal else backend.compute_cross_products

    def compute_partial(block: Block) -> tuple[Array, Array]:
        values, sqrt_weights = transform_block(backend, block, transform)
        return multiply(values), backend.sum_columns(values, sqrt_weights)

    return Products(*sum_partials(backend, map(compute_partial, blocks)))


def accumulate_gram(
    backend: "Backend", blocks: Iterator[Block], transform: BlockTransform
) -> Products:
    def compute_partial(block: Block) -> tuple[Array]:
        values, _ = transform_block(backend, block, transform.select_columns(block.span))
        return (backend.compute_cross_products(values.T),)

    return Products(*sum_partials(backend, map(compute_partial, blocks)))


def apply_covariance(backend: "Backend", block: Block, affine: AffineMap) -> tuple[Array, Array]:
    """Sᵀ·(values − shift) and the column sums of S, the weighted scores under a one-factor map."""
    values = backend.subtract(block.values, affine.shift, affine.dtype)
    scores = backend.project(values, affine.factors[0], affine.bias)
    if block.weights is not None:
        scores = scores * backend.asarray(block.weights, affine.dtype)[:, None]
    return backend.combine_rows(values, scores), backend.sum_columns(scores)


def apply_affine(backend: "Backend", block: Array, affine: AffineMap) -> Array:
    values = backend.subtract(block, affine.shift, affine.dtype)
    for factor in affine.factors[:-1]:
        values = backend.project(values, factor)
    return backend.project(values, affine.factors[-1], affine.bias)


def compute_top_eigenpairs(
    backend: "Backend", matrix: Array, max_count: int, choose_count: Callable[[Array], int] | None
) -> tuple[Array, Array]:
    """The `max_count` largest eigenvalues of a symmetric matrix, and their eigenvectors as rows.

    An implementation may pass all the eigenvalues, descending and on the host, to `choose_count`,
    and return only that many.
    """
    xp, start = backend.xp, matrix.shape[0] - max_count
    eigenvalues, eigenvectors = xp.linalg.eigh(matrix)
    return xp.flip(eigenvalues[start:], axis=0), xp.flip(eigenvectors[:, start:].T, axis=0)


def densify_csr(
    backend: "Backend", values: Array, indices: Array, pointers: Array, columns: slice
) -> Array:
    """Those columns of a CSR matrix, for a library whose arrays take integer-array indices."""
    xp, n_columns = backend.xp, columns.stop - columns.start
    entries = xp.arange(values.shape[0], dtype=pointers.dtype, device=backend.device)
    rows = xp.searchsorted(pointers[1:], entries, side="right")
    # Entries outside the columns go to a spare one, since selecting them would synchronize.
    indices = backend.asarray(indices, "int64") - columns.start
    is_inside = (indices >= 0) & (indices < n_columns)
    indices = xp.where(is_inside, indices, xp.full_like(indices, n_columns))
    shape = pointers.shape[0] - 1, n_columns + 8
    dense = xp.zeros(shape, dtype=values.dtype, device=backend.device)
    dense[rows, indices] = values
    return dense[:, :n_columns]


def create_plain_products(roundoff_count: float) -> tuple[ProductKernel, ...]:
    """The float32 and float64 kernels, whose errors are at most that many unit roundoffs."""
    accumulate_squares = functools.partial(accumulate_moments, diagonal=True)
    functions = accumulate_moments, accumulate_squares, accumulate_gram
    return tuple(
        ProductKernel(dtype, dtype, roundoff_count * UNIT_ROUNDOFF[dtype], *functions)
        for dtype in ("float32", "float64")
    )


# A sum of products errs by about 3 unit roundoffs on continuous data. On discrete data the same
# rounding error repeats; `python -m benchmarks.calibrate` measures that.
GENERIC = KernelTable(
    create_plain_products(128), apply_covariance, apply_affine, compute_top_eigenpairs, densify_csr
)

"""Y as an operator: products with it, from passes over the data that never form it."""

import operator
from collections.abc import Callable, Iterator

from .._backends import Array
from .._backends.kernels import (
    AffineMap,
    Block,
    BlockTransform,
    ProductKernel,
    sum_partials,
    transform_block,
)
from . import moments, planner
from .columns import ColumnTransform
from .source import BlockSource, PassConfig


def add_tuples(first: tuple[Array, ...], second: tuple[Array, ...]) -> tuple[Array, ...]:
    return tuple(map(operator.iadd, first, second))


class CovarianceOperator:
    def __init__(
        self,
        source: BlockSource,
        columns: ColumnTransform,
        dtype: str,
        kernel: ProductKernel | None = None,
    ) -> None:
        """`kernel` is the one that will form a symmetric product with the same shift, if any."""
        self.source, self.columns, self.dtype = source, columns, dtype
        self.backend = source.backend.for_dtype(dtype)
        self.float64_backend = source.backend.float64_backend
        center, variances = columns.get_center_and_variances()
        is_free = moments.is_shift_free(
            source, kernel or self.backend.kernels.get_plain_product(dtype)
        )
        self.shift = moments.choose_shift(source, dtype, center, None if is_free else variances)
        self.remaining_center = columns.subtract_from_center(self.shift)

    def get_mean_squares(self) -> Array:
        """Of the columns of the shifted and scaled blocks, which the rounding errors scale with."""
        offsets = self.columns.apply_scale(self.remaining_center)
        return self.columns.variances + offsets * offsets

    def create_score_map(self, vectors: Array) -> AffineMap:
        """From a block to its rows of `Y @ vectors.T`."""
        backend, dtype = self.backend, self.dtype
        scaled = self.columns.apply_scale(self.float64_backend.asarray(vectors, "float64"))
        bias = -(scaled @ self.float64_backend.asarray(self.remaining_center))
        factor = backend.prepare_vectors(backend.asarray(scaled, dtype))
        return AffineMap(dtype, self.shift, (factor,), backend.asarray(bias, dtype))

    def _sum_blocks(
        self, compute_partial: Callable[[Block], tuple[Array, ...]], n_vectors: int, n_products: int
    ) -> tuple[Array, ...]:
        def work(blocks: Iterator[Block]) -> tuple[Array, ...]:
            return sum_partials(self.backend, map(compute_partial, blocks))

        return self.source.reduce_blocks(work, add_tuples, self._configure(n_vectors, n_products))

    def _configure(self, n_vectors: int, n_products: int) -> PassConfig:
        state_bytes = 12 * n_vectors * self.source.shape[1]
        operations = 2 * n_products * n_vectors + 20
        return PassConfig(self.dtype, 4096, operations, state_bytes, n_outputs=n_vectors)

    def matmat(self, vectors: Array, sample: Block | None = None) -> Array:
        """`vectors @ cov(Y)` in float64, from one pass. A sample stands in for all the rows."""
        backend, affine = self.backend, self.create_score_map(vectors)

        def compute_partial(block: Block) -> tuple[Array, ...]:
            return backend.kernels.apply_covariance(backend, block, affine)

        if sample is None:
            images, score_sums = self._sum_blocks(compute_partial, vectors.shape[0], 2)
        else:
            images, score_sums = sum_partials(backend, [compute_partial(sample)])
        remaining_center = self.float64_backend.asarray(self.remaining_center)
        images = self.float64_backend.add_outer(images, -score_sums, remaining_center)
        return self.columns.apply_scale(images) / (self.columns.total_weight - 1)

    def compute_variances_along(self, vectors: Array) -> Array:
        backend, affine = self.backend, self.create_score_map(vectors)

        def compute_partial(block: Block) -> tuple[Array, ...]:
            scores = backend.kernels.apply_affine(backend, block.values, affine)
            if block.weights is not None:
                scores = scores * backend.asarray(block.weights**0.5, self.dtype)[:, None]
            return (backend.sum_column_squares(scores),)

        (squares,) = self._sum_blocks(compute_partial, vectors.shape[0], 1)
        return squares / (self.columns.total_weight - 1)

    def compute_scores(self, vectors: Array) -> Array:
        """`Y @ vectors.T`."""
        backend, affine = self.backend, self.create_score_map(vectors)

        def work(blocks: Iterator[Block]) -> list[Array]:
            return [backend.kernels.apply_affine(backend, each.values, affine) for each in blocks]

        config = self._configure(vectors.shape[0], 1)
        return backend.xp.concat(self.source.reduce_blocks(work, operator.add, config))

    def get_block_transform(self) -> BlockTransform:
        """Up to `remaining_center`, it turns a block into Y times the roots of the weights."""
        scale = self.columns.inverse_scale
        scale = None if scale is None else self.backend.asarray(scale, self.dtype)
        return BlockTransform(self.dtype, self.shift, scale)

    def combine_rows(self, coefficients: Array) -> Array:
        """`coefficients @ (√weights · Y)`, for coefficients that are orthogonal to `√weights`."""
        backend, transform = self.backend, self.get_block_transform()
        coefficients = backend.asarray(coefficients, self.dtype).T
        # Scaling the result and the coefficients instead saves two passes over each block.
        if (weights := self.source.weights.values) is not None:
            coefficients = coefficients * backend.asarray(weights**0.5, self.dtype)[:, None]

        def combine(block: Block) -> Array:
            shift = transform.select_columns(block.span).shift
            return backend.combine_rows(
                backend.subtract(block.values, shift, self.dtype), coefficients
            )

        length = max(1024, planner.get_streaming_block_length(self.source.shape[0]))
        config = PassConfig(self.dtype, length, 20 + 2 * coefficients.shape[1], axis=1)
        parts = self.source.reduce_blocks(
            lambda blocks: [*map(combine, blocks)], operator.add, config
        )
        combined = self.float64_backend.asarray(backend.xp.concat(parts, axis=1), "float64")
        return self.columns.apply_scale(combined)

    def sum_row_squares(self) -> Array:
        """Of the transformed blocks, accumulated in float64."""
        backend, transform = self.float64_backend, self.get_block_transform()

        def compute_partial(block: Block) -> tuple[Array, ...]:
            values, _ = transform_block(self.backend, block, transform.select_columns(block.span))
            backend64 = self.backend.for_dtype("float64")
            return (backend64.sum_column_squares(backend64.subtract(values, None, "float64").T),)

        length = planner.get_streaming_block_length(self.source.shape[0])
        return self.source.reduce_blocks(
            lambda blocks: sum_partials(backend, map(compute_partial, blocks)),
            add_tuples,
            PassConfig("float64", length, 40, axis=1),
        )[0]

    def densify(self, block: Block, axis: int) -> Array:
        """A block of Y itself, without weights."""
        span, backend = block.span if axis else slice(None), self.backend
        dtype, shift, scale = self.get_block_transform().select_columns(span)
        values = backend.to_dense(backend.subtract(block.values, shift, dtype))
        values = values - backend.asarray(self.remaining_center[span], dtype)
        return values if scale is None else values * scale

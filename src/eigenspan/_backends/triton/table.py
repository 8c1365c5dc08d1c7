"""The kernel table. Each kernel is checked against float64 when it is first used."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._dtypes import FLOAT32_EXACT_DTYPES, UNIT_ROUNDOFF, get_dtype_name
from .. import cublas, kernels
from ..array import Array, KernelError
from ..kernels import AffineMap, Block, BlockTransform, KernelTable, ProductKernel, Products
from . import affine, products, sparse
from .launch import TILE_SIZE, Device, LaunchSettings, get_launch_settings, is_supported_dtype
from .operands import Encoding

if TYPE_CHECKING:
    from ..cuda import CudaBackend

# Up to this size the second float16 product costs nothing beside reading the data.
_MAX_UNROUNDED_SIZE = 64
_MAX_AFFINE_ERROR = 16 * UNIT_ROUNDOFF["float32"]


class TritonKernels:
    def __init__(self, backend: "CudaBackend", settings: LaunchSettings | None = None) -> None:
        settings = settings or get_launch_settings(backend.get_compute_capability())
        self._backend, self._device = backend, Device(settings, backend.count_processors())
        self._checked: set[Any] = set()

    def create_table(self) -> KernelTable:
        single, double = cublas.PLAIN_PRODUCTS
        stochastic = cublas.SPLIT_PRODUCT._replace(
            name="stochastic float16", rounding_step=2.0**-10
        )
        fixed_point = (
            self._fuse(
                double._replace(name=f"{count} int8 digits", fixed_point_bits=8 * count - 2),
                *("digits", count, min_size),
            )
            for count, min_size in self._device.settings.min_fixed_point_sizes.items()
        )
        return kernels.GENERIC._replace(
            products=(
                self._fuse(stochastic, "stochastic", 1, _MAX_UNROUNDED_SIZE + 1),
                self._fuse(cublas.SPLIT_PRODUCT, "split", 2, 1),
                single._replace(accumulate_squares=self._accumulate_squares),
                double,
            ),
            fixed_point_products=tuple(fixed_point),
            apply_affine=self._apply_affine,
            is_affine_fused=self._is_affine_fused,
            densify_csr=self._densify_csr,
        )

    def _check_once(self, name: str, bound: float, measure_error: Any, *args: Any) -> None:
        if (name, *args) not in self._checked:
            if not (error := measure_error(*args)) <= bound:
                raise KernelError(f"the {name} kernel errs by {error:.1e}, not {bound:.1e} or less")
            self._checked.add((name, *args))

    def _fuse(
        self, kernel: ProductKernel, encoding: Encoding, n_parts: int, min_size: int
    ) -> ProductKernel:
        run = functools.partial(products.accumulate_products, self._device, encoding, n_parts)
        unchecked = kernel._replace(accumulate_moments=functools.partial(run, False))
        measure = functools.partial(cublas.measure_product_error, self._backend, unchecked)

        def accumulate(is_gram: bool, backend: Any, blocks: Any, transform: Any) -> Products:
            def check(block: Block) -> Block:
                size = min(block.values.shape[0 if is_gram else 1], 2 * TILE_SIZE)
                self._check_once(kernel.name, kernel.relative_error, measure, size)
                return block

            return run(is_gram, backend, map(check, blocks), transform)

        return kernel._replace(
            accumulate_moments=functools.partial(accumulate, False),
            accumulate_gram=functools.partial(accumulate, True),
            explain_unsupported=lambda size, is_weighted: (
                None if size >= min_size else f"another kernel is faster below size {min_size}"
            ),
            is_fused=True,
        )

    def _accumulate_squares(
        self, backend: Any, blocks: Iterator[Block], transform: BlockTransform
    ) -> Products:
        run = functools.partial(products.accumulate_squares, self._device)
        kernel = cublas.PLAIN_PRODUCTS[0]._replace(accumulate_moments=run)
        self._check_once(
            "squares", kernel.relative_error, lambda: cublas.measure_product_error(backend, kernel)
        )
        return run(backend, blocks, transform)

    def _is_affine_faster(self, input_dtype: str, affine_map: AffineMap) -> bool:
        width = min(affine_map.factors[0].shape)
        is_single = affine_map.dtype == "float32" and input_dtype in FLOAT32_EXACT_DTYPES
        return is_single and 0 < width <= self._device.settings.max_affine_width

    def _is_affine_fused(self, input_dtype: str, affine_map: AffineMap) -> bool:
        if not self._is_affine_faster(input_dtype, affine_map):
            return cublas.needs_no_conversion(input_dtype, affine_map)
        return len(affine_map.factors) == 1 and is_supported_dtype(input_dtype)

    def _apply_affine(self, backend: Any, block: Array, affine_map: AffineMap) -> Array:
        (_, shift, factors, bias), (n_rows, n_inputs) = affine_map, block.shape
        # Launching a Triton kernel takes longer than a small product does.
        is_small = (
            n_rows * n_inputs * max(64, factors[0].shape[0]) <= backend.tuning.small_operations
        )
        if is_small or not self._is_affine_faster(get_dtype_name(block), affine_map):
            return kernels.apply_affine(backend, block, affine_map)
        self._check_once("affine", _MAX_AFFINE_ERROR, self._measure_affine_error)
        for factor in factors[:-1]:
            block, shift = self._project(block, shift, factor, None), None
        return self._project(block, shift, factors[-1], bias)

    def _project(self, block: Array, shift: Any, factor: Array, bias: Any) -> Array:
        backend = self._backend
        output = backend.empty((block.shape[0], factor.shape[0]), "float32")
        with backend.tensor_context():
            tensors = map(backend.view_as_tensor, (block, shift, factor, bias, output))
            affine.write_affine(self._device, *tensors)
        return output

    def _measure_affine_error(self) -> float:
        backend, rng = self._backend, np.random.default_rng(0)
        rows, factor, bias = (rng.random(shape, np.float32) for shape in ((64, 256), (64, 256), 64))
        actual = self._project(backend.asarray(rows), None, *map(backend.asarray, (factor, bias)))
        expected = rows.astype(np.float64) @ factor.T + bias
        return float(abs(backend.to_numpy(actual) / expected - 1).max())

    def _densify_csr(
        self, backend: Any, values: Array, indices: Array, pointers: Array, columns: slice
    ) -> Array:
        shape = pointers.shape[0] - 1, columns.stop - columns.start
        output = backend.full(shape, 0, get_dtype_name(values))
        if values.shape[0]:
            with backend.tensor_context():
                tensors = map(backend.view_as_tensor, (values, indices, pointers, output))
                sparse.write_csr(columns.start, *tensors)
        return output

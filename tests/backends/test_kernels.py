"""The conformance suite: every implementation of every block kernel against float64."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from eigenspan._backends.kernels import AffineMap, Block, BlockTransform

from ..libraries import INTERPRETER, create_triton_kernels, to_numpy
from ..reference import generate_gaussian, generate_power_law, generate_rotation

pytestmark = pytest.mark.backends(
    "numpy", "torch-as-gpu", INTERPRETER, "strict", "torch-cuda", "cupy"
)

# Shapes on both sides of the tile sizes, accumulation lengths and panel widths.
SHAPES = [(1, 1), (2100, 7), (1100, 128), (1030, 130), (150, 520)]
LAYOUTS = {
    "C": lambda convert, values: convert(values),
    "Fortran": lambda convert, values: convert(values.T.copy()).T,
    "strided": lambda convert, values: convert(values.repeat(2, 1))[:, ::2],
}
CASES = [
    *((shape, "float32", "C", False) for shape in SHAPES),
    *((shape, "float32", "C", True) for shape in SHAPES[1:4]),
    *(((70, 264), dtype, "C", False) for dtype in ("float16", "bfloat16", "uint8", "bool")),
    *(((70, 264), "float32", layout, False) for layout in ("Fortran", "strided")),
    ((900, 40), "float16", "Fortran", True),
    ((900, 40), "float64", "C", True),
]
each_case = pytest.mark.parametrize(("shape", "dtype", "layout", "is_weighted"), CASES, ids=str)


@pytest.fixture(autouse=True)
def use_kernels_on_small_input(tune):
    tune(small_operations=0)


def create_input(library, shape, dtype, layout, is_multiplied_as_stored=False):
    if dtype in ("float16", "bfloat16") and (library.name in ("numpy", "strict")):
        pytest.skip("the library has no such dtype, or computes on it as on any other")
    if library.name == INTERPRETER and dtype == "bfloat16" and is_multiplied_as_stored:
        pytest.skip("Triton's interpreter cannot multiply bfloat16")
    values = generate_gaussian(*shape) * np.linspace(1, 3, shape[1]) + 9
    values = values > 9 if dtype == "bool" else abs(values)
    array = LAYOUTS[layout](lambda each: library.array_in(each, dtype), values)
    return array, to_numpy(array).astype(np.float64)


def split_into_blocks(backend, array, weights, axis, is_fused):
    size, weights = array.shape[axis], None if weights is None else backend.asarray(weights)
    for start, stop in itertools.pairwise(sorted({0, size * 2 // 3, size})):
        span = slice(start, stop)
        values = array[span, :] if axis == 0 else array[:, span]
        part = weights if weights is None or axis else weights[span]
        if part is not None and not is_fused:
            values = backend.zero_masked_rows(values, part > 0)
        yield Block(values, part, span)


def iterate_products(library, shape, dtype, layout, is_weighted, axis):
    """Each kernel that supports the case, its arguments, and the float64 Z."""
    array, values = create_input(library, shape, dtype, layout)
    backend, weights = library.backend, np.arange(shape[0]) % 4 / 2 if is_weighted else None
    shift = values.mean(axis=0).astype(np.float32)
    scale = 2.0 ** (np.arange(shape[1]) % 3)
    Z = (values - shift) * scale * np.sqrt(1 if weights is None else weights[:, None])
    for kernel in backend.kernels.products:
        is_lossy = dtype == "float64" and kernel.dtype == "float32"
        if not is_lossy and not kernel.explain_unsupported(shape[1 - axis], is_weighted):
            vectors = (backend.asarray(each, kernel.dtype) for each in (shift, scale))
            blocks = list(split_into_blocks(backend, array, weights, axis, kernel.is_fused))
            yield kernel, blocks, BlockTransform(kernel.dtype, *vectors), Z, weights


def assert_within_bound(kernel, actual, Z):
    """Against `Z.T @ Z`, with six deviations of any stochastic rounding."""
    norms, peaks = np.linalg.norm(Z, axis=0), np.abs(Z).max(axis=0)
    bound = kernel.relative_error * np.outer(norms, norms) + 1e-300
    bound += 3 * kernel.rounding_step * (np.outer(norms, peaks) + np.outer(peaks, norms))
    assert np.max(np.abs(to_numpy(actual) - Z.T @ Z) / bound) <= 1, kernel.name


@each_case
def test_accumulate_moments(backend, shape, dtype, layout, is_weighted):
    cases = iterate_products(backend, shape, dtype, layout, is_weighted, axis=0)
    for kernel, blocks, transform, Z, weights in cases:
        products = kernel.accumulate_moments(backend.backend, iter(blocks), transform)
        assert_within_bound(kernel, products.cross_products, Z)
        weighted = Z * np.sqrt(1 if weights is None else weights[:, None])
        atol = kernel.relative_error * np.abs(weighted).sum(axis=0).max()
        assert_allclose(to_numpy(products.column_sums), weighted.sum(axis=0), rtol=0, atol=atol)
        if kernel.rounding_step:
            assert_allclose(to_numpy(products.max_magnitudes), np.abs(Z).max(axis=0), rtol=1e-3)
        again = kernel.accumulate_moments(backend.backend, iter(blocks), transform)
        assert_array_equal(to_numpy(again.cross_products), to_numpy(products.cross_products))


@each_case
def test_accumulate_squares(backend, shape, dtype, layout, is_weighted):
    cases = iterate_products(backend, shape, dtype, layout, is_weighted, axis=0)
    for kernel, blocks, transform, Z, _ in cases:
        if kernel.uses_tensor_cores:  # Only the plain kernels are used for the diagonal.
            continue
        Z, transform = Z / to_numpy(transform.scale), transform._replace(scale=None)
        products = kernel.accumulate_squares(backend.backend, iter(blocks), transform)
        rtol = backend.backend.kernels.squares_error if kernel.dtype == "float32" else 1e-13
        assert_allclose(to_numpy(products.cross_products), np.sum(Z * Z, axis=0), rtol=rtol)


@each_case
def test_accumulate_gram(backend, shape, dtype, layout, is_weighted):
    cases = iterate_products(backend, shape[::-1], dtype, layout, is_weighted, axis=1)
    for kernel, blocks, transform, Z, _ in cases:
        products = kernel.accumulate_gram(backend.backend, iter(blocks), transform)
        assert_within_bound(kernel, products.cross_products, Z.T)


@pytest.mark.backends("torch-as-gpu", INTERPRETER, "torch-cuda", "cupy")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("shape", [(384, 264), (301, 267), (120, 100)], ids=str)
def test_half_precision_blocks_are_multiplied_as_stored(backend, dtype, shape):
    array, values = create_input(backend, shape, dtype, "C", is_multiplied_as_stored=True)
    kernels = [each for each in backend.backend.kernels.products if each.uses_tensor_cores]
    assert kernels
    for kernel, axis in itertools.product(kernels, (0, 1)):
        accumulate = kernel.accumulate_gram if axis else kernel.accumulate_moments
        blocks = split_into_blocks(backend.backend, array, None, axis, True)
        products = accumulate(backend.backend, blocks, BlockTransform("float32"))
        exact = kernel._replace(rounding_step=0)
        assert_within_bound(exact, products.cross_products, values.T if axis else values)


@pytest.mark.backends(INTERPRETER)
@pytest.mark.parametrize("axis", [0, 1])
def test_products_on_a_gpu_without_a_tensor_memory_accelerator(backend, monkeypatch, axis):
    monkeypatch.setattr(backend.backend, "kernels", create_triton_kernels(backend.backend, (8, 0)))
    cases = iterate_products(backend, (203, 141), "float32", "C", False, axis)
    for kernel, blocks, transform, Z, _ in cases:
        accumulate = kernel.accumulate_gram if axis else kernel.accumulate_moments
        products = accumulate(backend.backend, iter(blocks), transform)
        assert_within_bound(kernel, products.cross_products, Z.T if axis else Z)


def create_affine(backend, values, n_outputs, dtype, n_factors=1, is_shifted=True):
    shift = values.mean(axis=0).astype(dtype) if is_shifted else None
    shapes = [(n_outputs, values.shape[1]), (values.shape[1], n_outputs)][:n_factors]
    factors = [generate_gaussian(*shape, seed=3).astype(dtype) for shape in shapes]
    bias = generate_gaussian(1, shapes[-1][0], seed=4)[0].astype(dtype)
    expected = magnitudes = values - (shift if is_shifted else 0)
    for factor in factors:
        expected, magnitudes = expected @ factor.T, abs(magnitudes) @ abs(factor.T)
    shift, bias_array = (None if each is None else backend.asarray(each) for each in (shift, bias))
    affine = AffineMap(dtype, shift, tuple(map(backend.asarray, factors)), bias_array)
    return affine, expected + bias, 8 * np.finfo(dtype).eps * (magnitudes + abs(bias))


@each_case
@pytest.mark.parametrize(("n_outputs", "n_factors"), [(3, 1), (150, 1), (20, 2)])
def test_apply_affine(backend, shape, dtype, layout, is_weighted, n_outputs, n_factors):
    array, values = create_input(backend, (min(shape[0], 200), shape[1]), dtype, layout)
    compute_dtype = "float64" if dtype == "float64" else "float32"
    affine, expected, bound = create_affine(
        backend.backend, values, n_outputs, compute_dtype, n_factors, is_shifted=not is_weighted
    )
    actual = to_numpy(backend.backend.kernels.apply_affine(backend.backend, array, affine))
    assert actual.dtype == compute_dtype
    assert np.all(abs(actual - expected) <= bound)


@each_case
def test_apply_covariance(backend, shape, dtype, layout, is_weighted):
    array, values = create_input(backend, shape, dtype, layout)
    compute_dtype = "float64" if dtype == "float64" else "float32"
    affine, scores, _ = create_affine(backend.backend, values, 8, compute_dtype)
    weights = np.arange(shape[0]) % 3 + 0.5 if is_weighted else np.ones(shape[0])
    block = Block(array, backend.array(weights) if is_weighted else None, slice(0, shape[0]))
    images, sums = backend.backend.kernels.apply_covariance(backend.backend, block, affine)
    scores, rows = scores * weights[:, None], values - to_numpy(affine.shift)
    rtol = 64 * np.finfo(compute_dtype).eps
    assert np.all(abs(to_numpy(images) - scores.T @ rows) <= rtol * abs(scores.T) @ abs(rows))
    assert np.all(abs(to_numpy(sums) - scores.sum(axis=0)) <= rtol * abs(scores).sum(axis=0))


@pytest.mark.backends(INTERPRETER, "torch-cuda", "cupy")
@pytest.mark.parametrize(("shape", "is_weighted"), [((100, 65), True), ((3_000_000, 2), False)])
def test_fixed_point_products_are_exact(backend, shape, is_weighted):
    """Also where every digit is −128, which is the worst case for an int32 sum."""
    weights = (np.arange(shape[0]) % 3 > 0) * 1.0 if is_weighted else None
    if backend.name == INTERPRETER and shape[0] > 1000:
        pytest.skip("NumPy multiplies integers slowly")
    kernels = create_triton_kernels(backend.backend, (8, 9)).fixed_point_products
    assert kernels
    for kernel in kernels:
        limit = 2**kernel.fixed_point_bits
        Z = np.random.default_rng(0).integers(-limit, limit, shape).astype(np.float64)
        Z[:, 0], Z[:, 1] = limit, -(0x80808080 % limit)
        blocks = split_into_blocks(backend.backend, backend.array(Z + 0.25), weights, 0, True)
        transform = BlockTransform("float64", None, backend.array(np.ones(shape[1])))
        products = kernel.accumulate_moments(backend.backend, blocks, transform)
        Z = Z if weights is None else Z[weights > 0]
        assert_within_bound(kernel, products.cross_products, Z)
        assert_array_equal(to_numpy(products.column_sums), Z.sum(axis=0))


@pytest.mark.parametrize(("size", "count"), [(1, 1), (20, 20), (150, 9), (150, 100)])
def test_compute_top_eigenpairs(backend, size, count):
    basis, expected = generate_rotation(size), 1 / np.arange(1, size + 1)
    matrix = basis * expected @ basis.T
    solve = backend.backend.kernels.compute_top_eigenpairs
    values, vectors = map(to_numpy, solve(backend.backend, backend.array(matrix), count, None))
    assert_allclose(values, expected[:count], rtol=1e-12)
    assert_allclose(abs(vectors @ basis), np.eye(count, size), atol=1e-9)


@pytest.mark.backends("torch-as-gpu", "torch-cuda", "cupy")
def test_two_float16_parts_hold_a_float32(backend):
    deviations = np.logspace(-12, 12, 40)
    values = ((generate_gaussian(3000, 40) + 100) * deviations).astype(np.float32)
    shift, scale = values[0], 2 ** np.round(2 - np.log2(deviations)).astype(np.float32)
    parts = backend.backend.split_block(*map(backend.array, (values, shift, scale)))
    high, low = (to_numpy(part).astype(np.float64) for part in parts)
    expected = (values.astype(np.float64) - shift) * scale
    assert_allclose(high + low, expected, rtol=2.0**-21, atol=2.0**-24)


@pytest.mark.backends("torch-as-gpu", "torch-cuda", "cupy")
def test_split_product_of_values_that_float16_rounds_one_way(backend):
    """Without the cross term of the two parts, these products are 5e-4 too small."""
    values = (np.sign(generate_power_law(2048, 256)) * (1 + 2.0**-12)).astype(np.float32)
    (kernel,) = (k for k in backend.backend.kernels.products if k.name == "split float16")
    blocks = split_into_blocks(backend.backend, backend.array(values), None, 0, False)
    transform = BlockTransform("float32", None, backend.array(np.ones(256, np.float32)))
    products = kernel.accumulate_moments(backend.backend, blocks, transform)
    assert_within_bound(kernel, products.cross_products, values.astype(np.float64))

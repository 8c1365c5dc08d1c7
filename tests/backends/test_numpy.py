"""NumPy's optimized operations give what the plain expressions give."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from eigenspan import PCA
from eigenspan._backends import HOST, blas, row_panels

from ..reference import assert_exact, generate_gaussian, generate_power_law

each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@pytest.fixture
def in_row_panels(monkeypatch):
    """Row panels are correct with any BLAS kernel, though faster only with some."""
    monkeypatch.setattr(blas, "get_blas_architecture", lambda: "SkylakeX")


def assert_product(actual, left, right):
    assert actual.dtype == left.dtype
    expected = left.astype(float) @ right.astype(float)
    assert_allclose(actual, expected, atol=30 * np.finfo(left.dtype).eps * np.abs(expected).max())


@each_dtype
@pytest.mark.parametrize(
    ("n_rows", "n_features", "count"),
    [(6000, 96, 2), (1001, 333, 7), (64, 4096, 32), (23, 9001, 9)],
)
def test_projection_in_row_panels(in_row_panels, dtype, n_rows, n_features, count):
    block = generate_gaussian(n_rows, n_features).astype(dtype)
    vectors = generate_gaussian(count, n_features, 1).astype(dtype)
    for ordered in vectors, np.asfortranarray(vectors):
        assert_product(row_panels.project(block, ordered), block, vectors.T)


@each_dtype
@pytest.mark.parametrize(
    ("n_rows", "n_features", "count"), [(5120, 100, 2), (1001, 333, 16), (83, 9001, 3)]
)
def test_combination_in_row_panels(in_row_panels, dtype, n_rows, n_features, count):
    block = generate_gaussian(n_rows, n_features).astype(dtype)
    factors = generate_gaussian(n_rows, count, 1).astype(dtype)
    for ordered in factors, np.asfortranarray(factors):
        assert_product(row_panels.combine_rows(block, ordered), factors.T, block)


@each_dtype
@pytest.mark.parametrize(("n_rows", "n_features"), [(9001, 11), (4096, 19), (1000, 32)])
def test_symmetric_product_in_row_panels(in_row_panels, dtype, n_rows, n_features):
    block = generate_gaussian(n_rows, n_features).astype(dtype)
    product = row_panels.compute_cross_products(block)
    assert_product(product, block.T, block)
    assert_array_equal(product, product.T)


@each_dtype
@pytest.mark.parametrize("discrete", [False, True])
@pytest.mark.parametrize(
    ("solver", "n_rows", "n_features"),
    [("covariance", 70_001, 21), ("gram", 301, 5003), ("matrix_free", 2003, 701)],
)
def test_fits_in_row_panels(
    in_row_panels, force_solver, solver, n_rows, n_features, discrete, dtype
):
    force_solver(solver)
    X = generate_power_law(n_rows, n_features)
    X = (np.round(X / X.std()) / 10 if discrete else X).astype(dtype)
    pca = PCA(5).fit(X)
    assert_exact(pca, X)
    expected = (X.astype(float) - pca.mean_) @ pca.components_.T
    assert_allclose(pca.transform(X), expected, atol=100 * np.finfo(dtype).eps * expected.max())


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(4096, 5), (4097, 5), (6, 3000), (9, 0), (0, 9)])
def test_rows_are_shifted_in_any_layout(shape, order):
    values = np.array(generate_gaussian(*shape), order=order)
    shift = generate_gaussian(1, shape[1], 1)[0]
    expected = values - shift
    assert_array_equal(HOST.subtract(values, shift, "float64"), expected)
    assert_array_equal(values - shift, expected)


@each_dtype
@pytest.mark.parametrize("shape", [(48, 3), (52, 3), (900, 9), (900, 10), (900, 0), (0, 3)])
def test_bias_is_added_to_short_and_long_products(dtype, shape):
    scores = generate_gaussian(*shape).astype(dtype)
    vectors = generate_gaussian(40, shape[1], 1).astype(dtype)
    bias = 1000 + np.arange(40, dtype=dtype)
    actual = HOST.project(scores, vectors, bias)
    assert actual.dtype == dtype
    assert_allclose(actual, scores @ vectors.T.astype(float) + bias, rtol=8 * np.finfo(dtype).eps)


@each_dtype
@pytest.mark.parametrize("n_rows", [10, 10_000])
def test_scans_are_not_misled_by_squares_out_of_range(dtype, n_rows):
    for size in np.finfo(dtype).max, np.finfo(dtype).tiny:
        values = np.full((n_rows, 3), -size, dtype)
        assert size <= HOST.compute_magnitude_bound(values) < np.inf
    for bad in np.nan, np.inf, -np.inf:
        values[-1, 1] = bad
        assert not HOST.compute_magnitude_bound(values) < np.inf

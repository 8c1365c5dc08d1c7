"""`feature_weight` equals scaling the columns by its root, and dropping those of weight 0."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.stats import multivariate_normal

import eigenspan
from eigenspan import PCA, Moments

from ..libraries import to_numpy
from ..reference import assert_exact, generate_gaussian, generate_power_law

X = generate_power_law(240, 30) * np.linspace(1, 4, 30) + 5
WEIGHTS = np.random.default_rng(0).uniform(0.1, 9, 30)
WEIGHTS[[0, 7, 8, 29]] = 0
KEPT = WEIGHTS > 0
DIRTY = X.copy()
DIRTY[:, 0], DIRTY[::2, 7], DIRTY[5, 29] = np.nan, np.nan, np.inf


@pytest.mark.backends("numpy", "torch-as-gpu", "strict-no-float64", "torch-cuda", "cupy")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("solver", ["planned", "covariance", "gram", "matrix_free"])
def test_every_solver(backend, solver, dtype, force_solver):
    if solver != "planned":
        force_solver(solver)
    data = backend.array(DIRTY.astype(dtype))
    pca = PCA(3, feature_weight=backend.array(WEIGHTS), standardize=dtype == "float32").fit(data)
    assert_exact(pca, data)
    assert backend.holds(pca.components_) and not to_numpy(pca.components_)[:, ~KEPT].any()
    Y = ((X - X.mean(0)) / to_numpy(pca.scale_)) * np.sqrt(WEIGHTS)
    assert_allclose(to_numpy(pca.transform(data)), Y @ to_numpy(pca.components_).T, atol=1e-4)


@pytest.mark.parametrize("solver", ["covariance", "gram", "matrix_free"])
def test_sparse(solver, force_solver):
    force_solver(solver)
    dense = np.where((np.abs(X - 5) > 0.5) | np.isnan(DIRTY), DIRTY, 0)
    row_weights = np.arange(len(X)) % 3
    pca = PCA(3, feature_weight=WEIGHTS).fit(sparse.csr_array(dense), sample_weight=row_weights)
    assert_exact(pca, dense, row_weights)
    for method in pca.transform, pca.reconstruction_error:
        assert_allclose(method(sparse.csr_array(dense)), method(dense), atol=1e-9)


def test_column_blocks_that_hold_only_dropped_columns(force_solver, tune):
    force_solver("gram")
    tune(block_bytes=8 * 20 * 8)
    data = generate_power_law(20, 400)
    weights = (np.arange(400) // 50 % 3 == 1) * 2.0
    assert_exact(PCA(3, feature_weight=weights).fit(data), data)


@pytest.mark.backends("numpy", "torch-as-gpu", "strict", "torch-cuda", "cupy")
@pytest.mark.parametrize("center", [True, False])
def test_streams_and_moments(backend, center):
    options = {"feature_weight": WEIGHTS, "center": center, "standardize": True}
    data = backend.array(DIRTY)
    assert_exact(PCA(4, **options).fit(data[i : i + 40, :] for i in range(0, 240, 40)), data)
    assert_exact(PCA(4, **options).fit(Moments.of(backend.array(X))), data)
    assert_exact(PCA(**options).fit(data[:100, :]).partial_fit(data[100:, :]), data)


def test_stream_holds_no_moments_of_dropped_columns():
    data, weights = generate_gaussian(20, 200_000), np.arange(200_000) < 5
    assert_exact(PCA(2, feature_weight=weights).partial_fit(data), data)


@pytest.mark.parametrize("rule", [None, 0.9, "mle", "kaiser"])
def test_rules_count_the_kept_columns(rule):
    expected = PCA(rule).fit(X[:, KEPT])
    actual = PCA(rule, feature_weight=KEPT).fit(DIRTY)
    assert_allclose(actual.components_[:, KEPT], expected.components_, atol=1e-9)
    assert_allclose(actual.noise_variance_, expected.noise_variance_)


@pytest.mark.parametrize("standardize", [False, True])
def test_methods(standardize):
    pca = PCA(5, feature_weight=WEIGHTS, standardize=standardize, whiten=True).fit(DIRTY)
    scale = X.std(0, ddof=1)[KEPT] if standardize else 1
    factors = np.sqrt(WEIGHTS[KEPT]) / scale
    Y = X[:, KEPT] * factors
    plain = PCA(5, whiten=True).fit(Y)
    assert_allclose(pca.scale_[KEPT], scale)
    assert_allclose(pca.loadings_[KEPT], plain.loadings_)
    assert_allclose(pca.hotelling_t2(DIRTY), plain.hotelling_t2(Y))
    weight, bias = pca.as_affine()
    assert_allclose(X @ weight.T + bias, scores := plain.transform(Y), atol=1e-10)
    restored = pca.inverse_transform(scores)
    assert_allclose(restored[:, KEPT], plain.inverse_transform(scores) / factors)
    assert_allclose(restored[0, [0, 7, 8]], [0, X[1::2, 7].mean(), X[:, 8].mean()])
    assert_allclose(pca.reconstruction_error(DIRTY), ((X - restored)[:, KEPT] ** 2).sum(1))
    covariance, index = pca.get_covariance(), np.ix_(KEPT, KEPT)
    assert_allclose(covariance[index], plain.get_covariance() / np.outer(factors, factors))
    assert_allclose(covariance @ pca.get_precision(), np.diag(KEPT), atol=1e-9)
    model = multivariate_normal(X.mean(0)[KEPT], covariance[index])
    assert_allclose(pca.score_samples(DIRTY), model.logpdf(X[:, KEPT]))
    assert_allclose(pca.truncate(2).transform(DIRTY), scores[:, :2], atol=1e-10)
    assert_allclose(pca.truncate(2).noise_variance_, plain.truncate(2).noise_variance_)


@pytest.mark.parametrize("solver", ["covariance", "gram", "matrix_free"])
def test_weights_that_restore_a_column_below_the_range_of_float32_squares(solver, force_solver):
    force_solver(solver)
    factors = np.where(np.arange(30) % 2, 1e-24, 1.0)
    data = ((X - 5) * factors).astype(np.float32)
    assert_exact(PCA(3, feature_weight=factors**-2).fit(data), data)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_saved(method, tmp_path):
    weights = WEIGHTS.copy()
    pca = getattr(PCA(feature_weight=weights), method)(DIRTY[:100])
    weights[1] = 50  # The fit has its own copy.
    pca.save(tmp_path / "model")
    loaded = eigenspan.load(tmp_path / "model")
    assert_array_equal(loaded.feature_weight, WEIGHTS)
    for restored in loaded, pickle.loads(pickle.dumps(pca)):
        assert_allclose(restored.transform(DIRTY), pca.transform(DIRTY), atol=1e-10)
    assert_exact(loaded.partial_fit(DIRTY[100:]), DIRTY)


def test_series_must_be_in_the_order_of_the_columns():
    frame = pd.DataFrame(X).add_prefix("c")
    weights = pd.Series(WEIGHTS + 1, frame.columns)
    assert_exact(
        PCA(2, feature_weight=weights).fit(frame).set_params(feature_weight=WEIGHTS + 1), X
    )
    for data in frame, [frame], Moments.of(frame):
        with pytest.raises(ValueError, match="another order"):
            PCA(2, feature_weight=weights[::-1]).fit(data)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (WEIGHTS[1:], "29 entries, but X has 30"),
        (WEIGHTS[None], r"shape \(1, 30\)"),
        (WEIGHTS - 0.05, "-0.05 at column 0"),
        (DIRTY[0], "nan at column 0"),
        (0 * WEIGHTS, "drops every column"),
        (["a"] * 30, "array of numbers"),
        (np.arange(30) < 2, "the 2 columns"),
        (WEIGHTS * 1e300, "outside the range"),
    ],
)
def test_invalid_weights(weights, message):
    for data in X, [X]:
        with pytest.raises(ValueError, match=message):
            PCA(3, feature_weight=weights).fit(data)


def test_nan_in_a_kept_column_is_located():
    data, pca = DIRTY.copy(), PCA(3, feature_weight=WEIGHTS).fit(X)
    data[130, 9] = np.nan
    for call in pca.transform, pca.fit, lambda rows: pca.fit([rows[:100], rows[100:]]):
        with pytest.raises(ValueError, match="NaN at row 130, column 9"):
            call(data)


def test_partial_fit_cannot_restore_a_dropped_column():
    pca = PCA(3, feature_weight=WEIGHTS).partial_fit(X[:100])
    with pytest.raises(ValueError, match="have changed"):
        pca.set_params(feature_weight=WEIGHTS + 1).partial_fit(X[100:])
    assert_exact(pca.set_params(feature_weight=WEIGHTS**2).partial_fit(X[100:]), X)


@pytest.mark.parametrize("chunks", [(50, -1), (-1, 70)])
@pytest.mark.parametrize("shape", [(24, 300), (300, 24)])
def test_dask(shape, chunks):
    dask, data = pytest.importorskip("dask.array"), generate_power_law(*shape)
    weights = np.arange(shape[1]) % 3.0
    data[:, 0], data[2, 3] = np.nan, np.inf
    with pytest.importorskip("dask").config.set({"array.chunk-size": 8000}):
        pca = PCA(3, feature_weight=weights).fit(lazy := dask.from_array(data, chunks))
        assert_exact(pca, data)
        assert_allclose(pca.transform(lazy).compute(), pca.transform(data), atol=1e-12)
        data[17, 22] = np.nan
        with pytest.raises(ValueError, match="NaN at row 17, column 22"):
            pca.fit(dask.from_array(data, chunks))

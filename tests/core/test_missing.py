"""`missing`, `missing_values` and `impute_missing`, against imputation in NumPy."""

import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

import eigenspan
from eigenspan import PCA, Moments
from eigenspan._core import imputation, iterative

from ..libraries import to_numpy
from ..reference import (
    assert_exact,
    generate_gaussian,
    generate_power_law,
    generate_with_deviations,
)

# JAX compiles every operation for each shape, so only one test includes it.
FAST_BACKENDS = pytest.mark.backends(
    "numpy", "torch-as-gpu", "strict-no-float64", "torch-cuda", "cupy"
)
SOLVERS = ["covariance", "gram", "matrix_free"]


def hide_cells(values, fraction=0.2, seed=0, marker=np.nan):
    is_hidden = np.random.default_rng(seed).random(values.shape) < fraction
    return np.where(is_hidden, values.dtype.type(marker), values)


def fill_with_means(values, weights=None):
    """In the dtype of `values`; 0 where a column has no observed cell of positive weight."""
    weights = np.ones(len(values)) if weights is None else weights
    weights = (np.isfinite(values) * weights[:, None]).astype(np.longdouble)
    means = (np.where(weights > 0, values, 0) * weights).sum(0) / np.maximum(weights.sum(0), 1e-99)
    return np.where(np.isnan(values), means.astype(values.dtype), values)


def fill_by_textbook_iteration(values, k, standardize=False, center=True, feature_weight=1.0):
    (n, d), is_missing, filled = values.shape, np.isnan(values), fill_with_means(values)
    for _ in range(2000):
        mean = filled.mean(0) * center
        scale = np.linalg.norm(filled - mean, axis=0) if standardize else 1
        scale = scale / np.sqrt(feature_weight)
        left, singular, right = np.linalg.svd((filled - mean) / scale, full_matrices=False)
        noise = n * d / min(d, n - center) * np.sum(singular[k:] ** 2) / (n - center - k) / (d - k)
        shrunk = singular[:k] - min(noise, singular[k] ** 2) / singular[:k]
        previous = filled
        filled = np.where(is_missing, (left[:, :k] * shrunk) @ right[:k] * scale + mean, values)
        if np.max(np.abs(filled - previous) / values.std(0, where=~is_missing)) < 1e-10:
            return filled
    raise AssertionError("The reference did not converge.")


def split_rows(values, size):
    n_rows = values.shape[0]
    return [values[start : min(start + size, n_rows), :] for start in range(0, n_rows, size)]


COMPLETE = generate_with_deviations(120, 16, [5, 3, 2]) + 0.2 * generate_gaussian(120, 16, 7) + 3
X = hide_cells(COMPLETE)
ITERATED = fill_by_textbook_iteration(X, 3)


@FAST_BACKENDS
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("dtype", "offset"), [("float32", 1e3), ("float64", 0)])
def test_mean_on_every_solver(backend, force_solver, solver, dtype, offset):
    force_solver(solver)
    data = backend.array((X + offset).astype(dtype))
    weights = np.arange(120) % 3 * 0.7 if offset else None
    filled = backend.array(fill_with_means(to_numpy(data), weights))
    pca = PCA(3, missing="mean", standardize=bool(offset)).fit(data, sample_weight=weights)
    assert_exact(pca, filled, weights)
    imputed = pca.impute_missing(data)
    assert backend.holds(imputed) and pca.n_iter_ == 1
    assert_allclose(to_numpy(imputed), to_numpy(filled), rtol=3e-7)
    assert_array_equal(to_numpy(pca.transform(data)), to_numpy(pca.transform(imputed)))


@pytest.mark.parametrize("missing", ["mean", "iterative"])
def test_every_backend(backend, missing):
    data = backend.array(np.column_stack([X, np.full(120, np.nan)]).astype(np.float32))
    pca = PCA(3, missing=missing, feature_weight=np.arange(17) < 16)
    scores, imputed = pca.fit_transform(data), pca.impute_missing(data)
    assert backend.holds(scores) and backend.holds(imputed)
    expected = fill_with_means(X) if missing == "mean" else ITERATED
    assert_allclose(to_numpy(imputed)[:, :16], expected, atol=1e-5)
    assert_allclose(to_numpy(scores), PCA(3).fit_transform(expected), atol=2e-5)


@FAST_BACKENDS
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("dtype", "offset"), [("int8", 0), ("int16", 30_000)])
def test_integers_with_a_marker(backend, force_solver, solver, dtype, offset):
    force_solver(solver)
    data = hide_cells(np.clip(COMPLETE - 2, 0, 2).round().astype(dtype) + offset, marker=-1)
    filled = fill_with_means(np.where(data < 0, np.nan, data))
    pca = PCA(3, missing="mean", missing_values=-1).fit(backend.array(data))
    expected = PCA(3).fit(filled)
    assert_allclose(to_numpy(pca.explained_variance_), expected.explained_variance_, rtol=1e-5)
    scores = to_numpy(pca.transform(backend.array(data)))
    assert_allclose(scores, expected.transform(filled), atol=1e-4)


@pytest.mark.backends("numpy", "torch-as-gpu", "torch-cuda")
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_marker_matches_as_the_dtype_stores_it(backend, dtype):
    data, with_nan = (backend.array_in(np.nan_to_num(X, nan=m), dtype) for m in (-999.9, np.nan))
    filled = fill_with_means(to_numpy(with_nan).astype(np.float32))
    for rows in data, split_rows(data, 50):
        assert_exact(PCA(3, missing="mean", missing_values=-999.9).fit(rows), filled)


@pytest.mark.parametrize("size", [1, 7, 50])
@pytest.mark.parametrize(("dtype", "offset"), [("float32", 10), ("float64", 1e5)])
def test_mean_on_a_stream(size, dtype, offset, tune):
    tune(buffer_elements=0, min_buffer_rows=16)
    data = (X + offset + np.arange(120)[:, None] / 20).astype(dtype)
    data[:70, 2], data[:90, 3], data[40:, 4] = np.nan, COMPLETE[:90, 3] + offset, np.nan
    weights = (np.arange(120) + 1) % 4 / 2
    pca = PCA(missing="mean").fit(split_rows(data, size), sample_weight=weights)
    assert_exact(pca, fill_with_means(data, weights), weights)


@FAST_BACKENDS
def test_stream_continues_after_it_is_read_and_saved(backend, tmp_path):
    first, second, third = split_rows(data := backend.array(X), 40)
    pca = PCA(3, missing="mean", center=False).partial_fit(first)
    assert_exact(pca, fill_with_means(to_numpy(first)))
    pca.partial_fit(second).save(tmp_path / "model")
    loaded = eigenspan.load(tmp_path / "model").partial_fit(third)
    assert_exact(loaded, fill_with_means(to_numpy(data)))


def test_stream_with_an_outlier_in_its_first_row_keeps_a_null_direction():
    data = hide_cells(generate_gaussian(3000, 3), 0.6)
    data[0, 0] = 1e4
    data = np.column_stack([data, 2 * data[:, 0]])
    pca = PCA(missing="mean").fit([data[:1], *split_rows(data[1:], 100)])
    assert_exact(pca, fill_with_means(data), rank=3)


def test_continuing_from_complete_rows():
    data = np.vstack([COMPLETE[:60], X[60:]])
    for pca in PCA().fit(data[:60]), PCA(missing="mean").fit(Moments.of(data[:60])):
        pca.set_params(missing="mean").partial_fit(data[60:])
        assert_exact(pca, fill_with_means(data))
    with pytest.raises(ValueError, match="fitted with imputed cells"):
        PCA(missing="mean").fit(X).partial_fit(X)


@pytest.mark.parametrize("kind", ["dense", "sparse", "stream", "iterative"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_constant_and_unobserved_columns_get_no_loading(kind, dtype, force_solver):
    force_solver("covariance")
    data = X.astype(dtype)
    data[:, 0], data[:, 1] = np.nan, np.where(np.arange(120) % 7, np.nan, 1234.567)
    rows = {"sparse": sparse.csr_array(data), "stream": split_rows(data, 9)}.get(kind, data)
    pca = PCA(3, missing=kind if kind == "iterative" else "mean", standardize=True)
    pca.fit(rows, sample_weight=np.linspace(0.1, 3, 120))
    assert not pca.components_[:, :2].any()
    assert_array_equal(pca.impute_missing(data)[1, :2], [0, data[0, 1]])


@pytest.mark.parametrize("solver", [*SOLVERS, "stream"])
def test_sparse_stays_sparse(solver, force_solver):
    force_solver(solver)
    dense = np.where(np.abs(COMPLETE - 3) > 1, X, 0)
    dense[:, 0] = X[:, 0] + 1e3
    matrix, filled = sparse.csc_matrix(dense), fill_with_means(dense)
    pca = PCA(3, missing="mean").fit(split_rows(matrix, 25) if solver == "stream" else matrix)
    assert_exact(pca, filled)
    if solver != "stream":
        pca, filled = pca.set_params(missing="iterative"), fill_by_textbook_iteration(dense, 3)
        assert_exact(pca.fit(matrix), pca.impute_missing(dense))
    imputed = pca.impute_missing(matrix)
    assert type(imputed) is sparse.csc_matrix and imputed.nnz == matrix.nnz
    assert_allclose(imputed.toarray(), filled, atol=1e-5)
    assert_allclose(pca.transform(matrix), pca.transform(filled), atol=1e-5)
    assert_array_equal(matrix.toarray(), dense)


@pytest.mark.parametrize("kind", ["masked", "pandas", "polars", "netcdf", "zarr"])
def test_masks_nulls_and_fill_values_are_missing(kind, tmp_path):
    integers = np.nan_to_num(X * 10, nan=-99).astype(np.int16)
    data = masked = np.ma.masked_equal(integers, -99)
    if kind == "pandas":
        data = pytest.importorskip("pandas").DataFrame(masked.tolist(), dtype="Int64")
    elif kind == "polars":
        data = pytest.importorskip("polars").DataFrame(masked.tolist(), orient="row")
    elif kind == "netcdf":
        file = pytest.importorskip("netCDF4").Dataset(tmp_path / "x.nc", "w", diskless=True)
        dimensions = file.createDimension("n", 120), file.createDimension("d", 16)
        data = file.createVariable("x", "i2", dimensions, fill_value=-99)
        data[:] = masked
    elif kind == "zarr":
        data = pytest.importorskip("zarr").array(integers, chunks=(50, 5))
    pca = PCA(3, missing="mean", missing_values=-99 if kind == "zarr" else np.nan).fit(data)
    filled = fill_with_means(masked.astype(float).filled(np.nan))
    assert_exact(pca, filled)
    assert_allclose(pca.impute_missing(data), filled)


@pytest.mark.parametrize("chunks", [(25, -1), (-1, 100)])
@pytest.mark.parametrize("shape", [(20, 300), (300, 20)])
def test_dask(shape, chunks):
    dask, array = pytest.importorskip("dask"), pytest.importorskip("dask.array")
    data = hide_cells(generate_with_deviations(*shape, [9, 4]) + 0.05 * generate_gaussian(*shape))
    lazy, weights = array.from_array(data, chunks), np.arange(shape[0]) // 5 % 3
    with dask.config.set({"array.chunk-size": 16000, "scheduler": "synchronous"}):
        pca = PCA(2, missing="mean").fit(lazy, sample_weight=weights)
        assert_exact(pca, fill_with_means(data, weights), weights)
        imputed = PCA(2, missing="iterative").fit(lazy).impute_missing(lazy).compute()
    assert_allclose(imputed, PCA(2, missing="iterative").fit(data).impute_missing(data), atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [{"standardize": True}, {"center": False}, {"feature_weight": np.linspace(0.5, 2, 16)}],
    ids=lambda options: next(iter(options)),
)
@pytest.mark.parametrize("n_rows", [12, 120])
def test_iterative_reaches_the_textbook_fixed_point(options, n_rows):
    data = X[:n_rows]
    pca = PCA(2, missing="iterative", **options).fit(data)
    imputed, is_observed = pca.impute_missing(data), ~np.isnan(data)
    assert_allclose(imputed, fill_by_textbook_iteration(data, 2, **options), atol=2e-5)
    assert_array_equal(imputed[is_observed], data[is_observed])
    assert_exact(pca, imputed)


def test_iterative_on_columns_of_unequal_scales():
    data = X * np.geomspace(1, 20, 16)
    pca = PCA(3, missing="iterative").fit(data)
    errors = pca.impute_missing(data) - fill_by_textbook_iteration(data, 3)
    assert np.max(np.abs(errors) / np.nanstd(data, axis=0)) < 1e-4 and pca.n_iter_ < 30


@pytest.mark.parametrize("solver", SOLVERS)
def test_iterative_in_small_blocks_at_an_offset(solver, force_solver, tune, monkeypatch):
    force_solver(solver)
    tune(block_bytes=2**12)
    monkeypatch.setattr(imputation, "_MAX_TABLE_ELEMENTS", 64)
    pca = PCA(3, missing="iterative").fit(X + 1e9)
    assert_allclose((imputed := pca.impute_missing(X + 1e9)) - 1e9, ITERATED, atol=1e-5)
    assert_exact(pca, imputed)


def test_iterative_weights_are_frequencies():
    weights, data = np.arange(120) % 3, X.copy()
    data[0] = np.inf
    pca = PCA(3, missing="iterative").fit(data, sample_weight=weights)
    expected = PCA(3, missing="iterative").fit(X.repeat(weights, axis=0))
    assert_allclose(pca.impute_missing(X), expected.impute_missing(X), atol=1e-6)


@pytest.mark.parametrize("k", [2, 4])
def test_iterative_recovers_a_matrix_of_low_rank(k):
    complete = generate_with_deviations(200, 20, [3, 1]) + 5
    data = np.vstack([hide_cells(complete, 0.1), np.full(20, np.nan)])
    imputed = PCA(k, missing="iterative").fit(data).impute_missing(data)
    assert_allclose(imputed, np.vstack([complete, complete.mean(0)]), atol=1e-5)


@pytest.mark.parametrize("k", [0, 16])
def test_iterative_without_a_constraining_rank_keeps_the_means(k):
    assert_allclose(PCA(k, missing="iterative").fit(X).impute_missing(X), fill_with_means(X))


@pytest.mark.parametrize("missing", ["mean", "iterative"])
def test_complete_data_gives_the_plain_pca(missing):
    pca, plain = PCA(3, missing=missing).fit(COMPLETE), PCA(3).fit(COMPLETE)
    assert_array_equal(pca.transform(COMPLETE), plain.transform(COMPLETE))
    assert pca.n_iter_ == 0
    if missing == "iterative":
        assert_array_equal(pca.impute_missing(X), plain.impute_missing(X))
        assert np.std((pca.impute_missing(X) - COMPLETE)[np.isnan(X)]) < 0.3


def test_warns_without_convergence(monkeypatch):
    monkeypatch.setattr(iterative, "MAX_ITERATIONS", 2)
    with pytest.warns(ConvergenceWarning, match="did not converge in 2 rounds") as caught:
        pca = PCA(3, missing="iterative").fit(X)
    assert pca.n_iter_ == 2 and caught[0].filename == __file__
    assert_exact(pca, pca.impute_missing(X))


@pytest.mark.parametrize("missing", ["mean", "iterative"])
def test_imputation_survives_saving_and_truncating(missing, tmp_path):
    data = np.nan_to_num(X, nan=-1)
    pca = PCA(3, missing=missing, missing_values=-1, feature_weight=np.arange(16)).fit(data)
    pca.truncate(2).save(tmp_path / "model")
    for other in eigenspan.load(tmp_path / "model"), pickle.loads(pickle.dumps(pca.truncate(2))):
        assert (other.missing, other.missing_values, other.n_iter_) == (missing, -1, pca.n_iter_)
        assert_allclose(other.transform(data), pca.transform(data)[:, :2], atol=1e-12)
    for method in pca.score_samples, pca.hotelling_t2, pca.reconstruction_error:
        assert_allclose(method(data), method(pca.impute_missing(data)))


@pytest.mark.parametrize(
    ("missing", "shape"), [("mean", (100, 80_000)), ("iterative", (40_000, 100))]
)
def test_no_float_copy_of_genotypes(missing, shape, tune):
    tune(block_bytes=2**18)
    data = hide_cells(
        (generate_with_deviations(*shape, [9, 5]) > 0).astype(np.int8), 0.03, marker=-1
    )
    tracemalloc.start()
    try:
        PCA(2, missing=missing, missing_values=-1).fit(data)
        assert tracemalloc.get_traced_memory()[1] < 3 * data.size
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("missing", ["mean", "iterative"])
def test_infinity_is_still_an_error(missing):
    data, pca = X.copy(), PCA(3, missing=missing).fit(X)
    data[77, 5] = -np.inf
    stream = PCA(3, missing="mean")
    for call in pca.transform, pca.impute_missing, pca.fit, stream.partial_fit:
        for rows in data, sparse.csr_array(data):
            with pytest.raises(ValueError, match="infinity at row 77, column 5"):
                call(rows)


def test_plots_draw_the_imputed_rows():
    figure, plot = pytest.importorskip("matplotlib.figure"), pytest.importorskip("eigenspan.plot")
    data = np.nan_to_num(X, nan=-1)
    pca = PCA(3, missing="iterative", missing_values=-1).fit(data)
    points = plot.scores(pca, data, ax=figure.Figure().subplots()).collections[0].get_offsets()
    assert_allclose(np.sort(points, axis=0), np.sort(pca.transform(data)[:, :2], axis=0))
    pca = PCA(missing="mean", missing_values=-1).fit(data[:, :2])
    points = plot.axes(pca, data[:, :2], ax=figure.Figure().subplots()).collections[0].get_offsets()
    assert_allclose(np.sort(points, axis=0), np.sort(fill_with_means(X[:, :2]), axis=0))


def test_marker_raises_by_default():
    data, pca = np.ones((9, 4), np.int8).cumsum(0), PCA(1, missing_values=-1)
    pca.fit(data)
    data[6, 2] = -1
    for call in pca.transform, pca.fit, PCA(1, missing_values=-1).partial_fit:
        with pytest.raises(ValueError, match="missing_values=-1 or NaN at row 6, column 2"):
            call(data)


@pytest.mark.parametrize(
    ("options", "data", "message"),
    [
        ({"missing": "median"}, X, "missing must be"),
        ({"missing_values": "NA"}, X, "missing_values must be"),
        ({"missing": "iterative", "n_components": 0.9}, X, "integer n_components"),
        ({"missing": "iterative", "n_components": 2}, [X], "reads the data many times"),
        ({"missing": "mean", "missing_values": 0}, sparse.csr_array(X), "implicit zero"),
        ({"missing": "mean", "missing_values": -1}, Moments.of(COMPLETE), "cannot apply"),
        ({"missing": "mean"}, [X[:0]], "n_samples=0"),
        ({}, generate_power_law(9, 2) * [1, np.nan], 'missing="mean"'),
    ],
)
def test_invalid_use(options, data, message):
    with pytest.raises(ValueError, match=message):
        PCA(**options).fit(data)

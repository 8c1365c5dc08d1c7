"""Sparse input equals dense input."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from eigenspan import PCA, covariance
from eigenspan._core import driver

from ..libraries import to_numpy
from ..reference import assert_exact

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
SOLVERS = ["covariance", "gram", "matrix_free"]


@pytest.fixture(autouse=True)
def keep_small_matrices_sparse(tune):
    tune(small_operations=0)


def generate_counts(rows=700, columns=600, density=0.02, dtype=np.float32):
    rng = np.random.default_rng(0)
    values = rng.random((rows, columns)) * (rng.random((rows, columns)) < density)
    return (values * 100 / np.sqrt(np.arange(1, columns + 1))).astype(dtype)


@pytest.mark.parametrize("name", SOLVERS)
@pytest.mark.parametrize("density", [0.01, 0.2])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8])
@pytest.mark.parametrize("options", [{}, {"standardize": True}, {"center": False}], ids=str)
def test_every_solver(force_solver, name, density, dtype, options):
    force_solver(name)
    dense = generate_counts(density=density, dtype=dtype)
    weights = np.arange(700) % 3 if options else None
    pca = PCA(5, **options).fit(sparse.csr_array(dense), sample_weight=weights)
    assert_exact(pca, dense, weights)
    assert_allclose(pca.transform(sparse.csr_array(dense)), pca.transform(dense), atol=1e-4)


@pytest.mark.parametrize("name", SOLVERS)
@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 2020), (np.float64, 1.7e9)])
def test_a_column_of_years(force_solver, name, dtype, offset):
    force_solver(name)
    dense = generate_counts(dtype=dtype)
    dense[:, 7] = offset + np.arange(700) % 3
    pca = PCA(40).fit(sparse.csr_matrix(dense))
    assert_exact(pca, dense)
    assert_allclose(pca.transform(sparse.csr_matrix(dense)), pca.transform(dense), 1e-5, 2e-5)


def test_long_columns_of_equal_values(force_solver):
    """Adding 0.1 to a float32 sum 100,000 times over loses three digits."""
    force_solver("matrix_free")
    rows = 300_000
    kinds = np.random.default_rng(0).zipf(1.5, rows) % 400
    X = sparse.csr_array((np.full(rows, 0.1, np.float32), kinds, np.arange(rows + 1)))
    shares = np.bincount(kinds) / rows
    exact = (np.diag(shares) - np.outer(shares, shares)) * 0.01 * rows / (rows - 1)
    expected, pca = np.linalg.eigvalsh(exact)[::-1], PCA(5).fit(X)
    assert_allclose(pca.explained_variance_, expected[:5], rtol=1e-5)
    assert_allclose(pca.noise_variance_, expected[5:].mean(), rtol=1e-4)


def duplicate_entries(dense):
    """COO parts with each entry stored twice, as halves, out of order."""
    rows, columns = (np.tile(index[::-1], 2) for index in np.nonzero(dense))
    return dense[rows, columns] / 2, rows, columns


@pytest.mark.parametrize("form", ["csc", "coo", "lil", "dok", "bsr", "raw coo", "raw csr"])
def test_scipy_formats(form):
    dense = generate_counts(80, 30, 0.2)
    X = sparse.coo_array(dense).asformat(form.removeprefix("raw "))
    if form == "raw coo":
        values, *index = duplicate_entries(dense)
        X = sparse.coo_array((values, index), dense.shape)
    if form == "raw csr":
        X = sparse.csr_array((X.data.repeat(2) / 2, X.indices.repeat(2), 2 * X.indptr), dense.shape)
    stored = X.nnz
    assert_exact(PCA(4, standardize=True).fit(X), dense)
    assert X.nnz == stored


@pytest.mark.backends("torch", "torch-as-gpu", "torch-cuda", "cupy")
@pytest.mark.parametrize("form", ["coo", "csr", "csc"])
@pytest.mark.parametrize("name", SOLVERS)
def test_torch_and_cupy(backend, force_solver, form, name):
    force_solver(name)
    dense = generate_counts()
    values, rows, columns = map(backend.array, duplicate_entries(dense))
    if backend.name == "cupy":
        from cupyx.scipy.sparse import coo_matrix

        X = coo_matrix((values, (rows, columns)), dense.shape).asformat(form)
    else:
        import torch

        X = torch.sparse_coo_tensor(torch.stack([rows, columns]), values, dense.shape)
        X = X if form == "coo" else getattr(X, f"to_sparse_{form}")()
    pca = PCA(5)
    scores = pca.fit_transform(X, sample_weight=np.ones(700))
    assert type(scores) is np.ndarray
    assert_exact(pca, dense)
    assert_allclose(scores, to_numpy(pca.transform(backend.array(dense))), atol=1e-4)


def test_diagnostics_and_covariance_equal_the_dense_ones():
    dense = generate_counts(300, 40, 0.2, np.float64)
    X, pca = sparse.csr_array(dense), PCA(5).fit(dense)
    for method in (pca.score_samples, pca.hotelling_t2, pca.reconstruction_error, covariance):
        assert_allclose(method(X), method(dense), atol=1e-9)


def test_a_bad_entry_is_located_unless_its_row_has_no_weight():
    dense = generate_counts(300, 40, 0.2)
    dense[211, 17] = np.nan
    with pytest.raises(ValueError, match="NaN at row 211, column 17"):
        PCA(2).fit(sparse.csc_array(dense))
    weights = np.arange(300) != 211
    assert_exact(PCA(2).fit(sparse.csr_array(dense), sample_weight=weights), dense, weights)


def test_a_matrix_far_too_large_to_densify():
    size, rng = 400_000, np.random.default_rng(0)
    kinds = np.minimum(rng.zipf(1.4, size), size) - 1
    X = sparse.csr_array((np.ones(size, np.float32), kinds, np.arange(size + 1)), (size, size))
    pca = PCA(2, center=False).fit(X)
    assert_allclose(pca.singular_values_**2, np.sort(np.bincount(kinds))[::-1][:2], rtol=1e-5)
    assert pca.transform(X).shape == (size, 2)


def test_no_stored_entries():
    assert_array_equal(PCA(2).fit_transform(sparse.csr_array((9, 5))), 0)


@pytest.fixture
def densified_elements(monkeypatch):
    """The size of every sparse matrix that is made dense, other than a d × d product."""
    sizes, to_dense = [], sparse.csr_array.toarray
    monkeypatch.setattr(
        sparse.csr_array,
        "toarray",
        lambda X: sizes.append(np.prod(X.shape) * (X.shape[0] != X.shape[1])) or to_dense(X),
    )
    return sizes


@pytest.mark.parametrize("name", ["planned", "covariance"])
@pytest.mark.parametrize(("dtype", "deviation"), [("f8", 1e3), ("f8", 1e7), ("f4", 1e6)])
def test_deflation_keeps_one_hot_data_sparse(
    force_solver, densified_elements, name, dtype, deviation
):
    if name != "planned":
        force_solver(name)
    rng = np.random.default_rng(0)
    dense = np.eye(700)[rng.zipf(1.2, 3000) % 700]
    dense[:, 9] = deviation * rng.standard_normal(3000)
    pca = PCA(10).fit(sparse.csr_array(dense := dense.astype(dtype)))
    assert sum(densified_elements) < dense.size / 4
    assert_exact(pca, dense)


@pytest.mark.parametrize("shape", [(20_000, 5000), (3000, 60_000)])
@pytest.mark.parametrize("is_uniform", [False, True])
def test_large_one_hot_data_forms_no_square_matrix(shape, is_uniform):
    rng, (n_rows, n_columns) = np.random.default_rng(0), shape
    levels = rng.integers(3000, size=n_rows) if is_uniform else rng.zipf(1.3, n_rows) % 3000
    one_hot = sparse.csr_array((np.ones(n_rows), (np.arange(n_rows), levels)), shape)
    large = 1000 * rng.standard_normal((n_rows, 1))
    X = sparse.hstack([one_hot, sparse.csr_array(large)], "csr")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "_DIRECT_SOLVERS", {})
        pca = PCA(10).fit(X)
    scores = pca.transform(X)
    assert scores.shape == (n_rows, 10) and pca.n_features_in_ == n_columns + 1
    np.testing.assert_allclose(scores.var(axis=0, ddof=1), pca.explained_variance_, rtol=1e-8)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("k", [5, 10])
def test_deflation_keeps_low_rank_data_sparse(densified_elements, dtype, k):
    rng = np.random.default_rng(0)
    patterns = rng.standard_normal((5, 700)) * (rng.random((5, 700)) < 0.01)
    dense = (patterns[rng.integers(5, size=3000)] * rng.random((3000, 1))).astype(dtype)
    pca = PCA(k).fit(sparse.csr_array(dense))
    assert sum(densified_elements) < dense.size / 4
    assert_exact(pca, dense, rank=5)

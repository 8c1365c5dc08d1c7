"""AnnData as input, in memory and backed, and the slots that `compute_pca` writes."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse

from eigenspan import PCA
from eigenspan._sources.sparse_store import SparseReader
from eigenspan.anndata import compute_pca

from .reference import assert_exact, generate_gaussian, generate_power_law

anndata = pytest.importorskip("anndata")
pd = pytest.importorskip("pandas")

X = (generate_power_law(90, 30, 3) * (generate_gaussian(90, 30, 5) > 0.5)).astype(np.float32)
MASK = np.arange(30) % 3 > 0


def create_adata(values=X):
    adata = anndata.AnnData(values)
    adata.var_names = [f"gene{index}" for index in range(adata.n_vars)]
    return adata


def open_backed(values, directory):
    # Some releases of anndata cannot write the default strings of pandas 3.
    indexes = (pd.Index(map(str, range(size)), dtype=object) for size in values.shape)
    frames = (pd.DataFrame(index=index) for index in indexes)
    anndata.AnnData(values, *frames).write_h5ad(directory / "cells.h5ad")
    return anndata.read_h5ad(directory / "cells.h5ad", backed="r")


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr("eigenspan._sources.cached.MAX_CACHED_ENTRIES", 0)
    monkeypatch.setattr("eigenspan._sources.sparse_store._SLICE_ENTRIES", 300)
    monkeypatch.setattr("eigenspan._core.planner._SPARSE_BLOCK_ENTRIES", 200)


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_matrix, "view", "dask"])
def test_fit_and_transform_keep_variable_names(kind):
    if kind == "dask":
        adata = create_adata(pytest.importorskip("dask.array").from_array(X, (40, -1)))
    else:
        adata = create_adata(sparse.csc_array(X))[:, :] if kind == "view" else create_adata(kind(X))
    pca = PCA(3).fit(adata)
    assert_exact(pca, X)
    assert list(pca.feature_names_in_) == list(adata.var_names)
    np.testing.assert_allclose(np.asarray(pca.transform(adata)), pca.transform(X), atol=1e-5)
    with pytest.raises(ValueError, match="In another order"):
        pca.transform(adata[:, ::-1])


@pytest.mark.parametrize("solver_name", ["covariance", "gram", "matrix_free"])
@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.csc_matrix])
def test_backed_sparse_file(tmp_path, small_slices, force_solver, kind, solver_name):
    X = generate_power_law(90, 130, 3) * (generate_gaussian(90, 130, 5) > 0.5)
    adata, weights = open_backed(kind(X), tmp_path), np.arange(90) % 3
    force_solver(solver_name)
    pca = PCA(2).fit(adata, sample_weight=weights)
    assert pca.solver_ == solver_name
    assert_exact(pca, X, weights)
    for method in pca.transform, pca.reconstruction_error:
        np.testing.assert_allclose(method(adata), method(X), atol=1e-5)


@pytest.mark.backends("torch-as-gpu", "torch-cuda", "cupy")
def test_backed_sparse_file_on_a_device(backend, tmp_path, solver):
    adata = open_backed(sparse.csr_matrix(X), tmp_path)
    assert_exact(PCA(2, device=backend.backend).fit(adata), X)


@pytest.mark.parametrize("max_entries", [10_000, 3000])
def test_selected_columns_are_cached_up_to_a_limit(
    tmp_path, monkeypatch, force_solver, max_entries
):
    """The kept columns are denser than the rest, so the limit is only found while reading."""
    X, mask = generate_power_law(60, 400, 3), np.arange(400) < 100
    X[:, ~mask] *= generate_gaussian(60, 300) > 2
    monkeypatch.setattr("eigenspan._sources.cached.MAX_CACHED_ENTRIES", max_entries)
    spans, read_slice = [], SparseReader.read_slice
    monkeypatch.setattr(
        SparseReader, "read_slice", lambda *args: spans.append(args[1]) or read_slice(*args)
    )
    force_solver("matrix_free")
    pca = PCA(2, feature_weight=mask).fit(open_backed(sparse.csr_matrix(X), tmp_path))
    np.testing.assert_allclose(pca.explained_variance_, PCA(2).fit(X[:, mask]).explained_variance_)
    assert (len(spans) == 2) == (max_entries == 10_000)


def test_backed_files_as_batches(tmp_path):
    adata = open_backed(sparse.csr_matrix(X), tmp_path)
    assert_exact(PCA(2).fit([adata, adata]), np.tile(X, (2, 1)))


def test_backed_file_with_duplicate_entries(tmp_path):
    matrix = sparse.csr_matrix(X)
    parts = matrix.data.repeat(2) / 2, matrix.indices.repeat(2), 2 * matrix.indptr
    assert_exact(PCA(2).fit(open_backed(sparse.csr_matrix(parts, X.shape), tmp_path)), X)


def test_backed_file_with_an_index_out_of_range(tmp_path):
    matrix = sparse.csr_matrix(X)
    matrix.indices[-1] = 10**6
    with pytest.raises(ValueError, match="indices must be < 30"):
        PCA(2).fit(open_backed(matrix, tmp_path))


@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_backed_file_is_not_loaded(tmp_path, small_slices, monkeypatch, layout):
    monkeypatch.setattr("eigenspan._sources.sparse_store._SLICE_ENTRIES", 2**14)
    monkeypatch.setattr("eigenspan._core.planner._SPARSE_BLOCK_ENTRIES", 2**14)
    matrix = sparse.random_array((20_000, 50), density=0.5, format=layout, rng=0)
    adata = open_backed(matrix, tmp_path)
    PCA(2).fit(adata)  # Imports.
    tracemalloc.start()
    pca = PCA(2).fit(adata)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_exact(pca, matrix)
    assert peak_bytes < 8 * matrix.nnz


@pytest.mark.parametrize("mask_var", [None, False, "highly_variable", MASK], ids=repr)
def test_slots(mask_var):
    adata = create_adata(sparse.csr_matrix(0 * X))
    adata.layers["counts"], adata.var["highly_variable"] = sparse.csr_matrix(X), MASK
    pca = compute_pca(adata, 4, layer="counts", mask_var=mask_var, standardize=True)
    mask = MASK | (mask_var is False)
    expected = PCA(4, standardize=True).fit(X[:, mask])
    np.testing.assert_allclose(adata.obsm["X_pca"], expected.transform(X[:, mask]), atol=1e-5)
    np.testing.assert_allclose(adata.varm["PCs"][mask], expected.components_.T, atol=1e-6)
    assert not adata.varm["PCs"][~mask].any() and adata.varm["PCs"].flags.writeable
    slots = adata.uns["pca"]
    np.testing.assert_allclose(slots["variance"], expected.explained_variance_, rtol=1e-5)
    np.testing.assert_allclose(slots["variance_ratio"], pca.explained_variance_ratio_)
    assert slots["params"]["layer"] == "counts"
    assert slots["params"]["use_highly_variable"] == (mask_var is None or type(mask_var) is str)


def test_mask_and_weights_combine_on_a_backed_file(tmp_path):
    adata, weights = open_backed(np.where(MASK, X, np.nan), tmp_path), np.arange(30.0)
    compute_pca(adata, 2, mask_var=MASK, feature_weight=weights)
    expected = PCA(2).fit_transform(X * np.sqrt(weights * MASK))
    np.testing.assert_allclose(adata.obsm["X_pca"], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_comps": 50}, "n_components=50"),
        ({"layer": "raw"}, "not one of the layers"),
        ({"mask_var": "selected"}, "not a column"),
        ({"mask_var": np.arange(30)}, "30 booleans"),
        ({"mask_var": pd.Series(MASK, create_adata().var_names)[::-1]}, "another order"),
        ({"whiten": "zca"}, "whiten=True"),
    ],
)
def test_failed_call_writes_nothing(options, message):
    adata = create_adata()
    with pytest.raises(ValueError, match=message):
        compute_pca(adata, **{"n_comps": 2} | options)
    assert not (adata.obsm or adata.varm or adata.uns)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("uses_counts", [False, True])
def test_matches_scanpy_on_pbmc68k(uses_counts, tmp_path):
    scanpy = pytest.importorskip("scanpy")
    ours = scanpy.datasets.pbmc68k_reduced()
    ours = ours.raw.to_adata() if uses_counts else ours
    for slots in ours.obsm, ours.varm, ours.uns, ours.obsp:
        slots.clear()
    theirs = ours.copy()
    scanpy.pp.pca(theirs)
    compute_pca(ours)
    assert ours.uns["pca"]["params"] == theirs.uns["pca"]["params"]
    for key in "variance", "variance_ratio":
        np.testing.assert_allclose(ours.uns["pca"][key], theirs.uns["pca"][key], rtol=1e-4)
    signs = np.sign(np.sum(ours.varm["PCs"] * theirs.varm["PCs"], axis=0))
    np.testing.assert_allclose(ours.varm["PCs"] * signs, theirs.varm["PCs"], atol=2e-4)
    np.testing.assert_allclose(ours.obsm["X_pca"] * signs, theirs.obsm["X_pca"], atol=2e-3)
    for adata in ours, theirs:
        scanpy.pp.neighbors(adata)
    assert abs(ours.obsp["connectivities"] - theirs.obsp["connectivities"]).max() < 0.01
    ours.write_h5ad(tmp_path / "cells.h5ad")

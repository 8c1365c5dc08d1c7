"""The iterative eigensolvers: their accuracy, and that the top k are the top k."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from eigenspan import PCA
from eigenspan._backends import HOST
from eigenspan._linalg import eigh
from eigenspan._linalg.lanczos import run_lanczos
from eigenspan._linalg.orthogonal import complete_basis
from eigenspan._linalg.problem import EigenRequest, SymmetricOperator
from eigenspan._linalg.subspace_iteration import run_subspace_iteration

from ..libraries import to_numpy
from ..reference import generate_gaussian, generate_rotation

SIZE = 500
RANKS = np.arange(1.0, SIZE + 1)
BASIS = generate_rotation(SIZE)
SPECTRA = {
    "power law": 1 / RANKS,
    "steep": RANKS**-4,
    "three huge": np.where(RANKS <= 3, 1e6, 1) / RANKS,
    "rank 7": (RANKS <= 7) / RANKS,
    "in tens": 1 / np.ceil(RANKS / 10),
    "geometric": 0.7 ** RANKS.clip(0, 90),
}


def create_operator(values, dtype="float64"):
    matrix = (BASIS * values @ BASIS.T).astype(dtype)
    return SymmetricOperator(lambda v: v @ matrix, SIZE, HOST, dtype, values.sum(), 1, SIZE, 1)


@pytest.mark.backends("numpy", "torch-as-gpu", "strict", "torch-cuda", "cupy")
@pytest.mark.parametrize("name", SPECTRA)
@pytest.mark.parametrize("count", [1, 25])
def test_subspace_iteration(backend, name, count):
    expected = SPECTRA[name]
    matrix = backend.array(BASIS * expected @ BASIS.T)
    request = EigenRequest(count, count)
    pairs = run_subspace_iteration(backend.backend, matrix, request, "float64", math.inf)
    vectors, atol = to_numpy(pairs.vectors), 1e-14 * expected[0]
    assert_allclose(pairs.values, expected[:count], rtol=1e-10, atol=atol)
    assert_allclose(vectors @ vectors.T, np.eye(count), atol=1e-12)
    residuals = vectors @ to_numpy(matrix) - pairs.values[:, None] * vectors
    assert np.all(np.linalg.norm(residuals, axis=1) <= 1e-9 * pairs.values + 2 * atol)


def test_subspace_iteration_falls_back_on_a_spike_in_a_flat_spectrum():
    """Every residual is small from the start, though the spike is not in the block."""
    matrix = BASIS * (1 + 1.5e-4 * (RANKS == 1)) @ BASIS.T
    assert run_subspace_iteration(HOST, matrix, EigenRequest(1, 1), "float32", math.inf) is None


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("excess", [1.0005, 1.015, 1.3])
def test_lanczos_finds_an_eigenvector_that_the_warm_start_lacks(dtype, excess):
    values = np.where(RANKS <= 8, 1 - RANKS / 50, 1e-3 / RANKS)
    approximation = create_operator(values, dtype)
    for hidden in range(20, 50):
        actual = np.where(np.arange(SIZE) == hidden, excess * values[0], values)
        operator = create_operator(actual, dtype)
        pairs = run_lanczos(operator, EigenRequest(1, 1), math.inf, approximation.matmat)
        assert_allclose(pairs.values, excess * values[0], rtol=2e-5)


def test_rare_feature_above_a_class_structure(force_solver):
    force_solver("matrix_free")
    n_rows, n_features = 1600, 3000
    X = generate_gaussian(9, n_features, 1)[np.arange(n_rows) % 9]
    X = (X + 0.3 * generate_gaussian(n_rows, n_features)).astype(np.float32)
    X[5] = X.mean(axis=0)
    top_variance = PCA(1).fit(X).explained_variance_[0]
    for column in range(0, n_features, 50):
        original, X[:, column] = X[:, column].copy(), 0
        X[5, column] = np.sqrt(1.015 * top_variance * n_rows)
        assert abs(PCA(1).fit(X).components_[0, column]) > 0.99, column
        X[:, column] = original


def test_a_power_law_spectrum_needs_no_dense_solver(monkeypatch):
    monkeypatch.delattr(eigh, "solve_dense")
    variances, basis = 1 / np.arange(1, 1601), generate_rotation(1600)
    matrix = basis * variances @ basis.T
    pairs = eigh.compute_top_eigenpairs(HOST, matrix, EigenRequest(70, 70), "float32", 0.2)
    assert_allclose(pairs.values, variances[:70], rtol=1e-6)


@pytest.mark.parametrize(("rank", "count"), [(0, 9), (3, 5), (3, 40), (15, 40), (39, 40)])
@pytest.mark.parametrize("n_zero_columns", [0, 1])
def test_basis_completion_depends_only_on_the_span(rank, count, n_zero_columns):
    vectors = generate_gaussian(40, rank) * (np.arange(40) >= n_zero_columns)[:, None]
    basis = np.linalg.qr(vectors)[0].T
    completed = complete_basis(HOST, basis, count)
    assert_allclose(completed @ completed.T, np.eye(count), atol=1e-13)
    assert_allclose(completed[:rank], basis)
    rotated = generate_rotation(rank) @ basis
    assert_allclose(complete_basis(HOST, rotated, count)[rank:], completed[rank:], atol=1e-10)

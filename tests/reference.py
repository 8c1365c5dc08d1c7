"""Test data, and the accuracy contract as an assertion against a float64 SVD."""

import functools
from pathlib import Path

import numpy as np
import pytest

from .libraries import to_numpy

SHARED_DIRECTORY = Path(__file__).parents[2] / "shared" / "data"


def get_shared_file(name):
    if not (SHARED_DIRECTORY / name).exists():
        pytest.skip(f"the public data set {name} is not in ../shared/data")
    return SHARED_DIRECTORY / name


def generate_gaussian(n_rows, n_columns, seed=0):
    return np.random.default_rng(seed).standard_normal((n_rows, n_columns))


def generate_rotation(size, seed=1):
    return np.linalg.qr(generate_gaussian(size, size, seed))[0]


def generate_with_deviations(n_rows, n_columns, deviations, seed=0):
    """Rotated Gaussian data with about these standard deviations."""
    basis = np.linalg.qr(generate_gaussian(n_columns, len(deviations), seed + 1))[0]
    return (generate_gaussian(n_rows, len(deviations), seed) * deviations) @ basis.T


def generate_power_law(n_rows, n_columns, decay=1.0, seed=0):
    """Variances i ** -decay, and means as large as a column's deviation."""
    return _compute_power_law(n_rows, n_columns, decay, seed).copy()


@functools.lru_cache(maxsize=4)
def _compute_power_law(n_rows, n_columns, decay, seed):
    deviations = np.arange(1, min(n_rows, n_columns) + 1) ** (-decay / 2)
    data = generate_with_deviations(n_rows, n_columns, deviations, seed)
    return data + data.std(axis=0) * generate_gaussian(1, n_columns, seed + 2)


def compute_reference_matrix(X, weights=None, center=True, standardize=False):
    """The matrix whose SVD is the reference: centered, scaled, and divided by √(n − 1)."""
    X = (X.toarray() if hasattr(X, "toarray") else to_numpy(X)).astype(np.float64)
    weights = np.ones(len(X)) if weights is None else np.asarray(weights, dtype=np.float64)
    X, weights = X[weights > 0], weights[weights > 0]
    if center:
        X = X - X[0]
        for _ in range(2):
            X = X - np.average(X, axis=0, weights=weights)
    X = X * np.sqrt(weights / (weights.sum() - 1))[:, None]
    if standardize:
        scale = np.linalg.norm(X, axis=0)
        X = X / np.where(scale > 0, scale, 1)
    return X


_SVD_CACHE = {}


def compute_reference_svd(Y):
    """The singular values and axes. Parametrized tests repeat a matrix, so they are cached."""
    key = Y.shape, hash(Y.tobytes())
    if key not in _SVD_CACHE:
        if len(_SVD_CACHE) == 24:
            del _SVD_CACHE[next(iter(_SVD_CACHE))]
        triangle = np.linalg.qr(Y, "r") if len(Y) > 2 * Y.shape[1] else Y
        _SVD_CACHE[key] = np.linalg.svd(triangle, full_matrices=False)[1:]
    return _SVD_CACHE[key]


def assert_exact(pca, X, weights=None, rank=None):
    """The contract. `rank` is how many directions are real; by default, all that can be."""
    is_kept, factors, values = slice(None), 1.0, X
    if (feature_weight := getattr(pca, "feature_weight", None)) is not None:
        feature_weight = to_numpy(feature_weight).astype(np.float64)
        is_kept = feature_weight > 0
        factors, values = np.sqrt(feature_weight[is_kept]), to_numpy(X)[:, is_kept]
    Y = compute_reference_matrix(values, weights, pca.center, pca.standardize) * factors
    singular_values, axes = compute_reference_svd(Y)
    spectrum = np.zeros(Y.shape[1])
    if rank is None:
        rank = min(len(Y) - pca.center, np.count_nonzero(Y.any(axis=0)))
    spectrum[:rank] = singular_values[:rank] ** 2

    variances = to_numpy(pca.explained_variance_)
    components = to_numpy(pca.components_).astype(np.float64)[:, is_kept]
    k, n_features = components.shape
    is_double = variances.dtype == np.float64 and "int" not in str(X.dtype)
    rtol = 1e-8 if is_double else 1e-4
    actual = np.array([*variances, pca.noise_variance_], float)
    expected = np.append(spectrum[:k], spectrum[k:].sum() / max(1, n_features - k))
    allowed = rtol * expected + 1e-14 * np.sqrt(expected) * singular_values[0]
    worst = np.argmax(np.abs(actual - expected) - allowed)
    assert abs(actual - expected)[worst] <= allowed[worst], (worst, actual[worst], expected[worst])
    assert pca.rank_ == min(k, rank)
    atol = 1e-10 if is_double else 2e-6
    np.testing.assert_allclose(components @ components.T, np.eye(k), atol=atol)

    gaps = np.abs(spectrum[: pca.rank_, None] - np.append(spectrum, [np.inf]))
    gaps = np.sort(gaps, axis=1)[:, 1] + 1e-300
    real, axes = components[: pca.rank_], axes[: pca.rank_]
    angles = np.linalg.norm(real - np.sign(np.sum(real * axes, 1))[:, None] * axes, axis=1)
    max_angles = 10 * allowed[: pca.rank_] / gaps + (1e-10 if is_double else 1e-6)
    assert np.all(angles <= max_angles), angles.max()

"""Seeded random cases against a float64 SVD. EIGENSPAN_CASES=10000 runs that many on NumPy."""

import contextlib
import os
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

from eigenspan import PCA

from ..libraries import to_numpy
from ..reference import (
    assert_exact,
    compute_reference_matrix,
    compute_reference_svd,
    generate_gaussian,
    generate_power_law,
    generate_with_deviations,
)

CASE_COUNT = int(os.environ.get("EIGENSPAN_CASES", "200"))
SOLVERS = ["planned", "covariance", "gram", "matrix_free"]


class Case(NamedTuple):
    values: np.ndarray
    weights: np.ndarray | None
    rule: int | float | None
    options: dict


def draw_shape(rng, is_large):
    return rng.integers(300, 420, 2) if is_large else np.exp(rng.uniform(1, 5.5, 2)).astype(int)


def draw_options(rng):
    return {"center": bool(rng.random() < 0.8), "standardize": bool(rng.random() < 0.3)}


def complete_case(rng, values, options, is_large):
    n_rows, n_features = values.shape
    weights = rng.choice([0, 0.5, 1, 3], n_rows) if rng.random() < 0.3 and n_rows > 12 else None
    if weights is not None:
        weights[:4] = 1
    limit = min(n_features, n_rows if weights is None else int(weights.sum()))
    k = int(rng.integers(1, (12 if is_large else limit) + 1))
    rule = k if is_large else [k, k, None, float(rng.uniform(0.3, 0.99))][rng.integers(4)]
    return Case(values, weights, rule, options)


def draw_graded(seed, is_large):
    """Data whose directions all lie well above the rounding noise, or are exactly null."""
    rng = np.random.default_rng(seed)
    n_rows, n_features = draw_shape(rng, is_large)
    dtype, size = rng.choice([np.float32, np.float64]), min(n_rows, n_features)
    max_orders = 2.5 if dtype == np.float32 else 9
    orders, position = rng.uniform(0, max_orders), np.arange(size) / size
    decay = rng.choice(["geometric", "power", "steps", "spike"])
    deviations = 10.0 ** -(orders * {
        "geometric": position,
        "power": np.log(np.arange(1, size + 1)) / np.log(size + 1),
        "steps": np.floor(3 * position) / 2,
        "spike": position > 0.02,
    }[decay])  # fmt: skip
    X = generate_with_deviations(n_rows, n_features, deviations, seed)
    if rng.random() < 0.3:
        X[:, rng.integers(n_features)] = 0.1 * deviations[-1]
    if rng.random() < 0.3:
        X = X[np.argsort(X[:, 0])]
    offset = rng.choice([0, 10 ** (max_orders - orders)])
    X = X + offset * rng.standard_normal(n_features) / np.sqrt(n_features)
    options = draw_options(rng)
    units = 10 ** rng.uniform(-8, 8, n_features if options["standardize"] else 1)
    return complete_case(rng, (X * units).astype(dtype), options, is_large)


def generate_classes(rng, n_rows, n_features):
    centers = rng.standard_normal((rng.integers(2, 12), n_features))
    noise = rng.uniform(0.05, 1) * rng.standard_normal((n_rows, n_features))
    return centers[np.arange(n_rows) % len(centers)] + noise


def generate_rare_features(rng, n_rows, n_features):
    """Columns that are 0 except in one row each, with variances near the largest eigenvalue."""
    X = generate_classes(rng, n_rows, n_features)
    top = np.linalg.norm(X - X.mean(axis=0), 2)
    for column in rng.integers(n_features, size=rng.integers(1, 4)):
        row = rng.integers(n_rows)
        X[row], X[:, column] = X.mean(axis=0), 0
        X[row, column] = top * rng.uniform(0.97, 1.05)
    return X


def generate_offset_columns(rng, n_rows, n_features):
    X = rng.standard_normal((n_rows, n_features)) * 1e-3
    for column in rng.integers(n_features, size=rng.integers(1, 4)):
        X[:, column] = 10 ** rng.uniform(3, 6) + rng.uniform(2, 9) * rng.standard_normal(n_rows)
    return X


def generate_one_hot(rng, n_rows, n_features):
    X = np.eye(n_features)[rng.zipf(1.3, n_rows) % n_features]
    X[:, rng.integers(n_features)] = 10 ** rng.uniform(1, 5) * rng.standard_normal(n_rows)
    return X


def generate_activations(rng, n_rows, n_features):
    X = generate_power_law(n_rows, n_features, rng.uniform(0, 2), rng.integers(2**30))
    return np.maximum(X, 0) if rng.random() < 0.3 else X


def draw_family(generate, dtypes):
    def draw(seed, is_large):
        rng = np.random.default_rng(seed)
        n_rows, n_features = draw_shape(rng, is_large)
        if generate is generate_offset_columns and not is_large:
            n_rows, n_features = rng.integers(4, 30), rng.integers(100, 900)
        values = generate(rng, n_rows, n_features).astype(rng.choice(dtypes))
        return complete_case(rng, values, draw_options(rng), is_large)

    return draw


FAMILIES = {
    "graded": draw_graded,
    "classes": draw_family(generate_classes, ["float32", "float64"]),
    "rare features": draw_family(generate_rare_features, ["float32", "float64"]),
    "offset columns": draw_family(generate_offset_columns, ["float32", "float64"]),
    "one-hot": draw_family(generate_one_hot, ["float32", "float64"]),
    "half precision": draw_family(generate_activations, ["float16"]),
}


def get_verified_rank(pca, X, weights):
    """The rank that the model claims, if any, after checking that it drops only rounding noise."""
    if pca.rank_ == pca.n_components_ and pca.noise_variance_ != 0:
        return None
    singular_values, axes = compute_reference_svd(
        compute_reference_matrix(X, weights, pca.center, pca.standardize)
    )
    magnitudes = np.linalg.norm(compute_reference_matrix(X, weights, center=False), axis=0)
    if pca.standardize:
        deviations = np.linalg.norm(compute_reference_matrix(X, weights, pca.center), axis=0)
        magnitudes = magnitudes / np.where(deviations > 0, deviations, np.inf)
    n_rows = len(X) if weights is None else np.count_nonzero(weights)
    errors = (0.5 if X.dtype == np.float16 else 10) * np.finfo(X.dtype).eps * magnitudes
    noise = np.sqrt(axes**2 @ errors**2) + 1.5 * (abs(axes) @ errors) / np.sqrt(n_rows)
    is_real = singular_values > noise + 1e-14 * singular_values[0]
    assert pca.rank_ >= np.argmin(np.append(is_real, False)) or pca.rank_ == pca.n_components_
    return pca.rank_


def assert_exact_scores(pca, X, values, weights):
    """Against the same model in float64. A score errs by a few roundoffs of its row's norm."""
    stored = values.astype(np.float64)
    origin = stored[0] * pca.center
    centered = stored - origin
    centered -= np.average(centered, axis=0, weights=weights) * pca.center
    Y = centered / to_numpy(pca.scale_)
    actual = to_numpy(pca.transform(X))
    magnitudes = np.linalg.norm(Y, axis=1, keepdims=True) + np.sqrt(np.sum(Y.var(axis=0)))
    errors = abs(actual - Y @ to_numpy(pca.components_).T)
    assert np.all(errors <= 100 * np.finfo(actual.dtype).eps * magnitudes)


@contextlib.contextmanager
def report_seed(seed):
    try:
        yield
    except Exception as error:
        error.add_note(f"seed {seed}")
        raise


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("solver", SOLVERS)
def test_every_solver_and_backend(backend, force_solver, solver, family):
    if solver != "planned":
        force_solver(solver)
    count = CASE_COUNT // (4 * len(FAMILIES)) * (3 if family == "graded" else 1)
    count //= {"numpy": 1, "jax": 16}.get(backend.name, 8) * (2 if solver == "matrix_free" else 1)
    first_seed = 10**6 * (SOLVERS.index(solver) + 4 * sum(backend.name.encode()))
    for seed in range(first_seed, first_seed + count):
        values, weights, rule, options = FAMILIES[family](seed, solver == "matrix_free")
        is_half = values.dtype == np.float16
        if (values.dtype == np.float64 and not backend.has_float64) or (
            is_half and not backend.has_half
        ):
            continue
        is_sparse = (
            backend.name == "numpy"
            and not is_half
            and seed % (2 if family == "one-hot" else 5) == 0
        )
        X = sparse.csr_array(values) if is_sparse else backend.array(values)
        with report_seed(seed):
            pca = PCA(rule, **options).fit(X, sample_weight=weights)
            assert_exact(pca, values, weights, get_verified_rank(pca, values, weights))
            assert_exact_scores(pca, X, values, weights)


def test_streams_of_mixed_dtypes():
    """As one fit of all the rows in float64, where that has only well-resolved directions."""
    for seed in range(CASE_COUNT // 8):
        rng = np.random.default_rng(seed)
        X = generate_power_law(rng.integers(200, 900), rng.integers(2, 12), rng.uniform(0, 2), seed)
        X[:, 0] = 10 ** rng.uniform(0, 9) + 50 * rng.standard_normal(len(X))
        batches = np.split(X, np.sort(rng.integers(1, len(X) // 20, 3)))
        batches[:-1] = [each.astype(rng.choice(["float32", "int64"])) for each in batches[:-1]]
        batches = [batches[index] for index in rng.permutation(4)]
        with report_seed(seed):
            assert_exact(PCA(**draw_options(rng)).fit(batches), np.concatenate(batches))


@pytest.mark.parametrize("seed", [5652, 8904])
def test_components_stay_orthonormal_over_twenty_orders(seed):
    values, weights, rule, options = draw_graded(seed, is_large=False)
    pca = PCA(rule, **options).fit(values, sample_weight=weights)
    assert_exact(pca, values, weights, get_verified_rank(pca, values, weights))


def assert_same_model(first, second):
    assert_allclose(first.explained_variance_, second.explained_variance_, rtol=1e-8)
    assert_allclose(first.components_, second.components_, atol=1e-6)


@settings(max_examples=40)
@given(st.integers(0, 2**31), st.integers(30, 200), st.integers(1, 12))
def test_invariances(seed, n_rows, n_features):
    rng, X = np.random.default_rng(seed), generate_power_law(n_rows, n_features, 2, seed)
    X = np.round(X * 2**20) / 2**20  # So that adding an integer is exact.
    expected = PCA().fit(X)
    assert_same_model(PCA().fit(X + rng.integers(-(2**30), 2**30, n_features)), expected)
    assert_same_model(PCA().fit(rng.permutation(X)), expected)
    assert_same_model(PCA().fit(iter(np.split(X, np.sort(rng.integers(0, n_rows, 6))))), expected)
    rescaled = X * 10 ** rng.uniform(-30, 30, n_features)
    assert_same_model(PCA(standardize=True).fit(rescaled), PCA(standardize=True).fit(X))
    counts = rng.integers(1, 4, n_rows)
    assert_same_model(PCA().fit(X, sample_weight=counts), PCA().fit(X.repeat(counts, axis=0)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(400, 60), (60, 150)])
def test_components_stay_orthonormal_down_to_the_last_resolvable_variance(backend, shape, dtype):
    scales = np.logspace(8, -8 * shape[1] / min(shape), shape[1]).clip(1e-12)
    X = backend.array((generate_gaussian(*shape) * scales).astype(dtype))
    pca, stored = PCA().fit(X), to_numpy(X)
    assert_exact(pca, stored, None, get_verified_rank(pca, stored, None))

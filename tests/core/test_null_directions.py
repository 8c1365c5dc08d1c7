"""A direction is null if it is rounding noise, and only then."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from eigenspan import PCA, Moments, load

from ..libraries import to_numpy
from ..reference import (
    assert_exact,
    compute_reference_matrix,
    generate_gaussian,
    generate_power_law,
    generate_with_deviations,
)

TORCH = ("torch", "torch-as-gpu", "torch-cuda")


def normalize_layer(values):
    values = (values - values.mean(1, keepdims=True)) / values.std(1, keepdims=True)
    n_features = values.shape[1]
    return (
        values * (1 + generate_gaussian(1, n_features) / 4)
        + generate_gaussian(1, n_features, 5) / 3
    )


def split_rows(X, n_batches=7):
    step = -(-X.shape[0] // n_batches)
    return (X[start : min(start + step, X.shape[0]), :] for start in range(0, X.shape[0], step))


def test_wide_data_with_one_offset_column(backend):
    values = generate_gaussian(20, 200_000) * 1e-3
    values[:, 0] = 1e6 + 5 * generate_gaussian(1, 20, 1)
    X = backend.array(values.astype(np.float32))
    pca = PCA(2).fit(X)
    assert abs(to_numpy(pca.components_)[0, 0]) > 0.99
    assert_exact(pca, X)


@pytest.mark.parametrize("offset", [0, 1e3])
def test_the_noise_of_wide_data_is_null(offset):
    X = (generate_with_deviations(20, 30_000, [30, 20, 10]) + offset).astype(np.float32)
    assert_exact(PCA().fit(X), X, rank=3)


@pytest.mark.backends(*TORCH)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("shape", [(3000, 48), (700, 384)])
def test_half_precision_layer_norm_has_one_null_direction(backend, dtype, is_stream, shape):
    decay = 0 if "float8" in dtype else 1
    X = backend.array_in(normalize_layer(generate_power_law(*shape, decay)), dtype)
    pca = PCA(whiten=True).fit(split_rows(X) if is_stream else X)
    assert_exact(pca, X, rank=shape[1] - 1)
    assert_array_equal(to_numpy(pca.transform(X))[:, -1], 0)


@pytest.mark.backends(*TORCH)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_of_low_rank(backend, solver, dtype):
    X = backend.array_in(generate_with_deviations(900, 300, [30, 20, 10]) + 0.3, dtype)
    assert_exact(PCA(8).fit(X), X, rank=3)


@pytest.mark.backends(*TORCH)
def test_half_precision_keeps_a_small_direction_above_its_noise(backend):
    X = backend.array_in(generate_with_deviations(3000, 300, [30, 20, 10, 0.03]), "bfloat16")
    assert PCA(8).fit(X).rank_ == 4


def test_float32_keeps_a_small_direction_spread_over_many_columns():
    X = generate_with_deviations(900, 800, [30, 20, 10, 1e-5]).astype(np.float32)
    assert_exact(PCA(6).fit(X), X, rank=4)


@pytest.mark.parametrize("n_float32_rows", [1, 500])
@pytest.mark.parametrize("order", [1, -1])
def test_float32_rows_do_not_raise_the_floor_of_a_float64_stream(tmp_path, n_float32_rows, order):
    X = generate_gaussian(1000, 3) * [50, 2, 1] + [1.7e9, 0, 0]
    batches = [X[n_float32_rows:], X[:n_float32_rows].astype(np.float32)][::order]
    Moments.of(batches).save(tmp_path / "moments")
    for data in (batches, load(tmp_path / "moments")):
        pca = PCA().fit(data)
        assert pca.components_.dtype == np.float64
        assert_exact(pca, np.concatenate(batches))


def test_a_float64_row_does_not_lower_the_floor_of_a_float32_stream():
    X = normalize_layer(generate_power_law(2000, 12))
    batches = [X[1:].astype(np.float32) + np.float32(100), X[:1] + 100]
    assert PCA().fit(batches).rank_ == 11


def add_outlier(dtype, value=9_999_999_999):
    X = generate_gaussian(20_000, 6)
    X[777] = value
    return X.astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_huge_row_does_not_hide_the_other_directions(backend, dtype):
    X = backend.array(add_outlier(dtype))
    assert_exact(PCA().fit(X), X)


UNRESOLVED_STREAMS = {
    "outlier": add_outlier("float64"),
    "float32 outlier": add_outlier("float32"),
    "float32 fill value": add_outlier("float32", 1e19),
    "distant clusters": generate_gaussian(20_000, 6) + 1e9 * (np.arange(20_000) % 2)[:, None],
    "graded": generate_with_deviations(20_000, 6, [1e4, *[1e-5] * 5]),
}


@pytest.mark.parametrize("name", UNRESOLVED_STREAMS)
def test_a_stream_raises_for_components_that_one_pass_cannot_resolve(backend, name):
    values = UNRESOLVED_STREAMS[name]
    if values.dtype == np.float64 and not backend.has_float64:
        pytest.skip("the device has no float64")
    moments = pickle.loads(pickle.dumps(Moments.of(split_rows(backend.array(values)))))
    with pytest.raises(ValueError, match=r"beyond the first 1, but one pass.*n_components <= 1"):
        PCA(2).fit(moments)
    pca = pickle.loads(pickle.dumps(PCA(1).fit(moments)))
    expected = np.linalg.norm(compute_reference_matrix(values), 2) ** 2
    assert_allclose(to_numpy(pca.explained_variance_), expected, rtol=1e-6)
    with pytest.raises(ValueError, match="not 0, but too small"):
        pca.score(values)
    assert not hasattr(pca, "noise_variance_")


def test_an_array_raises_for_components_below_the_resolution_of_float64():
    with pytest.raises(ValueError, match="below 1e-29 of the largest"):
        PCA().fit(add_outlier("float64", 9.96921e36))


@pytest.mark.parametrize("offset", [1e4, 1e8, 1e11])
@pytest.mark.parametrize("standardize", [False, True])
def test_uncentered_stream_at_an_offset(backend, offset, standardize):
    if not backend.has_float64:
        pytest.skip("the device has no float64")
    X = backend.array(generate_gaussian(2000, 6) + offset)
    pca = PCA(center=False, standardize=standardize)
    for batch in split_rows(X):
        pca.partial_fit(batch)
    assert_exact(pca, X)


def test_uncentered_float32_at_an_offset(solver):
    X = (generate_gaussian(300, 6) + 1e6).astype(np.float32)
    assert_exact(PCA(center=False).fit(X), X)


SINGULAR_STREAMS = {
    "one-hot": (np.eye(30)[np.random.default_rng(0).zipf(1.3, 9000) % 30], 29),
    "low rank": (generate_with_deviations(9000, 300, np.logspace(0, -5, 40)) + 3, 40),
    "repeated batches": (np.tile(generate_with_deviations(10, 8, [3, 2, 1]), (900, 1)), 3),
    "unequal scales": (generate_with_deviations(9000, 8, [3, 2, 1]) * np.logspace(-6, 6, 8), 3),
    "unequal rows": (
        generate_with_deviations(9000, 8, [3, 2, 1]) * np.logspace(-6, 3, 9000)[:, None],
        3,
    ),
    "converted float32": (
        normalize_layer(generate_power_law(9000, 48)).astype("f4").astype("f8"),
        47,
    ),
}


@pytest.mark.parametrize("name", SINGULAR_STREAMS)
def test_a_singular_stream_is_no_error(tune, name):
    tune(buffer_elements=0, min_buffer_rows=1)
    X, rank = SINGULAR_STREAMS[name]
    assert PCA().fit(split_rows(X, 900)).rank_ == rank
    assert PCA(rank).fit(split_rows(X)).noise_variance_ == 0


@pytest.mark.parametrize("seed", range(12))
def test_noise_variance_with_log_normal_weights(force_solver, seed):
    force_solver("matrix_free")
    rng = np.random.default_rng(seed)
    X = generate_power_law(400, 330, rng.uniform(1.8, 2.6), seed).astype(np.float32)
    weights = rng.lognormal(0, 2, 400)
    assert_exact(PCA(10, standardize=True).fit(X, sample_weight=weights), X, weights)

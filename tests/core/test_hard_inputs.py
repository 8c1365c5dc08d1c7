"""Inputs that other PCA libraries get wrong, on every backend and solver."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from eigenspan import PCA

from ..libraries import to_numpy
from ..reference import (
    assert_exact,
    generate_gaussian,
    generate_power_law,
    generate_rotation,
    generate_with_deviations,
)

B = generate_gaussian(1000, 3) * [3, 2, 1]


def to_float32(values):
    return np.asarray(values, dtype=np.float32)


def fit_on_backend(backend, values, *args, **options):
    X = backend.array(values)
    return PCA(*args, **options).fit(X), X


def test_float32_at_a_large_offset(backend, solver):
    pca, X = fit_on_backend(backend, to_float32(B + 1e4))
    assert_exact(pca, X)
    stored = to_numpy(X).astype(np.float64)
    expected = (stored - stored.mean(axis=0)) @ to_numpy(pca.components_).T
    assert_allclose(to_numpy(pca.transform(X)), expected, atol=1e-5)


def test_float64_timestamps(backend, solver):
    if not backend.has_float64:
        pytest.skip("the device has no float64")
    assert_exact(*fit_on_backend(backend, B + np.array([1.7e9, 0, 0])))


def test_mean_of_a_million_float32_rows(backend):
    pca, X = fit_on_backend(backend, to_float32(generate_gaussian(1_000_000, 3) * [3, 2, 1] + 300))
    assert_allclose(to_numpy(pca.mean_), to_numpy(X).mean(axis=0, dtype=np.float64), rtol=1e-7)
    assert_exact(pca, X)


def test_rotated_variances_spanning_ten_orders(backend, solver):
    pca, X = fit_on_backend(
        backend,
        to_float32(generate_gaussian(2000, 3) * [1e4, 1, 0.1] @ generate_rotation(3)),
        whiten=True,
    )
    assert_exact(pca, X)
    assert_allclose(to_numpy(pca.transform(X)).var(axis=0, ddof=1), 1, rtol=1e-4)


@pytest.mark.parametrize("factor", [1e18, 1e-18])
def test_extreme_float32_scales(backend, solver, factor):
    pca, X = fit_on_backend(backend, to_float32(B * factor), whiten=True)
    assert_exact(pca, X)
    assert_allclose(to_numpy(pca.transform(X)).var(axis=0, ddof=1), 1, rtol=1e-4)


@pytest.mark.parametrize(
    "values", [to_float32(B * 1e25), to_float32(B * 1e-25), B * 1e170, B * 1e-170]
)
def test_variances_beyond_the_dtype_name_the_range(solver, values):
    with pytest.raises(ValueError, match="range"):
        PCA().fit(values)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.bool_])
def test_small_integers(backend, solver, dtype):
    pca, X = fit_on_backend(
        backend, np.random.default_rng(0).integers(0, 3, (1000, 5)).astype(dtype)
    )
    assert to_numpy(pca.components_).dtype == (np.float64 if backend.has_float64 else np.float32)
    assert_exact(pca, X)


def test_float16_whose_squares_overflow(backend, solver):
    if not backend.has_half:
        pytest.skip("the standard has no float16")
    pca, X = fit_on_backend(backend, (generate_gaussian(200, 4) * 100).astype(np.float16))
    assert to_numpy(pca.transform(X)).dtype == np.float32
    assert_exact(pca, X)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_whitening_rank_three_of_six(backend, solver, dtype):
    pca, X = fit_on_backend(
        backend, generate_with_deviations(500, 6, [3, 2, 1]).astype(dtype), whiten=True
    )
    assert_exact(pca, X, rank=3)
    scores = to_numpy(pca.transform(X))
    assert_allclose(scores[:, :3].var(axis=0, ddof=1), 1, rtol=1e-4)
    assert_array_equal(scores[:, 3:], 0)


@pytest.mark.parametrize("value", [7.0, 0.1, 0.0])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_constant_data(backend, solver, value, dtype):
    pca, X = fit_on_backend(backend, np.full((50, 4), value, dtype), whiten=True)
    assert_exact(pca, X)
    assert_array_equal(to_numpy(pca.explained_variance_ratio_), 0)
    assert_array_equal(to_numpy(pca.transform(X)), 0)


def test_standardizing_a_constant_column(backend, solver):
    pca, X = fit_on_backend(backend, np.column_stack([B, np.full(1000, 0.1)]), standardize=True)
    assert_exact(pca, X)
    assert to_numpy(pca.scale_)[3] == 1
    assert_array_equal(to_numpy(pca.components_)[:3, 3], 0)


@pytest.mark.parametrize("factor", [1e-12, 1e-30])
def test_standardizing_tiny_columns(backend, solver, factor):
    pca, X = fit_on_backend(backend, to_float32(B * [1, factor, factor]), standardize=True)
    assert_exact(pca, X)
    assert_allclose(to_numpy(pca.explained_variance_).sum(), 3, rtol=1e-6)


@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_one_bad_value_is_located(backend, solver, value, word):
    values = to_float32(B)
    pca, _ = fit_on_backend(backend, values, 2)
    values = values.copy()
    values[617, 2] = value
    for call in (PCA().fit, PCA().partial_fit, pca.transform, pca.score_samples):
        with pytest.raises(ValueError, match=f"{word} at row 617, column 2"):
            call(backend.array(values))


def test_one_row(backend):
    row = backend.array(B[:1])
    with pytest.raises(ValueError, match="n_samples=1"):
        PCA().fit(row)
    assert PCA().partial_fit(row).n_samples_ == 1
    pca, X = fit_on_backend(backend, B)
    assert_allclose(to_numpy(pca.transform(row)), to_numpy(pca.transform(X))[:1], atol=1e-5)


def test_layer_norm_has_one_null_direction(backend, solver):
    values = to_float32(generate_power_law(600, 48))
    values = (values - values.mean(1, keepdims=True)) / values.std(1, keepdims=True)
    values = values * to_float32(1 + generate_gaussian(1, 48) / 4) + to_float32(
        generate_gaussian(1, 48, 5)
    )
    assert_exact(*fit_on_backend(backend, values), rank=47)


@pytest.mark.backends("torch", "torch-as-gpu", "torch-cuda")
def test_bfloat16_embeddings_have_no_null_direction(backend, solver):
    X = backend.array(to_float32(generate_power_law(1500, 300, decay=2))).bfloat16()
    assert_exact(PCA().fit(X), X)


def test_whitening_a_nearly_constant_column(backend, solver):
    values = to_float32(np.column_stack([B, 1e-33 * generate_gaussian(1000, 1, 3)]))
    pca, X = fit_on_backend(backend, values, whiten=True)
    assert_exact(pca, X, rank=3)
    assert np.abs(to_numpy(pca.transform(X))).max() < 6


def test_signs_of_tied_entries_ignore_row_order(backend, solver):
    for seed in range(4):
        values = to_float32(generate_gaussian(200, 2, seed) @ [[1, 0.5], [0, 1]])
        for rows in (values, values[::-1].copy()):
            components = to_numpy(fit_on_backend(backend, rows, standardize=True)[0].components_)
            assert_allclose(components, np.sqrt(0.5) * np.array([[1, 1], [1, -1]]), atol=1e-5)


def test_fit_transform_is_fit_then_transform_and_repeats(backend, solver):
    pca, X = fit_on_backend(backend, to_float32(generate_gaussian(600, 100)), 5)
    assert_exact(pca, X)
    assert_array_equal(to_numpy(PCA(5).fit_transform(X)), to_numpy(pca.transform(X)))


def test_mle_on_equal_eigenvalues(backend):
    pca, _ = fit_on_backend(backend, np.vstack([np.eye(6), -np.eye(6)]), "mle")
    assert 1 <= pca.n_components_ < 6
    assert_allclose(to_numpy(pca.explained_variance_), 2 / 11, rtol=1e-6)


@pytest.mark.parametrize("factor", [1e-10, 1, 1e10])
def test_mle_finds_the_rank_at_any_scale(backend, solver, factor):
    assert (
        fit_on_backend(backend, generate_with_deviations(300, 10, [3, 2, 1]) * factor, "mle")[
            0
        ].n_components_
        == 3
    )


def test_a_fraction_just_below_one(backend, solver):
    assert (
        fit_on_backend(backend, to_float32(generate_gaussian(100, 10)), 1 - 1e-8)[0].n_components_
        == 10
    )


def test_whitening_does_not_change_the_likelihood(backend):
    (plain, X), (white, _) = (
        fit_on_backend(backend, B, 2),
        fit_on_backend(backend, B, 2, whiten=True),
    )
    assert_array_equal(to_numpy(white.get_covariance()), to_numpy(plain.get_covariance()))
    assert white.score(X) == plain.score(X)


def test_noise_variance_of_wide_data(backend, solver):
    assert_exact(*fit_on_backend(backend, generate_gaussian(6, 30), 2))


@pytest.mark.parametrize("size", [1, 20, 200])
def test_batches_of_any_size(backend, size):
    pca, X = PCA(3), backend.array(B[:400])
    for start in range(0, 400, size):
        pca.partial_fit(X[start : start + size, :])
    assert_exact(pca, X)


def test_very_wide_data_takes_the_gram_solver(backend):
    pca, X = fit_on_backend(backend, to_float32(generate_gaussian(100, 200_000)), 3)
    assert pca.solver_ == "gram"
    Y = to_numpy(X) - to_numpy(X).mean(axis=0, dtype=np.float64)
    expected = np.linalg.eigvalsh(Y @ Y.T)[::-1][:3] / 99
    assert_allclose(to_numpy(pca.explained_variance_), expected, rtol=1e-4)


LAYOUTS = {
    "fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(np.repeat(X, 2, 0), 2, 1)[::2, ::2],
    "reversed": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "big-endian": lambda X: X.astype(">f4"),
    "unaligned": lambda X: np.frombuffer(b"0" + X.tobytes(), X.dtype, offset=1).reshape(X.shape),
    "matrix": lambda X: X.view(np.matrix),
    "unmasked": np.ma.array,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("offset", [0, 100])
def test_layouts(solver, layout, offset):
    values = to_float32(generate_power_law(1500, 40) + offset)
    expected, pca = PCA(5).fit(values), PCA(5)
    assert_allclose(
        pca.fit_transform(LAYOUTS[layout](values)), expected.transform(values), atol=1e-4
    )
    assert_exact(pca, values)


@pytest.mark.backends("torch", "torch-as-gpu", "torch-cuda", "cupy")
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_transposed_and_strided_device_arrays(backend, solver, dtype):
    values = generate_power_law(2300, 520).astype(dtype)
    for X in (backend.array(values.T.copy()).T, backend.array(values.repeat(2, 1))[:, ::2]):
        assert_exact(PCA(5).fit(X), values)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_columns_of_very_different_scales(backend, solver, dtype):
    values = (generate_gaussian(500, 12) @ (np.eye(12) + 0.3)) * np.logspace(-5, 6, 12)
    assert_exact(*fit_on_backend(backend, values.astype(dtype)))


def test_columns_that_flip_by_one_ulp_still_count(solver):
    values = to_float32(1000 + generate_gaussian(3, 1) * np.linspace(2e-5, 1e-3, 25))
    expected = np.linalg.eigvalsh(np.cov(values.astype(np.float64).T))[-1]
    assert_allclose(PCA(1).fit(values).explained_variance_, expected, rtol=1e-6)


@pytest.mark.parametrize("seed", range(6))
def test_a_constant_column_does_not_displace_a_tiny_direction(solver, seed):
    values = np.insert(
        generate_with_deviations(300, 8, [*range(7, 0, -1), 1e-10], seed), 3, 5.0, axis=1
    )
    assert_exact(PCA().fit(values), values)


def test_sorted_rows_that_drift(backend):
    values = generate_gaussian(20_000, 40)
    values[:, :20] += np.linspace(0, 3000, 20_000)[:, None]
    assert_exact(*fit_on_backend(backend, to_float32(values)))


def test_rounding_noise_does_not_hide_a_small_real_column(solver):
    first = generate_gaussian(1000, 1) * 100
    values = to_float32(
        np.column_stack([first + 1e6, first * 0.7 + 3e6, 1e-3 * generate_gaussian(1000, 1, 1)])
    )
    pca = PCA(2).fit(values)
    assert pca.rank_ == 2
    assert_allclose(pca.explained_variance_[1], values[:, 2].var(ddof=1), rtol=1e-2)

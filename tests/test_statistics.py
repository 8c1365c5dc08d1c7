"""The textbook statistics and the rotations, against their definitions and published figures."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse, stats
from scipy.spatial.transform import Rotation

import eigenspan
from eigenspan import PCA
from eigenspan.estimator import get_fit_state

from .libraries import to_numpy
from .reference import (
    generate_gaussian,
    generate_power_law,
    generate_with_deviations,
    get_shared_file,
)

X = (generate_power_law(60, 6) * np.arange(1, 7) + 5).astype(np.float32)
NEW = (generate_gaussian(9, 6, 5) * 2 + 5).astype(np.float32)
METHODS = (
    PCA.compute_squared_prediction_error,
    PCA.compute_squared_cosines,
    PCA.compute_contributions,
)


def compute_expected(rows, k, center=True, standardize=False, feature_weight=1, **_):
    mean = X.mean(axis=0, dtype=float) * center
    scale = np.sqrt(np.sum((X - mean) ** 2, axis=0) / 59) if standardize else 1
    fitted, Y = ((each - mean) / scale * np.sqrt(feature_weight) for each in (X, rows))
    _, singular_values, axes = np.linalg.svd(fitted, full_matrices=False)
    squares, totals = (Y @ axes[:k].T) ** 2, np.sum(Y**2, axis=1)
    return totals - squares.sum(1), squares / totals[:, None], squares / singular_values[:k] ** 2


def test_row_statistics_on_every_backend(backend):
    pca = PCA(3, standardize=True, whiten="zca").fit(backend.array(X))
    for method, expected in zip(METHODS, compute_expected(NEW, 3, standardize=True), strict=True):
        actual = method(pca, backend.array(NEW))
        assert backend.holds(actual) and to_numpy(actual).dtype == np.float32
        assert_allclose(to_numpy(actual), expected, rtol=1e-4, atol=1e-6)
    assert_allclose(
        pca.compute_control_limits(),
        PCA(3, standardize=True).fit(X).compute_control_limits(),
        rtol=1e-4,
    )
    assert all(map(backend.holds, pca.rotate_loadings("promax")))


@pytest.mark.parametrize("kind", ["sparse", "dask"])
@pytest.mark.parametrize("center", [False, True])
def test_row_statistics_with_feature_weights_and_missing_cells(tune, kind, center):
    tune(small_operations=0)
    options = {
        "center": center,
        "feature_weight": np.array([0, 1, 2, 0.5, 3, 1]),
        "missing": "mean",
    }
    pca, rows, filled = PCA(3, standardize=True, **options).fit(X), NEW.copy(), NEW.copy()
    rows[:, 0] = rows[4, 2] = np.nan
    filled[4, 2] = X[:, 2].mean()
    is_sparse = kind == "sparse"
    rows = (
        sparse.csr_array(rows)
        if is_sparse
        else pytest.importorskip("dask.array").from_array(rows, 4)
    )
    expectations = compute_expected(filled, 3, standardize=True, **options)
    for method, expected in zip(METHODS, expectations, strict=True):
        assert_allclose(np.asarray(method(pca, rows)), expected, rtol=1e-4, atol=1e-6)


def test_weighted_contributions_sum_to_one():
    weights = np.arange(60) % 4
    assert_allclose(
        weights @ PCA(3).fit(X, sample_weight=weights).compute_contributions(X), 1, 1e-5
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_null_directions_belong_to_the_residual(dtype):
    data = (generate_with_deviations(200, 5, [3, 2]) + 7).astype(dtype)
    pca = PCA().fit(data)
    limits, outlier = pca.compute_control_limits(), pca.mean_ + pca.components_[3:4] / 100
    assert pca.compute_squared_prediction_error(data).max() < limits.squared_prediction_error < 1e-9
    assert pca.compute_squared_prediction_error(outlier) == pytest.approx(1e-4, rel=1e-3)
    assert_allclose(limits, PCA(2).fit(data).compute_control_limits(), rtol=1e-6)
    assert_allclose(pca.compute_contributions(data).sum(axis=0), [1, 1, 0, 0, 0], atol=1e-5)
    assert_allclose(pca.compute_squared_cosines(data)[:, :2].sum(axis=1), 1, rtol=1e-5)
    rotated = pca.rotate_loadings("promax")
    assert_allclose(rotated.loadings[:, :2], PCA(2).fit(data).rotate_loadings("promax")[0], 1e-4)
    assert not rotated.loadings[:, 2:].any()


def test_degenerate_models_and_rows():
    data = np.array([[0.0, 1], [2, -1], [4, 0]])
    complete, empty = PCA().fit(data), PCA(0).fit(data)
    assert not complete.compute_squared_cosines([[2, 0]]).any()
    assert not complete.compute_squared_prediction_error(data).any()
    assert complete.compute_control_limits()[1] == empty.compute_control_limits()[0] == 0
    assert_allclose(empty.compute_squared_prediction_error(data), [5, 1, 4])
    assert empty.rotate_loadings().loadings.shape == (2, 0)
    for method in METHODS:
        with pytest.raises(ValueError, match="NaN at row 0"):
            method(complete, [[np.nan, 0]])
    with pytest.raises(ValueError, match="alpha"):
        complete.compute_control_limits(5)
    with pytest.raises(ValueError, match="'varimax' or 'promax'"):
        complete.rotate_loadings("oblimin")


@pytest.mark.parametrize("center", [False, True])
def test_t2_limit_has_its_false_alarm_rate_with_few_rows(center):
    samples = np.random.default_rng(0).standard_normal((40_000, 8, 3))
    limit = PCA(center=center).fit(samples[0, 1:]).compute_control_limits(0.1).hotelling_t2
    samples -= center * samples[:, 1:].mean(axis=1, keepdims=True)
    rows, covariances = samples[:, 0], samples[:, 1:].mT @ samples[:, 1:] / 6
    t2 = np.vecdot(rows, np.linalg.solve(covariances, rows[..., None])[..., 0])
    assert np.mean(t2 > limit) == pytest.approx(0.1, abs=0.005)


def test_prediction_error_limit_has_its_false_alarm_rate():
    data = generate_power_law(40_000, 30, 2)
    pca = PCA(3).fit(data[:20_000])
    errors = pca.compute_squared_prediction_error(data[20_000:])
    assert np.mean(errors > pca.compute_control_limits()[1]) == pytest.approx(0.05, abs=0.006)


@pytest.mark.backends("numpy", "torch-as-gpu", "torch-cuda", "cupy")
@pytest.mark.parametrize(
    "solver_name", ["covariance", "gram", "matrix_free", "stream", "truncated"]
)
def test_prediction_error_limit_uses_the_residual_spectrum(
    backend, force_solver, solver_name, tmp_path
):
    data = generate_power_law(400, 300, 1.5).astype(np.float32)
    force_solver("covariance" if solver_name in ("stream", "truncated") else solver_name)
    pca = PCA(4 + (solver_name == "truncated"))
    pca = (pca.partial_fit if solver_name == "stream" else pca.fit)(backend.array(data)).truncate(4)
    residual = np.linalg.eigvalsh(np.cov(data.T))[:-4]
    scale = np.sum(residual**2) / residual.sum()
    expected = scale * stats.chi2.isf(0.01, residual.sum() / scale)
    limits = pca.compute_control_limits(0.01)
    assert limits[1] == pytest.approx(expected, rel=1e-2 if solver_name == "matrix_free" else 1e-3)
    pca.save(tmp_path / "model")
    assert eigenspan.load(tmp_path / "model").compute_control_limits(0.01) == limits
    state = get_fit_state(pca)
    state.solved_model = state.model._replace(squared_norm=None)
    assert expected < pca.compute_control_limits(0.01)[1] < 2 * expected


def test_decathlon():
    events = pd.read_csv(get_shared_file("data_PCA_Decathlon.csv"), sep=";", index_col=0).iloc[
        :, :10
    ]
    pca, row = PCA(4, standardize=True).fit(events), events.loc[["Sebrle"]]
    assert_allclose(
        pca.explained_variance_, [3.2719055, 1.7371310, 1.4049167, 1.0568504], atol=5e-8
    )
    assert pca.compute_squared_cosines(row)[0, 0] == pytest.approx(0.69541, abs=5e-6)
    assert pca.compute_contributions(row)[0, 0] == pytest.approx(0.121575, abs=5e-7)


def test_varimax_of_us_arrests():
    arrests = pd.read_csv(get_shared_file("USArrests.csv")).iloc[:, :4]
    rotated = PCA(2, standardize=True).fit(arrests).rotate_loadings("varimax")
    assert_allclose(rotated.variances, [2.26115, 1.20885], atol=5e-6)


def test_varimax_is_a_maximum_of_its_criterion():
    pca = PCA(3, feature_weight=[1, 1, 0, 2, 1, 1]).fit(X.astype(float))
    loadings, rotation, variances = pca.rotate_loadings()
    assert_allclose(rotation.T @ rotation, np.eye(3), atol=1e-12)
    assert_allclose(loadings, pca.loadings_ @ rotation, atol=1e-12)
    assert_allclose(variances, np.sort(np.sum(loadings**2, axis=0))[::-1])
    assert np.all(loadings.max(axis=0) > -loadings.min(axis=0)) and not loadings[2].any()
    kept = np.delete(loadings, 2, axis=0)
    kept /= np.linalg.norm(kept, axis=1, keepdims=True)

    def compute_loss(angles):
        return -np.var((kept @ Rotation.from_rotvec(angles).as_matrix()) ** 2, axis=0).sum()

    best = min(optimize.minimize(compute_loss, start).fun for start in generate_gaussian(5, 3))
    assert compute_loss(np.zeros(3)) <= best + 1e-12


def test_varimax_leaves_a_stationary_minimum():
    rotated = PCA(standardize=True).fit(X[:, :2].astype(float)).rotate_loadings()
    assert_allclose(rotated.variances, [1, 1], rtol=1e-6)


@pytest.mark.parametrize("scale", [1, 1e100])
def test_promax_follows_its_definition(scale):
    pca = PCA(3).fit(X.astype(float) * scale)
    varimax, promax = pca.rotate_loadings()[0] / scale, pca.rotate_loadings("promax")
    matrix = np.linalg.pinv(varimax) @ (varimax * abs(varimax) ** 3)
    expected = varimax @ matrix * np.sqrt(np.diag(np.linalg.inv(matrix.T @ matrix)))
    order = np.argsort(-np.sum(expected**2, axis=0))
    assert_allclose(promax.loadings / scale, expected[:, order], atol=1e-10)
    assert_allclose(np.diag(np.linalg.inv(promax.rotation.T @ promax.rotation)), 1)

"""The three solvers against a float64 SVD and one another, and the choice among them."""

import functools
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_limits

from eigenspan import PCA
from eigenspan._backends.tuning import CPU
from eigenspan._core import deflation, driver, planner
from eigenspan._core.planner import ProblemSpec
from eigenspan._core.problem import Problem
from eigenspan._core.solvers import matrix_free

from ..libraries import to_numpy
from ..reference import (
    assert_exact,
    generate_gaussian,
    generate_power_law,
    generate_rotation,
    generate_with_deviations,
)

SOLVERS = ["covariance", "gram", "matrix_free"]
OPTIONS = [{}, {"standardize": True}, {"center": False}, {"center": False, "standardize": True}]


def record_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or function(*args))
    return calls


@functools.cache
def generate_singular_vectors(n_rows, n_columns):
    scores = generate_gaussian(n_rows, n_columns)
    return np.linalg.qr(scores - scores.mean(axis=0))[0], generate_rotation(n_columns)


def generate_with_variances(n_rows, variances):
    """Data whose sample variances are exactly these."""
    left, right = generate_singular_vectors(n_rows, len(variances))
    return left * np.sqrt(np.multiply(variances, n_rows - 1)) @ right


@pytest.mark.parametrize("name", SOLVERS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("weighted", [False, True])
def test_every_option_on_every_solver(backend, force_solver, name, dtype, options, weighted):
    if dtype == np.float64 and not backend.has_float64:
        pytest.skip("this would repeat the float32 case")
    if backend.name == "jax" and (options or weighted):
        pytest.skip("JAX compiles each shape of each operation; one case shows that it works")
    force_solver(name)
    values, weights = (generate_power_law(700, 640) + 3).astype(dtype), None
    if weighted:
        weights = np.random.default_rng(0).integers(0, 4, 700)
        values[weights == 0] = np.nan
    X = backend.array(values)
    pca = PCA(6, **options).fit(X, sample_weight=weights)
    assert pca.solver_ == name
    assert_exact(pca, X, weights)


@pytest.mark.parametrize("rule", [9, 0.5])
def test_solvers_agree_on_scores_and_signs(force_solver, rule):
    X, scores = generate_power_law(700, 600).astype(np.float32), []
    for name in SOLVERS:
        force_solver(name)
        scores.append(PCA(rule, whiten=True).fit_transform(X))
    assert_allclose(scores[1], scores[0], atol=2e-3)
    assert_allclose(scores[2], scores[0], atol=2e-3)


SPECTRA = {
    "repeated more often than a block is wide": ([10] * 50 + [1] * 750, 60),
    "repeated, cut inside the cluster": ([10] * 50 + [1] * 750, 30),
    "nearly repeated": ([*(10 + 1e-6 * np.arange(40)), *(1 / np.arange(1, 761))], 45),
    "all equal": ([1] * 800, 10),
    "steep": (0.6 ** np.arange(800).clip(0, 38), 30),
    "one huge": ([1e9, *(1 / np.arange(1, 800))], 8),
}


@pytest.mark.parametrize("name", SOLVERS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_hard_spectra(force_solver, name, dtype, spectrum):
    force_solver(name)
    variances, k = SPECTRA[spectrum]
    X = generate_with_variances(900, variances).astype(dtype)
    assert_exact(PCA(k).fit(X), X)


@pytest.mark.parametrize("name", SOLVERS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("k", [3, 7, 20])
def test_low_rank(force_solver, name, dtype, k):
    force_solver(name)
    X = (generate_with_deviations(700, 600, np.arange(7, 0, -1)) + 1).astype(dtype)
    assert_exact(PCA(k).fit(X), X, rank=7)


def test_null_components_do_not_depend_on_the_noise(force_solver):
    X, actual = generate_with_deviations(200, 12, [3, 2, 1]), []
    for name, dtype in (("covariance", np.float32), ("gram", np.float64)):
        force_solver(name)
        actual.append(PCA().fit(X.astype(dtype)).components_)
    assert_allclose(*actual, atol=1e-4)


def test_a_flat_spectrum_falls_back_to_the_direct_solver():
    steep, flat = generate_power_law(6000, 1500), generate_gaussian(6000, 1500)
    assert PCA(4).fit(steep.astype(np.float32)).solver_ == "matrix_free"
    pca = PCA(4).fit(flat := flat.astype(np.float32))
    assert pca.solver_ == "covariance"
    expected = np.linalg.eigvalsh(np.cov(flat.T))[::-1][:4]
    assert_allclose(pca.explained_variance_, expected, rtol=1e-5)


def test_the_iteration_restarts_and_converges_on_a_flat_spectrum(force_solver):
    force_solver("matrix_free")
    X = generate_gaussian(1000, 900).astype(np.float32)
    pca = PCA(12).fit(X)
    assert pca.solver_ == "matrix_free"
    assert_exact(pca, X)


DISCRETE = {
    "binary": lambda rng, shape: 0.1 * (rng.random(shape) < 0.3),
    "one-hot": lambda rng, shape: 0.7 * np.eye(shape[1])[rng.zipf(1.3, shape[0]) % shape[1]],
    "relu": lambda rng, shape: np.maximum(generate_power_law(*shape, decay=2), 0),
    "near copies": lambda rng, shape: (
        0.3 * ((rng.random((shape[0], 1)) < 0.5) ^ (rng.random(shape) < 0.002))
    ),
}


@pytest.mark.parametrize("kind", DISCRETE)
@pytest.mark.parametrize("k", [4, None])
def test_discrete_data_whose_roundings_add_up(backend, kind, k):
    X = backend.array(DISCRETE[kind](np.random.default_rng(0), (9000, 260)).astype(np.float32))
    assert_exact(PCA(k).fit(X), X, rank=259 if kind == "one-hot" else None)


@pytest.mark.parametrize(
    ("columns", "decay", "expected"),
    [
        (64, 1, ["float32"]),
        (48, 5, ["float32", "float64"]),
        (64, 5, ["float64"]),
        (480, 4, ["float64"]),
    ],
)
def test_precision_escalation_sequence(monkeypatch, columns, decay, expected):
    calls = record_calls(monkeypatch, Problem, "compute_moments")
    X = generate_power_law(20_000, columns, decay).astype(np.float32)
    assert_exact(PCA(12).fit(X), X)
    assert [kernel.dtype for _, kernel, _ in calls] == expected


@pytest.mark.parametrize("name", SOLVERS)
def test_the_same_call_gives_the_same_bits(backend, force_solver, name):
    force_solver(name)
    X = backend.array(generate_power_law(700, 640).astype(np.float32))
    first, second = (to_numpy(PCA(6).fit(X).components_) for _ in range(2))
    assert_array_equal(first, second)


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (ProblemSpec(200_000, 768, 128, CPU), "covariance"),
        (ProblemSpec(1000, 50_000, 50, CPU), "gram"),
        (ProblemSpec(20_000, 4096, 5, CPU), "matrix_free"),
        (ProblemSpec(20_000, 4096, 5, CPU, read_cost=4000), "covariance"),
        (ProblemSpec(50_000, 30_000, 50, CPU, density=0.002), "matrix_free"),
        (ProblemSpec(30_000, 600, 5, CPU), "covariance"),
        (ProblemSpec(10**6, 10**5, 500, CPU, memory_bytes=16e9), "matrix_free"),
    ],
)
def test_choice_of_solver(spec, expected):
    assert planner.create_plan(spec).solver == expected


def test_the_chosen_cost_is_continuous():
    def estimate_cost(spec):
        return planner.estimate_cost(spec, planner.create_plan(spec).solver)

    widths = np.geomspace(200, 100_000, 400).astype(int).tolist()
    for k in (5, 50, 150):
        costs = np.array([estimate_cost(ProblemSpec(5000, width, k, CPU)) for width in widths])
        assert np.all(np.abs(np.diff(np.log(costs))) < np.log(1.5))


def test_a_problem_too_large_for_memory_is_rejected_at_once():
    X = np.broadcast_to(np.float32(1), (3_000_000, 2_000_000))
    with pytest.raises(
        MemoryError, match=r"3,000,000 × 2,000,000 .* GB.*n_components=\d+ would fit"
    ):
        PCA().fit(X)


@pytest.mark.parametrize(("decay", "iterates"), [(1, False), (2, True)])
def test_a_sample_tells_whether_a_fraction_is_worth_iterating_for(monkeypatch, decay, iterates):
    tried = record_calls(monkeypatch, matrix_free, "solve")
    X = generate_power_law(2600, 1400, decay).astype(np.float32)
    assert_exact(PCA(0.9).fit(X), X)
    assert bool(tried) == iterates


@pytest.mark.parametrize("k", [None, 25])
@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize(("decay", "deflates"), [(1, False), (8, True)])
def test_unequal_scales_alone_need_no_deflation(monkeypatch, backend, decay, deflates, center, k):
    if not backend.has_float64:
        pytest.skip("the data needs float64")
    deflations = record_calls(monkeypatch, deflation, "separate_components")
    scales = np.random.default_rng(0).permutation(np.logspace(-4, 4, 30))
    X = backend.array(np.c_[generate_power_law(900, 30, decay) * scales, np.zeros(900)])
    assert_exact(PCA(k, center=center).fit(X), X)
    assert bool(deflations) == deflates


def test_a_nearly_square_matrix_is_decomposed_once(monkeypatch):
    solves = record_calls(monkeypatch, driver, "_solve_once")
    X = generate_power_law(360, 300).astype(np.float32)
    assert_exact(PCA().fit(X), X)
    assert len(solves) == 1


def measure_peak_bytes(call):
    call()  # Imports are not the fit's memory.
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.threaded_blas
def test_refining_one_trailing_direction_does_not_copy_the_data():
    X = generate_gaussian(30_000, 400).astype(np.float32)
    X -= X.mean(axis=1, keepdims=True)
    with threadpool_limits(1):
        assert measure_peak_bytes(lambda: PCA().fit(X)) < X.nbytes


@pytest.mark.threaded_blas
def test_guessing_a_fraction_does_not_copy_wide_data():
    X = generate_gaussian(200, 120_000).astype(np.float32)
    with threadpool_limits(1):
        assert measure_peak_bytes(lambda: PCA(0.01).fit(X)) < X.nbytes

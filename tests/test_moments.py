"""Moments and covariance."""

import copy
import pickle
import subprocess
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import sparse

from eigenspan import PCA, Moments, covariance, load
from eigenspan._backends import HOST

from .libraries import to_numpy
from .reference import (
    assert_exact,
    compute_reference_matrix,
    generate_gaussian,
    generate_power_law,
    generate_with_deviations,
)


def assert_moments(moments, X, weights=None):
    Y = compute_reference_matrix(X, weights)
    np.testing.assert_allclose(to_numpy(moments.covariance()), Y.T @ Y, rtol=1e-10, atol=1e-12)
    assert moments.count == (X.shape[0] if weights is None else np.sum(weights))


def test_summaries(backend):
    stored = (generate_power_law(100, 4) + 1000).astype(np.float32)
    moments, X = Moments.of(backend.array(stored)), stored.astype(np.float64)
    for actual, expected in [
        (moments.mean, X.mean(axis=0)),
        (moments.covariance(), np.cov(X.T)),
        (moments.correlation(), np.corrcoef(X.T)),
        (moments.second_moment(), X.T @ X / 100),
    ]:
        np.testing.assert_allclose(to_numpy(actual), expected, rtol=1e-10)
        assert backend.holds(actual) or not backend.has_float64
    assert repr(moments) == "Moments(count=100, columns=4)"


def test_a_constant_column_correlates_with_nothing():
    correlation = Moments.of(np.c_[generate_gaussian(50, 2), np.full(50, 0.1)]).correlation()
    np.testing.assert_allclose(np.diag(correlation), [1, 1, 0])
    assert not correlation[2].any()


@pytest.mark.backends("numpy", "torch", "torch-as-gpu", "torch-cuda", "cupy")
def test_reading_and_solving_do_not_change_the_moments(backend):
    X = generate_power_law(400, 250)
    moments = Moments.of(backend.array(X))
    for read in (moments.mean, moments.covariance(), moments.correlation()):
        read *= 0
    for options in ({}, {"standardize": True}, {"center": False}):
        for k in (3, None):
            pca = PCA(k, **options).fit(moments)
            assert_exact(pca, X)
            pca.partial_fit(X[:5])
    assert_moments(moments, X)


def test_merging_in_any_order(backend):
    X = backend.array(generate_power_law(90, 4) + (1.7e9 if backend.has_float64 else 1e3))
    a, b, c = (Moments.of(X[start:stop, :]) for start, stop in [(0, 1), (1, 30), (30, 90)])
    for merged in ((a + b) + c, c + (Moments() + a + Moments.of(X[:0, :])) + b, sum([b, c, a])):
        assert_moments(merged, X)
    assert (a.count, b.count, c.count) == (1, 29, 60)
    assert (b + b).count == 58


def test_merging_across_libraries(backend):
    X = generate_power_law(60, 3).astype(np.float32)
    merged = Moments.of(X[:20]) + Moments.of(backend.array(X[20:]))
    assert_moments(merged, X)
    assert isinstance(merged.mean, np.ndarray)


def test_a_factor_multiplies_the_weights_so_far(backend):
    X = generate_power_law(60, 4).astype(np.float32) + 1000
    moments = alias = Moments()
    for start in (0, 20, 40):
        moments *= 0.5
        moments.update(backend.array(X[start : start + 20]))
    weights = np.repeat([0.25, 0.5, 1], 20)
    for scaled in (moments * 3, np.float32(3) * moments, moments * backend.array(3.0)):
        assert_moments(scaled, X, 3 * weights)
    assert_moments(alias, X, weights)
    assert_exact(PCA(3).fit(moments), X, weights)


def test_small_total_weights(tmp_path):
    X = generate_power_law(40, 30)
    (Moments.of(X) * 2.0**-100).save(tmp_path / "tiny.safetensors")
    tiny = load(tmp_path / "tiny.safetensors")
    np.testing.assert_allclose(tiny.second_moment(), X.T @ X / 40, atol=1e-14)
    with pytest.raises(ValueError, match="at least 2 rows"):
        tiny.covariance()
    assert_exact(PCA().fit(tiny * 2.0**100), X)
    for emptied in (tiny * 0, tiny * 1e-300):
        assert repr(emptied) == "Moments(count=0, columns=30)"
        emptied.update(X[:9])
        assert_moments(emptied, X[:9])


@pytest.mark.parametrize("factor", [-1, np.nan, np.inf, 1e300, "2", 1j, Moments(), [2]], ids=repr)
def test_a_bad_factor_changes_nothing(factor):
    X = generate_gaussian(5, 3)
    moments = Moments.of(X)
    with pytest.raises(ValueError if isinstance(factor, int | float) else TypeError):
        moments *= factor
    assert_moments(moments, X)


def test_forgotten_rows_leave_no_directions_and_no_offset():
    X = generate_with_deviations(50, 6, [3, 2, 1])
    moments, ranks = Moments.of(generate_gaussian(50, 6)), []
    for _ in range(20):
        moments = moments * 0.1 + Moments.of(X)
        ranks.append(PCA().fit(moments).rank_)
    assert ranks == sorted(ranks, reverse=True) and (ranks[0], ranks[-1]) == (6, 3)
    moments = Moments.of(X + 1e12) * 2
    for _ in range(120):
        moments = moments * 0.6 + Moments.of(X)
    np.testing.assert_allclose(moments.mean, X.mean(axis=0), atol=1e-9)


def test_forgetting_keeps_rounding_noise_null():
    """Only about 300 of the 12,800 rows carry weight, so their noise does not average out."""
    X = generate_with_deviations(12_800, 128, [3, 2, 2, 1]).astype(np.float16)
    moments = Moments()
    for batch in np.split(X, 100):
        moments *= 0.4
        moments.update(batch)
    assert PCA(20).fit(moments).rank_ == 4


def test_the_compiler_does_not_trace_the_methods(caplog):
    torch = pytest.importorskip("torch")
    moments, operations = Moments(), set()

    def record_operations(graph, inputs):
        operations.update(node.target for node in graph.graph.nodes if node.op == "call_method")
        return graph

    @torch.compile(backend=record_operations)
    def step(x):
        moments.update(x.sin())
        return Moments.of(x).covariance(), x.cos()

    X = generate_gaussian(24, 3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        for batch in torch.from_numpy(X).split(2):
            step(batch)
    assert not [each for each in caught if each.category is UserWarning]
    assert not [each for each in caplog.records if each.levelname == "WARNING"]
    assert operations == {"sin", "cos"}
    assert_moments(moments, np.sin(X))


def test_numpy_moments_do_not_import_torch():
    code = "import sys, eigenspan; (eigenspan.Moments.of([[1], [2]]) * 2).mean; print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_incompatible_moments_are_not_merged():
    with pytest.raises(ValueError, match="4 features"):
        Moments.of(generate_gaussian(5, 3)) + Moments.of(generate_gaussian(5, 4))
    with pytest.raises(TypeError):
        Moments() + 1
    with pytest.raises(ValueError, match="sample_weight cannot apply"):
        PCA().fit(Moments.of(generate_gaussian(5, 3)), sample_weight=np.ones(5))


@pytest.mark.parametrize("tokens", [7, 3000])
def test_tokens_with_a_mask(backend, tokens):
    X = generate_power_law(4 * tokens, 130).astype(np.float32).reshape(4, tokens, 130)
    mask = np.arange(tokens) < np.array([[tokens], [0], [2], [tokens // 2]])
    X[~mask] = np.nan
    moments = Moments()
    assert moments.update(backend.array(X), backend.array(mask)) is None
    moments.update(backend.array(X), backend.array(mask & False))
    assert_moments(moments, X[mask])


def test_a_mask_that_hides_all_the_sampled_rows(tmp_path):
    X, mask = generate_power_law(200_000, 3) + 1e9, np.zeros(200_000, bool)
    mask[5:50] = True
    np.save(tmp_path / "X.npy", X[::-1])
    assert_moments(Moments.of(X, mask), X[mask])
    actual = covariance(np.load(tmp_path / "X.npy", mmap_mode="r"), sample_weight=mask[::-1])
    np.testing.assert_allclose(actual, Moments.of(X[mask]).covariance(), rtol=1e-10)


@pytest.mark.parametrize("kind", ["numpy", "dask", "zarr"])
def test_weights_broadcast_against_the_leading_axes(kind):
    X = data = generate_power_law(24, 3).reshape(4, 6, 3)
    if kind == "dask":
        data = pytest.importorskip("dask.array").from_array(X, chunks=(3, 2, 3))
    elif kind == "zarr":
        data = pytest.importorskip("zarr").array(X, chunks=(3, 2, 3))
    for shape in [(6,), (1, 6), (4, 1), (1,)]:
        weights = (np.arange(1, 1 + np.prod(shape)) % 3).reshape(shape)
        expected = np.broadcast_to(weights, (4, 6)).ravel()
        assert_moments(Moments.of(data, weights), X.reshape(24, 3), expected)
    with pytest.raises(ValueError, match=r"shape \(4,\), but the data has \(4, 6\)"):
        Moments.of(data, np.ones(4))


def test_a_mask_of_the_wrong_shape():
    with pytest.raises(ValueError, match=r"shape \(3, 2\), but the data has \(2, 3\)"):
        Moments().update(np.zeros((2, 3, 4)), np.ones((3, 2)))


@pytest.mark.backends("torch", "torch-as-gpu", "torch-cuda")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_forward_hook_keeps_no_graph_and_changes_no_output(backend, dtype):
    import torch

    X = backend.array(generate_gaussian(60, 5).reshape(3, 4, 5, 5)).to(getattr(torch, dtype))
    layer, moments, seen = torch.nn.Linear(5, 4).to(X), Moments(), []
    layer.register_forward_hook(lambda module, inputs, output: moments.update(output))
    for part in X:
        output = layer(part)
        seen.append(output.detach().reshape(-1, 4).clone())
        output.relu_().sum().backward()
        alive = weakref.ref(output)
        del output
        assert alive() is None
    assert_moments(moments, torch.cat(seen))
    assert not moments.covariance().requires_grad


def test_a_tuple_of_rows_and_labels_is_no_pair_of_batches():
    with pytest.raises(ValueError, match="Expected a 2D array"):
        Moments.of((generate_gaussian(4, 4), np.arange(4)))


def test_one_row():
    moments = Moments.of(np.array([1.0, 2.0]))
    np.testing.assert_array_equal(moments.mean, [1, 2])
    np.testing.assert_array_equal(moments.second_moment(), [[1, 2], [2, 4]])
    with pytest.raises(ValueError, match="at least 2 rows"):
        moments.covariance()
    with pytest.raises(ValueError, match="n_samples=0"):
        Moments().covariance()


def test_threads_share_moments():
    X, moments = generate_power_law(6000, 130), Moments()

    def add(part):
        moments.update(part)
        return moments.mean

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, np.split(X, 60)))
    assert_moments(moments, X)


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda moments: pickle.loads(pickle.dumps(moments))]
)
def test_a_copy_is_independent(duplicate):
    X = generate_power_law(40, 3)
    first = Moments.of(X[:20])
    second = duplicate(first)
    second.update(X[20:])
    assert_moments(first, X[:20])
    assert_moments(second, X)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_covariance_follows_its_input(backend, dtype):
    X = backend.array((generate_power_law(60, 4) + 1e4).astype(dtype))
    weights = np.arange(60) % 3
    Y = compute_reference_matrix(X, weights)
    for data in (X, iter([X[:30, :], X[30:, :]])):
        actual = covariance(data, sample_weight=weights)
        assert backend.holds(actual) and actual.dtype == X.dtype
        tolerance = 1e-10 if to_numpy(X).dtype == np.float64 else 1e-5
        np.testing.assert_allclose(to_numpy(actual), Y.T @ Y, rtol=tolerance)


def test_covariance_of_sparse_data_and_of_moments():
    X = sparse.random_array((200, 6), density=0.2, rng=0)
    for data in (X, Moments.of(X)):
        np.testing.assert_allclose(covariance(data), np.cov(X.toarray().T), rtol=1e-10)


def test_from_covariance(backend):
    X = generate_power_law(80, 5)
    given = Moments.from_covariance(backend.array(np.cov(X.T)), 80, backend.array(X.mean(axis=0)))
    tolerance = 1e-10 if backend.has_float64 else 1e-5
    actual = to_numpy(PCA(3).fit(given).transform(X))
    np.testing.assert_allclose(actual, PCA(3).fit_transform(X), atol=tolerance)


def test_from_covariance_merges_and_keeps_no_reference():
    X = generate_power_law(80, 5)
    matrix, mean = np.cov(X[:50].T), X[:50].mean(axis=0)
    given = Moments.from_covariance(matrix, count=50, mean=mean)
    matrix[:], mean[:] = 0, 0
    given.update(X[50:])
    assert_moments(given, X)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("width", [6, 300])
def test_from_a_singular_covariance(dtype, width):
    matrix = np.cov(generate_with_deviations(500, width, [3, 2, 1]).T).astype(dtype)
    assert PCA().fit(Moments.from_covariance(matrix, 500)).rank_ == 3


def test_from_a_typed_matrix_and_from_a_frame():
    pca = PCA().fit(Moments.from_covariance([[2, 1], [1, 2]], count=10))
    np.testing.assert_allclose(pca.explained_variance_, [3, 1])
    frame = pytest.importorskip("pandas").DataFrame(
        generate_power_law(20, 3), columns=["a", "b", "c"]
    )
    pca = PCA().fit(Moments.from_covariance(frame.cov(), len(frame), frame.mean()))
    assert_exact(pca, frame.to_numpy())
    assert list(pca.feature_names_in_) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("matrix", "count", "mean", "message"),
    [
        (np.ones((2, 3)), 9, None, "square"),
        (np.ones(3), 9, None, "square"),
        ([[1, 0.5], [0, 1]], 9, None, "symmetric"),
        ([[1, 2], [2, 1]], 9, None, "negative eigenvalue"),
        ([[1, 0], [0, -1e-30]], 9, None, "negative eigenvalue"),
        ([[1, np.nan], [np.nan, 1]], 9, None, "NaN"),
        (np.eye(2) * 1e300, 1e20, None, "outside the range"),
        (np.eye(2), 1, None, "at least 2 rows"),
        (np.eye(2), np.nan, None, "count must be"),
        (np.eye(2), 9, [1, 2, 3], "mean must have shape"),
    ],
)
def test_from_covariance_rejects_an_invalid_matrix(matrix, count, mean, message):
    with pytest.raises(ValueError, match=message):
        Moments.from_covariance(matrix, count, mean)


def test_every_float16_converts_exactly():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(-1, 64)
    for dtype in ("float32", "float64"):
        np.testing.assert_array_equal(HOST.subtract(halves, None, dtype), halves.astype(dtype))

"""Dask arrays, on threads and on a cluster of two processes."""

import collections
import io
import os
import pickle
import signal
import sys

import numpy as np
import pytest
from scipy import sparse

from eigenspan import PCA, Moments, covariance
from eigenspan._backends import HOST, memory
from eigenspan._core import planner
from eigenspan._core.source import Schema
from eigenspan._sources import open_source, progress
from eigenspan._sources.base import OpenOptions

from ..reference import (
    assert_exact,
    generate_gaussian,
    generate_power_law,
    generate_with_deviations,
)

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
dask_blocks = pytest.importorskip("eigenspan._sources.dask_blocks")
dask_graph = pytest.importorskip("eigenspan._sources.dask_graph")

CHUNKINGS = [(-1, -1), (37, -1), (50, 2), (-1, 1), ((0, 1, 0, 199, 0), (4, 2))]


@pytest.fixture(autouse=True)
def use_small_tasks(monkeypatch):
    monkeypatch.setattr("eigenspan._sources.dask.MIN_TASK_ROWS", 20)


@pytest.fixture(scope="module")
def client():
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with (
        distributed.LocalCluster(n_workers=2, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as connected,
    ):
        yield connected


def create_recorded_array(X, chunks, computed):
    """A Dask array that records each chunk as it is computed."""

    def record(chunk, block_id=None):
        computed.append(block_id)
        return chunk

    return da.from_array(X, chunks=chunks).map_blocks(record, meta=X[:0, :0])


@pytest.mark.parametrize("chunks", CHUNKINGS, ids=str)
@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 1e4), (np.float64, 1.7e9)])
def test_any_chunking_is_exact_in_one_pass(chunks, dtype, offset):
    X, computed = (generate_power_law(200, 6) + offset).astype(dtype), []
    pca = PCA(3).fit(create_recorded_array(X, chunks, computed))
    assert_exact(pca, X)
    assert len(computed) == len(set(computed)) > 0


@pytest.mark.parametrize("chunks", CHUNKINGS, ids=str)
def test_results_stay_lazy(chunks):
    X, computed = generate_power_law(200, 6).astype(np.float32), []
    data, pca = create_recorded_array(X, chunks, computed), PCA(3, whiten=True).fit(X)
    methods = (pca.transform, pca.score_samples, pca.reconstruction_error, pca.hotelling_t2)
    pairs = [(method(data), method(X)) for method in methods]
    pairs.append(tuple(map(pca.inverse_transform, pairs[0])))
    assert not computed
    pca.fit(X[:9])  # A result belongs to the model that it was asked of.
    for lazy, expected in pairs:
        assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(lazy.compute(), expected, rtol=1e-4, atol=1e-5)


def test_the_other_entry_points():
    X = generate_power_law(200, 6)
    data, whole = da.from_array(X, chunks=(30, 4)), PCA(3).fit(X)
    np.testing.assert_allclose(PCA(3).fit_transform(data).compute(), whole.transform(X), atol=1e-10)
    np.testing.assert_allclose(covariance(data), np.cov(X.T))
    assert whole.score(data) == pytest.approx(whole.score(X))
    assert_exact(PCA(3).fit(data[:90]).partial_fit(data[90:]), X)
    assert PCA(3).partial_fit(data[:0]).n_samples_seen_ == 0


def test_column_chunks_are_not_joined_into_the_whole_array():
    X = generate_power_law(200, 6)
    with dask.config.set({"array.chunk-size": X.nbytes // 8}):
        scores = PCA(2).fit_transform(da.from_array(X, chunks=(-1, 1)))
    assert max(scores.chunks[0]) == 25
    np.testing.assert_allclose(scores.compute(), PCA(2).fit_transform(X), atol=1e-10)


@pytest.mark.parametrize("kind", [np.array, list, lambda w: da.from_array(w, chunks=13)])
def test_weights(kind):
    X, weights = generate_power_law(200, 6), np.arange(200) // 40 * 0.5
    X[weights == 0] = np.nan
    data = da.from_array(X, chunks=(30, 4))
    assert_exact(PCA(3).fit(data, sample_weight=kind(weights)), X, weights)
    with pytest.raises(ValueError, match="one weight per row"):
        PCA(3).fit(data, sample_weight=kind(weights[1:]))


def test_unknown_chunk_sizes():
    X = generate_power_law(200, 6)
    data, keep = da.from_array(X, chunks=(30, 4)), X[:, 0] > np.median(X[:, 0])
    mask = da.from_array(keep, chunks=30)
    pca = PCA(3).fit(data[mask], sample_weight=abs(data[:, 1])[mask])
    assert_exact(pca, X[keep], abs(X[keep, 1]))
    np.testing.assert_allclose(pca.transform(data[mask]).compute(), pca.transform(X[keep]))
    assert Moments.of(data[mask], 2).count == 200


def test_sparse_chunks():
    X = sparse.random_array((200, 6), density=0.3, rng=0).toarray()
    data = da.from_array(X, chunks=(30, -1)).map_blocks(sparse.csr_matrix)
    pca = PCA(3).fit(data)
    assert_exact(pca, X)
    np.testing.assert_allclose(pca.transform(data).compute(), pca.transform(X), atol=1e-12)


@pytest.mark.backends("cupy")
def test_chunks_on_a_gpu(backend):
    X = generate_power_law(200, 6)
    data = da.from_array(backend.array(X), chunks=(30, 4), asarray=False)
    pca = PCA(3).fit(data)
    assert_exact(pca, X)
    assert backend.holds(pca.components_) and backend.holds(pca.transform(data).compute())


def test_tokens_with_a_mask():
    X, mask = generate_power_law(200, 6).reshape(20, 10, 6), generate_gaussian(20, 10) > 0
    moments = Moments.of(da.from_array(X, chunks=(3, 4, 5)), mask)
    np.testing.assert_allclose(moments.covariance(), np.cov(X[mask].T))


def test_a_bad_cell_has_its_row_in_the_whole_array():
    X = generate_power_law(200, 6)
    pca = PCA(2).fit(X)
    X[133, 5] = np.nan
    data = da.from_array(X, chunks=(7, 4))
    for call in (pca.fit, lambda data: pca.transform(data).compute()):
        with pytest.raises(ValueError, match="NaN at row 133, column 5"):
            call(data)
    with pytest.raises(ValueError, match="5 features"):
        pca.transform(data[:, :5])


WIDE_CHUNKINGS = [(-1, -1), (1, -1), (-1, 50), (7, 130), ((0, 23, 0, 1), (299, 0, 1))]


@pytest.fixture
def small_bands():
    with dask.config.set({"array.chunk-size": 8000, "scheduler": "synchronous"}):
        yield


def count_passes(computed):
    return max(collections.Counter(computed).values())


@pytest.mark.parametrize("chunks", WIDE_CHUNKINGS, ids=str)
@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 1e4), (np.float64, 1.7e9)])
def test_wide_array_takes_gram_solver_in_three_passes(small_bands, chunks, dtype, offset):
    X, computed = (generate_power_law(24, 300) + offset).astype(dtype), []
    pca = PCA(3).fit(create_recorded_array(X, chunks, computed))
    assert_exact(pca, X)
    assert (pca.solver_, count_passes(computed), pca.components_.dtype) == ("gram", 3, dtype)


@pytest.mark.parametrize("solver_name", ["gram", "matrix_free", "covariance"])
@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_matrix, sparse.csc_array])
def test_solvers_with_weights_and_chunk_types(force_solver, small_bands, solver_name, kind):
    X = generate_power_law(40, 260, 3) * (generate_gaussian(40, 260, 5) > 0.5)
    weights = np.arange(40) // 10 * 0.7
    X[weights == 0, 3] = np.nan
    force_solver(solver_name)
    data = da.from_array(X, chunks=(10, 130)).map_blocks(kind)
    pca = PCA(2, standardize=solver_name == "gram").fit(data, sample_weight=weights)
    assert pca.solver_ == solver_name
    assert_exact(pca, X, weights)


def test_sparse_bands_on_both_sides_of_the_densification_threshold(tune, small_bands):
    X = sparse.random_array((24, 300), density=0.2, rng=0).toarray()
    tune(small_operations=24 * 100**2)
    data = da.from_array(X, chunks=(-1, (40, 200, 60))).map_blocks(sparse.csr_array)
    assert_exact(PCA(3).fit(data), X)


def test_pydata_sparse_chunks(small_bands):
    X = sparse.random_array((24, 300), density=0.2, rng=0).toarray()
    data = da.from_array(X, chunks=(8, 100)).map_blocks(pytest.importorskip("sparse").COO)
    pca = PCA(3).fit(data)
    assert_exact(pca, X)
    np.testing.assert_allclose(pca.transform(data).compute(), pca.transform(X), atol=1e-12)


@pytest.mark.backends("cupy", "torch-cuda", "torch-as-gpu")
def test_wide_chunks_on_a_device(backend, small_bands):
    X = generate_power_law(24, 300).astype(np.float32)
    data = da.from_array(X, chunks=(-1, 100)).map_blocks(backend.array, meta=X[:0])
    pca = PCA(3).fit(data, sample_weight=np.arange(24))
    assert_exact(pca, X, np.arange(24))
    assert backend.holds(pca.components_)


@pytest.mark.parametrize("missing", ["raise", "mean"])
@pytest.mark.parametrize(
    ("shape", "chunks", "n_passes"),
    [((24, 300), (5, -1), 3), ((24, 300), (-1, 40), 3), ((200, 9), (30, 4), 1)],
)
def test_dropped_columns_and_missing_cells(small_bands, shape, chunks, n_passes, missing):
    X, computed = generate_power_law(*shape) + 1e4, []
    weights = np.maximum(np.arange(shape[1]) - shape[1] // 2.5, 0)
    X[:, weights == 0] = np.nan
    if missing == "mean":
        X[generate_gaussian(*shape, 7) > 1.3] = np.nan
    pca = PCA(3, feature_weight=weights, missing=missing)
    scores = pca.fit_transform(create_recorded_array(X, chunks, computed))
    assert count_passes(computed) == n_passes
    kept = X[:, weights > 0]
    Y = np.where(np.isnan(kept), np.nanmean(kept, axis=0), kept) * np.sqrt(weights[weights > 0])
    expected = PCA(3).fit(Y)
    np.testing.assert_allclose(pca.explained_variance_, expected.explained_variance_, rtol=1e-8)
    np.testing.assert_allclose(scores.compute(), expected.transform(Y), atol=1e-7)


def test_wide_array_with_unknown_row_count(small_bands, monkeypatch):
    monkeypatch.setattr("eigenspan._sources.dask._SINGLE_PASS_COLUMNS", (0, 100))
    X, keep, computed = generate_power_law(40, 300), np.arange(40) % 3 > 0, []
    data = create_recorded_array(X, (8, 100), computed)[da.from_array(keep, 8)]
    assert_exact(PCA(3).fit(data), X[keep])
    assert count_passes(computed) <= 4 and np.isnan(data.shape[0])


@pytest.mark.parametrize("chunks", [(5, -1), (-1, 70)])
def test_wide_array_reports_non_finite_cell(small_bands, chunks):
    X = generate_power_law(24, 300)
    X[17, 233] = np.inf
    with pytest.raises(ValueError, match="infinity at row 17, column 233"):
        PCA(3).fit(da.from_array(X, chunks=chunks))


@pytest.mark.parametrize("n_components", [None, 0.9])
def test_wide_array_of_low_rank(small_bands, n_components):
    X = generate_with_deviations(24, 300, [1, 0.5, 1e-6])
    assert_exact(PCA(n_components).fit(da.from_array(X, chunks=(5, 100))), X, rank=3)


@pytest.mark.parametrize("smallest", [1e-6, 1e-9])
def test_tall_array_is_read_again_if_one_pass_is_inaccurate(small_bands, smallest):
    X = generate_with_deviations(200, 4, [1, 0.5, 0.1, smallest])
    pca = PCA().fit(da.from_array(X, chunks=(50, -1)))
    assert_exact(pca, X)
    assert pca.partial_fit(X).n_samples_ == 400


def test_unequal_column_scales_need_one_pass():
    X, computed = generate_gaussian(200, 4) * [1e6, 1, 1e-3, 1e-6], []
    assert_exact(PCA().fit(create_recorded_array(X, (50, -1), computed)), X)
    assert count_passes(computed) == 1


def test_row_chunks_larger_than_memory_are_not_joined_into_columns(monkeypatch):
    shape, memory_bytes = (1000, 100_000), 8e8
    monkeypatch.setattr(memory, "get_host_memory_bytes", lambda: memory_bytes)
    monkeypatch.setattr(dask_blocks.DaskBlockSource, "_reduce_bands", lambda *_: summary)
    summary = dask_blocks._BandSummary(Schema(1, "float64", HOST), HOST, None, None)

    def plan_solver(chunks):
        source = open_source(da.empty(shape, chunks=chunks), OpenOptions()).get_block_source()
        return planner.create_plan(planner.describe_problem(source, 3, "float64", None)).solver

    assert (plan_solver((10, -1)), plan_solver((-1, 1000))) == ("matrix_free", "gram")


def test_dask_frame_error_names_the_conversion():
    frames = pytest.importorskip("dask.dataframe")
    with pytest.raises(TypeError, match="to_dask_array"):
        PCA().fit(frames.from_array(generate_gaussian(9, 2)))


def test_cluster_and_threads_give_identical_results(client):
    X = generate_power_law(4000, 6) + 1.7e9
    data = da.from_array(X, chunks=(400, 4))
    local = PCA(3).fit(data)
    with dask.config.set(scheduler=client):
        pca = PCA(3).fit(data)
        np.testing.assert_allclose(pca.transform(data).compute(), local.transform(X), atol=1e-12)
        with pytest.raises(ValueError, match="NaN at row 1234, column 0"):
            PCA(3).fit(da.where(np.arange(4000)[:, None] == 1234, np.nan, data))
    assert_exact(pca, X)
    np.testing.assert_array_equal(pca.components_, local.components_)


@pytest.mark.parametrize("solver_name", ["gram", "matrix_free"])
def test_wide_array_on_a_cluster_sends_no_rows(client, force_solver, monkeypatch, solver_name):
    X, received = generate_power_law(40, 260, 3), []
    compute = dask_graph._compute
    monkeypatch.setattr(
        dask_graph, "_compute", lambda *args: received.append(compute(*args)) or received[-1]
    )
    force_solver(solver_name)
    with dask.config.set({"array.chunk-size": 8000, "scheduler": client}):
        pca = PCA(2).fit(da.from_array(X, chunks=(10, 130)).persist())
    assert_exact(pca, X)
    assert pca.solver_ == solver_name
    content = pickle.dumps(received)
    assert received and not any(row[:2].tobytes() in content for row in X)


@pytest.mark.parametrize("shape", [(300, 24), (24, 300)])
def test_missing_cells_and_feature_weights_on_a_cluster(client, shape):
    X = generate_with_deviations(*shape, [9, 4]) + 0.01 * generate_gaussian(*shape, 3)
    X[generate_gaussian(*shape, 5) > 1.5] = np.nan
    options = {"n_components": 2, "feature_weight": np.arange(shape[1]) % 3}
    for missing in "mean", "iterative":
        with dask.config.set({"array.chunk-size": 30_000, "scheduler": client}):
            data = da.from_array(X, chunks=(150, 150))
            scores = PCA(missing=missing, **options).fit_transform(data).compute()
        expected = PCA(missing=missing, **options).fit_transform(X)
        np.testing.assert_allclose(scores, expected, atol=1e-6)


def test_an_array_that_is_already_on_the_cluster(client):
    X, weights = generate_power_law(200, 6), np.arange(200) % 3
    with dask.config.set(scheduler=client):
        data, frequencies = dask.persist(da.from_array(X, (30, -1)), da.from_array(weights, 30))
        pca = PCA(3).fit(data, sample_weight=frequencies)
        np.testing.assert_allclose(pca.transform(data).compute(), pca.transform(X), atol=1e-12)
    assert_exact(pca, X, weights)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("on_cluster", [False, True])
def test_a_bar_on_a_terminal(client, monkeypatch, on_cluster):
    X = generate_power_law(200, 6)
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", Terminal())
    with dask.config.set(scheduler=client if on_cluster else "threads"):
        assert_exact(PCA(3).fit(da.from_array(X, chunks=(20, -1))), X)
        with pytest.raises(ValueError, match="infinity"):
            PCA(3).fit(da.from_array(X + np.inf, chunks=(20, -1)))
    assert "/10" in sys.stderr.getvalue() and "tasks" in sys.stderr.getvalue()


def test_a_worker_killed_mid_fit(client, tmp_path):
    X, test_process_id = generate_power_law(2000, 6) + 1e6, os.getpid()

    def kill_worker_once(chunk, block_id=None):
        """Ends its worker once some chunks' sums are there to be lost."""
        log = tmp_path / f"chunks-{os.getpid()}"
        with log.open("a") as file:
            file.write(".")
        if log.stat().st_size == 6 and os.getpid() != test_process_id:
            try:
                (tmp_path / "killed").touch(exist_ok=False)
            except FileExistsError:
                return chunk
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
        return chunk

    with dask.config.set(scheduler=client):
        pca = PCA(3).fit(da.from_array(X, chunks=(50, -1)).map_blocks(kill_worker_once, meta=X[:0]))
    assert (tmp_path / "killed").exists()
    assert pca.n_samples_ == 2000
    assert_exact(pca, X)

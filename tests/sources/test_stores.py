"""Data on disk: memmaps, HDF5 and Zarr."""

import contextlib
import tracemalloc

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from eigenspan import PCA, Moments, covariance

from ..reference import assert_exact, generate_gaussian, generate_power_law


@pytest.fixture(params=["memmap", "hdf5", "zarr"])
def stored(request, tmp_path):
    """Writes an array to disk, and opens it read-only."""
    with contextlib.ExitStack() as files:

        def store(X, chunks=None):
            path, chunks = tmp_path / "data.npy", chunks or (min(len(X), 1000), *X.shape[1:])
            if request.param == "memmap":
                np.save(path, X)
                return np.load(path, mmap_mode="r")
            if request.param == "hdf5":
                h5py = pytest.importorskip("h5py")
                with h5py.File(path, "w") as file:
                    file.create_dataset("X", data=X, chunks=chunks)
                return files.enter_context(h5py.File(path))["X"]
            zarr = pytest.importorskip("zarr")
            array = zarr.create_array(
                path, shape=X.shape, dtype=X.dtype, chunks=chunks, compressors=None
            )
            array[:] = X
            return zarr.open_array(path, mode="r")

        yield store


def measure_allocated_bytes(call):
    # Each thread holds blocks of its own.
    with threadpool_limits(2):
        tracemalloc.start()
        try:
            call()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("dtype", ["float16", "float32", ">f8", "int16"])
def test_a_store_equals_its_array(stored, solver, dtype):
    X = (generate_power_law(300, 9) * 20 + 500).astype(dtype)
    data, weights = stored(X, (70, 4)), np.arange(300) % 3
    pca = PCA(4).fit(data, sample_weight=weights)
    assert_exact(pca, X, weights)
    scores = pca.transform(data)
    assert type(scores) is np.ndarray
    np.testing.assert_allclose(scores, pca.transform(X), atol=1e-4)
    expected = np.cov(X.T)
    deviations = np.sqrt(np.diag(expected))
    assert np.all(np.abs(covariance(data) - expected) < 1e-5 * np.outer(deviations, deviations))
    assert_exact(PCA(4).partial_fit(data), X)


@pytest.mark.parametrize("solver", ["covariance", "gram"])
@pytest.mark.threaded_blas
def test_each_chunk_is_decoded_about_once(force_solver, solver):
    X = generate_power_law(*((200_000, 8) if solver == "covariance" else (20, 100_000)))

    class Counting:
        shape, dtype, chunks, decoded = X.shape, X.dtype, X.shape, 0

        def __getitem__(self, index):
            self.decoded += 1
            return X[index]

    force_solver(solver)
    store = Counting()
    with threadpool_limits(1):
        assert_exact(PCA(2).fit(store), X)
    assert store.decoded <= 4


def test_sorted_data_at_an_offset(stored):
    X = generate_power_law(30_000, 6) + 1.7e9
    X[:, 0] += np.arange(len(X)) ** 2 / 1e5
    assert_exact(PCA(5).fit(stored(X)), X)


def test_a_bad_cell_is_found(stored):
    X = generate_gaussian(20_000, 4)
    X[15_000, 2] = np.nan
    with pytest.raises(ValueError, match="NaN at row 15000, column 2"):
        PCA(2).fit(stored(X))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_memory_is_a_few_blocks(stored, dtype):
    X = np.tile(generate_power_law(10_000, 64).astype(dtype), (40, 1))
    data, pca = stored(X, (5000, 64)), PCA(2).fit(X[:20_000])
    for call in (pca.fit, pca.transform, Moments.of):
        assert measure_allocated_bytes(lambda call=call: call(data)) < 20e6 < X.nbytes / 2


def test_stored_tokens_are_pooled_without_loading_them(stored):
    X = np.tile(generate_power_law(10_000, 64).astype(np.float32), (30, 1)).reshape(3000, 100, 64)
    mask = np.arange(100) < np.arange(3000)[:, None] % 100
    data, moments = stored(X, (50, 100, 64)), Moments()
    assert measure_allocated_bytes(lambda: moments.update(data, mask)) < X.nbytes / 2
    np.testing.assert_allclose(moments.covariance(), np.cov(X[mask].T), atol=1e-13)

    def check_rejection():
        with pytest.raises(ValueError, match="Expected a 2D array"):
            PCA(2).fit(data)

    assert measure_allocated_bytes(check_rejection) < 1e6

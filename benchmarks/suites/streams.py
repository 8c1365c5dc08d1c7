"""Data beyond memory: batches, a memmap and a Dask cluster."""

import contextlib
import logging
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.decomposition import IncrementalPCA

from eigenspan import PCA

from ..data import compute_reference_variances, create_variance_check, generate_power_law
from ..harness import OURS, Case
from ..peers import is_installed


def _fit_batches(estimator_type, k, X, size):
    pca = estimator_type(k)
    for start in range(0, len(X), size):
        pca.partial_fit(X[start : start + size])
    return pca.explained_variance_


def _generate_embeddings(settings):
    X = generate_power_law(settings.rows(100_000, 4500), settings.columns(768))
    return X, create_variance_check(compute_reference_variances(X, 128))


def _compare_large_batches(settings):
    X, error = _generate_embeddings(settings)
    block = X[:4096].astype(np.float64)

    def compute_products():
        for start in range(0, len(X), 4096):
            part = block[: len(X) - start]
            part.T @ part

    return Case(
        {
            OURS: partial(_fit_batches, PCA, 128, X, 4096),
            "IncrementalPCA": partial(_fit_batches, IncrementalPCA, 128, X, 4096),
        },
        error,
        target=15,
        against="IncrementalPCA",
        lower_bounds={"bare float64 products": compute_products},
    )


def _compare_with_one_fit(settings):
    """Batches are multiplied in float64, which takes twice as long as `fit`'s float32."""
    X, error = _generate_embeddings(settings)
    name = "fit on the same rows"
    stream = partial(_fit_batches, PCA, 128, X, 4096)
    return Case({OURS: stream}, error, 1 / 2.1, name, {name: lambda: PCA(128).fit(X)})


def _compare_small_batches(settings):
    X, error = _generate_embeddings(settings)
    return Case(
        {OURS: partial(_fit_batches, PCA, 128, X, 32)},
        error,
        target=1 / 1.5,
        against="batches of 4,096",
        lower_bounds={"batches of 4,096": partial(_fit_batches, PCA, 128, X, 4096)},
    )


def _measure_allocated_megabytes(call):
    """Resident memory would count the file's own pages, which the system drops as it needs."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


@contextlib.contextmanager
def _compare_memmap(settings):
    """The file repeats one block, so that its variances are known."""
    block, copies = generate_power_law(settings.rows(100_000), 256), 100
    rows = copies * len(block)
    expected = compute_reference_variances(block, 32) * (len(block) - 1) * copies / (rows - 1)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "rows.bin")
        with path.open("wb") as file:
            for _ in range(copies):
                block.tofile(file)

        def fit(rows):
            X = np.memmap(path, np.float32, "r", shape=(rows, 256))
            return PCA(32).fit(X).explained_variance_

        whole, tenth = partial(fit, rows), partial(fit, rows // 10)
        tenth()  # Imports are not the fit's memory.
        notes = {
            "allocated_megabytes": _measure_allocated_megabytes(whole),
            "allocated_megabytes_for_a_tenth": _measure_allocated_megabytes(tenth),
        }
        print(f"\nmemmap: {notes}")
        yield Case(
            {OURS: whole},
            create_variance_check(expected),
            target=0.1,
            against="a tenth of the rows",
            lower_bounds={"a tenth of the rows": tenth},
            notes=notes,
        )


@contextlib.contextmanager
def _compare_on_cluster(settings):
    import dask.array as da
    from distributed import Client, wait

    X = generate_power_law(settings.rows(500_000, 3000), 256)
    options = {"n_workers": 2, "threads_per_worker": 1, "silence_logs": logging.ERROR}
    with Client(host="127.0.0.1", dashboard_address="127.0.0.1:0", **options) as client:
        parts = client.scatter(np.split(X, 10))
        data = da.concatenate([da.from_delayed(p, (len(X) // 10, 256), X.dtype) for p in parts])
        wait(data := data.persist())

        def fit(estimator_type, **options):
            return np.asarray(estimator_type(32, **options).fit(data).explained_variance_)

        implementations = {OURS: partial(fit, PCA)}
        if is_installed("dask_ml"):
            from dask_ml.decomposition import PCA as DaskPCA

            implementations["dask-ml"] = partial(fit, DaskPCA, random_state=0)
            implementations["dask-ml full"] = partial(fit, DaskPCA, svd_solver="full")
        yield Case(
            implementations, create_variance_check(compute_reference_variances(X, 32)), 2, "dask-ml"
        )


def list_cases(settings):
    yield "100k × 768 in batches of 4,096, k=128", partial(_compare_large_batches, settings)
    yield "100k × 768 as a stream, k=128", partial(_compare_with_one_fit, settings)
    yield "100k × 768 in batches of 32, k=128", partial(_compare_small_batches, settings)
    yield "10 GB memmap, 10M × 256, k=32", partial(_compare_memmap, settings)
    if is_installed("distributed"):
        yield "Dask on two workers, 500k × 256, k=32", partial(_compare_on_cluster, settings)

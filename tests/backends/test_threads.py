"""Threads, worker processes and interrupts."""

import functools
import operator
import os
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_info, threadpool_limits

from eigenspan import PCA, covariance
from eigenspan._backends import blas, threads
from eigenspan._core.planner import plan_range_length, plan_worker_count
from eigenspan._core.source import PassConfig
from eigenspan._sources.dense import DenseSource

from ..reference import generate_power_law
from .interrupts import interrupt_at_each_line

pytestmark = pytest.mark.threaded_blas

X = generate_power_law(60_000, 96).astype(np.float32)


def get_blas_thread_counts():
    return [
        library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"
    ]


def fit_variances(_=None):
    return PCA(4).fit(X).explained_variance_.copy()


def test_several_threads_fit_at_once():
    before, expected = get_blas_thread_counts(), fit_variances()
    with ThreadPoolExecutor(4) as pool:
        for actual in pool.map(fit_variances, range(12)):
            assert_array_equal(actual, expected)
    assert get_blas_thread_counts() == before


@pytest.fixture
def worker_counts(monkeypatch):
    counts, run = [], threads.reduce_parallel
    monkeypatch.setattr(
        threads, "reduce_parallel", lambda *args: counts.append(args[2]) or run(*args)
    )
    return counts


def test_no_more_threads_than_blas_may_use(worker_counts):
    for limit in (1, 2):
        with threadpool_limits(limit):
            fit_variances()
    assert worker_counts == [1, 2]


@pytest.mark.parametrize(("variable", "expected"), [("", 8), ("3", 3), ("4,2", 8)])
def test_a_blas_that_cannot_be_limited_gets_workers_only_for_light_passes(
    monkeypatch, worker_counts, variable, expected
):
    monkeypatch.setattr(blas, "_get_libraries", list)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setenv("VECLIB_MAXIMUM_THREADS", variable)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for data in (X, X.reshape(-1, 16)):
        assert_allclose(covariance(data), np.cov(data.T), atol=1e-6)
    assert worker_counts == [1, expected]


def test_a_slow_worker_takes_fewer_tasks_and_the_order_is_kept():
    last_task_done = threading.Event()

    def run_task(index):
        if index == 0:
            assert last_task_done.wait(30)
        elif index == 9:
            last_task_done.set()
        return [index]

    tasks = [functools.partial(run_task, index) for index in range(10)]
    assert threads.reduce_parallel(tasks, operator.add, 2, int) == list(range(10))


@pytest.mark.parametrize("n_workers", [2, 8, 16])
def test_each_worker_of_a_long_pass_gets_several_ranges(n_workers):
    config = PassConfig("float32", 4096, 798, 12 * 768**2)
    length = plan_range_length(config, 10**6, 4096, n_workers, has_random_access=True)
    assert length % 4096 == 0
    assert 10**6 / length >= 6 * n_workers


def test_many_cores_are_used_within_a_memory_bound():
    configs = [PassConfig("float32", 4096, d, 12 * d**2) for d in (100, 1100, 4000)]
    counts = [plan_worker_count(each, (10**7, 1000), None, lambda _: 128) for each in configs]
    assert counts == [128, 73, 1]


def test_inside_joblib_workers():
    for actual in joblib.Parallel(2)(joblib.delayed(fit_variances)() for _ in range(2)):
        assert_allclose(actual, fit_variances(), rtol=1e-6)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_inside_data_loader_workers():
    torch = pytest.importorskip("torch")
    expected = fit_variances()
    for actual in torch.utils.data.DataLoader(
        [0, 1], num_workers=2, collate_fn=fit_variances, timeout=120
    ):
        assert_allclose(actual, expected, rtol=1e-6)


def test_an_interrupt_stops_the_workers_and_changes_nothing(monkeypatch):
    pca, before, read = PCA(4).fit(X[:100]), get_blas_thread_counts(), DenseSource.read_block
    expected = pca.components_.copy()

    def read_or_interrupt(self, span, axis=0):
        if span.start == 0 and span.step is None:
            raise KeyboardInterrupt
        return read(self, span, axis)

    monkeypatch.setattr(DenseSource, "read_block", read_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        pca.fit(X)
    assert_array_equal(pca.components_, expected)
    assert get_blas_thread_counts() == before


@pytest.mark.parametrize(
    ("name", "shape"),
    [("covariance", (100_000, 128)), ("gram", (500, 50_000)), ("matrix_free", (20_000, 1200))],
)
def test_the_input_is_never_copied_whole(force_solver, name, shape):
    force_solver(name)
    rng = np.random.default_rng(0)
    data = rng.standard_normal(shape, np.float32) * 0.1 + 50
    data += rng.standard_normal((shape[0], 2), np.float32) @ rng.standard_normal(
        (2, shape[1]), np.float32
    )
    PCA(2).fit(data[:300, :300])
    with threadpool_limits(2):
        tracemalloc.start()
        try:
            PCA(2).fit_transform(data)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < data.nbytes / 2


def test_thread_counts_return_after_an_interrupt_at_any_line():
    with threadpool_limits(2):
        for _ in interrupt_at_each_line(lambda: threads.reduce_parallel([int, int], max, 2, int)):
            assert set(get_blas_thread_counts()) == {2} == {blas.get_allowed_thread_count()}


PRELUDE = """
import threading, numpy as np
from concurrent.futures import ThreadPoolExecutor
from threadpoolctl import threadpool_info, threadpool_limits
from eigenspan import covariance
from eigenspan._backends import blas, threads

def get_counts():
    return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}

def check_user_limits(expected):
    assert get_counts() == expected, get_counts()
    with threadpool_limits(1):
        assert get_counts() == {1}
    assert get_counts() == expected

X = np.random.default_rng(0).standard_normal((30_000, 96), np.float32)
initial = get_counts()
"""
SCENARIOS = {
    "scipy imported late": """
blas.run_with_one_blas_thread(__import__, "scipy.linalg")
assert blas.run_with_one_blas_thread(get_counts) == {1}
check_user_limits(initial)
""",
    "every worker has one thread": """
barrier = threading.Barrier(2, timeout=30)
tasks = [lambda: (barrier.wait(), get_counts())[1]] * 2
assert threads.reduce_parallel(tasks, set.union, 2, int) == {1}
with threadpool_limits(2), ThreadPoolExecutor(1) as pool:
    assert pool.submit(threads.reduce_parallel, tasks, set.union, 2, int).result() == {1}
check_user_limits(initial)
""",
    "the first thread in is the first out": """
entered, released = [threading.Event(), threading.Event()], [threading.Event(), threading.Event()]
hold = lambda index: (entered[index].set(), released[index].wait(30))
with ThreadPoolExecutor(2) as pool:
    start = lambda index: pool.submit(blas.run_with_one_blas_thread, hold, index)
    futures = [(start(index), entered[index].wait(30)) for index in (0, 1)]
    for event, (future, _) in zip(released, futures):
        event.set(), future.result()
    check_user_limits(initial)
    assert list(pool.map(lambda _: get_counts(), range(4))) == [initial] * 4
""",
    "dask": """
import dask.array
covariance(dask.array.from_array(X, chunks=(8192, -1)))
check_user_limits(initial)
covariance(X)
with ThreadPoolExecutor(1) as pool:
    pool.submit(check_user_limits, initial).result()
""",
    "a thread that outlives the main one": """
import os
def fit_late():
    threading.main_thread().join()
    status = 1
    try:
        status = int(not np.allclose(covariance(X), np.cov(X.T), atol=1e-5))
    finally:
        os._exit(status)
covariance(X)
threading.Thread(target=fit_late).start()
""",
}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_thread_counts_in_a_fresh_process(scenario):
    subprocess.run([sys.executable, "-c", PRELUDE + SCENARIOS[scenario]], check=True, timeout=120)

import functools
import gc
import os
import shutil
import sys

import pytest
from hypothesis import HealthCheck, settings

from eigenspan._backends import Backend, blas
from eigenspan._backends.cuda import CudaBackend
from eigenspan._backends.numpy import NumPyBackend
from eigenspan._core import planner

from . import libraries

if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it when it is imported.

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        choices=[*libraries.CPU, *libraries.GPU, libraries.INTERPRETER],
        help="run on this backend only, and fail instead of skipping if it is missing; repeatable",
    )


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    allowed = metafunc.definition.get_closest_marker("backends")
    names = libraries.CPU + libraries.GPU + [libraries.INTERPRETER] * (allowed is not None)
    names = metafunc.config.getoption("backend") or names
    marks = dict.fromkeys(libraries.GPU, pytest.mark.gpu)
    # JAX compiles each operation for each shape.
    marks |= dict.fromkeys([libraries.INTERPRETER, "jax"], pytest.mark.slow)
    cases = [
        pytest.param(name, marks=marks.get(name, ()))
        for name in names
        if allowed is None or name in allowed.args
    ]
    metafunc.parametrize("backend", cases, indirect=True)


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full collection traverses all the imported libraries.


def pytest_sessionfinish():
    gc.unfreeze()  # Triton reports the objects that are still alive at exit as leaks.


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """Threaded BLAS is ten times slower while other pytest workers occupy the cores.

    So a test gets single-threaded BLAS, and eigenspan two worker threads of its own.
    """
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)
    test = pyfuncitem.obj
    if pyfuncitem.get_closest_marker("threaded_blas") is None:
        pyfuncitem.obj = lambda **fixtures: blas.run_with_one_blas_thread(
            functools.partial(test, **fixtures), allowed_count=2
        )
    try:
        return (yield)
    finally:
        pyfuncitem.obj = test


@pytest.fixture
def backend(request, monkeypatch):
    """Each library and device in turn, or those that a `backends` marker names."""
    try:
        return libraries.create_library(request.param, monkeypatch)
    except libraries.UnavailableError as reason:
        if request.config.getoption("backend"):
            pytest.fail(f"--backend {request.param} was requested, but {reason}")
        pytest.skip(str(reason))


@pytest.fixture
def tune(monkeypatch):
    """Gives every backend a `Tuning` with these fields replaced."""

    def replace_fields(**fields):
        for backend_type in (Backend, NumPyBackend, CudaBackend):
            monkeypatch.setattr(backend_type, "tuning", backend_type.tuning._replace(**fields))

    return replace_fields


@pytest.fixture
def force_solver(monkeypatch, tune):
    """Makes the planner return a `Plan` for this solver, and use float32 even on small data."""

    def use_plan(solver):
        tune(small_operations=0, max_host_matrix_size=0, min_rounded_terms=0)
        monkeypatch.setattr(planner, "create_plan", lambda spec: planner.Plan(solver, "covariance"))

    return use_plan


@pytest.fixture(params=["planned", "covariance", "gram"])
def solver(request, force_solver):
    if request.param != "planned":
        force_solver(request.param)
    return request.param

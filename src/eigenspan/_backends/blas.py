"""The thread counts of the loaded BLAS libraries.

threadpoolctl finds the libraries, but the scope of its setters depends on its version: from 3.7
MKL's limit is per thread, and from 3.8 only the first calling thread can change OpenBLAS's. So the
libraries' own functions are called where their scope is known.
"""

import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .settings import RefCountedSetting, Result, UndoStack, unwind

# BLAS's own threads busy-wait for 0.1 s after each call, and delay any other thread. They pay for
# that from about this size of a square matrix.
MIN_THREADED_SIZE = 1200


@dataclass(frozen=True, eq=False)
class _Library:
    get_thread_count: Callable[[], int]
    set_thread_count: Callable[[int], Any]
    is_thread_local: bool
    get_restore_value: Callable[[], int]


@functools.cache
def _find_controllers(includes_scipy: bool) -> list[Any]:
    """The search is slow. It is repeated once SciPy, which has a BLAS of its own, is imported."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers


@functools.cache
def _wrap_controller(controller: Any) -> _Library:
    library, get_count = controller.dynlib, controller.get_num_threads
    if controller.internal_api == "mkl":
        set_local = library.MKL_Set_Num_Threads_Local

        def get_local() -> int:  # 0 if the thread follows the global count.
            set_local(previous := set_local(0))
            return previous

        return _Library(get_count, set_local, True, get_local)
    if controller.internal_api == "openblas":
        if controller.threading_layer == "openmp" and hasattr(library, "omp_set_num_threads"):
            get_count = library.omp_get_max_threads
            return _Library(get_count, library.omp_set_num_threads, True, get_count)
        for prefix, suffix in itertools.product(("", "scipy_"), ("", "64_", "_64")):
            if set_count := getattr(library, f"{prefix}openblas_set_num_threads{suffix}", None):
                return _Library(get_count, set_count, False, get_count)
    return _Library(get_count, controller.set_num_threads, False, get_count)


def _get_libraries() -> list[_Library]:
    return list(map(_wrap_controller, _find_controllers("scipy.linalg.lapack" in sys.modules)))


@functools.cache
def get_blas_architecture() -> str | None:
    """The processor family that NumPy's BLAS selected its kernels for, if it reports one."""
    controllers = _find_controllers(False)
    bundled = [each for each in controllers if Path(each.filepath).parent.name == "numpy.libs"]
    return next((getattr(each, "architecture", None) for each in bundled or controllers), None)


_user_counts: dict[_Library, int] = {}
"""The process-wide thread counts that are overridden at the moment."""
_thread_state = threading.local()


def _limit_process_wide(undo_stack: UndoStack) -> None:
    for library in _get_libraries():
        if not library.is_thread_local:
            count = library.get_thread_count() or 1
            undo_stack.append(functools.partial(_restore, library, count))
            _user_counts[library] = count
            library.set_thread_count(1)


def _restore(library: _Library, count: int) -> None:
    if library.get_thread_count() == 1:  # Otherwise the user has set a new count meanwhile.
        library.set_thread_count(count)
    _user_counts.pop(library, None)


_process_wide_limit = RefCountedSetting(_limit_process_wide)


def get_allowed_thread_count() -> int | None:
    """How many threads the user allows BLAS in this thread; None if BLAS does not report it."""
    return getattr(_thread_state, "allowed_count", None) or _process_wide_limit.run(_read_counts)


def read_environment_thread_count() -> int:
    """For a BLAS that reports no count: the cores, within the limits that joblib and Dask set."""
    values = (os.environ.get(name, "") for name in ("VECLIB_MAXIMUM_THREADS", "OMP_NUM_THREADS"))
    return max(1, min([os.cpu_count() or 1, *map(int, filter(str.isdecimal, values))]))


def _read_counts() -> int | None:
    counts = (_user_counts.get(each) or each.get_thread_count() or 1 for each in _get_libraries())
    return min(counts, default=None)


def run_with_one_blas_thread(
    function: Callable[..., Result], *args: Any, allowed_count: int | None = None
) -> Result:
    """Call `function` with single-threaded BLAS.

    Inside it, `get_allowed_thread_count` returns `allowed_count` if that is given, and otherwise
    what it returned before.
    """

    def run() -> Result:
        outer_count = getattr(_thread_state, "allowed_count", None)
        undo_stack.append(lambda: setattr(_thread_state, "allowed_count", outer_count))
        _thread_state.allowed_count = allowed_count or outer_count or _read_counts()
        for library in _get_libraries():
            if library.is_thread_local:
                value = library.get_restore_value()
                undo_stack.append(functools.partial(library.set_thread_count, value))
                library.set_thread_count(1)
        return function(*args)

    undo_stack: UndoStack = []
    try:
        result = _process_wide_limit.run(run)
        unwind(undo_stack)
    except BaseException:
        unwind(undo_stack)
        raise
    return result

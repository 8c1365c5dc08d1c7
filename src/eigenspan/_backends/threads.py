"""Worker threads. On ranges of rows, each with single-threaded BLAS, they beat threaded BLAS."""

import collections
import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from .blas import run_with_one_blas_thread
from .settings import Result


@functools.cache
def _get_pool(process_id: int) -> ThreadPoolExecutor:
    """Cached, since starting a thread can take a millisecond. Threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), "eigenspan")


def submit_task(function: Callable[..., Result], *args: Any) -> Future[Result]:
    try:
        return _get_pool(os.getpid()).submit(function, *args)
    except RuntimeError:  # Python shuts every pool down when the main thread ends.
        future: Future[Result] = Future()
        future.set_result(function(*args))
        return future


def run_single_threaded(function: Callable[..., Result], *args: Any) -> Result:
    """For a task that already has a core to itself, and must not start threads."""
    return run_with_one_blas_thread(function, *args, allowed_count=1)


def reduce_parallel(
    tasks: Sequence[Callable[[], Result]],
    merge: Callable[[Result, Result], Result],
    n_workers: int,
    cancel: Callable[[], None],
) -> Result:
    """Merge the tasks' results in order, so that the bits do not depend on which worker ran which.

    The calling thread is one of the workers. After an error, `cancel` must end the tasks soon.
    """
    if n_workers == 1:
        return functools.reduce(merge, (task() for task in tasks))
    queue, results = collections.deque(enumerate(tasks)), {}
    futures: list[Future[None]] = []

    def run_next_task() -> bool:
        try:
            index, task = queue.popleft()
        except IndexError:
            return False
        results[index] = task()
        return True

    def drain_queue() -> None:
        try:
            while run_next_task():
                pass
        finally:
            queue.clear()

    def join_workers() -> None:
        for future in futures:
            if not future.cancel():
                future.result()

    def take_result(index: int) -> Result:
        while index not in results and run_next_task():
            pass
        if index not in results:
            join_workers()
        return results.pop(index)

    def run() -> Result:
        try:
            for _ in range(n_workers - 1):
                futures.append(submit_task(run_single_threaded, drain_queue))
            total = functools.reduce(merge, map(take_result, range(len(tasks))))
            join_workers()
            return total
        except BaseException:
            queue.clear()
            cancel()
            wait(futures)
            raise

    return run_single_threaded(run)

"""A progress bar for long reads, on a terminal only."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

DELAY_SECONDS = 1.5
# One bar at a time: a nested read, or one in another thread, shows none.
_bar_lock = threading.Lock()


def is_stderr_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # There is no stderr, or it is closed.
        return False


@contextmanager
def report_progress(total: int | None, unit: str = "rows") -> Iterator[Callable[[int], object]]:
    """Yield a function that any thread may call with each amount done."""
    if not (is_stderr_terminal() and _bar_lock.acquire(blocking=False)):
        yield lambda amount: None
        return
    start, lock, done = time.monotonic(), threading.Lock(), 0
    bar: Any = None

    def advance(amount: int) -> None:
        nonlocal bar, done
        with lock:
            done += amount
            if bar is not None:
                bar.update(amount)
            elif time.monotonic() - start >= DELAY_SECONDS:
                # Created only now, because a bar costs more than a small fit and starts a thread.
                from tqdm import tqdm

                bar = tqdm(total=total, initial=done, unit=f" {unit}", unit_scale=True, leave=False)

    try:
        yield advance
    finally:
        _bar_lock.release()
        if bar is not None:
            bar.close()

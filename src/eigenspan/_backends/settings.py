"""Process-wide settings that a computation overrides temporarily."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

Result = TypeVar("Result")
UndoStack = list[Callable[[], Any]]


def unwind(undo_stack: UndoStack) -> None:
    """Run the undo steps in reverse. If this is interrupted, calling it again completes it."""
    while undo_stack:
        undo_stack[-1]()
        undo_stack.pop()


class RefCountedSetting:
    """The first thread to enter applies the override, and the last one to leave reverts it.

    `apply` must push each idempotent undo step before it makes the change. This is not a context
    manager, because a KeyboardInterrupt inside `__enter__` or `__exit__` would skip the cleanup.
    """

    def __init__(self, apply: Callable[[UndoStack], None]) -> None:
        self._apply = apply
        self._lock = threading.RLock()
        self._holders: set[object] = set()
        self._undo_stack: UndoStack = []
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset_after_fork)

    def run(self, function: Callable[..., Result], *args: Any) -> Result:
        holder = object()
        try:
            with self._lock:
                if not self._holders:
                    self._apply(self._undo_stack)
                self._holders.add(holder)
            result = function(*args)
            self._release(holder)
        except BaseException:
            self._release(holder)
            with suppress(RuntimeError):  # An interrupt can skip the end of a `with` block.
                self._lock.release()
            raise
        return result

    def _release(self, holder: object) -> None:
        with self._lock:
            self._holders.discard(holder)
            if not self._holders:
                unwind(self._undo_stack)

    def _reset_after_fork(self) -> None:
        self._lock = threading.RLock()
        self._holders.clear()
        unwind(self._undo_stack)

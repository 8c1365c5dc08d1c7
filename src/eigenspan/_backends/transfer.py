"""Feeds host blocks to a GPU through pinned buffers, with the copies overlapping compute."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import numpy as np

from .array import Array
from .blas import get_allowed_thread_count
from .threads import submit_task

_BUFFER_COUNT = 3
_MAX_COPY_THREADS = 16


class StagingBuffer(Protocol):
    """A pinned host buffer, a device buffer, and the events that order their use."""

    def acquire_host_bytes(self) -> Any:
        """The host buffer as NumPy bytes, once the last copy out of it has ended."""

    def start_copy(self, pinned: Any) -> Array:
        """Start copying a pinned NumPy array to the device. The current stream waits for it."""

    def release_device_bytes(self) -> None:
        """Mark the end of the current stream's use of the device buffer."""


def stage_blocks(
    blocks: Iterable[Any],
    create_buffer: Callable[[int], StagingBuffer],
    is_pinned: Callable[[Any], bool],
) -> Iterator[Array]:
    """Yield NumPy blocks on the device, in their own dtype. None may be larger than the first."""
    # One core cannot fill pinned memory as fast as the bus transfers it.
    thread_count = min(_MAX_COPY_THREADS, get_allowed_thread_count() or 1)
    buffers: list[StagingBuffer] = []

    def start_staging(index: int, block: Any) -> tuple[StagingBuffer, Any, list[Any]]:
        if index < _BUFFER_COUNT:
            buffers.append(create_buffer(block.nbytes))
        buffer = buffers[index % _BUFFER_COUNT]
        if block.flags.carray and block.dtype.isnative and is_pinned(block):
            return buffer, block, []
        pinned = buffer.acquire_host_bytes()[: block.nbytes].view(block.dtype.newbyteorder("="))
        pinned = pinned.reshape(block.shape)
        parts = zip(*(np.array_split(each, thread_count) for each in (pinned, block)), strict=True)
        return buffer, pinned, [submit_task(np.copyto, *pair) for pair in parts]

    staged_blocks = itertools.starmap(start_staging, enumerate(blocks))
    upcoming = next(staged_blocks, None)
    while upcoming is not None:
        # The next buffer is filled while this one is sent and its kernels are launched.
        (buffer, pinned, copies), upcoming = upcoming, next(staged_blocks, None)
        for each in copies:
            each.result()
        yield buffer.start_copy(pinned)
        buffer.release_device_bytes()

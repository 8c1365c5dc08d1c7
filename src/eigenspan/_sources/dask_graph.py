"""Task graphs over bands of a Dask array. A band is a chunk that spans every axis but one."""

import functools
import uuid
from collections.abc import Callable
from typing import Any

import dask
import dask.array
import numpy as np
from dask.callbacks import Callback
from dask.highlevelgraph import HighLevelGraph

from .._backends.threads import run_single_threaded
from .progress import is_stderr_terminal, report_progress

_FAN_IN = 4
# The statistics of a band of one row would be that row, and its probe would be empty.
_MIN_BAND_LENGTH = 4


def get_max_chunk_bytes() -> int:
    return dask.utils.parse_bytes(dask.config.get("array.chunk-size"))


def group_lengths(lengths: tuple[float, ...], min_length: float) -> list[range]:
    """Ranges of consecutive chunks that reach `min_length`. An unknown length (NaN) ends one."""
    groups, start, total = [], 0, 0.0
    for stop, length in enumerate(lengths, 1):
        total += length
        if not total < min_length or stop == len(lengths):
            groups.append(range(start, stop))
            start, total = stop, 0.0
    return groups


def rechunk_to_bands(data: Any, axis: int, max_bytes: float, merges: bool = False) -> Any:
    """Join the chunks across `axis`, and split them along it so that no join exceeds `max_bytes`.

    With `merges`, chunks that are much shorter than that are also merged along `axis`.
    """
    lengths = data.chunks[axis]
    if data.size > 0:  # An unknown size is NaN, and such chunks can be neither split nor merged.
        max_length = max(_MIN_BAND_LENGTH, int(max_bytes * data.shape[axis] // data.nbytes))
        if merges:
            groups = group_lengths(lengths, max_length / 2)
            lengths = tuple(filter(None, (sum(lengths[i] for i in group) for group in groups)))
        if data.npartitions > data.numblocks[axis]:
            counts = ((length, -(-length // max_length)) for length in lengths)
            lengths = tuple((length + i) // n for length, n in counts for i in range(n))
    chunks = dict.fromkeys(range(data.ndim), -1) | {axis: lengths}
    # A cluster's peer-to-peer method takes only plain NumPy chunks.
    return data.rechunk(chunks, method=None if type(data._meta) is np.ndarray else "tasks")


def get_band_key(bands: Any, axis: int, index: int) -> tuple[Any, ...]:
    return bands.name, *(index * (each == axis) for each in range(bands.ndim))


def reduce_tasks(
    function: Callable[..., Any],
    arguments: list[tuple[Any, ...]],
    merge: Callable[[Any, Any], Any],
    arrays: list[Any],
) -> Any:
    """Call `function` in one task per tuple of `arguments`, and merge the results in a tree.

    An argument may be a key of one of the `arrays`, or a list of keys. `merge` must not change its
    arguments, which the scheduler reuses if a worker fails.
    """
    name = f"eigenspan-{uuid.uuid4().hex}"
    # As tasks of their own, the functions and their arrays are serialized only once.
    function_key, merge_key = f"function-{name}", f"merge-function-{name}"
    tasks: dict[Any, Any] = {
        function_key: (functools.partial(functools.partial, function),),
        merge_key: (functools.partial(functools.partial, merge),),
    }
    leaves = level = [(f"reduce-{name}", index) for index in range(len(arguments))]
    for key, each in zip(leaves, arguments, strict=True):
        tasks[key] = (run_single_threaded, function_key, *each)  # Dask runs a task on each core.
    while len(level) > 1:
        groups = [level[i : i + _FAN_IN] for i in range(0, len(level), _FAN_IN)]
        level = [(f"merge-{name}", len(tasks) + i) for i in range(len(groups))]
        merges = ((functools.reduce, merge_key, group) for group in groups)
        tasks.update(zip(level, merges, strict=True))
    return _compute(name, tasks, arrays, leaves)


def _compute(name: str, tasks: dict[Any, Any], arrays: list[Any], leaves: list[Any]) -> Any:
    """The last task's result, from the user's scheduler. A bar counts the finished leaves."""
    root = next(reversed(tasks))
    # Requesting a leaf itself would keep its result in memory, so a flag stands in for it.
    flags = {
        (f"done-{name}", i): (id, leaf) for i, leaf in enumerate(leaves) if is_stderr_terminal()
    }
    keys = [root, *flags]
    graph = dask.array.optimize(HighLevelGraph.from_collections(name, tasks | flags, arrays), keys)
    schedule = dask.base.get_scheduler(cls=dask.array.Array)
    if not flags:
        return schedule(graph, keys)[0]
    client: Any = getattr(schedule, "__self__", None)
    with report_progress(len(flags), "tasks") as advance:
        if not hasattr(client, "submit"):
            with Callback(posttask=lambda key, *_: advance(key in flags)):
                return schedule(graph, keys)[0]
        from distributed import as_completed

        futures = schedule(graph, keys, sync=False)
        for future in as_completed(futures, loop=client.loop):
            if future is futures[0]:
                break
            advance(1)
        return futures[0].result()


def is_scheduler_local() -> bool:
    """Whether intermediate results stay in this machine's memory. A cluster spills them to disk."""
    schedule = dask.base.get_scheduler(cls=dask.array.Array)
    return not hasattr(getattr(schedule, "__self__", None), "submit")

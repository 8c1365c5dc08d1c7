"""A matrix that can be sliced: its blocks, the threads that read them, and their transfer."""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn, Self

from .._backends import HOST, Array, Backend, get_backend, threads
from .._backends.kernels import Block
from .._backends.settings import Result
from .._core import planner
from .._core.missing import DEFAULT_POLICY, CellPolicy
from .._core.moments import MomentState
from .._core.row_functions import RowFunction
from .._core.source import PassConfig, RemoteInfo, Schema, Weights
from .._dtypes import get_output_dtype
from .base import Consumer, GetRowFunction
from .non_finite import raise_non_finite_error
from .progress import report_progress
from .validation import REPLACE_OR_DROP

if TYPE_CHECKING:
    from .accumulator import MomentAccumulator

# The cost of fetching an element, in operations of the device that waits for it.
_BUS_COST = 4000.0
DISK_COST = 300.0
_UPLOADED_BLOCK_BYTES = 2**27


class DenseSource:
    """An array, or a store whose slices are arrays."""

    density: float | None = None
    remote: RemoteInfo | None = None
    diagonal_moments: MomentState | None = None
    has_random_access = True
    """Whether rows that are far apart cost no more to read than adjacent ones."""
    is_densified = False
    """Whether the input is sparse although the blocks are not."""

    def __init__(
        self, data: Any, schema: Schema, weights: Weights, backend: Backend, read_cost: float = 0.0
    ) -> None:
        """`backend` is where the arithmetic runs."""
        self.data, self.schema, self.weights, self.backend = data, schema, weights, backend
        self.shape: tuple[int, int] = tuple(data.shape)
        self.output_backend: Backend = schema.output_backend or HOST
        self.is_uploaded = backend.is_cuda and self._is_on_host()
        self.read_cost = read_cost + _BUS_COST * self.is_uploaded
        if read_cost:
            self.has_random_access = False

    def _is_on_host(self) -> bool:
        return self.output_backend.compute_backend is HOST

    def get_block_source(self, is_required: bool = False, policy: Any = None) -> Self:
        return self

    def add_to(self, accumulator: "MomentAccumulator", consumer: Consumer) -> "MomentAccumulator":
        return accumulator.add_batch(self, consumer)

    def check_has_rows(self, method: str) -> None:
        pass

    def read_block(self, span: slice, axis: int = 0) -> Any:
        """Some rows or columns, wherever the data is."""
        return self.data[span, :] if axis == 0 else self.data[:, span]

    def _create_block(self, values: Any, span: Any, axis: int = 0, is_fused: bool = False) -> Block:
        backend, (weights, _, n_nonzero) = self.backend, self.weights
        if self.density is None:
            values = backend.asarray(values)
        if weights is not None:
            weights = weights[span] if axis == 0 else weights
            if n_nonzero < self.shape[0] and not is_fused:
                values = backend.zero_masked_rows(values, backend.asarray(weights > 0))
        return Block(values, weights, span)

    def _iterate_blocks(self, spans: list[slice], config: PassConfig) -> Iterator[Block]:
        parts: Iterator[Any] = (self.read_block(span, config.axis) for span in spans)
        if self.is_uploaded:
            parts = self.backend.upload_blocks(parts)
        for values, span in zip(parts, spans, strict=True):
            yield self._create_block(values, span, config.axis, config.is_fused)

    def iterate_blocks(self, config: PassConfig) -> Iterator[Block]:
        """All the blocks, in the calling thread."""
        size, length = self.shape[config.axis], self._plan_block_length(config)
        spans = [slice(start, min(start + length, size)) for start in range(0, size, length)]
        return self._iterate_blocks(spans, config)

    def sample_rows(self, n_rows: int) -> Block:
        weights, _, n_nonzero = self.weights
        step = max(1, n_nonzero // n_rows) if self.has_random_access else 1
        if step > 8 and step % 2 == 0:
            step -= 1  # Sequences of 2ⁿ rows would show the same position every time.
        if weights is None or n_nonzero == self.shape[0] or not self.has_random_access:
            span = slice(0, min(self.shape[0], n_rows * step), step)
            return self._create_block(self.read_block(span), span)
        xp, origin = self.backend.float64_backend.xp, get_backend(self.data)
        ranks = xp.arange(
            0.5, min(n_nonzero, n_rows * step), step, dtype=xp.float64, device=weights.device
        )
        indices = xp.searchsorted(xp.cumulative_sum(xp.sign(weights)), ranks)
        values = self.backend.asarray(origin.take_rows(self.data, origin.asarray(indices)))
        return Block(values, xp.take(weights, indices), slice(0, indices.shape[0]))

    def _plan_block_length(self, config: PassConfig) -> int:
        tuning = self.backend.tuning
        if self.is_uploaded:
            tuning = tuning._replace(block_bytes=min(tuning.block_bytes, _UPLOADED_BLOCK_BYTES))
        elif config.is_fused and self.has_random_access:
            return max(1, self.shape[config.axis])
        return planner.plan_block_length(tuning, config, self.shape, self.density)

    def reduce_blocks(
        self,
        work: Callable[[Iterator[Block]], Result],
        merge: Callable[[Result, Result], Result],
        config: PassConfig,
    ) -> Result:
        size, length = self.shape[config.axis], self._plan_block_length(config)
        get_limit = self.backend.get_worker_limit
        n_workers = planner.plan_worker_count(config, self.shape, self.density, get_limit)
        if n_workers == 1 and size <= length:
            return work(self._iterate_blocks([slice(0, size)], config))
        cancellations: list[bool] = []

        def process_range(start: int, stop: int) -> Result:
            step, n_blocks = length, math.ceil((stop - start) / length)
            if n_blocks < 8:  # A short last block would cost as much to add as a whole one.
                step = min(length, 256 * math.ceil((stop - start) / n_blocks / 256))
            spans = [slice(first, min(first + step, stop)) for first in range(start, stop, step)]

            def iterate_blocks() -> Iterator[Block]:
                for block in self._iterate_blocks(spans, config):
                    yield block
                    advance(block.span.stop - block.span.start)
                    if cancellations:
                        return

            with self.backend.device_context():  # NumPy's error state is per thread.
                return work(iterate_blocks())

        range_length = planner.plan_range_length(
            config, size, length, n_workers, self.has_random_access
        )
        edges = itertools.pairwise([*range(0, size, range_length), size])
        tasks = [functools.partial(process_range, *pair) for pair in edges]
        with report_progress(size, ("rows", "columns")[config.axis]) as advance:
            return threads.reduce_parallel(
                tasks, merge, n_workers, lambda: cancellations.append(True)
            )

    def map_rows(self, get_function: GetRowFunction) -> Any:
        if self.weights.values is not None:  # A row has scores whatever its weight.
            unweighted = copy.copy(self)
            unweighted.weights = Weights(None, self.shape[0], self.shape[0])
            return unweighted.map_rows(get_function)
        function = get_function(self.schema, self.backend, self.density is not None)
        return self.backend.run_in_full_precision(self._map, function)

    def _map(self, function: RowFunction) -> Any:
        (n_rows, n_features), backend = self.shape, self.backend
        size = n_rows * max(n_features, function.n_outputs or 1)
        dtype = get_output_dtype(self.schema.input_dtype)
        is_fused = self.has_random_access and not self.is_uploaded and function.is_fused
        operations = n_rows * n_features * function.operations
        is_one_block = planner.is_one_block(backend.tuning, size, operations)
        if n_rows and (is_one_block or (is_fused and is_fused())):
            values = self.read_block(slice(0, n_rows))
            values = values if self.density is not None else backend.asarray(values)
            result, is_finite = _apply_and_check(function, values, dtype)
        else:
            result, is_finite = self._map_blocks(function, dtype)
        if not is_finite:
            self.raise_non_finite_error(REPLACE_OR_DROP, function.policy)
        return self.output_backend.asarray(result)

    def _map_blocks(self, function: RowFunction, dtype: str) -> tuple[Array, bool]:
        (n_rows, n_features), n_outputs = self.shape, function.n_outputs
        config = PassConfig(
            function.dtype,
            max(512, planner.get_streaming_block_length(max(n_features, n_outputs or 1))),
            function.operations + 20,
            state_bytes=int(function.operations * n_features) // 4,
            densifies=function.densifies,
            n_outputs=n_outputs or 1,
        )
        target, shape = self.output_backend.compute_backend, (n_rows, n_outputs or 0)
        dtype = dtype if target.supports_float64 else "float32"
        result = target.empty(shape[:1] if n_outputs is None else shape, dtype)

        def work(blocks: Iterator[Block]) -> bool:
            nonlocal result
            are_finite = None
            for block in blocks:
                part, is_finite = _apply_and_check(function, block.values, dtype)
                are_finite = is_finite if are_finite is None else are_finite & is_finite
                result = target.set_rows(result, block.span.start, target.asarray(part))
            return bool(are_finite)

        is_finite = n_rows == 0 or self.reduce_blocks(work, bool.__and__, config)
        return result, is_finite

    def raise_non_finite_error(
        self, advice: str | None = None, policy: CellPolicy = DEFAULT_POLICY
    ) -> NoReturn:
        raise_non_finite_error(self, advice, policy, self._is_masked)

    def _is_masked(self, row: int, column: int) -> bool:
        return False


def _apply_and_check(function: RowFunction, values: Any, dtype: str) -> tuple[Array, Any]:
    """The result in `dtype`, and a boolean on its device that says whether it is finite."""
    result = function.apply(values)
    backend = get_backend(result)
    if function.dtype != dtype:
        result = backend.asarray(result, dtype)
    return result, function.n_outputs == 0 or backend.compute_magnitude_bound(result) < math.inf

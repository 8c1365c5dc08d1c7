"""Rereadable data without its dropped columns and with its missing cells filled, block by block."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from .._backends import HOST, Array, Backend
from .._backends.kernels import Block
from .._backends.settings import Result
from .._core import planner
from .._core.imputation import BlockFiller, Imputer
from .._core.missing import CellPolicy, ObservedMeans, compute_observed_means
from .._core.moments import MomentState
from .._core.source import BlockSource, PassConfig, Schema
from .._dtypes import FLOAT32_EXACT_DTYPES, SINGLE_DTYPES, get_output_dtype
from .non_finite import raise_non_finite_error

# Per element, in the units of `Tuning`.
_COPY_COST = 40.0
# Float32 rounds a value below this by at most 2⁻²³ of the spacing of integers.
_MAX_FLOAT32_FILL = 4.0

np = HOST.xp


def get_marker(source: BlockSource, policy: CellPolicy) -> float | None:
    is_sparse = source.density is not None or getattr(source, "is_densified", False)
    return policy.get_marker(source.schema.input_dtype, is_sparse)


def observe_source(source: BlockSource, policy: CellPolicy) -> ObservedMeans:
    """On the host. Raises ValueError for a cell that `policy` does not allow."""
    if known := getattr(source, "observed", None):  # From the pass that opened a Dask array.
        return known
    # The solvers for such data start from the variances, and the covariance solver does not.
    with_squares = source.shape[1] > source.shape[0]
    if source.density is not None:  # A selection's variances cost less in a pass of their own.
        with_squares = policy.is_kept is None
    observed = compute_observed_means(source, get_marker(source, policy), with_squares)
    return validate_observed(source, observed, policy)


def validate_observed(
    source: BlockSource, observed: ObservedMeans, policy: CellPolicy
) -> ObservedMeans:
    with source.backend.device_context():
        return observed.validate(policy) or raise_non_finite_error(source, policy=policy)


class _MappedSource:
    """A source whose blocks are a function of another's. A block may lose all of its columns."""

    diagonal_moments: MomentState | None = None

    def __init__(self, source: BlockSource, schema: Schema, backend: Backend, cost: float) -> None:
        self._source, self.schema, self.backend = source, schema, backend
        self.shape, self.weights = (source.shape[0], schema.n_features), source.weights
        self._cost = cost
        self.density, self.remote = source.density, source.remote
        self.read_cost = source.read_cost * source.shape[1] / schema.n_features + cost

    def _reduce_mapped(
        self,
        convert: Callable[[Block], Block],
        work: Callable[[Iterator[Block]], Result],
        merge: Callable[[Result, Result], Result],
        config: PassConfig,
    ) -> Result:
        def work_if_any(blocks: Iterator[Block]) -> Any:
            converted = (block for block in map(convert, blocks) if block.values.shape[1])
            if not (head := [*itertools.islice(converted, 1)]):
                return None
            return work(itertools.chain(map(head.pop, [0]), converted))  # Popping frees the block.

        def merge_if_any(first: Any, second: Any) -> Any:
            return second if first is None else first if second is None else merge(first, second)

        # A block now exists twice, so a short one takes the memory that was planned.
        length, operations = max(32, config.block_length // 2), config.operations + self._cost
        config = config._replace(block_length=length, operations=operations, is_fused=False)
        return self._source.reduce_blocks(work_if_any, merge_if_any, config)

    def raise_non_finite_error(self) -> NoReturn:
        """`observe_source` has validated the cells, so only their range can be at fault."""
        raise_non_finite_error(self, policy=CellPolicy("mean"))  # type: ignore[arg-type]


class SelectedSource(_MappedSource):
    """Some of the columns."""

    def __init__(self, source: BlockSource, indices: Array) -> None:
        schema = source.schema._replace(n_features=indices.shape[0], feature_names=None)
        super().__init__(source, schema, source.backend, _COPY_COST)
        indices_on_device = source.backend.asarray(indices)
        self._select = functools.partial(_select, source.backend, indices, indices_on_device)

    def sample_rows(self, n_rows: int) -> Block:
        return self._select(0, self._source.sample_rows(n_rows))

    def reduce_blocks(
        self,
        work: Callable[[Iterator[Block]], Result],
        merge: Callable[[Result, Result], Result],
        config: PassConfig,
    ) -> Result:
        return self._reduce_mapped(
            functools.partial(self._select, config.axis), work, merge, config
        )


def _select(backend: Backend, indices: Any, on_device: Array, axis: int, block: Block) -> Block:
    if axis == 0:
        return block._replace(values=backend.take_columns(block.values, on_device))
    span = slice(*np.searchsorted(indices, [block.span.start, block.span.stop]).tolist())
    if span.start == span.stop:
        return block._replace(values=block.values[:, :0])
    values = backend.take_columns(block.values, on_device[span] - block.span.start)
    return Block(values, block.weights, span)


class FilledSource(_MappedSource):
    """With imputed values in the missing cells."""

    def __init__(self, source: BlockSource, imputer: Imputer, marker: float | None) -> None:
        input_dtype = source.schema.input_dtype
        dtype = get_output_dtype(input_dtype)
        dtypes = {"float32": dtype, "float64": dtype}  # Of the blocks, by that of the pass.
        # Small integers, such as genotypes, keep their claim to float32 products.
        is_small = imputer.factors is None and np.max(abs(imputer.center)) < _MAX_FLOAT32_FILL
        if input_dtype in FLOAT32_EXACT_DTYPES - SINGLE_DTYPES and is_small:
            dtypes["float32"] = "float32"
        else:
            input_dtype = dtype
        backend, schema = source.backend.for_dtype(dtype), source.schema
        fillers = {each: BlockFiller(imputer, backend, each, marker) for each in {*dtypes.values()}}
        self._fillers = {key: fillers[value] for key, value in dtypes.items()}
        schema = schema._replace(input_dtype=input_dtype)
        super().__init__(source, schema, backend, fillers[dtype].operations)

    @functools.cached_property
    def _latent(self) -> Array | None:
        """Of every row, without which a block of columns cannot be filled."""
        filler, xp = self._fillers["float64"], self.backend.float64_backend.xp
        if not filler.n_factors:
            return None

        def work(blocks: Iterator[Block]) -> list[Array]:
            return [filler.compute_latent(block.values) for block in blocks]

        length = planner.get_streaming_block_length(self.shape[1])
        config = PassConfig("float64", length, filler.operations)
        return xp.concat(self._source.reduce_blocks(work, operator.add, config))

    def sample_rows(self, n_rows: int) -> Block:
        return _fill(self._fillers["float64"], 0, None, self._source.sample_rows(n_rows))

    def reduce_blocks(
        self,
        work: Callable[[Iterator[Block]], Result],
        merge: Callable[[Result, Result], Result],
        config: PassConfig,
    ) -> Result:
        latent = self._latent if config.axis else None
        convert = functools.partial(_fill, self._fillers[config.dtype], config.axis, latent)
        return self._reduce_mapped(convert, work, merge, config)


def _fill(filler: BlockFiller, axis: int, latent: Array | None, block: Block) -> Block:
    span = block.span if axis else slice(None)
    return block._replace(values=filler.fill(block.values, span, latent))

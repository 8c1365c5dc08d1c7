"""What the core needs from data."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple, NoReturn, Protocol

from .._backends import Array, Backend
from .._backends.kernels import Block
from .._backends.settings import Result

if TYPE_CHECKING:
    from .moments import MomentState


class Schema(NamedTuple):
    n_features: int
    input_dtype: str
    output_backend: Backend | None
    """Where results go. None for loaded data, whose results follow the rows that are added next."""
    feature_names: tuple[str, ...] | None = None
    """A frame's column labels, as strings."""
    has_string_names: bool = True
    """Whether the labels were strings, which is when scikit-learn treats them as names."""


class Weights(NamedTuple):
    values: Array | None
    """One float64 weight per row, or None if every weight is 1."""
    total: float
    n_nonzero: int


class PassConfig(NamedTuple):
    """What a pass over the data will do, from which its blocks and workers are planned."""

    dtype: str
    """Of the arithmetic."""
    block_length: int
    """The best number of rows (or columns) in a dense block on a CPU."""
    operations: float
    """Floating-point operations per element."""
    state_bytes: int = 0
    """What each worker holds besides its block."""
    axis: int = 0
    """0 for blocks of rows, 1 for blocks of columns."""
    densifies: bool = False
    """Whether a sparse block will be made dense."""
    n_outputs: int = 0
    """Columns of the result that is kept for each block."""
    is_fused: bool = False
    """Whether the kernel takes blocks of any length, and ignores rows of weight 0 itself."""


class RemoteInfo(NamedTuple):
    """Describes a source whose blocks are read in tasks, from which no row may return."""

    pass_bytes: tuple[float, float]
    """How much of the data a pass over blocks of rows, and one over columns, holds at once."""


class BlockSource(Protocol):
    """A matrix that can be read any number of times."""

    schema: Schema
    shape: tuple[int, int]
    backend: Backend
    """Where blocks arrive."""
    weights: Weights
    density: float | None
    """The fraction of entries that are stored, if blocks are sparse."""
    read_cost: float
    """Of fetching an element, in the units of `Tuning`."""
    remote: RemoteInfo | None
    diagonal_moments: "MomentState | None"
    """In float64, if they are known already."""

    def sample_rows(self, n_rows: int) -> Block:
        """Up to that many rows, spread over the data where that is cheap.

        A remote source returns two synthetic rows with the columns' means and variances.
        """

    def reduce_blocks(
        self,
        work: Callable[[Iterator[Block]], Result],
        merge: Callable[[Result, Result], Result],
        config: PassConfig,
    ) -> Result:
        """Call `work` on ranges of consecutive blocks, and merge the results in order."""

    def raise_non_finite_error(self) -> NoReturn:
        """Raise the ValueError that explains a `NonFiniteError`."""

"""What every kind of input offers."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from .._backends import Backend
from .._core.missing import CellPolicy
from .._core.row_functions import RowFunction
from .._core.source import BlockSource, Schema

if TYPE_CHECKING:
    from .accumulator import MomentAccumulator

GetRowFunction = Callable[[Schema, Backend, bool], RowFunction]
"""From the columns, the backend that computes and whether blocks are sparse. It can be pickled."""

ColumnNames = tuple[tuple[str, ...], bool]
"""The last two fields of a `Schema`."""


class OpenOptions(NamedTuple):
    sample_weight: Any = None
    device: Any = None
    pools_axes: bool = False
    """Whether the shape (..., d) is allowed, with every leading axis counting as rows."""
    names: ColumnNames | tuple[()] = ()
    """From the labeled object that holds the matrix."""


DEFAULT_OPEN_OPTIONS = OpenOptions()


class Consumer(NamedTuple):
    """Who accumulates the moments."""

    name: str
    """For error messages."""
    n_components: int | None = 0
    """How many it is known to solve for; None for all."""
    check_schema: Callable[[Schema], None] | None = None
    """Raises if the options do not suit the columns."""
    encoder: Any = None
    """A `StreamEncoder`, if columns are dropped or cells may be missing."""


class Source(Protocol):
    def get_block_source(
        self, is_required: bool = False, policy: CellPolicy | None = None
    ) -> BlockSource | None:
        """The rows as a matrix that can be read again, or None if one pass is to be used.

        With `is_required`, None means that the rows cannot be read again. A source that reads
        its cells in order to open them validates them by `policy`.
        """

    def add_to(self, accumulator: "MomentAccumulator", consumer: Consumer) -> "MomentAccumulator":
        """The accumulator with all of these rows added."""

    def check_has_rows(self, method: str) -> None:
        """Raise, without reading anything, if `map_rows` is impossible."""

    def map_rows(self, get_function: GetRowFunction) -> Any:
        """Apply a function to every row. The result follows the input's library and dtype."""

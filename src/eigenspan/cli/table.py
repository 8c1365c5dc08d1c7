"""The interface of every input format."""

import os
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._dtypes import get_output_dtype
from .._utils import print_note
from .cells import MISSING_TOKENS, ColumnType

BATCH_CELLS = 2**19


class Batch(NamedTuple):
    values: Any  # A dense or CSR array, with NaN for a missing value.
    labels: Sequence[Any]  # An Arrow array for each requested label column.
    n_empty_above: Any = 0  # For each row, the number of empty rows directly above it.
    is_usable: Any = None  # A mask of the rows that `Reader` has kept in `values`.


class Table:
    names: Sequence[str]
    types: list[ColumnType]
    features: list[int]  # Set by the functions in `columns`.
    text_columns: Sequence[int] = ()  # Labels only because their first rows are text.
    matrix: Any = None  # For a format that holds one matrix.
    n_rows = 0  # If known in advance.
    has_names, has_quoted_row_names = True, False
    separator, decimal, parser_hint = ",", ".", ""
    _read_header: Callable[..., None]  # Sets the attributes above, other than the selection.
    iter_batches: Callable[..., Iterator[Batch]]  # Takes the indices of the requested labels.

    def __init__(self, path: Path, options: Namespace, *contents: tuple) -> None:
        self.path, self.options = path, options
        self.stored_dtypes: dict[int, str] = {}  # By column, for a binary format.
        self.missing = MISSING_TOKENS | {token.strip().lower() for token in options.missing}
        self._printed_notes: dict[str, object] = {}
        self._read_header(*contents)

    def get_dtype(self) -> str:
        """Return the dtype of the batches. Raise if a feature is not stored as numbers."""
        dtypes = {self.stored_dtypes.get(j, "float64"): j for j in self.features}
        for dtype, j in dtypes.items():
            if not dtype.startswith(("float", "bfloat", "int", "uint", "bool")):
                advice = "Store it as real numbers, or --exclude it to keep it as a label."
                raise self.make_error(f"column {self.names[j]!r} is stored as {dtype}. {advice}")
        return get_output_dtype(np.result_type(*dtypes).name)

    @property
    def labels(self) -> list[int]:
        return sorted(set(range(len(self.names))) - set(self.features))

    def get_names(self, columns: Iterable[int]) -> list[str]:
        return [self.names[j] for j in columns]

    def find_columns(self, names: Sequence[str]) -> list[int]:
        indices = {name: j for j, name in enumerate(self.names)}
        return [indices[name] for name in names]

    def print_note(self, text: str) -> None:
        """Print a note about this file once. Thread-safe, since `setdefault` is atomic."""
        if self._printed_notes.setdefault(text, token := object()) is token:
            print_note(f"{self.path}: {text}")

    def make_error(self, text: str, row: int | None = None) -> ValueError:
        """Return an error about this file. `row` is a 0-based index among the data rows."""
        return ValueError(f"{self.path}{'' if row is None else f', row {row + 1:,}'}: {text}")


def map_in_threads(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """Like `map`, with a bounded number of items in progress in a thread pool."""
    # Once an array of this size is freed, glibc keeps twice as much for reuse. It would
    # otherwise return each item's temporaries to the system, and fault them in again.
    np.empty(31 * 2**20, np.uint8)
    with ThreadPoolExecutor(n_threads := min(os.cpu_count() or 1, 4)) as pool:
        futures: deque[Future] = deque()
        for item in items:
            futures.append(pool.submit(function, item))
            if len(futures) > n_threads + 2:
                yield futures.popleft().result()
        yield from (future.result() for future in futures)


def deduplicate_names(names: Sequence[str], reserved: Sequence[str] = ()) -> list[str]:
    """Append _2, _3 and so on to each name that repeats or is reserved."""
    last_suffixes, original = dict.fromkeys(reserved, 1), set(names)
    for name in names:
        candidate = name
        while candidate in last_suffixes or (candidate != name and candidate in original):
            last_suffixes[name] += 1
            candidate = f"{name}_{last_suffixes[name]}"
        last_suffixes[candidate] = 1
    return list(last_suffixes)[len(reserved) :]

"""pandas, polars and Arrow frames: validated through narwhals, and read a block at a time."""

import bisect
import collections
import itertools
import math
from collections.abc import Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from .._utils import format_list
from .base import ColumnNames
from .validation import parse_number

# A frame up to this size is converted in one call.
MAX_CONVERTED_ELEMENTS = 2**21


class _ConvertedColumn:
    """A column that NumPy cannot view. Its slices are converted, a missing value to NaN."""

    def __init__(self, column: Any) -> None:
        self._column = column

    def __getitem__(self, rows: slice) -> Any:
        part = self._column[rows]
        if isinstance(part, nw.Series):
            return part.cast(nw.Float64).to_numpy()
        return part.to_numpy(dtype=np.float64, na_value=np.nan)


class _ChunkedColumn:
    """A column in several chunks, as polars and Arrow read them from files."""

    def __init__(self, chunks: Sequence[Any]) -> None:
        self._chunks, self._starts = chunks, [0, *itertools.accumulate(map(len, chunks))]

    def __getitem__(self, rows: slice) -> Any:
        start, stop, step = rows.indices(self._starts[-1])
        first = bisect.bisect_right(self._starts, start) - 1
        parts = [
            self._chunks[index][max(0, start - self._starts[index]) : stop - self._starts[index]]
            for index in range(first, bisect.bisect_left(self._starts, stop))
        ]
        return (parts[0] if len(parts) == 1 else np.concatenate(parts or [[]]))[::step]


class _ColumnStore:
    """A store over a frame's columns, so that the frame is never copied whole."""

    def __init__(self, columns: Sequence[Any], n_rows: int, dtype: str) -> None:
        self._columns, self.shape, self.dtype = columns, (n_rows, len(columns)), np.dtype(dtype)

    def __getitem__(self, index: tuple[slice, slice]) -> Any:
        rows, columns = index[0], self._columns[index[1]]
        block = np.empty((len(columns), len(range(self.shape[0])[rows])), self.dtype)
        for target, column in zip(block, columns, strict=True):
            target[:] = column[rows]
        return block.T


def read_frame(data: Any) -> tuple[Any, ColumnNames]:
    """The numbers of a frame, as an array or a store, and the names of its columns."""
    if type(data).__name__ == "RecordBatch":
        data = nw.dependencies.get_pyarrow().Table.from_batches([data])
    if nw.dependencies.is_pandas_dataframe(data):
        labels = data.columns.tolist()
        names = _get_names(labels)
        if _converts_cheaply(data):
            return data.to_numpy(), names
        columns, read_column = [column for _, column in data.items()], _read_pandas_column
    elif nw.dependencies.is_polars_dataframe(data) and _is_small_and_uniform(data):
        return data.to_numpy(), (tuple(data.columns), True)
    else:
        labels = getattr(data, "column_names", None) or _to_eager_frame(data).columns
        names, frame = _get_names(labels), _to_eager_frame(data)
        if _is_small_and_uniform(frame):
            return frame.to_numpy(), names
        columns, read_column = list(frame.iter_columns()), _read_column
    readers = [read_column(column) for column in columns]
    invalid = [
        f"{label!r} ({str(column.dtype).partition('(')[0]})"
        for label, column, reader in zip(labels, columns, readers, strict=True)
        if reader is None
    ]
    if invalid:
        raise ValueError(
            f"These columns are not numbers: {format_list(invalid)}. Drop them, or encode them."
        )
    # Float32 if there is a narrow float column, and float32 holds all the others exactly.
    common = np.result_type(*{each[1] for each in readers if each}, bool)
    dtype = "float32" if common.kind == "f" and common.itemsize <= 4 else "float64"
    store = _ColumnStore([each[0] for each in readers if each], len(data), dtype)
    return (store[:, :] if math.prod(store.shape) <= MAX_CONVERTED_ELEMENTS else store), names


def _to_eager_frame(data: Any) -> Any:
    frame = nw.from_native(data, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError("Got a lazy frame. Call .collect() on it, or pass an iterable of batches.")
    if not isinstance(frame, nw.DataFrame):
        raise TypeError(
            f"Expected a data frame, got {type(data).__name__}. Pass a table, or wrap a reader of "
            "batches in a generator."
        )
    return frame


def _get_names(labels: Sequence[Any]) -> ColumnNames:
    if len(set(labels)) < len(labels):
        repeated = [repr(label) for label, n in collections.Counter(labels).items() if n > 1]
        raise ValueError(
            f"These column names repeat: {format_list(repeated)}. Rename or drop them."
        )
    return tuple(map(str, labels)), any(isinstance(label, str) for label in labels)


def _converts_cheaply(frame: Any) -> bool:
    """Whether a pandas frame has one NumPy dtype of numbers, and is one buffer or small."""
    dtypes = set(frame.dtypes.tolist())
    if (
        len(dtypes) != 1
        or not isinstance(dtype := dtypes.pop(), np.dtype)
        or dtype.kind not in "fiub"
    ):
        return False
    return frame.size <= MAX_CONVERTED_ELEMENTS or np.may_share_memory(
        frame.iloc[:1].to_numpy(), frame.iloc[:, 0].to_numpy()
    )


def _is_small_and_uniform(frame: Any) -> bool:
    """Whether a narwhals or polars frame is one block, of only float32 or only float64.

    A missing value converts to NaN.
    """
    dtypes = frame.schema.values() if isinstance(frame, nw.DataFrame) else frame.dtypes
    names = {type(dtype).__name__ for dtype in dtypes}
    return math.prod(frame.shape) <= MAX_CONVERTED_ELEMENTS and names in ({"Float32"}, {"Float64"})


def _parse_column(values: Sequence[Any]) -> tuple[Any, Any] | None:
    """Of objects or numerals."""
    try:
        return np.fromiter(map(parse_number, values), np.float64, len(values)), np.float64
    except (TypeError, ValueError):
        return None


def _read_pandas_column(column: Any) -> tuple[Any, Any] | None:
    """Something to slice and its NumPy dtype, or None. narwhals does not know sparse columns."""
    dtype, types = column.dtype, nw.dependencies.get_pandas().api.types
    if types.is_string_dtype(dtype):
        return _parse_column(column.to_numpy(object, na_value=None))
    if (not types.is_numeric_dtype(dtype) and dtype.kind != "b") or dtype.kind == "c":
        return None
    stored = np.dtype(getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype)))
    values = column.to_numpy() if isinstance(dtype, np.dtype) else _ConvertedColumn(column.array)
    return values, np.float64 if stored.kind == "O" else stored


def _read_column(column: Any) -> tuple[Any, Any] | None:
    """The same for a narwhals column, with views of its chunks where possible."""
    native, dtype = column.to_native(), column.dtype
    if dtype in (nw.String, nw.Object):
        return _parse_column(column.to_list())
    name = type(dtype).__name__.lower()
    # narwhals knows only one of Arrow's four decimal types.
    if not (
        dtype.is_numeric() or name == "boolean" or "decimal" in str(getattr(native, "type", ""))[:7]
    ):
        return None
    chunks = native.get_chunks() if hasattr(native, "get_chunks") else getattr(native, "chunks", [])
    numpy_dtype = bool if name == "boolean" else name if name in np.sctypeDict else np.float64
    if not chunks or name not in np.sctypeDict or column.null_count():
        return _ConvertedColumn(column), numpy_dtype
    views = [chunk.to_numpy() for chunk in chunks]
    return views[0] if len(views) == 1 else _ChunkedColumn(views), numpy_dtype

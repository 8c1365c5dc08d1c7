"""Conversions to and from Arrow through buffers: `pa.array` and `to_numpy` import pandas."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._utils import import_optional

pa, pc = import_optional("pyarrow", "cli"), import_optional("pyarrow.compute", "cli")


def make_array(values: np.ndarray, is_valid: np.ndarray | None = None, text: Any = None) -> Any:
    """Return an array of numbers or, if `values` are offsets into the bytes `text`, of strings."""
    validity = None if is_valid is None else pa.py_buffer(np.packbits(is_valid, bitorder="little"))
    buffer = pa.py_buffer(np.ascontiguousarray(values))
    if text is not None:
        return pa.StringArray.from_buffers(len(values) - 1, buffer, pa.py_buffer(text), validity)
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [validity, buffer])


def make_string_array(strings: Sequence[str]) -> Any:
    encoded = [string.encode() for string in strings]
    return make_array(np.cumsum([0, *map(len, encoded)], dtype=np.int32), text=b"".join(encoded))


def match_cells(cells: Any, pattern: str) -> np.ndarray:
    """Return a mask of the cells, none of them null, that match `pattern` in full."""
    return np.from_dlpack(pc.match_substring_regex(cells, f"^(?:{pattern})$").cast("uint8")) > 0


def cast_to_string(column: Any) -> Any:
    try:
        return column.cast(pa.string())
    except pa.ArrowException:  # Lists, structs and binary data have no cast.
        return pa.array([cell if cell is None else str(cell) for cell in column.to_pylist()], "str")

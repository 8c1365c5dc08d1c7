"""A block of rows as one flat Arrow array of cells, whose cost does not depend on its shape."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from .arrow import make_array, pc

# UTF-8 text, its cell delimiter and its row terminator. Neither occurs within a cell.
RawBlock = tuple[bytes, str, str]
join_cells = "\x1f".join  # The ASCII unit separator. Rows end in the record separator.


def join_rows(rows: Iterable[str]) -> RawBlock:
    return "\x1e".join([*rows, ""]).encode(), "\x1f", "\x1e"


class Block:
    """In `tokens`, cells alternate with the byte that ends each, so that no text is copied."""

    def __init__(self, text: bytes, delimiter: str, terminator: str) -> None:
        self.text, data = text, np.frombuffer(text, np.uint8)
        ends = np.flatnonzero((data == ord(delimiter)) | (data == ord(terminator)))
        offsets = np.zeros(2 * len(ends) + 1, np.int32)
        offsets[1::2], offsets[2::2] = ends, ends + 1
        self.tokens = make_array(offsets, text=text)
        if padding := "".join(c for c in " \t" if c != delimiter and c.encode() in text):
            self.tokens = pc.ascii_trim(self.tokens, padding)
        # The index of each row's first cell, and the total cell count.
        self.starts = np.append(0, np.flatnonzero(data.take(ends) == ord(terminator)) + 1)

    def get_row(self, index: Any) -> list[str]:
        start, stop = 2 * self.starts[index : index + 2]
        return [cell.strip() for cell in self.tokens[start:stop].to_pylist()[::2]]

    def count_bytes(self, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
        """Return the total size of the cells in each range of cell indices."""
        offsets = np.frombuffer(self.tokens.buffers()[1], np.int32)
        return offsets[2 * stop] - offsets[2 * start] - (stop - start)

    def locate_cells(self, rows: np.ndarray, columns: Any) -> Any:
        """Return the indices in `tokens` of these rows and columns, as a slice if it is all."""
        if len(rows) * len(columns) == self.starts[-1] and np.all(np.diff(columns) == 1):
            return slice(0, len(self.tokens), 2)
        return (2 * self.starts[rows, None] + 2 * np.asarray(columns, int)).ravel()

    def take_cells(self, rows: np.ndarray, columns: Any) -> Any:
        return self.tokens.take(make_array(np.r_[self.locate_cells(rows, columns)]))

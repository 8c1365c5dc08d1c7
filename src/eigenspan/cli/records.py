"""Tables whose cells are text: the base of delimited files and workbooks."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .._utils import format_list
from ..summary import create_default_names
from .arrow import make_string_array, match_cells
from .blocks import Block, RawBlock
from .cells import NUMBER_WITH_MARKS, ColumnType, infer_column_type, is_word
from .layout import Row, format_row, get_column, infer_layout, may_have_split_number
from .numbers import NumberParser
from .table import Batch, Table, deduplicate_names, map_in_threads

MAX_COLUMNS, _SAMPLE_ROWS, _SAMPLE_CELLS = 500_000, 2048, 2**15
# Kinds of row. An empty row has separators alone; a blank line or a comment is ignored.
_DATA, _RAGGED, _EMPTY, _IGNORED = range(4)


class RecordTable(Table):
    _open: Callable[[], str]  # Opens the file, and returns a description of its format.
    _iter_blocks: Callable[[], Iterator[RawBlock]]  # Yields all the rows, from the first.

    def _read_header(self) -> None:
        self._description, sample = self._open(), self._read_sample()
        n_titles, self._n_headers, names = infer_layout([*sample.values()], self)
        n_above, self.has_names = n_titles + self._n_headers, self._n_headers > 0
        self._first_row, self._sample = [-1, *sample][n_above] + 1, [*sample.values()][n_above:]
        # Every row may end in separators, which give it more cells than there are columns.
        self._row_length = max(len(names), min(map(len, self._sample)))
        defaults = ["index" if self.has_names else "x0", *create_default_names(len(names))[1:]]
        names = [name or default for name, default in zip(names, defaults, strict=True)]
        self.names = deduplicate_names(names)
        if renamed := [new for new, old in zip(self.names, names, strict=True) if new != old]:
            self.print_note(f"renamed columns whose names repeat: {format_list(renamed)}")
        if ColumnType.EMPTY in self.types and len(self._sample) < (self.options.rows or np.inf):
            self._infer_empty_columns()

    def _read_sample(self) -> dict[int, Row]:
        """Return the first rows that are not empty, by their index in the file."""
        sample: dict[Any, Row] = {}
        n_rows = n_cells = 0
        for block in (Block(*raw) for raw in self._iter_blocks()):
            if (widest := np.diff(block.starts).max(initial=0)) > MAX_COLUMNS:
                raise self.make_error(f"a row exceeds the limit of {MAX_COLUMNS:,} columns.")
            for index in np.flatnonzero(block.count_bytes(block.starts[:-1], block.starts[1:])):
                sample[n_rows + index] = block.get_row(index)
                n_cells += len(sample[n_rows + index])
                if n_cells > _SAMPLE_CELLS + 4 * widest or len(sample) == _SAMPLE_ROWS:
                    return sample
            n_rows += len(block.starts) - 1
        if not sample:
            raise self.make_error("there are no rows to read.")
        return sample

    def _infer_empty_columns(self) -> None:
        """Infer the type of each column that starts empty from its first cells in the file."""
        for block, _, rows in self._map_blocks(lambda *arguments: arguments):
            if not (columns := [j for j, t in enumerate(self.types) if t is ColumnType.EMPTY]):
                return
            for j in np.compress(self._vote_cells(block, rows, columns).any(axis=0), columns):
                cells = block.take_cells(rows, [j]).unique().to_pylist()
                self.types[j] = infer_column_type(cells, self.missing)

    def _vote_cells(self, block: Block, rows: np.ndarray, columns: Sequence[int]) -> np.ndarray:
        """Return a matrix with 1 for a number, -1 for a word and 0 for a missing cell."""
        cells = block.take_cells(rows, columns)
        is_present = ~match_cells(cells, f"(?i){'|'.join(map(re.escape, self.missing))}")
        votes = (2 * match_cells(cells, NUMBER_WITH_MARKS) - 1) * is_present
        return votes.reshape(len(rows), len(columns))

    def _map_blocks(self, function: Callable[..., Any]) -> Iterator[Any]:
        """Call `function` in threads with each block, its rows' kinds and its data rows."""

        def process_block(block: Block, n_above: int = 0) -> Any:
            kinds = self._classify_rows(block, n_above)
            return function(block, kinds, np.flatnonzero(kinds == _DATA))

        raw_blocks, n_above = self._iter_blocks(), self._first_row
        for block in (Block(*raw) for raw in raw_blocks):
            yield process_block(block, n_above)
            if (n_above := n_above - (len(block.starts) - 1)) <= 0:
                break
        yield from map_in_threads(lambda raw: process_block(Block(*raw)), raw_blocks)

    def _classify_rows(self, block: Block, n_above: int) -> np.ndarray:
        starts, stops, n_columns = block.starts[:-1], block.starts[1:], len(self.names)
        lengths, has_text = stops - starts, block.count_bytes(starts, stops) > 0
        has_extra = block.count_bytes(np.minimum(starts + n_columns, stops), stops) > 0
        kinds = np.where(has_text, _DATA, np.where(lengths > 1, _EMPTY, _IGNORED))
        kinds[:n_above] = _IGNORED
        is_irregular = has_extra | ((lengths != n_columns) & (lengths != self._row_length))
        for index in np.flatnonzero(is_irregular & (kinds == _DATA)):
            row = block.get_row(index)
            is_split = self.separator == "," and may_have_split_number(row)
            if re.match(r"#(?!\d)", row[0]) and is_word(row[0], self.missing):
                self.print_note("skipped comment lines between the rows")
                kinds[index] = _IGNORED
            elif len(row) < n_columns or has_extra[index] or is_split:
                kinds[index] = _RAGGED
        return kinds

    def _make_parser(self, cells: Any) -> NumberParser:
        self.decimal = (parser := NumberParser(self, cells)).decimal or self.decimal
        header = "a header" if self.has_names else "no header"
        self.print_note(f"read with {self._description}, decimal mark {self.decimal!r}, {header}")
        return parser

    def iter_batches(self, labels: Sequence[int]) -> Iterator[Batch]:
        features, limit = np.array(self.features), self.options.rows
        cells = [cell for j in features[:_SAMPLE_CELLS] for cell in get_column(self._sample, j)]
        parser = self._make_parser(make_string_array([c for c in cells if c not in self.missing]))

        def parse_block(block: Block, kinds: np.ndarray, rows: np.ndarray) -> tuple:
            is_known = parser.is_final or not (b"." in block.text or b"," in block.text)
            local = parser if is_known else self._make_parser(block.take_cells(rows, features))
            values = local.parse_cells(block.tokens, block.locate_cells(rows, features))
            arrays = [block.take_cells(rows, [j]) for j in labels]
            votes = self._vote_cells(block, rows, self.text_columns)
            return block, kinds, values.reshape(len(rows), len(features)), arrays, votes

        n_rows, n_empty, total_votes = 0, 0, np.zeros(len(self.text_columns), int)
        for block, kinds, values, arrays, votes in self._map_blocks(parse_block):
            rows = np.flatnonzero(kinds <= _RAGGED)[: limit and limit - n_rows]
            size, problem = int(np.append(kinds[rows] == _RAGGED, True).argmax()), ""
            if (is_invalid := np.isinf(values[:size])).any():
                size, j = divmod(int(is_invalid.argmax()), len(features))
                problem = parser.explain_cell(block.get_row(rows[size])[features[j]], features[j])
            if size < len(rows):
                raise self._make_row_error(block.get_row(rows[size]), n_rows + size, problem)
            # The empty rows after the block's last data row count toward the next block's first.
            counts = n_empty + np.cumsum(np.append(kinds == _EMPTY, 0))[np.append(rows, -1)]
            n_empty = (n_empty_above := np.diff(counts, prepend=0))[-1]
            n_rows, total_votes = n_rows + size, total_votes + votes[:size].sum(axis=0)
            if size:
                yield Batch(values[:size], [array[:size] for array in arrays], n_empty_above[:-1])
            if n_rows == limit:
                break
        for j in np.compress(total_votes > 0, self.text_columns):
            word = max(get_column(self._sample, j), key=lambda cell: is_word(cell, self.missing))
            raise self.make_error(f"mostly numbers, but {parser.explain_cell(word, j)}")

    def _make_row_error(self, row: Row, index: int, problem: str) -> ValueError:
        if not problem:
            problem = f"{format_row(row)} does not have the table's {len(self.names)} cells."
            problem += " Quote a cell such as 1,5 or 1,500." * (len(row) > len(self.names))
            problem += self.parser_hint * (index == 0)
        if row[0].startswith("#"):
            problem += " Pass --comment '#' if the row is a comment."
        if index < 3 and all(is_word(cell, set()) for cell in row):
            problem += f" Pass --header {index + 1 + self._n_headers} if the row holds units."
        if index and (len(row) < len(self.names) or not any(row[1:])):
            problem += f" Pass --rows {index} if the table ends above this row."
        return self.make_error(problem, index)

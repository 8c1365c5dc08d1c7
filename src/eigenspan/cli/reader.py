"""The single pass over the input files, which validates values and counts the missing ones."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._sources.progress import report_progress
from .._utils import format_list, print_note
from .table import Batch, Table


class Reader:
    """Yields batches whose `values` hold the usable rows: those with `min_present` values."""

    def __init__(self, tables: Sequence[Table], labels: Sequence[str], min_present: int) -> None:
        self.tables, self.labels, self._min_present = tables, labels, min_present
        self.n_rows = self.n_usable = self._n_imputed = 0
        self._n_missing = np.zeros(len(tables[0].features), int)

    def iter_batches(self) -> Iterator[Batch]:
        sizes = [table.n_rows for table in self.tables]
        with report_progress(sum(sizes) if all(sizes) else None) as advance:
            for batch in (b for table in self.tables for b in _iter_validated(table, self.labels)):
                n_rows, n_columns = (values := batch.values).shape
                rows, columns = _find_cells(values != values)  # NaN, also in a sparse array.
                n_missing = np.bincount(rows, minlength=n_rows)
                is_usable = n_missing <= n_columns - self._min_present
                self._n_missing += np.bincount(columns, minlength=n_columns)
                self._n_imputed += int(np.count_nonzero(n_missing[is_usable]))
                self.n_rows, self.n_usable = self.n_rows + n_rows, self.n_usable + is_usable.sum()
                advance(n_rows)
                values = values if is_usable.all() else values[is_usable]
                yield batch._replace(values=values, is_usable=is_usable)

    def print_missing(self, consequence: str) -> None:
        order = np.argsort(-self._n_missing, kind="stable")[: np.count_nonzero(self._n_missing)]
        names = self.tables[0].get_names(self.tables[0].features)
        counts = format_list([f"{names[j]}: {self._n_missing[j]:,}" for j in order], 8)
        for verb, n in ("Imputed", self._n_imputed), (consequence, self.n_rows - self.n_usable):
            if n:
                print_note(f"{verb} {n:,} of {self.n_rows:,} rows with missing values ({counts})")


def _find_cells(mask: Any) -> tuple[np.ndarray, np.ndarray]:
    """Like `nonzero`, but faster for a dense mask that is mostly false."""
    return mask.nonzero() if hasattr(mask, "nnz") else divmod(np.flatnonzero(mask), mask.shape[1])


def _iter_validated(table: Table, labels: Sequence[str]) -> Iterator[Batch]:
    """Yield batches with NaN for the numbers of --missing. Reject infinity and a row of totals."""
    checks_totals = table.matrix is None and table.has_names and table.options.rows is None
    n_rows, sums = 0, np.zeros(len(table.features))
    floats = {"float64", *({*table.stored_dtypes.values()} & {"float32", "float16", "bfloat16"})}
    for batch in table.iter_batches(table.find_columns(labels)):
        values = batch.values.copy() if table.options.missing else batch.values
        for token, dtype in itertools.product(table.options.missing, floats):
            # A marker matches as each float type in the file would store it.
            with contextlib.suppress(ValueError, FloatingPointError), np.errstate(over="raise"):
                marker = np.array(float(token.replace(min(table.decimal), "."))).astype(dtype)
                values[values == float(marker)] = np.nan
        with np.errstate(over="ignore", invalid="ignore"):
            if not np.isfinite(column_sums := values.sum(axis=0, dtype=float)).all():
                if len((cells := _find_cells(abs(values) == np.inf))[0]):
                    row, name = n_rows + cells[0][0], table.names[table.features[cells[1][0]]]
                    raise table.make_error(f"column {name!r} holds infinity. Replace it.", row)
                column_sums = np.nansum(values, axis=0) if checks_totals else 0
            sums += column_sums if checks_totals else 0
        n_rows += values.shape[0]
        yield batch._replace(values=values)
    if checks_totals and n_rows >= 5:
        last, largest = values[-1], np.fmax.reduce(np.abs(values[:-1]), axis=0, initial=0)
        is_total = np.isclose(sums / 2, last, rtol=1e-3, atol=0) & (np.abs(last) > largest)
        if is_total.sum() > max(1, np.count_nonzero(~np.isnan(last)) / 2):
            advice = f"Pass --rows {n_rows - 1} to leave it out, or --rows {n_rows} if it is data."
            raise table.make_error(f"this row is the total of those above. {advice}", n_rows - 1)

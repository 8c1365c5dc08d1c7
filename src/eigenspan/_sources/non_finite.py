"""Finds the cell that made a result NaN or infinite, for the error message."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .._backends import HOST
from .._backends.kernels import Block
from .._core import planner
from .._core.missing import DEFAULT_POLICY, CellPolicy
from .._core.source import BlockSource, PassConfig
from .._dtypes import get_output_dtype
from .validation import CellError

_DEFAULT_ADVICE = "Replace it with a number, drop the row, or give the row a sample_weight of 0."


class _Cell(NamedTuple):
    row: int
    column: int
    is_nan: bool
    n_repeats: int
    """The rows of its block, if its column is invalid in all of them; otherwise 0."""


def raise_non_finite_error(
    source: BlockSource,
    advice: str | None = None,
    policy: CellPolicy = DEFAULT_POLICY,
    is_masked: Callable[[int, int], bool] | None = None,
) -> NoReturn:
    """Name the first cell that `policy` does not allow or, if there is none, the data's range."""
    backend, schema = source.backend.for_dtype("float64"), source.schema

    def work(blocks: Iterator[Block]) -> tuple[_Cell | None, float]:
        largest = 0.0
        for block in blocks:
            values = policy.expose_invalid_cells(backend, block.values, schema.input_dtype)
            magnitude = float(backend.compute_magnitude_bound(values))
            if not magnitude < math.inf:
                return _find_cell(values, block.span.start), largest
            largest = max(largest, magnitude)
        return None, largest

    config = PassConfig("float64", planner.get_streaming_block_length(source.shape[1]), 0)
    cell, largest = source.reduce_blocks(work, lambda a, b: (a[0] or b[0], max(a[1], b[1])), config)
    if cell is None:
        raise ValueError(
            f"The input holds values up to about {largest:.0e}, and the result is outside the "
            f"range of {get_output_dtype(schema.input_dtype)}. Rescale the data."
        )
    (row, column, is_nan, n_repeats), advice, value = cell, advice or _DEFAULT_ADVICE, "infinity"
    if n_repeats > 2:
        advice = f"So do the next {n_repeats - 1:,} rows. Drop that column, or fill it in."
    if is_nan:
        value = "NaN" if policy.marker is None else f"missing_values={policy.marker:g} or NaN"
        value = "a masked value" if is_masked and is_masked(row, column) else value
        advice += ' PCA(missing="mean") imputes missing cells.'
    names = schema.feature_names if schema.has_string_names else None
    label = str(column) if names is None else f"{column} ({names[column]!r})"
    raise CellError(value, row, label, advice)


def _find_cell(values: Any, first_row: int) -> _Cell:
    if hasattr(values, "tocoo"):
        entries = values.tocoo()
        is_invalid = ~np.isfinite(entries.data)
        rows, columns, cells = (each[is_invalid] for each in (*entries.coords, entries.data))
    else:
        values = HOST.asarray(values)
        rows, columns = np.nonzero(is_invalid := ~np.isfinite(values))
        cells = values[is_invalid]
    n_rows = values.shape[0]
    n_repeats = n_rows if np.count_nonzero(columns == columns[0]) == n_rows else 0
    return _Cell(first_row + int(rows[0]), int(columns[0]), math.isnan(cells[0]), n_repeats)

"""Scatters the rows of a CSR matrix into a dense block."""

from typing import Any

import triton
import triton.language as tl

from .launch import Launch, launch

_SETTINGS = Launch(step=128, num_warps=2, num_stages=1)


@triton.jit(do_not_specialize=["first_column", "n_columns"])
def _scatter_kernel(
    values: tl.tensor,
    indices: tl.tensor,
    pointers: tl.tensor,
    output: tl.tensor,
    first_column: tl.tensor,
    n_columns: tl.tensor,
    STEP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    stop = tl.load(pointers + row + 1)
    for start in range(tl.load(pointers + row), stop, STEP):
        entries = start + tl.arange(0, STEP)
        columns = tl.load(indices + entries, entries < stop, -1) - first_column
        mask = (columns >= 0) & (columns < n_columns)
        tl.store(output + row * n_columns + columns, tl.load(values + entries, mask), mask)


def write_csr(first_column: int, values: Any, indices: Any, pointers: Any, output: Any) -> None:
    """`output` is contiguous and holds zeros."""
    parts = (each.contiguous() for each in (values, indices, pointers))
    launch(_scatter_kernel, len(output), _SETTINGS, *parts, output, first_column, output.shape[1])

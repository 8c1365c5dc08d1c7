"""Thin products of NumPy blocks, split into row panels that OpenBLAS multiplies without packing.

BLAS first copies its operands into its own layout. Where one side is thin, that takes as long as
the arithmetic. OpenBLAS's AVX-512 kernels skip the copy for small products, so a stack of those is
up to twice as fast. Each function returns None where panels would gain nothing.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from . import blas

# The limits in OpenBLAS's `sgemm_small_kernel_permit_skylakex.c`: on a product's terms and, where
# both operands are read along their rows, on the size of its result.
_MAX_TERMS = 10**6
_MAX_RESULT_SIZE = 1200
_ARCHITECTURES = ("SkylakeX", "Cooperlake", "SapphireRapids")
# The rows of a panel are added sequentially, which must be no less accurate than one product.
_ACCUMULATION_LENGTH = 256
# Longer rows are split too, so that a panel can have four of them.
_MAX_ROW_LENGTH = 4096


def _is_faster(block: Any, terms_per_entry: int) -> bool:
    return (
        block.size * terms_per_entry > _MAX_TERMS
        and block.flags.c_contiguous
        and blas.get_blas_architecture() in _ARCHITECTURES
    )


def _split_rows(block: Any, panel_rows: int) -> tuple[Any, Any]:
    """A stack of whole panels, and the remaining rows."""
    stop = len(block) // panel_rows * panel_rows
    return block[:stop].reshape(-1, panel_rows, block.shape[1]), block[stop:]


def _sum_panel_products(multiply: Callable[..., Any], panel_rows: int, *blocks: Any) -> Any:
    stacks, remainders = zip(*(_split_rows(block, panel_rows) for block in blocks), strict=True)
    total = np.add.reduce(multiply(*stacks))
    if len(remainders[0]):
        total += multiply(*remainders)
    return total


def project(block: Any, vectors: Any) -> Any:
    n_vectors, n_columns = vectors.shape
    if not (n_columns >= 96 and 1 < n_vectors <= 32 and _is_faster(block, n_vectors)):
        return None
    step = math.ceil(n_columns / math.ceil(n_columns / _MAX_ROW_LENGTH))
    panel_rows = min(_MAX_TERMS // (step * n_vectors), _MAX_RESULT_SIZE // n_vectors) // 4 * 4

    def project_columns(span: slice) -> Any:
        scores = np.empty((len(block), n_vectors), block.dtype)
        pairs = zip(_split_rows(block, panel_rows), _split_rows(scores, panel_rows), strict=True)
        for panels, out in pairs:
            np.matmul(panels[..., span], vectors[:, span].T, out=out)
        return scores

    partials = (project_columns(slice(start, start + step)) for start in range(0, n_columns, step))
    return functools.reduce(operator.iadd, partials)


def combine_rows(block: Any, coefficients: Any) -> Any:
    n_vectors = coefficients.shape[1]
    if not (1 < n_vectors <= 16 and _is_faster(block, n_vectors)):
        return None
    panel_rows = min(_ACCUMULATION_LENGTH, _MAX_TERMS // (n_vectors * block.shape[1]))
    if panel_rows < 4 * n_vectors:  # Summing the partial products would take too long.
        return None
    return _sum_panel_products(lambda left, right: left.mT @ right, panel_rows, coefficients, block)


def compute_cross_products(block: Any) -> Any:
    size = block.shape[1]
    if not (10 < size <= 32 and _is_faster(block, size)):
        return None

    def multiply(panels: Any) -> Any:
        # In two halves: NumPy passes a whole symmetric product to syrk, which always packs.
        result = np.empty((*panels.shape[:-2], size, size), panels.dtype)
        for half in slice(size // 2), slice(size // 2, size):
            np.matmul(panels[..., half].mT, panels, out=result[..., half, :])
        return result

    total = _sum_panel_products(multiply, _ACCUMULATION_LENGTH, block)
    return (total + total.T) / 2  # The two triangles may have been rounded differently.

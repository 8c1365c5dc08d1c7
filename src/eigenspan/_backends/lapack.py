"""The top eigenpairs of a NumPy matrix, from only those LAPACK steps that they need."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from .base import Backend
from .blas import MIN_THREADED_SIZE, run_with_one_blas_thread

ChooseCount = Callable[[Any], int] | None

# From this size a partial solver is faster than a complete one.
_MIN_PARTIAL_SIZE = 28
# OpenBLAS starts no threads for a smaller matrix.
_MIN_PARALLEL_SIZE = 100
# Inverse iteration orthogonalizes vector by vector, which is slow for more than this many.
_MAX_INVERSE_ITERATION_COUNT = 128
# It needs the eigenvalues this far apart, relative to the largest.
_MIN_SEPARATION = 1e-10


@functools.cache
def _import_lapack() -> Any:
    from scipy.linalg import lapack

    return lapack


def compute_top_eigenpairs(
    backend: Backend, matrix: Any, max_count: int, choose_count: ChooseCount
) -> tuple[Any, Any]:
    size = len(matrix)
    needs_most = size < _MIN_PARALLEL_SIZE if choose_count else 2 * max_count > size
    is_complete = size < _MIN_PARTIAL_SIZE or needs_most
    if size < backend.tuning.min_scipy_size or (is_complete and size >= _MIN_PARALLEL_SIZE):
        return _select_top(*np.linalg.eigh(matrix), max_count, choose_count)
    lapack = _import_lapack()
    if is_complete:  # NumPy's wrapper would take a fifth of the time.
        values, vectors, info = (lapack.dsyevd if matrix.itemsize == 8 else lapack.ssyevd)(matrix.T)
        if info:
            raise np.linalg.LinAlgError(f"The eigenvalues did not converge (info={info}).")
        return _select_top(values, vectors, max_count, choose_count)
    # SciPy has a BLAS of its own, whose threads would compete with NumPy's for the cores.
    if _MIN_PARALLEL_SIZE <= size < MIN_THREADED_SIZE:
        return run_with_one_blas_thread(_solve_partial, lapack, matrix, max_count, choose_count)
    return _solve_partial(lapack, matrix, max_count, choose_count)


def _solve_partial(
    lapack: Any, matrix: Any, max_count: int, choose_count: ChooseCount
) -> tuple[Any, Any]:
    size, is_single = len(matrix), matrix.dtype == np.float32
    reduce, expand = (lapack.ssytrd, lapack.sormqr) if is_single else (lapack.dsytrd, lapack.dormqr)
    panel_width = 8 if size < 600 else 64
    reflectors, diagonal, band, factors, _ = reduce(matrix.T, lower=True, lwork=panel_width * size)
    pairs = _solve_tridiagonal(lapack, diagonal, band, max_count, choose_count)
    values, vectors = _select_top(*pairs, max_count, choose_count)
    vectors = vectors.astype(matrix.dtype, copy=False)
    workspace = 64 * (len(values) + 128) if len(values) > 8 else 8
    vectors.T[1:] = expand("L", "N", reflectors[1:, :-1], factors, vectors.T[1:], workspace)[0]
    return values, vectors


def _select_top(
    values: Any, vectors: Any, max_count: int, choose_count: ChooseCount
) -> tuple[Any, Any]:
    """From LAPACK's order, ascending and in columns, to descending and in rows."""
    values = values[::-1].astype(np.float64)
    count = choose_count(values) if choose_count else max_count
    return values[:count], vectors.T[: -count - 1 : -1].copy()


def _solve_tridiagonal(
    lapack: Any, diagonal: Any, band: Any, max_count: int, choose_count: ChooseCount
) -> tuple[Any, Any]:
    """At least the requested eigenpairs. Each method but the last can fail on a tight cluster."""
    size = len(diagonal)
    max_iterated = min(size // 5, _MAX_INVERSE_ITERATION_COUNT)
    if not choose_count and 0 < 15 * max_count <= size:
        padded = np.append(band, np.float64(0))
        count, values, vectors, info = lapack.dstemr(
            diagonal, padded, 2, 0, 0, size - max_count + 1, size
        )
        if info == 0 and count == max_count:
            return values[:count], vectors[:, :count]
    elif size <= 8 * _MAX_INVERSE_ITERATION_COUNT and (choose_count or max_count <= max_iterated):
        values, info = lapack.dsterf(diagonal, band)
        count = choose_count(values[::-1]) if choose_count else max_count
        if info == 0 and 0 < count <= max_iterated:
            gaps = values[-count:] - values[-count - 1 : -1]
            if 1e-100 < _MIN_SEPARATION * values[-1] < min(gaps.min(), 1e100):
                one_block = np.ones(size, np.int32), np.full(size, size, np.int32)
                vectors, info = lapack.dstein(diagonal, band, values[-count:], *one_block)
                if info == 0:
                    return values, vectors
    from scipy.linalg import eigh_tridiagonal

    return eigh_tridiagonal(diagonal, band, lapack_driver="stevd")

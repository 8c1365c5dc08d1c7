"""The spectra of a stack of matrices: batched where an error bound holds, otherwise one by one."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import _fit
from .._backends import HOST, get_backend
from .._core.error_bounds import exceeds_global_bound
from .._core.noise import get_max_relative_noise
from .._dtypes import FLOAT32_RANGE, get_dtype_name
from .._linalg.orthogonal import complete_basis, normalize_signs
from .._options import FitOptions
from .._sources import open_source
from .._sources.base import OpenOptions
from .._sources.validation import REPLACE_OR_DROP, CellError

# From this size, one partial LAPACK solve per matrix is faster than a batched, complete `eigh`.
_MIN_PARTIAL_SIZE = 40


class Spectra(NamedTuple):
    """In float64, for b matrices of n × d, with k of their r = min(n, d) directions kept."""

    components: Tensor
    """(b, k, d)."""
    variances: Tensor
    """(b, r), or only (b, k) if the discarded directions were not requested."""
    discarded: Tensor
    """(b, r − k, d) or (b, 0, d): the other components, each times its standard deviation."""


class CenteredStack(NamedTuple):
    rows: Tensor
    """(b, n, d) in float64. Masked rows are 0."""
    mean: Tensor
    """(b, d)."""
    mask: Tensor | None
    """(b, n, 1), true for the rows that count."""
    row_counts: Any
    """Of unmasked rows: (b, 1, 1), or an int without a mask."""

    def zero_masked_rows(self, values: Tensor) -> Tensor:
        return values if self.mask is None else torch.where(self.mask, values, 0)


class MatrixError(ValueError):
    """The matrix at `index` cannot be fitted."""

    def __init__(self, message: str, index: int) -> None:
        super().__init__(message)
        self.index = index


def center_stack(stack: Tensor, mask: Tensor | None) -> CenteredStack:
    """Subtracting one of the rows first makes any offset harmless."""
    rows = stack.to(torch.float64, copy=True)
    if mask is None:
        shift, row_counts = rows[:, :1].clone(), stack.shape[1]
        residual = rows.sub_(shift).mean(dim=1, keepdim=True)
        return CenteredStack(rows.sub_(residual), (shift + residual)[:, 0], None, row_counts)
    shift = rows.take_along_dim(mask.byte().argmax(dim=1, keepdim=True), dim=1)
    counts, is_masked = mask.sum(dim=1, keepdim=True, dtype=torch.float64), ~mask
    residual = rows.sub_(shift).masked_fill_(is_masked, 0).sum(dim=1, keepdim=True) / counts
    rows.sub_(residual).masked_fill_(is_masked, 0)
    return CenteredStack(rows, (shift + residual)[:, 0], mask, counts)


def solve_stack(
    stack: Tensor, centered: CenteredStack, n_kept: int, with_discarded: bool
) -> Spectra:
    (n_rows, n_features), (rows, mean, mask, row_counts) = stack.shape[1:], centered
    n_solved = min(n_rows, n_features) if with_discarded else n_kept
    is_tall = n_rows >= n_features
    products = (rows.mT @ rows if is_tall else rows @ rows.mT).div_(row_counts - 1)
    total = products.diagonal(dim1=1, dim2=2).sum(dim=1)
    # `eigh` may fail on NaN. The total keeps it, and so sends that matrix to the core.
    values, vectors = _compute_top_eigenpairs(products.nan_to_num_(0.0, 0.0, 0.0), n_solved)
    values = values.clamp(min=0)
    if is_tall:
        kept, discarded = vectors[:, :n_kept], vectors[:, n_kept:] * values[:, n_kept:, None].sqrt()
    else:
        loadings = (vectors / (row_counts - 1) ** 0.5) @ rows
        kept, discarded = loadings[:, :n_kept], loadings[:, n_kept:]
        kept = kept / torch.linalg.vector_norm(kept, dim=2, keepdim=True)
    oriented: Any = normalize_signs(get_backend(kept), kept.reshape(-1, n_features))
    spectra = Spectra(oriented.reshape(kept.shape), values, discarded)

    smallest = values[:, n_kept - 1] if n_kept else total
    for index in torch.nonzero(~_is_verified(stack, smallest, total, mean))[:, 0].tolist():
        try:
            weights = None if mask is None else mask[index, :, 0]
            exact = _solve_one(stack[index], weights, n_kept, n_solved)
        except CellError as error:
            value, row, column, _ = error.args  # Its advice refers to sample_weight.
            raise MatrixError(str(CellError(value, row, column, REPLACE_OR_DROP)), index) from None
        except ValueError as error:
            raise MatrixError(str(error), index) from None
        for target, part in zip(spectra, exact, strict=True):
            target[index, : len(part)], target[index, len(part) :] = part, 0
    return spectra


def _compute_top_eigenpairs(matrices: Tensor, count: int) -> tuple[Tensor, ...]:
    """The eigenvalues (b, count) in descending order, and the eigenvectors as rows."""
    is_on_host, size = get_backend(matrices).compute_backend is HOST, matrices.shape[1]
    if is_on_host and size >= _MIN_PARTIAL_SIZE and 0 < 8 * count <= size:
        solve = HOST.kernels.compute_top_eigenpairs
        pairs: Any = [solve(HOST, matrix, count, None) for matrix in matrices.numpy()]
        return tuple(torch.from_numpy(np.stack(parts)) for parts in zip(*pairs, strict=True))
    values, vectors = torch.linalg.eigh(matrices)
    return values[:, size - count :].flip(1), vectors[:, :, size - count :].flip(2).mT


def _is_verified(stack: Tensor, smallest: Tensor, total: Tensor, mean: Tensor) -> Tensor:
    """For each matrix, whether its smallest kept variance is accurate, not null and in range."""
    dtype, (low, high) = get_dtype_name(stack), FLOAT32_RANGE
    noise_trace = get_max_relative_noise(dtype) * (total + mean.square().sum(dim=1))
    return (
        (smallest > low)
        & (total < high)
        & exceeds_global_bound(smallest, total, noise_trace, dtype)
    )


def _solve_one(matrix: Tensor, mask: Tensor | None, n_kept: int, n_solved: int) -> tuple[Any, ...]:
    """The fields of `Spectra`. Variances and discarded directions end at the unmasked row count."""
    if mask is not None:
        if (row_count := int(mask.sum())) < 2:
            raise ValueError(f"A variance needs at least 2 rows, but mask selects {row_count}.")
        n_solved = min(n_solved, row_count)
    model = _fit.fit(open_source(matrix, OpenOptions(mask)), FitOptions(n_solved)).model
    components = model.components[:n_kept, :]
    if n_solved < n_kept:
        components = complete_basis(model.backend, components[: model.rank, :], n_kept)
    parts = components, model.variances, model.compute_loadings().T[min(n_kept, n_solved) :, :]
    return tuple(map(get_backend(matrix).asarray, parts))

"""`pca`: one PCA for each matrix of a batch, differentiable through the fit."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from .._backends import get_backend
from .._core.selection import select_components
from .._dtypes import get_dtype_name, get_output_dtype
from .._options import parse_rule
from .._sources.validation import check_dtype, check_shape, to_weight_array
from . import batched
from .batched import CenteredStack
from .gradient import compute_input_gradient
from .tensors import check_tensor, get_block_elements


class Decomposition(NamedTuple):
    """The result of `pca` for x of shape (..., n, d), with k components.

    Attributes
    ----------
    scores : Tensor of shape (..., n, k)
        0 for a masked row.
    components : Tensor of shape (..., k, d)
        Orthonormal rows.
    variances : Tensor of shape (..., k)
        With divisor n − 1, where n counts the unmasked rows; 0 for a null direction.
    mean : Tensor of shape (..., d)
    """

    scores: Tensor
    components: Tensor
    variances: Tensor
    mean: Tensor


@torch.compiler.disable(reason="eigenspan.nn.pca reads its results to choose their precision.")
def pca(x: Tensor, n_components: int | None = None, *, mask: Any = None) -> Decomposition:
    """Compute the exact PCA of each matrix in a batch.

    All four results are differentiable once with respect to x. The gradient is finite where
    eigenvalues tie: a rotation among tied components counts as no change.

    Parameters
    ----------
    x : Tensor of shape (..., n, d)
    n_components : int, optional
        min(n, d) by default.
    mask : array that broadcasts to the shape (..., n), optional
        True or 1 for the rows to fit, of which each matrix needs two. The other rows may hold
        NaN; their scores and gradients are 0.

    Returns
    -------
    Decomposition

    Examples
    --------
    >>> x = torch.tensor([[0.0, 0.0], [6.0, 8.0], [torch.nan, 1.0]])
    >>> pca(x, 1, mask=[True, True, False]).scores
    tensor([[-5.],
            [ 5.],
            [ 0.]])
    """
    check_tensor(x)
    if x.ndim < 2:
        raise ValueError(
            f"Expected the shape (..., n, d), got {tuple(x.shape)}. Use x[:, None] for one feature."
        )
    leading, (n_rows, n_features) = x.shape[:-2], x.shape[-2:]
    check_shape((n_rows, n_features))
    rule = parse_rule(n_components)
    if isinstance(rule, float | str):
        raise ValueError(
            f"n_components must be an int or None, the same for every matrix; got {rule!r}. "
            "eigenspan.nn.PCA can choose it for one matrix."
        )
    n_kept = select_components(rule, n_rows, n_features).request.max_count
    stack = x.reshape(math.prod(leading), n_rows, n_features)
    stack = stack if get_backend(x).supports_float64 else stack.cpu()
    if mask is not None:
        mask = _parse_mask(mask, x.shape[:-1], stack).reshape(len(stack), n_rows, 1)
    needs_gradient = x.requires_grad and torch.is_grad_enabled()
    results = _Pca.apply(stack, mask, n_kept, leading, needs_gradient)
    return Decomposition(*(each.to(x.device).reshape(leading + each.shape[1:]) for each in results))


def _parse_mask(mask: Any, shape: torch.Size, stack: Tensor) -> Tensor:
    """A boolean copy of `mask` on the device of `stack`, broadcast to `shape`."""
    mask = to_weight_array(mask)
    check_dtype(get_dtype_name(mask))
    mask = get_backend(stack).asarray(mask)
    if mask.dtype is not torch.bool and (is_invalid := (mask != 0) & (mask != 1)).any():
        raise ValueError(
            f"mask must hold only booleans, or 0 and 1; got {mask[is_invalid][0].item()}. Pass a "
            "comparison such as mask > 0."
        )
    try:
        return (mask != 0).expand(shape)
    except RuntimeError:
        raise ValueError(
            f"mask has shape {tuple(mask.shape)}, which does not broadcast to x.shape[:-1] = "
            f"{tuple(shape)}. Pass one entry per row."
        ) from None


def _iterate_blocks(stack: Tensor, mask: Tensor | None) -> Iterator[tuple[slice, CenteredStack]]:
    count, n_rows, n_features = stack.shape
    step = max(1, get_block_elements(stack) // (n_rows * n_features))
    for start in range(0, count, step):
        span = slice(start, start + step)
        yield span, batched.center_stack(stack[span], None if mask is None else mask[span])


class _Pca(torch.autograd.Function):
    """Every product here is in float64, which neither autocast nor TF32 affects."""

    @staticmethod
    def forward(
        ctx: Any,
        stack: Tensor,
        mask: Tensor | None,
        n_kept: int,
        leading: tuple[int, ...],
        needs_gradient: bool,
    ) -> tuple[Tensor, ...]:
        count, n_rows, n_features = stack.shape
        dtype = getattr(torch, get_output_dtype(get_dtype_name(stack)))
        shapes = (n_rows, n_kept), (n_kept, n_features), (n_kept,), (n_features,)
        results = tuple(stack.new_empty((count, *shape), dtype=dtype) for shape in shapes)
        saved: list[Tensor] = []
        for span, centered in _iterate_blocks(stack, mask):
            try:
                spectra = batched.solve_stack(stack[span], centered, n_kept, needs_gradient)
            except batched.MatrixError as error:
                index = tuple(map(int, np.unravel_index(span.start + error.index, leading)))
                location = f"In x{list(index)}: " if index else ""
                raise ValueError(f"{location}{error}") from None
            scores = centered.rows @ spectra.components.mT
            parts = scores, spectra.components, spectra.variances[:, :n_kept], centered.mean
            for result, part in zip(results, parts, strict=True):
                result[span] = part
            saved += spectra if needs_gradient else ()
        ctx.save_for_backward(stack, mask, *saved)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        stack, mask, *saved = ctx.saved_tensors
        return _PcaGradient.apply(stack, mask, saved, *gradients), None, None, None, None


class _PcaGradient(torch.autograd.Function):
    """As a node that depends on the data, it makes a second derivative raise instead of being 0."""

    @staticmethod
    def forward(
        ctx: Any, stack: Tensor, mask: Tensor | None, saved: list[Tensor], *gradients: Tensor
    ) -> Tensor:
        result, dtype = torch.empty_like(stack), get_dtype_name(stack)
        for index, (span, centered) in enumerate(_iterate_blocks(stack, mask)):
            spectra = batched.Spectra(*saved[3 * index : 3 * index + 3])
            incoming = (each[span].double() for each in gradients)
            result[span] = compute_input_gradient(centered, spectra, dtype, *incoming)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise NotImplementedError(
            "eigenspan.nn.pca has no second derivative. Detach its input, or use nn.PCA, whose "
            "fit is constant."
        )

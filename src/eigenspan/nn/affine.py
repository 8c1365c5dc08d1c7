"""A model's affine maps as tensors, evaluated so that autograd and the compiler can follow."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from .._backends import HOST, Backend, get_backend
from .._core import affine
from .._core.model import PCAModel
from .._core.moments import select_large_means
from .._dtypes import SINGLE_DTYPES, format_dtype
from .tensors import get_block_elements

# Fitted values are assumed to lie within this many standard deviations of their mean.
_MAX_DEVIATIONS = 8
# Each map is held in both dtypes, under names with these suffixes.
SUFFIXES = {torch.float64: "", torch.float32: "_float32"}


class Hints(NamedTuple):
    """How to evaluate the maps accurately at the least cost. They affect only the rounding."""

    is_fitted: bool = False
    needs_shift: bool = False
    needs_float64: bool = False
    scores_exceed_float16: bool = False
    rows_exceed_float16: bool = False
    is_float64_fit: bool = False


def compute_hints(model: PCAModel, whitening: affine.Whitening) -> Hints:
    center, variances = model.columns.get_center_and_variances()
    max_row = float(model.columns.backend.xp.max(abs(center) + _MAX_DEVIATIONS * variances**0.5))
    deviations = model.variances**0.5
    if whitening.mode:
        deviations = deviations / (affine.compute_whitening_divisors(model, whitening) + 1e-300)
    max_score = _MAX_DEVIATIONS * float(HOST.xp.max(deviations, initial=0))
    limit = torch.finfo(torch.float16).max
    return Hints(
        is_fitted=True,
        needs_shift=select_large_means(center, variances, False) is not None,
        needs_float64=affine.choose_score_dtype(model, "float32") == "float64",
        scores_exceed_float16=max_score > limit,
        rows_exceed_float16=max_row > limit,
        is_float64_fit=model.columns.input_dtype not in SINGLE_DTYPES,
    )


def get_map_shapes(k: int, d: int, is_zca: bool) -> dict[str, tuple[int, ...]]:
    """The shapes in `create_maps`, for k components of d features."""
    zca_shape, n_scores = (d, d) if 2 * k >= d else (2, k, d), d if is_zca else k
    return {
        "forward_weight": zca_shape if is_zca else (k, d),
        "forward_bias": (n_scores,),
        "forward_shift": (d,),
        "forward_unshifted_bias": (n_scores,),
        "inverse_weight": zca_shape if is_zca else (d, k),
        "inverse_bias": (d,),
    }


def create_maps(
    model: PCAModel, whitening: affine.Whitening, backend: Backend
) -> dict[str, Tensor]:
    """The arguments of `evaluate`, in each dtype. `backend` is torch's and has float64.

    The shift is 0 unless `Hints.needs_shift`. The unshifted bias lets `forward` skip the
    subtraction, and keeps its result right if that hint is out of date.
    """
    maps, unshifted = {}, None
    for dtype, suffix in SUFFIXES.items():
        name = format_dtype(dtype)
        encoder: Any = affine.create_encoder(
            model, whitening, affine.BlockFormat(backend, name), name
        )
        decoder: Any = affine.create_decoder(model, whitening, backend, name)
        weight, inverse_weight = (
            torch.stack([first, others[0].T]) if others else first
            for first, *others in (encoder.factors, decoder.factors)
        )
        shift = torch.zeros_like(decoder.bias) if encoder.shift is None else encoder.shift
        if unshifted is None:  # From the float64 map, which is the first.
            unshifted = _multiply(-shift, weight, encoder.bias)
        parts = weight, encoder.bias, shift, unshifted.to(dtype), inverse_weight, decoder.bias
        for key, part in zip(get_map_shapes(0, 0, False), parts, strict=True):
            # A float32 map that overflows is not used, but infinity would stay in an average.
            maps[key + suffix] = part.nan_to_num() if suffix else part
    return maps


def evaluate(x: Tensor, shift: Tensor | None, weight: Tensor, bias: Tensor) -> Tensor:
    """linear(x − shift, weight, bias) in the dtype of `bias` or better, despite autocast and TF32.

    A weight of shape (2, k, d) stands for weight[1].T @ weight[0].
    """
    if torch.compiler.is_compiling():
        # A graph cannot disable TF32, but float64 products are not subject to it.
        dtype = bias.dtype if is_matmul_exact(x) else torch.float64
        with disable_autocast(x):
            return _evaluate_block(x, shift, weight.to(dtype), bias.to(dtype))
    # "ieee" may have been set by another thread's fit, which can end at any moment.
    if _get_matmul_precision(x.is_cuda) != "none" or _is_autocast_enabled():
        return get_backend(bias).run_in_full_precision(_evaluate_eager, x, shift, weight, bias)
    return _evaluate_eager(x, shift, weight, bias)


def _evaluate_eager(x: Tensor, shift: Tensor | None, weight: Tensor, bias: Tensor) -> Tensor:
    if shift is None and weight.ndim == 2 and x.dtype is bias.dtype:
        return linear(x, weight, bias)
    max_elements = get_block_elements(x)
    # Autograd would copy the whole gradient once for every block.
    if x.numel() <= max_elements or x.requires_grad:
        return _evaluate_block(x, shift, weight, bias)
    rows, step = x.reshape(-1, x.shape[-1]), max(512, max_elements // x.shape[-1])
    result = rows.new_empty((len(rows), len(bias)), dtype=bias.dtype)
    for start in range(0, len(rows), step):
        span = slice(start, start + step)
        result[span] = _evaluate_block(rows[span], shift, weight, bias)
    return result.reshape(*x.shape[:-1], len(bias))


def _evaluate_block(x: Tensor, shift: Tensor | None, weight: Tensor, bias: Tensor) -> Tensor:
    if x.dtype is not bias.dtype:
        x = x.to(bias.dtype)
    return _multiply(x if shift is None else x - shift, weight, bias)


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.ndim == 2:
        return linear(x, weight, bias)
    return linear(linear(x, weight[0]), weight[1].T, bias)


def move_map(x: Tensor, *parts: Any) -> Any:
    """The arguments of `evaluate` on the device of x: in float32 if that lacks float64."""
    dtype = torch.float32 if x.is_mps else parts[-1].dtype
    return [None if part is None else part.to(dtype).to(x.device) for part in parts]


def create_linear(shift: Tensor, weight: Tensor, bias: Any, dtype: torch.dtype) -> torch.nn.Linear:
    """A trainable layer that computes what `evaluate` does with these arguments."""
    bias = _multiply(-shift, weight, bias)
    weight = weight if weight.ndim == 2 else weight[1].T @ weight[0]
    weight, bias = weight.to(dtype, copy=True), bias.to(dtype, copy=True)
    if not (weight.isfinite().all() and bias.isfinite().all()):
        raise ValueError(
            f"The weight or the bias is outside the range of {dtype}. Call double() or float() "
            "before to_linear, or use the module as it is."
        )
    layer = torch.nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    layer.load_state_dict({"weight": weight, "bias": bias}, assign=True)
    return layer


def disable_autocast(x: Tensor) -> Any:
    return contextlib.nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)


def is_matmul_exact(x: Tensor) -> bool:
    """Whether float32 products on the device of x are not reduced to TF32 or bfloat16."""
    return _get_matmul_precision(x.is_cuda) in ("none", "ieee")


# The public equivalents of these two take 2 µs, a fifth of the forward pass of one row.
_is_autocast_enabled = torch._C._is_any_autocast_enabled


@torch.compiler.assume_constant_result
def _get_matmul_precision(is_cuda: bool) -> str:
    """What `torch.backends.{cuda,mkldnn}.matmul.fp32_precision` reads."""
    return torch._C._get_fp32_precision_getter("cuda" if is_cuda else "mkldnn", "matmul")

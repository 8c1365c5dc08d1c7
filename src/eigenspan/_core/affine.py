"""A model's transform and its inverse, as affine maps that every front end evaluates."""

import math
from typing import NamedTuple

from .._backends import HOST, Array, Backend
from .._backends.kernels import AffineMap
from .._dtypes import SINGLE_DTYPES
from .error_bounds import project_column_variances
from .model import PCAModel
from .moments import select_large_means

# A float32 score errs by a few roundoffs of its columns' deviations. That is within the tolerance
# while their variance is at most this multiple of the score's.
_MAX_FLOAT32_VARIANCE_RATIO = 1e5

np = HOST.xp


class Whitening(NamedTuple):
    mode: bool | str = False
    """False, True or "zca"."""
    eps: float = 0.0
    power: float = 1.0
    """Scores are divided by their variance to half this power."""


class BlockFormat(NamedTuple):
    """The blocks that a map will be applied to."""

    backend: Backend
    input_dtype: str
    is_sparse: bool = False


def compute_whitening_divisors(model: PCAModel, whitening: Whitening) -> Array:
    """0 for a null direction."""
    padding = whitening.eps * float(np.max(model.get_variances(), initial=0))
    return np.where(model.variances > 0, (model.variances + padding) ** (whitening.power / 2), 0.0)


def compose_encoder(model: PCAModel, whitening: Whitening) -> tuple[Array, ...]:
    """The float64 factors that take a centered row to its scores."""
    backend, weight = model.backend, model.components
    if (factors := model.columns.compute_unit_factors(-1)) is not None:
        weight = weight * backend.asarray(factors)
    if whitening.mode:
        divisors = compute_whitening_divisors(model, whitening)
        weight = weight / backend.asarray(np.where(divisors > 0, divisors, math.inf))[:, None]
    return _chain(model, weight, model.components.T) if whitening.mode == "zca" else (weight,)


def compose_decoder(model: PCAModel, whitening: Whitening) -> tuple[Array, ...]:
    """The float64 factors that take scores back to a centered row."""
    backend, weight = model.backend, model.components
    if (factors := model.columns.compute_unit_factors(1)) is not None:
        weight = weight * backend.asarray(factors)
    if whitening.mode:
        weight = weight * backend.asarray(compute_whitening_divisors(model, whitening))[:, None]
    return _chain(model, model.components, weight.T) if whitening.mode == "zca" else (weight.T,)


def _chain(model: PCAModel, first: Array, second: Array) -> tuple[Array, ...]:
    """ZCA's (k, d) and (d, k) factors, multiplied out if one product then costs less than two."""
    return (second @ first,) if 2 * model.n_components >= model.n_features else (first, second)


def compute_weight_and_bias(model: PCAModel, whitening: Whitening) -> tuple[Array, Array]:
    """Such that the transform is `X @ weight.T + bias`."""
    weight, *others = compose_encoder(model, whitening)
    weight = others[0] @ weight if others else weight
    return weight, -(weight @ model.backend.asarray(model.get_mean()))


def choose_score_dtype(model: PCAModel, input_dtype: str, with_residual: bool = False) -> str:
    """The dtype in which the scores, and the residual beyond them if needed, stay accurate."""
    columns, xp = model.columns, model.columns.backend.xp
    is_in_range = 1e-28 < model.total_variance < 1e28
    if is_in_range and (factors := columns.compute_unit_factors(1)) is not None:
        is_in_range = bool(xp.all(((factors > 1e-30) | (factors == 0)) & (factors < 1e30)))
    limits = _MAX_FLOAT32_VARIANCE_RATIO * np.where(model.variances > 0, model.variances, math.inf)
    residual_limit = _MAX_FLOAT32_VARIANCE_RATIO * model.residual_variance
    if input_dtype not in SINGLE_DTYPES or not is_in_range:
        return "float64"
    if with_residual and 0 < residual_limit < 2 * model.total_variance:
        return "float64"
    if np.all(float(xp.max(columns.variances)) <= limits):  # This bound needs no device read.
        return "float32"
    variances = HOST.asarray(project_column_variances(model.components, columns.variances))
    return "float32" if np.all(variances <= limits) else "float64"


def choose_model_shift(
    model: PCAModel, blocks: BlockFormat, dtype: str
) -> tuple[Array | None, Array]:
    """What to subtract from a block in `dtype`, and the part of the mean that this leaves."""
    shift = select_large_means(*model.columns.get_center_and_variances(), blocks.is_sparse)
    if shift is None:
        return None, model.columns.subtract_from_center(None)
    shift = model.columns.backend.asarray(shift, dtype)
    remaining = model.columns.subtract_from_center(shift)
    return blocks.backend.for_dtype(dtype).asarray(shift), remaining


def create_encoder(
    model: PCAModel, whitening: Whitening, blocks: BlockFormat, dtype: str
) -> AffineMap:
    """What rounding the shift to `dtype` leaves of the mean goes into the bias."""
    factors = compose_encoder(model, whitening)
    shift, remaining = choose_model_shift(model, blocks, dtype)
    bias = -model.backend.asarray(remaining)
    for factor in factors:
        bias = factor @ bias
    return _convert(blocks.backend, AffineMap(dtype, shift, factors, bias))


def create_decoder(
    model: PCAModel, whitening: Whitening, backend: Backend, dtype: str
) -> AffineMap:
    return _convert(
        backend, AffineMap(dtype, None, compose_decoder(model, whitening), model.get_mean())
    )


def _convert(backend: Backend, affine: AffineMap) -> AffineMap:
    backend, dtype = backend.for_dtype(affine.dtype), affine.dtype
    factors = tuple(
        backend.prepare_vectors(backend.asarray(each, dtype)) for each in affine.factors
    )
    return AffineMap(dtype, affine.shift, factors, backend.asarray(affine.bias, dtype))
